# devices and getProperties, and the list that they read.

from libc.stdint cimport int64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free
from libc.string cimport (
    memcmp, memcpy, memset, strcmp, strcpy, strcspn, strlen, strncasecmp, strncmp, strspn)
from posix.unistd cimport F_OK, access

from cext.base.fault cimport E_MEMORY, OK, Fault, fault_set
from cext.base.log cimport LOG_INFO, LOG_WARN, log_flush, log_write
from cext.base.threads cimport atomic_get, atomic_set
from cext.core.api cimport GROUP_MAX
from cext.core.packet cimport WIRE_UDP, wire_name
from cext.engine.registry cimport engine_acquire, engine_devices
from cext.nccl.abi cimport (
    MAX_COLLNET_SIZE, MAX_NET_SIZE, NCCL_NET_ID_UNDEF, NCCL_PTR_CUDA, NCCL_PTR_DMABUF,
    NCCL_PTR_HOST, ncclInvalidArgument, ncclInvalidUsage, ncclNetProperties_v8_t,
    ncclNetProperties_v9_t, ncclNetProperties_v11_t, ncclNetProperties_v12_t, ncclResult_t,
    ncclSuccess)
from cext.nccl.net.net_report cimport report_misuse
from cext.settings.settings cimport Settings
from cext.settings.sources cimport Found, Sources, sources_close, sources_open, sources_variable
from cext.wire.interface cimport DEVICES_MAX, Device, DeviceSet, filter_entry, filter_field
from cext.wire.spares cimport devices_stripe

cdef enum:
    UNKNOWN_SPEED_MBPS = 10000      # what NCCL assumes too
    COMMS_MAX = 1 << 20             # in effect no limit, since a comm costs only memory
    # Positions in an entry of the device filter, which reads name:port:rail:plane
    RAIL_FIELD = 2
    PLANE_FIELD = 3
    # A fused device's plane is a bit for each plane that it spans, below a bit that marks it.
    PLANE_BITS = 14
    NICS_MAX = 2 * DEVICES_MAX      # before 2.27, NCCL makes even a lone port a virtual device

ctypedef fused Properties:
    ncclNetProperties_v8_t
    ncclNetProperties_v9_t
    ncclNetProperties_v12_t

cdef Nic nics[NICS_MAX]
cdef Device ports[DEVICES_MAX]      # the first of them, in the form that the registry takes
cdef int port_count
cdef bint merge_is_forced           # by NCCL_NET_FORCE_MERGE
cdef int64_t usable_count           # atomic
cdef int64_t told_count             # atomic; leaves out virtual devices from before the last init


cdef void nic_publish(int index, const Nic* nic) noexcept nogil:
    # Another thread may still be reading an unchanged entry through NCCL's pointers.
    if memcmp(&nics[index], nic, sizeof(Nic)) != 0:
        memcpy(&nics[index], nic, sizeof(Nic))


# ---- Ports

cdef bint port_taken(const Nic* nic, int index) noexcept nogil:
    # Whether an earlier device on the same card has this port number.
    cdef int i
    for i in range(index):
        if nics[i].port == nic.port and (nics[i].device.guid == nic.device.guid or (
                nic.pci_path[0] != 0 and strcmp(nics[i].pci_path, nic.pci_path) == 0)):
            return True
    return False


cdef void zero_pci_digits(char* pci_path, int from_end, int digits) noexcept nogil:
    # Zeroes some digits of a PCI address, and its last, if a function with that address exists. A
    # container or a virtual machine may have been given only some of a card's functions.
    cdef char merged[256]
    strcpy(merged, pci_path)
    memset(merged + strlen(merged) - from_end, c'0', digits)
    merged[strlen(merged) - 1] = c'0'
    if access(merged, F_OK) == 0:
        strcpy(pci_path, merged)


cdef void describe_as_rdma(Nic* nic, const Settings* settings) noexcept nogil:
    # From 2.29.7, NCCL lists every RDMA device under its verbs name, for GPU-initiated networking
    # (GIN), before it lists ours. The prefix keeps the two apart.
    snprintf(nic.nccl_name, sizeof(nic.nccl_name), "ucclpy-%s", nic.name)
    cdef const char* entry = filter_entry(settings.options.hca, nic.device.name, nic.device.port)
    if entry != NULL:
        nic.rail = filter_field(entry, RAIL_FIELD)
        nic.plane = filter_field(entry, PLANE_FIELD)
    # A card's ports share one PCIe link, so NCCL's own transport gives them one address: of
    # 0000:3b:02.1, it zeroes the function, 1, and for virtual functions also the device, 02.
    if nic.pci_path[0] != 0:
        zero_pci_digits(nic.pci_path, 1, 1)
        if settings.merge_vfs:
            zero_pci_digits(nic.pci_path, 4, 2)


