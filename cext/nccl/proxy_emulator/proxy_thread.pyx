from libc.stdint cimport int64_t
from libc.string cimport memset

from cext.base.clock cimport clock_ns
from cext.base.threads cimport atomic_add, atomic_get, atomic_set
from cext.nccl.proxy_emulator.gpu_thread cimport gpu_pass
from cext.nccl.proxy_emulator.payload cimport CANARY, NCCL_PROTO_SIMPLE, POISON, canary_check
from cext.nccl.proxy_emulator.replay cimport (
    NCCL_STEPS, Replay, Sub, replay_idle, sub_size, sub_slot)
from cext.nccl.proxy_emulator.table_calls cimport (
    MAX_RECVS, NCCL_NET_OPTIONAL_RECV_COMPLETION, NCCL_PROXY_MAX_SUBS, PIP, UNWRITTEN,
    ENTRY_irecvConsumed, RecvArgs, call_iflush, call_irecv, call_isend, call_test)

cdef struct Group:      # the messages that one irecv is for
    int count
    Sub* subs[MAX_RECVS]
    int64_t messages[MAX_RECVS]


cdef bint fail(Replay* replay, const Sub* sub, const char* failure, int result) noexcept nogil:
    if replay.failure == NULL:
        replay.failure = failure
        replay.result = result
        replay.failed_sub = sub - replay.subs
    atomic_set(&replay.stopping, 1)
    return False


