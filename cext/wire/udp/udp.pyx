# Opening and closing the `udp` wire's sockets.

from libc.errno cimport EACCES, EADDRINUSE, EMFILE, errno
from libc.stdint cimport uint32_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, strerror
from posix.stdlib cimport posix_memalign
from posix.unistd cimport close

from cext.base.clock cimport clock_ns
from cext.base.fault cimport E_DEVICE, E_MEMORY, OK, fault_set
from cext.core.api cimport Config
from cext.core.packet cimport (
    CHUNK_ALIGN, DATA_HEADER_BYTES, PACKET_BYTES_MAX, PACKET_BYTES_MIN, PATHS_MAX, WIRE_UDP,
    Address, address_is_ipv4)
from cext.wire.interface cimport ADDRESS_TEXT_BYTES, ECN_CAPABLE, ECN_MASK, address_format
from cext.wire.profiles cimport UDP_BURST_MIN, UDP_JITTER_NS, UDP_REFILL_NS
from cext.wire.sockets cimport (
    EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLLIN, IP_MTU_DISCOVER, IP_PMTUDISC_DO, IP_RECVTOS, IP_TOS,
    IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO, IPV6_RECVTCLASS,
    IPV6_TCLASS, SO_RCVBUF, SO_RCVBUFFORCE, SO_REUSEPORT, SO_SNDBUF, SO_TIMESTAMPING,
    SO_TIMESTAMPNS, SOCK_CLOEXEC, SOCK_DGRAM, SOCK_NONBLOCK, SOL_SOCKET, UDP_GRO, UDP_SEGMENT,
    SocketAddress, address_from_socket, address_to_socket, bind, epoll_create1, epoll_ctl,
    epoll_event, getsockname, getsockopt, socket, socket_set, socklen_t)
from cext.wire.udp.udp_interfaces cimport udp_interface_is_nic, udp_is_loopback
from cext.wire.udp.udp_packets cimport udp_receive, udp_transmit
from cext.wire.udp.udp_state cimport GSO_BYTES_MAX, GSO_SEGMENTS_MAX, RECEIVE_FD_TAG, SLOTS, Udp

cdef extern from "<linux/net_tstamp.h>" nogil:
    enum:
        SOF_TIMESTAMPING_SOFTWARE, SOF_TIMESTAMPING_OPT_TSONLY

cdef enum:
    BUFFER_BYTES = 4 << 20          # asked for each socket; the receive buffer bounds the credit
    CAPACITY_WANTED = 20            # packets; large ones are halved until so many fit the buffer
    LARGE_PACKET_BYTES = 16384      # packets of this size or less are not halved
    CAPACITY_MIN = 4                # packets; the least that the core works with
    PACKET_OVERHEAD_BYTES = 1024    # what the kernel charges a socket beyond a packet's pages
    ROUNDING_BYTES_MAX = 8192       # the most that rounding up adds to a packet's buffer
    IPV4_UDP_HEADER_BYTES = 28
    IPV6_UDP_HEADER_BYTES = 48
    PAGE_BYTES = 4096
    CACHE_LINE_BYTES = 64
    GRO_BYTES_MAX = 65536           # the most that one receive can return
    SLOT_BYTES = GRO_BYTES_MAX + 2 * CACHE_LINE_BYTES   # with room to align the payload


cdef int open_bound_socket(
    const Device* device, const WireOptions* options, bint sends, int* tried,
) noexcept nogil:
    # Within a range, a receiver takes the lowest free port for itself. Senders take the highest,
    # and since nothing is addressed to those, all the engines of one user share them.
    cdef Address address = device.address
    cdef SocketAddress name
    cdef socklen_t length = address_to_socket(&address, &name)
    cdef int fd = socket(name.any.sa_family, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)
    cdef int error = EADDRINUSE
    if fd < 0:
        return -1
    if options.first_port == 0:
        tried[0] = 0
    elif sends:
        socket_set(fd, SOL_SOCKET, SO_REUSEPORT, 1)
    while error == EADDRINUSE and tried[0] <= options.last_port - options.first_port:
        address.port = options.last_port - tried[0] if sends else options.first_port + tried[0]
        tried[0] += 1
        address_to_socket(&address, &name)
        if bind(fd, &name.any, length) == 0:
            return fd
        error = errno
    close(fd)
    (&errno)[0] = error
    return -1


