# The simulation's randomness: SplitMix64, so that one 64-bit seed fixes a whole run.

from libc.stdint cimport int64_t, uint64_t

cdef struct Rng:
    uint64_t state


cdef inline uint64_t hash64(uint64_t x) noexcept nogil:
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL
    return x ^ (x >> 31)


cdef inline uint64_t rng_next(Rng* rng) noexcept nogil:
    rng.state += 0x9e3779b97f4a7c15ULL
    return hash64(rng.state)


cdef inline int64_t rng_below(Rng* rng, int64_t bound) noexcept nogil:
    return <int64_t>(rng_next(rng) % <uint64_t>bound) if bound > 0 else 0


cdef inline bint rng_chance(Rng* rng, double probability) noexcept nogil:
    return probability > 0 and (rng_next(rng) >> 11) < probability * (1ULL << 53)
