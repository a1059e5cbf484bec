from libc.errno cimport errno
from libc.stdint cimport int64_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport atoi, calloc, free
from libc.string cimport memset, strcmp, strcspn, strerror, strncmp
from posix.ioctl cimport ioctl
from posix.unistd cimport close

from cext.base.fault cimport E_DEVICE, E_MEMORY, OK, fault_set
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport atomic_add
from cext.core.packet cimport WIRE_UDP, address_is_ipv4
from cext.wire.interface cimport (
    DEVICES_MAX, device_find_pci_path, filter_selects, options_allow, sysfs_read)
from cext.wire.sockets cimport (
    AF_INET, AF_INET6, SOCK_CLOEXEC, SOCK_DGRAM, address_from_socket, freeifaddrs, getifaddrs,
    ifaddrs, socket)

cdef extern from "<net/if.h>" nogil:
    struct ifreq:
        char ifr_name[16]
        int ifr_mtu
        short ifr_flags
    enum:
        IFF_UP, IFF_RUNNING, IFF_LOOPBACK, IFF_NOARP
    unsigned if_nametoindex(const char*)

cdef extern from "<sys/ioctl.h>" nogil:
    enum:
        SIOCGIFMTU, SIOCGIFFLAGS

cdef enum:
    # The kinds of interface, from the most preferred to the least.
    INFINIBAND, ORDINARY, DOCKER, LOOPBACK, VIRTUAL_BRIDGE, NO_CARRIER

cdef enum:
    IFF_LOWER_UP = 1 << 16      # of linux/if.h, which clashes with net/if.h
    ETHERNET_MTU = 1500         # bytes; assumed if the kernel will not say

cdef int64_t carrier_warnings   # atomic; only the first is logged


cdef inline bint is_inclusive(const char* pattern) noexcept nogil:
    # Whether a filter names the interfaces to use, rather than those to avoid.
    return pattern[0] != 0 and pattern[0] != c'^'


cdef inline bint has_carrier(const ifaddrs* entry) noexcept nogil:
    # IFF_RUNNING can lag behind IFF_LOWER_UP by up to a second.
    return entry.ifa_flags & (IFF_RUNNING | IFF_LOWER_UP) != 0


cdef int preference_of(const ifaddrs* entry, const char* pattern) noexcept nogil:
    # Only the interfaces of the best kind are devices. A filter that names some makes them equal,
    # but one that only excludes is no reason to use loopback or a container's bridge.
    if not has_carrier(entry):
        return NO_CARRIER
    if is_inclusive(pattern):
        return ORDINARY
    if pattern[0] == 0 and strncmp(entry.ifa_name, "ib", 2) == 0:
        return INFINIBAND
    if strncmp(entry.ifa_name, "docker", 6) == 0:
        return DOCKER
    if entry.ifa_flags & IFF_LOOPBACK:
        return LOOPBACK
    return VIRTUAL_BRIDGE if strncmp(entry.ifa_name, "virbr", 5) == 0 else ORDINARY


cdef bint read_entry(
    const ifaddrs* entry, const WireOptions* options, InterfaceAddress* found,
) noexcept nogil:
    cdef Address mask
    cdef int bit
    if entry.ifa_addr == NULL or not entry.ifa_flags & IFF_UP:
        return False
    cdef int family = entry.ifa_addr.sa_family
    if family != AF_INET and family != AF_INET6:
        return False
    address_from_socket(&found.address, entry.ifa_addr)
    if found.address.ip[0] == 0xfe and found.address.ip[1] & 0xc0 == 0x80:
        return False
    snprintf(found.name, sizeof(found.name), "%s", entry.ifa_name)
    address_from_socket(&mask, entry.ifa_netmask)
    for bit in range(96 if family == AF_INET else 0, 128):
        found.prefix_bits += mask.ip[bit >> 3] >> (bit & 7) & 1
    found.preference = preference_of(entry, options.ifname)
    found.allowed = (
        options.socket_family in (0, family)
        and (options.range_is_rdma or options_allow(options, &found.address))
        and filter_selects(options.ifname, entry.ifa_name, -1))
    return True


cdef public int udp_addresses(
    const WireOptions* options, InterfaceAddress** addresses, int* count, Fault* fault,
) noexcept nogil:
    cdef ifaddrs* entries
    cdef int room = 1
    if getifaddrs(&entries) != 0:
        return fault_set(fault, E_DEVICE, "cannot list network interfaces: %s", strerror(errno))
    cdef const ifaddrs* entry = entries
    while entry != NULL:
        room += 1
        entry = entry.ifa_next
    addresses[0] = <InterfaceAddress*>calloc(room, sizeof(InterfaceAddress))
    count[0] = 0
    entry = entries
    while entry != NULL and addresses[0] != NULL:
        count[0] += read_entry(entry, options, &addresses[0][count[0]])
        entry = entry.ifa_next
    freeifaddrs(entries)
    if addresses[0] == NULL:
        return fault_set(fault, E_MEMORY, "out of memory for the list of network interfaces")
    return OK


