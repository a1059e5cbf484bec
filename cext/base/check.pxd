# Assertions. The released library links check_off.pyx, so the optimiser removes them all. The
# seeded tests, fuzzers and sanitizers link their own versions of these two functions instead.

cdef extern bint checks_enabled() noexcept nogil
cdef extern void check_failed(const char* invariant) noexcept nogil


cdef inline void check(bint holds, const char* invariant) noexcept nogil:
    # Only for what no peer and no caller can break. `holds` must have no side effects.
    if checks_enabled() and not holds:
        check_failed(invariant)
