from libc.stdio cimport snprintf
from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from cext.base.check cimport check
from cext.base.clock cimport clock_ns
from cext.base.list cimport list_first, list_next
from cext.base.pool cimport pool_slot
from cext.core.api cimport Core
from cext.core.stats cimport (
    WAIT_ARRIVAL, WAIT_HELLO, WAIT_MESSAGE, FlowStats, PeerCounters, RequestStats, core_activity,
    core_flow_stats, core_former_peer, core_peer_stats, core_request_stats, core_stats)
from cext.engine.engine cimport engine_lock, engine_unlock
from cext.monitor.group cimport Group, group_is_early
from cext.monitor.slots cimport (
    FLOWS_AT_ONCE, PEERS_AT_ONCE, REQUESTS_AT_ONCE, grow_array, yield_lock)
from cext.monitor.slow_paths cimport slow_paths_judge, slow_paths_look
from cext.monitor.waits cimport waits_add, waits_free, waits_note, waits_of_peer


cdef PeerView* find_peer(const Snapshot* snapshot, uint64_t session) noexcept nogil:
    cdef uint32_t slot = pool_slot(session)
    if slot < snapshot.peer_slots and snapshot.peers[slot].stats.session == session:
        return &snapshot.peers[slot]
    return NULL


cdef void view_group(GroupView* view, const Group* group, int rank) noexcept nogil:
    memcpy(view.name, group.name, GROUP_NAME_BYTES)
    view.rank, view.size = rank, group.size


cdef void view_call(
    GroupView* view, const Group* group, const RequestStats* request,
) noexcept nogil:
    view_group(view, group, group.rank)
    view.call = CallName(NULL, False, 0)
    if group.name_call != NULL:
        view.call = group.name_call(group, request)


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


cdef void sample_former_peer(Snapshot* snapshot, const Core* core, uint32_t slot) noexcept nogil:
    cdef const PeerStats* stats = core_former_peer(core, slot)
    cdef const PeerView* last = find_peer(snapshot, stats.session)
    cdef PeerView* view = &snapshot.former[slot]
    update_view(view, stats, 0)
    if last != NULL:
        view.times, view.group = last.times, last.group


cdef void sample_peer(
    Snapshot* snapshot, const Core* core, uint32_t slot, int64_t elapsed_ns,
) noexcept nogil:
    cdef PeerView* view = &snapshot.peers[slot]
    cdef PeerStats stats
    if not core_peer_stats(core, slot, &stats):
        memset(view, 0, sizeof(PeerView))
        return
    update_view(view, &stats, elapsed_ns)
    cdef const WaitTimes* times = waits_of_peer(&snapshot.waits, stats.session)
    if times != NULL:
        view.times = times[0]
    if stats.pending != 0 and (not stats.established or is_silent(view)) and elapsed_ns != 0:
        # A flow that is connecting may have no request whose wait would show the stall.
        view.wait.kind, view.wait.waited_ns = WAIT_HELLO, stats.silence_ns


cdef void sample_flow(Snapshot* snapshot, const Core* core, uint32_t slot) noexcept nogil:
    # Learns the peer's rank.
    cdef FlowStats flow
    if not core_flow_stats(core, slot, &flow) or flow.group == NULL or flow.peer_rank < 0:
        return
    cdef const Group* group = <const Group*>flow.group
    cdef PeerView* view = find_peer(snapshot, flow.session)
    if view != NULL and group.size >= view.group.size:
        view_group(&view.group, group, flow.peer_rank)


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
    cdef PeerView* view = find_peer(snapshot, request.flow.session)
    if view == NULL:
        return
    cdef const Group* group = <const Group*>request.flow.group
    cdef Wait wait
    memset(&wait, 0, sizeof(wait))
    wait.kind, wait.waited_ns = request.wait, seen.waited_ns
    wait.tag, wait.length = request.tag, request.length
    wait.early = not request.flow.sending and group_is_early(group, core.now_ns)
    if wait.kind == WAIT_MESSAGE and request.peer_has_demand and not view.is_receiving:
        wait.kind = WAIT_ARRIVAL
    if wait_weight(&wait) > wait_weight(&view.wait) or (
            view.wait.kind == WAIT_HELLO and view.stats.established and wait.kind != WAIT_HELLO):
        view.wait = wait
    elif view.wait.kind != WAIT_HELLO:
        return
    if group != NULL:
        view_call(&view.wait.group, group, &request)
        view.wait.peer_rank = request.flow.peer_rank


cdef const char* total_outage(const Core* core) noexcept nogil:
    cdef uint32_t port
    for port in range(core.ports.count):
        if core.outages[port][0] == 0:
            return ""
    return core.outages[0]


cdef void sample_groups(Snapshot* snapshot, const Engine* engine) noexcept nogil:
    cdef const Group* group = <const Group*>list_first(&engine.groups)
    snapshot.group_count = 0
    while group != NULL and snapshot.group_count < GROUPS_MAX:
        view_call(&snapshot.groups[snapshot.group_count], group, NULL)
        snapshot.group_count += 1
        group = <const Group*>list_next(&group.node)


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
    snapshot.events = core.events
    sample_groups(snapshot, engine)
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
    if stats.former_count != former_count:
        for slot in range(stats.former_slots):
            sample_former_peer(snapshot, core, slot)
            yield_lock(engine, slot + 1, PEERS_AT_ONCE)
    for slot in range(snapshot.peer_slots):
        view = &snapshot.peers[slot]
        sample_peer(snapshot, core, slot, elapsed_ns)
        snapshot.pending += view.stats.pending
        snapshot.bytes_moved += view.stats.counters.bytes_sent + view.stats.counters.bytes_received
        yield_lock(engine, slot + 1, PEERS_AT_ONCE)
    for slot in range(stats.flow_slots):
        sample_flow(snapshot, core, slot)
        yield_lock(engine, slot + 1, FLOWS_AT_ONCE)
    if elapsed_ns != 0 and snapshot.pending != 0:
        for slot in range(snapshot.request_slots):
            sample_request(snapshot, core, slot, elapsed_ns)
            yield_lock(engine, slot + 1, REQUESTS_AT_ONCE)
    engine_unlock(engine)
    for slot in range(snapshot.peer_slots):
        view = &snapshot.peers[slot]
        if view.stats.counters.chunks_sent != 0:
            slow_paths_judge(&view.slow_paths, elapsed_ns)


cdef public void snapshot_glance(
    Snapshot* snapshot, Engine* engine, int64_t weight_ns,
) noexcept nogil:
    cdef PeerStats peers[PEERS_AT_ONCE]
    cdef PeerView* view
    cdef uint32_t i, count = 0
    cdef const Core* core = engine_lock(engine)
    waits_note(&snapshot.waits, engine)
    for _ in range(snapshot.peer_slots):
        i = snapshot.next_glanced
        snapshot.next_glanced = (i + 1) % snapshot.peer_slots
        if snapshot.peers[i].stats.counters.chunks_sent != 0:
            count += core_peer_stats(core, i, &peers[count])
        if count == PEERS_AT_ONCE:
            break
    engine_unlock(engine)
    waits_add(&snapshot.waits, weight_ns)
    for i in range(count):
        view = find_peer(snapshot, peers[i].session)
        if view != NULL:
            slow_paths_look(&view.slow_paths, &peers[i])


cdef public void snapshot_free(Snapshot* snapshot) noexcept nogil:
    free(snapshot.peers)
    free(snapshot.requests)
    waits_free(&snapshot.waits)
