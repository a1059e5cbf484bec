# The sender's own queue: chunks that the wire has taken and the link has not yet carried.
#
# It is kept just long enough to cover the wire's reaction time, so that acknowledgements and small
# messages do not wait behind data, and so that delay is measured from when a chunk really left.

from libc.stdint cimport int64_t, uint32_t

from cext.core.state cimport Core, Sent

cdef enum:
    LANE_MIN = 4

cdef extern bint lane_has_room(Core* core) noexcept nogil
# Returns the chunk's ticket.
cdef extern uint32_t lane_enter(Core* core, Sent* sent) noexcept nogil
cdef extern void lane_expire(Core* core) noexcept nogil
cdef extern int64_t lane_deadline(const Core* core) noexcept nogil
