# Checks each arriving packet, and hands its parts to the mechanisms that they concern.
# Nothing changes until the packet is known to be whole and to come from a live session.

from libc.string cimport memcpy

from cext.core.api cimport Arrival, segment_offset
from cext.core.deadlines cimport deadlines_on_credit, deadlines_update
from cext.core.delayed_ack cimport ack_chunk, ack_frames_if_due, frame_ack_may_wait
from cext.core.handshake cimport handshake_on_hello, peer_replace
from cext.core.receive_acks cimport receive_ack
from cext.core.receive_frames cimport receive_segment
from cext.core.state cimport *
from cext.core.teardown cimport peer_drop


cdef bint is_well_formed(const Header* header, uint32_t length) noexcept nogil:
    if length < sizeof(Header) or header.version != PROTOCOL_VERSION:
        return False
    if header.kind == KIND_DATA:
        return length >= DATA_HEADER_BYTES
    if header.kind == KIND_CONTROL:
        return (
            length >= sizeof(Header) + sizeof(Control)
            and length >= segment_offset(<const Control*>(header + 1)))
    if header.kind == KIND_HELLO or header.kind == KIND_WELCOME:
        return length == sizeof(Header) + sizeof(Hello)
    return header.kind == KIND_RESET


cdef inline void on_header(State* state, Peer* peer, const Header* header) noexcept nogil:
    liveness_on_packet(&peer.liveness, state.core.now_ns)
    if session_on_header(&peer.session, header.number):
        credit_on_demand(&state.credit, &peer.grants, header)
        spray_on_path_confirmed(&peer.spray, header.heard_path)


cdef void on_data(State* state, Peer* peer, const Arrival* arrival) noexcept nogil:
    cdef const Header* header = <const Header*>arrival.bytes
    cdef const Data* data = <const Data*>(header + 1)
    cdef uint8_t flags = header.flags
    cdef uint32_t cost = data.offset if flags & FLAG_CANCELLED else cost_of(
        &peer.session, arrival.length - DATA_HEADER_BYTES)
    if not sack_is_in_range(&peer.sack, data.sequence) or cost - 1 >= peer.session.chunk_credits:
        state.counters.packets_malformed += 1
        return
    if peer.pipes != NULL and not pipes_on_arrival(peer.pipes, arrival.pipe, cost):
        state.counters.packets_unknown += 1
        return
    on_header(state, peer, header)
    sack_add_echo(
        &peer.sack, data.sequence, header.path, ECHO_MARKED if arrival.marked else 0,
        arrival.arrived_ns, arrival.doubt_ns)
    cdef bint is_new = sack_on_chunk(&peer.sack, data.sequence, flags & FLAG_MORE)
    ack_chunk(state, peer, flags & FLAG_MORE)
    if not peer.due.ack:
        deadlines_on_credit(state, peer)
    if not is_new:
        peer.duplicates += 1
        return
    peer.chunks_received += 1
    budget_on_chunk(
        &state.budget, peer.session.id, cost, flags, data.delay_ns, arrival.arrived_ns,
        arrival.doubt_ns)
    credit_on_chunk(&state.credit, &peer.grants, cost)
    if not flags & FLAG_CANCELLED:
        recv_queue_on_chunk(
            &peer.recv_queue, data, flags, NULL if arrival.placed else <char*>(data + 1),
            arrival.length - DATA_HEADER_BYTES, cost)


cdef bint on_grant(State* state, Peer* peer, uint8_t flags, const Control* control) noexcept nogil:
    # Returns whether the grant is progress. It is not while anything is unacknowledged, or grants
    # that are reclaimed and made again would put off for ever the probe that finds a lost chunk.
    cdef bint raised = ahead(control.grant, peer.send_queue.granted) > 0
    cdef bint starved = raised and send_queue_lacks_credit(&peer.send_queue) and (
        pacer_is_low(&state.pacer, peer.session.chunk_bytes) and tx_queue_is_low(&state.tx_queue))
    if raised and send_queue_lacks_credit(&peer.send_queue) and (
            lateness_mean(&state.lateness, &state.core)
            > peer.delay.base_rtt_ns + peer.window.chunk_gap_ns):
        schedule_ack(&peer.due)     # chunks do not tell the receiver how late this host is
    send_queue_on_grant(&peer.send_queue, control, flags, starved)
    control_tx_set_span(&peer.control_tx, control.span)
    if control.gap_ns != peer.window.gap_ns or peer.window.target_ns == 0:
        window_set_target(&peer.window, control.gap_ns)
    delay_on_lateness(
        &peer.delay, lateness_mean(&state.lateness, &state.core), 1000 * control.late_us,
        peer.window.target_ns - state.core.config.noise_ns)
    return raised and recovery_is_empty(&peer.recovery)


