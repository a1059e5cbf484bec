# The sender's own queue: chunks that the wire has taken and the link has not yet carried.
#
# It is kept just long enough to cover the wire's reaction time, so that acknowledgements and small
# messages do not wait behind data, and so that delay is measured from when a chunk really left.
#
# Where the link's rate is known, the clock says when chunks leave; a NIC would say so a PCIe round
# trip late, and for a pipe not at all. Elsewhere the wire reports each departure.

from libc.stdint cimport int64_t, uint32_t

from cext.core.state cimport Core, Peer, Sent

cdef extern void lane_init(Core* core) noexcept nogil
# For when the idle round trip to a peer has been measured, on a link of known rate.
cdef extern void lane_meet(Core* core, const Peer* peer) noexcept nogil
cdef extern bint lane_has_room(Core* core) noexcept nogil
# Returns the chunk's ticket.
cdef extern uint32_t lane_enter(Core* core, const Peer* peer, Sent* sent) noexcept nogil
cdef extern void lane_expire(Core* core) noexcept nogil
cdef extern int64_t lane_deadline(const Core* core) noexcept nogil


cdef inline bint link_is_known(const Core* core) noexcept nogil:
    return core.config.link_bits_per_ns != 0


cdef inline int64_t lane_now(const Core* core) noexcept nogil:
    return core.now_ns - core.lane.epoch_ns


cdef inline bint lane_is_full(const Core* core) noexcept nogil:
    if link_is_known(core):
        return core.lane.free_ns > lane_now(core) + core.lane.lead_ns
    return core.lane.waiting >= <uint32_t>core.lane.limit


cdef inline bint lane_is_running_dry(const Core* core, const Peer* peer) noexcept nogil:
    if link_is_known(core):
        return core.lane.free_ns < lane_now(core) + 2 * peer.link_gap_ns
    return core.lane.waiting < 2


cdef inline void lane_rest(Core* core) noexcept nogil:
    # For when no chunk could go anyway, so that the lead is not blamed for an idle link.
    if link_is_known(core):
        core.lane.limited = False
