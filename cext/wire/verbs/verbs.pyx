from libc.errno cimport EACCES, ENOMEM, EPERM
from libc.stdint cimport UINT64_MAX
from libc.stdio cimport snprintf
from libc.string cimport strerror
from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen, dlsym

from cext.base.fault cimport E_DEVICE, fault_set
from cext.base.threads cimport pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock
from cext.wire.interface cimport verbs_memlock_limit

cdef struct Loader:
    void* library
    const char* missing     # the name of a required function that the library lacks

cdef pthread_mutex_t load_lock
cdef bint loaded
cdef Verbs table


cdef void load_symbol(Loader* loader, void* pointer, const char* name) noexcept nogil:
    cdef void* function = dlsym(loader.library, name)
    (<void**>pointer)[0] = function
    if function == NULL:
        loader.missing = name


cdef void load_symbols(Loader* loader) noexcept nogil:
    load_symbol(loader, &table.fork_init, "ibv_fork_init")
    load_symbol(loader, &table.get_device_list, "ibv_get_device_list")
    load_symbol(loader, &table.free_device_list, "ibv_free_device_list")
    load_symbol(loader, &table.open_device, "ibv_open_device")
    load_symbol(loader, &table.close_device, "ibv_close_device")
    load_symbol(loader, &table.query_device, "ibv_query_device")
    load_symbol(loader, &table.query_port, "ibv_query_port")
    load_symbol(loader, &table.query_gid, "ibv_query_gid")
    load_symbol(loader, &table.query_pkey, "ibv_query_pkey")
    load_symbol(loader, &table.get_async_event, "ibv_get_async_event")
    load_symbol(loader, &table.ack_async_event, "ibv_ack_async_event")
    load_symbol(loader, &table.alloc_pd, "ibv_alloc_pd")
    load_symbol(loader, &table.dealloc_pd, "ibv_dealloc_pd")
    load_symbol(loader, &table.reg_mr, "ibv_reg_mr")
    load_symbol(loader, &table.dereg_mr, "ibv_dereg_mr")
    load_symbol(loader, &table.create_comp_channel, "ibv_create_comp_channel")
    load_symbol(loader, &table.destroy_comp_channel, "ibv_destroy_comp_channel")
    load_symbol(loader, &table.create_cq, "ibv_create_cq")
    load_symbol(loader, &table.destroy_cq, "ibv_destroy_cq")
    load_symbol(loader, &table.get_cq_event, "ibv_get_cq_event")
    load_symbol(loader, &table.ack_cq_events, "ibv_ack_cq_events")
    load_symbol(loader, &table.create_qp, "ibv_create_qp")
    load_symbol(loader, &table.modify_qp, "ibv_modify_qp")
    load_symbol(loader, &table.destroy_qp, "ibv_destroy_qp")
    load_symbol(loader, &table.create_ah, "ibv_create_ah")
    load_symbol(loader, &table.destroy_ah, "ibv_destroy_ah")
    load_symbol(loader, &table.create_srq, "ibv_create_srq")
    load_symbol(loader, &table.destroy_srq, "ibv_destroy_srq")
    load_symbol(loader, &table.wc_status_str, "ibv_wc_status_str")
    (<void**>&table.is_fork_initialized)[0] = dlsym(loader.library, "ibv_is_fork_initialized")
    (<void**>&table.query_ece)[0] = dlsym(loader.library, "ibv_query_ece")
    (<void**>&table.set_ece)[0] = dlsym(loader.library, "ibv_set_ece")
    (<void**>&table.reg_mr_iova2)[0] = dlsym(loader.library, "ibv_reg_mr_iova2")
    (<void**>&table.reg_dmabuf_mr)[0] = dlsym(loader.library, "ibv_reg_dmabuf_mr")


cdef bint load(Fault* fault) noexcept nogil:
    cdef Loader loader
    loader.missing = NULL
    loader.library = dlopen("libibverbs.so.1", RTLD_NOW)
    if loader.library == NULL:
        fault_set(
            fault, E_DEVICE,
            "cannot load libibverbs (%s); install libibverbs1 and ibverbs-providers, or rdma-core",
            dlerror())
        return False
    load_symbols(&loader)
    if loader.missing != NULL:
        fault_set(fault, E_DEVICE, "libibverbs has no %s; update rdma-core", loader.missing)
        return False
    # On older kernels a fork would move registered pages from under the NIC. ibv_fork_init hides
    # those pages from the child, which crashes if it touches them, and some releases of libibverbs
    # do so even where the kernel copies them instead. The call fails only if the application has
    # registered memory already, and then the matter is the application's to decide.
    if table.is_fork_initialized == NULL or table.is_fork_initialized() != FORK_UNNEEDED:
        table.fork_init()
    return True


cdef public const Verbs* verbs_load(Fault* fault) noexcept nogil:
    global loaded
    cdef const Verbs* verbs = NULL
    pthread_mutex_lock(&load_lock)
    if loaded or load(fault):
        loaded = True
        verbs = &table
    pthread_mutex_unlock(&load_lock)
    return verbs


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


cdef public void verbs_describe_wc(const Verbs* verbs, const ibv_wc* wc, char* text) noexcept nogil:
    snprintf(
        text, STATUS_TEXT_BYTES, "%s, vendor error 0x%x", verbs.wc_status_str(wc.status),
        wc.vendor_err)


cdef public const char* verbs_access_remedy(bint on_gpu) noexcept nogil:
    if on_gpu:
        return (
            "PCIe ACS or an IOMMU usually does this: turn ACS off between the NIC and the GPU, and "
            "boot with iommu=pt. Until then, set NCCL_NET_GDR_LEVEL=LOC and UCCL_PY_GPU_DIRECT=off")
    return "An IOMMU may be blocking it: look for faults in the kernel's log, and try iommu=pt"


cdef public const char* verbs_wr_remedy() noexcept nogil:
    return "Try UCCL_PY_INLINE=off and UCCL_PY_CHAIN_REQUESTS=off, and see the kernel's log"
