# The sender's message queues: matching sends with posted buffers, and cutting them into chunks.
#
# Only the sender matches, from the receiver's posts, with one exception. A small message may go
# ahead in a frame ("eager"), which names the first post that could be meant for it; frames keep
# their order, so the receiver reaches the same match by itself.

from libc.stdint cimport uint32_t, uint64_t

from cext.core.due cimport due_ack
from cext.core.packet cimport CONTROL_SPAN, Post, ahead
from cext.core.state cimport Core, Flow, Peer, Request, Sent

cdef extern void sending_on_post(
    Core* core, Flow* flow, const Post* post, int priority) noexcept nogil
cdef extern void sending_on_withdraw(Core* core, Flow* flow, uint64_t buffer) noexcept nogil
cdef extern void sending_on_dropped(Core* core, Flow* flow, uint64_t buffer) noexcept nogil
# The receiver has closed the flow: every matched message that it did not list as dropped arrived.
cdef extern void sending_on_close(Core* core, Flow* flow) noexcept nogil
cdef extern void sending_end(Core* core, Flow* flow) noexcept nogil
# Cuts the next chunk of the backlog, which must not be empty, and spends a credit.
cdef extern void sending_cut(Core* core, Peer* peer, Sent* sent) noexcept nogil
cdef extern void sending_acknowledged(Request* request) noexcept nogil
# Completes the sends whose delivery is now certain.
cdef extern void sending_settle(Core* core, Peer* peer) noexcept nogil


cdef inline bint sending_lacks_credit(const Core* core, const Peer* peer) noexcept nogil:
    return peer.backlog != 0 and core.config.use_credit and ahead(peer.credit, peer.spent) <= 0


cdef inline uint64_t sending_demand(const Peer* peer) noexcept nogil:
    # Credit would lie idle while there is no pipe to use it on.
    return peer.backlog if peer.pipes == NULL or peer.pipes.ready != 0 else 0


cdef inline bint sending_needs_to_ask(const Core* core, const Peer* peer) noexcept nogil:
    return sending_lacks_credit(core, peer) and not peer.in_line and sending_demand(peer) != 0


cdef inline bint sending_may_owe_answer(const Core* core, const Peer* peer) noexcept nogil:
    # Where the CPU is the limit, a sender of chunks holds back its acknowledgement of frames. It
    # asks again with each chunk but the last, and with each packet that comes back.
    if (sending_demand(peer) == 0 or sending_lacks_credit(core, peer)
            or peer.horizon != peer.expected or peer.blocks_early != 0):
        return False
    if peer.backlog == 1:       # for one short round trip
        return 0 < 8 * peer.response_ns < core.config.jitter_ns
    return (                    # for a few posts, whose acknowledgement nothing waits for
        not peer.answer_awaited and 0 < 32 * peer.gap_ns < core.config.jitter_ns
        and peer.echo_count < CONTROL_SPAN // 4
        and <uint32_t>core.now_ns - peer.echoes[0].clock_ns < core.config.jitter_ns // 2)


cdef inline void sending_answer_if_owed(Core* core, Peer* peer) noexcept nogil:
    if peer.echo_count != 0 and peer.unanswered == 0 and not sending_may_owe_answer(core, peer):
        due_ack(core, peer)


cdef inline uint64_t chunks_in(const Peer* peer, uint64_t length) noexcept nogil:
    return (length + peer.chunk_bytes - 1) // peer.chunk_bytes if length != 0 else 1
