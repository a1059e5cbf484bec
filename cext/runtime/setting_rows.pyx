from libc.stdint cimport uint8_t
from libc.stdio cimport snprintf
from libc.stdlib cimport strtol
from libc.string cimport memset, strcspn, strlen, strncasecmp, strncmp, strpbrk, strspn

from cext.core.fault cimport E_SETTING, fault_set
from cext.runtime.sources cimport sources_find
from cext.wire.sockets cimport AF_INET, AF_INET6, inet_pton

cdef enum:
    SECOND_NS = 1000000000
    RATE_MBPS_MAX = 100000000

cdef extern from *:
    const int64_t QUANTITY_MAX "100000000000000000LL"  # three years of nanoseconds


cdef public Reader* setting(
    Reader* reader, const char* name, const char* nccl_name, const char* default_text,
    const char* meaning,
) noexcept nogil:
    cdef Row* row = &reader.kept[reader.rows] if reader.kept != NULL else &reader.scratch
    memset(row, 0, sizeof(Row))
    row.name = reader.names[reader.rows] = name
    row.nccl_name = reader.nccl_names[reader.rows] = nccl_name
    row.default_text = default_text
    row.meaning = meaning
    reader.row = row
    reader.rows += 1
    sources_find(&reader.sources, name, nccl_name, &reader.found)
    if reader.found.value != NULL:
        snprintf(row.origin, sizeof(row.origin), "%s", reader.found.origin)
    return reader


cdef void accept_only(Reader* reader, const char* what, const char* detail) noexcept nogil:
    snprintf(reader.row.accepts, sizeof(reader.row.accepts), "%s%s", what, detail)


cdef void reject(Reader* reader) noexcept nogil:
    if not reader.fault.code:
        fault_set(
            reader.fault, E_SETTING, "%s is '%.60s', but must be %s", reader.found.origin,
            reader.found.value, reader.row.accepts)


cdef int64_t keep_number(Reader* reader, int kind, int64_t number) noexcept nogil:
    reader.row.kind = kind
    reader.row.number = number
    return number


cdef void keep_text(Reader* reader, const char* text, int length) noexcept nogil:
    reader.row.kind = VALUE_TEXT
    snprintf(reader.row.text, TEXT_BYTES, "%.*s", length, text)


cdef inline bint only_spaces(const char* rest) noexcept nogil:
    return rest[strspn(rest, " \t\r\n")] == 0


cdef inline const char* next_word(const char* words) noexcept nogil:
    words += strcspn(words, ",")
    return words + strspn(words, ", ")


cdef int position(const char* value, const char* words) noexcept nogil:
    # Of the value in a list such as "a, b", whatever its case; or -1.
    cdef size_t length
    cdef int index = 0
    value += strspn(value, " \t")
    while words[0] != 0:
        length = strcspn(words, ",")
        if strncasecmp(value, words, length) == 0 and only_spaces(value + length):
            return index
        words = next_word(words)
        index += 1
    return -1


cdef int pick(Reader* reader, const char* words, int default) noexcept nogil:
    cdef int index = position(reader.found.value, words) if reader.found.value != NULL else default
    if index < 0:
        reject(reader)
    return max(index, 0)


cdef public int as_choice(Reader* reader, const char* words) noexcept nogil:
    accept_only(reader, "one of: ", words)
    cdef int index = pick(reader, words, 0)
    cdef int _
    for _ in range(index):
        words = next_word(words)
    keep_text(reader, words, strcspn(words, ","))
    return index


cdef public bint as_switch(Reader* reader, bint default) noexcept nogil:
    accept_only(reader, "on or off", "")
    return keep_number(
        reader, VALUE_SWITCH, pick(reader, "off, on, 0, 1, false, true, no, yes", default) % 2)


cdef public int as_family(Reader* reader) noexcept nogil:
    accept_only(reader, "one of: auto, AF_INET, AF_INET6", "")
    cdef int index = pick(reader, "auto, AF_INET, AF_INET6, ipv4, ipv6", 0)
    if index == 0:
        return 0
    if index % 2 == 1:
        keep_text(reader, "AF_INET", TEXT_BYTES - 1)
        return AF_INET
    keep_text(reader, "AF_INET6", TEXT_BYTES - 1)
    return AF_INET6


cdef public int as_integer(Reader* reader, int default, int least, int most) noexcept nogil:
    cdef const char* text = reader.found.value
    cdef char bounds[32]
    cdef char* end
    snprintf(bounds, sizeof(bounds), "%d to %d", least, most)
    accept_only(reader, "a whole number from ", bounds)
    if text == NULL:
        return keep_number(reader, VALUE_NUMBER, default)
    # A leading zero means octal to NCCL, so it does in NCCL's variables, and only there.
    cdef bint decimal = strncmp(reader.found.origin, "NCCL_", 5) != 0 and not strpbrk(text, "xX")
    cdef long value = strtol(text, &end, 10 if decimal else 0)
    if end != text and end[0] == c'.':
        end += 1 + strspn(end + 1, "0")
    if end == text or not only_spaces(end) or not least <= value <= most:
        reject(reader)
    return keep_number(reader, VALUE_NUMBER, value)


