from libc.errno cimport EFAULT, EINVAL, ENOSYS, EOPNOTSUPP, EPROTONOSUPPORT, errno
from libc.stdio cimport snprintf
from libc.stdlib cimport free, malloc
from libc.string cimport strerror

from cext.base.fault cimport E_DEVICE, E_MEMORY, OK, fault_set
from cext.base.list cimport ListNode, list_append, list_first, list_next, list_pop, list_remove
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport atomic_set, pthread_mutex_lock, pthread_mutex_unlock
from cext.wire.interface cimport sysfs_read
from cext.wire.verbs.verbs cimport (
    IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE, ibv_mr, ibv_port_attr,
    verbs_fault)

cdef struct UserMr:
    ListNode node       # in Direct.mrs
    ibv_mr* mr          # NULL once revoked
    uint64_t address
    uint64_t length


cdef bint has_peer_memory() noexcept nogil:
    # Whether nv_peer_mem, its non-cached variant, or nvidia-peermem is loaded.
    cdef char version[32]
    return (
        sysfs_read(version, sizeof(version), "/sys/kernel/mm/memory_peers/nv_mem/version")
        or sysfs_read(version, sizeof(version), "/sys/kernel/mm/memory_peers/nv_mem_nc/version")
        or sysfs_read(version, sizeof(version), "/sys/module/nvidia_peermem/version"))


cdef bint supports_dmabuf(const Port* port) noexcept nogil:
    # A driver that supports DMA-BUFs gets as far as rejecting this invalid descriptor.
    if port.verbs.reg_dmabuf_mr == NULL:
        return False
    port.verbs.reg_dmabuf_mr(port.pd, 0, 0, 0, -1, 0)
    return errno != EOPNOTSUPP and errno != EPROTONOSUPPORT and errno != ENOSYS


cdef public void direct_detect_gpudirect(const Port* port, Device* device) noexcept nogil:
    # Soft-RoCE copies with the CPU, which cannot reach GPU memory.
    if not port.is_software:
        device.gpu_by_address = has_peer_memory()
        device.gpu_by_dmabuf = supports_dmabuf(port)


cdef bint is_gone(const Port* port) noexcept nogil:
    # Whether the device has been removed. The kernel has then unpinned all its memory, and the
    # control thread is about to end the wire, if it has not yet.
    cdef ibv_port_attr attr
    return port.verbs.query_port(port.context, port.number, &attr) != 0


cdef ibv_mr* reg_mr(const Direct* direct, const MemoryRange* memory) noexcept nogil:
    cdef const Port* port = &direct.ud.port
    cdef uint64_t address = <uint64_t>memory.address
    cdef int access = direct.relaxed_access
    if not memory.read_only:
        # Only the flusher's QP allows remote reads, so no peer can make them.
        access |= IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ
    if memory.dmabuf >= 0:
        return port.verbs.reg_dmabuf_mr(
            port.pd, memory.dmabuf_offset, memory.length, address, memory.dmabuf, access)
    if direct.relaxed_access != 0:
        return port.verbs.reg_mr_iova2(port.pd, memory.address, memory.length, address, access)
    return port.verbs.reg_mr(port.pd, memory.address, memory.length, access)


cdef int explain_failure(
    const Direct* direct, const MemoryRange* memory, int error, Fault* fault,
) noexcept nogil:
    cdef const char* remedy = NULL
    cdef char action[96]
    snprintf(
        action, sizeof(action), "register %lu bytes of %s memory", <unsigned long>memory.length,
        <const char*>"GPU" if memory.on_gpu else <const char*>"host")
    if error == EFAULT or error == EINVAL or error == EOPNOTSUPP or error == EPROTONOSUPPORT:
        if memory.dmabuf >= 0:
            remedy = "a DMA-BUF needs Linux 5.12, rdma-core 34 and NVIDIA's open kernel modules"
        elif memory.on_gpu and not has_peer_memory():
            remedy = "load the nvidia-peermem module, and check that the memory is still allocated"
        elif memory.on_gpu:
            remedy = (
                "nvidia-peermem takes only memory that is still allocated, and lies within one "
                "mapping, which PyTorch's expandable segments may not")
        elif error == EFAULT:
            remedy = "it must be mapped, and writable if it is to be received into"
    if remedy == NULL:
        return verbs_fault(fault, direct.ud.port.name, action, error)
    return fault_set(
        fault, E_DEVICE, "%s: cannot %s (%s); %s", direct.ud.port.name, action, strerror(error),
        remedy)


