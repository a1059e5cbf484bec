from libc.string cimport memcpy

from cext.core.deadlines cimport deadlines_on_progress
from cext.core.failover cimport failover_apply, failover_on_hello, failover_on_welcome
from cext.core.routes cimport route_establish, routes_destroy, routes_greet
from cext.core.teardown cimport peer_drop


cdef bint is_idle(const Core* core, const Peer* peer) noexcept nogil:
    cdef const Route* route = peer.routes
    while route != NULL:
        if (route.recovery.chunks.first != NULL or (route.pipes != NULL and route.pipes.queued != 0)
                or core.now_ns - route.liveness.heard_ns < core.tuning.liveness.idle_peer_ns):
            return False
        route = route.next
    return (
        peer.session.established and peer.session.flows.first == NULL
        and control_tx_is_drained(&peer.control_tx))


cdef void drop_idle_peers(State* state) noexcept nogil:
    # Nothing probes a peer without flows, so one that was killed would be kept for ever. One that
    # is alive after all just starts a new session.
    cdef Peer* peer
    cdef Fault fault
    cdef uint32_t slot
    fault_set(&fault, E_CLOSED, "")
    for slot in range(state.sessions.records.slots):
        peer = peer_at(state, slot)
        if peer != NULL and is_idle(&state.core, peer):
            peer_drop(state, peer, &fault)


cdef bint make_room(State* state) noexcept nogil:
    cdef Sessions* table = &state.sessions
    cdef uint32_t slot
    if table.records.used == table.size >= state.core.tuning.liveness.idle_peers_kept:
        drop_idle_peers(state)
    if table.records.used < table.size:
        return True
    if not sessions_grow(table):
        return False
    # Eager allowances and spans are shared out by the table's size, so tell each peer of its own.
    for slot in range(table.records.slots):
        if peer_at(state, slot) != NULL:
            schedule_ack(&peer_at(state, slot).lead.due)
    return True


cdef Peer* create(
    State* state, uint64_t engine, const PortList* ports, const char* name,
) noexcept nogil:
    if not make_room(state):
        return NULL
    cdef Peer* peer = <Peer*>session_create(&state.sessions, engine, ports, name)
    if peer == NULL:
        return NULL
    sequence_init(&peer.sequence, state.core.config.origin)
    pairs_set_ports(&peer.pairs, &peer.session)
    control_tx_init(&peer.control_tx, &peer.session, &state.segments)
    send_queue_init(&peer.send_queue, &peer.control_tx, &state.requests, &state.posted_buffers)
    recv_queue_init(&peer.recv_queue, &peer.control_tx, &state.requests, &state.unexpected_messages)
    failover_apply(state, peer)
    if peer.lead == NULL:
        routes_destroy(state, peer)
        session_free(&peer.session)
        return NULL
    return peer


cdef void establish(State* state, Peer* peer, const Hello* hello) noexcept nogil:
    # The mechanisms of receiving start here, because their counters start at the peer's origin.
    check(not peer_has_several_routes(peer), "a second route needs a welcome first")
    session_establish(&peer.session, hello)
    pairs_set_ports(&peer.pairs, &peer.session)
    control_rx_init(&peer.control_rx, &state.segments, hello.origin)
    sack_init(&peer.sack, hello.origin)
    route_establish(state, peer.lead)
    if state.core.config.has_mailboxes:
        list_append(&state.newcomers, &peer.newcomer_node, peer)


cdef Peer* find_or_greet(
    State* state, uint64_t engine, const PortList* ports, const char* name,
) noexcept nogil:
    cdef Peer* peer = <Peer*>sessions_find(&state.sessions, engine)
    if peer == NULL:
        peer = create(state, engine, ports, name)
        if peer != NULL:
            schedule_greeting(&peer.lead.due, False)
            deadlines_on_progress(state, peer.lead)
    return peer


cdef public Peer* peer_for_handle(State* state, const Handle* handle) noexcept nogil:
    cdef PortList ports = port_list(handle.ports, handle.striped, &handle.address, handle.others)
    return find_or_greet(state, handle.engine, &ports, handle.name)


