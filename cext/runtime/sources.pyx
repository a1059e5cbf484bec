from libc.stdio cimport FILE, fclose, fopen, fread, snprintf
from libc.stdlib cimport free, getenv, malloc
from libc.string cimport memchr, memmove, memset, strchr, strcspn, strlen, strncmp

from cext.core.fault cimport E_MEMORY, E_SETTING, OK, fault_set

cdef extern from "<unistd.h>" nogil:
    char** environ

cdef extern from "<ctype.h>" nogil:
    int isspace(int)

cdef enum:
    CONF_BYTES_MAX = 1 << 18


cdef public const char** environment() noexcept nogil:
    return <const char**>environ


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
    # Rewrites an assignment as "NAME=value", or returns NULL. NCCL takes its lines as they stand;
    # forgiving spaces, quotes, comments and `export` only gives a meaning to lines that had none.
    cdef char* comment = strchr(line, c'#')
    if comment != NULL and (comment == line or isspace(<unsigned char>(comment - 1)[0])):
        comment[0] = 0
    cdef char* equals = strchr(line, c'=')
    if equals == NULL:
        return NULL
    equals[0] = 0
    cdef char* name = trim(line)
    cdef char* value = trim(equals + 1)
    cdef size_t length = strlen(value)
    if strncmp(name, "export ", 7) == 0:
        name = trim(name + 7)
    if length >= 2 and value[0] == value[length - 1] and (value[0] == c'"' or value[0] == c"'"):
        value[length - 1] = 0
        value += 1
    equals = name + strlen(name)
    memmove(equals + 1, value, strlen(value) + 1)
    equals[0] = c'='
    return name


cdef void split_lines(char* text, char** lines) noexcept nogil:
    cdef size_t length
    cdef bint more = True
    if strncmp(text, "\xef\xbb\xbf", 3) == 0:
        text += 3
    while more:
        length = strcspn(text, "\r\n")
        more = text[length] != 0
        text[length] = 0
        lines[0] = tidy(text)
        lines += lines[0] != NULL
        text += length + 1
    lines[0] = NULL


cdef int read_conf(const char* path, char*** lines, Fault* fault) noexcept nogil:
    # One allocation holds the pointers and then the text. A line takes at least two bytes.
    cdef size_t pointers = CONF_BYTES_MAX // 2 + 2
    cdef FILE* file = fopen(path, "re")
    if file == NULL:
        return OK
    lines[0] = <char**>malloc(pointers * sizeof(char*) + CONF_BYTES_MAX + 1)
    cdef char* text = <char*>(lines[0] + pointers)
    cdef size_t length = fread(text, 1, CONF_BYTES_MAX, file) if lines[0] != NULL else 0
    fclose(file)
    if lines[0] == NULL:
        return fault_set(fault, E_MEMORY, "out of memory for %s", path)
    if length == CONF_BYTES_MAX or memchr(text, 0, length) != NULL:
        return fault_set(
            fault, E_SETTING,
            "%s is not a conf file: save it as UTF-8 lines of NAME=value, under 256 KiB", path)
    text[length] = 0
    split_lines(text, lines[0])
    return OK


cdef public int sources_open(Sources* sources, const char** overrides, Fault* fault) noexcept nogil:
    cdef const char* named = getenv("NCCL_CONF_FILE")
    cdef const char* home = getenv("HOME")
    cdef int i
    memset(sources, 0, sizeof(Sources))
    sources.overrides = overrides
    if named != NULL and named[0] != 0:
        snprintf(sources.conf_path[0], PATH_BYTES, "%s", named)
    elif home != NULL:
        snprintf(sources.conf_path[0], PATH_BYTES, "%s/.nccl.conf", home)
    snprintf(sources.conf_path[1], PATH_BYTES, "/etc/nccl.conf")
    for i in range(CONF_FILES):
        if read_conf(sources.conf_path[i], &sources.conf[i], fault):
            sources_close(sources)
            return fault.code
    return OK


cdef public void sources_close(Sources* sources) noexcept nogil:
    cdef int i
    for i in range(CONF_FILES):
        free(sources.conf[i])


cdef const char* look_up(const char** lines, const char* name) noexcept nogil:
    cdef size_t length = strlen(name)
    while lines != NULL and lines[0] != NULL:
        if strncmp(lines[0], name, length) == 0 and lines[0][length] == c'=':
            return lines[0] + length + 1
        lines += 1
    return NULL


cdef public bint sources_variable(
    const Sources* sources, const char* name, Found* found,
) noexcept nogil:
    cdef int i
    found.value = getenv(name)
    snprintf(found.origin, sizeof(found.origin), "%.40s", name)
    for i in range(CONF_FILES):
        if found.value == NULL:
            found.value = look_up(<const char**>sources.conf[i], name)
            snprintf(found.origin, sizeof(found.origin), "%.40s in %s", name, sources.conf_path[i])
    if found.value != NULL and found.value[0] == 0:
        found.value = NULL
    return found.value != NULL


cdef public void sources_find(
    const Sources* sources, const char* name, const char* nccl_name, Found* found,
) noexcept nogil:
    cdef char variable[64]
    snprintf(variable, sizeof(variable), "UCCL_PY_%s", name)
    found.value = look_up(sources.overrides, name)
    if found.value != NULL:
        snprintf(found.origin, sizeof(found.origin), "the argument for %s", variable)
        if found.value[0] == 0:
            found.value = NULL
    elif not sources_variable(sources, variable, found) and nccl_name != NULL:
        sources_variable(sources, nccl_name, found)
