# NCCL's progress thread: a pass serves each connection in turn, and tests only its oldest request.

from libc.stdint cimport int64_t
from libc.string cimport memset
from posix.time cimport nanosleep, timespec

from cext.base.clock cimport clock_ns, ns_timespec
from cext.base.threads cimport atomic_add, atomic_get, atomic_set, sched_yield
from cext.nccl.proxy_emulator.payload cimport CANARY, SPENT, canary_check
from cext.nccl.proxy_emulator.replay cimport (
    DEPTH_LIMIT, PROTOCOL_SIMPLE, Lane, Replay, gpu_pass, lane_size, lane_slot)
from cext.nccl.proxy_emulator.table_calls cimport (
    GROUP_LIMIT, OPTIONAL_COMPLETION, PIP, SIZES_LENGTH, SLOT_CONSUMED, UNWRITTEN, Group,
    call_iflush, call_irecv, call_isend, call_test)

cdef struct Entry:              # the messages behind one receive request
    int count
    Lane* lanes[GROUP_LIMIT]
    int64_t messages[GROUP_LIMIT]


cdef bint fail(Replay* replay, const Lane* lane, const char* failure, int result) noexcept nogil:
    if replay.failure == NULL:
        replay.failure = failure
        replay.result = result
        replay.failed_lane = lane - replay.lanes
    atomic_set(&replay.stopping, 1)
    return False


