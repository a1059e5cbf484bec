from libc.stdint cimport int64_t
from libc.stdlib cimport atexit, calloc, free
from libc.string cimport memcmp, memcpy, memset, strcmp
from posix.unistd cimport getpid

from cext.base.affinity cimport CpuSet, affinity_enter, affinity_leave
from cext.base.fault cimport E_DEVICE, E_MEMORY, OK, Fault, fault_set
from cext.base.log cimport LOG_WARN, log_flush, log_write
from cext.base.threads cimport (
    atomic_add, pthread_atfork, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock)
from cext.core.packet cimport WIRE_UDP
from cext.engine.engine cimport Engine, engine_begin_stop, engine_free, engine_start, engine_stop
from cext.engine.ports cimport engine_log_ports, engine_open_ports
from cext.monitor.monitor cimport (
    monitor_begin_stop, monitor_disown, monitor_free, monitor_note_error, monitor_start,
    monitor_stop, monitor_wait_for_dump)
from cext.settings.settings cimport Settings, settings_same_engine
from cext.wire.interface cimport Device, DeviceSet, WireOptions
from cext.wire.rdma cimport rdma_devices
from cext.wire.spares cimport devices_add_spares
from cext.wire.udp.udp cimport udp_devices

cdef pthread_mutex_t registry_lock      # all zeros is an unlocked mutex
cdef Engine* engines
cdef int process_id                     # 0 until the first engine
cdef int64_t udp_fallbacks              # these are counted so that only the first is logged
cdef int64_t gid_fallbacks


cdef int choose_rdma_devices(
    const Settings* settings, Device* devices, int* count, Fault* fault,
) noexcept nogil:
    # NCCL starts even if no GID has the version, family and range that its variables ask for, so
    # this tries again without those rules.
    cdef WireOptions any_gid = settings.options
    cdef Fault ignored
    if rdma_devices(settings.wire, &settings.options, devices, count, fault) == OK:
        return OK
    any_gid.roce_version = 2
    any_gid.rdma_family = any_gid.range_bits = 0
    if not settings.gid_rules_are_hints or rdma_devices(
            settings.wire, &any_gid, devices, count, &ignored) != OK:
        return fault.code
    if atomic_add(&gid_fallbacks, 1) == 1:
        log_write(
            LOG_WARN, "choosing GIDs without NCCL_IB_ROCE_VERSION_NUM, NCCL_IB_ADDR_FAMILY and "
            "NCCL_IB_ADDR_RANGE, because they leave %s", fault.text)
    return OK


cdef int choose_devices(
    const Settings* settings, Device* devices, int* count, Fault* fault,
) noexcept nogil:
    cdef Fault rdma
    if settings.wire == WIRE_UDP:
        return udp_devices(&settings.options, devices, count, fault)
    if choose_rdma_devices(settings, devices, count, &rdma) == OK:
        return OK
    # Someone who named an RDMA device wants RDMA, and is not to be moved to another network.
    if settings.wire != 0 or settings.for_plugin or settings.options.hca[0] != 0:
        return fault_set(
            fault, E_DEVICE, "%.400s. To run over kernel sockets instead, set UCCL_PY_WIRE=udp",
            rdma.text)
    if atomic_add(&udp_fallbacks, 1) == 1:
        log_write(
            LOG_WARN, "using the udp wire between hosts (UCCL_PY_WIRE=udp with "
            "UCCL_PY_SHARED_MEMORY=on silences this), because: %s", rdma.text)
    return udp_devices(&settings.options, devices, count, fault)


cdef public int engine_devices(
    const Settings* settings, Device* devices, int* count, Fault* fault,
) noexcept nogil:
    cdef int status = choose_devices(settings, devices, count, fault)
    cdef int i
    for i in range(count[0] if status == OK else 0):
        devices[i].address.rail = i
    log_flush()
    return status


cdef bint is_same_device(const Device* a, const Device* b) noexcept nogil:
    return (
        a.wire == b.wire and strcmp(a.name, b.name) == 0 and a.port == b.port
        and memcmp(a.address.ip, b.address.ip, sizeof(a.address.ip)) == 0
        and a.address.lid == b.address.lid)


