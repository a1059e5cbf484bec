from libc.stdio cimport snprintf
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memset

from cext.base.clock cimport clock_ns
from cext.base.pool cimport pool_slot
from cext.core.api cimport Core
from cext.core.packet cimport PATHS_MAX
from cext.core.stats cimport (
    WAIT_ARRIVAL, WAIT_HELLO, WAIT_MESSAGE, CoreStats, PathStats, PeerStats, RequestStats,
    core_activity, core_former_peer, core_peer_stats, core_request_stats, core_stats)
from cext.engine.engine cimport engine_lock, engine_unlock

cdef enum:
    # For each hold of the engine's lock: a few microseconds.
    PEERS_AT_ONCE = 8
    REQUESTS_AT_ONCE = 128


cdef inline uint32_t identity_of(uint64_t engine) noexcept nogil:
    # The whole id would let a reader open a session.
    return <uint32_t>(engine ^ engine >> 32)


cdef void* grown(void* items, uint32_t* slots, uint32_t wanted, size_t size) noexcept nogil:
    cdef char* larger = <char*>realloc(items, wanted * size) if wanted > slots[0] else NULL
    if larger == NULL:
        return items
    memset(larger + slots[0] * size, 0, (wanted - slots[0]) * size)
    slots[0] = wanted
    return larger


cdef void view_paths(PeerView* view, const PeerStats* peer) noexcept nogil:
    cdef const PathStats* path
    cdef int i
    view.paths_used = view.quarantined = view.losses = view.slowest_delay_ns = 0
    for i in range(PATHS_MAX):
        path = &peer.paths[i]
        view.paths_used += path.chunks != 0 or path.quarantined
        view.quarantined |= <uint64_t>path.quarantined << i
        view.losses += path.losses
        if path.delay_ns > view.slowest_delay_ns:
            view.slowest_path = i
            view.slowest_delay_ns = path.delay_ns


cdef void view_peer(PeerView* view, const PeerStats* peer, int64_t elapsed_ns) noexcept nogil:
    if peer == NULL or peer.session != view.session:
        memset(view, 0, sizeof(PeerView))
    if peer == NULL:
        return
    if view.session == 0:
        view.seen_ns = clock_ns()
    if elapsed_ns != 0:
        view.send_rate = <uint64_t>(
            (peer.counters.bytes_sent - view.counters.bytes_sent) * 1e9 / elapsed_ns)
        view.receive_rate = <uint64_t>(
            (peer.counters.bytes_received - view.counters.bytes_received) * 1e9 / elapsed_ns)
        view.receiving = peer.counters.chunks_received != view.counters.chunks_received
        memset(&view.wait, 0, sizeof(Wait))
    view.session = peer.session
    view.identity = identity_of(peer.engine)
    memcpy(view.name, peer.name, NAME_BYTES)
    view.address = peer.address
    view.counters = peer.counters
    view.established = peer.established
    view.ending = peer.failure
    view.pending = peer.pending
    view.silence_ns = peer.silence_ns
    view.stuck_ns = peer.stuck_ns
    view.rtt_ns = peer.base_rtt_ns
    view.delay_ns = peer.delay_ns
    view.window = <uint32_t>peer.window
    view.pipes = peer.pipes
    view_paths(view, peer)


cdef void view_live_peer(
    PeerView* view, const Core* core, uint32_t slot, int64_t elapsed_ns,
) noexcept nogil:
    cdef PeerStats peer
    if not core_peer_stats(core, slot, &peer):
        view_peer(view, NULL, elapsed_ns)
        return
    view_peer(view, &peer, elapsed_ns)
    if peer.pending != 0 and (not peer.established or is_silent(view)) and elapsed_ns != 0:
        # A flow that is connecting may have no request to speak for it.
        view.wait = Wait(WAIT_HELLO, peer.silence_ns, 0, 0)