cdef public void peer_connect_flow(State* state, Peer* peer, Flow* flow) noexcept nogil:
    flow_connect(flow, &peer.control_tx)
    if not peer.lead.liveness.waiting:
        deadlines_on_progress(state, peer.lead)


cdef void on_greeting(State* state, Peer* peer, uint32_t pair, const Header* header) noexcept nogil:
    cdef Route* route = peer_find_route(peer, pair)
    cdef bint is_welcome = header.kind == KIND_WELCOME
    cdef const Hello* hello = <const Hello*>(header + 1)
    if not peer.session.established:
        establish(state, peer, hello)
    if peer.session.failure or not peer.pairs.all & pair_bit(pair):
        return
    if is_welcome and route != NULL:
        liveness_on_answer(&route.liveness)
    if not is_welcome:
        peer.hello_rounds[pair] = hello.round
        routes_greet(state, peer, pair_bit(pair), True)
    if peer.pairs.several and is_welcome:
        failover_on_welcome(state, peer, pair, hello.round)
    elif peer.pairs.several and header.flags & FLAG_PROBE:
        failover_on_hello(state, peer)


cdef public Rare handshake_on_hello(
    State* state, uint32_t port, const Header* header, const Hello* hello,
) noexcept nogil:
    cdef const Core* core = &state.core
    cdef bint is_welcome = header.kind == KIND_WELCOME
    cdef Peer* peer = <Peer*>sessions_find(&state.sessions, hello.engine)
    cdef PortList ports = port_list(hello.ports, hello.striped, &hello.address, hello.others)
    cdef Fault fault
    cdef const Address* source = &ports.each[header_port(header) % PORTS_MAX]
    # A hello that tries a pair must not start a session, whose own would start another, for ever.
    cdef bint names_session = is_welcome or header.flags & FLAG_PROBE
    if not (peer != NULL and peer.session.id == header.session if names_session
            else header.session == state.sessions.engine):
        state.counters.packets_unknown += 1
        if names_session and not is_welcome:
            resets_add(&state.ports[port].resets, source, hello.session, 0)
        return
    if (hello.wire != core.config.wire or hello.packet_bytes < PACKET_BYTES_MIN
            or hello.copy_bytes < CHUNK_ALIGN or header_port(header) >= hello.ports):
        state.counters.packets_malformed += 1
        return
    if peer != NULL and peer.session.established and peer.session.remote_id != hello.session:
        if hello.incarnation <= peer.session.remote_incarnation:
            return
        fault_set(
            &fault, E_PEER_FAILED,
            "peer %s (seen from %s) gave this engine up and has started afresh",
            peer.session.name, core.config.name)
        state.counters.peers_failed += 1
        peer_replace(state, peer, &fault)
        if names_session:
            return
        peer = <Peer*>sessions_find(&state.sessions, hello.engine)
    if peer == NULL and core.closing.code:
        resets_add(&state.ports[port].resets, source, hello.session, 0)
        return
    if peer == NULL:
        peer = create(state, hello.engine, &ports, hello.name)
    if peer != NULL:
        on_greeting(state, peer, pair_of(port, header_port(header)), header)


cdef public void peer_replace(State* state, Peer* peer, const Fault* fault) noexcept nogil:
    cdef List connecting = List(NULL, NULL)
    cdef Flow* flow = <Flow*>list_first(&peer.session.flows)
    cdef Flow* following
    cdef uint64_t engine = peer.session.engine
    cdef PortList ports = peer.session.ports
    cdef char name[NAME_BYTES]
    # A refused hello is final, or a closing engine would be sent hellos for ever.
    while flow != NULL and peer.session.established:
        following = <Flow*>list_next(&flow.node)
        if flow.state == FLOW_CONNECTING and flow_take_retry(flow):
            flow_detach(flow)
            list_append(&connecting, &flow.node, flow)
        flow = following
    memcpy(name, peer.session.name, NAME_BYTES)
    peer_drop(state, peer, fault)
    while connecting.first != NULL:
        flow = <Flow*>list_pop(&connecting)
        peer = find_or_greet(state, engine, &ports, name)
        check(peer != NULL, "a new session can have the records that the old one has just freed")
        session_add_pending(&peer.session, (<SendFlow*>flow).by_tag.count)
        peer_connect_flow(state, peer, flow)
