from libc.string cimport memset

from cext.base.check cimport check
from cext.base.fault cimport E_MEMORY, E_PEER_FAILED
from cext.base.list cimport list_append, list_insert, list_next, list_remove
from cext.base.pool cimport pool_give, pool_take_unzeroed
from cext.core.conn.control_tx cimport control_tx_free, control_tx_take
from cext.core.conn.session cimport session_fail_later
from cext.core.context cimport scaled
from cext.core.packet cimport ahead
from cext.core.path.paths cimport paths_on_delivery, paths_on_sent
from cext.core.tuning cimport RecoveryTuning


cdef public void recovery_init(
    Recovery* recovery, Pool* records, Sequence* sequence, ControlTx* control, Paths* paths,
    const Window* window,
) noexcept nogil:
    recovery.core = window.core
    recovery.records = records
    recovery.control = control
    recovery.paths = paths
    recovery.window = window
    recovery.sequence = sequence


cdef public Sent* recovery_add(Recovery* recovery, bint segment) noexcept nogil:
    cdef Sent* sent = <Sent*>pool_take_unzeroed(recovery.records)
    if sent == NULL:
        session_fail_later(recovery.control.session, E_MEMORY)
        return NULL
    memset(&sent.segment, 0, <char*>(sent + 1) - <char*>&sent.segment)
    if segment:
        sent.segment = control_tx_take(recovery.control)
        sent.sequence = <uint32_t>sent.segment.index
    else:
        check(sequence_has_room(recovery.sequence), "the receiver's bitmap covers every chunk")
        sent.sequence = recovery.sequence.next
        recovery.sequence.next += 1
        recovery.unacked_chunks += 1
    list_append(recovery_list(recovery, segment), &sent.node, sent)
    return sent


cdef public Sent* recovery_first_lost(Recovery* recovery, bint segment) noexcept nogil:
    cdef Sent* sent = <Sent*>list_first(recovery_list(recovery, segment))
    while sent != NULL and not sent.lost:
        sent = <Sent*>list_next(&sent.node)
    check(sent != NULL, "each loss that is counted has a record")
    return sent


cdef inline void count(Recovery* recovery, const Sent* sent, int change) noexcept nogil:
    # Adds the record to the total for its kind and state, or takes it away.
    if sent.segment != NULL:
        recovery.lost_segments += change if sent.lost else 0
    elif sent.lost:
        recovery.lost_chunks += change
    elif not sent.landed:
        recovery.inflight += change * sent.chunk.credits
    check(
        <int>recovery.inflight >= 0 and <int>recovery.lost_chunks >= 0
        and <int>recovery.lost_segments >= 0, "no total of records goes below zero")


cdef public void recovery_on_sent(
    Recovery* recovery, Sent* sent, uint32_t path, uint64_t number,
) noexcept nogil:
    if sent.lost:
        count(recovery, sent, -1)
        recovery.chunks_resent += sent.segment == NULL
        recovery.segments_resent += sent.segment != NULL
        sent.lost = False
        sent.resent = True
        sent.previous_sent_ns = sent.sent_ns
    sent.path = path
    sent.number = number
    sent.sent_ns = recovery.core.now_ns
    if sent.segment == NULL:
        recovery.inflight += sent.chunk.credits
        recovery.last_chunk_ns = sent.sent_ns
        paths_on_sent(recovery.paths, path)


cdef public void recovery_mark_lost(Recovery* recovery, Sent* sent) noexcept nogil:
    count(recovery, sent, -1)
    sent_leave_pipe(sent)
    recovery.lagging -= sent.lagging
    sent.lagging = sent.landed = False
    sent.lost = True
    count(recovery, sent, 1)


cdef public void recovery_move(
    Recovery* recovery, Sent* sent, uint32_t pair, Recovery* heir,
) noexcept nogil:
    cdef bint is_chunk = sent.segment == NULL
    cdef List* records = recovery_list(heir, not is_chunk)
    cdef ListNode* previous = records.last
    count(recovery, sent, -1)
    recovery.lagging -= sent.lagging
    recovery.unacked_chunks -= is_chunk
    list_remove(recovery_list(recovery, not is_chunk), &sent.node)
    # A fence has marked as lost all that its pipe did not deliver.
    sent.landed = sent.pipe != 0 and not sent.lost
    sent.lost = not sent.landed
    sent.resent = True
    sent.lagging = sent.in_host = False
    sent.number = 0
    sent.paid_by = sent.paid_by or pair + 1
    while previous != NULL and ahead((<Sent*>previous.owner).sequence, sent.sequence) > 0:
        previous = previous.previous
    list_insert(records, previous, &sent.node, sent)
    heir.unacked_chunks += is_chunk
    count(heir, sent, 1)


