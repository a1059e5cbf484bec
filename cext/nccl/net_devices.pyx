from libc.stdint cimport int64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memcpy, memset, strcmp

from cext.core.fault cimport E_MEMORY, OK, Fault, fault_set
from cext.core.packet cimport wire_name
from cext.core.state cimport GROUP_MAX
from cext.nccl.abi cimport (
    NCCL_INVALID_ARGUMENT, NCCL_MESSAGE_BYTES_MAX, NCCL_POINTER_CUDA, NCCL_POINTER_DMABUF,
    NCCL_POINTER_HOST, NCCL_SUCCESS, NCCL_UNDEFINED, Abilities, Identity, PropertiesV8,
    PropertiesV9, PropertiesV11, PropertiesV12)
from cext.nccl.net_report cimport report_misuse
from cext.runtime.engine cimport engine_devices
from cext.runtime.settings cimport Settings
from cext.system.log cimport LOG_INFO, log_write
from cext.system.threads cimport atomic_get, atomic_set
from cext.wire.interface cimport DEVICES_MAX, Device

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
        if nics[i].device.guid == nic.device.guid and nics[i].port == nic.port:
            return True
    return False


cdef void enrol(const Device* devices, int count, int index) noexcept nogil:
    cdef const Device* device = &devices[index]
    cdef Nic nic
    cdef int i
    memset(&nic, 0, sizeof(nic))
    memcpy(&nic.device, device, sizeof(Device))
    snprintf(nic.name, sizeof(nic.name), "%s", device.name)
    for i in range(count):
        if i != index and strcmp(devices[i].name, device.name) == 0:
            snprintf(nic.name, sizeof(nic.name), "%s:%d", device.name, device.port)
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


cdef public int nics_discover(const Settings* settings, Fault* fault) noexcept nogil:
    cdef Device* devices = <Device*>calloc(DEVICES_MAX, sizeof(Device))
    cdef int count = 0
    cdef int code, i
    if devices == NULL:
        return fault_set(fault, E_MEMORY, "out of memory while listing devices")
    code = engine_devices(settings, devices, &count, fault)
    if code == OK:
        for i in range(count):
            enrol(devices, count, i)
        announce(count)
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
    identity.name = nic.name
    if nic.device.pci_path[0] != 0:
        identity.pci_path = nic.device.pci_path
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
    properties.rail = NCCL_UNDEFINED
    properties.plane = NCCL_UNDEFINED
    return result