cdef void nic_store(
    const Settings* settings, const Device* devices, int count, int index,
) noexcept nogil:
    cdef const Device* device = &devices[index]
    cdef Nic nic
    cdef int i
    memset(&nic, 0, sizeof(nic))
    memcpy(&nic.device, device, sizeof(Device))
    if device.speed_mbps <= 0:
        nic.device.speed_mbps = UNKNOWN_SPEED_MBPS
    nic.member_count = 1
    nic.members[0] = index
    snprintf(nic.name, sizeof(nic.name), "%s", device.name)
    for i in range(count):
        if i != index and strcmp(devices[i].name, device.name) == 0:
            snprintf(nic.name, sizeof(nic.name), "%s:%d", device.name, device.port)
    strcpy(nic.nccl_name, nic.name)
    strcpy(nic.pci_path, device.pci_path)
    nic.rail = nic.plane = NCCL_NET_ID_UNDEF
    if device.wire != WIRE_UDP:
        describe_as_rdma(&nic, settings)
    nic.port = device.port
    while port_taken(&nic, index):
        nic.port += 1
    nic_publish(index, &nic)


# ---- Virtual devices

cdef int stripe_members(
    const int* members, int count, DeviceSet* striped, Fault* fault,
) noexcept nogil:
    cdef int i
    striped.count = striped.striped = 0
    for i in range(count):
        if devices_stripe(striped, &ports[members[i]], fault) != OK:
            return fault.code
    return OK


cdef int plane_bit(int plane) noexcept nogil:
    # Planes may have any numbers, so they get their bits in the order in which the ports have them.
    cdef int earlier_planes = 0
    cdef int i = 0
    cdef int first
    while nics[i].plane != plane:
        first = 0
        while nics[first].plane != nics[i].plane:
            first += 1
        earlier_planes += first == i
        i += 1
    return 1 << earlier_planes % PLANE_BITS


cdef void append_name(char* names, size_t room, const char* name) noexcept nogil:
    cdef size_t length = strlen(names)
    snprintf(names + length, room - length, "+%s", name)


cdef void store_virtual(const int* members, int count, int index) noexcept nogil:
    # As in NCCL's own transport, the GUID, the port and the PCI path are those of the first member.
    cdef Nic nic
    cdef const Nic* member
    cdef int planes = plane_bit(nics[members[0]].plane)
    cdef int i
    memcpy(&nic, &nics[members[0]], sizeof(nic))
    nic.member_count = count
    for i in range(1, count):
        member = &nics[members[i]]
        nic.members[i] = members[i]
        append_name(nic.name, sizeof(nic.name), member.name)
        append_name(nic.nccl_name, sizeof(nic.nccl_name), member.name)
        nic.device.speed_mbps += member.device.speed_mbps
        nic.device.gpu_by_address &= member.device.gpu_by_address
        nic.device.gpu_by_dmabuf &= member.device.gpu_by_dmabuf
        if member.rail != nic.rail:
            nic.rail = NCCL_NET_ID_UNDEF
        planes |= plane_bit(member.plane)
        if member.plane != nic.plane:
            nic.plane = 1 << PLANE_BITS | planes
    nic_publish(index, &nic)


cdef bint can_fuse(const Settings* settings, const int* members, int count) noexcept nogil:
    # Logs why not. NCCL offers groups unasked, so most refusals are no cause for a warning.
    cdef int level = LOG_WARN if merge_is_forced else LOG_INFO
    cdef DeviceSet striped
    cdef Fault fault
    cdef int i
    if not settings.merge_nics:
        log_write(
            level, "not fusing %s with %s, because NCCL_IB_MERGE_NICS or UCCL_PY_MERGE_NICS is off",
            nics[members[0]].name, nics[members[1]].name)
        return False
    # NCCL takes all such NICs for one card, and then has no place in its topology for the result.
    for i in range(count):
        if nics[members[i]].pci_path[0] == 0:
            log_write(level, "not fusing %s, which is not a PCI device", nics[members[i]].name)
            return False
    if stripe_members(members, count, &striped, &fault) != OK:
        log_write(
            LOG_WARN, "not fusing ports, because %s. NCCL_NET_MERGE_LEVEL=LOC silences this",
            fault.text)
        return False
    return True


