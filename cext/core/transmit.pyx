# Grants credit, then chooses and builds a port's next packet: resets and greetings first, then
# control, then data, with routes in turn. The wire pulls them one at a time, by core_transmit.

from libc.string cimport memcpy, memset

from cext.base.bits cimport lowest_bit
from cext.base.rng cimport random_below
from cext.core.api cimport Packet, PeerHealth, packet_is_trial
from cext.core.deadlines cimport deadlines_on_credit, deadlines_update
from cext.core.delayed_ack cimport ack_frames_if_due, reply_can_carry_ack, segment_span
from cext.core.pipe_events cimport pipes_grow
from cext.core.sending cimport (
    chunk_size, demand_of, on_departure, report_departure, withdraw_demand)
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


cdef inline void address_packet(RouteEnds* ends, Packet* packet) noexcept nogil:
    packet.to = ends.address
    packet.route = ends


cdef inline void finish_packet(Route* route, Packet* packet) noexcept nogil:
    cdef Header* header = <Header*>packet.header
    cdef const Peer* peer = route.peer
    cdef const Port* port = route.port
    cdef uint64_t demand = demand_of(route)
    if demand == 0 and route.allowance.backlog[0] == 0:
        schedule_set_backlogged(&route.due, False)
    address_packet(&route.ends, packet)
    header.session = peer.session.remote_id
    header.number = ends_take_number(&route.ends)
    header.demand = route.allowance.spent + <uint32_t>min(demand, <uint64_t>DEMAND_MAX)
    header.window = route.window.limit
    header.rivals = min(port.schedule.backlogged - route.due.backlogged, 0xffffu)
    header.port_priority = port.index << 4 | rr_most_urgent(&peer.send_queue.ready)
    header.heard_path = route.spray.heard_path
    if route.due.path_probes == 0:      # otherwise this may well be a dead path, so say it again
        spray_forget_heard_path(&route.spray)


# ---- Resets and greetings

cdef Rare write_reset(State* state, Port* port, Packet* packet) noexcept nogil:
    cdef const Reset* reset = resets_take(&port.resets)
    cdef uint32_t path = random_below(state.core.rng, state.core.config.paths)
    state.counters.resets_sent += 1
    start_packet(packet, KIND_RESET, path, reset.flags).session = reset.session
    packet.to = reset.address
    packet.route = NULL


cdef Rare queue_goodbye(State* state, Port* port) noexcept nogil:
    # Drops the port's next peer. It is sent two resets, since nothing will repeat a lost one.
    cdef Peer* peer
    while port.resets.count == 0 and port.leaving_slot < state.sessions.records.slots:
        peer = peer_at(state, port.leaving_slot)
        port.leaving_slot += 1
        if peer == NULL or peer.lead.port != port:
            continue
        if peer.session.established:
            resets_add(&port.resets, &peer.lead.ends.address, peer.session.remote_id, FLAG_BYE)
            resets_add(&port.resets, &peer.lead.ends.address, peer.session.remote_id, FLAG_BYE)
        peer_drop(state, peer, &state.core.closing)


cdef void write_greeting(
    RouteEnds* ends, bint welcome, uint32_t path, Packet* packet,
) noexcept nogil:
    cdef const Session* session = ends.session
    cdef const Peer* peer = <const Peer*>session
    cdef Header* header = start_packet(
        packet, KIND_WELCOME if welcome else KIND_HELLO, path,
        FLAG_PROBE if session.established and not welcome else 0)
    header.session = session.remote_id if session.established else session.engine
    header.number = ends_take_number(ends)
    header.port_priority = ends.pair // PORTS_MAX << 4
    packet.header_bytes += session_write_hello(session, <Hello*>(header + 1))
    (<Hello*>(header + 1)).round = peer.hello_rounds[ends.pair] if welcome else peer.pairs.round
    address_packet(ends, packet)


cdef Rare greet_by_route(Route* route, Packet* packet) noexcept nogil:
    cdef bint welcome = route.due.welcome
    unschedule_greeting(&route.due, welcome)
    write_greeting(
        &route.ends, welcome,
        spray_choose_control_path(&route.spray, True, route.ack.more_expected), packet)


