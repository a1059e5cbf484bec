# Sends, receives and flushes.
#
# isend and irecv only queue. NCCL tests what it has posted straight away, and the pass made by that
# test puts its posts and small messages in one packet. Results are copied into slots as requests
# finish, so a test of a finished request takes no lock.

from libc.stdint cimport INT32_MAX, int64_t, uint32_t
from libc.stdlib cimport calloc
from libc.string cimport memset

from cext.base.fault cimport E_MEMORY, OK, Fault, fault_set
from cext.base.threads cimport atomic_get, atomic_set, sched_yield
from cext.core.api cimport (
    FLOW_ENDED, GROUP_MAX, Buffer, Core, Request, core_dispatch, core_explain, core_recv,
    core_release, core_send)
from cext.core.packet cimport PRIORITY_DEFAULT
from cext.engine.engine cimport Engine, engine_lock, engine_poll, engine_transmit, engine_unlock
from cext.engine.mr_cache cimport mr_flush
from cext.nccl.abi cimport NCCL_REQUESTS_MAX, NCCL_SUCCESS
from cext.nccl.net.net_context cimport (
    ROLE_CLOSED, ROLE_RECEIVING, ROLE_SENDING, SLOT_DONE, SLOT_FAILED, SLOT_FLUSHING, SLOT_FREE,
    SLOT_PENDING, Comm, Region, Slot, comm_check, comm_inherited)
from cext.nccl.net.net_memory cimport region_describe
from cext.nccl.net.net_report cimport report_fault, report_misuse
from cext.nccl.net.ordered_copy cimport place_in_order
from cext.nccl.net.posting_order cimport lineup_join, lineup_leave


cdef int slot_find(Comm* comm, bint limited, Slot** out, Fault* fault) noexcept nogil:
    # If `limited`, leaves `out` NULL when the comm has as many requests as it may.
    cdef int limit = NCCL_REQUESTS_MAX * (GROUP_MAX if comm.role == ROLE_SENDING else 1)
    cdef Slot* slot = comm.slots
    cdef int _
    for _ in range(comm.slot_count):
        slot = slot.next
        if atomic_get(&slot.state) == SLOT_FREE:
            comm.slots = slot
            out[0] = slot
            return OK
    if limited and comm.slot_count >= limit:
        return OK
    slot = <Slot*>calloc(1, sizeof(Slot))
    if slot == NULL:
        return fault_set(fault, E_MEMORY, "out of memory; raise this process's memory limit")
    slot.comm = comm
    slot.next = slot
    if comm.slots != NULL:
        slot.next = comm.slots.next
        comm.slots.next = slot
    comm.slots = slot
    comm.slot_count += 1
    out[0] = slot
    return OK


cdef void finish(Core* core, Request* request) noexcept nogil:
    cdef Slot* slot = <Slot*>request.context
    cdef Request* member = request
    cdef int i
    lineup_leave(&slot.comm.port.lineup, slot.comm.role == ROLE_SENDING)
    if request.status != OK:
        atomic_set(&slot.state, SLOT_FAILED)
        return
    for i in range(slot.count):
        slot.sizes[i] = <int>member.size
        member = member.next_in_group
    core_release(core, request)
    atomic_set(&slot.state, SLOT_DONE)


cdef int report_failure(const Comm* comm, const Fault* fault) noexcept nogil:
    if comm.role == ROLE_SENDING:
        return report_fault("send", comm.port.nic.name, fault)
    return report_fault("receive", comm.port.nic.name, fault)


cdef void line_up(Comm* comm, Buffer* buffers, int count) noexcept nogil:
    cdef int priority = lineup_join(&comm.port.lineup, comm.role == ROLE_SENDING)
    cdef int i
    if comm.port.context == NULL or not atomic_get(&comm.port.context.staggered):
        priority = PRIORITY_DEFAULT
    for i in range(count):
        buffers[i].priority = priority


cdef int submit(Comm* comm, Buffer* buffers, int count, void** out) noexcept nogil:
    cdef Slot* slot = NULL
    cdef Fault fault
    cdef Engine* engine = comm.port.engine
    cdef Core* core = engine_lock(engine)
    cdef int code = slot_find(comm, True, &slot, &fault)
    if slot != NULL and comm.flow.state == FLOW_ENDED:
        # The caller cannot know whether the peer closed just before this call or just after, so
        # the error comes from `test` either way.
        slot.request = NULL
        atomic_set(&slot.state, SLOT_FAILED)
        out[0] = slot
        engine_unlock(engine)
        return NCCL_SUCCESS
    if slot != NULL:
        line_up(comm, buffers, count)
        if comm.role == ROLE_SENDING:
            code = core_send(core, comm.flow, buffers, &slot.request, &fault)
        else:
            code = core_recv(core, comm.flow, buffers, count, &slot.request, &fault)
        if code != OK:
            lineup_leave(&comm.port.lineup, comm.role == ROLE_SENDING)
    if slot != NULL and code == OK:
        slot.count = count
        slot.result = NCCL_SUCCESS
        slot.request.context = slot
        slot.request.notify = finish
        atomic_set(&slot.state, SLOT_PENDING)
        if slot.request.done:
            core_dispatch(core)
        out[0] = slot
    engine_unlock(engine)
    return NCCL_SUCCESS if code == OK else report_failure(comm, &fault)


cdef int describe(
    Buffer* buffer, bint sending, void* data, size_t size, int tag, void* region,
) noexcept nogil:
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
    return region_describe(<Region*>region, buffer, sending)


