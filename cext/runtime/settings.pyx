from libc.string cimport memset, strcspn, strlen, strncmp

from cext.core.fault cimport E_SETTING, fault_set
from cext.runtime.sources cimport CONF_FILES, environment, sources_close, sources_open
from cext.system.log cimport LOG_INFO, LOG_WARN, log_set_level, log_write
from cext.system.threads cimport atomic_add

cdef extern from "<ctype.h>" nogil:
    int toupper(int)

cdef enum:
    NAME_MAX = 40

cdef int64_t loads


cdef int distance(const char* typed, int length, const char* name) noexcept nogil:
    # The number of single-letter edits between them.
    cdef int costs[NAME_MAX + 1]
    cdef int i, j, diagonal
    length = min(length, <int>NAME_MAX)
    for j in range(length + 1):
        costs[j] = j
    for i in range(<int>strlen(name)):
        diagonal = costs[0]
        costs[0] = i + 1
        for j in range(1, length + 1):
            diagonal, costs[j] = costs[j], min(
                costs[j] + 1, costs[j - 1] + 1,
                diagonal + (toupper(<unsigned char>typed[j - 1]) != name[i]))
    return costs[length]


cdef bint names(const char* assignment, const char* name) noexcept nogil:
    return (
        name != NULL and strncmp(assignment, name, strlen(name)) == 0
        and assignment[strlen(name)] == c'=')


cdef bint is_unknown(const Reader* reader, const char* assignment, Fault* fault) noexcept nogil:
    cdef int length = strcspn(assignment, "=")
    cdef int nearest = 0
    cdef int i
    for i in range(reader.rows):
        if names(assignment, reader.names[i]):
            return False
        if (distance(assignment, length, reader.names[i])
                < distance(assignment, length, reader.names[nearest])):
            nearest = i
    fault_set(
        fault, E_SETTING, "there is no setting UCCL_PY_%.*s; the nearest is UCCL_PY_%s",
        min(length, 60), assignment, reader.names[nearest])
    return True


cdef inline const char** assignments(const Reader* reader, int source) noexcept nogil:
    return <const char**>reader.sources.conf[source] if source < CONF_FILES else environment()


cdef void warn_of_unknown(const Reader* reader) noexcept nogil:
    cdef const char** line
    cdef Fault unknown
    cdef int source
    for source in range(CONF_FILES + 1):
        line = assignments(reader, source)
        while line != NULL and line[0] != NULL:
            if strncmp(line[0], "UCCL_PY_", 8) == 0 and is_unknown(reader, line[0] + 8, &unknown):
                log_write(LOG_WARN, "%s", unknown.text)
            line += 1


cdef int read_all(
    Reader* reader, Settings* settings, bint for_plugin, const char** overrides, Fault* fault,
) noexcept nogil:
    # On success, the reader's sources are open, even if a value was bad.
    memset(settings, 0, sizeof(Settings))
    settings.for_plugin = for_plugin
    fault.code = 0
    reader.fault = fault
    reader.rows = 0
    if sources_open(&reader.sources, overrides, fault):
        return fault.code
    settings_read_table(reader, settings)
    return 0


cdef int load(
    Reader* reader, Settings* settings, bint for_plugin, const char** overrides, Fault* fault,
) noexcept nogil:
    if read_all(reader, settings, for_plugin, overrides, fault):
        return fault.code
    while not fault.code and overrides != NULL and overrides[0] != NULL:
        is_unknown(reader, overrides[0], fault)
        overrides += 1
    if not fault.code:
        log_set_level(settings.log_level)
        if atomic_add(&loads, 1) == 1:
            warn_of_unknown(reader)
    sources_close(&reader.sources)
    return fault.code


cdef public int settings_load(
    Settings* settings, bint for_plugin, const char** overrides, Fault* fault,
) noexcept nogil:
    cdef Reader reader
    reader.kept = NULL
    return load(&reader, settings, for_plugin, overrides, fault)


cdef public int settings_describe(
    const char** overrides, Row* rows, int* count, Fault* fault,
) noexcept nogil:
    cdef Reader reader
    cdef Settings settings
    reader.kept = rows
    load(&reader, &settings, False, overrides, fault)
    count[0] = reader.rows
    return fault.code


cdef public void settings_log_ignored() noexcept nogil:
    cdef Reader reader
    cdef Settings settings
    cdef Fault fault
    cdef const char** line
    cdef bint used
    cdef int source, i
    reader.kept = NULL
    if read_all(&reader, &settings, True, NULL, &fault):
        return
    for source in range(CONF_FILES + 1):
        line = assignments(&reader, source)
        while line != NULL and line[0] != NULL:
            used = strncmp(line[0], "NCCL_IB_", 8) != 0
            for i in range(reader.rows):
                used = used or names(line[0], reader.nccl_names[i])
            if not used:
                log_write(LOG_INFO, "ignoring %.200s, which does not apply to uccl-py", line[0])
            line += 1
    sources_close(&reader.sources)
