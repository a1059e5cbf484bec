# Registrations, sends and receives.
#
# isend and irecv only queue. NCCL tests what it has posted straight away, and the pass made by that
# test puts its posts and small messages in one packet. Results are copied into slots as requests
# finish, so a test of a finished request takes no lock.

from libc.stdint cimport INT32_MAX, int64_t, uint32_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from cext.core.api cimport (
    core_deregister, core_dispatch, core_explain, core_recv, core_release, core_send)
from cext.core.fault cimport E_MEMORY, OK, Fault, fault_set
from cext.core.links cimport list_append, list_remove
from cext.core.state cimport GROUP_MAX, Buffer, Core, Request
from cext.nccl.abi cimport NCCL_POINTER_HOST, NCCL_REQUESTS_MAX, NCCL_SUCCESS
from cext.nccl.net_context cimport (
    ROLE_CLOSED, ROLE_RECEIVING, ROLE_SENDING, SLOT_DONE, SLOT_FAILED, SLOT_FREE, SLOT_PENDING,
    Comm, Region, Slot, comm_check, comm_inherited)
from cext.nccl.net_report cimport report_fault, report_misuse, report_no_memory
from cext.nccl.ordered_copy cimport place_in_order
from cext.runtime.engine cimport Engine, engine_lock, engine_poll, engine_unlock
from cext.system.threads cimport atomic_get, atomic_set, sched_yield


cdef public int net_register(
    void* opaque, void* data, size_t size, int kind, void** out,
) noexcept nogil:
    cdef Comm* comm = <Comm*>opaque
    out[0] = NULL
    cdef int result = comm_check(comm, ROLE_CLOSED, "regMr")
    if result != NCCL_SUCCESS:
        return result
    if kind != NCCL_POINTER_HOST:
        return report_misuse(
            "regMr on %s was given memory of type %d, but only host memory is supported; remove "
            "any gdr setting from NCCL_TOPO_FILE", comm.port.nic.name, kind)
    cdef Region* region = <Region*>calloc(1, sizeof(Region))
    if region == NULL:
        return report_no_memory("regMr")
    region.comm = comm
    engine_lock(comm.port.engine)
    list_append(&comm.regions, &region.link, region)
    engine_unlock(comm.port.engine, False)
    out[0] = region
    return NCCL_SUCCESS


cdef public int net_deregister(void* opaque, void* handle) noexcept nogil:
    cdef Region* region = <Region*>handle
    if opaque == NULL or region == NULL or comm_inherited(region.comm):
        return NCCL_SUCCESS
    # Memory is read and written only under the engine's lock, so none is in use once this has it.
    cdef Engine* engine = region.comm.port.engine
    core_deregister(engine_lock(engine), region)
    list_remove(&region.comm.regions, &region.link)
    engine_unlock(engine, False)
    free(region)
    return NCCL_SUCCESS


cdef int slot_find(Comm* comm, Slot** out, Fault* fault) noexcept nogil:
    # Leaves `out` NULL if the comm has as many requests as it may.
    cdef Slot* slot = comm.slots
    cdef int _
    for _ in range(comm.slot_count):
        slot = slot.next
        if atomic_get(&slot.state) == SLOT_FREE:
            comm.slots = slot
            out[0] = slot
            return OK
    if comm.slot_count == NCCL_REQUESTS_MAX * (GROUP_MAX if comm.role == ROLE_SENDING else 1):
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


cdef int submit(Comm* comm, const Buffer* buffers, int count, void** out) noexcept nogil:
    cdef Slot* slot = NULL
    cdef Fault fault
    cdef Engine* engine = comm.port.engine
    cdef Core* core = engine_lock(engine)
    cdef int code = slot_find(comm, &slot, &fault)
    if slot != NULL:
        if comm.role == ROLE_SENDING:
            code = core_send(core, comm.flow, buffers, &slot.request, &fault)
        else:
            code = core_recv(core, comm.flow, buffers, count, &slot.request, &fault)
    if slot != NULL and code == OK:
        slot.count = count
        slot.result = NCCL_SUCCESS
        slot.request.context = slot
        slot.request.notify = finish
        atomic_set(&slot.state, SLOT_PENDING)
        if slot.request.done:
            core_dispatch(core)
        out[0] = slot
    engine_unlock(engine, False)
    return NCCL_SUCCESS if code == OK else report_failure(comm, &fault)


cdef int describe(
    Buffer* buffer, const char* call, void* data, size_t size, int tag, void* region,
) noexcept nogil:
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
    buffer.region = region
    return NCCL_SUCCESS


cdef public int net_send(
    void* opaque, void* data, size_t size, int tag, void* region, void** out,
) noexcept nogil:
    cdef Buffer buffer
    out[0] = NULL
    cdef int result = comm_check(<Comm*>opaque, ROLE_SENDING, "isend")
    if result == NCCL_SUCCESS:
        result = describe(&buffer, "isend", data, size, tag, region)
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
            &buffers[i], "irecv", data[i], sizes[i], tags[i],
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


cdef void drive(Engine* engine) noexcept nogil:
    # A thread that polls in a loop would win the lock back every time, so it stands aside for any
    # that is waiting. Whichever thread makes the next pass finishes this one's requests too.
    if atomic_get(&engine.contenders) > 0:
        sched_yield()
        return
    engine_lock(engine)
    engine_poll(engine)
    engine_unlock(engine, False)


cdef int explain(Slot* slot) noexcept nogil:
    cdef Fault fault
    cdef Engine* engine = slot.comm.port.engine
    cdef Core* core = engine_lock(engine)
    core_explain(slot.request, &fault)
    core_release(core, slot.request)
    engine_unlock(engine, False)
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