cdef void add_virtual(const int* members, int count) noexcept nogil:
    cdef int index = atomic_get(&told_count)
    store_virtual(members, count, index)
    atomic_set(&usable_count, max(atomic_get(&usable_count), index + 1))
    atomic_set(&told_count, index + 1)
    log_write(
        LOG_INFO, "Made virtual device [%d]%s, of %d Mbit/s", index, nics[index].name,
        nics[index].device.speed_mbps)


cdef public ncclResult_t nics_fuse(
    const Settings* settings, const int* members, int count, bint may_refuse, int* dev,
) noexcept nogil:
    cdef int index = atomic_get(&told_count)
    cdef ncclResult_t result = ncclSuccess
    cdef int i
    for i in range(count):
        if not 0 <= members[i] < port_count:
            return report_misuse(
                "makeVDevice was given device %d, which is not one of the %d ports", members[i],
                port_count)
    if index + count > NICS_MAX:
        return report_misuse("makeVDevice cannot make more than %d devices in all", <int>NICS_MAX)
    if count == 1 or can_fuse(settings, members, count):
        add_virtual(members, count)
    elif may_refuse:
        result = ncclInvalidUsage
    else:
        for i in range(count):
            add_virtual(&members[i], 1)
    dev[0] = index
    log_flush()
    return result


# ---- Listing

cdef void log_devices(int count) noexcept nogil:
    cdef char text[512]
    cdef size_t length = 0
    cdef int i
    text[0] = 0
    for i in range(count):
        if length < sizeof(text):
            length += snprintf(
                text + length, sizeof(text) - length, " [%d]%s/%s", i, nics[i].name,
                wire_name(nics[i].device.wire))
    log_write(LOG_INFO, "Using%s", text)


cdef bint forces_ll128(const char* protocols) noexcept nogil:
    # NCCL_PROTO holds lists, as in "LL,Simple;allreduce:^LL". NCCL uses LL128 only where it is
    # safe, unless a list forces it: by naming it, or by starting with "^" and not naming it.
    cdef bint excludes, named
    cdef size_t length
    while protocols[0] != 0:
        length = strcspn(protocols, ":;")
        if protocols[length] == c':':
            protocols += length + 1
        excludes = protocols[0] == c'^'
        protocols += excludes
        named = False
        while protocols[0] != 0 and protocols[0] != c';':
            length = strcspn(protocols, ",;")
            named |= length == 5 and strncasecmp(protocols, "LL128", 5) == 0
            protocols += length + strspn(protocols + length, ",")
        if named != excludes:
            return True
        protocols += strspn(protocols, ";")
    return False


cdef void warn_of_ll128(const Sources* sources) noexcept nogil:
    # LL128 is unsafe in host memory, where a GPU may see the two halves of a 128-byte line at
    # different times. So this warns if it is forced while some device cannot reach GPU memory.
    cdef Found found
    cdef int i = 0
    while i < port_count and (ports[i].gpu_by_address or ports[i].gpu_by_dmabuf):
        i += 1
    if (i < port_count and sources_variable(sources, "NCCL_PROTO", &found)
            and forces_ll128(found.value)):
        log_write(
            LOG_WARN, "%s is '%.100s', which forces LL128, but %s on the %s wire takes only host "
            "memory, where LL128 can give wrong data; unset it, or leave LL128 out", found.origin,
            found.value, nics[i].name, wire_name(nics[i].device.wire))


cdef bint has_word(const char* words, const char* name) noexcept nogil:
    cdef size_t length
    while words[0] != 0:
        length = strcspn(words, ",;:")
        if length == strlen(name) and strncmp(words, name, length) == 0:
            return True
        words += length + (words[length] != 0)
    return False


cdef void read_forced_groups(const Sources* sources) noexcept nogil:
    # NCCL will refuse a group that it cannot find, without saying which names it knows.
    global merge_is_forced
    cdef Found found
    cdef int i
    merge_is_forced = sources_variable(sources, "NCCL_NET_FORCE_MERGE", &found)
    for i in range(port_count if merge_is_forced else 0):
        if ports[i].wire != WIRE_UDP and has_word(found.value, ports[i].name):
            log_write(
                LOG_WARN, "%s names %s, which NCCL knows as %s under this plugin; put 'ucclpy-' "
                "before each name there", found.origin, ports[i].name, nics[i].nccl_name)
            return


