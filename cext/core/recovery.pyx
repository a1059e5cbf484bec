from libc.stdint cimport uint8_t

from cext.base.fault cimport E_MEMORY
from cext.base.list cimport List, list_append, list_next, list_pop, list_remove
from cext.base.pool cimport pool_give, pool_take
from cext.core.api cimport core_departed
from cext.core.budget cimport budget_meet
from cext.core.delay cimport delay_sample
from cext.core.due cimport due_ack, due_control, due_probes
from cext.core.lane cimport lane_meet, link_is_known
from cext.core.packet cimport (
    CONTROL_SPAN, ECHO_BLOCK, ECHO_MARKED, ECHO_NUMBER, MEMORY_PLAIN, PATHS_MAX, Echo, ahead)
from cext.core.paths cimport (
    paths_answered, paths_delivered, paths_leave, paths_lost, paths_overtaken)
from cext.core.pipes cimport pipes_expose, pipes_holder, pipes_stalled
from cext.core.sending cimport sending_acknowledged
from cext.core.session cimport session_doom
from cext.core.state cimport NEVER, PROBES_KEPT, Block, Pipe, Probe
from cext.core.window cimport window_on_delay, window_on_delivery, window_on_loss, window_open


cdef inline List* records(Peer* peer, bint block) noexcept nogil:
    return &peer.sent_blocks if block else &peer.sent


cdef public Sent* recovery_new(Core* core, Peer* peer, bint block) noexcept nogil:
    cdef Sent* sent = <Sent*>pool_take(&core.sents)
    if sent == NULL:
        session_doom(core, peer, E_MEMORY)
        return NULL
    if block:
        sent.block = <Block*>list_pop(&peer.blocks)
        sent.sequence = <uint32_t>sent.block.index
    else:
        sent.sequence = peer.sequence
        peer.sequence += 1
    list_append(records(peer, block), &sent.link, sent)
    return sent


cdef public Sent* recovery_first_lost(Peer* peer, bint block) noexcept nogil:
    cdef Sent* sent = <Sent*>list_first(records(peer, block))
    while not sent.lost:
        sent = <Sent*>list_next(&sent.link)
    return sent


cdef inline void count(Peer* peer, const Sent* sent, int change) noexcept nogil:
    # Adds the record to the total for its kind and state, or takes it away.
    if sent.block != NULL:
        peer.lost_blocks += change if sent.lost else 0
    elif sent.lost:
        peer.lost_chunks += change
    else:
        peer.flying += change


cdef inline void mark_lost(Peer* peer, Sent* sent) noexcept nogil:
    count(peer, sent, -1)
    paths_leave(peer, sent)
    sent.lost = True
    count(peer, sent, 1)


cdef public void recovery_sent(Core* core, Peer* peer, Sent* sent, uint32_t path) noexcept nogil:
    if sent.lost:
        count(peer, sent, -1)
        sent.lost = False
        sent.resent = True
        sent.first_sent_ns = sent.sent_ns
    count(peer, sent, 1)
    sent.path = path
    sent.number = peer.number
    sent.sent_ns = core.now_ns


cdef inline void note_arrival(Peer* peer, uint64_t number, int64_t sent_ns) noexcept nogil:
    peer.newest_arrived = max(peer.newest_arrived, number)
    peer.arrived_sent_ns = max(peer.arrived_sent_ns, sent_ns)


cdef inline void note_delivery(Peer* peer, const Sent* sent) noexcept nogil:
    # Only for a record whose latest copy is known to be the one that arrived.
    note_arrival(peer, sent.number, sent.sent_ns)
    if sent.block == NULL:
        peer.paths[sent.path].newest = max(peer.paths[sent.path].newest, sent.number)


cdef inline void note_lateness(Core* core, Peer* peer, int64_t sent_ns) noexcept nogil:
    # Bounded, so that one packet held for seconds does not slow recovery for long.
    cdef int64_t most = 4 * max(peer.window_target_ns, peer.timeout_ns)
    peer.reorder_ns = max(
        peer.reorder_ns - (peer.reorder_ns >> 8), min(peer.arrived_sent_ns - sent_ns, most))


cdef void on_probe_echo(
    Core* core, Peer* peer, const Echo* echo, uint32_t held_ns, int64_t arrived_ns,
) noexcept nogil:
    cdef Probe* probe
    cdef int i
    for i in range(PROBES_KEPT):
        probe = &peer.probes[i]
        if probe.number != 0 and <uint32_t>probe.number == echo.id:
            delay_sample(core, peer, probe.sent_ns, 0, echo.clock_ns, held_ns, arrived_ns)
            note_arrival(peer, probe.number, probe.sent_ns)
            probe.number = 0
    if peer.baseline_probes == 0:
        return
    peer.baseline_probes -= 1
    if peer.baseline_probes != 0:
        due_probes(core, peer, 1)
    elif link_is_known(core):
        window_open(core, peer)
        budget_meet(core, peer)
        lane_meet(core, peer)
        due_ack(core, peer)


