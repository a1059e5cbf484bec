from cext.core.sending cimport on_departure


cdef inline int64_t sample_delay(
    Route* route, int64_t sent_ns, int64_t doubt_ns, const Echo* echo, uint32_t held_ns,
    int64_t arrived_ns,
) noexcept nogil:
    cdef int64_t base_rtt_ns = route.delay.base_rtt_ns
    cdef int64_t delay_ns = delay_sample(
        &route.delay, sent_ns, doubt_ns, echo.clock_ns, held_ns, arrived_ns)
    if route.delay.base_rtt_ns != base_rtt_ns:
        window_set_target(&route.window, route.window.gap_ns)
    return delay_ns


cdef void on_probe_echo(
    State* state, Route* route, const Echo* echo, uint32_t held_ns, int64_t arrived_ns,
) noexcept nogil:
    cdef Probe probe = delay_take_probe(&route.delay, echo.id)
    if probe.number != 0:
        if sample_delay(route, probe.sent_ns, 0, echo, held_ns, arrived_ns) >= 0:
            delay_on_response(&route.delay, arrived_ns - probe.sent_ns)
        recovery_on_delivery(&route.recovery, probe.number, probe.sent_ns)
    if route.delay.baseline_probes == 0:
        return
    delay_count_baseline_probe(&route.delay)
    if route.delay.baseline_probes != 0:
        schedule_probes(&route.due, 1)
    else:
        window_restart(&route.window)


cdef void on_echo(
    State* state, Route* route, Sent* sent, const Echo* echo, uint32_t held_ns,
    int64_t doubt_ns, int64_t arrived_ns, Samples* samples,
) noexcept nogil:
    if not recovery_on_echo(&route.recovery, sent, echo.path) or sent.in_host:
        return
    # A resend can take an earlier copy's path, and that copy's echo would pass for a short route.
    if sent.resent and (
            route.delay.base_rtt_ns == 0
            or arrived_ns - sent.sent_ns - held_ns < route.delay.base_rtt_ns):
        return
    cdef int64_t delay_ns = sample_delay(
        route, sent.sent_ns, sent.booked_ns, echo, held_ns, arrived_ns)
    # The first chunk that an ACK echoes has waited longest for it.
    if samples.count == 0 and delay_ns >= 0:
        delay_on_response(&route.delay, arrived_ns - sent.sent_ns)
    if sent.segment != NULL:
        return
    if samples.count == 0 and route.pipes != NULL:
        # No NIC says when a pipe's chunk left, but its round trip bounds that.
        pacer_on_transit(
            &route.port.pacer, sent.chunk.length,
            arrived_ns - held_ns - route.delay.base_rtt_ns - (sent.sent_ns - sent.booked_ns))
    if delay_ns < 0:
        return
    delay_ns = max(delay_ns - doubt_ns, <int64_t>0)
    if route.pipes != NULL:
        weights_on_delivery(&route.pipes.weights, sent.path, delay_ns)
    else:
        spray_on_delivery(
            &route.spray, sent.path, delay_ns, route.recovery.lagging,
            route.port.schedule.backlogged <= 1)
    samples_add(
        samples, &route.window, sent.chunk.credits, delay_ns, sent.sent_ns,
        echo.flags & ECHO_MARKED)


cdef void read_echoes(
    State* state, Route* route, const Control* control, int64_t arrived_ns,
) noexcept nogil:
    cdef const Echo* echo
    cdef Sent* sent = NULL
    cdef Samples samples = Samples(0, 0, 0, NEVER, 0, 0, False)
    cdef uint32_t held_ns
    cdef bint segment
    cdef int i
    if control.echoes != 0:
        liveness_on_answer(&route.liveness)
    for i in range(control.echoes):
        echo = <const Echo*>(control + 1) + i
        held_ns = control.clock_ns - echo.clock_ns
        if echo.path >= PATHS_MAX:
            continue
        paths_on_echo(&route.paths, echo.path)
        if echo.flags & ECHO_PROBE:
            on_probe_echo(state, route, echo, held_ns, arrived_ns)
            continue
        # Echoes are mostly in order, so each search goes on from where the last one ended.
        segment = echo.flags & ECHO_SEGMENT != 0
        if sent == NULL or (sent.segment != NULL) != segment or ahead(sent.sequence, echo.id) > 0:
            sent = <Sent*>list_first(recovery_list(&route.recovery, segment))
        while sent != NULL and ahead(sent.sequence, echo.id) < 0:
            sent = <Sent*>list_next(&sent.node)
        if sent != NULL and sent.sequence == echo.id:
            on_echo(
                state, route, sent, echo, held_ns, 1000 * control.doubt_us, arrived_ns, &samples)
    if samples.count != 0:
        window_on_ack(&route.window, &samples)


