from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memcpy, memset

from cext.base.clock cimport clock_ns
from cext.base.fault cimport E_SETTING, OK, Fault, fault_set
from cext.base.list cimport List, list_append, list_first, list_next, list_pop, list_remove
from cext.base.log cimport log_flush
from cext.base.pool cimport Pool, pool_find, pool_give, pool_init, pool_take
from cext.base.threads cimport (
    atomic_set, pthread_atfork, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock)
from cext.core.api cimport Core, core_close, core_unlisten
from cext.core.packet cimport Handle
from cext.engine.engine cimport (
    engine_acquire, engine_lock, engine_quiesce, engine_release, engine_transmit, engine_unlock)
from cext.nccl.abi cimport (
    NCCL_INVALID_ARGUMENT, NCCL_SUCCESS, NCCL_UNDEFINED, Attributes, CommConfig,
    announces_ring_or_tree)
from cext.nccl.net.net_devices cimport Nic, nic_at, nics_discover
from cext.nccl.net.net_memory cimport region_free
from cext.nccl.net.net_report cimport report_fault, report_misuse, report_no_memory, report_through
from cext.nccl.net.policy_check cimport policy_check_start
from cext.nccl.net.posting_order cimport lineup_leave
from cext.settings.settings cimport Settings, settings_load, settings_log_ignored

cdef struct Plugin:
    pthread_mutex_t lock
    bint started
    Settings settings
    int contexts
    List ports
    Pool comms

# The library is never unloaded, so these carry over from one dlopen to the next.
cdef Plugin plugin
cdef bint watching_forks
cdef int64_t forks


cdef void forget_parent() noexcept nogil:
    # The child has none of the engines' threads, and may have been born with the lock held.
    global forks
    memset(&plugin, 0, sizeof(plugin))
    forks += 1


cdef int start(void* logger) noexcept nogil:
    # Settings and devices are read again whenever nothing depends on the old ones.
    global watching_forks
    cdef Fault fault
    report_through(logger)
    if not watching_forks:
        if pthread_atfork(NULL, NULL, forget_parent) != 0:
            return report_no_memory("init")
        watching_forks = True
    if not plugin.started:
        pool_init(&plugin.comms, sizeof(Comm), clock_ns())
        plugin.started = True
    if plugin.contexts > 0 or plugin.ports.first != NULL:
        return NCCL_SUCCESS
    if settings_load(&plugin.settings, True, NULL, &fault) != OK:
        return report_fault("init", NULL, &fault)
    settings_log_ignored()
    if policy_check_start(&plugin.settings, &fault) != OK:
        return report_fault("init", NULL, &fault)
    if nics_discover(&plugin.settings, &fault) != OK:
        return report_fault("init", NULL, &fault)
    log_flush()
    return NCCL_SUCCESS


cdef public int net_init_v8(void* logger) noexcept nogil:
    pthread_mutex_lock(&plugin.lock)
    cdef int result = start(logger)
    pthread_mutex_unlock(&plugin.lock)
    return result


cdef public int net_init(void** out, const void* config, void* logger) noexcept nogil:
    cdef Context* context = NULL
    pthread_mutex_lock(&plugin.lock)
    cdef int result = start(logger)
    if result == NCCL_SUCCESS:
        context = <Context*>calloc(1, sizeof(Context))
        if context == NULL:
            result = report_no_memory("init")
    if context != NULL:
        context.traffic_class = NCCL_UNDEFINED
        if config != NULL:
            context.traffic_class = (<const CommConfig*>config).traffic_class
        context.forks = forks
        plugin.contexts += 1
    pthread_mutex_unlock(&plugin.lock)
    out[0] = context
    return result


cdef public int net_finalize(void* opaque) noexcept nogil:
    cdef Context* context = <Context*>opaque
    cdef Port* port
    if context == NULL or context.forks != forks:
        return NCCL_SUCCESS
    # After an abort, NCCL closes neither listeners nor connections that were still being made.
    while context.comms.first != NULL:
        comm_close(<Comm*>list_first(&context.comms))
    while context.ports.first != NULL:
        port = <Port*>list_pop(&context.ports)
        pthread_mutex_lock(&plugin.lock)
        list_remove(&plugin.ports, &port.everywhere)
        pthread_mutex_unlock(&plugin.lock)
        port_free(port)
    free(context)
    pthread_mutex_lock(&plugin.lock)
    plugin.contexts -= 1
    pthread_mutex_unlock(&plugin.lock)
    return NCCL_SUCCESS


cdef public int net_set_attributes(void* opaque, const void* attributes) noexcept nogil:
    # It may come from any thread, before nearly every transfer.
    cdef Context* context = <Context*>opaque
    if context != NULL and attributes != NULL and plugin.settings.use_stagger:
        atomic_set(&context.staggered, announces_ring_or_tree(<const Attributes*>attributes))
    return NCCL_SUCCESS


# ---- Ports

cdef int apply_class(
    Settings* settings, const Nic* nic, int traffic_class, Fault* fault,
) noexcept nogil:
    # As in NCCL's own transport: a service level on InfiniBand, and the user's setting wins.
    cdef bint infiniband = nic.device.address.lid != 0
    cdef int* target = &settings.options.traffic_class
    cdef int highest = 255
    if infiniband:
        target = &settings.options.service_level
        highest = 15
    if traffic_class == NCCL_UNDEFINED or target[0] >= 0:
        return OK
    if not 0 <= traffic_class <= highest:
        return fault_set(
            fault, E_SETTING, "the communicator's trafficClass is %d; use 0 to %d", traffic_class,
            highest)
    target[0] = traffic_class
    return OK


