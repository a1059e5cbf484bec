from libc.stdint cimport uint32_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy

from cext.base.fault cimport E_CLOSED, E_DEVICE, E_PEER_FAILED, fault_set
from cext.base.list cimport List, list_append, list_first, list_next, list_pop, list_remove
from cext.base.pool cimport pool_at, pool_find, pool_give, pool_take
from cext.base.rng cimport random_next
from cext.core.credit cimport credit_forget
from cext.core.delay cimport FIRST_TIMEOUT_NS
from cext.core.due cimport due_ack, due_control, due_probes
from cext.core.flows cimport flow_end, flow_reopen
from cext.core.frames cimport frames_forget
from cext.core.lane cimport link_is_known
from cext.core.packet cimport (
    CHUNK_ALIGN, DATA_HEADER_BYTES, KIND_HELLO, NAME_BYTES, PACKET_BYTES_MIN)
from cext.core.pipes cimport pipes_forget
from cext.core.recovery cimport recovery_forget
from cext.core.state cimport FLOW_CONNECTING, FORMER_PEERS_MAX, RESETS_MAX, Flow, PeerPipes, Reset
from cext.core.timers cimport timer_clear, timer_set
from cext.core.watchdog cimport watchdog_progress
from cext.core.window cimport WINDOW_START

cdef enum:
    BASELINE_PROBES = 4
    PEERS_KEPT = 16         # however idle they are
    IDLE_SECONDS = 10


cdef public void copy_printable(
    char* target, size_t room, const char* source, size_t length,
) noexcept nogil:
    cdef size_t i = 0
    while i < length and i + 1 < room and source[i] != 0:
        target[i] = c'?' if <uint8_t>source[i] < 32 or source[i] == 127 else source[i]
        i += 1
    target[i] = 0


cdef inline Peer** bucket(Core* core, uint64_t engine) noexcept nogil:
    return &core.buckets[engine & (core.table_size - 1)]


cdef Peer* find(Core* core, uint64_t engine) noexcept nogil:
    cdef Peer* peer = bucket(core, engine)[0] if core.table_size != 0 else NULL
    while peer != NULL and peer.engine != engine:
        peer = peer.same_bucket
    return peer


cdef void insert(Core* core, Peer* peer) noexcept nogil:
    peer.same_bucket = bucket(core, peer.engine)[0]
    bucket(core, peer.engine)[0] = peer


cdef bint grow_tables(Core* core) noexcept nogil:
    cdef uint32_t size = max(2 * core.table_size, 1u)
    cdef uint32_t slot
    cdef Peer* peer
    cdef Peer** heap = <Peer**>realloc(core.heap, size * sizeof(Peer*))
    if heap == NULL:
        return False
    core.heap = heap
    cdef Peer** buckets = <Peer**>calloc(size, sizeof(Peer*))
    if buckets == NULL:
        return False
    free(core.buckets)
    core.buckets = buckets
    core.table_size = size
    for slot in range(core.peers.slots):
        peer = <Peer*>pool_at(&core.peers, slot)
        if peer != NULL:
            insert(core, peer)
            # Eager allowances are shared out by the table's size, so each has just been halved.
            due_ack(core, peer)
    return True


