from libc.stdint cimport uint8_t
from libc.stdio cimport snprintf
from libc.stdlib cimport strtol, strtoll
from libc.string cimport (
    memset, strchr, strcmp, strcpy, strcspn, strlen, strncasecmp, strpbrk, strrchr, strspn, strstr)

from cext.base.check cimport check
from cext.base.fault cimport E_SETTING, fault_set
from cext.base.log cimport LOG_INFO, LOG_WARN, log_write
from cext.base.quantity cimport (
    QuantityParser, quantity_bits_per_second, quantity_bytes, quantity_bytes_truncated,
    quantity_nanoseconds)
from cext.base.varargs cimport va_end, va_list, va_start, vsnprintf
from cext.settings.sources cimport sources_find
from cext.wire.sockets cimport AF_INET, AF_INET6, inet_pton
from libc cimport errno

cdef enum:
    RATE_MBPS_MAX = 100000000       # 100 Tbit/s, which no link reaches and an int holds


cdef public void setting(
    Reader* reader, const char* name, const char* nccl_name, const char* default_text,
    const char* meaning,
) noexcept nogil:
    check(reader.row_count < ROWS_MAX, "the table has at most ROWS_MAX settings")
    cdef Row* row = &reader.table[reader.row_count] if reader.table != NULL else &reader.scratch
    memset(row, 0, sizeof(Row))
    row.name = reader.names[reader.row_count] = name
    row.nccl_name = reader.nccl_names[reader.row_count] = nccl_name
    row.default_text = default_text
    row.meaning = meaning
    reader.row = row
    reader.row_count += 1
    sources_find(&reader.sources, name, nccl_name, &reader.found)
    if reader.found.value != NULL:
        snprintf(row.origin, sizeof(row.origin), "%s", reader.found.origin)


cdef void describe_values(Reader* reader, const char* form, ...) noexcept nogil:
    cdef va_list arguments
    va_start(arguments, form)
    vsnprintf(reader.row.accepts, sizeof(reader.row.accepts), form, arguments)
    va_end(arguments)


cdef void reject(Reader* reader) noexcept nogil:
    if not reader.fault.code:
        fault_set(
            reader.fault, E_SETTING, "%s is '%.60s', but must be %s%s", reader.found.origin,
            reader.found.value, reader.row.accepts,
            "; replace its no-break space" if strstr(reader.found.value, "\xc2\xa0") else "")


cdef void log_meaning(Reader* reader, int level, const char* meaning) noexcept nogil:
    if reader.logs_surprises:
        log_write(
            level, "%s is '%.60s', which to NCCL, and so to uccl-py, means %s", reader.found.origin,
            reader.found.value, meaning)


cdef void ignore_as_nccl_does(Reader* reader) noexcept nogil:
    log_meaning(reader, LOG_WARN, "that it is not set")
    reader.found.value = NULL
    reader.found.by_nccl_name = False
    reader.row.origin[0] = 0


cdef int64_t store_number(Reader* reader, int kind, int64_t number) noexcept nogil:
    reader.row.kind = kind
    reader.row.number = number
    return number


cdef void store_text(Reader* reader, const char* text, int length) noexcept nogil:
    reader.row.kind = VALUE_TEXT
    snprintf(reader.row.text, TEXT_BYTES, "%.*s", length, text)


cdef inline bint is_blank(const char* rest) noexcept nogil:
    return rest[strspn(rest, " \t\r\n")] == 0


cdef inline const char* next_word(const char* words) noexcept nogil:
    words += strcspn(words, ",")
    return words + strspn(words, ", ")


cdef int find_word(const char* value, const char* words) noexcept nogil:
    # Returns the position of the value, in any letter case, in a list such as "a, b"; or -1.
    cdef size_t length
    cdef int index = 0
    value += strspn(value, " \t")
    while words[0] != 0:
        length = strcspn(words, ",")
        if strncasecmp(value, words, length) == 0 and is_blank(value + length):
            return index
        words = next_word(words)
        index += 1
    return -1


cdef int read_choice(Reader* reader, const char* words, int default) noexcept nogil:
    if reader.found.value == NULL:
        return default
    cdef int index = find_word(reader.found.value, words)
    if index < 0:
        reject(reader)
    return max(index, 0)


cdef public int as_choice(Reader* reader, const char* words) noexcept nogil:
    describe_values(reader, "one of: %s", words)
    cdef int index = read_choice(reader, words, 0)
    for _ in range(index):
        words = next_word(words)
    store_text(reader, words, strcspn(words, ","))
    return index


