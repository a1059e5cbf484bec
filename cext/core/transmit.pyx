# Grants credit, then chooses and builds the next packet: resets first, then control, then data,
# with peers in turn. The wire pulls packets from here one at a time, through core_transmit.

from libc.string cimport memcpy, memset

from cext.base.rng cimport random_below
from cext.core.api cimport Packet, PeerHealth
from cext.core.deadlines cimport deadlines_on_credit, deadlines_update
from cext.core.delayed_ack cimport ack_frames_if_due, reply_can_carry_ack, segment_span
from cext.core.pipe_events cimport pipes_grow
from cext.core.sending cimport chunk_size, demand_of, on_departure, report_departure
from cext.core.state cimport *
from cext.core.teardown cimport peer_drop

cdef enum:
    DEMAND_MAX = 1 << 24        # declaring more would change nothing
    NANOSECONDS_MAX = 1 << 30   # for times in 32-bit fields


cdef Header* start_packet(
    Packet* packet, uint8_t kind, uint32_t path, uint8_t flags,
) noexcept nogil:
    cdef Header* header = <Header*>packet.header
    memset(header, 0, sizeof(Header))
    header.version = PROTOCOL_VERSION
    header.kind = kind
    header.path = path
    header.flags = flags
    packet.path = path
    packet.is_data = kind == KIND_DATA
    packet.header_bytes = sizeof(Header)
    packet.payload_bytes = 0
    packet.payload = NULL
    packet.qp = NULL
    return header


cdef inline void finish_packet(Peer* peer, Packet* packet) noexcept nogil:
    cdef Header* header = <Header*>packet.header
    cdef Session* session = &peer.session
    packet.to = session.address
    packet.peer = session
    header.session = session.remote_id if session.established else session.engine
    header.number = session_take_number(session)
    header.demand = peer.send_queue.spent + <uint32_t>min(demand_of(peer), <uint64_t>DEMAND_MAX)
    header.window = peer.window.limit
    if peer.send_queue.backlog == 0:
        schedule_set_backlogged(&peer.due, False)
    header.rivals = min(peer.due.schedule.backlogged - peer.due.backlogged, 0xffffu)
    header.priority = rr_most_urgent(&peer.send_queue.ready)
    header.heard_path = peer.spray.heard_path
    if peer.due.path_probes == 0:       # otherwise this may well be a dead path, so say it again
        spray_forget_heard_path(&peer.spray)


# ---- Resets

cdef void write_reset(State* state, Packet* packet) noexcept nogil:
    cdef const Reset* reset = sessions_take_reset(&state.sessions)
    cdef uint32_t path = random_below(state.core.rng, state.core.config.paths)
    state.counters.resets_sent += 1
    start_packet(packet, KIND_RESET, path, reset.flags).session = reset.session
    packet.to = reset.address
    packet.peer = NULL


cdef void queue_goodbye(State* state) noexcept nogil:
    # Drops the next peer. It is sent two resets, since nothing will repeat a lost one.
    cdef Sessions* table = &state.sessions
    cdef Peer* peer
    while table.reset_count == 0 and state.leaving_slot < table.records.slots:
        peer = peer_at(state, state.leaving_slot)
        state.leaving_slot += 1
        if peer == NULL:
            continue
        if peer.session.established:
            sessions_queue_reset(table, &peer.session.address, peer.session.remote_id, FLAG_BYE)
            sessions_queue_reset(table, &peer.session.address, peer.session.remote_id, FLAG_BYE)
        peer_drop(state, peer, &state.core.closing)


# ---- Control

cdef void write_hello(Peer* peer, Packet* packet) noexcept nogil:
    cdef Header* header = start_packet(
        packet, KIND_WELCOME if peer.session.established else KIND_HELLO,
        spray_choose_control_path(&peer.spray, True, peer.sack.more_expected), 0)
    session_write_hello(&peer.session, <Hello*>(header + 1))
    packet.header_bytes += sizeof(Hello)
    finish_packet(peer, packet)
    unschedule_hello(&peer.due)


