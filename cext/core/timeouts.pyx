# What happens when a peer's timer fires: probes, reclaiming credit, and giving the peer up.

from libc.stdio cimport snprintf

from cext.core.deadlines cimport deadlines_update, deadlines_update_all
from cext.core.failover cimport failover_start_round
from cext.core.sending cimport report_departure
from cext.core.state cimport *
from cext.core.teardown cimport peer_fail


cdef bint give_up_if_due(State* state, Route* route) noexcept nogil:
    cdef char why[384]
    cdef int code = OK
    if route.ends.sending:
        code = liveness_diagnose(&route.liveness, route.recovery.delivered_ns, why, sizeof(why))
    if code != OK:
        peer_fail(state, route.peer, code, why)
    return code != OK


cdef void fence_pipes_with_chunks(RoutePipes* pipes) noexcept nogil:
    # This frees the send slots that a silent peer's chunks hold, which other peers need.
    cdef int i
    for i in range(PIPES_MAX):
        if pipes.outgoing[i] != NULL and pipes.outgoing[i].queued != 0:
            pipe_fence(pipes.all, pipes.outgoing[i])


cdef void probe(State* state, Route* route) noexcept nogil:
    cdef const LivenessTuning* tuning = &state.core.tuning.liveness
    cdef Liveness* liveness = &route.liveness
    cdef bint was_heard = liveness.heard_ns >= liveness.probed_ns
    liveness_on_probe(liveness)
    if route.peer.pairs.several and liveness_suspect_time(liveness) != NEVER:
        pairs_on_doubt(&route.peer.pairs, liveness_suspect_time(liveness))
    if not route.peer.session.established:
        schedule_greeting(&route.due, False)
        return
    if liveness.backoff > tuning.distrust_path_probes and not was_heard:
        spray_forget_confirmed_path(&route.spray)
    recovery_repeat_segment(&route.recovery)
    if route.pipes != NULL and liveness.silence_ns > max(
            tuning.keepalive_ns, tuning.silent_peer_stalls * state.core.config.stall_ns):
        fence_pipes_with_chunks(route.pipes)
    if liveness_is_searching(liveness):
        schedule_path_probes(&route.due, spray_search(&route.spray, tuning.probe_copies))
    else:
        schedule_probes(
            &route.due, 1 if was_heard and not liveness.waiting else tuning.probe_copies)


cdef void drop_failed(State* state, Peer* peer) noexcept nogil:
    # Carries out session_fail_later.
    cdef char why[384]
    cdef const char* error = peer.lead.port.pipes.error
    cdef int code = peer.session.failure
    cdef const char* form = (
        "broke the protocol. Check that both ends run the same release of uccl-py")
    if code == E_MEMORY:
        form = "was dropped because this process ran out of memory"
    elif code == E_PEER_FAILED:
        form = "has lost data that its NIC had acknowledged. See its log, and its kernel's"
    elif code == E_DEVICE and error[0] != 0:
        form = "answers, but no queue pair could be connected to it: %s"
    elif code == E_DEVICE:
        form = "answers, but one end has had no queue pair to spare for it. See both logs"
    snprintf(why, sizeof(why), form, error)
    peer_fail(state, peer, code, why)


cdef bint expire_route(State* state, Route* route) noexcept nogil:
    # False if the peer has been dropped.
    cdef int64_t now_ns = state.core.now_ns
    cdef Recovery* recovery = &route.recovery
    if stuck_deadline(
            &route.liveness, route.ends.sending and not recovery_is_empty(recovery)) <= now_ns:
        liveness_count_stuck(
            &route.liveness, recovery_oldest(recovery).sequence, recovery.delivered_ns)
        if give_up_if_due(state, route):
            return False
    if probe_deadline(&route.liveness, route.delay.timeout_ns) <= now_ns:
        liveness_count_silence(&route.liveness, route.delay.timeout_ns)
        if give_up_if_due(state, route):
            return False
        probe(state, route)
    if recovery_deadline(recovery) <= now_ns:
        recovery_on_loss_probe(recovery)
        schedule_probes(&route.due, 1)
    if credit_deadline(&route.port.credit, &route.grants) <= now_ns:
        # If only the grant was lost, the ACK of this probe brings the peer back at once.
        credit_reclaim(&route.port.credit, &route.grants)
        schedule_probes(&route.due, 1)
        deadlines_update(state, route)
    if route.paths.quarantined != 0 and route.paths.retry_ns <= now_ns:
        schedule_path_probes(&route.due, paths_take_probes(&route.paths))
    if 0 < route.pipe_pool.retry_ns <= now_ns:
        pipe_pool_retry(&route.pipe_pool, route.pipes)
    return True


cdef void on_timer(State* state, Peer* peer) noexcept nogil:
    cdef Session* session = &peer.session
    cdef Route* route = peer.routes
    if session.failure:
        drop_failed(state, peer)
        return
    if 0 < session.died_ns < peer.lead.liveness.heard_ns - (
            state.core.tuning.liveness.revived_peer_ns):
        session_set_died(session, False)
    while route != NULL:
        if not expire_route(state, route):
            return
        route = route.next
    if 0 < peer.pairs.round_ns <= state.core.now_ns:
        failover_start_round(state, peer)
    deadlines_update_all(state, peer)


cdef Rare write_off_departures(State* state, Port* port) noexcept nogil:
    while tx_queue_deadline(&port.tx_queue) <= state.core.now_ns:
        report_departure(
            state, port, tx_queue_oldest(&port.tx_queue), state.core.now_ns, state.core.now_ns)


cdef Rare fire_timers(State* state) noexcept nogil:
    cdef Timer* timer
    while timers_deadline(&state.sessions.timers) <= state.core.now_ns:
        timer = state.sessions.timers.heap[0]
        timer_clear(&state.sessions.timers, timer)
        on_timer(state, <Peer*>timer.owner)


cdef public void core_expire(Core* core) noexcept nogil:
    # Few passes have work here, so these tests stand apart, where the compiler can inline them.
    cdef State* state = <State*>core
    cdef Port* port = state.ports[0]
    while True:
        if port.tx_queue.waiting != 0 and tx_queue_deadline(&port.tx_queue) <= core.now_ns:
            write_off_departures(state, port)
        port = port.next
        if port == NULL:
            break
    if timers_deadline(&state.sessions.timers) <= core.now_ns:
        fire_timers(state)


cdef public int64_t core_deadline(const Core* core) noexcept nogil:
    cdef const State* state = <const State*>core
    cdef const Port* port = state.ports[0]
    cdef int64_t deadline = timers_deadline(&state.sessions.timers)
    while port != NULL:
        deadline = min(deadline, tx_queue_deadline(&port.tx_queue))
        if port.schedule.data.first != NULL and pacer_is_full(&port.pacer):
            deadline = min(deadline, pacer_deadline(&port.pacer))
        port = port.next
    return deadline