cdef void forget_idle(Core* core) noexcept nogil:
    # Nothing probes a peer without flows, so one that was killed would be kept for ever. One that
    # is alive after all just starts a new session.
    cdef Peer* peer
    cdef Fault fault
    cdef uint32_t slot
    fault_set(&fault, E_CLOSED, "")
    for slot in range(core.peers.slots):
        peer = <Peer*>pool_at(&core.peers, slot)
        if (peer != NULL and peer.established and peer.flows.first == NULL
                and peer.blocks_confirmed == peer.blocks_made and peer.sent.first == NULL
                and (peer.pipes == NULL or peer.pipes.queued == 0)
                and (core.now_ns - peer.heard_ns) // 1000000000 >= IDLE_SECONDS):
            session_drop(core, peer, &fault)


cdef Peer* create(
    Core* core, uint64_t engine, const Address* address, const char* name,
) noexcept nogil:
    if core.peers.used == core.table_size >= PEERS_KEPT:
        forget_idle(core)
    if core.peers.used == core.table_size and not grow_tables(core):
        return NULL
    core.peers.stamp = random_next(core.secrets)
    cdef Peer* peer = <Peer*>pool_take(&core.peers)
    if peer == NULL:
        return NULL
    peer.engine = engine
    peer.address = address[0]
    copy_printable(peer.name, NAME_BYTES, name, NAME_BYTES)
    insert(core, peer)
    core.incarnations += 1
    peer.incarnation = core.incarnations
    cdef uint32_t origin = core.config.origin
    peer.sequence = peer.spent = peer.credit = peer.close_barrier = origin
    peer.blocks_made = peer.blocks_confirmed = origin
    # Only the low half travels. The high half keeps 0 free to mean "none".
    peer.number = (<uint64_t>1 << 32) + origin
    peer.window = WINDOW_START
    peer.baseline_probes = BASELINE_PROBES
    peer.timeout_ns = FIRST_TIMEOUT_NS
    if core.config.pipes_per_peer != 0:
        peer.pipes = <PeerPipes*>(peer + 1)
    return peer


cdef void establish(Core* core, Peer* peer, const Greeting* greeting) noexcept nogil:
    cdef uint32_t origin = greeting.origin
    cdef uint32_t packet_bytes = min(greeting.packet_bytes, core.config.packet_bytes)
    peer.established = True
    peer.hello_due = False
    peer.remote_session = greeting.session
    peer.remote_incarnation = greeting.incarnation
    peer.chunk_bytes = (packet_bytes - DATA_HEADER_BYTES) // CHUNK_ALIGN * CHUNK_ALIGN
    if link_is_known(core):
        peer.link_gap_ns = 8.0 * peer.chunk_bytes / core.config.link_bits_per_ns
    peer.expected = peer.horizon = peer.blocks_applied = peer.remote_close_barrier = origin
    peer.demand = peer.granted = peer.received = origin
    peer.newest_state = peer.newest_grant = origin - 1
    peer.heard_ns = core.now_ns
    peer.silence_ns = 0
    due_probes(core, peer, 1)
    watchdog_progress(core, peer)


cdef public Peer* session_open(Core* core, const Handle* handle) noexcept nogil:
    cdef Peer* peer = find(core, handle.engine)
    if peer == NULL:
        peer = create(core, handle.engine, &handle.address, handle.name)
        if peer != NULL:
            peer.hello_due = True
            due_control(core, peer)
            watchdog_progress(core, peer)
    return peer


cdef public void session_greeted(
    Core* core, const Header* header, const Greeting* greeting,
) noexcept nogil:
    cdef bint hello = header.kind == KIND_HELLO
    cdef Peer* peer = find(core, greeting.engine)
    cdef Fault fault
    cdef bint known = header.session == core.engine
    if not hello:
        known = peer != NULL and peer == pool_find(&core.peers, header.session)
    if not known:
        core.counters.packets_unknown += 1
        return
    if greeting.wire != core.config.wire or greeting.packet_bytes < PACKET_BYTES_MIN:
        core.counters.packets_malformed += 1
        return
    if peer != NULL and peer.established and peer.remote_session != greeting.session:
        if greeting.incarnation <= peer.remote_incarnation:
            return
        fault_set(
            &fault, E_PEER_FAILED,
            "peer %s (seen from %s) gave this engine up and has started afresh",
            peer.name, core.config.name)
        core.counters.peers_failed += 1
        session_replace(core, peer, &fault)
        if not hello:
            return
        peer = find(core, greeting.engine)
    if peer == NULL:
        if core.closing.code:
            session_reset(core, &greeting.address, greeting.session, 0)
            return
        peer = create(core, greeting.engine, &greeting.address, greeting.name)
        if peer == NULL:
            return
    if not peer.established:
        establish(core, peer, greeting)
    if hello:
        peer.welcome_due = True
        due_control(core, peer)


cdef public void session_write_greeting(Core* core, Peer* peer, Packet* packet) noexcept nogil:
    cdef Greeting* greeting = <Greeting*>(packet.header + sizeof(Header))
    greeting.engine = core.engine
    greeting.session = peer.id
    greeting.incarnation = peer.incarnation
    greeting.origin = core.config.origin
    greeting.packet_bytes = core.config.packet_bytes
    greeting.address = core.config.address
    memcpy(greeting.name, core.config.name, NAME_BYTES)
    greeting.wire = core.config.wire
    greeting.reserved[0] = greeting.reserved[1] = greeting.reserved[2] = 0
    packet.header_bytes = sizeof(Header) + sizeof(Greeting)


cdef public void session_reset(
    Core* core, const Address* address, uint64_t session, uint8_t flags,
) noexcept nogil:
    if core.reset_count == RESETS_MAX:
        return
    cdef Reset* reset = &core.resets[core.reset_count]
    core.reset_count += 1
    reset.address = address[0]
    reset.session = session
    reset.flags = flags


cdef void remember(Core* core, const Peer* peer, int ending) noexcept nogil:
    # A job's last look at its counters should not race with the other ranks' exit.
    cdef Peer* copy = <Peer*>(
        pool_take(&core.former_peers) if core.former_peers.used < FORMER_PEERS_MAX
        else pool_at(&core.former_peers, core.former_count % FORMER_PEERS_MAX))
    if copy != NULL:
        copy[0] = peer[0]
        copy.pipes = NULL
        copy.failure = ending
        core.former_count += 1


cdef public void session_drop(Core* core, Peer* peer, const Fault* fault) noexcept nogil:
    cdef int ending = fault.code if peer.flows.first != NULL else E_CLOSED
    while peer.flows.first != NULL:
        flow_end(core, <Flow*>list_first(&peer.flows), fault)
    if peer.pipes != NULL:
        pipes_forget(core, peer)
    recovery_forget(core, peer)
    frames_forget(core, peer)
    credit_forget(core, peer)
    timer_clear(core, peer)
    list_remove(&core.control_due, &peer.control_due)
    list_remove(&core.data_due, &peer.data_due)
    cdef Peer** link = bucket(core, peer.engine)
    while link[0] != peer:
        link = &link[0].same_bucket
    link[0] = peer.same_bucket
    if not core.leaving:
        remember(core, peer, ending)
    pool_give(&core.peers, peer)


cdef public void session_replace(Core* core, Peer* peer, const Fault* fault) noexcept nogil:
    cdef List connecting = List(NULL, NULL)
    cdef Flow* flow = <Flow*>list_first(&peer.flows)
    cdef Flow* following
    cdef Handle handle
    # A refused hello is final, or a closing engine would be greeted for ever.
    while flow != NULL and peer.established:
        following = <Flow*>list_next(&flow.link)
        if flow.state == FLOW_CONNECTING:
            list_remove(&peer.flows, &flow.link)
            list_append(&connecting, &flow.link, flow)
        flow = following
    handle.engine = peer.engine
    handle.address = peer.address
    memcpy(handle.name, peer.name, NAME_BYTES)
    session_drop(core, peer, fault)
    while connecting.first != NULL:
        # Opening needs no memory, since the old session's record has just been freed.
        flow_reopen(core, <Flow*>list_pop(&connecting), session_open(core, &handle))


cdef public void session_fail(Core* core, Peer* peer, int code, const char* why) noexcept nogil:
    cdef Fault fault
    if core.outage[0] != 0:
        fault_set(
            &fault, E_DEVICE, "%s, so peer %s (seen from %s) %s", core.outage, peer.name,
            core.config.name, why)
    else:
        fault_set(&fault, code, "peer %s (seen from %s) %s", peer.name, core.config.name, why)
    core.counters.peers_failed += 1
    if peer.established:
        session_reset(core, &peer.address, peer.remote_session, 0)
    session_drop(core, peer, &fault)


cdef public void session_doom(Core* core, Peer* peer, int code) noexcept nogil:
    if not peer.failure:
        peer.failure = code
    timer_set(core, peer, core.now_ns)