cdef int read_nccl_number(Reader* reader, int default, NcclMeaning meaning) noexcept nogil:
    # NCCL reads as much of the text as is a number in C. A text that starts with no number is 0.
    cdef char* end
    cdef char shown[16]
    errno.errno = 0
    cdef int64_t number = strtoll(reader.found.value, &end, 0)
    if errno.errno != 0:
        ignore_as_nccl_does(reader)
        return default
    cdef int value = meaning(number)
    snprintf(shown, sizeof(shown), "%d", value)
    if end == reader.found.value or not (is_blank(end) or end[strspn(end, " \t")] == c'#'):
        log_meaning(reader, LOG_WARN, shown)
    elif value != strtoll(reader.found.value, NULL, 10):
        log_meaning(reader, LOG_INFO, shown)
    return value


cdef int is_not_zero(int64_t number) noexcept nogil:
    return number != 0


cdef public bint as_switch(Reader* reader, bint default) noexcept nogil:
    describe_values(reader, "on or off")
    if reader.found.by_nccl_name:
        return store_number(reader, VALUE_SWITCH, read_nccl_number(reader, default, is_not_zero))
    cdef int index = read_choice(reader, "off, on, 0, 1, false, true, no, yes", default)
    return store_number(reader, VALUE_SWITCH, index % 2)


cdef public int as_family(Reader* reader) noexcept nogil:
    if (reader.found.by_nccl_name and strcmp(reader.found.value, "AF_INET") != 0
            and strcmp(reader.found.value, "AF_INET6") != 0):
        ignore_as_nccl_does(reader)
    cdef int index = as_choice(reader, "auto, AF_INET, AF_INET6")
    if index == 0:
        reader.row.kind = VALUE_ABSENT
        return 0
    return AF_INET if index == 1 else AF_INET6


cdef public int as_nccl_integer(
    Reader* reader, int default, int least, int most, NcclMeaning meaning,
) noexcept nogil:
    cdef const char* text = reader.found.value
    cdef char* end
    describe_values(reader, "a whole number from %d to %d", least, most)
    if text == NULL:
        return store_number(reader, VALUE_NUMBER, default)
    if reader.found.by_nccl_name and meaning != NULL:
        return store_number(reader, VALUE_NUMBER, read_nccl_number(reader, default, meaning))
    # Unlike in NCCL's variables, a leading 0 does not mean octal. 2.0 is a whole number too.
    cdef long value = strtol(text, &end, 16 if strpbrk(text, "xX") else 10)
    if end != text and end[0] == c'.':
        end += 1 + strspn(end + 1, "0")
    if end == text or not is_blank(end) or not least <= value <= most:
        reject(reader)
    return store_number(reader, VALUE_NUMBER, value)


cdef public int as_integer(Reader* reader, int default, int least, int most) noexcept nogil:
    return as_nccl_integer(reader, default, least, most, NULL)


cdef int64_t read_quantity(Reader* reader, QuantityParser read) noexcept nogil:
    # Returns -1 unless the whole text is such a quantity.
    cdef const char* rest = reader.found.value
    cdef int64_t value = read(&rest)
    return value if is_blank(rest) else -1


cdef public int64_t as_time_ns(Reader* reader, int64_t default_ns) noexcept nogil:
    describe_values(reader, "a time such as 30, 0.5 s, 200 ms or 10 min")
    if reader.found.value == NULL:
        return store_number(reader, VALUE_NANOSECONDS, default_ns)
    cdef int64_t total_ns = read_quantity(reader, quantity_nanoseconds)
    if total_ns < 0:
        reject(reader)
    return store_number(reader, VALUE_NANOSECONDS, max(total_ns, 0))


cdef int read_size(Reader* reader, QuantityParser read, int least, int most) noexcept nogil:
    describe_values(reader, "a size of %d to %d bytes such as 4096 or 32K", least, most)
    if reader.found.value == NULL:
        return store_number(reader, VALUE_NUMBER, 0)
    cdef int64_t size = read_quantity(reader, read)
    if not least <= size <= most:
        reject(reader)
    return store_number(reader, VALUE_NUMBER, size)


cdef public int as_size(Reader* reader, int least, int most) noexcept nogil:
    return read_size(reader, quantity_bytes_truncated, least, most)


cdef public int as_mtu(Reader* reader, int least, int most) noexcept nogil:
    # People say 9K for 9000 as well as for 9216, and too high a guess would lose every packet.
    if reader.found.value != NULL and find_word(reader.found.value, "9k, 9 k") >= 0:
        describe_values(reader, "a whole number of bytes, such as 9000 or 9216")
        reject(reader)
    return read_size(reader, quantity_bytes, least, most)


cdef public int as_mebibytes(Reader* reader, int default, int most) noexcept nogil:
    cdef const char* text = reader.found.value
    describe_values(reader, "a size such as 8G, or a number of MiB")
    if text == NULL:
        return store_number(reader, VALUE_NUMBER, default)
    cdef bint has_unit = strpbrk(text, "bBkKmMgGtT") != NULL and strpbrk(text, "xX") == NULL
    if not has_unit:
        return as_integer(reader, default, 0, most)
    cdef int64_t size = read_quantity(reader, quantity_bytes)
    if not 0 <= size <= <int64_t>most << 20:
        reject(reader)
    return store_number(reader, VALUE_NUMBER, (size + (1 << 20) - 1) >> 20)