cdef void on_echo(
    Core* core, Peer* peer, const Sent* sent, const Echo* echo, uint32_t held_ns,
    int64_t arrived_ns,
) noexcept nogil:
    if sent.resent and sent.path != echo.path:
        note_lateness(core, peer, sent.first_sent_ns)       # the resend was needless
        return
    note_lateness(core, peer, sent.sent_ns)
    note_delivery(peer, sent)
    if sent.in_host:
        return
    # A resend can take an earlier copy's path, and that copy's echo would pass for a short route.
    if sent.resent and (
            peer.base_rtt_ns == 0 or arrived_ns - sent.sent_ns - held_ns < peer.base_rtt_ns):
        return
    cdef int64_t delay_ns = delay_sample(
        core, peer, sent.sent_ns, sent.booked_ns, echo.clock_ns, held_ns, arrived_ns)
    if sent.block == NULL and delay_ns >= 0:
        paths_delivered(core, peer, sent.path, delay_ns, echo.flags & ECHO_MARKED)
        window_on_delay(core, peer, delay_ns, echo.flags & ECHO_MARKED)


cdef void read_echoes(
    Core* core, Peer* peer, const Control* control, int64_t arrived_ns,
) noexcept nogil:
    cdef const Echo* echo
    cdef Sent* sent = NULL
    cdef uint32_t held_ns
    cdef bint block
    cdef int i
    for i in range(control.echoes):
        echo = <const Echo*>(control + 1) + i
        held_ns = control.clock_ns - echo.clock_ns
        if echo.path >= PATHS_MAX:
            continue
        paths_answered(peer, echo.path)
        if echo.flags & ECHO_NUMBER:
            on_probe_echo(core, peer, echo, held_ns, arrived_ns)
            continue
        block = echo.flags & ECHO_BLOCK != 0
        if sent == NULL or (sent.block != NULL) != block or ahead(sent.sequence, echo.id) > 0:
            sent = <Sent*>list_first(records(peer, block))
        while sent != NULL and ahead(sent.sequence, echo.id) < 0:
            sent = <Sent*>list_next(&sent.link)
        if sent != NULL and sent.sequence == echo.id:
            on_echo(core, peer, sent, echo, held_ns, arrived_ns)


cdef void free_sent(Core* core, Peer* peer, Sent* sent) noexcept nogil:
    count(peer, sent, -1)
    paths_leave(peer, sent)
    if sent.block != NULL:
        pool_give(&core.blocks, sent.block)
    list_remove(records(peer, sent.block != NULL), &sent.link)
    pool_give(&core.sents, sent)


cdef bint read_block_acknowledgements(
    Core* core, Peer* peer, const Control* control,
) noexcept nogil:
    cdef Sent* sent = <Sent*>list_first(&peer.sent_blocks)
    cdef Sent* following
    cdef int place
    cdef bint progress = False
    while sent != NULL:
        following = <Sent*>list_next(&sent.link)
        place = ahead(sent.sequence, control.blocks_applied)
        if place < 0 or (place < CONTROL_SPAN and (control.blocks_early >> place) & 1):
            if not sent.resent:
                note_delivery(peer, sent)
            free_sent(core, peer, sent)
            progress = True
        sent = following
    return progress


cdef bint read_chunk_acknowledgements(
    Core* core, Peer* peer, const Control* control,
) noexcept nogil:
    cdef const uint8_t* sack = <const uint8_t*>(<const Echo*>(control + 1) + control.echoes)
    cdef uint32_t base = control.acknowledged & ~63u
    cdef Sent* sent = <Sent*>list_first(&peer.sent)
    cdef Sent* following
    cdef uint32_t bit
    cdef uint32_t chunks = 0
    while sent != NULL:
        following = <Sent*>list_next(&sent.link)
        if ahead(sent.sequence, control.acknowledged) >= 0:
            bit = sent.sequence - base
            if bit >= 64u * control.sack_words:
                break
            if not (sack[bit >> 3] >> (bit & 7)) & 1:
                sent = following
                continue
        if sent.in_host and not sent.resent:
            core_departed(core, sent.ticket, sent.sent_ns)      # though the wire has not said so
        if not sent.resent:
            note_delivery(peer, sent)
        if sent.request != NULL:
            sending_acknowledged(sent.request)
        chunks += 1
        free_sent(core, peer, sent)
        sent = following
    window_on_delivery(core, peer, chunks)
    return chunks != 0


