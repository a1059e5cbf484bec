# Choosing network interfaces for the `udp` wire, by NCCL's rules.

from libc.errno cimport errno
from libc.stdint cimport int64_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport atoi, calloc, free
from libc.string cimport memset, strcmp, strcspn, strerror, strncmp
from posix.ioctl cimport ioctl
from posix.unistd cimport close

from cext.base.fault cimport E_DEVICE, E_MEMORY, OK, Fault, fault_set
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport atomic_add
from cext.core.packet cimport WIRE_UDP, Address, address_is_ipv4
from cext.wire.interface cimport (
    DEVICES_MAX, Device, WireOptions, device_locate, filter_selects, options_allow, sysfs_read)
from cext.wire.sockets cimport (
    AF_INET, AF_INET6, SOCK_CLOEXEC, SOCK_DGRAM, address_from_socket, sockaddr, socket)
from cext.wire.udp.udp cimport InterfaceAddress

cdef extern from "<ifaddrs.h>" nogil:
    struct ifaddrs:
        ifaddrs* ifa_next
        char* ifa_name
        unsigned ifa_flags
        sockaddr* ifa_addr
        sockaddr* ifa_netmask
    int getifaddrs(ifaddrs**)
    void freeifaddrs(ifaddrs*)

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
    INFINIBAND, ORDINARY, DOCKER, LOOPBACK, VIRTUAL_BRIDGE, NO_CARRIER

cdef enum:
    IFF_LOWER_UP = 1 << 16      # of linux/if.h, which clashes with net/if.h

cdef int64_t skips


cdef inline bint names_some(const char* pattern) noexcept nogil:
    return pattern[0] != 0 and pattern[0] != c'^'


cdef inline bint has_carrier(const ifaddrs* entry) noexcept nogil:
    # The first flag follows the second by up to a second.
    return entry.ifa_flags & (IFF_RUNNING | IFF_LOWER_UP) != 0


cdef int rank_of(const ifaddrs* entry, const char* pattern) noexcept nogil:
    # Only the interfaces of the best rank are devices. A filter that names some makes them equal,
    # but one that only excludes is no reason to use loopback or a container's bridge.
    if not has_carrier(entry):
        return NO_CARRIER
    if names_some(pattern):
        return ORDINARY
    if pattern[0] == 0 and strncmp(entry.ifa_name, "ib", 2) == 0:
        return INFINIBAND
    if strncmp(entry.ifa_name, "docker", 6) == 0:
        return DOCKER
    if entry.ifa_flags & IFF_LOOPBACK:
        return LOOPBACK
    return VIRTUAL_BRIDGE if strncmp(entry.ifa_name, "virbr", 5) == 0 else ORDINARY


