from libc.stdint cimport uint8_t
from libc.stdio cimport snprintf
from libc.stdlib cimport strtol
from libc.string cimport memset, strcspn, strlen, strncasecmp, strncmp, strspn

from cext.core.fault cimport E_SETTING, fault_set
from cext.core.packet cimport PACKET_BYTES_MIN, PATHS_MAX, WIRE_UD, WIRE_UDP
from cext.runtime.sources cimport (
    CONF_FILES, Found, Sources, environment, sources_close, sources_find, sources_open)
from cext.system.log cimport LOG_INFO, LOG_NONE, LOG_WARN, log_set_level, log_write
from cext.system.threads cimport atomic_add
from cext.wire.interface cimport FILTER_BYTES
from cext.wire.sockets cimport AF_INET, AF_INET6, inet_pton

cdef extern from "<ctype.h>" nogil:
    int toupper(int)

cdef enum:
    ROWS_MAX = 32
    NAME_MAX = 40
    SECOND_NS = 1000000000

cdef struct Reader:
    Sources sources
    Found found                 # for the current row
    Fault* fault                # the first bad value
    int rows
    const char* names[ROWS_MAX]
    const char* nccl_names[ROWS_MAX]

cdef int64_t loads


cdef void read_table(Reader* reader, Settings* settings) noexcept nogil:
    cdef WireOptions* options = &settings.options
    cdef int64_t patience_ns = (600 if settings.for_plugin else 30) * <int64_t>SECOND_NS
    settings.wire = choose(
        choice(row(reader, "WIRE", NULL), "auto, udp, ud"), 0, WIRE_UDP, WIRE_UD)
    text(row(reader, "HCA", "NCCL_IB_HCA"), options.hca)
    text(row(reader, "IFNAME", "NCCL_SOCKET_IFNAME"), options.ifname)
    options.gid_index = integer(row(reader, "GID_INDEX", "NCCL_IB_GID_INDEX"), -1, -1, 255)
    options.rdma_family = family(row(reader, "ADDR_FAMILY", "NCCL_IB_ADDR_FAMILY"))
    options.socket_family = family(row(reader, "SOCKET_FAMILY", "NCCL_SOCKET_FAMILY"))
    address_range(row(reader, "ADDR_RANGE", "NCCL_IB_ADDR_RANGE"), options)
    options.range_is_rdma = strncmp(reader.found.origin, "NCCL_", 5) == 0
    options.roce_version = integer(row(reader, "ROCE_VERSION", "NCCL_IB_ROCE_VERSION_NUM"), 2, 1, 2)
    options.traffic_class = integer(row(reader, "TC", "NCCL_IB_TC"), -1, -1, 255)
    options.control_traffic_class = integer(
        row(reader, "CONTROL_TC", "NCCL_IB_FIFO_TC"), -1, -1, 255)
    options.service_level = integer(row(reader, "SL", "NCCL_IB_SL"), -1, -1, 15)
    options.mtu = integer(row(reader, "MTU", NULL), 0, PACKET_BYTES_MIN, 65536)
    options.paths = integer(row(reader, "PATHS", NULL), 0, 1, PATHS_MAX)
    options.send_qps = integer(row(reader, "SEND_QPS", NULL), 0, 1, PATHS_MAX)
    settings.peer_timeout_ns = seconds(row(reader, "PEER_TIMEOUT", NULL), patience_ns)
    patience_ns = 120 * <int64_t>SECOND_NS
    if settings.peer_timeout_ns != 0:
        patience_ns = min(patience_ns, settings.peer_timeout_ns)
    settings.connect_timeout_ns = seconds(row(reader, "CONNECT_TIMEOUT", NULL), patience_ns)
    settings.use_credit = switch(row(reader, "CREDIT", NULL))
    settings.use_window = switch(row(reader, "WINDOW", NULL))
    settings.log_level = choose(
        choice(row(reader, "LOG", NULL), "warn, none, info"), LOG_WARN, LOG_NONE, LOG_INFO)


cdef Reader* row(Reader* reader, const char* name, const char* nccl_name) noexcept nogil:
    reader.names[reader.rows] = name
    reader.nccl_names[reader.rows] = nccl_name
    reader.rows += 1
    sources_find(&reader.sources, name, nccl_name, &reader.found)
    return reader


cdef void reject(Reader* reader, const char* expected, const char* detail) noexcept nogil:
    if not reader.fault.code:
        fault_set(
            reader.fault, E_SETTING, "%s is '%.60s', but must be %s%s", reader.found.origin,
            reader.found.value, expected, detail)


cdef inline bint only_spaces(const char* rest) noexcept nogil:
    return rest[strspn(rest, " \t\r\n")] == 0


