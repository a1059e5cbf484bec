from libc.string cimport memcpy

from cext.core.deadlines cimport deadlines_on_progress
from cext.core.teardown cimport peer_drop


cdef void drop_idle_peers(State* state) noexcept nogil:
    # Nothing probes a peer without flows, so one that was killed would be kept for ever. One that
    # is alive after all just starts a new session.
    cdef const Core* core = &state.core
    cdef Peer* peer
    cdef Fault fault
    cdef uint32_t slot
    fault_set(&fault, E_CLOSED, "")
    for slot in range(state.sessions.records.slots):
        peer = peer_at(state, slot)
        if (peer != NULL and peer.session.established and peer.session.flows.first == NULL
                and control_tx_is_drained(&peer.control_tx) and peer.recovery.chunks.first == NULL
                and (peer.pipes == NULL or peer.pipes.queued == 0)
                and core.now_ns - peer.liveness.heard_ns >= core.tuning.liveness.idle_peer_ns):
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
            schedule_ack(&peer_at(state, slot).due)
    return True


cdef Peer* create(
    State* state, uint64_t engine, const Address* address, const char* name,
) noexcept nogil:
    if not make_room(state):
        return NULL
    cdef Peer* peer = <Peer*>session_create(&state.sessions, engine, address, name)
    if peer == NULL:
        return NULL
    schedule_init(&peer.due, &state.schedule, &peer.session)
    liveness_init(&peer.liveness, &peer.session)
    control_tx_init(&peer.control_tx, &peer.due, &state.segments)
    send_queue_init(&peer.send_queue, &peer.control_tx, &state.requests, &state.posted_buffers)
    recv_queue_init(&peer.recv_queue, &peer.control_tx, &state.requests, &state.unexpected_messages)
    delay_init(&peer.delay, &state.core)
    window_init(&peer.window, &peer.session, &peer.delay)
    paths_init(&peer.paths, &peer.delay)
    spray_init(&peer.spray, &state.core, &peer.paths, &peer.window)
    recovery_init(&peer.recovery, &state.sents, &peer.control_tx, &peer.paths, &peer.window)
    if wire_has_pipes(&state.core):
        peer.pipes = <PeerPipes*>(peer + 1)
        peer_pipes_init(peer.pipes, &state.pipes, &peer.recovery)
    return peer


cdef void establish(State* state, Peer* peer, const Hello* hello) noexcept nogil:
    # The mechanisms of receiving start here, because their counters start at the peer's origin.
    session_establish(&peer.session, hello)
    window_restart(&peer.window)
    control_rx_init(&peer.control_rx, &state.segments, hello.origin)
    sack_init(&peer.sack, hello.origin)
    grants_init(&peer.grants, &peer.due, &peer.delay, hello.origin)
    liveness_on_packet(&peer.liveness, state.core.now_ns)
    unschedule_hello(&peer.due)
    schedule_probes(&peer.due, 1)
    deadlines_on_progress(state, peer)


cdef public Peer* peer_for_handle(State* state, const Handle* handle) noexcept nogil:
    cdef Peer* peer = <Peer*>sessions_find(&state.sessions, handle.engine)
    if peer == NULL:
        peer = create(state, handle.engine, &handle.address, handle.name)
        if peer != NULL:
            schedule_hello(&peer.due)
            deadlines_on_progress(state, peer)
    return peer


cdef public void peer_connect_flow(State* state, Peer* peer, Flow* flow) noexcept nogil:
    flow_connect(flow, &peer.control_tx)
    if not peer.liveness.waiting:
        deadlines_on_progress(state, peer)


cdef public void handshake_on_hello(
    State* state, const Header* header, const Hello* hello,
) noexcept nogil:
    cdef const Core* core = &state.core
    cdef bint is_welcome = header.kind == KIND_WELCOME
    cdef Peer* peer = <Peer*>sessions_find(&state.sessions, hello.engine)
    cdef Fault fault
    if not (peer != NULL and peer.session.id == header.session if is_welcome
            else header.session == state.sessions.engine):
        state.counters.packets_unknown += 1
        return
    if hello.wire != core.config.wire or hello.packet_bytes < PACKET_BYTES_MIN or (
            hello.copy_bytes < CHUNK_ALIGN):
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
        if is_welcome:
            return
        peer = <Peer*>sessions_find(&state.sessions, hello.engine)
    if peer == NULL:
        if core.closing.code:
            sessions_queue_reset(&state.sessions, &hello.address, hello.session, 0)
            return
        peer = create(state, hello.engine, &hello.address, hello.name)
        if peer == NULL:
            return
    if not peer.session.established:
        establish(state, peer, hello)
    if not is_welcome:
        schedule_hello(&peer.due)


cdef public void peer_replace(State* state, Peer* peer, const Fault* fault) noexcept nogil:
    cdef List connecting = List(NULL, NULL)
    cdef Flow* flow = <Flow*>list_first(&peer.session.flows)
    cdef Flow* following
    cdef Handle handle
    # A refused hello is final, or a closing engine would be sent hellos for ever.
    while flow != NULL and peer.session.established:
        following = <Flow*>list_next(&flow.node)
        if flow.state == FLOW_CONNECTING:
            flow_detach(flow)
            list_append(&connecting, &flow.node, flow)
        flow = following
    handle.engine = peer.session.engine
    handle.address = peer.session.address
    memcpy(handle.name, peer.session.name, NAME_BYTES)
    peer_drop(state, peer, fault)
    while connecting.first != NULL:
        flow = <Flow*>list_pop(&connecting)
        peer = peer_for_handle(state, &handle)
        check(peer != NULL, "a new session can have the record that the old one has just freed")
        session_add_pending(&peer.session, (<SendFlow*>flow).by_tag.count)
        peer_connect_flow(state, peer, flow)