cdef inline void note_delivery(Recovery* recovery, const Sent* sent) noexcept nogil:
    # The record's latest copy must be known to be the one that arrived.
    recovery_on_delivery(recovery, sent.number, sent.sent_ns)
    if sent.segment == NULL:
        paths_on_delivery(recovery.paths, sent.path, sent.number)


cdef inline void note_reordering(Recovery* recovery, int64_t sent_ns) noexcept nogil:
    cdef const RecoveryTuning* tuning = &recovery.core.tuning.recovery
    cdef int64_t late_ns = recovery.delivered_ns - sent_ns
    recovery.reorder_ns -= scaled(recovery.reorder_ns, tuning.reorder_decay)
    if late_ns > recovery.reorder_ns:
        recovery.reorder_ns = max(recovery.reorder_ns, min(
            late_ns, tuning.reorder_max_timeouts * max(
                recovery.window.target_ns, recovery.window.delay.timeout_ns)))


cdef public bint recovery_on_echo(
    Recovery* recovery, Sent* sent, uint8_t path,
) noexcept nogil:
    if sent.resent and sent.path != path:
        note_reordering(recovery, sent.previous_sent_ns)       # the resend was needless
        return False
    note_reordering(recovery, sent.sent_ns)
    note_delivery(recovery, sent)
    sent.echoed = not sent.in_host
    return True


cdef inline void free_sent(Recovery* recovery, Sent* sent) noexcept nogil:
    count(recovery, sent, -1)
    sent_leave_pipe(sent)
    recovery.lagging -= sent.lagging
    if sent.segment != NULL:
        control_tx_free(recovery.control, sent.segment)
    else:
        recovery.unacked_chunks -= 1
    list_remove(recovery_list(recovery, sent.segment != NULL), &sent.node)
    pool_give(recovery.records, sent)


cdef public void recovery_on_ack(Recovery* recovery, Sent* sent) noexcept nogil:
    if not (sent.resent or sent.echoed):
        note_delivery(recovery, sent)
    free_sent(recovery, sent)


cdef public int64_t recovery_reorder_window(const Recovery* recovery) noexcept nogil:
    cdef const Core* core = recovery.core
    cdef const RecoveryTuning* tuning = &core.tuning.recovery
    cdef const Window* window = recovery.window
    cdef int64_t usual = max(window.target_ns, scaled(
        window.delay_ns, tuning.reorder_delays) + tuning.reorder_rtts * window.delay.base_rtt_ns)
    if window.gap_ns == 0:
        usual = tuning.first_reorder_rtts * max(window.delay.base_rtt_ns, core.config.jitter_ns)
    return max(
        scaled(max(usual, recovery.reorder_ns), tuning.reorder_factor), core.config.jitter_ns)


cdef public int64_t recovery_loss_threshold(
    const Recovery* recovery, const Sent* sent, int64_t window_ns,
) noexcept nogil:
    if sent.pipe != 0:
        window_ns = max(
            recovery.core.config.stall_ns, recovery.window.delay.timeout_ns,
            recovery.core.tuning.recovery.stall_reorder_windows * window_ns)
    elif sent.segment == NULL and recovery.paths.each[sent.path].newest > sent.number:
        return ALREADY_LOST
    cdef int64_t threshold_ns = sent.sent_ns + window_ns + 1
    return threshold_ns if recovery.delivered_ns < threshold_ns else ALREADY_LOST


cdef public void recovery_on_fenced(
    Recovery* recovery, uint64_t pipe, uint64_t landed,
) noexcept nogil:
    cdef Sent* sent = <Sent*>list_first(&recovery.chunks)
    while sent != NULL:
        if sent.pipe == pipe and sent.ordinal >= landed:
            if sent.placed:     # the NIC was wrong, and the payload is no longer ours to send
                session_fail_later(recovery.control.session, E_PEER_FAILED)
            recovery_mark_lost(recovery, sent)
        sent = <Sent*>list_next(&sent.node)


cdef public void recovery_destroy(Recovery* recovery) noexcept nogil:
    while not recovery_is_empty(recovery):
        free_sent(recovery, recovery_oldest(recovery))
    check(
        recovery.inflight + recovery.lagging + recovery.lost_chunks + recovery.lost_segments
        + recovery.unacked_chunks == 0,
        "the totals count only records that exist")
