# Each rank's part in a collective, run by the real executor on that rank's core.

from libc.stdint cimport int64_t

from cext.collective.comm cimport Call, Comm
from cext.collective.program cimport Program
from cext.collective.signature cimport Signature
from cext.sim.cluster.fleet cimport Member

cdef struct Part:
    # Set before part_enlist; the comm's flows, before part_start
    Member* member
    Comm comm
    Signature signature
    Program* program
    char* memory            # as long as its input and its output. Only small messages touch it
    int64_t delay_ns

    Part* next              # of its member
    Call* run
    int64_t finished_ns

# Also rewrites the program, so that it sends the same messages and moves no bytes in memory.
cdef extern void part_enlist(Part* part) noexcept nogil
cdef extern void part_start(Part* part) noexcept nogil
# Counts the member's parts that have just finished.
cdef extern void parts_review(Member* member) noexcept nogil
