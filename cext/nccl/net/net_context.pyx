# init, finalize, makeVDevice and setNetAttr, and the lifetimes of what net_context.pxd declares.

from libc.stdint cimport int64_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memcpy, memset

from cext.base.check cimport check
from cext.base.clock cimport clock_ns
from cext.base.fault cimport E_SETTING, OK, Fault, fault_set
from cext.base.list cimport List, list_append, list_first, list_next, list_pop, list_remove
from cext.base.log cimport log_flush
from cext.base.pool cimport Pool, pool_find, pool_give, pool_init, pool_take
from cext.base.threads cimport (
    atomic_set, pthread_atfork, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock)
from cext.core.api cimport Core, Flow, core_close, core_unlisten
from cext.core.packet cimport Handle
from cext.engine.engine cimport engine_lock, engine_quiesce, engine_transmit, engine_unlock
from cext.engine.mr_cache cimport mr_release
from cext.engine.registry cimport engine_release
from cext.nccl.abi cimport (
    NCCL_ALGO_NVLS_TREE, NCCL_ALGO_TREE, NCCL_NET_MAX_DEVS_PER_NIC, NCCL_NET_MAX_DEVS_PER_NIC_V11,
    NCCL_NET_TRAFFIC_CLASS_UNDEF, ncclFuncAllReduce, ncclInvalidArgument, ncclNetAttr_t,
    ncclNetCommConfig_t, ncclResult_t, ncclSuccess)
from cext.nccl.net.net_devices cimport Nic, nic_acquire_engine, nic_at, nics_discover, nics_fuse
from cext.nccl.net.net_report cimport (
    report_fault, report_misuse, report_no_memory, report_set_logger)
from cext.nccl.net.policy_check cimport policy_check_init
from cext.nccl.net.posting_order cimport posting_order_remove
from cext.settings.settings cimport Settings, settings_load, settings_log_ignored

cdef enum:
    TRAFFIC_CLASS_MAX = 255
    SERVICE_LEVEL_MAX = 15

cdef struct Plugin:
    pthread_mutex_t lock
    bint started
    Settings settings
    int contexts
    List engine_refs
    Pool comms

# The library is never unloaded, so these carry over from one dlopen to the next.
cdef Plugin plugin
cdef bint has_fork_handler
cdef int64_t forks          # between the process that loaded the library and this one


cdef void reset_in_child() noexcept nogil:
    # A forked child has none of the engines' threads, and the lock may have been held at the fork.
    global forks
    memset(&plugin, 0, sizeof(plugin))
    forks += 1


cdef ncclResult_t plugin_start(void* logger) noexcept nogil:
    # Reads the settings and lists the devices, unless something still depends on the old ones.
    global has_fork_handler
    cdef Fault fault
    report_set_logger(logger)
    if not has_fork_handler:
        if pthread_atfork(NULL, NULL, reset_in_child) != 0:
            return report_no_memory("init")
        has_fork_handler = True
    if not plugin.started:
        pool_init(&plugin.comms, sizeof(Comm), clock_ns())
        plugin.started = True
    if plugin.contexts > 0 or plugin.engine_refs.first != NULL:
        return ncclSuccess
    if settings_load(&plugin.settings, True, NULL, &fault) != OK:
        return report_fault("init", NULL, &fault)
    settings_log_ignored()
    if (policy_check_init(&plugin.settings, &fault) != OK
            or nics_discover(&plugin.settings, &fault) != OK):
        return report_fault("init", NULL, &fault)
    log_flush()
    return ncclSuccess


cdef public ncclResult_t net_init_v8(void* logFunction) noexcept nogil:
    pthread_mutex_lock(&plugin.lock)
    cdef ncclResult_t result = plugin_start(logFunction)
    pthread_mutex_unlock(&plugin.lock)
    return result


