# The one parser of sizes, rates and times. Settings and tuner policies call it directly, and Python
# calls it through cext/parsing. docs/settings.md lists the spellings.
#
# Each function reads a number and its unit from the start of `text[0]`, and moves that pointer past
# them. It returns the value, rounded down, or -1 if the text starts with no such quantity. The
# caller must check what follows, because an unknown unit is left there.

from libc.stdint cimport int64_t

ctypedef int64_t (*QuantityParser)(const char** text) noexcept nogil

# A number of bytes without a prefix such as K must be whole.
cdef extern int64_t quantity_bytes(const char** text) noexcept nogil
# Also takes a fraction of a byte, as a program that divides a size may give, and drops it.
cdef extern int64_t quantity_bytes_truncated(const char** text) noexcept nogil
cdef extern int64_t quantity_bits_per_second(const char** text) noexcept nogil
cdef extern int64_t quantity_nanoseconds(const char** text) noexcept nogil