cdef int explain_socket_error(
    const Device* device, const WireOptions* options, Fault* fault,
) noexcept nogil:
    cdef int error = errno
    cdef const char* advice = "choose another interface with UCCL_PY_IFNAME"
    if error == EADDRINUSE and options.first_port != 0:
        return fault_set(
            fault, E_DEVICE,
            "there are not enough free UDP ports from %d to %d on %s; widen UCCL_PY_PORT_RANGE, "
            "or lower UCCL_PY_PATHS", options.first_port, options.last_port, device.name)
    if error == EADDRINUSE:
        return fault_set(
            fault, E_DEVICE,
            "there are not enough free UDP ports on %s; widen net.ipv4.ip_local_port_range, or "
            "set UCCL_PY_PORT_RANGE, within which engines share most of their ports", device.name)
    if error == EMFILE:
        advice = "raise `ulimit -n`, or lower UCCL_PY_PATHS"
    elif error == EACCES:
        advice = "start UCCL_PY_PORT_RANGE at 1024 or above"
    return fault_set(
        fault, E_DEVICE, "cannot open a UDP socket on %s: %s; %s", device.name, strerror(error),
        advice)


cdef int open_receiver(
    Udp* udp, const Device* device, const WireOptions* options, Fault* fault,
) noexcept nogil:
    cdef SocketAddress name
    cdef socklen_t length = sizeof(name)
    cdef int tried = 0
    cdef int fd = open_bound_socket(device, options, False, &tried)
    udp.receive_fd = fd
    if fd < 0 or getsockname(fd, &name.any, &length) != 0:
        return explain_socket_error(device, options, fault)
    address_from_socket(&udp.wire.config.address, &name.any)
    if not socket_set(fd, SOL_SOCKET, SO_RCVBUFFORCE, BUFFER_BYTES):
        socket_set(fd, SOL_SOCKET, SO_RCVBUF, BUFFER_BYTES)
    socket_set(fd, SOL_SOCKET, SO_TIMESTAMPNS, 1)
    socket_set(fd, IPPROTO_UDP, UDP_GRO, 1)
    if udp.ipv4:
        socket_set(fd, IPPROTO_IP, IP_RECVTOS, 1)
    else:
        socket_set(fd, IPPROTO_IPV6, IPV6_RECVTCLASS, 1)
    return OK


cdef int open_senders(
    Udp* udp, const Device* device, const WireOptions* options, Fault* fault,
) noexcept nogil:
    cdef int data_class = max(options.traffic_class, 0) & ~ECN_MASK | ECN_CAPABLE
    cdef int tried = 0
    cdef epoll_event event
    cdef uint32_t path
    cdef int fd
    udp.epoll_fd = epoll_create1(EPOLL_CLOEXEC)
    event.events = EPOLLIN
    event.data.u32 = RECEIVE_FD_TAG
    if udp.epoll_fd < 0 or (
            udp.timestamping
            and epoll_ctl(udp.epoll_fd, EPOLL_CTL_ADD, udp.receive_fd, &event) != 0):
        return explain_socket_error(device, options, fault)
    for path in range(udp.wire.config.paths):
        fd = udp.send_fds[path] = open_bound_socket(device, options, True, &tried)
        event.events = 0        # timestamps arrive as errors, which are always reported
        event.data.u32 = path
        if fd < 0 or (udp.timestamping and epoll_ctl(udp.epoll_fd, EPOLL_CTL_ADD, fd, &event) != 0):
            return explain_socket_error(device, options, fault)
        socket_set(fd, SOL_SOCKET, SO_SNDBUF, BUFFER_BYTES)
        socket_set(
            fd, SOL_SOCKET, SO_TIMESTAMPING,
            SOF_TIMESTAMPING_SOFTWARE | SOF_TIMESTAMPING_OPT_TSONLY)
        # Fragments would hash without their ports, and hide a wrong MTU behind poor speed.
        if udp.ipv4:
            socket_set(fd, IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO)
            socket_set(fd, IPPROTO_IP, IP_TOS, data_class)
        else:
            socket_set(fd, IPPROTO_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO)
            socket_set(fd, IPPROTO_IPV6, IPV6_TCLASS, data_class)
    udp.use_gso = socket_set(udp.send_fds[0], IPPROTO_UDP, UDP_SEGMENT, 0)
    return OK


cdef inline uint32_t truesize(uint32_t packet_bytes) noexcept nogil:
    # The most of a socket's buffer that one packet takes. Up to a few pages, the kernel or the NIC
    # may round a packet's memory up to a power of two.
    return packet_bytes + min(packet_bytes, <uint32_t>ROUNDING_BYTES_MAX) + PACKET_OVERHEAD_BYTES