cdef bint read_entry(
    const ifaddrs* entry, const WireOptions* options, InterfaceAddress* own,
) noexcept nogil:
    cdef Address mask
    cdef int bit
    if entry.ifa_addr == NULL or not entry.ifa_flags & IFF_UP:
        return False
    cdef int family = entry.ifa_addr.sa_family
    if family != AF_INET and family != AF_INET6:
        return False
    address_from_socket(&own.address, entry.ifa_addr)
    if own.address.ip[0] == 0xfe and own.address.ip[1] & 0xc0 == 0x80:
        return False
    snprintf(own.name, sizeof(own.name), "%s", entry.ifa_name)
    address_from_socket(&mask, entry.ifa_netmask)
    for bit in range(96 if family == AF_INET else 0, 128):
        own.prefix_bits += mask.ip[bit >> 3] >> (bit & 7) & 1
    own.rank = rank_of(entry, options.ifname)
    own.allowed = (
        options.socket_family in (0, family)
        and (options.range_is_rdma or options_allow(options, &own.address))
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


cdef bint ask_kernel(const Device* device, int question, ifreq* answer) noexcept nogil:
    # Not /sys, which may belong to another network namespace.
    cdef int fd = socket(
        AF_INET if address_is_ipv4(&device.address) else AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0)
    snprintf(answer.ifr_name, sizeof(answer.ifr_name), "%s", device.interface)
    cdef bint answered = ioctl(fd, question, answer) == 0
    close(fd)
    return answered


cdef public bint udp_interface_is_nic(const Device* device) noexcept nogil:
    cdef ifreq answer
    return ask_kernel(device, SIOCGIFFLAGS, &answer) and not (
        answer.ifr_flags & (IFF_LOOPBACK | IFF_NOARP))


cdef public bint udp_is_loopback(const Address* address) noexcept nogil:
    cdef int i
    if address_is_ipv4(address):
        return address.ip[12] == 127
    for i in range(16):
        if address.ip[i] != (i == 15):
            return False
    return True


cdef void fit_nics(Device* device) noexcept nogil:
    # A routed host keeps its address on `lo`, but its packets leave by the NICs.
    cdef ifaddrs* entries
    cdef ifreq answer
    cdef Device nic = device[0]
    if udp_is_loopback(&device.address) or getifaddrs(&entries) != 0:
        return
    cdef const ifaddrs* entry = entries
    while entry != NULL:
        snprintf(nic.interface, sizeof(nic.interface), "%s", entry.ifa_name)
        if (has_carrier(entry) and not entry.ifa_flags & IFF_NOARP
                and ask_kernel(&nic, SIOCGIFMTU, &answer)):
            device.mtu = min(device.mtu, answer.ifr_mtu)
        entry = entry.ifa_next
    freeifaddrs(entries)


cdef void describe(Device* device, const InterfaceAddress* own) noexcept nogil:
    cdef char text[64]
    cdef ifreq answer
    memset(device, 0, sizeof(Device))
    device.wire = WIRE_UDP
    device.port = 1
    device.gid_index = -1
    device.address = own.address
    snprintf(device.name, sizeof(device.name), "%s", own.name)
    snprintf(device.interface, sizeof(device.interface), "%s", own.name)
    device.interface[strcspn(device.interface, ":")] = 0      # eth0:1 is an alias on eth0
    device.guid = <uint64_t>if_nametoindex(device.interface)
    device.mtu = answer.ifr_mtu if ask_kernel(device, SIOCGIFMTU, &answer) else 1500
    if sysfs_read(text, sizeof(text), "/sys/class/net/%s/speed", device.interface):
        device.speed_mbps = max(atoi(text), 0)
    snprintf(text, sizeof(text), "/sys/class/net/%s/device", device.interface)
    device_locate(device, text)


cdef void collect(const InterfaceAddress* own, Device* devices, int* count) noexcept nogil:
    # One device for each interface, with its first IPv4 address if it has one.
    cdef int i = 0
    while i < count[0] and strcmp(devices[i].name, own.name) != 0:
        i += 1
    if i == count[0] and i < DEVICES_MAX:
        describe(&devices[i], own)
        count[0] += 1
    elif i < count[0] and not address_is_ipv4(&devices[i].address):
        if address_is_ipv4(&own.address):
            devices[i].address = own.address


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
            best = min(best, addresses[i].rank)
    for i in range(total):
        if addresses[i].allowed and addresses[i].rank == best:
            collect(&addresses[i], devices, count)
        elif addresses[i].allowed and names_some(options.ifname) and atomic_add(&skips, 1) == 1:
            log_write(LOG_WARN, "skipping %s, which has no carrier", addresses[i].name)
    free(addresses)
    for i in range(count[0]):
        if strcmp(devices[i].interface, "lo") == 0:
            fit_nics(&devices[i])
    if count[0] != 0:
        return OK
    return fault_set(
        fault, E_DEVICE,
        "no network interface that is up and has an address matches UCCL_PY_IFNAME or "
        "NCCL_SOCKET_IFNAME ('%.100s'), UCCL_PY_SOCKET_FAMILY and UCCL_PY_ADDR_RANGE; compare them "
        "with `ip address`", options.ifname)
