# Rules of sending that span several mechanisms: demand, pipes, and the restart of the window.

from cext.core.state cimport *


cdef inline uint64_t demand_of(const Route* route) noexcept nogil:
    # No demand is declared while there is no pipe, since the credit would lie idle.
    return route.allowance.backlog[0] if route.pipes == NULL or route.pipes.ready != 0 else 0


cdef inline bint must_ask_for_credit(const Route* route) noexcept nogil:
    return (
        allowance_is_short(&route.allowance) and not route.allowance.demand_known
        and demand_of(route) != 0)


cdef inline uint32_t least_chunk_size(const State* state, const Route* route) noexcept nogil:
    # In credits. A smaller chunk would cost more in headers, or take the link less time than it
    # takes the CPU. Where hosts are late, that costs far more than a collision does.
    cdef const SprayTuning* tuning = &state.core.tuning.spray
    cdef uint32_t full = route.peer.session.chunk_credits
    cdef uint32_t least = tuning.chunk_min_credits
    if route.port.budget.gap_ns != 0:
        least = max(least, <uint32_t>min(max(
            tuning.chunk_min_ns, tuning.chunk_min_latenesses * route.delay.late_ns,
        ) / route.port.budget.gap_ns, full))
    return min(least, full)


cdef inline uint32_t chunk_size(const State* state, const Route* route) noexcept nogil:
    # In credits. While there is little to send, smaller chunks spread it over several pipes.
    cdef uint32_t full = route.peer.session.chunk_credits
    cdef uint32_t parts = state.core.tuning.spray.chunks_per_load
    cdef uint64_t load = route.peer.send_queue.backlog + route.recovery.inflight
    if load >= parts * full or route.pipes == NULL or route.pipes.count[True] == 1:
        return full
    return max(<uint32_t>(load + parts - 1) // parts, least_chunk_size(state, route))


cdef inline void schedule_chunks(const Core* core, Route* route, bint was_empty) noexcept nogil:
    if was_empty and route.recovery.inflight == 0 and core.now_ns - route.recovery.last_chunk_ns > (
            core.tuning.window.idle_rtts * (route.delay.base_rtt_ns + route.window.target_ns)):
        window_restart(&route.window)
    schedule_set_backlogged(&route.due, True)
    schedule_data(&route.due)
    if must_ask_for_credit(route):
        schedule_probes(&route.due, 1)


cdef inline Route* next_stripe(const Peer* peer, Route* route) noexcept nogil:
    # The sending route after this one, or the first after NULL. NULL at the end.
    route = route.next if route != NULL else peer.routes
    while route != NULL and not route.ends.sending:
        route = route.next
    return route


cdef inline void schedule_backlog(const Core* core, Peer* peer, uint64_t before) noexcept nogil:
    # Schedules the peer if its backlog has grown from `before`. One chunk needs only one route.
    cdef Route* route
    if peer.send_queue.backlog == before:
        return
    if peer.by_mailbox:
        schedule_control(&peer.mailbox.due)
        return
    if not peer.pairs.striping or peer.send_queue.backlog <= peer.session.chunk_credits:
        schedule_chunks(core, peer.lead, before == 0)
        return
    route = next_stripe(peer, NULL)
    while route != NULL:
        schedule_chunks(core, route, not route.due.backlogged)
        route = next_stripe(peer, route)


cdef inline void withdraw_demand(Peer* peer, const Route* emptier) noexcept nogil:
    # One route has taken the last of the backlog. The others may hold credit that they no longer
    # need, or have promised a chunk that an ACK is waiting for. A probe ends both.
    cdef Route* route = next_stripe(peer, NULL)
    while route != NULL:
        if route != emptier and (route.due.backlogged or route.ack.echo_count != 0):
            allowance_on_backlog_cut(&route.allowance)
            schedule_probes(&route.due, 1)
        route = next_stripe(peer, route)


cdef inline void report_departure(
    State* state, Port* port, Queued* queued, int64_t earliest_ns, int64_t latest_ns,
) noexcept nogil:
    # Takes a chunk out of the TX queue. It may have been acknowledged, or resent, meanwhile.
    cdef Sent* sent = <Sent*>pool_find(&state.sents, queued.sent)
    if sent != NULL and sent.number == queued.number:
        pacer_on_transit(&port.pacer, sent.chunk.length, latest_ns - queued.queued_ns)
        sent_on_departed(sent, earliest_ns, latest_ns)
    tx_queue_remove(&port.tx_queue, queued)


cdef inline void on_departure(
    State* state, Port* port, uint32_t ticket, int64_t departed_ns, int64_t doubt_ns,
) noexcept nogil:
    cdef Queued* queued = tx_queue_find(&port.tx_queue, ticket)
    cdef int64_t earliest_ns
    if queued != NULL:
        earliest_ns = max(departed_ns - doubt_ns, queued.queued_ns)
        tx_queue_adapt(
            &port.tx_queue, earliest_ns - queued.queued_ns,
            lateness_mean(&state.lateness, &state.core))
        report_departure(state, port, queued, earliest_ns, max(departed_ns, earliest_ns))
