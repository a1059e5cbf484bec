# A function that returns `Rare` returns nothing, and is seldom called. The compiler keeps it out of
# its callers, which would otherwise save and restore its registers for every packet.

cdef extern from *:
    ctypedef void Rare "__attribute__((cold, noinline)) void"
    ctypedef bint RareTest "__attribute__((cold, noinline)) int"     # the same, with an answer
    # Like Rare, but it is still compiled for speed.
    ctypedef void Apart "__attribute__((noinline)) void"
