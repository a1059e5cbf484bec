# isend, irecv, iflush and test.
#
# isend and irecv only queue. NCCL tests what it has posted straight away, and the pass that this
# test makes sends all the new CTS frames and small messages together, in as few packets as it can.

from libc.stdint cimport INT32_MAX, int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc
from libc.string cimport memset

from cext.base.check cimport check
from cext.base.fault cimport E_MEMORY, OK, Fault, fault_set
from cext.base.threads cimport atomic_get, atomic_set, sched_yield
from cext.core.api cimport (
    FLOW_ENDED, GROUP_MAX, Buffer, Core, Request, core_dispatch, core_explain, core_recv,
    core_release, core_send)
from cext.core.packet cimport PRIORITY_DEFAULT
from cext.engine.engine cimport Engine, engine_lock, engine_poll, engine_transmit, engine_unlock
from cext.engine.mr_cache cimport mr_describe, mr_flush, mr_room
from cext.nccl.abi cimport NCCL_NET_MAX_REQUESTS, ncclResult_t, ncclSuccess
from cext.nccl.net.net_context cimport (
    ANY_COMM, RECV_COMM, REQUEST_DONE, REQUEST_FAILED, REQUEST_FLUSHING, REQUEST_FREE,
    REQUEST_PENDING, SEND_COMM, Comm, EngineRef, Mhandle, NetRequest, comm_inherited, comm_validate)
from cext.nccl.net.net_report cimport report_fault, report_misuse
from cext.nccl.net.ordered_copy cimport place_in_order
from cext.nccl.net.posting_order cimport posting_order_add, posting_order_remove

cdef enum:
    # A tree's root sends nothing until it has heard from all, which normally takes less than this.
    EARLY_AFTER_NS = 10000000


cdef int find_free_request(Comm* comm, bint limited, NetRequest** out, Fault* fault) noexcept nogil:
    # Reuses a request or makes one. If `limited`, it leaves `out` NULL once the comm is full.
    cdef int limit = NCCL_NET_MAX_REQUESTS * (GROUP_MAX if comm.kind == SEND_COMM else 1)
    cdef NetRequest* request = comm.requests
    cdef int _
    for _ in range(comm.request_count):
        request = request.next
        if atomic_get(&request.state) == REQUEST_FREE:
            comm.requests = request
            out[0] = request
            return OK
    check(request == comm.requests, "request_count is the length of the circular list")
    if limited and comm.request_count >= limit:
        return OK
    request = <NetRequest*>calloc(1, sizeof(NetRequest))
    if request == NULL:
        return fault_set(fault, E_MEMORY, "out of memory; raise this process's memory limit")
    request.comm = comm
    request.next = request
    if comm.requests != NULL:
        request.next = comm.requests.next
        comm.requests.next = request
    comm.requests = request
    comm.request_count += 1
    out[0] = request
    return OK


cdef void on_done(Core* core, Request* core_request) noexcept nogil:
    # A failed request keeps the core's, from which `test` gets the reason.
    cdef NetRequest* request = <NetRequest*>core_request.context
    cdef Request* member = core_request
    cdef int i
    check(atomic_get(&request.state) == REQUEST_PENDING, "only a pending request completes")
    posting_order_remove(&request.comm.ref.posted, request.comm.kind == SEND_COMM)
    if core_request.status != OK:
        atomic_set(&request.state, REQUEST_FAILED)
        return
    for i in range(request.n):
        request.sizes[i] = <int>member.size
        member = member.next_in_group
    check(member == NULL, "the core's request has as many buffers as NCCL posted")
    core_release(core, core_request)
    atomic_set(&request.state, REQUEST_DONE)


cdef ncclResult_t report_failure(const Comm* comm, const Fault* fault) noexcept nogil:
    if comm.kind == SEND_COMM:
        return report_fault("send", comm.ref.nic.name, fault)
    return report_fault("receive", comm.ref.nic.name, fault)


cdef void count_and_prioritise(Comm* comm, Buffer* buffers, int n) noexcept nogil:
    # Every request is counted, because staggering can start while some are unfinished.
    cdef int priority = posting_order_add(&comm.ref.posted, comm.kind == SEND_COMM)
    cdef int i
    if comm.ref.context == NULL or not atomic_get(&comm.ref.context.staggered):
        priority = PRIORITY_DEFAULT
    for i in range(n):
        buffers[i].priority = priority


cdef inline void note_early_receives(Comm* comm, int64_t now_ns) noexcept nogil:
    # NCCL posts an operation's receives once the CPU has launched it, so a rank whose GPU is late
    # would seem to wait like the others. But it sends only what the GPU has made. So the monitor is
    # told that receives are early from the start of an operation until its first send. One starts
    # with a burst of requests, or when a comm that has already received in this burst starts again.
    cdef EngineRef* ref = comm.ref
    cdef bint starts_burst = ref.posted.sends == 0 and ref.posted.receives == 0
    ref.bursts += starts_burst
    if comm.kind == SEND_COMM:
        ref.group.early_from_ns = 0
        return
    if starts_burst or (comm.burst == ref.bursts and comm.flow.requests.first == NULL):
        ref.group.early_from_ns = ref.group.early_from_ns or now_ns + EARLY_AFTER_NS
    comm.burst = ref.bursts


