# Checks each arriving packet, and hands its parts to the mechanisms that they concern.
# Nothing changes until the packet is known to be whole and to come from a live session.

from libc.string cimport memcpy

from cext.core.api cimport Arrival, segment_offset
from cext.core.deadlines cimport deadlines_on_credit, deadlines_update
from cext.core.delayed_ack cimport ack_chunk, ack_frames_if_due, frame_ack_may_wait
from cext.core.handshake cimport handshake_on_hello, peer_replace
from cext.core.receive_acks cimport receive_ack
from cext.core.receive_frames cimport receive_segment
from cext.core.routes cimport route_for
from cext.core.sending cimport next_stripe
from cext.core.state cimport *
from cext.core.teardown cimport peer_drop


cdef bint is_well_formed(const Header* header, uint32_t length, bint placed) noexcept nogil:
    cdef const Hello* hello = <const Hello*>(header + 1)
    if length < sizeof(Header) or header.version != PROTOCOL_VERSION:
        return False
    if header.kind == KIND_DATA:
        return length >= DATA_HEADER_BYTES
    if placed:
        return False
    if header.kind == KIND_CONTROL:
        return (
            length >= sizeof(Header) + sizeof(Control)
            and length >= segment_offset(<const Control*>(header + 1)))
    if header.kind == KIND_HELLO or header.kind == KIND_WELCOME:
        return (
            length >= sizeof(Header) + hello_bytes(1)
            and ports_are_valid(hello.ports, hello.striped)
            and length == sizeof(Header) + hello_bytes(hello.ports))
    return header.kind == KIND_RESET


cdef inline void on_header(State* state, Route* route, const Header* header) noexcept nogil:
    liveness_on_packet(&route.liveness, state.core.now_ns)
    if ends_on_header(&route.ends, header.number):
        credit_on_demand(&route.port.credit, &route.grants, header)
        spray_on_path_confirmed(&route.spray, header.heard_path)