cdef public ncclResult_t net_init(
    void** ctx, uint64_t commId, void* config, void* logFunction, void* profFunction,
) noexcept nogil:
    cdef Context* context = NULL
    pthread_mutex_lock(&plugin.lock)
    cdef ncclResult_t result = plugin_start(logFunction)
    if result == ncclSuccess:
        context = <Context*>calloc(1, sizeof(Context))
        if context == NULL:
            result = report_no_memory("init")
    if context != NULL:
        context.comm_id = commId
        context.traffic_class = traffic_class_of(config)
        context.forks = forks
        plugin.contexts += 1
    pthread_mutex_unlock(&plugin.lock)
    ctx[0] = context
    return result


cdef public ncclResult_t net_finalize(void* ctx) noexcept nogil:
    cdef Context* context = <Context*>ctx
    cdef EngineRef* ref
    if context == NULL or context.forks != forks:
        return ncclSuccess
    # After an abort, NCCL closes neither listeners nor connections that were still being made.
    while context.comms.first != NULL:
        comm_close(<Comm*>list_first(&context.comms))
    while context.engine_refs.first != NULL:
        ref = <EngineRef*>list_pop(&context.engine_refs)
        pthread_mutex_lock(&plugin.lock)
        list_remove(&plugin.engine_refs, &ref.in_plugin)
        pthread_mutex_unlock(&plugin.lock)
        engine_ref_free(ref)
    free(context)
    pthread_mutex_lock(&plugin.lock)
    plugin.contexts -= 1
    pthread_mutex_unlock(&plugin.lock)
    return ncclSuccess


cdef ncclResult_t make_virtual_device(
    int* d, const void* props, int room, bint may_refuse,
) noexcept nogil:
    # In every version, `props` is a count of devices, and then room for their indices.
    cdef const int* counted = <const int*>props
    if props == NULL or not 1 <= counted[0] <= room:
        return report_misuse("makeVDevice needs 1 to %d devices", room)
    pthread_mutex_lock(&plugin.lock)
    cdef ncclResult_t result = nics_fuse(&plugin.settings, counted + 1, counted[0], may_refuse, d)
    pthread_mutex_unlock(&plugin.lock)
    return result


cdef public ncclResult_t net_makeVDevice_v9(int* d, void* props) noexcept nogil:
    # After a refusal, NCCL 2.24 and 2.25 fail, and 2.26 may lose the first port.
    return make_virtual_device(d, props, NCCL_NET_MAX_DEVS_PER_NIC_V11, False)


cdef public ncclResult_t net_makeVDevice_v11(int* d, void* props) noexcept nogil:
    return make_virtual_device(d, props, NCCL_NET_MAX_DEVS_PER_NIC_V11, True)


cdef public ncclResult_t net_makeVDevice(int* d, void* props) noexcept nogil:
    return make_virtual_device(d, props, NCCL_NET_MAX_DEVS_PER_NIC, True)


cdef bint announces_tree(const ncclNetAttr_t* attr) noexcept nogil:
    # For ncclSend and ncclRecv, `algo` is left over from the last collective, so `op` counts too.
    cdef int trees = 1 << NCCL_ALGO_TREE | 1 << NCCL_ALGO_NVLS_TREE
    cdef bint is_collective = attr.op >> (ncclFuncAllReduce + 1) == 0
    return is_collective and attr.algo != 0 and attr.algo & ~trees == 0


cdef public ncclResult_t net_setNetAttr(void* ctx, void* netAttr) noexcept nogil:
    # NCCL calls this from any of its threads, before nearly every operation, so it takes no lock.
    if ctx != NULL and netAttr != NULL and plugin.settings.use_stagger:
        atomic_set(&(<Context*>ctx).staggered, announces_tree(<ncclNetAttr_t*>netAttr))
    return ncclSuccess


# ---- References to engines

cdef int traffic_class_of(const void* config) noexcept nogil:
    if config == NULL:
        return NCCL_NET_TRAFFIC_CLASS_UNDEF
    return (<const ncclNetCommConfig_t*>config).trafficClass


