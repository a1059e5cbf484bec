# Sending on the `udp` wire. Equal chunks for one peer and path go in one call, which the kernel or
# the NIC splits again (GSO). Payload is read straight from the caller's memory.

from libc.errno cimport EAGAIN, EINTR, EINVAL, EIO, EMSGSIZE, ENOBUFS, errno
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, strerror
from posix.uio cimport iovec

from cext.base.clock cimport clock_ns
from cext.base.fault cimport Fault
from cext.base.log cimport LOG_WARN, log_write
from cext.core.api cimport Core, Packet, core_advance, core_departed, core_transmit
from cext.core.packet cimport Address
from cext.wire.interface cimport Wire, address_format
from cext.wire.sockets cimport (
    CMSG_DATA, CMSG_LEN, CMSG_SPACE, IP_PKTINFO, IP_TOS, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP,
    IPV6_TCLASS, SO_BINDTODEVICE, SO_TIMESTAMPING, SOL_SOCKET, UDP_SEGMENT, SocketAddress,
    address_to_socket, cmsghdr, in_pktinfo, msghdr, sendmsg, setsockopt)
from cext.wire.udp.udp_routes cimport ROUTE_AS_IT_IS, ROUTE_ELSEWHERE, ROUTE_ON_REQUEST, route_from
from cext.wire.udp.udp_state cimport (
    BATCH_BYTES, CMSG_WORDS, DATAGRAM_BYTES, SEGMENTS_MAX, Udp, udp_departing)

cdef extern from "<linux/net_tstamp.h>" nogil:
    enum:
        SOF_TIMESTAMPING_TX_SOFTWARE

cdef enum:
    BATCH_CALLS = 32


cdef inline uint32_t size_of(const Packet* packet) noexcept nogil:
    return packet.header_bytes + packet.payload_bytes


cdef inline void* attach(
    msghdr* message, int level, int kind, uint32_t value, size_t size,
) noexcept nogil:
    # Adds an item whose data starts with `value`, and returns that data.
    cdef cmsghdr* item = <cmsghdr*>(<char*>message.msg_control + message.msg_controllen)
    item.cmsg_len = CMSG_LEN(size)
    item.cmsg_level = level
    item.cmsg_type = kind
    cdef uint64_t padded = value
    memcpy(CMSG_DATA(item), &padded, sizeof(padded))
    message.msg_controllen += CMSG_SPACE(size)
    return CMSG_DATA(item)


cdef bint bind_to_interface(Udp* udp) noexcept nogil:
    cdef uint32_t path
    for path in range(0 if udp.bound_to_interface else udp.wire.config.paths):
        if setsockopt(
                udp.senders[path], SOL_SOCKET, SO_BINDTODEVICE, udp.interface,
                sizeof(udp.interface)) != 0:
            return False
    udp.bound_to_interface = True
    return True


cdef int choose_route(Udp* udp, const Address* to) noexcept nogil:
    cdef int route = route_from(&udp.wire.config.address, udp.interface_index, to)
    # IPv4 can name the interface in each send, and IPv6 only for a whole socket.
    if route == ROUTE_ON_REQUEST and not udp.ipv4:
        route = ROUTE_AS_IT_IS if bind_to_interface(udp) else ROUTE_ELSEWHERE
    return route


cdef void warn_of_route(Udp* udp, const Address* to) noexcept nogil:
    cdef char text[46]
    udp.expects_routes = False
    address_format(to, text)
    log_write(
        LOG_WARN, "%s can reach %s only by another interface; add a route to it by %s",
        udp.wire.config.name, text, udp.interface)


cdef inline bint must_name_interface(Udp* udp, const Packet* packet) noexcept nogil:
    if packet.peer == NULL:
        return False
    if packet.peer.route == NULL:
        packet.peer.route = <void*><size_t>choose_route(udp, &packet.to)
    # Not for the calls by which ranks try their interfaces, since they may settle on another.
    if <size_t>packet.peer.route == ROUTE_ELSEWHERE and udp.expects_routes and packet.is_data:
        warn_of_route(udp, &packet.to)
    return <size_t>packet.peer.route == ROUTE_ON_REQUEST