cdef ncclResult_t post(Comm* comm, Buffer* buffers, int n, void** out) noexcept nogil:
    # Gives a send or a receive to the core. If the comm is full, `out` stays NULL and NCCL retries.
    cdef NetRequest* request = NULL
    cdef Fault fault
    cdef Engine* engine = comm.ref.engine
    cdef Core* core = engine_lock(engine)
    cdef int code = find_free_request(comm, True, &request, &fault)
    if request != NULL and comm.flow.state == FLOW_ENDED:
        # The caller cannot know whether the peer closed just before this call or just after, so
        # the error comes from `test` either way.
        request.core_request = NULL
        atomic_set(&request.state, REQUEST_FAILED)
        out[0] = request
    elif request != NULL:
        note_early_receives(comm, core.now_ns)
        count_and_prioritise(comm, buffers, n)
        if comm.kind == SEND_COMM:
            code = core_send(core, comm.flow, buffers, &request.core_request, &fault)
        else:
            code = core_recv(core, comm.flow, buffers, n, &request.core_request, &fault)
        if code != OK:
            posting_order_remove(&comm.ref.posted, comm.kind == SEND_COMM)
        else:
            request.n = n
            request.result = ncclSuccess
            request.core_request.context = request
            request.core_request.notify = on_done
            atomic_set(&request.state, REQUEST_PENDING)
            if request.core_request.done:
                core_dispatch(core)
            out[0] = request
    engine_unlock(engine)
    return ncclSuccess if code == OK else report_failure(comm, &fault)


cdef ncclResult_t make_buffer(
    Buffer* buffer, bint sending, void* data, size_t size, int tag, Mhandle* mhandle,
) noexcept nogil:
    # Host memory that `mhandle` does not cover, or that has none, is treated as unregistered.
    cdef const char* call = <const char*>"isend" if sending else <const char*>"irecv"
    if size > <size_t>INT32_MAX:
        return report_misuse(
            "%s was given %lld bytes, but test cannot report a size above %d", call,
            <long long>size, <int>INT32_MAX)
    if data == NULL and size > 0:
        return report_misuse("%s was given a NULL buffer of %zu bytes", call, size)
    memset(buffer, 0, sizeof(Buffer))
    buffer.data = <char*>data
    buffer.length = size
    buffer.tag = <uint32_t>tag
    buffer.region = mhandle
    if mhandle == NULL:
        return ncclSuccess
    cdef uint64_t room = mr_room(mhandle.mr, buffer.data) if mhandle.mr != NULL else 0
    if mhandle.on_gpu and size > room:
        if sending:
            return report_misuse(
                "isend was given %zu bytes of GPU memory at %p, which its mhandle does not cover",
                size, data)
        # NCCL may post more than the message will fill, and an empty one may point anywhere.
        buffer.length = room
    if buffer.length <= room:
        mr_describe(mhandle.mr, buffer)
    return ncclSuccess


cdef public ncclResult_t net_isend(
    void* sendComm, void* data, size_t size, int tag, void* mhandle, void* phandle, void** request,
) noexcept nogil:
    cdef Buffer buffer
    request[0] = NULL
    cdef ncclResult_t result = comm_validate(<Comm*>sendComm, SEND_COMM, "isend")
    if result == ncclSuccess:
        result = make_buffer(&buffer, True, data, size, tag, <Mhandle*>mhandle)
    if result == ncclSuccess:
        result = post(<Comm*>sendComm, &buffer, 1, request)
    return result


cdef public ncclResult_t net_irecv(
    void* recvComm, int n, void** data, size_t* sizes, int* tags, void** mhandles, void** phandles,
    void** request,
) noexcept nogil:
    # NCCL_NET_OPTIONAL_RECV_COMPLETION, which NCCL may preset in `request`, is ignored. Reporting a
    # receive done early would let a resent chunk land in a buffer that has been reused.
    cdef Buffer buffers[GROUP_MAX]
    cdef int i
    request[0] = NULL
    cdef ncclResult_t result = comm_validate(<Comm*>recvComm, RECV_COMM, "irecv")
    if result != ncclSuccess:
        return result
    if not 1 <= n <= GROUP_MAX:
        return report_misuse("irecv was given %d buffers; it takes 1 to %d", n, <int>GROUP_MAX)
    for i in range(n):
        result = make_buffer(
            &buffers[i], False, data[i], sizes[i], tags[i],
            <Mhandle*>mhandles[i] if mhandles != NULL else NULL)
        if result != ncclSuccess:
            return result
        buffers[i].place = place_in_order
    return post(<Comm*>recvComm, buffers, n, request)