cdef void write_ack_and_grant(
    State* state, Peer* peer, Packet* packet, bint selective,
) noexcept nogil:
    cdef Control* control = <Control*>(packet.header + sizeof(Header))
    credit_speculate(&state.credit, &peer.grants, peer.recv_queue.posted_credits)
    control.reply_session = peer.session.id
    control.reply_port = state.core.config.address.port
    control.segments_applied = peer.control_rx.applied
    control.segments_early = peer.control_rx.early_mask
    control.close_barrier = peer.control_tx.close_barrier
    control.grant = peer.grants.granted
    control.gap_ns = <uint32_t>min(state.budget.gap_ns + 0.999, NANOSECONDS_MAX)
    control.late_us = microseconds(lateness_mean(&state.lateness, &state.core))
    control.span = segment_span(state)
    control.clock_ns = <uint32_t>state.core.now_ns
    control.eager_bytes = credit_eager_allowance(&state.credit, state.sessions.size)
    packet.header_bytes = sack_write(&peer.sack, control, selective) - packet.header
    unschedule_ack(&peer.due)
    if grants_await_credit(&peer.grants):
        (<Header*>packet.header).flags |= FLAG_CREDIT_PENDING


cdef void write_segment(Peer* peer, Sent* lost, Packet* packet) noexcept nogil:
    # Appends the lost segment, or else the next unsent one.
    cdef Sent* sent = lost if lost != NULL else recovery_add(&peer.recovery, True)
    if sent == NULL:
        return
    check(packet.header_bytes + sent.segment.length <= PACKET_BYTES_MIN, "a segment fits a packet")
    recovery_on_sent(&peer.recovery, sent, packet.path, peer.session.number)
    memcpy(packet.header + packet.header_bytes, sent.segment.bytes, sent.segment.length)
    packet.header_bytes += sent.segment.length
    if lost != NULL and peer.due.probes != 0:
        recovery_repeat_segment(&peer.recovery)


cdef bint write_control(State* state, Peer* peer, Packet* packet) noexcept nogil:
    # False if nothing is due after all.
    cdef Due* due = &peer.due
    cdef Sent* lost = (
        recovery_first_lost(&peer.recovery, True) if peer.recovery.lost_segments != 0 else NULL)
    cdef Segment* segment = lost.segment if lost != NULL else control_tx_peek(&peer.control_tx)
    if segment == NULL and not due.ack and due.probes == 0 and due.path_probes == 0:
        return False
    cdef bint probe = schedule_take_probe(due)
    cdef uint32_t path
    if segment != NULL or probe or due.ack:
        path = spray_choose_control_path(
            &peer.spray, lost != NULL or (probe and peer.liveness.backoff != 0),
            peer.sack.more_expected)
    else:
        path = schedule_take_path_probe(due)
        probe = True
    cdef bint fits = segment == NULL or (
        sizeof(Header) + sizeof(Control) + sack_bytes(&peer.sack) + segment.length
        <= PACKET_BYTES_MIN)
    if not fits and (due.ack or peer.sack.echo_count != 0):
        # Acknowledge first; the segment then has the next packet to itself.
        segment = NULL
        fits = True
    start_packet(packet, KIND_CONTROL, path, FLAG_PROBE if probe else 0)
    write_ack_and_grant(state, peer, packet, fits)
    if probe:
        delay_on_probe_sent(&peer.delay, peer.session.number)
        if liveness_is_searching(&peer.liveness):
            (<Header*>packet.header).flags |= FLAG_RESENT
    if segment != NULL:
        write_segment(peer, lost, packet)
    finish_packet(peer, packet)
    pacer_book_control(&state.pacer, packet.header_bytes)
    peer.control_sent += 1
    deadlines_update(state, peer)
    return True


cdef bint find_control(State* state, Packet* packet) noexcept nogil:
    cdef Peer* peer
    while state.schedule.control.first != NULL:
        peer = <Peer*>list_first(&state.schedule.control)
        unschedule_control(&peer.due)
        if peer.session.failure:
            continue        # what we failed to take in from it must not be acknowledged
        if peer.due.hello:
            write_hello(peer, packet)
        elif not peer.session.established or not write_control(state, peer, packet):
            continue
        schedule_control(&peer.due)
        return True
    return False


cdef inline bint next_control(State* state, Packet* packet) noexcept nogil:
    return state.schedule.control.first != NULL and find_control(state, packet)


# ---- Data

