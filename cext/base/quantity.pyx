from libc.stdlib cimport strtol, strtoull
from libc.string cimport strlen, strncasecmp, strspn

cdef extern from *:
    # Three years of nanoseconds. Ten times as much still fits in 64 bits.
    const int64_t QUANTITY_MAX "100000000000000000LL"

cdef enum:
    DIGITS_MAX = 64
    SECOND_NS = 1000000000

cdef struct Decimal:
    # A number is kept as digits, because strtod rounds, and its point depends on the locale.
    char digits[DIGITS_MAX]
    int count
    int point               # how many digits precede the point; an exponent can move it past them
    bint may_be_grouped     # the number looks like 4.096, which is 4096 in much of the world


cdef inline const char* skip_blanks(const char* text) noexcept nogil:
    return text + strspn(text, " \t\r\n")


cdef bint take(const char** text, const char* word) noexcept nogil:
    # Moves past the word, in any letter case, if it is the next thing in the text.
    cdef const char* rest = skip_blanks(text[0])
    if strncasecmp(rest, word, strlen(word)) != 0:
        return False
    text[0] = rest + strlen(word)
    return True


cdef bint take_name(const char** text, const char* name) noexcept nogil:
    # Moves past the name of a unit, in the singular or the plural.
    if not take(text, name):
        return False
    text[0] += text[0][0] in b"sS"
    return True


cdef int take_prefix(const char** text) noexcept nogil:
    # Returns the power of 1000 or 1024 that the prefix stands for, or 0 if there is none.
    return (
        1 if take(text, "k") else 2 if take(text, "m") else 3 if take(text, "g") else
        4 if take(text, "t") else 0)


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


cdef int64_t multiply(const Decimal* number, int64_t factor) noexcept nogil:
    # Returns the product, rounded down, or -1 if it is too large.
    cdef int64_t whole = 0
    cdef int64_t fraction = 0
    cdef int place
    for place in range(number.point):
        whole = 10 * whole + digit_at(number, place) * factor
        if whole > QUANTITY_MAX:
            return -1
    for place in range(number.count - 1, number.point - 1, -1):
        fraction = (fraction + digit_at(number, place) * factor) // 10
    return whole + fraction


cdef int64_t power_of(int64_t base, int power) noexcept nogil:
    return base * power_of(base, power - 1) if power > 0 else 1


cdef int64_t take_bytes(const char** text, bint must_be_whole) noexcept nogil:
    cdef Decimal number
    cdef unsigned long long value
    if strncasecmp(skip_blanks(text[0]), "0x", 2) == 0:
        value = strtoull(text[0], <char**>text, 16)
        return <int64_t>value if value <= <unsigned long long>QUANTITY_MAX else -1
    if not take_decimal(text, &number):
        return -1
    cdef int power = take_prefix(text)
    cdef bint says_binary = power != 0 and take(text, "i")
    cdef bint is_decimal = (take_name(text, "byte") or take(text, "b")) and not says_binary
    if must_be_whole and power == 0 and (
            number.may_be_grouped or not is_zero_from(&number, number.point)):
        return -1
    return multiply(&number, power_of(1000 if is_decimal else 1024, power))


cdef public int64_t quantity_bytes(const char** text) noexcept nogil:
    return take_bytes(text, must_be_whole=True)


cdef public int64_t quantity_bytes_truncated(const char** text) noexcept nogil:
    return take_bytes(text, must_be_whole=False)


cdef public int64_t quantity_bits_per_second(const char** text) noexcept nogil:
    cdef Decimal number
    if not take_decimal(text, &number):
        return -1
    cdef int power = take_prefix(text)
    cdef bint says_bytes = take_name(text, "byte")
    cdef bint has_unit = says_bytes or take_name(text, "bit") or take(text, "b")
    cdef int unit_bits = 8 if says_bytes or (has_unit and (text[0] - 1)[0] == c'B') else 1
    if not take(text, "/s"):
        take(text, "ps")
    if power == 0 and not has_unit and not is_zero_from(&number, 0):
        return -1       # nobody who writes a bare 400 means bits per second
    return multiply(&number, power_of(1000, power) * unit_bits)


cdef int64_t take_time_unit_ns(const char** text) noexcept nogil:
    if take_name(text, "nanosecond") or take(text, "ns"):
        return 1
    if take_name(text, "microsecond") or take(text, "us"):
        return 1000
    if take_name(text, "millisecond") or take(text, "ms"):
        return 1000000
    if take_name(text, "minute") or take(text, "min"):
        return 60 * <int64_t>SECOND_NS
    if take_name(text, "hour") or take(text, "h"):
        return 3600 * <int64_t>SECOND_NS
    if not take_name(text, "second"):
        take(text, "s")
    return SECOND_NS


cdef public int64_t quantity_nanoseconds(const char** text) noexcept nogil:
    cdef Decimal number
    if not take_decimal(text, &number):
        return -1
    return multiply(&number, take_time_unit_ns(text))
