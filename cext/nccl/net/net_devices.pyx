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
from cext.engine.engine cimport engine_devices
from cext.nccl.abi cimport (
    NCCL_INVALID_ARGUMENT, NCCL_MESSAGE_BYTES_MAX, NCCL_POINTER_CUDA, NCCL_POINTER_DMABUF,
    NCCL_POINTER_HOST, NCCL_SUCCESS, NCCL_UNDEFINED, Abilities, Identity, PropertiesV8,
    PropertiesV9, PropertiesV11, PropertiesV12)
from cext.nccl.net.net_report cimport report_misuse
from cext.settings.settings cimport Settings
from cext.settings.sources cimport Found, Sources, sources_close, sources_open, sources_variable
from cext.wire.interface cimport DEVICES_MAX, Device, filter_entry, filter_field

cdef enum:
    UNKNOWN_SPEED_MBPS = 10000      # what NCCL assumes too
    COMMS_MAX = 1 << 20

ctypedef fused Fusable:
    PropertiesV9
    PropertiesV12

cdef Nic nics[DEVICES_MAX]
cdef int64_t nic_count


cdef bint port_taken(const Nic* nic, int index) noexcept nogil:
    cdef int i
    for i in range(index):
        if nics[i].port == nic.port and (nics[i].device.guid == nic.device.guid or (
                nic.pci_path[0] != 0 and strcmp(nics[i].pci_path, nic.pci_path) == 0)):
            return True
    return False


cdef void zero_if_present(char* pci_path, int from_end, int digits) noexcept nogil:
    # A container or a virtual machine may have been given only some of a card's functions.
    cdef char merged[256]
    strcpy(merged, pci_path)
    memset(merged + strlen(merged) - from_end, c'0', digits)
    merged[strlen(merged) - 1] = c'0'
    if access(merged, F_OK) == 0:
        strcpy(pci_path, merged)


cdef void describe_as_rdma(Nic* nic, const Settings* settings) noexcept nogil:
    # From 2.29.7, NCCL lists every RDMA device for GIN under its verbs name, before it lists ours.
    snprintf(nic.nccl_name, sizeof(nic.nccl_name), "ucclpy-%s", nic.name)
    cdef const char* entry = filter_entry(settings.options.hca, nic.device.name, nic.device.port)
    if entry != NULL:
        nic.rail = filter_field(entry, 2)
        nic.plane = filter_field(entry, 3)
    # A card's ports share one PCIe link, so NCCL's own transport gives them one address: of
    # 0000:3b:02.1, it zeroes the function, 1, and for virtual functions also the device, 02.
    if nic.pci_path[0] != 0:
        zero_if_present(nic.pci_path, 1, 1)
        if settings.merge_vfs:
            zero_if_present(nic.pci_path, 4, 2)


cdef void enrol(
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
    nic.rail = nic.plane = NCCL_UNDEFINED
    if device.wire != WIRE_UDP:
        describe_as_rdma(&nic, settings)
    nic.port = device.port
    while port_taken(&nic, index):
        nic.port += 1
    # Another thread may still be reading an unchanged entry through NCCL's pointers.
    if memcmp(&nics[index], &nic, sizeof(nic)) != 0:
        memcpy(&nics[index], &nic, sizeof(nic))


cdef void announce(int count) noexcept nogil:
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
    # NCCL_PROTO is lists such as "LL,Simple;allreduce:^LL". NCCL uses LL128 only where it is safe,
    # unless a list names it, or starts with "^" and does not.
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
    # A GPU may see the two cache lines of a 128-byte line of host memory at different times.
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
            enrol(settings, devices, count, i)
        announce(count)
        warn_of_ll128(count)
    atomic_set(&nic_count, count if code == OK else 0)
    free(devices)
    return code


cdef public const Nic* nic_at(int index) noexcept nogil:
    cdef int count = atomic_get(&nic_count)
    if 0 <= index < count:
        return &nics[index]
    report_misuse("there is no device %d: init found %d", index, count)
    return NULL


cdef public int net_devices(int* count) noexcept nogil:
    count[0] = atomic_get(&nic_count)
    return NCCL_SUCCESS


cdef int describe(int index, Identity* identity, Abilities* abilities) noexcept nogil:
    cdef const Nic* nic = nic_at(index)
    if nic == NULL:
        return NCCL_INVALID_ARGUMENT
    memset(identity, 0, sizeof(Identity))
    memset(abilities, 0, sizeof(Abilities))
    identity.name = nic.nccl_name
    if nic.pci_path[0] != 0:
        identity.pci_path = nic.pci_path
    identity.guid = nic.device.guid
    identity.pointer_support = NCCL_POINTER_HOST
    if nic.device.gpu_by_address:
        identity.pointer_support |= NCCL_POINTER_CUDA
    if nic.device.gpu_by_dmabuf:
        identity.pointer_support |= NCCL_POINTER_DMABUF
    identity.registration_is_global = identity.pointer_support != NCCL_POINTER_HOST
    abilities.speed_mbps = nic.device.speed_mbps
    if abilities.speed_mbps <= 0:
        abilities.speed_mbps = UNKNOWN_SPEED_MBPS
    abilities.port = nic.port
    abilities.comms_max = COMMS_MAX
    abilities.group_max = GROUP_MAX
    return NCCL_SUCCESS


cdef int describe_fusable(int index, Fusable* properties) noexcept nogil:
    memset(properties, 0, sizeof(properties[0]))
    properties.member_count = 1
    properties.members[0] = index
    properties.p2p_bytes_max = NCCL_MESSAGE_BYTES_MAX
    properties.collective_bytes_max = NCCL_MESSAGE_BYTES_MAX // 2
    return describe(index, &properties.identity, &properties.abilities)


cdef public int net_properties_v8(int index, void* out) noexcept nogil:
    cdef PropertiesV8* properties = <PropertiesV8*>out
    return describe(index, &properties.identity, &properties.abilities)


cdef public int net_properties_v9(int index, void* out) noexcept nogil:
    return describe_fusable(index, <PropertiesV9*>out)


cdef public int net_properties_v11(int index, void* out) noexcept nogil:
    cdef PropertiesV11* properties = <PropertiesV11*>out
    properties.multi_request_max = 1
    return describe_fusable(index, &properties.v9)


cdef public int net_properties_v12(int index, void* out) noexcept nogil:
    cdef PropertiesV12* properties = <PropertiesV12*>out
    cdef int result = describe_fusable(index, properties)
    properties.multi_request_max = 1
    if result == NCCL_SUCCESS:
        properties.rail = nics[index].rail
        properties.plane = nics[index].plane
    return result