cdef void on_segment(State* state, Peer* peer, const Arrival* arrival) noexcept nogil:
    cdef const Header* header = <const Header*>arrival.bytes
    cdef uint32_t offset = segment_offset(<const Control*>(header + 1))
    cdef uint32_t index = 0
    memcpy(&index, arrival.bytes + offset, sizeof(index))
    if segment_has_arrived(index, peer.control_rx.applied, peer.control_rx.early_mask):
        peer.duplicates += 1
        schedule_ack(&peer.due)
    elif not receive_segment(state, peer, index, arrival.bytes + offset, arrival.length - offset):
        return
    sack_add_echo(
        &peer.sack, index, header.path, ECHO_SEGMENT, arrival.arrived_ns, arrival.doubt_ns)
    if not frame_ack_may_wait(&state.core, peer):
        schedule_ack(&peer.due)


cdef void on_search(State* state, Peer* peer) noexcept nogil:
    # The peer hears nothing from us, so reply on every path. Congestion can also be the cause, so
    # over all peers these replies average only one packet in each timeout.
    cdef const Core* core = &state.core
    if core.now_ns >= state.next_search_reply_ns:
        state.next_search_reply_ns = core.now_ns + core.config.paths * min(
            peer.delay.timeout_ns, core.tuning.liveness.probe_interval_max_ns)
        schedule_path_probes(&peer.due, spray_search(&peer.spray, core.config.paths))


cdef void on_control(State* state, Peer* peer, const Arrival* arrival) noexcept nogil:
    cdef const Header* header = <const Header*>arrival.bytes
    cdef const Control* control = <const Control*>(header + 1)
    cdef uint32_t segment_bytes = arrival.length - segment_offset(control)
    if (ahead(control.acknowledged, peer.recovery.sequence) > 0
            or not control_tx_has_made(&peer.control_tx, control.segments_applied)
            or 0 < segment_bytes < sizeof(uint32_t)):
        state.counters.packets_malformed += 1
        return
    on_header(state, peer, header)
    cdef bint progress = False
    if session_on_grant(&peer.session, header.number):
        spray_on_control_heard(&peer.spray, header.path)
        progress = on_grant(state, peer, header.flags, control)
    control_rx_on_barrier(&peer.control_rx, control.close_barrier)
    control_tx_confirm(&peer.control_tx, control.segments_applied)
    progress |= receive_ack(state, peer, control, arrival.arrived_ns)
    if peer.delay.base_rtt_ns != 0:
        budget_on_peer(&state.budget, &peer.delay)
    if segment_bytes != 0:
        on_segment(state, peer, arrival)
    else:
        ack_frames_if_due(&state.core, peer)
    if header.flags & FLAG_PROBE:
        sack_add_echo(
            &peer.sack, header.number, header.path, ECHO_PROBE, arrival.arrived_ns,
            arrival.doubt_ns)
        schedule_ack(&peer.due)
        if header.flags & FLAG_RESENT:
            on_search(state, peer)
    if peer.session.failure:
        return
    # A receiver also acknowledges the chunks that it drops for a closed flow. So no send may
    # succeed until we have heard of all the flows that it has closed.
    if not control_rx_awaits_close(&peer.control_rx):
        send_queue_confirm(&peer.send_queue)
    if peer.control_tx.unsent.first != NULL:
        schedule_control(&peer.due)
    if peer.send_queue.backlog != 0 or peer.recovery.lost_chunks != 0:
        schedule_data(&peer.due)
    if progress:
        liveness_on_progress(&peer.liveness, state.core.now_ns)
    deadlines_update(state, peer)


cdef void on_reset(State* state, Peer* peer, uint8_t flags) noexcept nogil:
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


cdef void on_unknown_session(State* state, const Arrival* arrival) noexcept nogil:
    cdef const Header* header = <const Header*>arrival.bytes
    cdef const Control* control = <const Control*>(header + 1)
    cdef Address source = arrival.source
    state.counters.packets_unknown += 1
    if header.kind == KIND_CONTROL:
        source.port = control.reply_port
        sessions_queue_reset(&state.sessions, &source, control.reply_session, 0)


cdef public void core_receive(Core* core, const Arrival* arrival) noexcept nogil:
    cdef State* state = <State*>core
    cdef const Header* header = <const Header*>arrival.bytes
    state.counters.packets_received += 1
    if (arrival.placed and header.kind != KIND_DATA) or not is_well_formed(header, arrival.length):
        state.counters.packets_malformed += 1
        return
    if header.kind == KIND_HELLO or header.kind == KIND_WELCOME:
        handshake_on_hello(state, header, <const Hello*>(header + 1))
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
    elif header.kind == KIND_DATA:
        on_data(state, peer, arrival)
    elif (<const Control*>(header + 1)).reply_session == peer.session.remote_id:
        on_control(state, peer, arrival)
    else:
        on_unknown_session(state, arrival)
