# Implements mailbox_api.pxd.

from libc.string cimport memcpy

from cext.base.atomic cimport atomic_get
from cext.core.carrier cimport carrier_choose, carrier_set_mailbox
from cext.core.deadlines cimport deadlines_update, deadlines_update_all
from cext.core.mailbox_api cimport Newcomer
from cext.core.receive_frames cimport receive_segment
from cext.core.state cimport *


cdef inline Peer* owner_of(const Mailbox* mailbox) noexcept nogil:
    return <Peer*>mailbox.due.session


# ---- Opening and closing

cdef public bint core_next_newcomer(Core* core, Newcomer* newcomer) noexcept nogil:
    cdef const Peer* peer = <const Peer*>list_pop(&(<State*>core).newcomers)
    if peer != NULL:
        newcomer[0] = Newcomer(
            peer.session.id, peer.session.remote_id, peer.session.engine, &peer.session.name[0])
    return peer != NULL


cdef public bint core_open_mailbox(
    Core* core, uint64_t session, const MailboxEnds* ends,
) noexcept nogil:
    cdef State* state = <State*>core
    cdef Peer* peer = <Peer*>pool_find(&state.sessions.records, session)
    if peer == NULL or peer.mailbox != NULL:
        return False
    peer.mailbox = <Mailbox*>pool_take(&state.mailbox_records)
    if peer.mailbox == NULL:
        session_fail_later(&peer.session, E_MEMORY)     # the peer may be writing to it already
        return False
    mailbox_init(peer.mailbox, ends)
    schedule_init(&peer.mailbox.due, &state.mailbox_schedule, &peer.lead.ends)
    list_append(&core.mailboxes, &peer.mailbox.node, peer.mailbox)
    return True


cdef public void core_mailbox_hung_up(Core* core, uint64_t session) noexcept nogil:
    cdef State* state = <State*>core
    cdef Peer* peer = <Peer*>pool_find(&state.sessions.records, session)
    mailbox_on_hang_up(peer.mailbox)
    session_set_died(&peer.session, True)
    liveness_restart(&peer.lead.liveness)
    deadlines_update_all(state, peer)


cdef public bint core_needs_only_mailboxes(const Core* core) noexcept nogil:
    cdef const State* state = <const State*>core
    return state.sessions.records.used == state.peers_by_mailbox != 0


# ---- Reading

cdef inline bint read_segment(
    State* state, Peer* peer, const Record* record, uint32_t length,
) noexcept nogil:
    # It is copied, so that what is checked is also what takes effect.
    cdef char segment[SEGMENT_BYTES]
    cdef uint32_t index = 0
    if not sizeof(index) <= length <= SEGMENT_BYTES:
        return False
    memcpy(segment, record + 1, length)
    memcpy(&index, segment, sizeof(index))
    return (
        not segment_has_arrived(index, peer.control_rx.applied, peer.control_rx.early_mask)
        and receive_segment(state, peer.lead, index, segment, length))


cdef inline bint read_part(Peer* peer, Part* shared, bint pulled, uint32_t length) noexcept nogil:
    cdef Part part = shared[0]
    cdef bint last = part.flags & FLAG_LAST
    if length != LINE_BYTES + (0 if pulled else <uint64_t>part.length):
        return False
    cdef Request* request = recv_queue_find_room(
        &peer.recv_queue, part.buffer, part.offset, part.length, last)
    if request == NULL:
        return True
    if request.buffer.memory == MEMORY_DEVICE:
        return False
    if not pulled or mailbox_pull(
            peer.mailbox, shared,
            request.buffer.data + part.offset if request.buffer.place == NULL else NULL,
            part.length):
        peer.chunks_received += not part.flags & FLAG_MORE
        recv_queue_fill(
            &peer.recv_queue, request, part.offset, NULL if pulled else <char*>shared + LINE_BYTES,
            part.length, last)
    return True


cdef bint read_records(State* state, Peer* peer) noexcept nogil:
    # False if one is malformed.
    cdef Fifo* fifo = &peer.mailbox.ends.incoming
    cdef uint64_t limit = peer.recv_queue.bytes_received + state.core.tuning.mailbox.pass_bytes
    cdef uint64_t end = fifo.position + fifo.size
    cdef uint64_t head = fifo_peek(fifo)
    cdef uint64_t length
    cdef uint64_t backlog = peer.send_queue.backlog
    cdef int kind
    while head != 0:
        length, kind = head >> RECORD_KIND_BITS, head & ((1 << RECORD_KIND_BITS) - 1)
        if not sizeof(Record) <= length <= fifo_bytes_to_end(fifo):
            return False
        if kind == RECORD_PULLED and peer.send_queue.backlog > backlog:
            break       # a CTS has just come, and if we answer it first, both ends pull at once
        if kind == RECORD_SEGMENT:
            if not read_segment(state, peer, fifo_next(fifo), length - sizeof(Record)):
                return False
        elif kind != RECORD_PADDING and not (
                kind in (RECORD_COPIED, RECORD_PULLED)
                and read_part(peer, <Part*>fifo_next(fifo), kind == RECORD_PULLED, length)):
            return False
        if peer.session.failure:
            break       # what we failed to take in must not be acknowledged
        fifo_skip(fifo, length)
        fifo_write_receipt(fifo, peer.control_rx.applied, peer.control_tx.close_barrier)
        if peer.recv_queue.bytes_received >= limit or fifo.position >= end:
            break
        head = fifo_peek(fifo)
    return True