cdef int apply_traffic_class(
    Settings* settings, const Nic* nic, int traffic_class, Fault* fault,
) noexcept nogil:
    # As in NCCL's own transport, a communicator's class is a service level on InfiniBand, and a
    # setting of the user's overrides it.
    cdef bint infiniband = nic.device.address.lid != 0
    cdef int* target = &settings.options.traffic_class
    cdef int highest = TRAFFIC_CLASS_MAX
    if infiniband:
        target = &settings.options.service_level
        highest = SERVICE_LEVEL_MAX
    if traffic_class == NCCL_NET_TRAFFIC_CLASS_UNDEF or target[0] >= 0:
        return OK
    if not 0 <= traffic_class <= highest:
        return fault_set(
            fault, E_SETTING, "the communicator's trafficClass is %d; use 0 to %d", traffic_class,
            highest)
    target[0] = traffic_class
    return OK


cdef void add_group(EngineRef* ref) noexcept nogil:
    # NCCL's own log shows the id in this form.
    snprintf(
        ref.group.name, sizeof(ref.group.name), "NCCL 0x%llx" if ref.context != NULL else "NCCL",
        <unsigned long long>(ref.context.comm_id if ref.context != NULL else 0))
    ref.group.rank = -1
    engine_lock(ref.engine)
    list_append(&ref.engine.groups, &ref.group.node, &ref.group)
    engine_unlock(ref.engine)


cdef ncclResult_t engine_ref_get(
    Context* context, const Nic* nic, int traffic_class, EngineRef** out,
) noexcept nogil:
    # Finds or makes the reference. The plugin must be locked.
    cdef EngineRef* ref = <EngineRef*>list_first(&plugin.engine_refs)
    cdef Settings settings
    cdef Fault fault
    while ref != NULL:
        if ref.context == context and ref.nic == nic and ref.traffic_class == traffic_class:
            out[0] = ref
            return ncclSuccess
        ref = <EngineRef*>list_next(&ref.in_plugin)

    ref = <EngineRef*>calloc(1, sizeof(EngineRef))
    if ref == NULL:
        return report_no_memory("starting the engine")
    memcpy(&settings, &plugin.settings, sizeof(settings))
    if (apply_traffic_class(&settings, nic, traffic_class, &fault) != OK
            or nic_acquire_engine(nic, &settings, &ref.engine, &fault) != OK):
        free(ref)
        return report_fault("starting the engine", nic.name, &fault)
    ref.context = context
    ref.nic = nic
    ref.traffic_class = traffic_class
    add_group(ref)
    list_append(&plugin.engine_refs, &ref.in_plugin, ref)
    if context != NULL:
        list_append(&context.engine_refs, &ref.in_context, ref)
    out[0] = ref
    return ncclSuccess


cdef void engine_ref_free(EngineRef* ref) noexcept nogil:
    check(ref.comms == 0, "an engine is released only after its comms are closed")
    check(ref.posted.sends == ref.posted.receives == 0, "a closed comm has no request counted")
    engine_lock(ref.engine)
    list_remove(&ref.engine.groups, &ref.group.node)
    engine_unlock(ref.engine)
    engine_release(ref.engine)
    free(ref)


cdef void unlock_and_free_if_unused(EngineRef* ref) noexcept nogil:
    # Releasing an engine can take a second, so it is done after the plugin is unlocked.
    cdef bint unused = ref.context == NULL and ref.comms == 0
    if unused:
        list_remove(&plugin.engine_refs, &ref.in_plugin)
    pthread_mutex_unlock(&plugin.lock)
    if unused:
        engine_ref_free(ref)


# ---- Comms

cdef Comm* comm_new(EngineRef* ref, int kind) noexcept nogil:
    cdef Comm* comm = <Comm*>pool_take(&plugin.comms)
    if comm == NULL:
        return NULL
    comm.kind = kind
    comm.forks = forks
    comm.ref = ref
    ref.comms += 1
    if ref.context != NULL:
        list_append(&ref.context.comms, &comm.in_context, comm)
    return comm


