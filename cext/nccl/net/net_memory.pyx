# regMr, regMrDmaBuf and deregMr.

from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from cext.base.fault cimport OK, Fault
from cext.base.list cimport list_append, list_remove
from cext.core.api cimport core_deregister
from cext.engine.engine cimport Engine, engine_lock, engine_quiesce, engine_unlock
from cext.engine.mr_cache cimport engine_reaches_memory, mr_acquire
from cext.nccl.abi cimport NCCL_PTR_CUDA, NCCL_PTR_HOST, ncclResult_t, ncclSuccess
from cext.nccl.net.net_context cimport (
    ANY_COMM, Comm, Mhandle, comm_inherited, comm_validate, mhandle_free)
from cext.nccl.net.net_devices cimport Nic
from cext.nccl.net.net_report cimport report_fault, report_misuse, report_no_memory
from cext.wire.interface cimport MemoryRange


cdef ncclResult_t validate_type(
    const Comm* comm, const char* call, int type, int fd,
) noexcept nogil:
    # Refuses memory that getProperties did not offer. `fd` is -1 for regMr.
    cdef const Nic* nic = comm.ref.nic
    if type != NCCL_PTR_HOST and type != NCCL_PTR_CUDA:
        return report_misuse("%s on %s was given memory of unknown type %d", call, nic.name, type)
    if type == NCCL_PTR_HOST and fd < 0:
        return ncclSuccess
    if not engine_reaches_memory(comm.ref.engine):
        return report_misuse(
            "%s on %s was given memory of type %d, but only host memory is supported on this wire; "
            "use UCCL_PY_WIRE=direct, or remove any gdr setting from NCCL_TOPO_FILE", call,
            nic.name, type)
    if fd >= 0 and not nic.device.gpu_by_dmabuf:
        return report_misuse(
            "%s: %s cannot register a DMA-BUF; set NCCL_DMABUF_ENABLE=0", call, nic.name)
    if fd < 0 and not nic.device.gpu_by_address:
        return report_misuse(
            "%s: %s cannot register GPU memory by its address; load the nvidia-peermem module, or "
            "set NCCL_NET_GDR_LEVEL=LOC", call, nic.name)
    return ncclSuccess


cdef public ncclResult_t net_regMrDmaBuf(
    void* anyComm, void* data, size_t size, int type, uint64_t offset, int fd, void** mhandle,
) noexcept nogil:
    cdef Comm* comm = <Comm*>anyComm
    cdef const char* call = <const char*>"regMr" if fd < 0 else <const char*>"regMrDmaBuf"
    cdef MemoryRange memory
    cdef Fault fault
    mhandle[0] = NULL
    cdef ncclResult_t result = comm_validate(comm, ANY_COMM, call)
    if result == ncclSuccess:
        result = validate_type(comm, call, type, fd)
    if result != ncclSuccess:
        return result
    cdef Engine* engine = comm.ref.engine
    cdef Mhandle* made = <Mhandle*>calloc(1, sizeof(Mhandle))
    if made == NULL:
        return report_no_memory(call)
    made.comm = comm
    made.on_gpu = type == NCCL_PTR_CUDA
    memset(&memory, 0, sizeof(memory))
    memory.address = <char*>data
    memory.length = size
    memory.on_gpu = made.on_gpu
    memory.dmabuf = fd
    memory.dmabuf_offset = offset
    if (size != 0 and engine_reaches_memory(engine)
            and mr_acquire(engine, &memory, 0, &made.mr, &fault) != OK):
        free(made)
        return report_fault(call, comm.ref.nic.name, &fault)
    engine_lock(engine)
    list_append(&comm.mhandles, &made.in_comm, made)
    engine_unlock(engine)
    mhandle[0] = made
    return ncclSuccess


cdef public ncclResult_t net_regMr(
    void* anyComm, void* data, size_t size, int type, void** mhandle,
) noexcept nogil:
    return net_regMrDmaBuf(anyComm, data, size, type, 0, -1, mhandle)


cdef public ncclResult_t net_deregMr(void* anyComm, void* mhandle) noexcept nogil:
    cdef Mhandle* old = <Mhandle*>mhandle
    if anyComm == NULL or old == NULL or comm_inherited(old.comm):
        return ncclSuccess
    # NCCL may unmap the memory as soon as this returns. The CPU touches it only under the engine's
    # lock, but the NIC can until the QPs of the stopped requests are closed, which this waits for.
    cdef Engine* engine = old.comm.ref.engine
    engine_quiesce(engine, core_deregister(engine_lock(engine), old))
    list_remove(&old.comm.mhandles, &old.in_comm)
    engine_unlock(engine)
    mhandle_free(old)
    return ncclSuccess