cdef void choose_sizes(Udp* udp, uint32_t packet_bytes) noexcept nogil:
    # The kernel clamps the buffer silently. If it is small, more and smaller packets use it best.
    cdef Config* config = &udp.wire.config
    cdef int room = 0
    cdef socklen_t length = sizeof(room)
    getsockopt(udp.receive_fd, SOL_SOCKET, SO_RCVBUF, &room, &length)
    while packet_bytes > LARGE_PACKET_BYTES and room // truesize(packet_bytes) < CAPACITY_WANTED:
        packet_bytes //= 2
    config.packet_bytes = packet_bytes
    config.capacity = max(room // truesize(packet_bytes), <uint32_t>CAPACITY_MIN)
    cdef uint32_t full = packet_bytes - (packet_bytes - DATA_HEADER_BYTES) % CHUNK_ALIGN
    config.burst_max = UDP_BURST_MIN
    if udp.use_gso:
        config.burst_max = max(min(GSO_BYTES_MAX // full, GSO_SEGMENTS_MAX), UDP_BURST_MIN)


cdef void udp_close(Wire* wire) noexcept nogil:
    cdef Udp* udp = <Udp*>wire
    cdef int path
    for path in range(PATHS_MAX):
        if udp.send_fds[path] >= 0:
            close(udp.send_fds[path])
    if udp.receive_fd >= 0:
        close(udp.receive_fd)
    if udp.epoll_fd >= 0:
        close(udp.epoll_fd)
    free(udp.slot_memory)
    free(udp)


cdef Udp* allocate() noexcept nogil:
    cdef Udp* udp = <Udp*>calloc(1, sizeof(Udp))
    cdef int i
    if udp == NULL or posix_memalign(<void**>&udp.slot_memory, PAGE_BYTES, SLOTS * SLOT_BYTES) != 0:
        free(udp)
        return NULL
    udp.receive_fd = udp.epoll_fd = -1
    for i in range(PATHS_MAX):
        udp.send_fds[i] = -1
    for i in range(SLOTS):
        # A slot is placed so that a chunk's payload starts on a cache line.
        udp.slots[i].iov_base = (
            udp.slot_memory + i * SLOT_BYTES + CACHE_LINE_BYTES - DATA_HEADER_BYTES)
        udp.slots[i].iov_len = GRO_BYTES_MAX
        udp.messages[i].msg_hdr.msg_iov = &udp.slots[i]
        udp.messages[i].msg_hdr.msg_iovlen = 1
        udp.messages[i].msg_hdr.msg_name = &udp.sources[i]
        udp.messages[i].msg_hdr.msg_control = udp.ancillary[i]
    udp.slots_per_call = SLOTS
    udp.empty_ns = clock_ns()
    udp.wire.receive = udp_receive
    udp.wire.transmit = udp_transmit
    udp.wire.close = udp_close
    return udp


cdef public int udp_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault,
) noexcept nogil:
    cdef char text[ADDRESS_TEXT_BYTES]
    cdef bint ipv4 = address_is_ipv4(&device.address)
    cdef int headers = IPV4_UDP_HEADER_BYTES if ipv4 else IPV6_UDP_HEADER_BYTES
    cdef int mtu = min(device.mtu, options.mtu) if options.mtu != 0 else device.mtu
    if mtu - headers < PACKET_BYTES_MIN:
        return fault_set(
            fault, E_DEVICE, "the MTU on %s is %d; raise it, and any UCCL_PY_MTU, to at least %d",
            device.name, mtu, PACKET_BYTES_MIN + headers)
    cdef Udp* udp = allocate()
    if udp == NULL:
        return fault_set(fault, E_MEMORY, "out of memory for the udp wire")
    cdef Config* config = &udp.wire.config
    config.wire = WIRE_UDP
    config.paths = options.paths if options.paths != 0 else PATHS_MAX
    if options.paths == 0 and options.first_port != 0:      # half is left for receivers
        config.paths = min((options.last_port - options.first_port + 1) // 2, <int>PATHS_MAX)
    config.refill_ns = UDP_REFILL_NS
    config.jitter_ns = UDP_JITTER_NS
    udp.ipv4 = ipv4
    udp.control_class = options.control_traffic_class
    udp.timestamping = not udp_is_loopback(&device.address)     # loopback has no queue
    memcpy(udp.interface, device.interface, sizeof(udp.interface))
    udp.interface_index = device.guid
    udp.is_nic = udp_interface_is_nic(device)
    if open_receiver(udp, device, options, fault) or open_senders(udp, device, options, fault):
        udp_close(&udp.wire)
        return fault.code
    choose_sizes(udp, min(mtu - headers, <int>PACKET_BYTES_MAX))
    udp.wire.fd = udp.epoll_fd if udp.timestamping else udp.receive_fd
    address_format(&device.address, text)
    snprintf(
        udp.wire.description, sizeof(udp.wire.description),
        "address %s, port %u, MTU %d, %u paths (source ports), room for %u packets", text,
        <unsigned>config.address.port, mtu, config.paths, config.capacity)
    wire[0] = &udp.wire
    return OK
