from libc.errno cimport EFAULT, EINVAL, ENOSYS, EOPNOTSUPP, EPROTONOSUPPORT, errno
from libc.stdint cimport uint32_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport free, malloc
from libc.string cimport strerror

from cext.base.fault cimport E_DEVICE, E_MEMORY, OK, Fault, fault_set
from cext.base.list cimport ListNode, list_append, list_first, list_next, list_pop, list_remove
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport atomic_set, pthread_mutex_lock, pthread_mutex_unlock
from cext.wire.direct.direct_state cimport Direct
from cext.wire.interface cimport Device, Registration, Span, Wire, sysfs_read
from cext.wire.verbs.verbs cimport (
    IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE, ibv_mr, verbs_fault)
from cext.wire.verbs.verbs_port cimport Port

cdef struct Pinned:
    ListNode link       # in direct.registrations
    ibv_mr* region  # NULL once revoked
    uint64_t address
    uint64_t length


cdef bint has_peer_memory() noexcept nogil:
    # nv_peer_mem, its non-cached variant, or nvidia-peermem
    cdef char version[32]
    return (
        sysfs_read(version, sizeof(version), "/sys/kernel/mm/memory_peers/nv_mem/version")
        or sysfs_read(version, sizeof(version), "/sys/kernel/mm/memory_peers/nv_mem_nc/version")
        or sysfs_read(version, sizeof(version), "/sys/module/nvidia_peermem/version"))


cdef bint takes_dmabufs(const Port* port) noexcept nogil:
    # A driver that does gets as far as rejecting the descriptor.
    if port.verbs.reg_dmabuf_mr == NULL:
        return False
    port.verbs.reg_dmabuf_mr(port.domain, 0, 0, 0, -1, 0)
    return errno != EOPNOTSUPP and errno != EPROTONOSUPPORT and errno != ENOSYS


cdef public void memory_probe(const Port* port, Device* device) noexcept nogil:
    # Soft-RoCE copies with the CPU.
    if not port.is_software:
        device.gpu_by_address = has_peer_memory()
        device.gpu_by_dmabuf = takes_dmabufs(port)


cdef ibv_mr* pin(const Direct* direct, const Span* span) noexcept nogil:
    cdef const Port* port = &direct.ud.port
    cdef uint64_t address = <uint64_t>span.address
    cdef int access = direct.relaxed_access
    if not span.read_only:
        # Only the flusher's queue pair allows reads, so no peer can make them.
        access |= IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ
    if span.dmabuf >= 0:
        return port.verbs.reg_dmabuf_mr(
            port.domain, span.dmabuf_offset, span.length, address, span.dmabuf, access)
    if direct.relaxed_access != 0:
        return port.verbs.reg_mr_iova2(port.domain, span.address, span.length, address, access)
    return port.verbs.reg_mr(port.domain, span.address, span.length, access)


cdef int explain(const Direct* direct, const Span* span, int error, Fault* fault) noexcept nogil:
    cdef const char* remedy = NULL
    cdef char action[96]
    snprintf(
        action, sizeof(action), "register %lu bytes of %s memory", <unsigned long>span.length,
        <const char*>"GPU" if span.on_gpu else <const char*>"host")
    if error == EFAULT or error == EINVAL or error == EOPNOTSUPP or error == EPROTONOSUPPORT:
        if span.dmabuf >= 0:
            remedy = "a DMA-BUF needs Linux 5.12, rdma-core 34 and NVIDIA's open kernel modules"
        elif span.on_gpu and not has_peer_memory():
            remedy = "load the nvidia-peermem module, and check that the memory is still allocated"
        elif span.on_gpu:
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


cdef public int memory_register(
    Wire* wire, const Span* span, Registration* registration, Fault* fault,
) noexcept nogil:
    cdef Direct* direct = <Direct*>wire
    if span.dmabuf >= 0 and direct.ud.port.verbs.reg_dmabuf_mr == NULL:
        return explain(direct, span, EOPNOTSUPP, fault)
    cdef Pinned* pinned = <Pinned*>malloc(sizeof(Pinned))
    if pinned == NULL:
        return fault_set(fault, E_MEMORY, "no memory for a registration")
    pinned.region = pin(direct, span)
    if pinned.region == NULL:
        explain(direct, span, errno, fault)
        free(pinned)
        return fault.code
    pinned.address = <uint64_t>span.address
    pinned.length = span.length
    registration.held = pinned
    registration.lkey = pinned.region.lkey
    registration.rkey = pinned.region.rkey
    pthread_mutex_lock(&direct.registry_lock)
    list_append(&direct.registrations, &pinned.link, pinned)
    pthread_mutex_unlock(&direct.registry_lock)
    if span.on_gpu and not span.read_only:
        atomic_set(&direct.flusher.wanted, 1)
    return OK


cdef void revoke(Direct* direct, Pinned* pinned) noexcept nogil:
    cdef int error = direct.ud.port.verbs.dereg_mr(pinned.region) if pinned.region != NULL else 0
    cdef Fault fault
    if error == 0:
        pinned.region = NULL
    else:
        verbs_fault(&fault, direct.ud.port.name, "deregister memory, which stays pinned", error)
        log_write(LOG_WARN, "%s", fault.text)


cdef void unpin(Direct* direct, Pinned* pinned) noexcept nogil:
    revoke(direct, pinned)
    free(pinned)


cdef public void memory_deregister(Wire* wire, Registration* registration) noexcept nogil:
    cdef Direct* direct = <Direct*>wire
    cdef Pinned* pinned = <Pinned*>registration.held
    if pinned == NULL:
        return
    registration.held = NULL
    pthread_mutex_lock(&direct.registry_lock)
    list_remove(&direct.registrations, &pinned.link)
    pthread_mutex_unlock(&direct.registry_lock)
    unpin(direct, pinned)


cdef public void memory_deregister_all(Direct* direct) noexcept nogil:
    while direct.registrations.first != NULL:
        unpin(direct, <Pinned*>list_pop(&direct.registrations))


cdef public void memory_revoke(Direct* direct) noexcept nogil:
    pthread_mutex_lock(&direct.registry_lock)
    cdef Pinned* pinned = <Pinned*>list_first(&direct.registrations)
    while pinned != NULL:
        revoke(direct, pinned)
        pinned = <Pinned*>list_next(&pinned.link)
    pthread_mutex_unlock(&direct.registry_lock)


cdef public bint memory_is_registered(
    Direct* direct, uint64_t address, uint32_t remote_key,
) noexcept nogil:
    pthread_mutex_lock(&direct.registry_lock)
    cdef Pinned* pinned = <Pinned*>list_first(&direct.registrations)
    while pinned != NULL and not (
            pinned.region.rkey == remote_key and address - pinned.address < pinned.length):
        pinned = <Pinned*>list_next(&pinned.link)
    pthread_mutex_unlock(&direct.registry_lock)
    return pinned != NULL