cdef inline bint may_send(Peer* peer) noexcept nogil:
    # Whether the peer has a chunk, with credit for it, and room in its window.
    cdef bint has_chunk = peer.recovery.lost_chunks != 0 or (
        peer.send_queue.backlog != 0 and not send_queue_lacks_credit(&peer.send_queue)
        and recovery_has_room(&peer.recovery))
    return window_admits(
        &peer.window, has_chunk and not peer.session.failure, peer.recovery.inflight)


cdef inline bint has_pipe_if_needed(State* state, Peer* peer) noexcept nogil:
    # If not, the peer is scheduled again when a pipe may have room.
    if peer.pipes == NULL or peer.send_queue.backlog + peer.recovery.lost_chunks == 0:
        return True
    if pipe_pool_may_grow(&peer.pipe_pool, peer.pipes):
        pipes_grow(state, peer)
    if pipes_have_room(peer.pipes):
        return True
    if pipe_pool_wait(&peer.pipe_pool, peer.pipes):
        deadlines_update(state, peer)
    return False


cdef inline uint32_t choose_path(const State* state, Peer* peer, Sent* sent) noexcept nogil:
    if peer.pipes != NULL:
        return pipes_choose_path(peer.pipes)
    if sent.lost:
        return spray_choose_resend_path(&peer.spray, sent.path)
    cdef bint lagging = False
    cdef uint32_t path = spray_choose_path(
        &peer.spray, state.tx_queue.limit, peer.recovery.unacked_chunks, &lagging)
    if lagging:
        recovery_mark_lagging(&peer.recovery, sent)
    return path


cdef inline uint32_t book_departure(State* state, Peer* peer, Sent* sent) noexcept nogil:
    # Counts the chunk against the pacer and the TX queue, and returns its ticket in the latter.
    cdef TxQueue* queue = &state.tx_queue
    sent_on_paced(sent, pacer_book_chunk(
        &state.pacer, &peer.window, sent.chunk.length, sent.chunk.credits,
        schedule_has_one_sender(&state.schedule)))
    if peer.pipes == NULL:
        if queue.next - queue.first == TX_QUEUE_MAX:
            report_departure(
                state, tx_queue_oldest(queue), tx_queue_oldest(queue).queued_ns, state.core.now_ns)
        sent_on_queued(sent, tx_queue_add(queue, sent.id, sent.number))
    return sent.tx_ticket


cdef inline void write_payload(const Chunk* chunk, Packet* packet) noexcept nogil:
    cdef const Request* request = chunk.request
    cdef Header* header = <Header*>packet.header
    cdef Data* data = <Data*>(header + 1)
    data.offset = chunk.offset // CHUNK_ALIGN
    if request == NULL:
        header.flags |= FLAG_CANCELLED
        data.buffer = 0
        data.offset = chunk.credits
        packet.memory = packet.remote_memory = MEMORY_PLAIN
        packet.writes = False
        return
    if chunk.offset + chunk.length == request.size:
        header.flags |= FLAG_LAST
    data.buffer = request.cts.buffer
    packet.payload = request.buffer.data + chunk.offset
    packet.payload_bytes = chunk.length
    packet.memory = request.buffer.memory
    packet.remote_memory = request.cts.memory
    packet.writes = request.cts.memory != MEMORY_PLAIN
    packet.lkey = request.buffer.lkey
    packet.rkey = request.cts.rkey
    packet.remote_address = request.cts.address + chunk.offset


cdef void write_chunk(State* state, Peer* peer, Sent* sent, Packet* packet) noexcept nogil:
    cdef uint32_t path = choose_path(state, peer, sent)
    cdef Header* header = start_packet(packet, KIND_DATA, path, (
        (FLAG_STARVED if send_queue_take_starved(&peer.send_queue) else 0)
        | (FLAG_RESENT if sent.lost else 0)))
    cdef Data* data = <Data*>(header + 1)
    data.sequence = sent.sequence
    data.delay_ns = min(peer.window.last_delay_ns, NANOSECONDS_MAX)
    packet.header_bytes = DATA_HEADER_BYTES
    write_payload(&sent.chunk, packet)
    recovery_on_sent(&peer.recovery, sent, path, peer.session.number)
    if peer.pipes != NULL:
        packet.qp = pipes_on_sent(peer.pipes, sent)
    packet.ticket = book_departure(state, peer, sent)
    if (may_send(peer) and not header.flags & FLAG_RESENT
            and (not header.flags & FLAG_LAST or chunk_has_successor(&sent.chunk))
            and (peer.pipes == NULL or pipes_have_room(peer.pipes))):
        header.flags |= FLAG_MORE
    finish_packet(peer, packet)
    liveness_postpone_probe(&peer.liveness, state.core.now_ns)
    if not peer.liveness.waiting:   # otherwise a timer is set, and a chunk only puts deadlines off
        deadlines_update(state, peer)


