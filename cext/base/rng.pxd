# The xoshiro256** generator. It is seeded from outside, so a run can be repeated.

from libc.stdint cimport uint32_t, uint64_t


cdef inline uint64_t rotate_left(uint64_t value, int bits) noexcept nogil:
    return (value << bits) | (value >> (64 - bits))


cdef inline uint64_t scramble(uint64_t x) noexcept nogil:
    # The finaliser of SplitMix64.
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL
    return x ^ (x >> 31)


cdef inline uint64_t random_next(uint64_t* state) noexcept nogil:
    cdef uint64_t result = rotate_left(state[1] * 5, 7) * 9
    cdef uint64_t shifted = state[1] << 17
    state[2] ^= state[0]
    state[3] ^= state[1]
    state[1] ^= state[2]
    state[0] ^= state[3]
    state[2] ^= shifted
    state[3] = rotate_left(state[3], 45)
    return result


cdef inline uint32_t random_below(uint64_t* state, uint32_t bound) noexcept nogil:
    return ((random_next(state) >> 32) * bound) >> 32


cdef inline void random_seed(uint64_t* state, const uint64_t* seed, uint64_t salt) noexcept nogil:
    # Every word depends on the whole seed, so that small or similar seeds give unrelated streams.
    cdef uint64_t mixed = salt
    cdef int i
    for i in range(8):
        mixed = scramble(mixed + seed[i % 4] + 0x9e3779b97f4a7c15ULL)
        state[i % 4] = mixed