cdef int send_datagram(Udp* udp, const Packet* packets, uint32_t count) noexcept nogil:
    # Returns 0 or an errno.
    cdef iovec parts[2 * SEGMENTS_MAX]
    cdef uint64_t ancillary[CMSG_WORDS]
    cdef SocketAddress target
    cdef msghdr message
    cdef in_pktinfo* origin
    cdef uint32_t i
    for i in range(count):
        parts[2 * i].iov_base = <void*>packets[i].header
        parts[2 * i].iov_len = packets[i].header_bytes
        parts[2 * i + 1].iov_base = <void*>packets[i].payload
        parts[2 * i + 1].iov_len = packets[i].payload_bytes
    message.msg_name = &target
    message.msg_namelen = address_to_socket(&packets.to, &target)
    message.msg_iov = parts
    message.msg_iovlen = 2 * count - (packets[count - 1].payload_bytes == 0)
    message.msg_control = ancillary
    message.msg_controllen = message.msg_flags = 0
    if count > 1:
        attach(&message, IPPROTO_UDP, UDP_SEGMENT, size_of(packets), sizeof(uint16_t))
    if packets.is_data and udp.timestamping:
        attach(&message, SOL_SOCKET, SO_TIMESTAMPING, SOF_TIMESTAMPING_TX_SOFTWARE, sizeof(int))
    if not packets.is_data and udp.control_class >= 0:
        attach(
            &message, IPPROTO_IP if udp.ipv4 else IPPROTO_IPV6, IP_TOS if udp.ipv4 else IPV6_TCLASS,
            udp.control_class, sizeof(int))
    if must_name_interface(udp, packets):
        origin = <in_pktinfo*>attach(
            &message, IPPROTO_IP, IP_PKTINFO, udp.interface_index, sizeof(in_pktinfo))
        memcpy(&origin.ipi_spec_dst, <const uint8_t*>udp.wire.config.address.ip + 12, 4)
    return errno if sendmsg(udp.senders[packets.path], &message, 0) < 0 else 0


cdef void report(Udp* udp, const Packet* packet, int error) noexcept nogil:
    cdef char text[46]
    if error == udp.last_error or error == EAGAIN or error == ENOBUFS or error == EINTR:
        return
    udp.last_error = error
    address_format(&packet.to, text)
    log_write(
        LOG_WARN, "%s cannot send to %s, and will keep trying: %s%s", udp.wire.config.name, text,
        strerror(error),
        <const char*>"; lower UCCL_PY_MTU to that of the route" if error == EMSGSIZE
        else <const char*>"")


cdef void send_run(Udp* udp, Core* core, const Packet* packets, uint32_t count) noexcept nogil:
    cdef int64_t sent_ns = clock_ns() if packets.is_data else 0
    cdef int error = send_datagram(udp, packets, count)
    cdef uint32_t i
    if count > 1 and (error == EIO or error == EINVAL):
        udp.segmenting = False
        log_write(
            LOG_WARN, "%s cannot segment UDP (%s), so each packet now costs a system call",
            udp.wire.config.name, strerror(error))
        for i in range(count):
            send_run(udp, core, packets + i, 1)
        return
    if error != 0:
        udp.wire.send_errors += count
        report(udp, packets, error)
    if not packets.is_data:
        return
    core_advance(core, sent_ns)
    if udp.timestamping and error == 0:
        udp_departing(udp, core, packets, count, sent_ns)
    else:
        for i in range(count):
            core_departed(core, packets[i].ticket, sent_ns)


cdef inline bint continues(const Packet* first, const Packet* packet) noexcept nogil:
    return (
        packet.is_data and packet.peer == first.peer and packet.path == first.path
        and size_of(packet) <= size_of(first))


cdef public int udp_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    cdef Udp* udp = <Udp*>wire
    cdef Packet* run = udp.packets
    cdef uint32_t count = 0
    cdef uint32_t total = 0
    cdef int calls = 0
    while (count != 0 or (total < BATCH_BYTES and calls < BATCH_CALLS)) and core_transmit(
            core, &run[count]):
        total += size_of(&run[count])
        if count != 0 and not continues(run, &run[count]):
            send_run(udp, core, run, count)
            calls += 1
            run[0] = run[count]
            count = 0
        count += 1
        if (not run.is_data or not udp.segmenting or count == SEGMENTS_MAX
                or size_of(&run[count - 1]) < size_of(run)
                or (count + 1) * size_of(run) > DATAGRAM_BYTES):
            send_run(udp, core, run, count)
            calls += 1
            count = 0
    if count != 0:
        send_run(udp, core, run, count)
        calls += 1
    return calls
