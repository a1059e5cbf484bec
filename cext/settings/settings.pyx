from libc.string cimport memcmp, memcpy, memset, strcspn, strlen, strncmp

from cext.base.fault cimport E_SETTING, fault_set
from cext.base.log cimport LOG_INFO, LOG_WARN, log_flush, log_set_level, log_write
from cext.base.threads cimport atomic_add
from cext.settings.sources cimport (
    assigns, sources_close, sources_open, sources_visit, sources_warn_of_unread)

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


cdef bint is_unknown(const Reader* reader, const char* assignment, Fault* fault) noexcept nogil:
    cdef int length = strcspn(assignment, "=")
    cdef int nearest = 0
    cdef int i
    for i in range(reader.rows):
        if assigns(assignment, reader.names[i]):
            return False
        if (distance(assignment, length, reader.names[i])
                < distance(assignment, length, reader.names[nearest])):
            nearest = i
    fault_set(
        fault, E_SETTING, "there is no setting UCCL_PY_%.*s; the nearest is UCCL_PY_%s",
        min(length, 60), assignment, reader.names[nearest])
    return True


cdef void warn_if_unknown(const char* assignment, void* reader) noexcept nogil:
    cdef Fault unknown
    if strncmp(assignment, "UCCL_PY_", 8) == 0 and is_unknown(
            <Reader*>reader, assignment + 8, &unknown):
        log_write(LOG_WARN, "%s", unknown.text)


cdef void read_table(Reader* reader, Settings* settings, bint for_plugin) noexcept nogil:
    memset(settings, 0, sizeof(Settings))
    settings.for_plugin = for_plugin
    reader.rows = 0
    settings_read_table(reader, settings)


cdef void log_surprises(Reader* reader, Settings* settings) noexcept nogil:
    # The table is read once more, because only now is the log's level known.
    reader.logs = True
    read_table(reader, settings, settings.for_plugin)
    sources_warn_of_unread(&reader.sources)
    sources_visit(&reader.sources, warn_if_unknown, reader)
    log_flush()


cdef int read_all(
    Reader* reader, Settings* settings, bint for_plugin, const char** overrides, Fault* fault,
) noexcept nogil:
    # On success, the reader's sources are open, even if a value was bad.
    fault.code = 0
    reader.fault = fault
    reader.logs = False
    reader.rows = 0
    if sources_open(&reader.sources, overrides, fault):
        return fault.code
    read_table(reader, settings, for_plugin)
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
            log_surprises(reader, settings)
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


cdef void copy_for_engine(Settings* copy, const Settings* settings) noexcept nogil:
    # Leaves out what no engine depends on. So a new setting keeps engines apart unless it is listed
    # here, and is never ignored in silence.
    cdef WireOptions* options = &copy.options
    memcpy(copy, settings, sizeof(Settings))
    # These only choose the device.
    copy.wire = copy.gid_rules_are_hints = 0
    memset(options.hca, 0, sizeof(options.hca))
    memset(options.ifname, 0, sizeof(options.ifname))
    memset(&options.range, 0, sizeof(options.range))
    options.range_bits = options.range_is_rdma = options.rdma_family = options.socket_family = 0
    # These are for the binding, the plugin and the log.
    copy.merge_vfs = copy.use_stagger = copy.use_gpu_direct = copy.for_plugin = False
    copy.keep_registered_mib = copy.log_level = 0
    memset(copy.job_id, 0, TEXT_BYTES)
    memset(copy.topology, 0, TEXT_BYTES)
    memset(copy.tuner_policy, 0, TEXT_BYTES)


cdef public bint settings_same_engine(const Settings* a, const Settings* b) noexcept nogil:
    cdef Settings first, second
    copy_for_engine(&first, a)
    copy_for_engine(&second, b)
    return memcmp(&first, &second, sizeof(Settings)) == 0


cdef void log_if_ignored(const char* assignment, void* context) noexcept nogil:
    cdef const Reader* reader = <const Reader*>context
    cdef int i
    if strncmp(assignment, "NCCL_IB_", 8) != 0:
        return
    for i in range(reader.rows):
        if reader.nccl_names[i] != NULL and assigns(assignment, reader.nccl_names[i]):
            return
    log_write(LOG_INFO, "ignoring %.200s, which does not apply to uccl-py", assignment)


cdef public void settings_log_ignored() noexcept nogil:
    cdef Reader reader
    cdef Settings settings
    cdef Fault fault
    reader.kept = NULL
    if read_all(&reader, &settings, True, NULL, &fault) == 0:
        sources_visit(&reader.sources, log_if_ignored, &reader)
        sources_close(&reader.sources)
