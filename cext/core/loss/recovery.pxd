# The sender's record of what is unacknowledged on one route, and the rule that declares it lost.
#
# Paths overtake one another, so a gap in the sequence proves nothing. As in RACK, a packet is lost
# when another has arrived that left more than a reordering window after it. Unlike RACK, this uses
# no timer: it only compares what the receiver saw with when packets left, so neither a late
# ACK nor a descheduled process fools it. A chunk is also lost when a later one has arrived by its
# own path. A pipe repairs its own losses, so a far longer window there shows a stall.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.base.list cimport List, ListNode, list_append, list_first, list_remove
from cext.base.pool cimport Pool
from cext.core.cc.window cimport Window
from cext.core.conn.control_tx cimport ControlTx, Segment
from cext.core.context cimport NEVER, Core
from cext.core.message.send_queue cimport Chunk, chunk_drop_payload
from cext.core.packet cimport SEQUENCE_SPAN
from cext.core.path.paths cimport Paths

cdef enum:
    ALREADY_LOST = 0

cdef struct Sent:
    # An unacknowledged chunk or control segment.
    uint64_t id
    ListNode node           # in Recovery.chunks or Recovery.segments, by sequence number
    Chunk chunk
    uint32_t sequence       # or a segment's index
    uint32_t tx_ticket      # in the TX queue, while in_host
    uint64_t number         # of the packet that last carried it
    int64_t sent_ns         # when that left the host, or joined the TX queue
    int64_t previous_sent_ns    # once resent: sent_ns of the copy before
    uint64_t ordinal        # with `pipe`: chunks that went by it before this one

    # Only these start as zero, which takes a few instructions while they are so few.
    Segment* segment        # NULL for a chunk
    uint64_t pipe           # id of the pipe that it last went by, or 0
    List* in_pipe           # that pipe's list of chunks that the NIC has not finished with, or NULL
    ListNode pipe_node
    uint32_t booked_ns      # how much of sent_ns is a wait that the pacer only predicted
    uint8_t path
    uint8_t refusals        # times that a NIC has refused it
    uint8_t paid_by         # once it has moved: the pair whose credit paid for it, plus one
    bint landed             # the peer's NIC has acknowledged it, though the peer has not yet
    bint placed             # its send no longer waits for it, because that NIC wrote it in place
    bint in_host            # it is in the TX queue
    bint lost               # it is waiting to go again
    bint resent
    bint echoed             # its delivery has been noted, with the time at which it left
    bint lagging            # it is on a very late path

cdef struct Sequence:
    # The numbers of one peer's chunks, which all its routes share.
    uint32_t next
    uint32_t acknowledged   # every chunk before this has arrived

cdef struct Recovery:
    const Core* core
    Sequence* sequence
    Pool* records
    ControlTx* control
    Paths* paths
    const Window* window
    List chunks
    List segments
    uint32_t inflight       # the cost of the chunks that are sent, and neither landed nor lost
    uint32_t unacked_chunks  # lost and landed ones included
    uint32_t lagging        # chunks in flight on very late paths
    uint32_t lost_chunks
    uint32_t lost_segments
    uint64_t delivered_number   # the highest packet number that is known to have arrived
    int64_t delivered_ns    # the latest time at which such a packet was sent
    int64_t reorder_ns      # the recent worst lateness of a packet that did arrive
    int64_t last_chunk_ns   # when a chunk was last sent, or a loss probe in its place
    int64_t loss_ns         # when a packet must leave to show an overtaken one lost; or 0
    uint64_t chunks_resent, segments_resent

cdef extern void recovery_init(
    Recovery* recovery, Pool* records, Sequence* sequence, ControlTx* control, Paths* paths,
    const Window* window,
) noexcept nogil
cdef extern void recovery_destroy(Recovery* recovery) noexcept nogil
# Makes a record for the next chunk, or for the next unsent segment. If memory is short, it returns
# NULL and has the session fail.
cdef extern Sent* recovery_add(Recovery* recovery, bint segment) noexcept nogil
# The oldest lost segment or chunk. There must be one.
cdef extern Sent* recovery_first_lost(Recovery* recovery, bint segment) noexcept nogil
# Notes a transmission, in the packet with this number.
cdef extern void recovery_on_sent(
    Recovery* recovery, Sent* sent, uint32_t path, uint64_t number) noexcept nogil
# Notes the echo of a record that came by `path`. False if it is of an earlier copy than the last.
cdef extern bint recovery_on_echo(Recovery* recovery, Sent* sent, uint8_t path) noexcept nogil
# Frees an acknowledged record.
cdef extern void recovery_on_ack(Recovery* recovery, Sent* sent) noexcept nogil
# The reordering window: how much later than a packet another must have left, for its arrival to
# show that the first is lost.
cdef extern int64_t recovery_reorder_window(const Recovery* recovery) noexcept nogil
# Returns ALREADY_LOST if an overtaken record is lost, or its pipe has stalled. Otherwise returns
# the earliest send time of a packet whose arrival would show that.
cdef extern int64_t recovery_loss_threshold(
    const Recovery* recovery, const Sent* sent, int64_t window_ns) noexcept nogil
cdef extern void recovery_mark_lost(Recovery* recovery, Sent* sent) noexcept nogil
# Hands a record to another route, which sends it again unless a pipe has delivered it. `pair` is
# the old route's.
cdef extern void recovery_move(
    Recovery* recovery, Sent* sent, uint32_t pair, Recovery* heir) noexcept nogil