cdef Rare greet_without_route(State* state, Port* port, Packet* packet) noexcept nogil:
    cdef Peer* peer = <Peer*>list_first(&port.greetings)
    cdef uint64_t own = <uint64_t>((1 << PORTS_MAX) - 1) << pair_of(port.index, 0)
    cdef bint welcome = peer.greetings[True] & own != 0
    cdef uint32_t pair = lowest_bit(peer.greetings[welcome] & own)
    peer.greetings[welcome] &= ~pair_bit(pair)
    if (peer.greetings[False] | peer.greetings[True]) & own == 0:
        list_pop(&port.greetings)
    ends_init(&port.greeting_ends, &peer.session, pair)
    write_greeting(
        &port.greeting_ends, welcome, random_below(state.core.rng, state.core.config.paths), packet)


# ---- Control

cdef void write_ack_and_grant(
    State* state, Route* route, Packet* packet, bint selective,
) noexcept nogil:
    cdef Peer* peer = route.peer
    cdef Control* control = <Control*>(packet.header + sizeof(Header))
    if not peer.by_mailbox:
        credit_speculate(&route.port.credit, &route.grants, peer.recv_queue.posted_credits)
    control.reply_session = peer.session.id
    control.reply_port = state.core.ports.each[route.port.index].port
    control.segments_applied = peer.control_rx.applied
    control.segments_early = peer.control_rx.early_mask
    control.close_barrier = peer.control_tx.close_barrier
    control.grant = route.grants.granted
    control.gap_ns = <uint32_t>min(route.port.budget.gap_ns + 0.999, NANOSECONDS_MAX)
    control.late_us = microseconds(lateness_mean(&state.lateness, &state.core))
    control.span = segment_span(state)
    control.clock_ns = <uint32_t>state.core.now_ns
    control.eager_bytes = credit_eager_allowance(&route.port.credit, state.sessions.size)
    packet.header_bytes = sack_write(&peer.sack, &route.ack, control, selective) - packet.header
    unschedule_ack(&route.due)
    if grants_await_credit(&route.grants):
        (<Header*>packet.header).flags |= FLAG_CREDIT_PENDING


cdef void write_segment(Route* route, Sent* lost, Packet* packet) noexcept nogil:
    # Appends the lost segment, or else the next unsent one.
    cdef Sent* sent = lost if lost != NULL else recovery_add(&route.recovery, True)
    if sent == NULL:
        return
    check(packet.header_bytes + sent.segment.length <= PACKET_BYTES_MIN, "a segment fits a packet")
    recovery_on_sent(&route.recovery, sent, packet.path, route.ends.number)
    memcpy(packet.header + packet.header_bytes, sent.segment.bytes, sent.segment.length)
    packet.header_bytes += sent.segment.length
    if lost != NULL and route.due.probes != 0:
        recovery_repeat_segment(&route.recovery)


cdef bint write_control(State* state, Route* route, Packet* packet) noexcept nogil:
    # False if nothing is due after all.
    cdef Due* due = &route.due
    cdef Sent* lost = (
        recovery_first_lost(&route.recovery, True) if route.recovery.lost_segments != 0 else NULL)
    cdef Segment* segment = lost.segment if lost != NULL else (
        control_tx_peek(&route.peer.control_tx) if due == route.peer.control_tx.due else NULL)
    if segment == NULL and not due.ack and due.probes == 0 and due.path_probes == 0:
        return False
    cdef bint probe = schedule_take_probe(due)
    cdef uint32_t path
    if segment != NULL or probe or due.ack:
        path = spray_choose_control_path(
            &route.spray, lost != NULL or (probe and route.liveness.backoff != 0),
            route.ack.more_expected)
    else:
        path = schedule_take_path_probe(due)
        probe = True
    cdef bint fits = segment == NULL or (
        sizeof(Header) + sizeof(Control) + sack_bytes(&route.peer.sack, &route.ack)
        + segment.length <= PACKET_BYTES_MIN)
    if not fits and (due.ack or route.ack.echo_count != 0):
        # Acknowledge first; the segment then has the next packet to itself.
        segment = NULL
        fits = True
    start_packet(packet, KIND_CONTROL, path, FLAG_PROBE if probe else 0)
    write_ack_and_grant(state, route, packet, fits)
    if probe:
        delay_on_probe_sent(&route.delay, route.ends.number)
        if liveness_is_searching(&route.liveness):
            (<Header*>packet.header).flags |= FLAG_RESENT
    if segment != NULL:
        write_segment(route, lost, packet)
    finish_packet(route, packet)
    pacer_book_control(&route.port.pacer, packet.header_bytes)
    route.peer.control_sent += 1
    deadlines_update(state, route)
    return True