cdef public ncclResult_t net_irecv_v8(
    void* recvComm, int n, void** data, int* sizes, int* tags, void** mhandles, void** request,
) noexcept nogil:
    cdef size_t wide_sizes[GROUP_MAX]
    cdef int i
    for i in range(min(n, <int>GROUP_MAX)):
        wide_sizes[i] = sizes[i]
    return net_irecv(recvComm, n, data, wide_sizes, tags, mhandles, NULL, request)


cdef public ncclResult_t net_iflush(
    void* recvComm, int n, void** data, int* sizes, void** mhandles, void** request,
) noexcept nogil:
    # Makes received data visible to the GPU. Here a NULL request means that the flush is complete,
    # not that NCCL should retry, so a flush is exempt from the limit on requests.
    cdef Comm* comm = <Comm*>recvComm
    cdef NetRequest* flush = NULL
    cdef Mhandle* mhandle
    cdef Mhandle* previous = NULL
    cdef Fault fault
    cdef int i, code = OK
    request[0] = NULL
    cdef ncclResult_t result = comm_validate(comm, RECV_COMM, "iflush")
    if result != ncclSuccess or mhandles == NULL:
        return result
    engine_lock(comm.ref.engine)
    for i in range(n):
        mhandle = <Mhandle*>mhandles[i]
        if sizes[i] == 0 or mhandle == NULL or mhandle == previous:
            continue
        if code == OK and mhandle.on_gpu and mhandle.mr != NULL:
            previous = mhandle
            code = find_free_request(comm, False, &flush, &fault) if flush == NULL else OK
            if code == OK:
                code = mr_flush(mhandle.mr, <char*>data[i], &flush.flush_ticket, &fault)
    if flush != NULL and code == OK:
        flush.n = 0
        flush.result = ncclSuccess
        atomic_set(&flush.state, REQUEST_FLUSHING)
        request[0] = flush
    if flush != NULL:
        engine_transmit(comm.ref.engine)
    engine_unlock(comm.ref.engine)
    return ncclSuccess if code == OK else report_fault("iflush", comm.ref.nic.name, &fault)


cdef ncclResult_t test_flush(NetRequest* flush, int* done) noexcept nogil:
    cdef Engine* engine = flush.comm.ref.engine
    engine_lock(engine)
    if engine.wire.flushed < flush.flush_ticket:
        engine_poll(engine)
    done[0] = engine.wire.flushed >= flush.flush_ticket
    cdef bint failed = not done[0] and engine.fault.code != OK
    engine_unlock(engine)
    # The engine's fault never changes once it is set, so it can be read without the lock.
    cdef ncclResult_t result = (
        report_fault("iflush", flush.comm.ref.nic.name, &engine.fault) if failed else ncclSuccess)
    if failed or done[0]:
        flush.result = result
        atomic_set(&flush.state, REQUEST_FREE)
    return result


cdef void make_progress(Engine* engine) noexcept nogil:
    # A thread that polls in a loop would win the lock back every time, so it yields to any that is
    # waiting for it. Whichever thread makes the next pass completes this one's requests too.
    if atomic_get(&engine.contenders) > 0:
        sched_yield()
        return
    engine_lock(engine)
    engine_poll(engine)
    engine_unlock(engine)


cdef ncclResult_t test_failed(NetRequest* request) noexcept nogil:
    # Logs why the request failed, and frees it.
    cdef Fault fault
    cdef Engine* engine = request.comm.ref.engine
    cdef Core* core = engine_lock(engine)
    if request.core_request == NULL:
        fault = request.comm.flow.fault
    else:
        core_explain(request.core_request, &fault)
        core_release(core, request.core_request)
    engine_unlock(engine)
    cdef ncclResult_t result = report_failure(request.comm, &fault)
    request.result = result
    atomic_set(&request.state, REQUEST_FREE)
    return result


cdef public ncclResult_t net_test(void* request, int* done, int* sizes) noexcept nogil:
    cdef NetRequest* tested = <NetRequest*>request
    cdef int i
    done[0] = 0
    if tested == NULL:
        return report_misuse("test was given a NULL request")
    cdef int64_t state = atomic_get(&tested.state)
    if state != REQUEST_DONE and comm_inherited(tested.comm):
        return comm_validate(tested.comm, ANY_COMM, "test")
    if state == REQUEST_FLUSHING:
        return test_flush(tested, done)
    if state == REQUEST_PENDING:
        make_progress(tested.comm.ref.engine)
        state = atomic_get(&tested.state)

    if state == REQUEST_DONE:
        if sizes != NULL:
            for i in range(tested.n):
                sizes[i] = tested.sizes[i]
        done[0] = 1
        atomic_set(&tested.state, REQUEST_FREE)
    elif state == REQUEST_FAILED:
        return test_failed(tested)
    elif state == REQUEST_FREE:
        return tested.result or report_misuse("test was given a request that had already finished")
    return ncclSuccess