cdef bint free_acked_chunks(State* state, Route* route, const Control* control) noexcept nogil:
    cdef const uint8_t* sack = <const uint8_t*>(<const Echo*>(control + 1) + control.echoes)
    cdef uint32_t base = control.acknowledged & ~63u
    cdef Sent* following = <Sent*>list_first(&route.recovery.chunks)
    cdef Sent* sent
    cdef uint32_t bit
    cdef uint32_t credits = 0
    while following != NULL:
        sent = following
        following = <Sent*>list_next(&sent.node)
        if ahead(sent.sequence, control.acknowledged) >= 0:
            bit = sent.sequence - base
            if bit >= 64u * control.sack_words:
                break
            if not (sack[bit >> 3] >> (bit & 7)) & 1:
                continue
        if sent.in_host and not sent.resent:
            # The wire has not reported it yet.
            on_departure(state, route.port, sent.tx_ticket, state.core.now_ns, state.core.now_ns)
        send_queue_on_ack(&route.peer.send_queue, &sent.chunk)
        credits += sent.chunk.credits
        recovery_on_ack(&route.recovery, sent)
    if credits != 0 and window_may_grow(&route.window):
        window_grow(&route.window, credits)
    return credits != 0


cdef bint free_acked_segments(Route* route, const Control* control) noexcept nogil:
    cdef Sent* following = <Sent*>list_first(&route.recovery.segments)
    cdef Sent* sent
    cdef bint progress = False
    while following != NULL:
        sent = following
        following = <Sent*>list_next(&sent.node)
        if segment_has_arrived(sent.sequence, control.segments_applied, control.segments_early):
            recovery_on_ack(&route.recovery, sent)
            progress = True
    return progress


cdef void note_overtaken(Route* route, Sent* sent) noexcept nogil:
    # A slow path's echoes come last, so learn that it is slow from the chunks that overtake it.
    cdef int64_t by_ns = route.recovery.delivered_ns - sent.sent_ns
    if by_ns > route.delay.base_rtt_ns:
        recovery_mark_lagging(&route.recovery, sent)
    spray_on_overtaken(&route.spray, sent.path, by_ns)


cdef int64_t judge_overtaken(State* state, Route* route, Sent* sent) noexcept nogil:
    # From this record on, marks overtaken packets as lost, or fences their pipes. Returns the
    # earliest send time of a packet whose arrival would show one more loss, or NEVER.
    cdef int64_t window_ns = recovery_reorder_window(&route.recovery)
    cdef int64_t loss_ns = NEVER
    cdef int64_t threshold_ns
    while sent != NULL:
        if sent.segment == NULL:
            note_overtaken(route, sent)
        threshold_ns = recovery_loss_threshold(&route.recovery, sent, window_ns)
        if threshold_ns != ALREADY_LOST:
            loss_ns = min(loss_ns, threshold_ns)
        elif sent.pipe == 0:
            recovery_mark_lost(&route.recovery, sent)
            paths_on_loss(&route.paths, sent.path)
            window_on_loss(&route.window, sent.sent_ns)
        elif pipe_still_sending(&route.port.pipes, sent) != NULL:
            pipe_on_stall(&route.port.pipes, pipe_still_sending(&route.port.pipes, sent))
        sent = recovery_next_overtaken(&route.recovery, sent.node.next)
    return loss_ns


cdef inline int64_t find_losses(State* state, Route* route, const List* records) noexcept nogil:
    cdef Sent* sent = recovery_next_overtaken(&route.recovery, records.first)
    return judge_overtaken(state, route, sent) if sent != NULL else NEVER


cdef public bint receive_ack(
    State* state, Route* route, const Control* control, int64_t arrived_ns,
) noexcept nogil:
    cdef Recovery* recovery = &route.recovery
    read_echoes(state, route, control, arrived_ns)
    cdef bint progress = free_acked_chunks(state, route, control)
    progress |= free_acked_segments(route, control)
    if not route.ends.sending:
        return progress
    cdef int64_t loss_ns = find_losses(state, route, &recovery.chunks)
    recovery_set_loss_time(recovery, min(loss_ns, find_losses(state, route, &recovery.segments)))
    if recovery.lost_segments != 0:
        schedule_control(&route.due)
    return progress
