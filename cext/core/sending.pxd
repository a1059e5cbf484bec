# Rules of sending that span several mechanisms: demand, pipes, and the restart of the window.

from cext.core.state cimport *


cdef inline uint64_t demand_of(const Peer* peer) noexcept nogil:
    # No demand is declared while there is no pipe, since the credit would lie idle.
    return peer.send_queue.backlog if peer.pipes == NULL or peer.pipes.ready != 0 else 0


cdef inline bint must_ask_for_credit(const Peer* peer) noexcept nogil:
    return (
        send_queue_lacks_credit(&peer.send_queue) and not peer.send_queue.demand_known
        and demand_of(peer) != 0)


cdef inline uint32_t least_chunk_size(const State* state, const Peer* peer) noexcept nogil:
    # In credits. A smaller chunk would cost more in headers, or take the link less time than it
    # takes the CPU. Where hosts are late, that costs far more than a collision does.
    cdef const SprayTuning* tuning = &state.core.tuning.spray
    cdef uint32_t least = tuning.chunk_min_credits
    if state.budget.gap_ns != 0:
        least = max(least, <uint32_t>min(max(
            tuning.chunk_min_ns, tuning.chunk_min_latenesses * peer.delay.late_ns,
        ) / state.budget.gap_ns, peer.session.chunk_credits))
    return min(least, peer.session.chunk_credits)


cdef inline uint32_t chunk_size(const State* state, const Peer* peer) noexcept nogil:
    # In credits. While there is little to send, smaller chunks spread it over several pipes.
    cdef uint32_t full = peer.session.chunk_credits
    cdef uint32_t parts = state.core.tuning.spray.chunks_per_load
    cdef uint64_t load = peer.send_queue.backlog + peer.recovery.inflight
    if load >= parts * full or peer.pipes == NULL or peer.pipes.count[True] == 1:
        return full
    return max(<uint32_t>(load + parts - 1) // parts, least_chunk_size(state, peer))


cdef inline void schedule_backlog(const Core* core, Peer* peer, uint64_t before) noexcept nogil:
    # Schedules the peer if its backlog has grown from `before`.
    if peer.send_queue.backlog == before:
        return
    if before + peer.recovery.inflight == 0 and core.now_ns - peer.recovery.last_chunk_ns > (
            core.tuning.window.idle_rtts * (peer.delay.base_rtt_ns + peer.window.target_ns)):
        window_restart(&peer.window)
    schedule_set_backlogged(&peer.due, True)
    schedule_data(&peer.due)
    if must_ask_for_credit(peer):
        schedule_probes(&peer.due, 1)


cdef inline void report_departure(
    State* state, Queued* queued, int64_t earliest_ns, int64_t latest_ns,
) noexcept nogil:
    # Takes a chunk out of the TX queue. It may have been acknowledged, or resent, meanwhile.
    cdef Sent* sent = <Sent*>pool_find(&state.sents, queued.sent)
    if sent != NULL and sent.number == queued.number:
        pacer_on_transit(&state.pacer, sent.chunk.length, latest_ns - queued.queued_ns)
        sent_on_departed(sent, earliest_ns, latest_ns)
    tx_queue_remove(&state.tx_queue, queued)


cdef inline void on_departure(
    State* state, uint32_t ticket, int64_t departed_ns, int64_t doubt_ns,
) noexcept nogil:
    cdef Queued* queued = tx_queue_find(&state.tx_queue, ticket)
    cdef int64_t earliest_ns
    if queued != NULL:
        earliest_ns = max(departed_ns - doubt_ns, queued.queued_ns)
        tx_queue_adapt(
            &state.tx_queue, earliest_ns - queued.queued_ns,
            lateness_mean(&state.lateness, &state.core))
        report_departure(state, queued, earliest_ns, max(departed_ns, earliest_ns))
