# The simulation's randomness: SplitMix64, so that one 64-bit seed fixes a whole run.

from libc.stdint cimport int64_t, uint64_t

from cext.base.rng cimport scramble

cdef struct Rng:
    uint64_t state


cdef inline uint64_t rng_next(Rng* rng) noexcept nogil:
    rng.state += 0x9e3779b97f4a7c15ULL
    return scramble(rng.state)


cdef inline int64_t rng_below(Rng* rng, int64_t bound) noexcept nogil:
    return <int64_t>(rng_next(rng) % <uint64_t>bound) if bound > 0 else 0


cdef inline bint rng_chance(Rng* rng, double probability) noexcept nogil:
    return probability > 0 and (rng_next(rng) >> 11) < probability * (1ULL << 53)
