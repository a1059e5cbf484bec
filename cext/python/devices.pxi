# Settings and devices.

cdef int load_settings(overrides, Settings* loaded) except -1:
    cdef list encoded = [override.encode("utf-8", "surrogateescape") for override in overrides]
    cdef const char** texts = <const char**>calloc(len(encoded) + 1, sizeof(char*))
    cdef Fault fault
    if texts == NULL:
        raise MemoryError()
    try:
        for i, text in enumerate(encoded):
            texts[i] = <bytes>text
        return check(settings_load(loaded, False, texts, &fault), &fault)
    finally:
        free(texts)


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


def settings(overrides):
    """The value that each setting takes under these overrides and the environment."""
    cdef Settings loaded
    load_settings(overrides, &loaded)
    families = {0: None, socket.AF_INET: "AF_INET", socket.AF_INET6: "AF_INET6"}
    bits = loaded.options.range_bits
    if packet.address_is_ipv4(&loaded.options.range):
        bits -= 96
    return {
        "wire": text_of(packet.wire_name(loaded.wire)) if loaded.wire else "auto",
        "hca": text_of(loaded.options.hca),
        "ifname": text_of(loaded.options.ifname),
        "gid_index": loaded.options.gid_index,
        "addr_family": families[loaded.options.rdma_family],
        "socket_family": families[loaded.options.socket_family],
        "addr_range": (
            f"{address_text(&loaded.options.range)}/{bits}" if loaded.options.range_bits else None),
        "roce_version": loaded.options.roce_version,
        "tc": loaded.options.traffic_class,
        "control_tc": loaded.options.control_traffic_class,
        "sl": loaded.options.service_level,
        "mtu": loaded.options.mtu,
        "paths": loaded.options.paths,
        "send_qps": loaded.options.send_qps,
        "peer_timeout": loaded.peer_timeout_ns / 1e9,
        "connect_timeout": loaded.connect_timeout_ns / 1e9,
        "credit": loaded.use_credit != 0,
        "window": loaded.use_window != 0,
        "log": ("none", "warn", "info")[loaded.log_level],
    }