cdef inline Sent* next_chunk(State* state, Peer* peer) noexcept nogil:
    # A lost chunk if there is one, or else a new one. NULL if memory is short.
    if peer.recovery.lost_chunks != 0:
        return recovery_first_lost(&peer.recovery, False)
    cdef Sent* sent = recovery_add(&peer.recovery, False)
    if sent != NULL:
        send_queue_cut(&peer.send_queue, &sent.chunk, chunk_size(state, peer))
        if peer.send_queue.backlog != 0:
            ack_frames_if_due(&state.core, peer)
    return sent


cdef bint next_data(State* state, Packet* packet) noexcept nogil:
    cdef Peer* peer
    cdef Sent* sent
    while state.schedule.data.first != NULL:
        if not pacer_admits(&state.pacer):
            return False
        peer = <Peer*>state.schedule.data.first.owner
        if not has_pipe_if_needed(state, peer) or not may_send(peer):
            unschedule_data(&peer.due)
            continue
        if not tx_queue_admits(&state.tx_queue):
            return False
        sent = next_chunk(state, peer)
        if sent == NULL:
            continue
        write_chunk(state, peer, sent, packet)
        if peer.spray.burst_left == 0 and not schedule_has_one_sender(&state.schedule):
            unschedule_data(&peer.due)      # the peer goes to the back of the line
            schedule_data(&peer.due)
        return True
    pacer_on_idle(&state.pacer)
    return False


# ---- The interface

cdef inline void grant_credit(State* state) noexcept nogil:
    cdef Grants* grants
    cdef Peer* peer
    while state.credit.grant_queue.occupied != 0:
        if not credit_can_grant(&state.credit):
            budget_on_exhausted(&state.budget)
            return
        grants = credit_grant_next(&state.credit)
        if grants == NULL:
            continue
        peer = <Peer*>grants.due.session
        if peer.sack.unacked_chunks == 0:
            schedule_ack(&peer.due)
        else:       # another chunk is coming from the peer, and its ACK will carry the grant
            deadlines_on_credit(state, peer)


cdef public bint core_transmit(Core* core, Packet* packet) noexcept nogil:
    cdef State* state = <State*>core
    grant_credit(state)
    # Looking for a chunk can evict a pipe, which makes a frame, so look for control again after it.
    if state.sessions.reset_count != 0 or not (
            next_control(state, packet) or next_data(state, packet) or next_control(state, packet)):
        if state.leaving:
            queue_goodbye(state)
        if state.sessions.reset_count == 0:
            return False
        write_reset(state, packet)
    state.counters.packets_sent += 1
    return True


cdef public void core_departed(
    Core* core, uint32_t ticket, int64_t departed_ns, int64_t doubt_ns,
) noexcept nogil:
    on_departure(<State*>core, ticket, departed_ns, doubt_ns)


cdef public bint core_has_control(const Core* core) noexcept nogil:
    return (<const State*>core).schedule.control.first != NULL


cdef public bint core_has_output(const Core* core) noexcept nogil:
    cdef const State* state = <const State*>core
    return (
        core_has_control(core) or state.sessions.reset_count != 0
        or state.pipes.commands.first != NULL or core.deferred.first != NULL
        or credit_can_grant(&state.credit)
        or state.schedule.data.first != NULL and not (
            pacer_is_full(&state.pacer) or tx_queue_is_full(&state.tx_queue)))


cdef public bint core_ack_can_wait(const Core* core) noexcept nogil:
    return reply_can_carry_ack(<const State*>core)


cdef public PeerHealth core_peer_health(const Packet* packet) noexcept nogil:
    cdef const Peer* peer = <const Peer*>packet.peer
    cdef int64_t timeout_ns = peer.delay.timeout_ns
    return PeerHealth(
        timeout_ns, liveness_backed_off(&peer.liveness, timeout_ns) if peer.liveness.waiting else 0,
        peer.recovery.delivered_ns, peer.liveness.silence_ns)
