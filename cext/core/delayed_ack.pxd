# When an ACK may wait. No timer is involved: it waits only for a packet that is sure to follow.

from cext.core.sending cimport demand_of
from cext.core.state cimport *


cdef inline uint32_t chunks_per_ack(const State* state, const Route* route) noexcept nogil:
    # How many chunks of a stream one ACK serves.
    cdef const AckTuning* tuning = &state.core.tuning.ack
    cdef const Config* config = &state.core.config
    cdef uint32_t allowed = min(<uint32_t>route.grants.window, route.port.budget.limit)
    cdef uint32_t worthwhile = tuning.every_bytes // route.peer.session.chunk_bytes
    if budget_chunk_gap(&route.port.budget) != 0:
        worthwhile = max(worthwhile, <uint32_t>(
            config.refill_ns // (tuning.per_refill * budget_chunk_gap(&route.port.budget))))
    return max(tuning.every_min_chunks, min(
        worthwhile, tuning.every_max_bursts * config.burst_max,
        allowed // (tuning.per_window * route.peer.session.chunk_credits)))


cdef inline void ack_chunk(const State* state, Route* route, bint more) noexcept nogil:
    # Schedules the ACK of a chunk, unless its FLAG_MORE promises another that can share it.
    if route.ack.unacked_chunks == 1 and more:
        next_ack_set_quota(&route.ack, chunks_per_ack(state, route))
    if not (more and route.ack.more_expected) or route.ack.unacked_chunks >= route.ack.quota:
        schedule_ack(&route.due)


cdef inline uint32_t segment_span(const State* state) noexcept nogil:
    # Segments need no credit, so all peers' together must fit in the wire while we are not reading.
    cdef const CreditTuning* tuning = &state.core.tuning.credit
    return min(<uint32_t>CONTROL_SPAN, max(tuning.span_min_segments, <uint32_t>(
        state.core.config.capacity * tuning.segments_share) // state.sessions.size))


cdef inline bint frame_ack_may_wait(const Core* core, const Route* route) noexcept nogil:
    # Where the CPU is the limit, a sender of chunks delays its ACK of the peer's frames. This is
    # asked again with each of its chunks but the last, and with each packet that comes back.
    cdef const AckTuning* tuning = &core.tuning.ack
    cdef const Sack* sack = &route.peer.sack
    cdef const NextAck* ack = &route.ack
    cdef int64_t jitter_ns = core.config.jitter_ns
    if (demand_of(route) == 0 or allowance_is_short(&route.allowance)
            or sack.end != sack.expected or route.peer.control_rx.early_mask != 0):
        return False
    if route.peer.send_queue.backlog <= route.peer.session.copy_credits:
        # The ACK of our last chunk will ask again, one short round trip from now.
        return 0 < tuning.fast_responses_per_jitter * route.delay.response_ns < jitter_ns
    # Nothing waits for the ACK of a CTS, so a few of those can share one.
    return (
        not ack.awaited
        and 0 < tuning.fast_gaps_per_jitter * route.window.chunk_gap_ns < jitter_ns
        and ack.echo_count * tuning.holds_per_span < segment_span(<const State*>core)
        and <uint32_t>core.now_ns - ack.echoes[0].clock_ns
        < scaled(jitter_ns, tuning.hold_max_jitters))


cdef inline void ack_frames_if_due(const Core* core, Route* route) noexcept nogil:
    if (route.ack.echo_count != 0 and route.ack.unacked_chunks == 0
            and not frame_ack_may_wait(core, route)):
        schedule_ack(&route.due)


cdef inline bint reply_can_carry_ack(const State* state) noexcept nogil:
    # Whether all that is due is one ACK of frames, from a peer that has no chunks to send.
    cdef const Port* port = state.ports[0]
    cdef const Route* route = NULL
    while port != NULL:
        if port.schedule.data.first != NULL or (
                route != NULL and port.schedule.control.first != NULL):
            return False
        if route == NULL:
            route = <const Route*>list_first(&port.schedule.control)
        port = port.next
    return (
        route != NULL and route.due.control_node.next == NULL and route.ack.unacked_chunks == 0
        and route.peer.control_tx.unsent.first == NULL
        and state.mailbox_schedule.control.first == NULL
        and route.grants.demand == route.grants.received)
