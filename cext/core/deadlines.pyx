from cext.core.sending cimport must_ask_for_credit


cdef inline bint awaits_mailbox(const Peer* peer) noexcept nogil:
    # While requests are pending the peer is probed anyway.
    return (peer.mailbox.hung_up and peer.session.died_ns != 0) or (
        peer.session.pending == 0 and not control_tx_is_drained(&peer.control_tx))


cdef inline bint awaits_frames(const Peer* peer) noexcept nogil:
    # We hold records for a missing segment, or for the end of a fence, and the peer may die.
    cdef const Route* route = peer.routes
    while route != NULL and (
            route.pipes == NULL or route.pipes.outgoing_used == route.pipes.count[True]):
        route = route.next
    return route != NULL or peer.control_rx.early_mask != 0 or (
        peer.mailbox != NULL and awaits_mailbox(peer))


cdef inline bint is_waiting(const Route* route, bint unacknowledged) noexcept nogil:
    cdef const Peer* peer = route.peer
    if unacknowledged:
        return True
    if route.delay.baseline_probes != 0 or route.grants.parked:
        # If a route that we only answer on has failed, it is for the peer to notice.
        return route.ends.sending or not liveness_asks_in_vain(&route.liveness)
    return must_ask_for_credit(route) or (route == peer.lead and awaits_frames(peer)) or (
        route.liveness.unanswered != 0 and route.ends.sending and peer.pairs.several
        and peer.session.pending != 0)


cdef public void deadlines_update(State* state, Route* route) noexcept nogil:
    cdef Peer* peer = route.peer
    # A route that has been left holds chunks only until their pipes are fenced.
    cdef bint unacknowledged = not recovery_is_empty(&route.recovery) and route.ends.sending
    liveness_set_waiting(&route.liveness, is_waiting(route, unacknowledged))
    cdef int64_t deadline = min(
        probe_deadline(&route.liveness, route.delay.timeout_ns),
        stuck_deadline(&route.liveness, unacknowledged),
        credit_deadline(&route.port.credit, &route.grants), recovery_deadline(&route.recovery))
    if route.paths.quarantined != 0 and peer.session.pending != 0:
        deadline = min(deadline, route.paths.retry_ns)
    if route.pipe_pool.retry_ns != 0:
        deadline = min(deadline, route.pipe_pool.retry_ns)
    if peer.pairs.round_ns != 0 and (peer.session.pending != 0 or route.liveness.waiting):
        deadline = min(deadline, peer.pairs.round_ns)
    timer_set(&state.sessions.timers, &peer.session.timer, peer, deadline)