cdef void read_nccls_variables() noexcept nogil:
    cdef Sources sources
    cdef Fault ignored
    if sources_open(&sources, NULL, &ignored) == OK:
        warn_of_ll128(&sources)
        read_forced_groups(&sources)
        sources_close(&sources)


cdef public int nics_discover(const Settings* settings, Fault* fault) noexcept nogil:
    global port_count
    cdef Device* devices = <Device*>calloc(DEVICES_MAX, sizeof(Device))
    cdef int count = 0
    cdef int code, i
    if devices == NULL:
        return fault_set(fault, E_MEMORY, "out of memory while listing devices")
    code = engine_devices(settings, devices, &count, fault)
    if code != OK:
        count = 0
    cdef bint same_ports = count == port_count
    for i in range(count):
        same_ports &= strcmp(ports[i].name, devices[i].name) == 0
        nic_store(settings, devices, count, i)
        ports[i] = devices[i]
    port_count = count
    if not same_ports:
        atomic_set(&usable_count, count)
    for i in range(count, atomic_get(&usable_count)):
        store_virtual(nics[i].members, nics[i].member_count, i)
    atomic_set(&told_count, count)
    if code == OK:
        log_devices(count)
        read_nccls_variables()
    free(devices)
    return code


cdef public const Nic* nic_at(int dev) noexcept nogil:
    cdef int count = atomic_get(&usable_count)
    if 0 <= dev < count:
        return &nics[dev]
    report_misuse(
        "there is no device %d: init found %d. If a port has gone since NCCL first listed them, "
        "restore it or restart this process", dev, count)
    return NULL


cdef public int nic_acquire_engine(
    const Nic* nic, const Settings* settings, Engine** engine, Fault* fault,
) noexcept nogil:
    cdef DeviceSet striped
    return stripe_members(nic.members, nic.member_count, &striped, fault) or engine_acquire(
        settings, &striped, ports, port_count, engine, fault)


# ---- NCCL's calls

cdef public ncclResult_t net_devices(int* ndev) noexcept nogil:
    ndev[0] = atomic_get(&told_count)
    return ncclSuccess


cdef ncclResult_t fill_properties(int dev, Properties* props) noexcept nogil:
    # NCCL passes uninitialised memory. Zero is right for every field that is not set here.
    cdef const Nic* nic = nic_at(dev)
    if nic == NULL:
        return ncclInvalidArgument
    memset(props, 0, sizeof(props[0]))
    props.name = nic.nccl_name
    if nic.pci_path[0] != 0:
        props.pciPath = nic.pci_path
    props.guid = nic.device.guid
    props.ptrSupport = NCCL_PTR_HOST
    if nic.device.gpu_by_address:
        props.ptrSupport |= NCCL_PTR_CUDA
    if nic.device.gpu_by_dmabuf:
        props.ptrSupport |= NCCL_PTR_DMABUF
    props.regIsGlobal = props.ptrSupport != NCCL_PTR_HOST
    props.speed = nic.device.speed_mbps
    props.port = nic.port
    props.maxComms = COMMS_MAX
    props.maxRecvs = GROUP_MAX
    if Properties is not ncclNetProperties_v8_t:
        props.vProps.ndevs = min(<size_t>nic.member_count, sizeof(props.vProps.devs) // sizeof(int))
        memcpy(props.vProps.devs, nic.members, sizeof(props.vProps.devs))
        props.maxP2pBytes = MAX_NET_SIZE
        props.maxCollBytes = MAX_COLLNET_SIZE
    if Properties is ncclNetProperties_v12_t:
        props.maxMultiRequestSize = 1
        props.railId = nic.rail
        props.planeId = nic.plane
    return ncclSuccess


cdef public ncclResult_t net_getProperties_v8(int dev, void* props) noexcept nogil:
    return fill_properties(dev, <ncclNetProperties_v8_t*>props)


cdef public ncclResult_t net_getProperties_v9(int dev, void* props) noexcept nogil:
    return fill_properties(dev, <ncclNetProperties_v9_t*>props)


cdef public ncclResult_t net_getProperties_v11(int dev, void* props) noexcept nogil:
    (<ncclNetProperties_v11_t*>props).maxMultiRequestSize = 1
    return net_getProperties_v9(dev, props)


cdef public ncclResult_t net_getProperties(int dev, void* props) noexcept nogil:
    return fill_properties(dev, <ncclNetProperties_v12_t*>props)
