from libc.stdio cimport snprintf
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memset

from cext.base.check cimport check
from cext.base.clock cimport clock_ns
from cext.base.pool cimport pool_slot
from cext.core.api cimport Core
from cext.core.stats cimport (
    WAIT_ARRIVAL, WAIT_HELLO, WAIT_MESSAGE, PeerCounters, RequestStats, core_activity,
    core_former_peer, core_peer_stats, core_request_stats, core_stats)
from cext.engine.engine cimport engine_lock, engine_unlock

cdef enum:
    # This many records are copied in each hold of the engine's lock, in a few microseconds.
    PEERS_AT_ONCE = 8
    REQUESTS_AT_ONCE = 128


cdef void* grow_array(void* items, uint32_t* slots, uint32_t wanted, size_t size) noexcept nogil:
    # Returns the array, with zeros in any new slots. Without memory it stays as it was.
    cdef char* larger = <char*>realloc(items, wanted * size) if wanted > slots[0] else NULL
    if larger == NULL:
        return items
    memset(larger + slots[0] * size, 0, (wanted - slots[0]) * size)
    slots[0] = wanted
    return larger


cdef void update_view(PeerView* view, const PeerStats* stats, int64_t elapsed_ns) noexcept nogil:
    cdef const PeerCounters* before = &view.stats.counters
    cdef const PeerCounters* now = &stats.counters
    if stats.session != view.stats.session:
        memset(view, 0, sizeof(PeerView))
    if view.stats.session == 0:
        view.first_seen_ns = clock_ns()
    if elapsed_ns != 0:
        view.send_rate = <uint64_t>((now.bytes_sent - before.bytes_sent) * 1e9 / elapsed_ns)
        view.receive_rate = <uint64_t>(
            (now.bytes_received - before.bytes_received) * 1e9 / elapsed_ns)
        view.is_receiving = now.chunks_received != before.chunks_received
        memset(&view.wait, 0, sizeof(Wait))
    view.stats = stats[0]


cdef void sample_peer(
    PeerView* view, const Core* core, uint32_t slot, int64_t elapsed_ns,
) noexcept nogil:
    cdef PeerStats stats
    if not core_peer_stats(core, slot, &stats):
        memset(view, 0, sizeof(PeerView))
        return
    update_view(view, &stats, elapsed_ns)
    if stats.pending != 0 and (not stats.established or is_silent(view)) and elapsed_ns != 0:
        # A flow that is connecting may have no request whose wait would show the stall.
        view.wait = Wait(WAIT_HELLO, stats.silence_ns, 0, 0)


cdef void sample_request(
    Snapshot* snapshot, const Core* core, uint32_t slot, int64_t elapsed_ns,
) noexcept nogil:
    # If the request has not advanced, its wait grows, and may become the one that its peer shows.
    cdef RequestProgress* seen = &snapshot.requests[slot]
    cdef RequestStats request
    if not core_request_stats(core, slot, &request):
        seen.request = 0
        return
    if seen.request != request.id or seen.progress != request.progress:
        seen[0] = RequestProgress(request.id, request.progress, 0)
        return
    seen.waited_ns += elapsed_ns
    cdef uint32_t peer_slot = pool_slot(request.session)
    if peer_slot >= snapshot.peer_slots:
        return
    cdef PeerView* view = &snapshot.peers[peer_slot]
    if view.stats.session != request.session:
        return
    cdef Wait wait = Wait(request.wait, seen.waited_ns, request.tag, request.length)
    if wait.kind == WAIT_MESSAGE and request.peer_has_demand and not view.is_receiving:
        wait.kind = WAIT_ARRIVAL
    if wait_weight(&wait) > wait_weight(&view.wait) or (
            view.wait.kind == WAIT_HELLO and view.stats.established and wait.kind != WAIT_HELLO):
        view.wait = wait


cdef const char* total_outage(const Core* core) noexcept nogil:
    cdef uint32_t port
    for port in range(core.ports.count):
        if core.outages[port][0] == 0:
            return ""
    return core.outages[0]


cdef inline void yield_lock(Engine* engine, uint32_t done, uint32_t batch) noexcept nogil:
    if done % batch == 0:
        engine_unlock(engine)
        engine_lock(engine)


cdef public void snapshot_take(
    Snapshot* snapshot, Engine* engine, int64_t elapsed_ns,
) noexcept nogil:
    cdef CoreStats* stats = &snapshot.stats
    cdef uint32_t former_count = stats.former_count
    cdef PeerView* view
    cdef uint32_t slot
    cdef const Core* core = engine_lock(engine)
    core_stats(core, stats)
    snapshot.send_errors = engine.wire.send_errors
    snapshot.queue_pairs = engine.wire.queue_pairs
    snapshot.activity = core_activity(core)
    snprintf(
        snapshot.device_error, FAULT_TEXT_BYTES, "%s",
        <const char*>engine.fault.text if engine.fault.code else total_outage(core))
    memcpy(snapshot.outages, core.outages, sizeof(snapshot.outages))
    engine_unlock(engine)
    check(stats.peer_slots >= snapshot.peer_slots, "the core's pool of peers never shrinks")
    check(stats.former_slots <= FORMER_PEERS_MAX, "the snapshot has room for all former peers")
    snapshot.peers = <PeerView*>grow_array(
        snapshot.peers, &snapshot.peer_slots, stats.peer_slots, sizeof(PeerView))
    snapshot.requests = <RequestProgress*>grow_array(
        snapshot.requests, &snapshot.request_slots, stats.request_slots, sizeof(RequestProgress))
    snapshot.pending = snapshot.bytes_moved = 0

    # Pools never shrink, so a slot number stays good while other threads use the engine.
    engine_lock(engine)
    for slot in range(snapshot.peer_slots):
        view = &snapshot.peers[slot]
        sample_peer(view, core, slot, elapsed_ns)
        snapshot.pending += view.stats.pending
        snapshot.bytes_moved += view.stats.counters.bytes_sent + view.stats.counters.bytes_received
        yield_lock(engine, slot + 1, PEERS_AT_ONCE)
    if stats.former_count != former_count:
        for slot in range(stats.former_slots):
            update_view(&snapshot.former[slot], core_former_peer(core, slot), 0)
            yield_lock(engine, slot + 1, PEERS_AT_ONCE)
    if elapsed_ns != 0 and snapshot.pending != 0:
        for slot in range(snapshot.request_slots):
            sample_request(snapshot, core, slot, elapsed_ns)
            yield_lock(engine, slot + 1, REQUESTS_AT_ONCE)
    engine_unlock(engine)


cdef public void snapshot_free(Snapshot* snapshot) noexcept nogil:
    free(snapshot.peers)
    free(snapshot.requests)