cdef bint interface_ioctl(const Device* device, int request, ifreq* ifr) noexcept nogil:
    # This asks a socket, because /sys may belong to another network namespace.
    cdef int fd = socket(
        AF_INET if address_is_ipv4(&device.address) else AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0)
    snprintf(ifr.ifr_name, sizeof(ifr.ifr_name), "%s", device.interface)
    cdef bint succeeded = ioctl(fd, request, ifr) == 0
    close(fd)
    return succeeded


cdef public bint udp_interface_is_nic(const Device* device) noexcept nogil:
    cdef ifreq ifr
    return interface_ioctl(device, SIOCGIFFLAGS, &ifr) and not (
        ifr.ifr_flags & (IFF_LOOPBACK | IFF_NOARP))


cdef public bint udp_is_loopback(const Address* address) noexcept nogil:
    cdef int i
    if address_is_ipv4(address):
        return address.ip[12] == 127
    for i in range(16):
        if address.ip[i] != (i == 15):
            return False
    return True


cdef void lower_mtu_to_nics(Device* device) noexcept nogil:
    # A routed host keeps its address on `lo`, but its packets leave by the NICs.
    cdef ifaddrs* entries
    cdef ifreq ifr
    cdef Device nic = device[0]
    if udp_is_loopback(&device.address) or getifaddrs(&entries) != 0:
        return
    cdef const ifaddrs* entry = entries
    while entry != NULL:
        snprintf(nic.interface, sizeof(nic.interface), "%s", entry.ifa_name)
        if (has_carrier(entry) and not entry.ifa_flags & IFF_NOARP
                and interface_ioctl(&nic, SIOCGIFMTU, &ifr)):
            device.mtu = min(device.mtu, ifr.ifr_mtu)
        entry = entry.ifa_next
    freeifaddrs(entries)


cdef void fill_device(Device* device, const InterfaceAddress* found) noexcept nogil:
    cdef char text[64]
    cdef ifreq ifr
    memset(device, 0, sizeof(Device))
    device.wire = WIRE_UDP
    device.port = 1
    device.gid_index = -1
    device.address = found.address
    snprintf(device.name, sizeof(device.name), "%s", found.name)
    snprintf(device.interface, sizeof(device.interface), "%s", found.name)
    device.interface[strcspn(device.interface, ":")] = 0      # eth0:1 is an alias on eth0
    device.guid = <uint64_t>if_nametoindex(device.interface)
    device.mtu = ifr.ifr_mtu if interface_ioctl(device, SIOCGIFMTU, &ifr) else ETHERNET_MTU
    if sysfs_read(text, sizeof(text), "/sys/class/net/%s/speed", device.interface):
        device.speed_mbps = max(atoi(text), 0)
    snprintf(text, sizeof(text), "/sys/class/net/%s/device", device.interface)
    device_find_pci_path(device, text)


cdef void add_address(const InterfaceAddress* found, Device* devices, int* count) noexcept nogil:
    # Each interface is one device, which takes the first IPv4 address if there is one.
    cdef int i = 0
    while i < count[0] and strcmp(devices[i].name, found.name) != 0:
        i += 1
    if i == count[0] and i < DEVICES_MAX:
        fill_device(&devices[i], found)
        count[0] += 1
    elif i < count[0] and not address_is_ipv4(&devices[i].address):
        if address_is_ipv4(&found.address):
            devices[i].address = found.address


cdef public int udp_devices(
    const WireOptions* options, Device* devices, int* count, Fault* fault,
) noexcept nogil:
    cdef InterfaceAddress* addresses
    cdef int total, i
    cdef int best = NO_CARRIER
    count[0] = 0
    if udp_addresses(options, &addresses, &total, fault):
        return fault.code
    for i in range(total):
        if addresses[i].allowed:
            best = min(best, addresses[i].preference)
    for i in range(total):
        if addresses[i].allowed and addresses[i].preference == best:
            add_address(&addresses[i], devices, count)
        elif (addresses[i].allowed and is_inclusive(options.ifname)
              and atomic_add(&carrier_warnings, 1) == 1):
            log_write(LOG_WARN, "skipping %s, which has no carrier", addresses[i].name)
    free(addresses)
    for i in range(count[0]):
        if options.link_mbps > 0:
            devices[i].speed_mbps = options.link_mbps
        if strcmp(devices[i].interface, "lo") == 0:
            lower_mtu_to_nics(&devices[i])
    if count[0] != 0:
        return OK
    return fault_set(
        fault, E_DEVICE,
        "no network interface that is up and has an address matches UCCL_PY_IFNAME or "
        "NCCL_SOCKET_IFNAME ('%.100s'), UCCL_PY_SOCKET_FAMILY and UCCL_PY_ADDR_RANGE; compare them "
        "with `ip address`", options.ifname)
