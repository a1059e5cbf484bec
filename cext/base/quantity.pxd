# Sizes, rates and times as people write them; docs/settings.md gives the spellings. The same are
# read in Python by uccl_scheduler._units, and tests/runtime/test_quantities.py holds both to them.
#
# Each function reads a number and its unit from the start of `text[0]`, and moves that past them.
# It returns the value, rounded down, or -1 if there is no such quantity.

from libc.stdint cimport int64_t

cdef extern int64_t quantity_bytes(const char** text) noexcept nogil
# The same, but a number without a unit may have a fraction.
cdef extern int64_t quantity_rough_bytes(const char** text) noexcept nogil
cdef extern int64_t quantity_bits_per_second(const char** text) noexcept nogil
cdef extern int64_t quantity_nanoseconds(const char** text) noexcept nogil
