# devices and getProperties.

from libc.stdint cimport int64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free
from libc.string cimport (
    memcmp, memcpy, memset, strcmp, strcpy, strcspn, strlen, strncasecmp, strspn)
from posix.unistd cimport F_OK, access

from cext.base.fault cimport E_MEMORY, OK, Fault, fault_set
from cext.base.log cimport LOG_INFO, LOG_WARN, log_write
from cext.base.threads cimport atomic_get, atomic_set
from cext.core.api cimport GROUP_MAX
from cext.core.packet cimport WIRE_UDP, wire_name
from cext.engine.registry cimport engine_acquire, engine_devices
from cext.nccl.abi cimport (
    MAX_COLLNET_SIZE, MAX_NET_SIZE, NCCL_NET_ID_UNDEF, NCCL_PTR_CUDA, NCCL_PTR_DMABUF,
    NCCL_PTR_HOST, ncclInvalidArgument, ncclNetProperties_v8_t, ncclNetProperties_v9_t,
    ncclNetProperties_v11_t, ncclNetProperties_v12_t, ncclResult_t, ncclSuccess)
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

ctypedef fused Properties:
    ncclNetProperties_v8_t
    ncclNetProperties_v9_t
    ncclNetProperties_v12_t

cdef Nic nics[DEVICES_MAX]
cdef int64_t nic_count
cdef Device listed[DEVICES_MAX]     # the same devices, in the form that the registry takes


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
    # Another thread may still be reading an unchanged entry through NCCL's pointers.
    if memcmp(&nics[index], &nic, sizeof(nic)) != 0:
        memcpy(&nics[index], &nic, sizeof(nic))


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


cdef void warn_of_ll128(int count) noexcept nogil:
    # LL128 is unsafe in host memory, where a GPU may see the two halves of a 128-byte line at
    # different times. So this warns if it is forced while some device cannot reach GPU memory.
    cdef Sources sources
    cdef Found found
    cdef Fault fault
    cdef int i = 0
    while i < count and (nics[i].device.gpu_by_address or nics[i].device.gpu_by_dmabuf):
        i += 1
    if i == count or sources_open(&sources, NULL, &fault) != OK:
        return
    if sources_variable(&sources, "NCCL_PROTO", &found) and forces_ll128(found.value):
        log_write(
            LOG_WARN, "%s is '%.100s', which forces LL128, but %s on the %s wire takes only host "
            "memory, where LL128 can give wrong data; unset it, or leave LL128 out", found.origin,
            found.value, nics[i].name, wire_name(nics[i].device.wire))
    sources_close(&sources)


cdef public int nics_discover(const Settings* settings, Fault* fault) noexcept nogil:
    cdef Device* devices = <Device*>calloc(DEVICES_MAX, sizeof(Device))
    cdef int count = 0
    cdef int code, i
    if devices == NULL:
        return fault_set(fault, E_MEMORY, "out of memory while listing devices")
    code = engine_devices(settings, devices, &count, fault)
    if code == OK:
        for i in range(count):
            nic_store(settings, devices, count, i)
            listed[i] = devices[i]
        log_devices(count)
        warn_of_ll128(count)
    atomic_set(&nic_count, count if code == OK else 0)
    free(devices)
    return code


cdef public const Nic* nic_at(int dev) noexcept nogil:
    cdef int count = atomic_get(&nic_count)
    if 0 <= dev < count:
        return &nics[dev]
    report_misuse("there is no device %d: init found %d", dev, count)
    return NULL


cdef public int nic_acquire_engine(
    const Nic* nic, const Settings* settings, Engine** engine, Fault* fault,
) noexcept nogil:
    cdef DeviceSet striped
    striped.count = striped.striped = 0
    return devices_stripe(&striped, &nic.device, fault) or engine_acquire(
        settings, &striped, listed, atomic_get(&nic_count), engine, fault)


cdef public ncclResult_t net_devices(int* ndev) noexcept nogil:
    ndev[0] = atomic_get(&nic_count)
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
    props.speed = nic.device.speed_mbps if nic.device.speed_mbps > 0 else UNKNOWN_SPEED_MBPS
    props.port = nic.port
    props.maxComms = COMMS_MAX
    props.maxRecvs = GROUP_MAX
    if Properties is not ncclNetProperties_v8_t:
        props.vProps.ndevs = 1
        props.vProps.devs[0] = dev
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