cdef bint find_control(State* state, Port* port, Packet* packet) noexcept nogil:
    cdef Route* route
    while port.schedule.control.first != NULL:
        route = <Route*>list_first(&port.schedule.control)
        unschedule_control(&route.due)
        if route.peer.session.failure:
            continue        # what we failed to take in from it must not be acknowledged
        if route.due.hello or route.due.welcome:
            greet_by_route(route, packet)
        elif not route.peer.session.established or not write_control(state, route, packet):
            continue
        schedule_control(&route.due)
        return True
    return False


cdef inline bint next_control(State* state, Port* port, Packet* packet) noexcept nogil:
    return port.schedule.control.first != NULL and find_control(state, port, packet)


# ---- Data

cdef inline bint may_send(Route* route) noexcept nogil:
    # Whether the route has a chunk, with credit for it, and room in its window.
    cdef bint has_chunk = route.recovery.lost_chunks != 0 or (
        route.allowance.backlog[0] != 0 and not allowance_is_short(&route.allowance)
        and sequence_has_room(&route.peer.sequence))
    return window_admits(
        &route.window, has_chunk and not route.peer.session.failure, route.recovery.inflight)


cdef inline bint has_pipe_if_needed(State* state, Route* route) noexcept nogil:
    # If not, the route is scheduled again when a pipe may have room.
    if route.pipes == NULL or route.allowance.backlog[0] + route.recovery.lost_chunks == 0:
        return True
    if pipe_pool_may_grow(&route.pipe_pool, route.pipes):
        pipes_grow(state, route)
    if pipes_have_room(route.pipes):
        return True
    if pipe_pool_wait(&route.pipe_pool, route.pipes):
        deadlines_update(state, route)
    return False


cdef inline uint32_t choose_path(Route* route, Sent* sent) noexcept nogil:
    if route.pipes != NULL:
        return pipes_choose_path(route.pipes)
    if sent.lost:
        return spray_choose_resend_path(&route.spray, sent.path)
    cdef bint lagging = False
    cdef uint32_t path = spray_choose_path(
        &route.spray, route.port.tx_queue.limit, route.recovery.unacked_chunks, &lagging)
    if lagging:
        recovery_mark_lagging(&route.recovery, sent)
    return path


cdef inline uint32_t book_departure(State* state, Route* route, Sent* sent) noexcept nogil:
    # Counts the chunk against the pacer and the TX queue, and returns its ticket in the latter.
    cdef TxQueue* queue = &route.port.tx_queue
    sent_on_paced(sent, pacer_book_chunk(
        &route.port.pacer, &route.window, sent.chunk.length, sent.chunk.credits,
        schedule_has_one_sender(&route.port.schedule)))
    if route.pipes == NULL:
        if queue.next - queue.first == TX_QUEUE_MAX:
            report_departure(
                state, route.port, tx_queue_oldest(queue), tx_queue_oldest(queue).queued_ns,
                state.core.now_ns)
        sent_on_queued(sent, tx_queue_add(queue, sent.id, sent.number))
    return sent.tx_ticket


