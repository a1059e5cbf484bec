from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from cext.base.fault cimport OK, Fault
from cext.base.list cimport list_append, list_remove
from cext.core.api cimport Buffer, core_deregister
from cext.engine.engine cimport Engine, engine_lock, engine_quiesce, engine_unlock
from cext.engine.mr_cache cimport (
    engine_reaches_memory, mr_acquire, mr_describe, mr_release, mr_room)
from cext.nccl.abi cimport NCCL_POINTER_CUDA, NCCL_POINTER_HOST, NCCL_SUCCESS
from cext.nccl.net.net_context cimport ROLE_CLOSED, Comm, Region, comm_check, comm_inherited
from cext.nccl.net.net_devices cimport Nic
from cext.nccl.net.net_report cimport report_fault, report_misuse, report_no_memory
from cext.wire.interface cimport Span


cdef int check_kind(const Comm* comm, const char* call, int kind, int dmabuf) noexcept nogil:
    cdef const Nic* nic = comm.port.nic
    if kind != NCCL_POINTER_HOST and kind != NCCL_POINTER_CUDA:
        return report_misuse("%s on %s was given memory of unknown type %d", call, nic.name, kind)
    if kind == NCCL_POINTER_HOST and dmabuf < 0:
        return NCCL_SUCCESS
    if not engine_reaches_memory(comm.port.engine):
        return report_misuse(
            "%s on %s was given memory of type %d, but only host memory is supported on this wire; "
            "use UCCL_PY_WIRE=direct, or remove any gdr setting from NCCL_TOPO_FILE", call,
            nic.name, kind)
    if dmabuf >= 0 and not nic.device.gpu_by_dmabuf:
        return report_misuse(
            "%s: %s cannot register a DMA-BUF; set NCCL_DMABUF_ENABLE=0", call, nic.name)
    if dmabuf < 0 and not nic.device.gpu_by_address:
        return report_misuse(
            "%s: %s cannot register GPU memory by its address; load the nvidia-peermem module, or "
            "set NCCL_NET_GDR_LEVEL=LOC", call, nic.name)
    return NCCL_SUCCESS


cdef public int net_register_dmabuf(
    void* opaque, void* data, size_t size, int kind, uint64_t offset, int dmabuf, void** out,
) noexcept nogil:
    cdef Comm* comm = <Comm*>opaque
    cdef const char* call = <const char*>"regMr" if dmabuf < 0 else <const char*>"regMrDmaBuf"
    cdef Span span
    cdef Fault fault
    out[0] = NULL
    cdef int result = comm_check(comm, ROLE_CLOSED, call)
    if result == NCCL_SUCCESS:
        result = check_kind(comm, call, kind, dmabuf)
    if result != NCCL_SUCCESS:
        return result
    cdef Engine* engine = comm.port.engine
    cdef Region* region = <Region*>calloc(1, sizeof(Region))
    if region == NULL:
        return report_no_memory(call)
    region.comm = comm
    region.on_gpu = kind == NCCL_POINTER_CUDA
    memset(&span, 0, sizeof(span))
    span.address = <char*>data
    span.length = size
    span.on_gpu = region.on_gpu
    span.dmabuf = dmabuf
    span.dmabuf_offset = offset
    if (size != 0 and engine_reaches_memory(engine)
            and mr_acquire(engine, &span, 0, &region.pin, &fault) != OK):
        free(region)
        return report_fault(call, comm.port.nic.name, &fault)
    engine_lock(engine)
    list_append(&comm.regions, &region.link, region)
    engine_unlock(engine)
    out[0] = region
    return NCCL_SUCCESS


cdef public int net_register(
    void* opaque, void* data, size_t size, int kind, void** out,
) noexcept nogil:
    return net_register_dmabuf(opaque, data, size, kind, 0, -1, out)


cdef public int net_deregister(void* opaque, void* handle) noexcept nogil:
    cdef Region* region = <Region*>handle
    if opaque == NULL or region == NULL or comm_inherited(region.comm):
        return NCCL_SUCCESS
    # The CPU uses memory only under the engine's lock, and the NIC until its queue pairs close.
    cdef Engine* engine = region.comm.port.engine
    engine_quiesce(engine, core_deregister(engine_lock(engine), region))
    list_remove(&region.comm.regions, &region.link)
    engine_unlock(engine)
    region_free(region)
    return NCCL_SUCCESS


cdef public void region_free(Region* region) noexcept nogil:
    mr_release(region.pin)
    free(region)


cdef public int region_describe(Region* region, Buffer* buffer, bint sending) noexcept nogil:
    buffer.region = region
    if region == NULL:
        return NCCL_SUCCESS
    cdef uint64_t room = mr_room(region.pin, buffer.data) if region.pin != NULL else 0
    if region.on_gpu and buffer.length > room:
        if sending:
            return report_misuse(
                "isend was given %llu bytes of GPU memory at %p, which its mhandle does not cover",
                <unsigned long long>buffer.length, buffer.data)
        # NCCL may post more than the message will fill, and an empty one may point anywhere.
        buffer.length = room
    if buffer.length <= room:
        mr_describe(region.pin, buffer)
    return NCCL_SUCCESS
