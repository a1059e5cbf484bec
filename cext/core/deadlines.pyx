from cext.core.sending cimport must_ask_for_credit


cdef inline bint awaits_frames(const Peer* peer) noexcept nogil:
    # We hold records for a missing segment, or for the end of a fence, and the peer may die.
    return peer.control_rx.early_mask != 0 or (
        peer.pipes != NULL and peer.pipes.outgoing_used != peer.pipes.count[True])


cdef public void deadlines_update(State* state, Peer* peer) noexcept nogil:
    cdef bint unacknowledged = not recovery_is_empty(&peer.recovery)
    liveness_set_waiting(&peer.liveness, (
        unacknowledged or peer.delay.baseline_probes != 0 or peer.grants.parked
        or must_ask_for_credit(peer) or awaits_frames(peer)))
    cdef int64_t deadline = min(
        probe_deadline(&peer.liveness, peer.delay.timeout_ns),
        stuck_deadline(&peer.liveness, unacknowledged),
        credit_deadline(&state.credit, &peer.grants), recovery_deadline(&peer.recovery))
    if peer.paths.quarantined != 0 and peer.session.pending != 0:
        deadline = min(deadline, peer.paths.retry_ns)
    if peer.pipe_pool.retry_ns != 0:
        deadline = min(deadline, peer.pipe_pool.retry_ns)
    timer_set(&state.sessions.timers, &peer.session.timer, peer, deadline)