cdef public int net_send(
    void* opaque, void* data, size_t size, int tag, void* region, void** out,
) noexcept nogil:
    cdef Buffer buffer
    out[0] = NULL
    cdef int result = comm_check(<Comm*>opaque, ROLE_SENDING, "isend")
    if result == NCCL_SUCCESS:
        result = describe(&buffer, True, data, size, tag, region)
    if result == NCCL_SUCCESS:
        result = submit(<Comm*>opaque, &buffer, 1, out)
    return result


cdef public int net_receive(
    void* opaque, int count, void** data, size_t* sizes, int* tags, void** regions, void** out,
) noexcept nogil:
    # NCCL's hint that completion is optional is ignored: reporting a receive done early would let
    # a resent chunk land in a buffer that has been reused.
    cdef Buffer buffers[GROUP_MAX]
    cdef int i
    out[0] = NULL
    cdef int result = comm_check(<Comm*>opaque, ROLE_RECEIVING, "irecv")
    if result != NCCL_SUCCESS:
        return result
    if not 1 <= count <= GROUP_MAX:
        return report_misuse("irecv was given %d buffers; it takes 1 to %d", count, <int>GROUP_MAX)
    for i in range(count):
        result = describe(
            &buffers[i], False, data[i], sizes[i], tags[i],
            regions[i] if regions != NULL else NULL)
        if result != NCCL_SUCCESS:
            return result
        buffers[i].place = place_in_order
    return submit(<Comm*>opaque, buffers, count, out)


cdef public int net_receive_v8(
    void* opaque, int count, void** data, int* sizes, int* tags, void** regions, void** out,
) noexcept nogil:
    cdef size_t wide[GROUP_MAX]
    cdef int i
    for i in range(min(count, <int>GROUP_MAX)):
        wide[i] = sizes[i]
    return net_receive(opaque, count, data, wide, tags, regions, out)


cdef public int net_flush(
    void* opaque, int count, void** data, int* sizes, void** regions, void** out,
) noexcept nogil:
    # A NULL request says that the flush is complete, so there is no asking NCCL to try again.
    cdef Comm* comm = <Comm*>opaque
    cdef Slot* slot = NULL
    cdef Region* region
    cdef Region* previous = NULL
    cdef Fault fault
    cdef int i, code = OK
    out[0] = NULL
    cdef int result = comm_check(comm, ROLE_RECEIVING, "iflush")
    if result != NCCL_SUCCESS or regions == NULL:
        return result
    engine_lock(comm.port.engine)
    for i in range(count):
        region = <Region*>regions[i]
        if sizes[i] == 0 or region == NULL or region == previous:
            continue
        if code == OK and region.on_gpu and region.pin != NULL:
            previous = region
            code = slot_find(comm, False, &slot, &fault) if slot == NULL else OK
            if code == OK:
                code = mr_flush(region.pin, <char*>data[i], &slot.ticket, &fault)
    if slot != NULL and code == OK:
        slot.count = 0
        slot.result = NCCL_SUCCESS
        atomic_set(&slot.state, SLOT_FLUSHING)
        out[0] = slot
    if slot != NULL:
        engine_transmit(comm.port.engine)
    engine_unlock(comm.port.engine)
    return NCCL_SUCCESS if code == OK else report_fault("iflush", comm.port.nic.name, &fault)


cdef int test_flush(Slot* slot, int* done) noexcept nogil:
    cdef Engine* engine = slot.comm.port.engine
    engine_lock(engine)
    if engine.wire.flushed < slot.ticket:
        engine_poll(engine)
    done[0] = engine.wire.flushed >= slot.ticket
    cdef bint failed = not done[0] and engine.fault.code != OK
    engine_unlock(engine)
    # The engine's fault never changes once it is set.
    cdef int result = (
        report_fault("iflush", slot.comm.port.nic.name, &engine.fault) if failed else NCCL_SUCCESS)
    if failed or done[0]:
        slot.result = result
        atomic_set(&slot.state, SLOT_FREE)
    return result


cdef void drive(Engine* engine) noexcept nogil:
    # A thread that polls in a loop would win the lock back every time, so it stands aside for any
    # that is waiting. Whichever thread makes the next pass finishes this one's requests too.
    if atomic_get(&engine.contenders) > 0:
        sched_yield()
        return
    engine_lock(engine)
    engine_poll(engine)
    engine_unlock(engine)


cdef int explain(Slot* slot) noexcept nogil:
    cdef Fault fault
    cdef Engine* engine = slot.comm.port.engine
    cdef Core* core = engine_lock(engine)
    if slot.request == NULL:
        fault = slot.comm.flow.fault
    else:
        core_explain(slot.request, &fault)
        core_release(core, slot.request)
    engine_unlock(engine)
    cdef int result = report_failure(slot.comm, &fault)
    slot.result = result
    atomic_set(&slot.state, SLOT_FREE)
    return result


cdef public int net_test(void* request, int* done, int* sizes) noexcept nogil:
    cdef Slot* slot = <Slot*>request
    cdef int i
    done[0] = 0
    if slot == NULL:
        return report_misuse("test was given a NULL request")
    cdef int64_t state = atomic_get(&slot.state)
    if state != SLOT_DONE and comm_inherited(slot.comm):
        return comm_check(slot.comm, ROLE_CLOSED, "test")
    if state == SLOT_FLUSHING:
        return test_flush(slot, done)
    if state == SLOT_PENDING:
        drive(slot.comm.port.engine)
        state = atomic_get(&slot.state)

    if state == SLOT_DONE:
        if sizes != NULL:
            for i in range(slot.count):
                sizes[i] = slot.sizes[i]
        done[0] = 1
        atomic_set(&slot.state, SLOT_FREE)
    elif state == SLOT_FAILED:
        return explain(slot)
    elif state == SLOT_FREE:
        return slot.result or report_misuse("test was given a request that had already finished")
    return NCCL_SUCCESS
