# Devices.

from cext.wire.udp.udp cimport InterfaceAddress, udp_addresses


cdef int find_devices(const Settings* loaded, Device* found) except -1:
    cdef Fault fault
    cdef int code, count = 0
    with nogil:
        code = engine_devices(loaded, found, &count, &fault)
    check(code, &fault)
    return count


cdef str address_text(const packet.Address* address):
    cdef char[46] text
    address_format(address, text)
    return text_of(text)


cdef dict describe_device(const Device* device):
    return {
        "wire": text_of(packet.wire_name(device.wire)),
        "name": text_of(device.name),
        "interface": text_of(device.interface),
        "port": device.port,
        "gid_index": device.gid_index,
        "address": address_text(&device.address),
        "mtu": device.mtu,
        "speed_mbps": device.speed_mbps,
        "guid": device.guid,
        "pci_path": text_of(device.pci_path),
    }


def devices(overrides):
    """The usable devices under these "NAME=value" settings. Raises DeviceError if there is none."""
    cdef Settings loaded
    cdef Device[DEVICES_MAX] found
    load_settings(overrides, &loaded)
    return [describe_device(&found[i]) for i in range(find_devices(&loaded, found))]


def addresses(overrides):
    """Every IP address of this host, and whether these settings let the udp wire use it."""
    cdef Settings loaded
    cdef InterfaceAddress* found
    cdef Fault fault
    cdef int count
    load_settings(overrides, &loaded)
    check(udp_addresses(&loaded.options, &found, &count, &fault), &fault)
    try:
        return [
            {
                "name": text_of(found[i].name),
                "address": f"{address_text(&found[i].address)}/{found[i].prefix_bits}",
                "rank": found[i].rank,
                "allowed": found[i].allowed,
            }
            for i in range(count)
        ]
    finally:
        free(found)