# Marks as lost all but the first `landed` chunks that went by a pipe.
cdef extern void recovery_on_fenced(
    Recovery* recovery, uint64_t pipe, uint64_t landed) noexcept nogil


cdef inline List* recovery_list(Recovery* recovery, bint segments) noexcept nogil:
    return &recovery.segments if segments else &recovery.chunks


cdef inline Sent* recovery_oldest(const Recovery* recovery) noexcept nogil:
    # The oldest unacknowledged chunk; if there is none, the oldest segment, or NULL.
    return <Sent*>list_first(
        &recovery.chunks if recovery.chunks.first != NULL else &recovery.segments)


cdef inline bint recovery_is_empty(const Recovery* recovery) noexcept nogil:
    return recovery.chunks.first == NULL and recovery.segments.first == NULL


cdef inline void sequence_init(Sequence* sequence, uint32_t origin) noexcept nogil:
    sequence.next = sequence.acknowledged = origin


cdef inline void sequence_on_ack(Sequence* sequence, uint32_t acknowledged) noexcept nogil:
    if acknowledged - sequence.acknowledged <= sequence.next - sequence.acknowledged:
        sequence.acknowledged = acknowledged


cdef inline bint sequence_has_room(const Sequence* sequence) noexcept nogil:
    return sequence.next - sequence.acknowledged < SEQUENCE_SPAN


cdef inline Sent* recovery_next_overtaken(const Recovery* recovery, ListNode* node) noexcept nogil:
    # From `node` on, the first record in flight that a later packet has overtaken; or NULL.
    cdef Sent* sent
    while node != NULL:
        sent = <Sent*>node.owner
        if sent.number <= recovery.delivered_number:
            if not (sent.lost or sent.in_host or sent.landed):
                return sent
        elif not sent.resent:
            break           # all that follow were sent later still
        node = node.next
    return NULL


cdef inline void recovery_on_delivery(
    Recovery* recovery, uint64_t number, int64_t sent_ns,
) noexcept nogil:
    recovery.delivered_number = max(recovery.delivered_number, number)
    recovery.delivered_ns = max(recovery.delivered_ns, sent_ns)


cdef inline void recovery_mark_lagging(Recovery* recovery, Sent* sent) noexcept nogil:
    recovery.lagging += not sent.lagging
    sent.lagging = True


cdef inline void recovery_repeat_segment(Recovery* recovery) noexcept nogil:
    # Has the oldest segment go again with a probe, since it is small and everything waits for it.
    if recovery.segments.first != NULL:
        recovery_mark_lost(recovery, <Sent*>list_first(&recovery.segments))


cdef inline void recovery_set_loss_time(Recovery* recovery, int64_t loss_ns) noexcept nogil:
    recovery.loss_ns = loss_ns if loss_ns != NEVER else 0


cdef inline int64_t recovery_deadline(const Recovery* recovery) noexcept nogil:
    # When a probe must leave, because no chunk has left late enough to prove a loss; or NEVER.
    if recovery.last_chunk_ns >= recovery.loss_ns:
        return NEVER
    return recovery.loss_ns + recovery.core.tuning.recovery.probe_wait_gaps * (
        recovery.window.chunk_gap_ns)


cdef inline void recovery_on_loss_probe(Recovery* recovery) noexcept nogil:
    recovery.loss_ns = 0
    recovery.last_chunk_ns = recovery.core.now_ns


cdef inline void sent_on_paced(Sent* sent, int64_t leaves_ns) noexcept nogil:
    sent.booked_ns = leaves_ns - sent.sent_ns
    sent.sent_ns = leaves_ns


cdef inline void sent_on_queued(Sent* sent, uint32_t ticket) noexcept nogil:
    sent.in_host = True
    sent.tx_ticket = ticket


cdef inline void sent_on_departed(
    Sent* sent, int64_t earliest_ns, int64_t latest_ns,
) noexcept nogil:
    # The pacer's prediction stands, as far as the wire's report allows.
    sent.in_host = False
    sent.sent_ns = min(max(sent.sent_ns, earliest_ns), latest_ns)
    sent.booked_ns = sent.sent_ns - earliest_ns


cdef inline void sent_on_piped(
    Sent* sent, uint64_t pipe, uint64_t ordinal, List* in_pipe,
) noexcept nogil:
    sent.pipe = pipe
    sent.ordinal = ordinal
    sent.in_pipe = in_pipe
    list_append(in_pipe, &sent.pipe_node, sent)


cdef inline void sent_leave_pipe(Sent* sent) noexcept nogil:
    list_remove(sent.in_pipe, &sent.pipe_node)
    sent.in_pipe = NULL


cdef inline void recovery_on_landed(Recovery* recovery, Sent* sent, bint placed) noexcept nogil:
    # The chunk has left the network, so the window need not wait for the peer's software.
    sent_leave_pipe(sent)
    recovery.inflight -= sent.chunk.credits
    sent.landed = True
    sent.placed = placed
    if placed:
        chunk_drop_payload(&sent.chunk)


cdef inline bint sent_on_refused(Sent* sent, uint32_t limit) noexcept nogil:
    # Counts a refusal, and says whether that makes `limit` of them.
    sent.refusals = (sent.refusals + 1) % limit
    return sent.refusals == 0


cdef inline void sent_drop_payload(Sent* sent) noexcept nogil:
    chunk_drop_payload(&sent.chunk)
    sent.refusals = 0
