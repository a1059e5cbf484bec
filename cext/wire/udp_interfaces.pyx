# Choosing network interfaces for the `udp` wire, by NCCL's rules.

from libc.errno cimport errno
from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport atoi
from libc.string cimport memset, strcmp, strcspn, strerror, strncmp
from posix.ioctl cimport ioctl
from posix.unistd cimport close

from cext.core.fault cimport E_DEVICE, OK, Fault, fault_set
from cext.core.packet cimport WIRE_UDP, Address, address_is_ipv4
from cext.wire.interface cimport (
    DEVICES_MAX, Device, WireOptions, device_locate, filter_selects, options_allow, sysfs_read)
from cext.wire.sockets cimport (
    AF_INET, AF_INET6, SOCK_CLOEXEC, SOCK_DGRAM, address_from_socket, sockaddr, socket)

cdef extern from "<ifaddrs.h>" nogil:
    struct ifaddrs:
        ifaddrs* ifa_next
        char* ifa_name
        unsigned ifa_flags
        sockaddr* ifa_addr
    int getifaddrs(ifaddrs**)
    void freeifaddrs(ifaddrs*)

cdef extern from "<net/if.h>" nogil:
    struct ifreq:
        char ifr_name[16]
        int ifr_mtu
    enum:
        IFF_UP, IFF_LOOPBACK
    unsigned if_nametoindex(const char*)

cdef extern from "<sys/ioctl.h>" nogil:
    enum:
        SIOCGIFMTU

cdef enum:
    RANKS = 5


cdef int rank_of(const ifaddrs* entry) noexcept nogil:
    # With no filter set, only the interfaces of the best rank are used.
    if strncmp(entry.ifa_name, "ib", 2) == 0:
        return 0
    if strncmp(entry.ifa_name, "docker", 6) == 0:
        return 2
    if entry.ifa_flags & IFF_LOOPBACK:
        return 3
    return 4 if strncmp(entry.ifa_name, "virbr", 5) == 0 else 1


cdef bint usable(const ifaddrs* entry, const WireOptions* options, Address* address) noexcept nogil:
    if entry.ifa_addr == NULL or not entry.ifa_flags & IFF_UP:
        return False
    cdef int family = entry.ifa_addr.sa_family
    if family != AF_INET and family != AF_INET6:
        return False
    if options.socket_family != 0 and family != options.socket_family:
        return False
    address_from_socket(address, entry.ifa_addr)
    cdef bint link_local = address.ip[0] == 0xfe and address.ip[1] & 0xc0 == 0x80
    return (
        not link_local and (options.range_is_rdma or options_allow(options, address))
        and filter_selects(options.ifname, entry.ifa_name, 1))


cdef void describe(Device* device, const ifaddrs* entry, const Address* address) noexcept nogil:
    cdef char text[64]
    cdef ifreq request
    memset(device, 0, sizeof(Device))
    device.wire = WIRE_UDP
    device.port = 1
    device.gid_index = -1
    device.address = address[0]
    snprintf(device.name, sizeof(device.name), "%s", entry.ifa_name)
    snprintf(device.interface, sizeof(device.interface), "%s", entry.ifa_name)
    device.interface[strcspn(device.interface, ":")] = 0      # eth0:1 is an alias on eth0
    device.guid = <uint64_t>if_nametoindex(device.interface)

    # Ask the kernel, since /sys may belong to another network namespace.
    cdef int fd = socket(entry.ifa_addr.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0)
    snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", device.interface)
    device.mtu = request.ifr_mtu if ioctl(fd, SIOCGIFMTU, &request) == 0 else 1500
    close(fd)
    if sysfs_read(text, sizeof(text), "/sys/class/net/%s/speed", device.interface):
        device.speed_mbps = max(atoi(text), 0)
    snprintf(text, sizeof(text), "/sys/class/net/%s/device", device.interface)
    device_locate(device, text)


cdef int collect(
    const ifaddrs* entry, const WireOptions* options, int rank, Device* devices,
) noexcept nogil:
    # One device for each interface, with its first IPv4 address if it has one.
    cdef Address address
    cdef int count = 0
    cdef int i
    while entry != NULL:
        if usable(entry, options, &address) and (rank < 0 or rank_of(entry) == rank):
            i = 0
            while i < count and strcmp(devices[i].name, entry.ifa_name) != 0:
                i += 1
            if i == count and count < DEVICES_MAX:
                describe(&devices[i], entry, &address)
                count += 1
            elif i < count and not address_is_ipv4(&devices[i].address):
                if address_is_ipv4(&address):
                    devices[i].address = address
        entry = entry.ifa_next
    return count


cdef public int udp_devices(
    const WireOptions* options, Device* devices, int* count, Fault* fault,
) noexcept nogil:
    cdef ifaddrs* entries
    cdef int rank
    count[0] = 0
    if getifaddrs(&entries) != 0:
        return fault_set(fault, E_DEVICE, "cannot list network interfaces: %s", strerror(errno))
    for rank in range(RANKS):
        if count[0] == 0:
            count[0] = collect(entries, options, rank if options.ifname[0] == 0 else -1, devices)
    freeifaddrs(entries)
    if count[0] != 0:
        return OK
    return fault_set(
        fault, E_DEVICE,
        "no network interface that is up and has an address matches UCCL_PY_IFNAME or "
        "NCCL_SOCKET_IFNAME ('%.100s'), UCCL_PY_SOCKET_FAMILY and UCCL_PY_ADDR_RANGE; compare them "
        "with `ip address`", options.ifname)