cdef int position(const char* value, const char* words) noexcept nogil:
    # Of the value in a list such as "a, b", whatever its case; or -1.
    cdef size_t length
    cdef int index = 0
    value += strspn(value, " \t")
    while words[0] != 0:
        length = strcspn(words, ",")
        if strncasecmp(value, words, length) == 0 and only_spaces(value + length):
            return index
        words += length + strspn(words + length, ", ")
        index += 1
    return -1


cdef int choice(Reader* reader, const char* words) noexcept nogil:
    # The first word is the default.
    cdef int index = position(reader.found.value, words) if reader.found.value != NULL else 0
    if index < 0:
        reject(reader, "one of: ", words)
    return max(index, 0)


cdef inline int choose(int index, int first, int second, int third) noexcept nogil:
    return first if index == 0 else second if index == 1 else third


cdef bint switch(Reader* reader) noexcept nogil:
    return choice(reader, "on, off, 1, 0, true, false") % 2 == 0


cdef int family(Reader* reader) noexcept nogil:
    cdef int index = choice(reader, "auto, AF_INET, AF_INET6, ipv4, ipv6")
    return 0 if index == 0 else AF_INET if index % 2 == 1 else AF_INET6


cdef int integer(Reader* reader, int default, int least, int most) noexcept nogil:
    cdef char bounds[32]
    cdef char* end
    if reader.found.value == NULL:
        return default
    cdef long value = strtol(reader.found.value, &end, 0)
    if end == reader.found.value or not only_spaces(end) or not least <= value <= most:
        snprintf(bounds, sizeof(bounds), "%d to %d", least, most)
        reject(reader, "a whole number from ", bounds)
    return value


cdef int64_t seconds(Reader* reader, int64_t default_ns) noexcept nogil:
    # Not strtod, whose decimal point depends on the application's locale.
    if reader.found.value == NULL:
        return default_ns
    cdef const char* rest = reader.found.value + strspn(reader.found.value, " \t")
    cdef int64_t total_ns = 0
    cdef int64_t place_ns = SECOND_NS
    cdef int digits = 0
    while c'0' <= rest[0] <= c'9' and digits < 8:
        total_ns = 10 * total_ns + (rest[0] - c'0') * place_ns
        digits += 1
        rest += 1
    if rest[0] == c'.':
        rest += 1
        while c'0' <= rest[0] <= c'9':
            place_ns //= 10
            total_ns += (rest[0] - c'0') * place_ns
            digits += 1
            rest += 1
    if digits == 0 or not only_spaces(rest + (rest[0] == c's')):
        reject(reader, "a number of seconds, such as 30 or 0.5", ", or 0 for no limit")
    return total_ns


cdef void text(Reader* reader, char* target) noexcept nogil:
    if reader.found.value == NULL:
        return
    if strlen(reader.found.value) >= FILTER_BYTES:
        reject(reader, "shorter than 512 characters", "")
    snprintf(target, FILTER_BYTES, "%s", reader.found.value)


cdef void address_range(Reader* reader, WireOptions* options) noexcept nogil:
    cdef char address[64]
    cdef const char* value = reader.found.value
    cdef char* end
    cdef long most = 0
    if value == NULL:
        return
    cdef int length = strcspn(value, "/")
    snprintf(address, sizeof(address), "%.*s", length, value)
    if inet_pton(AF_INET, address, <uint8_t*>options.range.ip + 12) == 1:
        options.range.ip[10] = options.range.ip[11] = 0xff
        most = 32
    elif inet_pton(AF_INET6, address, <uint8_t*>options.range.ip) == 1:
        most = 128
    cdef long bits = most
    if value[length] != 0:
        bits = strtol(value + length + 1, &end, 10)
        if end == value + length + 1 or not only_spaces(end):
            bits = -1
    if most == 0 or not 0 <= bits <= most:
        reject(reader, "an address range such as 10.1.0.0/16 or fd00::/64", "")
    else:
        options.range_bits = 128 - most + bits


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
                costs[j] + 1, costs[j - 1] + 1, diagonal + (toupper(typed[j - 1]) != name[i]))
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
    read_table(reader, settings)
    return 0


cdef public int settings_load(
    Settings* settings, bint for_plugin, const char** overrides, Fault* fault,
) noexcept nogil:
    cdef Reader reader
    if read_all(&reader, settings, for_plugin, overrides, fault):
        return fault.code
    while not fault.code and overrides != NULL and overrides[0] != NULL:
        is_unknown(&reader, overrides[0], fault)
        overrides += 1
    if not fault.code:
        log_set_level(settings.log_level)
        if atomic_add(&loads, 1) == 1:
            warn_of_unknown(&reader)
    sources_close(&reader.sources)
    return fault.code


cdef public void settings_log_ignored() noexcept nogil:
    cdef Reader reader
    cdef Settings settings
    cdef Fault fault
    cdef const char** line
    cdef bint used
    cdef int source, i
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
