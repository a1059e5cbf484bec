from libc.string cimport strcmp

from cext.base.fault cimport E_DEVICE, OK, fault_set
from cext.core.packet cimport PORTS_MAX, WIRE_UDP, address_is_ipv4
from cext.wire.interface cimport DEVICES_MAX


cdef bint is_same_port(const Device* a, const Device* b) noexcept nogil:
    if a.wire == WIRE_UDP:
        return strcmp(a.interface, b.interface) == 0    # an alias is no other NIC
    return strcmp(a.name, b.name) == 0 and a.port == b.port


cdef const char* conflict(const DeviceSet* devices, const Device* device) noexcept nogil:
    # Why the device cannot join the others, or NULL.
    cdef const Device* first = &devices.each[0]
    cdef int i
    for i in range(devices.count):
        if is_same_port(&devices.each[i], device):
            return "are the same port; name it once"
    if device.wire != first.wire:
        return "would use different wires; set UCCL_PY_WIRE to one that both can"
    if (device.address.lid != 0) != (first.address.lid != 0):
        return "are not both InfiniBand or both Ethernet; choose NICs of one kind"
    if address_is_ipv4(&device.address) != address_is_ipv4(&first.address):
        return "have addresses of different families; choose NICs with the same"
    return NULL


cdef public int devices_stripe(
    DeviceSet* devices, const Device* device, Fault* fault,
) noexcept nogil:
    cdef const char* why = conflict(devices, device) if devices.count != 0 else NULL
    if why != NULL:
        return fault_set(fault, E_DEVICE, "%s and %s %s", devices.each[0].name, device.name, why)
    if devices.count == PORTS_MAX:
        return fault_set(
            fault, E_DEVICE, "an engine stripes over at most %d devices; name fewer, or narrow "
            "UCCL_PY_HCA or UCCL_PY_IFNAME", <int>PORTS_MAX)
    devices.each[devices.count] = device[0]
    devices.count += 1
    devices.striped += 1
    return OK


cdef bint can_take_over(const DeviceSet* devices, const Device* device) noexcept nogil:
    # An address on `lo` stays in this host, or else is already reached by every NIC.
    cdef const Device* first = &devices.each[0]
    return (
        conflict(devices, device) == NULL and strcmp(first.interface, "lo") != 0
        and strcmp(device.interface, "lo") != 0 and device.gpu_by_address >= first.gpu_by_address
        and device.gpu_by_dmabuf >= first.gpu_by_dmabuf)


cdef int nearness(const Device* a, const Device* b) noexcept nogil:
    # The PCI bridges that two devices share count most. Then 0 goes with 1, 2 with 3 and so on, so
    # that hosts of one build agree on a spare, as they must where rails are isolated.
    cdef int shared = 0
    cdef int i = 0
    while a.pci_path[i] != 0 and a.pci_path[i] == b.pci_path[i]:
        shared += a.pci_path[i] == c'/'
        i += 1
    return shared * DEVICES_MAX - (a.address.rail ^ b.address.rail)


cdef public void devices_add_spares(
    DeviceSet* devices, const Device* candidates, int count,
) noexcept nogil:
    cdef Device* first = &devices.each[0]
    cdef const Device* best
    cdef int i
    for i in range(count):
        if is_same_port(first, &candidates[i]):
            first.address.rail = candidates[i].address.rail     # it may come from a shorter list
    while devices.count < PORTS_MAX:
        best = NULL
        for i in range(count):
            if can_take_over(devices, &candidates[i]) and (
                    best == NULL or nearness(first, &candidates[i]) > nearness(first, best)):
                best = &candidates[i]
        if best == NULL:
            return
        devices.each[devices.count] = best[0]
        devices.count += 1
