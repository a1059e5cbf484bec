# When an ACK may wait. No timer is involved: it waits only for a packet that is sure to follow.

from cext.core.sending cimport demand_of
from cext.core.state cimport *


cdef inline uint32_t chunks_per_ack(const State* state, const Peer* peer) noexcept nogil:
    # How many chunks of a stream one ACK serves.
    cdef const AckTuning* tuning = &state.core.tuning.ack
    cdef const Config* config = &state.core.config
    cdef uint32_t allowed = min(<uint32_t>peer.grants.window, state.budget.limit)
    cdef uint32_t worthwhile = tuning.every_bytes // peer.session.chunk_bytes
    if budget_chunk_gap(&state.budget) != 0:
        worthwhile = max(worthwhile, <uint32_t>(
            config.refill_ns // (tuning.per_refill * budget_chunk_gap(&state.budget))))
    return max(tuning.every_min_chunks, min(
        worthwhile, tuning.every_max_bursts * config.burst_max,
        allowed // (tuning.per_window * peer.session.chunk_credits)))


cdef inline void ack_chunk(const State* state, Peer* peer, bint more) noexcept nogil:
    # Schedules the ACK of a chunk, unless its FLAG_MORE promises another that can share it.
    if peer.sack.unacked_chunks == 1 and more:
        sack_set_quota(&peer.sack, chunks_per_ack(state, peer))
    if not (more and peer.sack.more_expected) or peer.sack.unacked_chunks >= peer.sack.quota:
        schedule_ack(&peer.due)


cdef inline uint32_t segment_span(const State* state) noexcept nogil:
    # Segments need no credit, so all peers' together must fit in the wire while we are not reading.
    cdef const CreditTuning* tuning = &state.core.tuning.credit
    return min(<uint32_t>CONTROL_SPAN, max(tuning.span_min_segments, <uint32_t>(
        state.core.config.capacity * tuning.segments_share) // state.sessions.size))


cdef inline bint frame_ack_may_wait(const Core* core, const Peer* peer) noexcept nogil:
    # Where the CPU is the limit, a sender of chunks delays its ACK of the peer's frames. This is
    # asked again with each of its chunks but the last, and with each packet that comes back.
    cdef const AckTuning* tuning = &core.tuning.ack
    cdef const Sack* sack = &peer.sack
    cdef int64_t jitter_ns = core.config.jitter_ns
    if (demand_of(peer) == 0 or send_queue_lacks_credit(&peer.send_queue)
            or sack.end != sack.expected or peer.control_rx.early_mask != 0):
        return False
    if peer.send_queue.backlog <= peer.session.copy_credits:
        # The ACK of our last chunk will ask again, one short round trip from now.
        return 0 < tuning.fast_responses_per_jitter * peer.delay.response_ns < jitter_ns
    # Nothing waits for the ACK of a CTS, so a few of those can share one.
    return (
        not sack.ack_awaited
        and 0 < tuning.fast_gaps_per_jitter * peer.window.chunk_gap_ns < jitter_ns
        and sack.echo_count * tuning.holds_per_span < segment_span(<const State*>core)
        and <uint32_t>core.now_ns - sack.echoes[0].clock_ns
        < scaled(jitter_ns, tuning.hold_max_jitters))


cdef inline void ack_frames_if_due(const Core* core, Peer* peer) noexcept nogil:
    if (peer.sack.echo_count != 0 and peer.sack.unacked_chunks == 0
            and not frame_ack_may_wait(core, peer)):
        schedule_ack(&peer.due)


cdef inline bint reply_can_carry_ack(const State* state) noexcept nogil:
    # Whether all that is due is one ACK of frames, from a peer that has no chunks to send.
    cdef const Peer* peer = <const Peer*>list_first(&state.schedule.control)
    return (
        peer != NULL and peer.due.control_node.next == NULL and state.schedule.data.first == NULL
        and peer.sack.unacked_chunks == 0 and peer.control_tx.unsent.first == NULL
        and peer.grants.demand == peer.grants.received)
