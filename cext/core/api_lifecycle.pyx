# Implements the making, shutting down and freeing of a core, from api.pxd.

from libc.stdlib cimport calloc, free

from cext.base.rng cimport random_seed
from cext.core.deadlines cimport deadlines_update_all
from cext.core.state cimport *
from cext.core.teardown cimport flow_cancel, peer_drop


cdef public Core* core_create(const Config* config, int64_t now_ns) noexcept nogil:
    cdef State* state = <State*>calloc(1, sizeof(State))
    if state == NULL:
        return NULL
    cdef Core* core = &state.core
    core.config = config[0]
    core.config.name[NAME_BYTES - 1] = 0
    core.config.tuning = &core.tuning
    if config.tuning != NULL:
        core.tuning = config.tuning[0]
    else:
        tuning_defaults(&core.tuning)
    core.config.copy_bytes = config.copy_bytes or config.packet_bytes
    core.credit_bytes = credit_size(core, config.packet_bytes, core.config.copy_bytes)
    core.chunk_credits = (config.packet_bytes - DATA_HEADER_BYTES) // core.credit_bytes
    core.queue_credits = core.chunk_credits * (
        2 if core.chunk_credits * core.credit_bytes <= core.tuning.window.small_chunk_bytes else 1)
    core.now_ns = now_ns
    random_seed(core.rng, config.seed, 1)
    random_seed(core.secret_rng, config.seed, 2)
    # An origin near its wrap puts the pools' stamps as near to theirs.
    cdef uint64_t stamp = (<uint64_t>1 << (64 - SLOT_BITS)) - (<uint64_t>1 << 32) + config.origin
    cdef Records sizes
    core_record_bytes(config, &sizes)
    sessions_init(&state.sessions, core, sizes.peers)
    requests_init(&state.requests, core, stamp)
    pool_init(&state.routes, sizes.routes, stamp)
    pool_init(&state.pipes, sizes.pipes, stamp)
    pool_init(&state.flows, sizes.flows, stamp)
    pool_init(&state.listeners, sizes.listeners, stamp)
    pool_init(&state.posted_buffers, sizes.posted_buffers, stamp)
    pool_init(&state.unexpected_messages, sizes.unexpected_messages, stamp)
    pool_init(&state.segments, sizes.segments, stamp)
    pool_init(&state.sents, sizes.sents, stamp)
    pool_init(&state.mailbox_records, sizeof(Mailbox), stamp)
    pool_init(&state.former_peers, sizeof(PeerStats), stamp)
    if not core_add_port(core, &config.address, config.link_bits_per_ns, False):
        core_destroy(core)
        return NULL
    return core


cdef public bint core_add_port(
    Core* core, const Address* address, double link_bits_per_ns, bint spare,
) noexcept nogil:
    cdef State* state = <State*>core
    cdef uint32_t index = core.ports.count
    check(index < PORTS_MAX and (spare or core.ports.striped == index), "spare ports come last")
    cdef Port* port = <Port*>calloc(1, sizeof(Port))
    if port == NULL:
        return False
    port.index = index
    state.ports[index] = port
    if index != 0:
        state.ports[index - 1].next = port
    core.ports.each[index] = address[0]
    core.ports.count += 1
    core.ports.striped += not spare
    pipes_init(&port.pipes, core, &state.pipes, &state.dma)
    pacer_init(&port.pacer, core, link_bits_per_ns)
    tx_queue_init(&port.tx_queue, core, link_bits_per_ns)
    budget_init(&port.budget, core, &state.lateness, link_bits_per_ns)
    credit_init(&port.credit, &port.budget)
    return True


cdef public void core_destroy(Core* core) noexcept nogil:
    cdef State* state = <State*>core
    cdef Flow* flow
    cdef uint32_t slot
    for slot in range(state.flows.slots):
        flow = <Flow*>pool_at(&state.flows, slot)
        if flow != NULL and flow.sending:
            send_flow_free_indexes(<SendFlow*>flow)
        elif flow != NULL:
            recv_flow_free_indexes(<RecvFlow*>flow)
    sessions_destroy(&state.sessions)
    pool_destroy(&state.requests.records)
    pool_destroy(&state.routes)
    pool_destroy(&state.pipes)
    pool_destroy(&state.flows)
    pool_destroy(&state.listeners)
    pool_destroy(&state.posted_buffers)
    pool_destroy(&state.unexpected_messages)
    pool_destroy(&state.segments)
    pool_destroy(&state.sents)
    pool_destroy(&state.mailbox_records)
    pool_destroy(&state.former_peers)
    for slot in range(core.ports.count):
        free(state.ports[slot])
    free(state)


cdef public void core_shutdown(Core* core) noexcept nogil:
    cdef State* state = <State*>core
    cdef Peer* peer
    cdef uint32_t slot
    if not core.closing.code:
        fault_set(&core.closing, E_CANCELLED, "the engine on %s has shut down", core.config.name)
    for slot in range(state.sessions.records.slots):
        peer = peer_at(state, slot)
        while peer != NULL and peer.session.flows.first != NULL:
            flow_cancel(
                state, <Flow*>list_first(&peer.session.flows),
                "closed because the engine shut down")
    core_note_event(core)


cdef public bint core_is_drained(const Core* core) noexcept nogil:
    cdef const State* state = <const State*>core
    cdef const Peer* peer
    cdef uint32_t slot
    for slot in range(state.sessions.records.slots):
        peer = peer_at(state, slot)
        if peer != NULL and peer.session.established and not control_tx_is_drained(
                &peer.control_tx):
            return False
    return True


cdef public void core_leave(Core* core) noexcept nogil:
    core_shutdown(core)
    (<State*>core).leaving = True


cdef public void core_fail(Core* core, const Fault* fault) noexcept nogil:
    cdef State* state = <State*>core
    cdef uint32_t slot
    core.closing = fault[0]
    for slot in range(state.sessions.records.slots):
        if peer_at(state, slot) != NULL:
            peer_drop(state, peer_at(state, slot), fault)
    for slot in range(core.ports.count):
        pipes_abandon(&state.ports[slot].pipes)
    requests_on_quiesced(&state.requests, dma_quiesced(&state.dma))


cdef public void core_peer_died(Core* core, uint64_t engine) noexcept nogil:
    cdef State* state = <State*>core
    cdef Peer* peer = <Peer*>sessions_find(&state.sessions, engine)
    cdef Route* route = peer.routes if peer != NULL else NULL
    sessions_on_death(&state.sessions, engine)
    if peer == NULL or peer.session.died_ns != 0:
        return
    session_set_died(&peer.session, True)
    while route != NULL:        # silence from before the news may have been only a pause
        liveness_restart(&route.liveness)
        route = route.next
    deadlines_update_all(state, peer)