cdef public int as_rate_mbps(Reader* reader) noexcept nogil:
    describe_values(reader, "a rate such as 400G, 2500 Mbit/s or 50 GB/s, from 1M to 100T; or 0")
    reader.row.kind = VALUE_TEXT
    if reader.found.value == NULL:
        return -1
    cdef int64_t rate = read_quantity(reader, quantity_bits_per_second)
    cdef long long mbps = rate // 1000000
    if rate != 0 and not 1 <= mbps <= RATE_MBPS_MAX:
        reject(reader)
    if mbps % 1000 == 0:
        snprintf(reader.row.text, TEXT_BYTES, "%lldG", mbps // 1000)
    else:
        snprintf(reader.row.text, TEXT_BYTES, "%lldM", mbps)
    return mbps


cdef void describe_text(Reader* reader, int capacity) noexcept nogil:
    describe_values(reader, "text of under %d characters", capacity)
    reader.row.kind = VALUE_TEXT


cdef public void as_text(Reader* reader, char* target) noexcept nogil:
    describe_text(reader, TEXT_BYTES)
    if reader.found.value == NULL:
        return
    if strlen(reader.found.value) >= TEXT_BYTES:
        reject(reader)
    store_text(reader, reader.found.value, TEXT_BYTES - 1)
    snprintf(target, TEXT_BYTES, "%s", reader.row.text)


cdef public void as_filter(Reader* reader, char* target, size_t shortest) noexcept nogil:
    describe_text(reader, FILTER_BYTES)
    if reader.found.by_nccl_name and strlen(reader.found.value) < shortest:
        ignore_as_nccl_does(reader)
    cdef const char* text = reader.found.value
    cdef int length = 0
    if text == NULL:
        return
    while text[0] != 0 and length < FILTER_BYTES - 1:
        target[length] = text[0]
        if text[0] != c' ' or reader.found.by_nccl_name:    # to NCCL a space is part of a name
            length += 1
        text += 1
    target[length] = 0
    if text[0] != 0 and not reader.found.by_nccl_name:
        reject(reader)
    elif text[0] != 0 and strchr(target, c',') != NULL:
        # Drop the name that was cut short. NCCL reads only 32 names, and more than that fit.
        strrchr(target, c',')[0] = 0
    if strpbrk(target, " \"'") != NULL:
        log_meaning(reader, LOG_WARN, "names with spaces or quotes in them, which no device has")
    strcpy(reader.row.text, target)


cdef public void as_address_range(Reader* reader, WireOptions* options) noexcept nogil:
    cdef char address[64]
    cdef const char* value = reader.found.value
    cdef char* end = ""
    cdef long most = 0
    describe_values(reader, "an address range such as 10.1.0.0/16 or fd00::/64")
    if value == NULL:
        return
    cdef int length = strcspn(value, "/")
    snprintf(address, sizeof(address), "%.*s", length, value)
    if inet_pton(AF_INET, address, <uint8_t*>options.range.ip + 12) == 1:
        options.range.ip[10] = options.range.ip[11] = 0xff      # an IPv4-mapped address
        most = 32
    elif inet_pton(AF_INET6, address, <uint8_t*>options.range.ip) == 1:
        most = 128
    cdef long bits = strtol(value + length + 1, &end, 10) if value[length] != 0 else most
    if reader.found.by_nccl_name:
        # NCCL wants a prefix length, and an IPv4 range unless it was told to use IPv6.
        if (value[length] == 0 or not 0 < bits <= most
                or most != (128 if options.rdma_family == AF_INET6 else 32)):
            ignore_as_nccl_does(reader)
            return
    elif most == 0 or not 0 <= bits <= most or end == value + length + 1 or not is_blank(end):
        reject(reader)
        return
    options.range_bits = 128 - most + bits
    options.range_is_rdma = reader.found.by_nccl_name
    snprintf(reader.row.text, TEXT_BYTES, "%s/%ld", address, bits)
    reader.row.kind = VALUE_TEXT


cdef public void as_port_range(Reader* reader, WireOptions* options) noexcept nogil:
    cdef char* end
    describe_values(reader, "a range of two or more ports, such as 50000-50199")
    if reader.found.value == NULL:
        return
    cdef long first = strtol(reader.found.value, &end, 10)
    # iptables writes a colon between the two, and sysctl a space.
    cdef long last = strtol(end + strspn(end, " \t-:"), &end, 10)
    if not is_blank(end) or not 0 < first < last <= 65535:
        reject(reader)
    else:
        options.first_port = first
        options.last_port = last
        snprintf(reader.row.text, TEXT_BYTES, "%ld-%ld", first, last)
        reader.row.kind = VALUE_TEXT