cdef inline void write_payload(
    const Chunk* chunk, uint32_t pair, bint piped, Packet* packet,
) noexcept nogil:
    cdef const Request* request = chunk.request
    cdef Header* header = <Header*>packet.header
    cdef Data* data = <Data*>(header + 1)
    cdef uint64_t offset = chunk.offset
    cdef uint32_t length = chunk.length
    if request == NULL:
        header.flags |= FLAG_CANCELLED
        data.buffer = 0
        data.offset = chunk.credits
        packet.memory = packet.remote_memory = MEMORY_PLAIN
        packet.writes = False
        return
    if offset + length == request.size:
        header.flags |= FLAG_LAST
    data.offset = offset // CHUNK_ALIGN
    data.buffer = request.cts.buffer
    packet.payload = request.buffer.data + offset
    packet.payload_bytes = length
    if not piped:
        packet.writes = False       # a datagram is copied, wherever its memory is
        return
    packet.memory = request.buffer.memory
    packet.remote_memory = request.cts.memory
    packet.writes = packet.remote_memory != MEMORY_PLAIN
    packet.lkey = request.buffer.lkeys[pair // PORTS_MAX]
    packet.rkey = request.cts.rkeys[pair % PORTS_MAX]
    packet.remote_address = request.cts.address + offset


cdef void write_chunk(State* state, Route* route, Sent* sent, Packet* packet) noexcept nogil:
    cdef bint resent = sent.lost
    cdef uint32_t path = choose_path(route, sent)
    cdef Header* header = start_packet(packet, KIND_DATA, path, (
        (FLAG_STARVED if allowance_take_starved(&route.allowance) else 0)
        | (FLAG_RESENT if resent else 0)))
    cdef Data* data = <Data*>(header + 1)
    data.sequence = sent.sequence
    data.delay_ns = min(route.window.last_delay_ns, NANOSECONDS_MAX)
    packet.header_bytes = DATA_HEADER_BYTES
    if resent and sent.paid_by != 0:
        header.flags |= FLAG_MOVED
        data.delay_ns = sent.paid_by - 1
    write_payload(&sent.chunk, route.ends.pair, route.pipes != NULL, packet)
    route.port.counters.bytes_sent += packet.payload_bytes
    recovery_on_sent(&route.recovery, sent, path, route.ends.number)
    if route.pipes != NULL:
        packet.qp = pipes_on_sent(route.pipes, sent)
    packet.ticket = book_departure(state, route, sent)
    if (may_send(route) and not resent
            and (not header.flags & FLAG_LAST or chunk_has_successor(&sent.chunk))
            and (route.pipes == NULL or pipes_have_room(route.pipes))):
        header.flags |= FLAG_MORE
    finish_packet(route, packet)
    # Another route can keep fencing and replacing this one's pipes, so resends prove nothing.
    if not (resent and route.peer.pairs.several):
        liveness_postpone_probe(&route.liveness, state.core.now_ns)
    if not route.liveness.waiting:   # otherwise a timer is set, and a chunk only puts deadlines off
        deadlines_update(state, route)


cdef inline Sent* next_chunk(State* state, Route* route) noexcept nogil:
    # A lost chunk if there is one, or else a new one. NULL if memory is short.
    if route.recovery.lost_chunks != 0:
        return recovery_first_lost(&route.recovery, False)
    cdef Sent* sent = recovery_add(&route.recovery, False)
    cdef Peer* peer = route.peer
    if sent == NULL:
        return NULL
    send_queue_cut(
        &peer.send_queue, &sent.chunk, chunk_size(state, route), allowance_left(&route.allowance))
    allowance_spend(&route.allowance, sent.chunk.credits)
    if peer.send_queue.backlog != 0:
        ack_frames_if_due(&state.core, route)
        return sent
    allowance_on_backlog_cut(&route.allowance)
    if peer.pairs.striping:
        withdraw_demand(peer, route)
    return sent


cdef bint next_data(State* state, Port* port, Packet* packet) noexcept nogil:
    cdef Route* route
    cdef Sent* sent
    while port.schedule.data.first != NULL:
        if not pacer_admits(&port.pacer):
            return False
        route = <Route*>port.schedule.data.first.owner
        if not has_pipe_if_needed(state, route) or not may_send(route):
            unschedule_data(&route.due)
            continue
        if not tx_queue_admits(&port.tx_queue):
            return False
        sent = next_chunk(state, route)
        if sent == NULL:
            continue
        write_chunk(state, route, sent, packet)
        if route.spray.burst_left == 0 and not schedule_has_one_sender(&port.schedule):
            unschedule_data(&route.due)     # the route goes to the back of the line
            schedule_data(&route.due)
        return True
    pacer_on_idle(&port.pacer)
    return False


# ---- The interface

cdef inline void grant_credit(State* state, Port* port) noexcept nogil:
    cdef Grants* grants
    cdef Route* route
    while port.credit.grant_queue.occupied != 0:
        if not credit_can_grant(&port.credit):
            budget_on_exhausted(&port.budget)
            return
        grants = credit_grant_next(&port.credit)
        if grants == NULL:
            continue
        route = <Route*>grants.due.ends
        if route.ack.unacked_chunks == 0:
            schedule_ack(&route.due)
        else:       # another chunk is coming by the route, and its ACK will carry the grant
            deadlines_on_credit(state, route)


cdef bint next_packet(State* state, Port* port, Packet* packet) noexcept nogil:
    grant_credit(state, port)
    if port.greetings.first != NULL:
        greet_without_route(state, port, packet)
    # Looking for a chunk can evict a pipe, which makes a frame, so look for control again after it.
    elif port.resets.count != 0 or not (
            next_control(state, port, packet) or next_data(state, port, packet)
            or next_control(state, port, packet)):
        if state.leaving:
            queue_goodbye(state, port)
        if port.resets.count == 0:
            return False
        write_reset(state, port, packet)
    port.counters.packets_sent += 1
    return True


cdef public bint core_transmit(Core* core, uint32_t index, Packet* packet) noexcept nogil:
    # Most calls find nothing to send, so these tests stand apart, where they can be inlined.
    cdef State* state = <State*>core
    cdef Port* port = state.ports[index]
    if (port.credit.grant_queue.occupied | port.resets.count | state.leaving
            | <size_t>port.schedule.control.first | <size_t>port.greetings.first) == 0:
        if port.schedule.data.first == NULL:
            pacer_on_idle(&port.pacer)
            return False
        if pacer_holds_back(&port.pacer):
            return False
    return next_packet(state, port, packet)


cdef public void core_departed(
    Core* core, uint32_t port, uint32_t ticket, int64_t departed_ns, int64_t doubt_ns,
) noexcept nogil:
    on_departure(<State*>core, (<State*>core).ports[port], ticket, departed_ns, doubt_ns)


cdef public bint core_has_control(const Core* core) noexcept nogil:
    cdef const Port* port = (<const State*>core).ports[0]
    while port != NULL and port.schedule.control.first == NULL:
        port = port.next
    return port != NULL or (<const State*>core).mailbox_schedule.control.first != NULL


cdef inline bint has_work_besides_data(const Port* port) noexcept nogil:
    return (
        port.schedule.control.first != NULL or port.resets.count != 0
        or port.greetings.first != NULL or port.pipes.commands.first != NULL
        or credit_can_grant(&port.credit))


cdef public bint core_port_has_work(const Core* core, uint32_t index) noexcept nogil:
    cdef const State* state = <const State*>core
    cdef const Port* port = state.ports[index]
    return has_work_besides_data(port) or port.schedule.data.first != NULL or state.leaving


cdef public bint core_has_output(const Core* core) noexcept nogil:
    cdef const Port* port = (<const State*>core).ports[0]
    while port != NULL:
        if has_work_besides_data(port) or port.schedule.data.first != NULL and not (
                pacer_is_full(&port.pacer) or tx_queue_is_full(&port.tx_queue)):
            return True
        port = port.next
    return core.deferred.first != NULL or (
        (<const State*>core).mailbox_schedule.control.first != NULL)


cdef public bint core_ack_can_wait(const Core* core) noexcept nogil:
    return reply_can_carry_ack(<const State*>core)


cdef public PeerHealth core_peer_health(const Packet* packet) noexcept nogil:
    cdef const Route* route = <const Route*>packet.route
    if packet_is_trial(packet):
        return PeerHealth(0, 0, 0, 0)
    cdef const Liveness* liveness = &route.liveness
    cdef int64_t timeout_ns = route.delay.timeout_ns
    return PeerHealth(
        timeout_ns, liveness_backed_off(liveness, timeout_ns) if liveness.waiting else 0,
        route.recovery.delivered_ns, liveness.silence_ns)
