# Bit counting, which the compiler does in one instruction.

cdef extern from * nogil:
    int count_bits "__builtin_popcountll" (unsigned long long)
    int lowest_bit "__builtin_ctzll" (unsigned long long)    # of a value that is not 0
