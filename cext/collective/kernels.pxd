# Reduction kernels for host memory. Pointers need no alignment.
#
# Every operation commutes bit for bit and gives the same bits on every CPU: a NaN result is always
# the canonical one, min and max propagate NaN, and -0.0 is below 0.0. Integers wrap, and a
# finite float8 result beyond the range becomes the largest value.
#
# An average must not overflow where its sum would. A float of 16 bits or more is scaled: a partial
# result of k ranks holds their sum divided by k rounded up to a power of two. The other types are
# widened, summed as `wide_type`, and narrowed with the division.

from libc.stdint cimport uint32_t

cdef extern from "cext/collective/kernels.h" nogil:
    enum:
        TYPES
        OP_SUM
        OP_AVG
        OPS

    ctypedef struct Weights:
        # The result is (a * weights.a + b * weights.b) / weights.divisor.
        float a
        float b
        float divisor

    # `target` is `a` itself or overlaps neither operand.
    ctypedef void (*Combine)(char* target, const char* a, const char* b, size_t count) noexcept
    ctypedef void (*Average)(
        char* target, const char* a, const char* b, size_t count, Weights weights) noexcept
    # `target` does not overlap `source`. Integers round towards zero.
    ctypedef void (*Widen)(char* target, const char* source, size_t count) noexcept
    ctypedef void (*Narrow)(char* target, const char* source, size_t count, int ranks) noexcept

    ctypedef struct Kernels:
        const char* name
        size_t itemsize
        Combine combine[4]      # by operation, except OP_AVG
        Average average         # NULL for a type that is widened
        Widen widen             # this field and the later ones are 0 for a type that is scaled
        Narrow narrow
        int wide_type
        size_t wide_itemsize    # of one widened element; a 64-bit integer becomes two `wide_type`

    # The weights for operands that each hold the inputs of so many ranks. With `last`, the result
    # is the mean itself.
    Weights weights_for(uint32_t a_ranks, uint32_t b_ranks, bint last) noexcept
    # The best kernels for this CPU or, if `portable`, those that any CPU runs.
    const Kernels* kernels_for(int type, bint portable) noexcept
    const char* op_name(int op) noexcept
