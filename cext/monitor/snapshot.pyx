from libc.stdio cimport snprintf
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memset

from cext.base.clock cimport clock_ns
from cext.base.list cimport list_first
from cext.base.pool cimport SLOT_BITS, pool_at
from cext.core.packet cimport PATHS_MAX, ahead
from cext.core.state cimport (
    FLOW_CONNECTING, STAGE_FINISHED, STAGE_SETTLING, STAGE_UNMATCHED, Core, Flow, Path, Peer,
    Request)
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


cdef void view_paths(PeerView* view, const Peer* peer) noexcept nogil:
    cdef const Path* path
    cdef int i
    view.paths_used = view.quarantined = view.losses = view.slowest_delay_ns = 0
    for i in range(PATHS_MAX):
        path = &peer.paths[i]
        view.paths_used += path.chunks != 0 or path.retry_ns != 0
        view.quarantined |= <uint64_t>(path.retry_ns != 0) << i
        view.losses += path.losses
        if path.delay_ns > view.slowest_delay_ns:
            view.slowest_path = i
            view.slowest_delay_ns = path.delay_ns


cdef void view_peer(PeerView* view, const Peer* peer, int64_t elapsed_ns) noexcept nogil:
    if peer == NULL or peer.id != view.session:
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
    view.session = peer.id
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
    view_paths(view, peer)


cdef void view_live_peer(PeerView* view, const Peer* peer, int64_t elapsed_ns) noexcept nogil:
    view_peer(view, peer, elapsed_ns)
    if peer == NULL:
        return
    view.pipes = peer.pipes.count[True] if peer.pipes != NULL else 0
    if peer.pending != 0 and (not peer.established or is_silent(view)) and elapsed_ns != 0:
        # A flow that is connecting may have no request to speak for it.
        view.wait = Wait(WAIT_GREETING, peer.silence_ns, 0, 0)


cdef bint is_next(const Request* request) noexcept nogil:
    # Others only wait for their turn.
    cdef const Flow* flow = request.flow
    if request.buffer.withheld != 0 and request.starving and request.unacknowledged == 0:
        return False        # it waits for this process
    if request.stage == STAGE_SETTLING:
        return request.link.previous == NULL
    if flow.flying.first != NULL:
        return request == list_first(&flow.flying)
    return request == list_first(&flow.matched if flow.matched.first != NULL else &flow.unmatched)


cdef int cause_of(const Request* request, const PeerView* view) noexcept nogil:
    cdef const Peer* peer = request.flow.peer
    if request.flow.state == FLOW_CONNECTING:
        return WAIT_GREETING
    if not request.flow.sending:
        if request.stage != STAGE_UNMATCHED or (
                ahead(peer.demand, peer.received) > 0 and not view.receiving):
            return WAIT_ARRIVAL
        return WAIT_MESSAGE
    if request.stage == STAGE_UNMATCHED:
        return WAIT_BUFFER
    if peer.pipes != NULL and peer.pipes.lacking_ns != 0:
        return WAIT_PIPE
    if request.unacknowledged == 0 and not request.has_end and peer.flying + peer.lost_chunks == 0:
        return WAIT_CREDIT if request.stage != STAGE_SETTLING else WAIT_DELIVERY
    return WAIT_DELIVERY


cdef void sight(
    Snapshot* snapshot, Sighting* sighting, const Request* request, int64_t elapsed_ns,
) noexcept nogil:
    if request == NULL or request.stage == STAGE_FINISHED or not is_next(request):
        sighting.request = 0
        return
    cdef const Peer* peer = request.flow.peer
    cdef uint32_t slot = peer.id & ((1 << SLOT_BITS) - 1)
    cdef uint64_t progress = (
        request.progress + (<uint64_t>request.unacknowledged << 40) + <uint64_t>request.stage)
    if sighting.request != request.id or sighting.progress != progress:
        sighting[0] = Sighting(request.id, progress, 0)
        return
    sighting.waited_ns += elapsed_ns
    if slot >= snapshot.peer_slots or snapshot.peers[slot].session != peer.id:
        return
    cdef PeerView* view = &snapshot.peers[slot]
    cdef Wait wait = Wait(
        cause_of(request, view), sighting.waited_ns, request.buffer.tag, request.buffer.length)
    if weight_of(&wait) > weight_of(&view.wait) or (
            view.wait.kind == WAIT_GREETING and peer.established and wait.kind != WAIT_GREETING):
        view.wait = wait


cdef inline void let_others_in(Engine* engine, uint32_t done, uint32_t batch) noexcept nogil:
    if done % batch == 0:
        engine_unlock(engine)
        engine_lock(engine)


cdef void view_engine(Snapshot* snapshot, const Engine* engine) noexcept nogil:
    cdef const Core* core = engine.core
    snapshot.identity = identity_of(core.engine)
    snapshot.counters = core.counters
    snapshot.send_errors = engine.wire.send_errors
    snapshot.queue_pairs = engine.wire.queue_pairs
    snapshot.flows = core.flows.used
    snapshot.budget = <uint32_t>core.budget.chunks
    snapshot.activity = activity_of(engine)
    snprintf(snapshot.trouble, FAULT_TEXT_BYTES, "%s", core.outage)
    if engine.fault.code:
        memcpy(snapshot.trouble, engine.fault.text, FAULT_TEXT_BYTES)


cdef public void snapshot_take(
    Snapshot* snapshot, Engine* engine, int64_t elapsed_ns,
) noexcept nogil:
    cdef const Core* core = engine_lock(engine)
    cdef uint32_t peers = core.peers.slots
    cdef uint32_t requests = core.requests.slots
    cdef uint32_t former_count = core.former_count
    cdef PeerView* view
    cdef uint32_t slot
    view_engine(snapshot, engine)
    engine_unlock(engine)
    snapshot.peers = <PeerView*>grown(snapshot.peers, &snapshot.peer_slots, peers, sizeof(PeerView))
    snapshot.sightings = <Sighting*>grown(
        snapshot.sightings, &snapshot.sighting_slots, requests, sizeof(Sighting))
    snapshot.pending = snapshot.bytes_moved = 0

    # Pools never shrink, so a slot number stays good while others use the engine.
    engine_lock(engine)
    for slot in range(snapshot.peer_slots):
        view = &snapshot.peers[slot]
        view_live_peer(view, <const Peer*>pool_at(&core.peers, slot), elapsed_ns)
        snapshot.pending += view.pending
        snapshot.bytes_moved += view.counters.bytes_sent + view.counters.bytes_received
        let_others_in(engine, slot + 1, PEERS_AT_ONCE)
    if former_count != snapshot.former_count:
        snapshot.former_count = former_count
        snapshot.former_slots = core.former_peers.slots
        for slot in range(snapshot.former_slots):
            view_peer(&snapshot.former[slot], <const Peer*>pool_at(&core.former_peers, slot), 0)
            let_others_in(engine, slot + 1, PEERS_AT_ONCE)
    for slot in range(snapshot.sighting_slots if elapsed_ns != 0 and snapshot.pending != 0 else 0):
        sight(
            snapshot, &snapshot.sightings[slot], <const Request*>pool_at(&core.requests, slot),
            elapsed_ns)
        let_others_in(engine, slot + 1, REQUESTS_AT_ONCE)
    engine_unlock(engine)


cdef public void snapshot_free(Snapshot* snapshot) noexcept nogil:
    free(snapshot.peers)
    free(snapshot.sightings)
