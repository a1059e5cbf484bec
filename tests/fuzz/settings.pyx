# The input is lines of NAME=value. As its first byte chooses, they are a conf file, the environment
# or the caller's overrides. The device filters that they set are then applied.

from libc.stdint cimport uint8_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free
from libc.string cimport memchr, memcpy, strchr
from posix.unistd cimport close, write

from cext.base.fault cimport E_SETTING, FAULT_TEXT_BYTES, OK, Fault
from cext.base.log cimport log_set_sink
from cext.core.packet cimport PACKET_BYTES_MIN, PATHS_MAX, Address
from cext.settings.settings cimport Settings, settings_load, settings_log_ignored
from cext.wire.interface cimport FILTER_BYTES, WireOptions, filter_selects, options_allow
from fuzzing cimport Input, require, require_text, take

cdef extern from "<sys/mman.h>" nogil:
    int memfd_create(const char*, unsigned)

cdef extern from "<unistd.h>" nogil:
    char** environ

cdef enum:
    IN_FILE = 0
    IN_ENVIRONMENT = 1
    IN_OVERRIDES = 2
    LINES_MAX = 64


cdef void discard(int level, const char* text) noexcept nogil:
    pass


cdef void split(char* text, char** lines) noexcept nogil:
    cdef int i
    for i in range(LINES_MAX):
        lines[i] = text
        text = strchr(text, c'\n')
        if text == NULL:
            return
        text[0] = 0
        text += 1


cdef void use(const Settings* settings) noexcept nogil:
    cdef const WireOptions* options = &settings.options
    cdef Address address = options.range
    require(
        memchr(options.hca, 0, FILTER_BYTES) != NULL
        and memchr(options.ifname, 0, FILTER_BYTES) != NULL, "a filter is a string")
    require(
        0 <= options.paths <= PATHS_MAX and 0 <= options.send_qps <= PATHS_MAX
        and (options.mtu == 0 or options.mtu >= PACKET_BYTES_MIN)
        and -1 <= options.gid_index and -1 <= options.traffic_class <= 255
        and -1 <= options.service_level <= 15 and 0 <= options.ack_timeout <= 31
        and settings.peer_timeout_ns >= 0 and settings.connect_timeout_ns >= 0,
        "a value that is accepted lies in its range")
    filter_selects(options.hca, "mlx5_10", 1)
    filter_selects(options.ifname, "eth0", 1)
    require(options_allow(options, &address), "a range holds its own address")


cdef public int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) noexcept nogil:
    global environ
    cdef Input source = Input(data, size)
    cdef uint8_t how = take(&source, 1)
    cdef int place = how % 3
    cdef char** saved = environ
    cdef char** lines = <char**>calloc(LINES_MAX + 2, sizeof(char*))
    cdef char* text = <char*>memcpy(calloc(source.left + 1, 1), source.rest, source.left)
    cdef char named[64]
    cdef char* alone[2]
    cdef Settings settings
    cdef Fault fault
    cdef int file = memfd_create("conf", 0)
    if place == IN_FILE:
        write(file, source.rest, source.left)
    # First, so that the input cannot name another file.
    snprintf(named, sizeof(named), "NCCL_CONF_FILE=/proc/self/fd/%d", file)
    lines[0] = alone[0] = named
    alone[1] = NULL
    split(text, lines + 1)
    log_set_sink(discard)
    environ = lines if place == IN_ENVIRONMENT else <char**>alone
    cdef int code = settings_load(
        &settings, how & 4, <const char**>lines + 1 if place == IN_OVERRIDES else NULL, &fault)
    if how & 8:
        settings_log_ignored()
    environ = saved
    if code == OK:
        use(&settings)
    else:
        require(code == E_SETTING, "a bad setting is refused as one")
        require_text(fault.text, FAULT_TEXT_BYTES)
    close(file)
    free(text)
    free(lines)
    return 0
