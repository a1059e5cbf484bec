# The simulation's randomness: SplitMix64, so that one 64-bit seed fixes a whole run.

from libc.stdint cimport int64_t, uint64_t

cdef struct Dice:
    uint64_t state


cdef inline uint64_t scramble(uint64_t x) noexcept nogil:
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL
    return x ^ (x >> 31)


cdef inline uint64_t dice_roll(Dice* dice) noexcept nogil:
    dice.state += 0x9e3779b97f4a7c15ULL
    return scramble(dice.state)


cdef inline int64_t dice_below(Dice* dice, int64_t bound) noexcept nogil:
    return <int64_t>(dice_roll(dice) % <uint64_t>bound) if bound > 0 else 0


cdef inline bint dice_chance(Dice* dice, double probability) noexcept nogil:
    return probability > 0 and (dice_roll(dice) >> 11) < probability * 9007199254740992.0
