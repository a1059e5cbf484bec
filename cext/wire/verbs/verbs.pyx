from libc.errno cimport EACCES, ENOMEM, EPERM
from libc.stdint cimport UINT64_MAX, uint32_t, uint64_t
from libc.stdio cimport snprintf
from libc.string cimport memset, strerror, strstr
from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen, dlsym
from posix.resource cimport RLIM_INFINITY, getrlimit, rlimit

from cext.base.fault cimport E_DEVICE, Fault, fault_set
from cext.base.threads cimport pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock
from cext.wire.interface cimport sysfs_read

cdef extern from "<sys/resource.h>":
    enum:
        RLIMIT_MEMLOCK

cdef extern from "<linux/capability.h>":
    enum:
        CAP_IPC_LOCK
        _LINUX_CAPABILITY_VERSION_3
    struct CapabilityQuery "__user_cap_header_struct":
        uint32_t version
    struct Capabilities "__user_cap_data_struct":
        uint32_t effective

cdef extern from "<sys/syscall.h>" nogil:
    enum:
        SYS_capget
    long syscall(long, ...)

cdef struct Binder:
    void* library
    const char* missing

cdef pthread_mutex_t loading
cdef bint loaded
cdef Verbs table


cdef void bind(Binder* binder, void* slot, const char* name) noexcept nogil:
    cdef void* function = dlsym(binder.library, name)
    (<void**>slot)[0] = function
    if function == NULL:
        binder.missing = name


cdef void bind_all(Binder* binder) noexcept nogil:
    bind(binder, &table.fork_init, "ibv_fork_init")
    bind(binder, &table.get_device_list, "ibv_get_device_list")
    bind(binder, &table.free_device_list, "ibv_free_device_list")
    bind(binder, &table.open_device, "ibv_open_device")
    bind(binder, &table.close_device, "ibv_close_device")
    bind(binder, &table.query_device, "ibv_query_device")
    bind(binder, &table.query_port, "ibv_query_port")
    bind(binder, &table.query_gid, "ibv_query_gid")
    bind(binder, &table.query_pkey, "ibv_query_pkey")
    bind(binder, &table.get_async_event, "ibv_get_async_event")
    bind(binder, &table.ack_async_event, "ibv_ack_async_event")
    bind(binder, &table.alloc_pd, "ibv_alloc_pd")
    bind(binder, &table.dealloc_pd, "ibv_dealloc_pd")
    bind(binder, &table.reg_mr, "ibv_reg_mr")
    bind(binder, &table.dereg_mr, "ibv_dereg_mr")
    bind(binder, &table.create_comp_channel, "ibv_create_comp_channel")
    bind(binder, &table.destroy_comp_channel, "ibv_destroy_comp_channel")
    bind(binder, &table.create_cq, "ibv_create_cq")
    bind(binder, &table.destroy_cq, "ibv_destroy_cq")
    bind(binder, &table.get_cq_event, "ibv_get_cq_event")
    bind(binder, &table.ack_cq_events, "ibv_ack_cq_events")
    bind(binder, &table.create_qp, "ibv_create_qp")
    bind(binder, &table.modify_qp, "ibv_modify_qp")
    bind(binder, &table.destroy_qp, "ibv_destroy_qp")
    bind(binder, &table.create_ah, "ibv_create_ah")
    bind(binder, &table.destroy_ah, "ibv_destroy_ah")
    bind(binder, &table.create_srq, "ibv_create_srq")
    bind(binder, &table.destroy_srq, "ibv_destroy_srq")
    bind(binder, &table.wc_status_str, "ibv_wc_status_str")
    (<void**>&table.is_fork_initialized)[0] = dlsym(binder.library, "ibv_is_fork_initialized")
    (<void**>&table.query_ece)[0] = dlsym(binder.library, "ibv_query_ece")
    (<void**>&table.set_ece)[0] = dlsym(binder.library, "ibv_set_ece")
    (<void**>&table.reg_mr_iova2)[0] = dlsym(binder.library, "ibv_reg_mr_iova2")
    (<void**>&table.reg_dmabuf_mr)[0] = dlsym(binder.library, "ibv_reg_dmabuf_mr")