cdef bint may_post(const Replay* replay, const Sub* sub) noexcept nogil:
    # NCCL starts an operation on a connection only once the one before has ended there.
    return (
        sub.posted < replay.rounds * sub.requests_per_round
        and sub.posted - sub.retired < sub.depth
        and sub.posted // sub.requests_per_round == sub.retired // sub.requests_per_round)


cdef bint record_post(
    Replay* replay, Sub* sub, const char* call, int result, void* request,
) noexcept nogil:
    # Returns whether isend or irecv gave a request.
    if result:
        return fail(replay, sub, call, result)
    if request == <void*>UNWRITTEN or request == <void*>NCCL_NET_OPTIONAL_RECV_COMPLETION:
        return fail(replay, sub, "isend or irecv left *request unwritten", 0)
    if request == NULL:
        return False
    sub.requests[sub.posted % NCCL_STEPS] = request
    sub.posted += 1
    return True


cdef bint is_done(Replay* replay, Sub* sub, void* request, int* sizes) noexcept nogil:
    # NCCL presets `done` only for a flush, which is also the only test without sizes.
    cdef int done = UNWRITTEN if sizes else 1
    cdef int result = call_test(&replay.table, request, &done, sizes)
    if result:
        return fail(replay, sub, "test", result)
    if done == UNWRITTEN:
        return fail(replay, sub, "test left *done unwritten", 0)
    return done != 0


cdef bint send_pass(Replay* replay, Sub* sub) noexcept nogil:
    cdef void* request = <void*>UNWRITTEN
    cdef int sizes[2]
    cdef int result
    if sub.posted < atomic_get(&sub.gpu_count) and may_post(replay, sub):
        result = call_isend(
            &replay.table, sub.comm, sub_slot(sub, sub.posted), sub_size(sub, sub.posted),
            sub.tag, sub.mhandle, &request)
        if record_post(replay, sub, "isend", result, request):
            return True
    if replay.failure or sub.retired == sub.posted:
        return False
    sizes[0] = sizes[1] = UNWRITTEN
    if not is_done(replay, sub, sub.requests[sub.retired % NCCL_STEPS], sizes):
        return False
    if sizes[1] != UNWRITTEN:
        return fail(replay, sub, "test wrote more than one size for a send", 0)
    if replay.gpu_thread:
        memset(sub_slot(sub, sub.retired), POISON, sub_size(sub, sub.retired))
    atomic_add(&replay.completions, 1)
    sub.retired += 1
    atomic_set(&sub.net_count, sub.retired)
    return True


cdef void group_of(Sub* leader, int64_t request, Group* group) noexcept nogil:
    # A group shrinks as its shorter subs finish.
    cdef int64_t round = request // leader.requests_per_round
    cdef int64_t index = request % leader.requests_per_round
    cdef int i
    group.count = 0
    for i in range(leader.group_size):
        if index < leader[i].count:
            group.subs[group.count] = leader + i
            group.messages[group.count] = round * leader[i].count + index
            group.count += 1


cdef void fill_args(const Group* group, RecvArgs* args) noexcept nogil:
    cdef int i
    args.count = group.count
    for i in range(group.count):
        args.data[i] = sub_slot(group.subs[i], group.messages[i])
        args.sizes[i] = group.subs[i].slot_bytes
        args.tags[i] = group.subs[i].tag
        args.mhandles[i] = group.subs[i].mhandle


cdef bint post_receive(Replay* replay, Sub* sub) noexcept nogil:
    cdef Group group
    cdef RecvArgs args
    cdef void* request = <void*>UNWRITTEN
    cdef int i, result
    group_of(sub, sub.posted, &group)
    fill_args(&group, &args)
    if replay.gpu_thread:
        for i in range(group.count):
            group.subs[i].stray += canary_check(<char*>args.data[i], args.sizes[i])
    if sub.protocol != NCCL_PROTO_SIMPLE and group.count == 1:
        request = <void*>NCCL_NET_OPTIONAL_RECV_COMPLETION
    result = call_irecv(&replay.table, sub.comm, &args, False, &request)
    # The arrays are on NCCL's stack, so a plugin must not keep them.
    memset(&args, POISON, sizeof(args))
    return record_post(replay, sub, "irecv", result, request)


cdef bint complete_receive(Replay* replay, Sub* sub) noexcept nogil:
    cdef int64_t index = sub.completed % NCCL_STEPS
    cdef int sizes[NCCL_PROXY_MAX_SUBS]
    cdef Group group
    cdef RecvArgs args
    cdef size_t total = 0
    cdef int i, result
    memset(sizes, 0, sizeof(sizes))
    if not is_done(replay, sub, sub.requests[index], sizes):
        return False
    group_of(sub, sub.completed, &group)
    fill_args(&group, &args)
    for i in range(group.count):
        args.sizes[i] = sub_size(group.subs[i], group.messages[i])
        total += args.sizes[i]
        if <size_t>sizes[i] != args.sizes[i] and sub.protocol == NCCL_PROTO_SIMPLE:
            return fail(replay, group.subs[i], "test reported the wrong size for a receive", 0)
        atomic_add(&replay.completions, 1)
    for i in range(group.count, NCCL_PROXY_MAX_SUBS):
        if sizes[i]:
            return fail(replay, sub, "test wrote more sizes than the receive has buffers", 0)
    sub.flushes[index] = NULL
    if replay.flush and total and sub.protocol == NCCL_PROTO_SIMPLE:
        result = call_iflush(&replay.table, sub.comm, &args, &sub.flushes[index])
        if result:
            return fail(replay, sub, "iflush", result)
    sub.completed += 1
    return True


cdef bint hand_to_gpu(Replay* replay, Sub* sub) noexcept nogil:
    cdef void* flush = sub.flushes[sub.flushed % NCCL_STEPS]
    cdef Group group
    cdef int i
    if flush and not is_done(replay, sub, flush, NULL):
        return False
    group_of(sub, sub.flushed, &group)
    for i in range(group.count):
        atomic_set(&group.subs[i].net_count, group.messages[i] + 1)
    sub.flushed += 1
    return True


cdef bint retire(Replay* replay, Sub* sub) noexcept nogil:
    # Frees the slots of the oldest receive, once the GPU has consumed them.
    cdef PIP consumed = <PIP>replay.table.entries[ENTRY_irecvConsumed]
    cdef Group group
    cdef int i, result
    group_of(sub, sub.retired, &group)
    for i in range(group.count):
        if atomic_get(&group.subs[i].gpu_count) <= group.messages[i]:
            return False
    if replay.gpu_thread:
        for i in range(group.count):
            memset(
                sub_slot(group.subs[i], group.messages[i]), CANARY,
                sub_size(group.subs[i], group.messages[i]))
    if consumed:
        result = consumed(sub.comm, group.count, sub.requests[sub.retired % NCCL_STEPS])
        if result:
            return fail(replay, sub, "irecvConsumed", result)
    sub.retired += 1
    return True


cdef bint receive_pass(Replay* replay, Sub* sub) noexcept nogil:
    # As in NCCL, a pass stops after the first stage that makes progress.
    if may_post(replay, sub) and post_receive(replay, sub):
        return True
    if not replay.failure and sub.completed < sub.posted and complete_receive(replay, sub):
        return True
    if not replay.failure and sub.flushed < sub.completed and hand_to_gpu(replay, sub):
        return True
    return not replay.failure and sub.retired < sub.flushed and retire(replay, sub)


cdef public void proxy_run(Replay* replay) noexcept nogil:
    cdef bint moved, busy = True
    cdef Sub* sub
    cdef int i
    replay.started_ns = clock_ns()
    while busy and not atomic_get(&replay.stopping):
        moved = busy = not replay.gpu_thread and gpu_pass(replay)
        for i in range(replay.sub_count):
            sub = &replay.subs[i]
            if sub.retired < replay.rounds * sub.requests_per_round and not replay.failure:
                busy = True
                moved |= send_pass(replay, sub) if sub.sending else receive_pass(replay, sub)
        if busy and not moved:
            replay_idle(replay)
