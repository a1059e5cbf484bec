# The sender's record of what is unacknowledged, and the detection of loss.
#
# Paths overtake one another, so a gap in the sequence proves nothing. A packet is lost when a later
# chunk on its own path has arrived, or when any packet has arrived that left more than an allowance
# after it. Both compare what the receiver saw with when packets left, so neither is fooled by a
# late acknowledgement or a descheduled process. A pipe repairs its own losses, so there the same
# evidence, with a far longer allowance, shows a stall.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.base.list cimport list_first
from cext.core.packet cimport SEQUENCE_SPAN, Control
from cext.core.state cimport Core, Flow, Peer, Sent

# A record for the next chunk, or the next of peer.blocks. If memory is short, dooms the peer and
# returns NULL.
cdef extern Sent* recovery_new(Core* core, Peer* peer, bint block) noexcept nogil
# The oldest lost block, or chunk; there must be one.
cdef extern Sent* recovery_first_lost(Peer* peer, bint block) noexcept nogil
# Notes a transmission in the packet whose number is peer.number.
cdef extern void recovery_sent(Core* core, Peer* peer, Sent* sent, uint32_t path) noexcept nogil
# Takes in a control packet's echoes and acknowledgements. True if anything new was acknowledged.
cdef extern bint recovery_on_ack(
    Core* core, Peer* peer, const Control* control, int64_t arrived_ns) noexcept nogil
# Has the oldest block go again with a probe: it is small, and everything waits for it.
cdef extern void recovery_repeat_block(Peer* peer) noexcept nogil
# The flow's chunks keep their sequence numbers, but lose their payload.
cdef extern void recovery_cancel(Core* core, Flow* flow) noexcept nogil
# All but the first `landed` chunks that went by the pipe are lost.
cdef extern void recovery_on_fenced(Peer* peer, uint64_t pipe, uint64_t landed) noexcept nogil
cdef extern void recovery_forget(Core* core, Peer* peer) noexcept nogil


cdef inline Sent* recovery_oldest(const Peer* peer) noexcept nogil:
    # The oldest unacknowledged chunk; failing that, block.
    return <Sent*>list_first(&peer.sent if peer.sent.first != NULL else &peer.sent_blocks)


cdef inline bint recovery_has_room(const Peer* peer) noexcept nogil:
    cdef const Sent* oldest = <const Sent*>list_first(&peer.sent)
    return oldest == NULL or <uint32_t>(peer.sequence - oldest.sequence) < SEQUENCE_SPAN