cdef public int direct_register(
    Wire* wire, const MemoryRange* memory, Registration* registration, Fault* fault,
) noexcept nogil:
    cdef Direct* direct = <Direct*>wire
    if memory.dmabuf >= 0 and direct.ud.port.verbs.reg_dmabuf_mr == NULL:
        return explain_failure(direct, memory, EOPNOTSUPP, fault)
    cdef UserMr* record = <UserMr*>malloc(sizeof(UserMr))
    if record == NULL:
        return fault_set(fault, E_MEMORY, "no memory for a registration")
    record.mr = reg_mr(direct, memory)
    if record.mr == NULL:
        explain_failure(direct, memory, errno, fault)
        free(record)
        return OK if wire.siblings != NULL and is_gone(&direct.ud.port) else fault.code
    record.address = <uint64_t>memory.address
    record.length = memory.length
    registration.mrs[wire.port] = record
    registration.lkeys[wire.port] = record.mr.lkey
    registration.rkeys[wire.port] = record.mr.rkey
    pthread_mutex_lock(&direct.mrs_lock)
    list_append(&direct.mrs, &record.node, record)
    pthread_mutex_unlock(&direct.mrs_lock)
    if memory.on_gpu and not memory.read_only and not wire.is_spare:
        atomic_set(&direct.flusher.wanted, 1)
    return OK


cdef void dereg_mr(Direct* direct, UserMr* record) noexcept nogil:
    cdef int error = direct.ud.port.verbs.dereg_mr(record.mr) if record.mr != NULL else 0
    cdef Fault fault
    if error == 0 or is_gone(&direct.ud.port):
        record.mr = NULL
    else:
        verbs_fault(&fault, direct.ud.port.name, "deregister memory, which stays pinned", error)
        log_write(LOG_WARN, "%s", fault.text)


cdef void free_record(Direct* direct, UserMr* record) noexcept nogil:
    dereg_mr(direct, record)
    free(record)


cdef public void direct_deregister(Wire* wire, Registration* registration) noexcept nogil:
    cdef Direct* direct = <Direct*>wire
    cdef UserMr* record = <UserMr*>registration.mrs[wire.port]
    if record == NULL:
        return
    registration.mrs[wire.port] = NULL
    pthread_mutex_lock(&direct.mrs_lock)
    list_remove(&direct.mrs, &record.node)
    pthread_mutex_unlock(&direct.mrs_lock)
    free_record(direct, record)


cdef public void direct_deregister_all(Direct* direct) noexcept nogil:
    while direct.mrs.first != NULL:
        free_record(direct, <UserMr*>list_pop(&direct.mrs))


cdef public void direct_revoke_mrs(Direct* direct) noexcept nogil:
    pthread_mutex_lock(&direct.mrs_lock)
    cdef UserMr* record = <UserMr*>list_first(&direct.mrs)
    while record != NULL:
        dereg_mr(direct, record)
        record = <UserMr*>list_next(&record.node)
    pthread_mutex_unlock(&direct.mrs_lock)


cdef public bint direct_is_registered(
    Direct* direct, uint64_t address, uint32_t rkey,
) noexcept nogil:
    pthread_mutex_lock(&direct.mrs_lock)
    cdef UserMr* record = <UserMr*>list_first(&direct.mrs)
    while record != NULL and not (
            record.mr.rkey == rkey and address - record.address < record.length):
        record = <UserMr*>list_next(&record.node)
    pthread_mutex_unlock(&direct.mrs_lock)
    return record != NULL
