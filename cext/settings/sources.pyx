from libc.stdio cimport FILE, fclose, fgets, fopen, snprintf
from libc.stdlib cimport free, getenv, malloc
from libc.string cimport memmove, memset, strchr, strcmp, strcpy, strcspn, strlen, strncmp

from cext.base.fault cimport E_MEMORY, OK, fault_set
from cext.base.log cimport LOG_WARN, log_write

cdef extern from "<unistd.h>" nogil:
    char** environ

cdef extern from "<ctype.h>" nogil:
    int isspace(int)

cdef extern from "<string.h>" nogil:
    char* strtok_r(char*, const char*, char**)

cdef enum:
    LINE_BYTES = 4096       # NCCL cuts a conf file's lines at this length too


cdef char* trim(char* text) noexcept nogil:
    cdef size_t length
    while isspace(<unsigned char>text[0]):
        text += 1
    length = strlen(text)
    while length != 0 and isspace(<unsigned char>text[length - 1]):
        length -= 1
    text[length] = 0
    return text


cdef char* tidy(char* line) noexcept nogil:
    # Rewrites an assignment as "NAME=value", without `export`, spaces, quotes or a comment.
    cdef char* comment = strchr(line, c'#')
    if comment != NULL and (comment == line or isspace(<unsigned char>(comment - 1)[0])):
        comment[0] = 0
    cdef char* equals = strchr(line, c'=')
    if equals == NULL:
        return line
    equals[0] = 0
    cdef char* name = trim(line)
    cdef char* value = trim(equals + 1)
    cdef size_t length = strlen(value)
    if starts_with(name, "export "):
        name = trim(name + strlen("export "))
    if length >= 2 and value[0] == value[length - 1] and (value[0] == c'"' or value[0] == c"'"):
        value[length - 1] = 0
        value += 1
    equals = name + strlen(name)
    memmove(equals + 1, value, strlen(value) + 1)
    equals[0] = c'='
    return name


cdef bint add_line(Sources* sources, const char* path, const char* text) noexcept nogil:
    # Appends the line if it is an assignment. Returns False if there is no memory.
    cdef ConfLine** last = &sources.lines
    cdef size_t size = strlen(text) + 1
    if text[0] == c'#' or strchr(text, c'=') == NULL:
        return True
    cdef ConfLine* line = <ConfLine*>malloc(sizeof(ConfLine) + 2 * size)
    if line == NULL:
        return False
    line.next = NULL
    line.path = path
    line.written = strcpy(<char*>(line + 1), text)
    line.tidied = tidy(strcpy(line.written + size, text))
    while last[0] != NULL:
        last = &last[0].next
    last[0] = line
    return True


cdef int read_conf(Sources* sources, const char* path, Fault* fault) noexcept nogil:
    cdef char buffer[LINE_BYTES]
    cdef char* rest
    cdef char* text
    cdef int bom_bytes
    cdef bint enough_memory = True
    cdef FILE* file = fopen(path, "re")
    if file == NULL:
        return OK
    while enough_memory and fgets(buffer, LINE_BYTES, file) != NULL:
        if starts_with(buffer, "\xff\xfe") or starts_with(buffer, "\xfe\xff"):
            sources.utf16_path = path
        bom_bytes = 3 if starts_with(buffer, "\xef\xbb\xbf") else 0
        text = strtok_r(buffer + bom_bytes, "\r\n", &rest)
        while enough_memory and text != NULL:
            enough_memory = add_line(sources, path, text)
            text = strtok_r(NULL, "\r\n", &rest)
    fclose(file)
    return OK if enough_memory else fault_set(fault, E_MEMORY, "out of memory for %.300s", path)


cdef public int sources_open(Sources* sources, const char** overrides, Fault* fault) noexcept nogil:
    cdef const char* named = getenv("NCCL_CONF_FILE")
    cdef const char* home = getenv("HOME")
    cdef int i
    memset(sources, 0, sizeof(Sources))
    sources.overrides = overrides
    if named != NULL and named[0] != 0:
        snprintf(sources.paths[0], PATH_BYTES, "%s", named)
    elif home != NULL:
        snprintf(sources.paths[0], PATH_BYTES, "%s/.nccl.conf", home)
    snprintf(sources.paths[1], PATH_BYTES, "/etc/nccl.conf")
    for i in range(CONF_FILES):
        if read_conf(sources, sources.paths[i], fault):
            sources_close(sources)
            return fault.code
    return OK