cdef int64_t unit_ns(const char* unit) noexcept nogil:
    if only_spaces(unit) or position(unit, "s, sec, secs, second, seconds") >= 0:
        return SECOND_NS
    if position(unit, "ms, msec, millisecond, milliseconds") >= 0:
        return SECOND_NS // 1000
    if position(unit, "us, usec, microsecond, microseconds") >= 0:
        return 1000
    if position(unit, "h, hour, hours") >= 0:
        return 3600 * <int64_t>SECOND_NS
    if position(unit, "min, minute, minutes") >= 0:
        return 60 * <int64_t>SECOND_NS
    return 0


cdef int64_t unit_bytes(const char* unit) noexcept nogil:
    # As in scenarios: K is binary, as it is in nccl-tests, and kB is not.
    if only_spaces(unit) or position(unit, "b, byte, bytes") >= 0:
        return 1
    if position(unit, "k, ki, kib") >= 0:
        return 1 << 10
    if position(unit, "m, mi, mib") >= 0:
        return 1 << 20
    if position(unit, "kb") >= 0:
        return 1000
    return 1000000 if position(unit, "mb") >= 0 else 0


ctypedef int64_t (*Unit)(const char*) noexcept nogil


cdef int64_t quantity(const char* text, Unit unit) noexcept nogil:
    # A decimal number times its unit, or -1. Not strtod, whose point depends on the locale.
    cdef const char* whole = text + strspn(text, " \t")
    cdef int whole_digits = strspn(whole, "0123456789")
    cdef const char* fraction = whole + whole_digits + (whole[whole_digits] == c'.')
    cdef int fraction_digits = strspn(fraction, "0123456789")
    cdef int64_t scale = unit(fraction + fraction_digits)
    cdef int64_t total = 0
    cdef int64_t part = 0
    cdef int i
    if scale == 0 or whole_digits + fraction_digits == 0:
        return -1
    for i in range(whole_digits):
        total = 10 * total + (whole[i] - c'0') * scale
        if total > QUANTITY_MAX:
            return -1
    for i in range(fraction_digits - 1, -1, -1):
        part = (part + (fraction[i] - c'0') * scale) // 10
    return total + part


cdef public int64_t as_seconds(Reader* reader, int64_t default_ns) noexcept nogil:
    accept_only(reader, "a time such as 30, 0.5 s, 200 ms or 10 min", "")
    cdef const char* text = reader.found.value
    cdef int64_t total_ns = default_ns if text == NULL else quantity(text, unit_ns)
    if total_ns < 0:
        reject(reader)
    return keep_number(reader, VALUE_NANOSECONDS, max(total_ns, 0))


cdef public int as_size(Reader* reader, int default, int least, int most) noexcept nogil:
    cdef const char* text = reader.found.value
    cdef char bounds[64]
    snprintf(bounds, sizeof(bounds), "%d to %d bytes such as 4096, 64K or 1 MiB", least, most)
    accept_only(reader, "a size of ", bounds)
    if text == NULL:
        return keep_number(reader, VALUE_NUMBER, default)
    if strpbrk(text, "xX"):
        return as_integer(reader, default, least, most)
    cdef int64_t size = quantity(text, unit_bytes)
    if not least <= size <= most:
        reject(reader)
    return keep_number(reader, VALUE_NUMBER, size)


cdef int64_t unit_mbps(const char* unit) noexcept nogil:
    if position(unit, "g, gbit, gbit/s, gbps") >= 0:
        return 1000
    return position(unit, "m, mbit, mbit/s, mbps") >= 0


cdef public int as_rate(Reader* reader) noexcept nogil:
    cdef const char* text = reader.found.value
    accept_only(reader, "a rate such as 400G or 2500M, or 0", "")
    reader.row.kind = VALUE_TEXT
    if text == NULL:
        return -1
    cdef int64_t mbps = 0 if position(text, "0") == 0 else quantity(text, unit_mbps)
    if not 0 <= mbps <= RATE_MBPS_MAX:
        reject(reader)
    keep_text(reader, text, TEXT_BYTES - 1)
    return mbps


cdef public void as_text(Reader* reader, char* target) noexcept nogil:
    accept_only(reader, "text of under 512 characters", "")
    reader.row.kind = VALUE_TEXT
    if reader.found.value == NULL:
        return
    if strlen(reader.found.value) >= TEXT_BYTES:
        reject(reader)
    keep_text(reader, reader.found.value, TEXT_BYTES - 1)
    snprintf(target, TEXT_BYTES, "%s", reader.row.text)


cdef public void as_address_range(Reader* reader, WireOptions* options) noexcept nogil:
    cdef char address[64]
    cdef const char* value = reader.found.value
    cdef char* end
    cdef long most = 0
    accept_only(reader, "an address range such as 10.1.0.0/16 or fd00::/64", "")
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
        reject(reader)
    else:
        options.range_bits = 128 - most + bits
        snprintf(reader.row.text, TEXT_BYTES, "%s/%ld", address, bits)
        reader.row.kind = VALUE_TEXT
