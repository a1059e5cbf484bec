# Reduction kernels for host memory. Pointers need no alignment.
#
# Every operation commutes bit for bit and gives the same bits on every CPU: a NaN result is always
# the canonical one, min and max propagate NaN, and -0.0 is below 0.0. Integers wrap.

cdef extern from "cext/collective/kernels.h" nogil:
    enum:
        TYPE_INT8
        TYPE_UINT8
        TYPE_INT16
        TYPE_UINT16
        TYPE_INT32
        TYPE_UINT32
        TYPE_INT64
        TYPE_UINT64
        TYPE_FLOAT16
        TYPE_BFLOAT16
        TYPE_FLOAT32
        TYPE_FLOAT64
        TYPES

    enum:
        OP_SUM
        OP_PROD
        OP_MIN
        OP_MAX
        OP_AVG      # combines as a sum does
        OPS

    # `target` is `a` itself or overlaps neither operand.
    ctypedef void (*Combine)(char* target, const char* a, const char* b, size_t count) noexcept
    # Integers round towards zero.
    ctypedef void (*Divide)(char* target, size_t count, int divisor) noexcept

    ctypedef struct Kernels:
        const char* name
        size_t itemsize
        Combine combine[5]      # by operation
        Divide divide

    # The best kernels for this CPU or, if `portable`, those that any CPU runs.
    const Kernels* kernels_for(int type, bint portable) noexcept
    const char* op_name(int op) noexcept
