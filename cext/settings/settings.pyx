from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy, memset, strcspn, strlen

from cext.base.fault cimport E_SETTING, OK, fault_set
from cext.base.log cimport LOG_INFO, LOG_WARN, log_flush, log_set_level, log_write
from cext.base.threads cimport atomic_add
from cext.settings.setting_rows cimport TEXT_BYTES, Reader
from cext.settings.settings_table cimport settings_read_table
from cext.settings.sources cimport (
    assigns, sources_close, sources_open, sources_visit, sources_warn_of_unread, starts_with)
from cext.wire.interface cimport WireOptions

cdef extern from "<ctype.h>" nogil:
    int toupper(int)

cdef enum:
    NAME_MAX = 40       # characters of a mistyped name that are compared; no setting has more

cdef int64_t load_count     # atomic


cdef int edit_distance(const char* typed, int length, const char* name) noexcept nogil:
    # Levenshtein's distance: how many letters must be added, removed or replaced.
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


cdef int check_name(const Reader* reader, const char* assignment, Fault* fault) noexcept nogil:
    # Fails, and suggests the nearest name, unless this "NAME=value" is for a setting.
    cdef int length = strcspn(assignment, "=")
    cdef int nearest = 0
    cdef int i
    for i in range(reader.row_count):
        if assigns(assignment, reader.names[i]):
            return OK
        if (edit_distance(assignment, length, reader.names[i])
                < edit_distance(assignment, length, reader.names[nearest])):
            nearest = i
    return fault_set(
        fault, E_SETTING, "there is no setting UCCL_PY_%.*s; the nearest is UCCL_PY_%s",
        min(length, 60), assignment, reader.names[nearest])


cdef void warn_if_unknown(const char* assignment, void* reader) noexcept nogil:
    cdef Fault unknown
    if starts_with(assignment, "UCCL_PY_") and check_name(
            <Reader*>reader, assignment + strlen("UCCL_PY_"), &unknown) != OK:
        log_write(LOG_WARN, "%s", unknown.text)


cdef void read_table(Reader* reader, Settings* settings, bint for_plugin) noexcept nogil:
    memset(settings, 0, sizeof(Settings))
    settings.for_plugin = for_plugin
    reader.row_count = 0
    settings_read_table(reader, settings)


cdef void log_surprises(Reader* reader, Settings* settings) noexcept nogil:
    # The table is read once more, because only now is the log's level known.
    reader.logs_surprises = True
    read_table(reader, settings, settings.for_plugin)
    sources_warn_of_unread(&reader.sources)
    sources_visit(&reader.sources, warn_if_unknown, reader)
    log_flush()


cdef int open_and_read(
    Reader* reader, Settings* settings, bint for_plugin, const char** overrides, Fault* fault,
) noexcept nogil:
    # Returns OK if the sources could be opened, and then the caller must close them. A bad value
    # only sets the fault.
    fault.code = OK
    reader.fault = fault
    reader.logs_surprises = False
    reader.row_count = 0
    if sources_open(&reader.sources, overrides, fault):
        return fault.code
    read_table(reader, settings, for_plugin)
    return OK


cdef int load(
    Reader* reader, Settings* settings, bint for_plugin, const char** overrides, Fault* fault,
) noexcept nogil:
    if open_and_read(reader, settings, for_plugin, overrides, fault):
        return fault.code
    while not fault.code and overrides != NULL and overrides[0] != NULL:
        check_name(reader, overrides[0], fault)
        overrides += 1
    if not fault.code:
        log_set_level(settings.log_level)
        if atomic_add(&load_count, 1) == 1:
            log_surprises(reader, settings)
    sources_close(&reader.sources)
    return fault.code


cdef public int settings_load(
    Settings* settings, bint for_plugin, const char** overrides, Fault* fault,
) noexcept nogil:
    cdef Reader reader
    reader.table = NULL
    return load(&reader, settings, for_plugin, overrides, fault)


cdef public int settings_describe(
    const char** overrides, Row* rows, int* count, Fault* fault,
) noexcept nogil:
    cdef Reader reader
    cdef Settings settings
    reader.table = rows
    load(&reader, &settings, False, overrides, fault)
    count[0] = reader.row_count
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
    copy.merge_vfs = copy.merge_nics = copy.use_stagger = False
    copy.use_gpu_direct = copy.for_plugin = False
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
    if not starts_with(assignment, "NCCL_IB_"):
        return
    for i in range(reader.row_count):
        if reader.nccl_names[i] != NULL and assigns(assignment, reader.nccl_names[i]):
            return
    log_write(LOG_INFO, "ignoring %.200s, which does not apply to uccl-py", assignment)


cdef public void settings_log_ignored() noexcept nogil:
    cdef Reader reader
    cdef Settings settings
    cdef Fault fault
    reader.table = NULL
    if open_and_read(&reader, &settings, True, NULL, &fault) == OK:
        sources_visit(&reader.sources, log_if_ignored, &reader)
        sources_close(&reader.sources)