cdef bint can_share(
    const Engine* engine, const Settings* settings, const DeviceSet* devices,
) noexcept nogil:
    cdef int i
    if engine.devices.striped != devices.striped:
        return False
    for i in range(devices.striped):
        if not is_same_device(&engine.devices.each[i], &devices.each[i]):
            return False
    return settings_same_engine(&engine.settings, settings)


cdef void on_fork_in_child() noexcept nogil:
    global engines, process_id
    while engines != NULL:
        monitor_disown(engines)
        engines = engines.next
    process_id = getpid()
    memset(&registry_lock, 0, sizeof(registry_lock))


cdef void stop(Engine* engine) noexcept nogil:
    monitor_stop(engine)
    engine_stop(engine)


cdef void destroy(Engine* engine) noexcept nogil:
    stop(engine)
    monitor_free(engine)
    engine_free(engine)


cdef int start(
    const Settings* settings, const DeviceSet* devices, Engine** started, Fault* fault,
) noexcept nogil:
    global engines, process_id
    if process_id == 0:
        process_id = getpid()
        pthread_atfork(NULL, NULL, on_fork_in_child)
        atexit(engine_shutdown_all)
    cdef Engine* engine = <Engine*>calloc(1, sizeof(Engine))
    if engine == NULL:
        return fault_set(fault, E_MEMORY, "out of memory for an engine")
    memcpy(&engine.settings, settings, sizeof(Settings))
    engine.pid = process_id
    if engine_open_ports(engine, devices, fault):
        free(engine)
        return fault.code
    if engine_start(engine, fault):
        engine_free(engine)
        return fault.code
    if monitor_start(engine, fault):
        destroy(engine)
        return fault.code
    engine_log_ports(engine)
    engine.next = engines
    engines = started[0] = engine
    return OK


cdef int start_near_device(
    const Settings* settings, const DeviceSet* devices, Engine** started, Fault* fault,
) noexcept nogil:
    # Threads inherit their creator's CPUs, and pages go to the NUMA node that first touches them.
    cdef CpuSet own
    cdef bint moved = affinity_enter(devices.each[0].pci_path, &own)
    cdef int status = start(settings, devices, started, fault)
    if moved:
        affinity_leave(&own)
    return status


cdef public int engine_acquire(
    const Settings* settings, const DeviceSet* striped, const Device* others, int count,
    Engine** engine, Fault* fault,
) noexcept nogil:
    cdef DeviceSet devices = striped[0]
    if settings.use_failover:
        devices_add_spares(&devices, others, count)
    pthread_mutex_lock(&registry_lock)
    cdef Engine* found = engines
    while found != NULL and not can_share(found, settings, &devices):
        found = found.next
    cdef int status = OK if found != NULL else start_near_device(settings, &devices, &found, fault)
    if status == OK:
        found.users += 1
        engine[0] = found
    pthread_mutex_unlock(&registry_lock)
    log_flush()
    return status


cdef public bint engine_inherited(const Engine* engine) noexcept nogil:
    return engine.pid != process_id


cdef public void engine_release(Engine* engine) noexcept nogil:
    if engine_inherited(engine):
        return
    cdef Engine** place = &engines
    pthread_mutex_lock(&registry_lock)
    engine.users -= 1
    cdef bint last = engine.users == 0
    while last and place[0] != engine:
        place = &place[0].next
    if last:
        place[0] = engine.next
    pthread_mutex_unlock(&registry_lock)
    if last:
        destroy(engine)
        log_flush()


cdef public void engine_note_error(const Fault* fault) noexcept nogil:
    pthread_mutex_lock(&registry_lock)
    cdef Engine* engine = engines
    while engine != NULL:
        monitor_note_error(engine, fault)
        engine = engine.next
    engine = engines
    while engine != NULL:
        monitor_wait_for_dump(engine)
        engine = engine.next
    pthread_mutex_unlock(&registry_lock)
    log_flush()


cdef public void engine_shutdown_all() noexcept nogil:
    pthread_mutex_lock(&registry_lock)
    cdef Engine* engine = engines
    # All start closing before any lingers, so that they linger at the same time.
    while engine != NULL:
        monitor_begin_stop(engine)
        engine_begin_stop(engine)
        engine = engine.next
    engine = engines
    while engine != NULL:
        stop(engine)
        engine = engine.next
    pthread_mutex_unlock(&registry_lock)