cdef bint read_receipt(Peer* peer) noexcept nogil:
    # False if it is malformed.
    cdef Mailbox* mailbox = peer.mailbox
    cdef const Receipt* receipt = mailbox.ends.outgoing.receipt
    if not fifo_take_receipt(&mailbox.ends.outgoing):
        return False
    cdef uint32_t applied = atomic_get(&receipt.segments_applied)
    if not control_tx_has_made(&peer.control_tx, applied):
        return False
    control_rx_on_barrier(&peer.control_rx, atomic_get(&receipt.close_barrier))
    control_tx_confirm(&peer.control_tx, applied)
    cdef const Chunk* chunk = mailbox_take_acknowledged(mailbox)
    while chunk != NULL:
        send_queue_on_ack(&peer.send_queue, chunk)
        chunk = mailbox_take_acknowledged(mailbox)
    if peer.control_tx.unsent.first != NULL:
        schedule_control(peer.control_tx.due)
    if peer.send_queue.backlog != 0 or mailbox.written != mailbox.cut:
        schedule_control(&mailbox.due)
    return True


cdef inline bint is_usable(const Peer* peer) noexcept nogil:
    return peer.session.established and not peer.session.failure


cdef inline bint has_mail(const Mailbox* mailbox) noexcept nogil:
    return is_usable(owner_of(mailbox)) and (
        fifo_peek(&mailbox.ends.incoming) != 0 or fifo_has_receipt(&mailbox.ends.outgoing))


cdef void read_mailbox(State* state, Peer* peer) noexcept nogil:
    cdef Mailbox* mailbox = peer.mailbox
    cdef uint64_t position = mailbox.ends.incoming.position
    if not read_records(state, peer) or (
            fifo_has_receipt(&mailbox.ends.outgoing) and not read_receipt(peer)):
        session_fail_later(&peer.session, E_PROTOCOL)
    if peer.session.failure:
        return
    if mailbox.ends.incoming.position != position:
        mailbox.ends.wake(mailbox.ends.owner)
    state.mail_read += 1
    liveness_on_packet(&peer.lead.liveness, state.core.now_ns)
    if not control_rx_awaits_close(&peer.control_rx):
        send_queue_confirm(&peer.send_queue)


cdef Rare settle(State* state, Peer* peer) noexcept nogil:
    # Moves chunks to a new mailbox once the session is established, and frames once they may go.
    if peer.tried_mailbox:
        carrier_choose(state, peer)
    elif is_usable(peer):
        carrier_set_mailbox(state, peer, True)


cdef public bint core_read_mailboxes(Core* core) noexcept nogil:
    cdef State* state = <State*>core
    cdef Mailbox* mailbox = <Mailbox*>list_first(&core.mailboxes)
    cdef Peer* peer
    cdef bint moved = False
    while mailbox != NULL:
        peer = owner_of(mailbox)
        if peer.control_tx.due != &mailbox.due and (peer.by_mailbox or not peer.tried_mailbox):
            settle(state, peer)
        if has_mail(mailbox):
            read_mailbox(state, peer)
            moved = True
        mailbox = <Mailbox*>list_next(&mailbox.node)
    return moved


cdef public bint core_has_mail(const Core* core) noexcept nogil:
    cdef const Mailbox* mailbox = <const Mailbox*>list_first(&core.mailboxes)
    while mailbox != NULL and not has_mail(mailbox):
        mailbox = <const Mailbox*>list_next(&mailbox.node)
    return mailbox != NULL


# ---- Writing

cdef inline void write_segments(Peer* peer) noexcept nogil:
    cdef ControlTx* stream = &peer.control_tx
    cdef Segment* segment = <Segment*>list_first(&stream.unsent)
    while (segment != NULL and segment.index - stream.confirmed < CONTROL_SPAN
            and mailbox_write_segment(peer.mailbox, segment)):
        control_tx_free(stream, control_tx_take(stream))
        peer.control_sent += 1
        segment = <Segment*>list_first(&stream.unsent)


cdef void write_chunks(State* state, Peer* peer) noexcept nogil:
    cdef Mailbox* mailbox = peer.mailbox
    cdef const MailboxTuning* tuning = &state.core.tuning.mailbox
    cdef uint64_t end = mailbox.ends.outgoing.position + tuning.pass_bytes
    cdef Chunk chunk
    while mailbox.ends.outgoing.position < end:
        if peer.by_mailbox and peer.send_queue.backlog != 0 and mailbox_wants_chunk(mailbox):
            if send_queue_cut_for_cpu(&peer.send_queue, &chunk, tuning.chunk_bytes):
                mailbox_add(mailbox, &chunk)
            else:
                carrier_set_mailbox(state, peer, False)
        if not mailbox_write_part(mailbox):
            return
    schedule_control(&mailbox.due)


cdef public bint core_write_mailboxes(Core* core) noexcept nogil:
    cdef State* state = <State*>core
    cdef List* due = &state.mailbox_schedule.control
    cdef const ListNode* last = due.last
    cdef Mailbox* mailbox = NULL
    cdef Peer* peer
    cdef uint64_t position
    cdef bint moved = False
    while last != NULL and (mailbox == NULL or &mailbox.due.control_node != last):
        peer = (<Route*>list_first(due)).peer
        mailbox = peer.mailbox
        position = mailbox.ends.outgoing.position
        unschedule_control(&mailbox.due)
        if peer.session.failure:
            continue
        if peer.control_tx.due == &mailbox.due:
            write_segments(peer)
            if peer.session.pending == 0:
                deadlines_update(state, peer.lead)
        if peer.send_queue.backlog != 0 or mailbox.written != mailbox.cut:
            write_chunks(state, peer)
        if mailbox.ends.outgoing.position != position:
            mailbox.ends.wake(mailbox.ends.owner)
            moved = True
    return moved