cdef void sight(
    Snapshot* snapshot, const Core* core, uint32_t slot, int64_t elapsed_ns,
) noexcept nogil:
    cdef Sighting* sighting = &snapshot.sightings[slot]
    cdef RequestStats request
    if not core_request_stats(core, slot, &request):
        sighting.request = 0
        return
    if sighting.request != request.id or sighting.progress != request.progress:
        sighting[0] = Sighting(request.id, request.progress, 0)
        return
    sighting.waited_ns += elapsed_ns
    cdef uint32_t peer_slot = pool_slot(request.session)
    if peer_slot >= snapshot.peer_slots or snapshot.peers[peer_slot].session != request.session:
        return
    cdef PeerView* view = &snapshot.peers[peer_slot]
    cdef Wait wait = Wait(request.wait, sighting.waited_ns, request.tag, request.length)
    if wait.kind == WAIT_MESSAGE and request.peer_has_demand and not view.receiving:
        wait.kind = WAIT_ARRIVAL
    if weight_of(&wait) > weight_of(&view.wait) or (
            view.wait.kind == WAIT_HELLO and view.established and wait.kind != WAIT_HELLO):
        view.wait = wait


cdef inline void let_others_in(Engine* engine, uint32_t done, uint32_t batch) noexcept nogil:
    if done % batch == 0:
        engine_unlock(engine)
        engine_lock(engine)


cdef void view_engine(
    Snapshot* snapshot, const Engine* engine, const CoreStats* stats,
) noexcept nogil:
    cdef const Core* core = engine.core
    snapshot.identity = identity_of(stats.engine)
    snapshot.counters = stats.counters
    snapshot.send_errors = engine.wire.send_errors
    snapshot.queue_pairs = engine.wire.queue_pairs
    snapshot.flows = stats.records.flows
    snapshot.budget = <uint32_t>stats.budget
    snapshot.activity = core_activity(core)
    snprintf(snapshot.trouble, FAULT_TEXT_BYTES, "%s", core.outage)
    if engine.fault.code:
        memcpy(snapshot.trouble, engine.fault.text, FAULT_TEXT_BYTES)


cdef public void snapshot_take(
    Snapshot* snapshot, Engine* engine, int64_t elapsed_ns,
) noexcept nogil:
    cdef const Core* core = engine_lock(engine)
    cdef CoreStats stats
    cdef PeerView* view
    cdef uint32_t slot
    core_stats(core, &stats)
    view_engine(snapshot, engine, &stats)
    engine_unlock(engine)
    snapshot.peers = <PeerView*>grown(
        snapshot.peers, &snapshot.peer_slots, stats.peer_slots, sizeof(PeerView))
    snapshot.sightings = <Sighting*>grown(
        snapshot.sightings, &snapshot.sighting_slots, stats.request_slots, sizeof(Sighting))
    snapshot.pending = snapshot.bytes_moved = 0

    # Pools never shrink, so a slot number stays good while others use the engine.
    engine_lock(engine)
    for slot in range(snapshot.peer_slots):
        view = &snapshot.peers[slot]
        view_live_peer(view, core, slot, elapsed_ns)
        snapshot.pending += view.pending
        snapshot.bytes_moved += view.counters.bytes_sent + view.counters.bytes_received
        let_others_in(engine, slot + 1, PEERS_AT_ONCE)
    if stats.former_count != snapshot.former_count:
        snapshot.former_count = stats.former_count
        snapshot.former_slots = stats.former_slots
        for slot in range(snapshot.former_slots):
            view_peer(&snapshot.former[slot], core_former_peer(core, slot), 0)
            let_others_in(engine, slot + 1, PEERS_AT_ONCE)
    for slot in range(snapshot.sighting_slots if elapsed_ns != 0 and snapshot.pending != 0 else 0):
        sight(snapshot, core, slot, elapsed_ns)
        let_others_in(engine, slot + 1, REQUESTS_AT_ONCE)
    engine_unlock(engine)


cdef public void snapshot_free(Snapshot* snapshot) noexcept nogil:
    free(snapshot.peers)
    free(snapshot.sightings)