cdef int port_get(Context* context, const Nic* nic, int traffic_class, Port** out) noexcept nogil:
    cdef Port* port = <Port*>list_first(&plugin.ports)
    cdef Settings settings
    cdef Fault fault
    while port != NULL:
        if port.context == context and port.nic == nic and port.traffic_class == traffic_class:
            out[0] = port
            return NCCL_SUCCESS
        port = <Port*>list_next(&port.everywhere)

    port = <Port*>calloc(1, sizeof(Port))
    if port == NULL:
        return report_no_memory("starting the engine")
    memcpy(&settings, &plugin.settings, sizeof(settings))
    if (apply_class(&settings, nic, traffic_class, &fault) != OK
            or engine_acquire(&settings, &nic.device, &port.engine, &fault) != OK):
        free(port)
        return report_fault("starting the engine", nic.name, &fault)
    port.context = context
    port.nic = nic
    port.traffic_class = traffic_class
    list_append(&plugin.ports, &port.everywhere, port)
    if context != NULL:
        list_append(&context.ports, &port.link, port)
    out[0] = port
    return NCCL_SUCCESS


cdef void port_free(Port* port) noexcept nogil:
    engine_release(port.engine)
    free(port)


cdef void unlock_and_prune(Port* port) noexcept nogil:
    cdef bint unused = port.context == NULL and port.comms == 0
    if unused:
        list_remove(&plugin.ports, &port.everywhere)
    pthread_mutex_unlock(&plugin.lock)
    if unused:
        port_free(port)


# ---- Comms

cdef Comm* comm_take(Port* port, int role) noexcept nogil:
    cdef Comm* comm = <Comm*>pool_take(&plugin.comms)
    if comm == NULL:
        return NULL
    comm.role = role
    comm.forks = forks
    comm.port = port
    port.comms += 1
    if port.context != NULL:
        list_append(&port.context.comms, &comm.link, comm)
    return comm


cdef public int comm_open(
    Context* context, int device, int traffic_class, int role, Comm** comm,
) noexcept nogil:
    cdef const Nic* nic = nic_at(device)
    cdef Port* port = NULL
    if nic == NULL:
        return NCCL_INVALID_ARGUMENT
    pthread_mutex_lock(&plugin.lock)
    cdef int result
    if not plugin.started or (context != NULL and context.forks != forks):
        result = report_misuse("a forked child cannot use its parent's communicators; call init")
    else:
        result = port_get(
            context, nic, traffic_class if context == NULL else context.traffic_class, &port)
    if result != NCCL_SUCCESS:
        pthread_mutex_unlock(&plugin.lock)
        return result
    comm[0] = comm_take(port, role)
    unlock_and_prune(port)
    return NCCL_SUCCESS if comm[0] != NULL else report_no_memory("making a connection")


cdef public Comm* comm_beside(const Comm* sibling, int role) noexcept nogil:
    pthread_mutex_lock(&plugin.lock)
    cdef Comm* comm = comm_take(sibling.port, role)
    pthread_mutex_unlock(&plugin.lock)
    return comm


cdef public Comm* comm_connecting(
    uint64_t comm_id, const Context* context, const void* handle,
) noexcept nogil:
    cdef Comm* comm = NULL
    pthread_mutex_lock(&plugin.lock)
    if plugin.started:
        comm = <Comm*>pool_find(&plugin.comms, comm_id)
    if comm != NULL and (comm.role != ROLE_CONNECTING or comm.port.context != context
                         or memcmp(&comm.handle, handle, sizeof(Handle)) != 0):
        comm = NULL
    pthread_mutex_unlock(&plugin.lock)
    return comm


cdef public void comm_close(Comm* comm) noexcept nogil:
    cdef Port* port = comm.port
    cdef Slot* slot
    cdef Core* core = engine_lock(port.engine)
    if comm.listener != NULL:
        core_unlisten(core, comm.listener)
    if comm.flow != NULL:
        engine_quiesce(port.engine, core_close(core, comm.flow, True))
    while comm.slot_count > 0:
        slot = comm.slots
        comm.slots = slot.next
        comm.slot_count -= 1
        if slot.state == SLOT_PENDING:
            lineup_leave(&port.lineup, comm.role == ROLE_SENDING)
        free(slot)
    engine_transmit(port.engine)
    engine_unlock(port.engine)

    while comm.regions.first != NULL:
        region_free(<Region*>list_pop(&comm.regions))

    pthread_mutex_lock(&plugin.lock)
    if port.context != NULL:
        list_remove(&port.context.comms, &comm.link)
    comm.role = ROLE_CLOSED
    pool_give(&plugin.comms, comm)
    port.comms -= 1
    unlock_and_prune(port)


cdef public bint comm_inherited(const Comm* comm) noexcept nogil:
    return comm.forks != forks


cdef public int comm_check(const Comm* comm, int role, const char* call) noexcept nogil:
    if comm == NULL or comm.role == ROLE_CLOSED:
        return report_misuse("%s needs an open comm", call)
    if role != ROLE_CLOSED and comm.role != role:
        return report_misuse("%s was given the wrong kind of comm", call)
    if comm_inherited(comm):
        return report_misuse(
            "%s: a forked child cannot use its parent's communicators; make new ones", call)
    return NCCL_SUCCESS