cdef public void sources_close(Sources* sources) noexcept nogil:
    cdef ConfLine* line
    while sources.lines != NULL:
        line = sources.lines
        sources.lines = line.next
        free(line)


cdef inline const char* assignment_of(const ConfLine* line) noexcept nogil:
    return line.tidied if starts_with(line.tidied, "UCCL_PY_") else line.written


cdef const ConfLine* copied_from(const Sources* sources, const char* assignment) noexcept nogil:
    # Returns the conf file's line that this entry of the environment came from, or NULL. NCCL
    # copies its conf files into the environment as they stand, some releases with the "\r".
    cdef const ConfLine* line = sources.lines
    cdef size_t length
    while line != NULL:
        length = strlen(line.written)
        if strncmp(assignment, line.written, length) == 0 and (
                assignment[length] == 0 or strcmp(assignment + length, "\r") == 0):
            break
        line = line.next
    return line


cdef const char* first_assignment(const char** assignments, const char* name) noexcept nogil:
    while assignments != NULL and assignments[0] != NULL:
        if assigns(assignments[0], name):
            return assignments[0]
        assignments += 1
    return NULL


cdef void take_value(Found* found, const char* assignment, const char* name) noexcept nogil:
    found.value = NULL
    if assignment != NULL and assigns(assignment, name) and assignment[strlen(name) + 1] != 0:
        found.value = assignment + strlen(name) + 1


cdef public bint sources_variable(
    const Sources* sources, const char* name, Found* found,
) noexcept nogil:
    cdef const char* assignment = first_assignment(<const char**>environ, name)
    cdef const ConfLine* line = sources.lines
    if assignment != NULL:
        line = copied_from(sources, assignment)
    else:
        while line != NULL and not assigns(assignment_of(line), name):
            line = line.next
    if line != NULL:
        assignment = assignment_of(line)
        snprintf(found.origin, sizeof(found.origin), "%.40s in %.256s", name, line.path)
    else:
        snprintf(found.origin, sizeof(found.origin), "%.40s", name)
    take_value(found, assignment, name)
    return found.value != NULL


cdef public void sources_find(
    const Sources* sources, const char* name, const char* nccl_name, Found* found,
) noexcept nogil:
    cdef char variable[64]
    cdef const char* override = first_assignment(sources.overrides, name)
    snprintf(variable, sizeof(variable), "UCCL_PY_%s", name)
    found.by_nccl_name = False
    if override != NULL:
        snprintf(found.origin, sizeof(found.origin), "the argument for %s", variable)
        take_value(found, override, name)
    elif not sources_variable(sources, variable, found) and nccl_name != NULL:
        found.by_nccl_name = sources_variable(sources, nccl_name, found)


cdef public void sources_visit(const Sources* sources, Visitor visit, void* context) noexcept nogil:
    cdef const char** assignment = <const char**>environ
    cdef const ConfLine* line = sources.lines
    while assignment != NULL and assignment[0] != NULL:
        if copied_from(sources, assignment[0]) == NULL:
            visit(assignment[0], context)
        assignment += 1
    while line != NULL:
        visit(assignment_of(line), context)
        line = line.next


cdef public void sources_warn_of_unread(const Sources* sources) noexcept nogil:
    cdef const ConfLine* line = sources.lines
    if sources.utf16_path != NULL:
        log_write(
            LOG_WARN, "%.256s has no effect, on NCCL either; save it as UTF-8", sources.utf16_path)
    while line != NULL:
        if (starts_with(line.tidied, "NCCL_")
                and strncmp(line.tidied, line.written, strcspn(line.tidied, "=") + 1) != 0):
            log_write(
                LOG_WARN, "the line '%.100s' in %.256s has no effect, on NCCL either; write %.100s",
                line.written, line.path, line.tidied)
        line = line.next