cdef public ncclResult_t comm_open(
    Context* context, int dev, const void* config, int kind, Comm** comm,
) noexcept nogil:
    cdef const Nic* nic = nic_at(dev)
    cdef EngineRef* ref = NULL
    cdef ncclResult_t result
    if nic == NULL:
        return ncclInvalidArgument
    pthread_mutex_lock(&plugin.lock)
    if not plugin.started or (context != NULL and context.forks != forks):
        result = report_misuse("a forked child cannot use its parent's communicators; call init")
    else:
        result = engine_ref_get(
            context, nic, context.traffic_class if context else traffic_class_of(config), &ref)
    if result != ncclSuccess:
        pthread_mutex_unlock(&plugin.lock)
        return result
    comm[0] = comm_new(ref, kind)
    unlock_and_free_if_unused(ref)
    return ncclSuccess if comm[0] != NULL else report_no_memory("making a connection")


cdef public Comm* comm_open_accepted(const Comm* listen_comm) noexcept nogil:
    pthread_mutex_lock(&plugin.lock)
    cdef Comm* comm = comm_new(listen_comm.ref, RECV_COMM)
    pthread_mutex_unlock(&plugin.lock)
    return comm


cdef public Comm* comm_find_connecting(
    uint64_t comm_id, const Context* context, const void* handle,
) noexcept nogil:
    cdef Comm* comm = NULL
    pthread_mutex_lock(&plugin.lock)
    if plugin.started:
        comm = <Comm*>pool_find(&plugin.comms, comm_id)
    if comm != NULL and (comm.kind != CONNECTING_COMM or comm.ref.context != context
                         or memcmp(&comm.handle, handle, sizeof(Handle)) != 0):
        comm = NULL
    pthread_mutex_unlock(&plugin.lock)
    return comm


cdef public void comm_adopt_flow(Comm* comm, Flow* flow) noexcept nogil:
    comm.flow = flow
    flow.group, flow.peer_rank = &comm.ref.group, -1


cdef public void comm_close(Comm* comm) noexcept nogil:
    check(comm.kind != CLOSED_COMM, "a comm is closed once")
    cdef EngineRef* ref = comm.ref
    cdef NetRequest* request
    cdef Core* core = engine_lock(ref.engine)
    if comm.listener != NULL:
        core_unlisten(core, comm.listener)
    if comm.flow != NULL:
        engine_quiesce(ref.engine, core_close(core, comm.flow, True))
    while comm.request_count > 0:
        request = comm.requests
        comm.requests = request.next
        comm.request_count -= 1
        if request.state == REQUEST_PENDING:
            posting_order_remove(&ref.posted, comm.kind == SEND_COMM)
        free(request)
    engine_transmit(ref.engine)
    engine_unlock(ref.engine)

    while comm.mhandles.first != NULL:
        mhandle_free(<Mhandle*>list_pop(&comm.mhandles))

    pthread_mutex_lock(&plugin.lock)
    if ref.context != NULL:
        list_remove(&ref.context.comms, &comm.in_context)
    comm.kind = CLOSED_COMM
    pool_give(&plugin.comms, comm)
    ref.comms -= 1
    unlock_and_free_if_unused(ref)


cdef public bint comm_inherited(const Comm* comm) noexcept nogil:
    return comm.forks != forks


cdef public ncclResult_t comm_validate(const Comm* comm, int kind, const char* call) noexcept nogil:
    if comm == NULL or comm.kind == CLOSED_COMM:
        return report_misuse("%s needs an open comm", call)
    if kind != ANY_COMM and comm.kind != kind:
        return report_misuse("%s was given the wrong kind of comm", call)
    if comm_inherited(comm):
        return report_misuse(
            "%s: a forked child cannot use its parent's communicators; make new ones", call)
    return ncclSuccess


cdef public void mhandle_free(Mhandle* mhandle) noexcept nogil:
    mr_release(mhandle.mr)
    free(mhandle)
