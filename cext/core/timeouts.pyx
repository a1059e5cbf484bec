# What happens when a peer's timer fires: probes, reclaiming credit, and giving the peer up.

from libc.stdio cimport snprintf

from cext.core.deadlines cimport deadlines_update
from cext.core.sending cimport report_departure
from cext.core.state cimport *
from cext.core.teardown cimport peer_fail


cdef bint give_up_if_due(State* state, Peer* peer) noexcept nogil:
    cdef char why[384]
    cdef int code = liveness_diagnose(&peer.liveness, peer.recovery.delivered_ns, why, sizeof(why))
    if code != OK:
        peer_fail(state, peer, code, why)
    return code != OK


cdef void fence_pipes_with_chunks(State* state, PeerPipes* pipes) noexcept nogil:
    # This frees the send slots that a silent peer's chunks hold, which other peers need.
    cdef int i
    for i in range(PIPES_MAX):
        if pipes.outgoing[i] != NULL and pipes.outgoing[i].queued != 0:
            pipe_fence(&state.pipes, pipes.outgoing[i])


cdef void probe(State* state, Peer* peer) noexcept nogil:
    cdef const LivenessTuning* tuning = &state.core.tuning.liveness
    cdef Liveness* liveness = &peer.liveness
    cdef bint was_heard = liveness.heard_ns >= liveness.probed_ns
    liveness_on_probe(liveness)
    if not peer.session.established:
        schedule_hello(&peer.due)
        return
    if liveness.backoff > tuning.distrust_path_probes and not was_heard:
        spray_forget_confirmed_path(&peer.spray)
    recovery_repeat_segment(&peer.recovery)
    if peer.pipes != NULL and liveness.silence_ns > max(
            tuning.keepalive_ns, tuning.silent_peer_stalls * state.core.config.stall_ns):
        fence_pipes_with_chunks(state, peer.pipes)
    if liveness_is_searching(liveness):
        schedule_path_probes(&peer.due, spray_search(&peer.spray, tuning.probe_copies))
    else:
        schedule_probes(&peer.due, 1 if was_heard and not liveness.waiting else tuning.probe_copies)


cdef void drop_failed(State* state, Peer* peer) noexcept nogil:
    # Carries out session_fail_later.
    cdef char why[384]
    cdef int code = peer.session.failure
    cdef const char* form = (
        "broke the protocol. Check that both ends run the same release of uccl-py")
    if code == E_MEMORY:
        form = "was dropped because this process ran out of memory"
    elif code == E_PEER_FAILED:
        form = "has lost data that its NIC had acknowledged. See its log, and its kernel's"
    elif code == E_DEVICE and state.pipes.error[0] != 0:
        form = "answers, but no queue pair could be connected to it: %s"
    elif code == E_DEVICE:
        form = "answers, but one end has had no queue pair to spare for it. See both logs"
    snprintf(why, sizeof(why), form, state.pipes.error)
    peer_fail(state, peer, code, why)


cdef void on_timer(State* state, Peer* peer) noexcept nogil:
    cdef int64_t now_ns = state.core.now_ns
    cdef Recovery* recovery = &peer.recovery
    if peer.session.failure:
        drop_failed(state, peer)
        return
    if stuck_deadline(&peer.liveness, not recovery_is_empty(recovery)) <= now_ns:
        liveness_count_stuck(
            &peer.liveness, recovery_oldest(recovery).sequence, recovery.delivered_ns)
        if give_up_if_due(state, peer):
            return
    if probe_deadline(&peer.liveness, peer.delay.timeout_ns) <= now_ns:
        liveness_count_silence(&peer.liveness, peer.delay.timeout_ns)
        if give_up_if_due(state, peer):
            return
        probe(state, peer)
    if recovery_deadline(recovery) <= now_ns:
        recovery_on_loss_probe(recovery)
        schedule_probes(&peer.due, 1)
    if credit_deadline(&state.credit, &peer.grants) <= now_ns:
        # If only the grant was lost, the ACK of this probe brings the peer back at once.
        credit_reclaim(&state.credit, &peer.grants)
        schedule_probes(&peer.due, 1)
        deadlines_update(state, peer)
    if peer.paths.quarantined != 0 and peer.paths.retry_ns <= now_ns:
        schedule_path_probes(&peer.due, paths_take_probes(&peer.paths))
    if 0 < peer.pipe_pool.retry_ns <= now_ns:
        pipe_pool_retry(&peer.pipe_pool, peer.pipes)
    deadlines_update(state, peer)


cdef void expire(State* state) noexcept nogil:
    cdef Timer* timer
    while tx_queue_deadline(&state.tx_queue) <= state.core.now_ns:
        report_departure(
            state, tx_queue_oldest(&state.tx_queue), state.core.now_ns, state.core.now_ns)
    while timers_deadline(&state.sessions.timers) <= state.core.now_ns:
        timer = state.sessions.timers.heap[0]
        timer_clear(&state.sessions.timers, timer)
        on_timer(state, <Peer*>timer.owner)


cdef public void core_expire(Core* core) noexcept nogil:
    # Few passes have work here, so this test stands apart, where the compiler can inline it.
    cdef State* state = <State*>core
    if state.tx_queue.waiting != 0 or timers_deadline(&state.sessions.timers) <= core.now_ns:
        expire(state)


cdef public int64_t core_deadline(const Core* core) noexcept nogil:
    cdef const State* state = <const State*>core
    cdef int64_t deadline = min(
        timers_deadline(&state.sessions.timers), tx_queue_deadline(&state.tx_queue))
    if state.schedule.data.first != NULL and pacer_is_full(&state.pacer):
        return min(deadline, pacer_deadline(&state.pacer))
    return deadline