cdef inline int64_t reorder_allowance(const Core* core, const Peer* peer) noexcept nogil:
    # Until the receiver has timed some arrivals, nothing says how long a queue may be.
    cdef int64_t usual = peer.window_target_ns
    if peer.gap_ns == 0:
        usual = 4 * max(peer.base_rtt_ns, core.config.jitter_ns)
    elif link_is_known(core):
        usual = 2 * peer.base_rtt_ns + 3 * peer.delay_ns // 2
    return max(max(usual, peer.reorder_ns) * 5 // 4, core.config.jitter_ns)


cdef int64_t judge_datagram(Core* core, Peer* peer, Sent* sent, int64_t allowance) noexcept nogil:
    # This and the next take a record that has been overtaken. They return when a later packet would
    # have to leave to settle the matter, or NEVER if it is settled.
    if (peer.arrived_sent_ns - sent.sent_ns <= allowance
            and (sent.block != NULL or peer.paths[sent.path].newest <= sent.number)):
        return sent.sent_ns + allowance + 1
    mark_lost(peer, sent)
    paths_lost(core, peer, sent.path)
    window_on_loss(core, peer)
    return NEVER


cdef int64_t judge_piped(Core* core, Peer* peer, Sent* sent, int64_t allowance) noexcept nogil:
    allowance = max(core.config.stall_ns, 2 * allowance, peer.timeout_ns)
    if peer.arrived_sent_ns - sent.sent_ns <= allowance:
        return sent.sent_ns + allowance + 1
    cdef Pipe* pipe = pipes_holder(core, sent)
    if pipe != NULL:
        pipes_stalled(core, pipe)
    return NEVER


cdef int64_t find_losses(Core* core, Peer* peer, bint block) noexcept nogil:
    cdef Sent* sent = <Sent*>list_first(records(peer, block))
    if sent == NULL or (sent.number > peer.newest_arrived and not sent.resent):
        return NEVER
    cdef int64_t allowance = reorder_allowance(core, peer)
    cdef int64_t loss_ns = NEVER
    while sent != NULL:
        if sent.number > peer.newest_arrived:
            if not sent.resent:
                break       # all that follow were sent later still
        elif sent.lost or sent.in_host:
            pass
        else:
            if link_is_known(core) and not block:
                paths_overtaken(peer, sent, peer.arrived_sent_ns - sent.sent_ns)
            loss_ns = min(
                loss_ns, judge_piped(core, peer, sent, allowance) if sent.pipe != 0
                else judge_datagram(core, peer, sent, allowance))
        sent = <Sent*>list_next(&sent.link)
    return loss_ns


cdef public bint recovery_on_ack(
    Core* core, Peer* peer, const Control* control, int64_t arrived_ns,
) noexcept nogil:
    read_echoes(core, peer, control, arrived_ns)
    cdef bint progress = read_chunk_acknowledgements(core, peer, control)
    progress |= read_block_acknowledgements(core, peer, control)
    # If nothing else leaves late enough to settle the matter, a probe must.
    cdef int64_t loss_ns = min(find_losses(core, peer, False), find_losses(core, peer, True))
    peer.loss_ns = loss_ns if loss_ns != NEVER else 0
    if peer.lost_blocks != 0:
        due_control(core, peer)
    return progress


cdef public void recovery_repeat_block(Peer* peer) noexcept nogil:
    if peer.sent_blocks.first != NULL:
        mark_lost(peer, <Sent*>list_first(&peer.sent_blocks))


cdef public void recovery_on_fenced(Peer* peer, uint64_t pipe, uint64_t landed) noexcept nogil:
    cdef Sent* sent = <Sent*>list_first(&peer.sent)
    while sent != NULL:
        if sent.pipe == pipe and sent.ordinal >= landed:
            mark_lost(peer, sent)
        sent = <Sent*>list_next(&sent.link)


cdef public void recovery_cancel(Core* core, Flow* flow) noexcept nogil:
    cdef Pipe* pipe
    if flow.matched.first == NULL and flow.flying.first == NULL:
        return
    cdef Sent* sent = <Sent*>list_first(&flow.peer.sent)
    while sent != NULL:
        if sent.request != NULL and sent.request.flow == flow:
            # The NIC would go on reading the memory, and deliver whatever is put there next.
            pipe = pipes_holder(core, sent)
            if pipe != NULL and sent.request.buffer.memory != MEMORY_PLAIN:
                pipes_expose(core, pipe, flow)
            sent.request = NULL
            sent.refusals = 0       # only its header will go from now on
        sent = <Sent*>list_next(&sent.link)


cdef public void recovery_forget(Core* core, Peer* peer) noexcept nogil:
    while recovery_oldest(peer) != NULL:
        free_sent(core, peer, recovery_oldest(peer))