cdef bint may_post(const Replay* replay, const Lane* lane) noexcept nogil:
    # Operations on one connection run one after another.
    return (
        lane.posted < replay.rounds * lane.span
        and lane.posted - lane.retired < lane.depth
        and lane.posted // lane.span == lane.retired // lane.span)


cdef bint accepted(
    Replay* replay, Lane* lane, const char* call, int result, void* request,
) noexcept nogil:
    if result:
        return fail(replay, lane, call, result)
    if request == <void*>UNWRITTEN or request == <void*>OPTIONAL_COMPLETION:
        return fail(replay, lane, "isend or irecv left *request unwritten", 0)
    if request == NULL:
        return False
    lane.requests[lane.posted % DEPTH_LIMIT] = request
    lane.posted += 1
    return True


cdef bint is_done(Replay* replay, Lane* lane, void* request, int* sizes) noexcept nogil:
    cdef int done = UNWRITTEN if sizes else 1
    cdef int result = call_test(&replay.table, request, &done, sizes)
    if result:
        return fail(replay, lane, "test", result)
    if done == UNWRITTEN:
        return fail(replay, lane, "test left *done unwritten", 0)
    return done != 0


cdef void record_completion(Replay* replay, Lane* lane) noexcept nogil:
    cdef int64_t now_ns = clock_ns()
    lane.stall_ns = max(lane.stall_ns, now_ns - lane.last_ns)
    lane.last_ns = now_ns
    atomic_add(&replay.completions, 1)


cdef bint send_pass(Replay* replay, Lane* lane) noexcept nogil:
    cdef void* request = <void*>UNWRITTEN
    cdef int sizes[2]
    cdef int result
    if lane.posted < atomic_get(&lane.by_gpu) and may_post(replay, lane):
        result = call_isend(
            &replay.table, lane.comm, lane_slot(lane, lane.posted), lane_size(lane, lane.posted),
            lane.tag, lane.mhandle, &request)
        if accepted(replay, lane, "isend", result, request):
            return True
    if replay.failure or lane.retired == lane.posted:
        return False
    sizes[0] = sizes[1] = UNWRITTEN
    if not is_done(replay, lane, lane.requests[lane.retired % DEPTH_LIMIT], sizes):
        return False
    if sizes[1] != UNWRITTEN:
        return fail(replay, lane, "test wrote more than one size for a send", 0)
    if replay.live:
        memset(lane_slot(lane, lane.retired), SPENT, lane_size(lane, lane.retired))
    record_completion(replay, lane)
    lane.retired += 1
    atomic_set(&lane.by_network, lane.retired)
    return True


cdef void entry_of(Lane* leader, int64_t request, Entry* entry) noexcept nogil:
    # A group shrinks as its shorter transfers finish.
    cdef int64_t index = request % leader.span
    cdef int i
    entry.count = 0
    for i in range(leader.members):
        if index < leader[i].count:
            entry.lanes[entry.count] = leader + i
            entry.messages[entry.count] = request // leader.span * leader[i].count + index
            entry.count += 1


cdef void describe(const Entry* entry, Group* group) noexcept nogil:
    cdef int i
    group.count = entry.count
    for i in range(entry.count):
        group.data[i] = lane_slot(entry.lanes[i], entry.messages[i])
        group.sizes[i] = entry.lanes[i].slot_bytes
        group.tags[i] = entry.lanes[i].tag
        group.mhandles[i] = entry.lanes[i].mhandle


cdef bint post(Replay* replay, Lane* lane) noexcept nogil:
    cdef Entry entry
    cdef Group group
    cdef void* request = <void*>UNWRITTEN
    cdef int i, result
    entry_of(lane, lane.posted, &entry)
    describe(&entry, &group)
    if replay.live:
        for i in range(entry.count):
            entry.lanes[i].stray += canary_check(<char*>group.data[i], group.sizes[i])
    if lane.protocol != PROTOCOL_SIMPLE and entry.count == 1:
        request = <void*>OPTIONAL_COMPLETION
    result = call_irecv(&replay.table, lane.comm, &group, False, &request)
    # The arrays are on NCCL's stack, so a plugin must not keep them.
    memset(&group, 0x5A, sizeof(group))
    return accepted(replay, lane, "irecv", result, request)


cdef bint complete(Replay* replay, Lane* lane) noexcept nogil:
    cdef int64_t index = lane.completed % DEPTH_LIMIT
    cdef int sizes[SIZES_LENGTH]
    cdef Entry entry
    cdef Group group
    cdef size_t total = 0
    cdef int i, result
    memset(sizes, 0, sizeof(sizes))
    if not is_done(replay, lane, lane.requests[index], sizes):
        return False
    entry_of(lane, lane.completed, &entry)
    describe(&entry, &group)
    for i in range(entry.count):
        group.sizes[i] = lane_size(entry.lanes[i], entry.messages[i])
        total += group.sizes[i]
        if <size_t>sizes[i] != group.sizes[i] and lane.protocol == PROTOCOL_SIMPLE:
            return fail(replay, entry.lanes[i], "test reported the wrong size for a receive", 0)
        record_completion(replay, entry.lanes[i])
    for i in range(entry.count, SIZES_LENGTH):
        if sizes[i]:
            return fail(replay, lane, "test wrote more sizes than the receive has buffers", 0)
    lane.flushes[index] = NULL
    if replay.flush and total and lane.protocol == PROTOCOL_SIMPLE:
        result = call_iflush(&replay.table, lane.comm, &group, &lane.flushes[index])
        if result:
            return fail(replay, lane, "iflush", result)
    lane.completed += 1
    return True


cdef bint publish(Replay* replay, Lane* lane) noexcept nogil:
    cdef void* flush = lane.flushes[lane.flushed % DEPTH_LIMIT]
    cdef Entry entry
    cdef int i
    if flush and not is_done(replay, lane, flush, NULL):
        return False
    entry_of(lane, lane.flushed, &entry)
    for i in range(entry.count):
        atomic_set(&entry.lanes[i].by_network, entry.messages[i] + 1)
    lane.flushed += 1
    return True


cdef bint retire(Replay* replay, Lane* lane) noexcept nogil:
    cdef PIP consumed = <PIP>replay.table.slots[SLOT_CONSUMED]
    cdef Entry entry
    cdef int i, result
    entry_of(lane, lane.retired, &entry)
    for i in range(entry.count):
        if atomic_get(&entry.lanes[i].by_gpu) <= entry.messages[i]:
            return False
    if replay.live:
        for i in range(entry.count):
            memset(
                lane_slot(entry.lanes[i], entry.messages[i]), CANARY,
                lane_size(entry.lanes[i], entry.messages[i]))
    if consumed:
        result = consumed(lane.comm, entry.count, lane.requests[lane.retired % DEPTH_LIMIT])
        if result:
            return fail(replay, lane, "irecvConsumed", result)
    lane.retired += 1
    return True


cdef bint receive_pass(Replay* replay, Lane* lane) noexcept nogil:
    # Stops after the first stage that gets anywhere.
    if may_post(replay, lane) and post(replay, lane):
        return True
    if not replay.failure and lane.completed < lane.posted and complete(replay, lane):
        return True
    if not replay.failure and lane.flushed < lane.completed and publish(replay, lane):
        return True
    return not replay.failure and lane.retired < lane.flushed and retire(replay, lane)


cdef public void replay_idle(const Replay* replay) noexcept nogil:
    cdef timespec nap = ns_timespec(replay.nap_ns)
    if replay.nap_ns:
        nanosleep(&nap, NULL)
    else:
        sched_yield()


cdef public void proxy_run(Replay* replay) noexcept nogil:
    cdef bint moved, busy = True
    cdef Lane* lane
    cdef int i
    replay.started_ns = clock_ns()
    for i in range(replay.lane_count):
        replay.lanes[i].last_ns = replay.started_ns
    while busy and not atomic_get(&replay.stopping):
        moved = busy = not replay.live and gpu_pass(replay)
        for i in range(replay.lane_count):
            lane = &replay.lanes[i]
            if lane.retired < replay.rounds * lane.span and not replay.failure:
                busy = True
                moved |= send_pass(replay, lane) if lane.sending else receive_pass(replay, lane)
        if busy and not moved:
            replay_idle(replay)
