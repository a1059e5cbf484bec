from libc.stdlib cimport strtol, strtoull
from libc.string cimport strcspn, strncasecmp, strncmp, strspn

cdef extern from *:
    const int64_t QUANTITY_MAX "100000000000000000LL"  # three years of nanoseconds

cdef enum:
    DIGITS_MAX = 64
    SECOND_NS = 1000000000

cdef struct Decimal:
    # It stays in digits, because strtod rounds, and its point depends on the locale.
    char digits[DIGITS_MAX]
    int count
    int point           # how many digits come before it; an exponent can move it outside them
    bint may_be_grouped  # like 4.096, which is 4096 in much of the world


cdef const char* skip_blanks(const char* text) noexcept nogil:
    text += strspn(text, " \t\r\n")
    while strncmp(text, "\xc2\xa0", 2) == 0:    # a no-break space
        text += 2 + strspn(text + 2, " \t\r\n")
    return text


cdef int take_word(const char** text, const char* words) noexcept nogil:
    # Takes the first word of a list such as "sec s" that the text starts with, whatever its case
    # and blanks. Returns its position, or -1.
    cdef const char* rest
    cdef int index = 0
    while words[0] != 0:
        rest = text[0]
        while words[0] not in b" \0" and strncasecmp(skip_blanks(rest), words, 1) == 0:
            rest = skip_blanks(rest) + 1
            words += 1
        if words[0] in b" \0":
            text[0] = rest
            return index
        words += strcspn(words, " ")
        words += words[0] != 0
        index += 1
    return -1


cdef const char* take_digits(const char* text, const char* allowed, Decimal* number) noexcept nogil:
    for _ in range(strspn(text, allowed)):
        if text[0] != c'_' and number.count < DIGITS_MAX:
            number.digits[number.count] = text[0] - c'0'
            number.count += 1
        text += 1
    return text


cdef bint take_decimal(const char** text, Decimal* number) noexcept nogil:
    cdef const char* rest = skip_blanks(text[0])
    cdef int sign, digits
    rest += rest[0] == c'+'
    number.count = 0
    if rest[0] != c'_':
        rest = take_digits(rest, "0123456789_", number)
    number.point = number.count
    if rest[0] == c'.':
        rest = take_digits(rest + 1, "0123456789", number)
    number.may_be_grouped = number.point <= 3 and number.count - number.point == 3
    if rest[0] in b"eE":
        sign = rest[1] in b"+-"
        digits = strspn(rest + 1 + sign, "0123456789")
        if 1 <= digits <= 2:
            number.point += strtol(rest + 1, NULL, 10)
            number.may_be_grouped = False
            rest += 1 + sign + digits
    text[0] = rest
    return 0 < number.count < DIGITS_MAX


cdef inline int digit_at(const Decimal* number, int place) noexcept nogil:
    return number.digits[place] if 0 <= place < number.count else 0


cdef bint is_zero_from(const Decimal* number, int place) noexcept nogil:
    while place < number.count and digit_at(number, place) == 0:
        place += 1
    return place >= number.count


cdef int64_t times(const Decimal* number, int64_t scale) noexcept nogil:
    cdef int64_t whole = 0
    cdef int64_t part = 0
    cdef int place
    for place in range(number.point):
        whole = 10 * whole + digit_at(number, place) * scale
        if whole > QUANTITY_MAX:
            return -1
    for place in range(number.count - 1, number.point - 1, -1):
        part = (part + digit_at(number, place) * scale) // 10
    return whole + part


cdef int64_t raised(int64_t base, int power) noexcept nogil:
    return base * raised(base, power - 1) if power > 0 else 1


cdef int64_t take_hexadecimal(const char** text) noexcept nogil:
    cdef unsigned long long value = strtoull(text[0], <char**>text, 16)
    return <int64_t>value if value <= <unsigned long long>QUANTITY_MAX else -1


cdef int64_t take_bytes(const char** text, bint whole) noexcept nogil:
    cdef Decimal number
    if strncasecmp(skip_blanks(text[0]), "0x", 2) == 0:
        return take_hexadecimal(text)
    if not take_decimal(text, &number):
        return -1
    cdef int power = take_word(text, "k m g t") + 1
    cdef bint says_binary = power != 0 and take_word(text, "i") == 0
    cdef bint says_bytes = take_word(text, "bytes byte b") >= 0
    if whole and power == 0 and (number.may_be_grouped or not is_zero_from(&number, number.point)):
        return -1
    return times(&number, raised(1000 if says_bytes and not says_binary else 1024, power))


cdef public int64_t quantity_bytes(const char** text) noexcept nogil:
    return take_bytes(text, True)


cdef public int64_t quantity_rough_bytes(const char** text) noexcept nogil:
    return take_bytes(text, False)


cdef public int64_t quantity_bits_per_second(const char** text) noexcept nogil:
    cdef Decimal number
    if not take_decimal(text, &number):
        return -1
    cdef int power = take_word(text, "k m g t") + 1
    cdef int bits = 0
    if take_word(text, "bytes byte") >= 0:
        bits = 8
    elif take_word(text, "bits bit be") >= 0:
        bits = 1
    elif take_word(text, "b") == 0:
        bits = 8 if (text[0] - 1)[0] == c'B' else 1
    take_word(text, "/sec /s ps")
    if power == 0 and bits == 0 and not is_zero_from(&number, 0):
        return -1
    return times(&number, raised(1000, power) * max(bits, 1))


cdef int64_t take_time_unit(const char** text) noexcept nogil:
    if take_word(text, "nanoseconds nanosecond nsec ns") >= 0:
        return 1
    if take_word(text, "microseconds microsecond usec us \xc2\xb5s \xce\xbcs") >= 0:
        return 1000
    if take_word(text, "milliseconds millisecond msec ms") >= 0:
        return 1000000
    if take_word(text, "minutes minute min") >= 0:
        return 60 * <int64_t>SECOND_NS
    if take_word(text, "hours hour h") >= 0:
        return 3600 * <int64_t>SECOND_NS
    take_word(text, "seconds second secs sec s")
    return SECOND_NS


cdef public int64_t quantity_nanoseconds(const char** text) noexcept nogil:
    cdef Decimal number
    if not take_decimal(text, &number):
        return -1
    return times(&number, take_time_unit(text))