cdef Rare on_moved_chunk(State* state, Peer* peer, uint32_t pair, uint32_t cost) noexcept nogil:
    # `pair` is that of the route whose credit paid for it, as the sender numbers it.
    cdef Route* payer = route_for(
        state, peer, pair_of(pair % PORTS_MAX, pair // PORTS_MAX % PORTS_MAX))
    if payer != NULL:
        credit_on_chunk(&payer.port.credit, &payer.grants, cost)


cdef inline void on_data(State* state, Route* route, const Arrival* arrival) noexcept nogil:
    cdef const Header* header = <const Header*>arrival.bytes
    cdef const Data* data = <const Data*>(header + 1)
    cdef Peer* peer = route.peer
    cdef Port* port = route.port
    cdef uint8_t flags = header.flags
    cdef uint32_t length = arrival.length - DATA_HEADER_BYTES
    cdef uint32_t cost = data.offset if flags & FLAG_CANCELLED else cost_of(&peer.session, length)
    if not sack_is_in_range(&peer.sack, data.sequence) or cost - 1 >= peer.session.chunk_credits:
        state.counters.packets_malformed += 1
        return
    if route.pipes != NULL and not pipes_on_arrival(route.pipes, arrival.pipe, cost):
        state.counters.packets_unknown += 1
        return
    port.counters.bytes_received += length
    on_header(state, route, header)
    next_ack_add_echo(
        &route.ack, data.sequence, header.path, ECHO_MARKED if arrival.marked else 0,
        arrival.arrived_ns, arrival.doubt_ns)
    cdef bint is_new = sack_on_chunk(&peer.sack, &route.ack, data.sequence, flags & FLAG_MORE)
    ack_chunk(state, route, flags & FLAG_MORE)
    if not route.due.ack:
        deadlines_on_credit(state, route)
    if not is_new:
        peer.duplicates += 1
        return
    peer.chunks_received += 1
    if flags & FLAG_MOVED:
        on_moved_chunk(state, peer, data.delay_ns, cost)
    else:
        budget_on_chunk(
            &port.budget, peer.session.id, cost, flags, data.delay_ns, arrival.arrived_ns,
            arrival.doubt_ns)
        credit_on_chunk(&port.credit, &route.grants, cost)
    if not flags & FLAG_CANCELLED:
        recv_queue_on_chunk(
            &peer.recv_queue, data, flags, NULL if arrival.placed else <char*>(data + 1), length,
            cost)


cdef bint on_grant(
    State* state, Route* route, uint8_t flags, const Control* control,
) noexcept nogil:
    # Returns whether the grant is progress. It is not while anything is unacknowledged, or grants
    # that are reclaimed and made again would put off for ever the probe that finds a lost chunk.
    cdef bint raised = ahead(control.grant, route.allowance.granted) > 0
    cdef bint starved = raised and allowance_is_short(&route.allowance) and (
        pacer_is_low(&route.port.pacer, route.peer.session.chunk_bytes)
        and tx_queue_is_low(&route.port.tx_queue))
    if raised and allowance_is_short(&route.allowance) and (
            lateness_mean(&state.lateness, &state.core)
            > route.delay.base_rtt_ns + route.window.chunk_gap_ns):
        schedule_ack(&route.due)     # chunks do not tell the receiver how late this host is
    allowance_on_grant(&route.allowance, control.grant, flags, starved)
    send_queue_allow_eager(
        &route.peer.send_queue,
        <uint32_t>EAGER_ALLOWANCE_MAX if route.peer.by_mailbox else control.eager_bytes)
    control_tx_set_span(&route.peer.control_tx, control.span)
    if control.gap_ns != route.window.gap_ns or route.window.target_ns == 0:
        window_set_target(&route.window, control.gap_ns)
    delay_on_lateness(
        &route.delay, lateness_mean(&state.lateness, &state.core), 1000 * control.late_us,
        route.window.target_ns - state.core.config.noise_ns)
    return raised and recovery_is_empty(&route.recovery)


cdef void on_segment(State* state, Route* route, const Arrival* arrival) noexcept nogil:
    cdef Peer* peer = route.peer
    cdef const Header* header = <const Header*>arrival.bytes
    cdef uint32_t offset = segment_offset(<const Control*>(header + 1))
    cdef uint32_t index = 0
    memcpy(&index, arrival.bytes + offset, sizeof(index))
    if segment_has_arrived(index, peer.control_rx.applied, peer.control_rx.early_mask):
        peer.duplicates += 1
        schedule_ack(&route.due)
    elif not receive_segment(state, route, index, arrival.bytes + offset, arrival.length - offset):
        return
    next_ack_add_echo(
        &route.ack, index, header.path, ECHO_SEGMENT, arrival.arrived_ns, arrival.doubt_ns)
    if not frame_ack_may_wait(&state.core, route):
        schedule_ack(&route.due)


cdef Rare on_search(State* state, Route* route) noexcept nogil:
    # The peer hears nothing from us, so reply on every path. Congestion can also be the cause, so
    # over all peers these replies average only one packet in each timeout.
    cdef const Core* core = &state.core
    if core.now_ns >= route.port.next_search_reply_ns:
        route.port.next_search_reply_ns = core.now_ns + core.config.paths * min(
            route.delay.timeout_ns, core.tuning.liveness.probe_interval_max_ns)
        schedule_path_probes(&route.due, spray_search(&route.spray, core.config.paths))


cdef Rare schedule_stripes(Peer* peer) noexcept nogil:
    # An ACK on one route can make room in the sequence for the others.
    cdef Route* route = next_stripe(peer, NULL)
    while route != NULL:
        if route.due.backlogged:
            schedule_data(&route.due)
        route = next_stripe(peer, route)


cdef Apart on_control(State* state, Route* route, const Arrival* arrival) noexcept nogil:
    cdef Peer* peer = route.peer
    cdef const Header* header = <const Header*>arrival.bytes
    cdef const Control* control = <const Control*>(header + 1)
    cdef uint32_t segment_bytes = arrival.length - segment_offset(control)
    if (ahead(control.acknowledged, peer.sequence.next) > 0
            or not control_tx_has_made(&peer.control_tx, control.segments_applied)
            or 0 < segment_bytes < sizeof(uint32_t)):
        state.counters.packets_malformed += 1
        return
    on_header(state, route, header)
    cdef bint progress = False
    if ends_on_grant(&route.ends, header.number):
        spray_on_control_heard(&route.spray, header.path)
        progress = on_grant(state, route, header.flags, control)
    control_rx_on_barrier(&peer.control_rx, control.close_barrier)
    control_tx_confirm(&peer.control_tx, control.segments_applied)
    if peer.pairs.striping and not sequence_has_room(&peer.sequence):
        schedule_stripes(peer)
    sequence_on_ack(&peer.sequence, control.acknowledged)
    progress |= receive_ack(state, route, control, arrival.arrived_ns)
    if route.delay.base_rtt_ns != 0:
        budget_on_peer(&route.port.budget, &route.delay)
    if segment_bytes != 0:
        on_segment(state, route, arrival)
    else:
        ack_frames_if_due(&state.core, route)
    if header.flags & FLAG_PROBE:
        next_ack_add_echo(
            &route.ack, header.number, header.path, ECHO_PROBE, arrival.arrived_ns,
            arrival.doubt_ns)
        schedule_ack(&route.due)
        if header.flags & FLAG_RESENT:
            on_search(state, route)
    if peer.session.failure:
        return
    # A receiver also acknowledges the chunks that it drops for a closed flow. So no send may
    # succeed until we have heard of all the flows that it has closed.
    if not control_rx_awaits_close(&peer.control_rx):
        send_queue_confirm(&peer.send_queue)
    if peer.control_tx.unsent.first != NULL:
        schedule_control(peer.control_tx.due)
    if route.allowance.backlog[0] != 0 or route.recovery.lost_chunks != 0:
        schedule_data(&route.due)
    if progress:
        liveness_on_progress(&route.liveness, state.core.now_ns)
    deadlines_update(state, route)


cdef Rare on_reset(State* state, Peer* peer, uint8_t flags) noexcept nogil:
    cdef Fault fault
    if flags & FLAG_BYE:
        fault_set(
            &fault, E_CLOSED,
            "peer %s has shut down; if it should not have finished yet, see its log",
            peer.session.name)
        peer_drop(state, peer, &fault)
    else:
        state.counters.peers_failed += 1
        fault_set(
            &fault, E_PEER_FAILED,
            "peer %s no longer knows %s: it is shutting down, or gave this end up as silent. See "
            "its log, and raise UCCL_PY_PEER_TIMEOUT there if this process was only paused",
            peer.session.name, state.core.config.name)
        peer_replace(state, peer, &fault)


cdef Rare on_unknown_session(State* state, const Arrival* arrival) noexcept nogil:
    cdef const Header* header = <const Header*>arrival.bytes
    cdef const Control* control = <const Control*>(header + 1)
    cdef Address source = arrival.source
    state.counters.packets_unknown += 1
    if header.kind == KIND_CONTROL:
        source.port = control.reply_port
        resets_add(&state.ports[arrival.port].resets, &source, control.reply_session, 0)


cdef inline void on_packet(State* state, Peer* peer, const Arrival* arrival) noexcept nogil:
    cdef const Header* header = <const Header*>arrival.bytes
    cdef Route* route = route_for(
        state, peer, pair_of(arrival.port, header_port(header) % PORTS_MAX))
    if route == NULL:
        state.counters.packets_malformed += 1
    elif header.kind == KIND_DATA:
        on_data(state, route, arrival)
    else:
        on_control(state, route, arrival)


cdef public void core_receive(Core* core, const Arrival* arrival) noexcept nogil:
    cdef State* state = <State*>core
    cdef const Header* header = <const Header*>arrival.bytes
    state.counters.packets_received += 1
    if not is_well_formed(header, arrival.length, arrival.placed):
        state.counters.packets_malformed += 1
        return
    if header.kind == KIND_HELLO or header.kind == KIND_WELCOME:
        handshake_on_hello(state, arrival.port, header, <const Hello*>(header + 1))
        return
    cdef Peer* peer = <Peer*>pool_find(&state.sessions.records, header.session)
    if peer == NULL:
        on_unknown_session(state, arrival)
        return
    lateness_sample(&state.lateness, core, core.now_ns - arrival.arrived_ns + arrival.doubt_ns)
    if header.kind == KIND_RESET:
        on_reset(state, peer, header.flags)
    elif not peer.session.established or peer.session.failure:
        pass        # the packet overtook the welcome, or came too late
    elif header.kind == KIND_CONTROL and (
            (<const Control*>(header + 1)).reply_session != peer.session.remote_id):
        on_unknown_session(state, arrival)
    else:
        on_packet(state, peer, arrival)