cdef bint load(Fault* fault) noexcept nogil:
    cdef Binder binder
    binder.missing = NULL
    binder.library = dlopen("libibverbs.so.1", RTLD_NOW)
    if binder.library == NULL:
        fault_set(
            fault, E_DEVICE,
            "cannot load libibverbs (%s); install libibverbs1 and ibverbs-providers, or rdma-core",
            dlerror())
        return False
    bind_all(&binder)
    if binder.missing != NULL:
        fault_set(fault, E_DEVICE, "libibverbs has no %s; update rdma-core", binder.missing)
        return False
    # On older kernels a fork would move registered pages from under the NIC. The remedy hides those
    # pages from the child, which crashes if it touches them, and some releases of libibverbs apply
    # it even where the kernel copies them instead. It fails only if the application registered
    # memory first, which makes that its own decision.
    if table.is_fork_initialized == NULL or table.is_fork_initialized() != FORK_UNNEEDED:
        table.fork_init()
    return True


cdef public const Verbs* verbs_load(Fault* fault) noexcept nogil:
    global loaded
    cdef const Verbs* verbs = NULL
    pthread_mutex_lock(&loading)
    if loaded or load(fault):
        loaded = True
        verbs = &table
    pthread_mutex_unlock(&loading)
    return verbs


cdef bint may_lock_anything() noexcept nogil:
    # As in a container with IPC_LOCK. That counts only in the first user namespace, which maps
    # every user.
    cdef CapabilityQuery query
    cdef Capabilities held[2]
    cdef char users[64]
    memset(&query, 0, sizeof(query))
    query.version = _LINUX_CAPABILITY_VERSION_3
    return (
        syscall(SYS_capget, &query, held) == 0 and held[0].effective >> CAP_IPC_LOCK & 1
        and sysfs_read(users, sizeof(users), "/proc/self/uid_map")
        and strstr(users, " 4294967295") != NULL)


cdef public uint64_t verbs_memlock_limit() noexcept nogil:
    cdef rlimit limit
    if may_lock_anything():
        return UINT64_MAX
    getrlimit(RLIMIT_MEMLOCK, &limit)
    return UINT64_MAX if limit.rlim_cur == <uint64_t>RLIM_INFINITY else limit.rlim_cur


cdef public int verbs_fault(
    Fault* fault, const char* device, const char* action, int error,
) noexcept nogil:
    cdef uint64_t limit = verbs_memlock_limit()
    if (error == ENOMEM and limit != UINT64_MAX) or (error == EPERM and limit == 0):
        return fault_set(
            fault, E_DEVICE,
            "%s: cannot %s, because the memlock limit is %lu KiB; raise it with `ulimit -l "
            "unlimited`, Docker's `--ulimit memlock=-1` or systemd's LimitMEMLOCK=infinity",
            device, action, <unsigned long>(limit >> 10))
    if error == EPERM or error == EACCES:
        return fault_set(
            fault, E_DEVICE, "%s: cannot %s (%s); give this user or container access to "
            "/dev/infiniband", device, action, strerror(error))
    return fault_set(
        fault, E_DEVICE, "%s: cannot %s (%s); check `ibv_devinfo -d %s` and the kernel's log",
        device, action, strerror(error), device)


cdef public void verbs_status(
    const Verbs* verbs, const ibv_wc* completion, char* text,
) noexcept nogil:
    snprintf(
        text, STATUS_TEXT_BYTES, "%s, vendor error 0x%x", verbs.wc_status_str(completion.status),
        completion.vendor_err)


cdef public const char* verbs_access_remedy(bint on_gpu) noexcept nogil:
    if on_gpu:
        return (
            "PCIe ACS or an IOMMU usually does this: turn ACS off between the NIC and the GPU, and "
            "boot with iommu=pt. Until then, set NCCL_NET_GDR_LEVEL=LOC and UCCL_PY_GPU_DIRECT=off")
    return "An IOMMU may be blocking it: look for faults in the kernel's log, and try iommu=pt"


cdef public const char* verbs_request_remedy() noexcept nogil:
    return "Try UCCL_PY_INLINE=off and UCCL_PY_CHAIN_REQUESTS=off, and see the kernel's log"
