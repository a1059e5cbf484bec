from libc.errno cimport EAGAIN, EINTR, EINVAL, EIO, EMSGSIZE, ENETUNREACH, ENOBUFS, errno
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, strerror
from posix.uio cimport iovec

from cext.base.check cimport check
from cext.base.clock cimport clock_ns
from cext.base.fault cimport E_DEVICE, fault_set
from cext.base.log cimport LOG_WARN, log_write
from cext.core.api cimport (
    Arrival, Packet, core_advance, core_departed, core_receive, core_transmit, packet_is_trial)
from cext.core.packet cimport Address
from cext.wire.interface cimport (
    ADDRESS_TEXT_BYTES, ECN_CONGESTED, ECN_MASK, address_format, wire_doubt_ns)
from cext.wire.sockets cimport (
    CMSG_DATA, CMSG_FIRSTHDR, CMSG_LEN, CMSG_NXTHDR, CMSG_SPACE, IP_PKTINFO, IP_TOS, IPPROTO_IP,
    IPPROTO_IPV6, IPPROTO_UDP, IPV6_TCLASS, SO_BINDTODEVICE, SO_TIMESTAMPING, SOL_SOCKET,
    UDP_SEGMENT, SocketAddress, address_from_socket, address_to_socket, cmsghdr, in_pktinfo, msghdr,
    recvmmsg, sendmsg, setsockopt)
from cext.wire.udp.udp_departures cimport udp_collect_departures, udp_track_departure
from cext.wire.udp.udp_routes cimport (
    ROUTE_DEFAULT, ROUTE_ELSEWHERE, ROUTE_IF_NAMED, udp_classify_route)
from cext.wire.udp.udp_state cimport (
    BATCH_BYTES, CMSG_WORDS, GSO_BYTES_MAX, GSO_SEGMENTS_MAX, SLOTS, Udp, timestamp_ns,
    wall_clock_ns)

cdef extern from "<linux/net_tstamp.h>" nogil:
    enum:
        SOF_TIMESTAMPING_TX_SOFTWARE

cdef enum:
    CALLS_PER_PASS = 32         # of sendmsg, so that small packets cannot hold up receiving
    ROUTE_BITS = 2              # of a ROUTE_ value
    ROUTE_LIFE_SHIFT = 30       # a cached one lasts up to 2 ** this nanoseconds, about a second


# ---- Sending

cdef inline uint32_t packet_size(const Packet* packet) noexcept nogil:
    return packet.header_bytes + packet.payload_bytes


cdef inline void* add_cmsg(
    msghdr* message, int level, int kind, uint32_t value, size_t size,
) noexcept nogil:
    # Adds ancillary data that starts with `value`, and returns where that data is.
    cdef cmsghdr* cmsg = <cmsghdr*>(<char*>message.msg_control + message.msg_controllen)
    cmsg.cmsg_len = CMSG_LEN(size)
    cmsg.cmsg_level = level
    cmsg.cmsg_type = kind
    cdef uint64_t padded = value
    memcpy(CMSG_DATA(cmsg), &padded, sizeof(padded))
    message.msg_controllen += CMSG_SPACE(size)
    return CMSG_DATA(cmsg)


cdef bint bind_to_interface(Udp* udp) noexcept nogil:
    cdef uint32_t path
    for path in range(0 if udp.bound_to_interface else udp.wire.config.paths):
        if setsockopt(
                udp.send_fds[path], SOL_SOCKET, SO_BINDTODEVICE, udp.interface,
                sizeof(udp.interface)) != 0:
            return False
    udp.bound_to_interface = True
    return True


cdef int choose_route(Udp* udp, const Address* to) noexcept nogil:
    cdef int route = udp_classify_route(&udp.wire.config.address, udp.interface_index, to)
    # IPv4 can name the interface in each send, and IPv6 only for a whole socket.
    if route == ROUTE_IF_NAMED and not udp.ipv4:
        route = ROUTE_DEFAULT if bind_to_interface(udp) else ROUTE_ELSEWHERE
    return route


cdef void warn_of_route(Udp* udp, const Address* to) noexcept nogil:
    cdef char text[ADDRESS_TEXT_BYTES]
    udp.warned_of_route = True
    address_format(to, text)
    log_write(
        LOG_WARN, "%s can reach %s only by another interface; add a route to it by %s",
        udp.wire.config.name, text, udp.interface)


cdef inline int route_of(Udp* udp, const Core* core, const Packet* packet) noexcept nogil:
    # The core's route caches its ROUTE_ value, beside the period in which the kernel was asked.
    # An engine with several ports asks again in each period: the kernel's routes change as links
    # come and go, and one port's packets must not go on leaving by another.
    cdef size_t period = core.now_ns >> ROUTE_LIFE_SHIFT if core.ports.count > 1 else 0
    if packet.route == NULL:
        return ROUTE_DEFAULT
    cdef size_t cached = <size_t>packet.route.wire_state
    if cached == 0 or cached >> ROUTE_BITS != period:
        cached = period << ROUTE_BITS | choose_route(udp, &packet.to)
        packet.route.wire_state = <void*>cached
    return cached & ((1 << ROUTE_BITS) - 1)


cdef int send_datagram(
    Udp* udp, const Core* core, const Packet* packets, uint32_t count,
) noexcept nogil:
    # Sends the packets in one call. Returns 0 or an errno.
    check(0 < count <= GSO_SEGMENTS_MAX, "a send has no more packets than the kernel can segment")
    cdef iovec parts[2 * GSO_SEGMENTS_MAX]
    cdef uint64_t ancillary[CMSG_WORDS]
    cdef SocketAddress target
    cdef msghdr message
    cdef in_pktinfo* origin
    cdef uint32_t i
    cdef int route = route_of(udp, core, packets)
    if route == ROUTE_ELSEWHERE and udp.is_nic:
        if packet_is_trial(packets):
            return ENETUNREACH      # an answer would not show that this port connects
        # Only chunks cause the warning. Ranks try their interfaces with control packets, and may
        # then choose another.
        if packets.is_data and not udp.warned_of_route:
            warn_of_route(udp, &packets.to)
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
        add_cmsg(&message, IPPROTO_UDP, UDP_SEGMENT, packet_size(packets), sizeof(uint16_t))
    if packets.is_data and udp.timestamping:
        add_cmsg(&message, SOL_SOCKET, SO_TIMESTAMPING, SOF_TIMESTAMPING_TX_SOFTWARE, sizeof(int))
    if not packets.is_data and udp.control_class >= 0:
        add_cmsg(
            &message, IPPROTO_IP if udp.ipv4 else IPPROTO_IPV6, IP_TOS if udp.ipv4 else IPV6_TCLASS,
            udp.control_class, sizeof(int))
    if route == ROUTE_IF_NAMED:
        origin = <in_pktinfo*>add_cmsg(
            &message, IPPROTO_IP, IP_PKTINFO, udp.interface_index, sizeof(in_pktinfo))
        memcpy(&origin.ipi_spec_dst, <const uint8_t*>udp.wire.config.address.ip + 12, 4)
    return errno if sendmsg(udp.send_fds[packets.path], &message, 0) < 0 else 0


cdef void warn_of_error(Udp* udp, const Packet* packet, int error) noexcept nogil:
    cdef char text[ADDRESS_TEXT_BYTES]
    if error == udp.last_error or error == EAGAIN or error == ENOBUFS or error == EINTR:
        return
    udp.last_error = error
    address_format(&packet.to, text)
    log_write(
        LOG_WARN, "%s cannot send to %s, and will keep trying: %s%s", udp.wire.config.name, text,
        strerror(error),
        <const char*>"; lower UCCL_PY_MTU to that of the route" if error == EMSGSIZE
        else <const char*>"")


cdef void send_batch(Udp* udp, Core* core, const Packet* packets, uint32_t count) noexcept nogil:
    cdef int64_t sent_ns = clock_ns() if packets.is_data else 0
    cdef int error = send_datagram(udp, core, packets, count)
    cdef uint32_t i
    if count > 1 and (error == EIO or error == EINVAL):
        udp.use_gso = False
        log_write(
            LOG_WARN, "%s cannot segment UDP (%s), so each packet now costs a system call",
            udp.wire.config.name, strerror(error))
        for i in range(count):
            send_batch(udp, core, packets + i, 1)
        return
    if error != 0 and not packet_is_trial(packets):
        udp.wire.send_errors += count
        warn_of_error(udp, packets, error)
    if not packets.is_data:
        return
    core_advance(core, sent_ns)
    if udp.timestamping and error == 0:
        udp_track_departure(udp, core, packets, count, sent_ns)
    else:
        for i in range(count):
            core_departed(core, udp.wire.port, packets[i].ticket, sent_ns, 0)


cdef inline bint can_join_batch(const Packet* first, const Packet* packet) noexcept nogil:
    return (
        packet.is_data and packet.route == first.route and packet.path == first.path
        and packet_size(packet) <= packet_size(first))


cdef public int udp_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    cdef Udp* udp = <Udp*>wire
    cdef Packet* batch = udp.packets
    cdef uint32_t count = 0
    cdef uint32_t total = 0
    cdef int calls = 0
    while (count != 0 or (total < BATCH_BYTES and calls < CALLS_PER_PASS)) and core_transmit(
            core, wire.port, &batch[count]):
        if batch[count].path >= wire.config.paths:      # one port of several may have fewer
            batch[count].path %= wire.config.paths
        total += packet_size(&batch[count])
        if count != 0 and not can_join_batch(batch, &batch[count]):
            send_batch(udp, core, batch, count)
            calls += 1
            batch[0] = batch[count]
            count = 0
        count += 1
        # GSO cuts a send into equal packets, so only the last may be shorter.
        if (not batch.is_data or not udp.use_gso or count == GSO_SEGMENTS_MAX
                or packet_size(&batch[count - 1]) < packet_size(batch)
                or (count + 1) * packet_size(batch) > GSO_BYTES_MAX):
            send_batch(udp, core, batch, count)
            calls += 1
            count = 0
    if count != 0:
        send_batch(udp, core, batch, count)
        calls += 1
    return calls


# ---- Receiving

cdef void deliver(
    Udp* udp, Core* core, int slot, int64_t wall_offset_ns, int64_t empty_ns,
) noexcept nogil:
    # `empty_ns` is when the socket was last seen empty before this datagram was read.
    cdef msghdr* message = &udp.messages[slot].msg_hdr
    cdef cmsghdr* cmsg = CMSG_FIRSTHDR(message)
    cdef uint32_t left = udp.messages[slot].msg_len
    cdef uint32_t gro_bytes = left
    cdef Arrival arrival
    arrival.bytes = <const char*>udp.slots[slot].iov_base
    arrival.port = udp.wire.port
    arrival.placed = arrival.marked = False
    arrival.pipe = arrival.doubt_ns = 0
    arrival.arrived_ns = core.now_ns
    address_from_socket(&arrival.source, &udp.sources[slot].any)
    while cmsg != NULL:
        if cmsg.cmsg_level == SOL_SOCKET:
            arrival.arrived_ns = timestamp_ns(core, CMSG_DATA(cmsg), wall_offset_ns)
        elif cmsg.cmsg_level == IPPROTO_UDP:
            memcpy(&gro_bytes, CMSG_DATA(cmsg), sizeof(gro_bytes))
        else:
            arrival.marked = CMSG_DATA(cmsg)[0] & ECN_MASK == ECN_CONGESTED
        cmsg = CMSG_NXTHDR(message, cmsg)
    if arrival.arrived_ns == core.now_ns:       # it has no timestamp that can be believed
        arrival.doubt_ns = wire_doubt_ns(&udp.wire, empty_ns, core.now_ns)
    while True:
        arrival.length = min(gro_bytes, left)
        core_receive(core, &arrival)
        arrival.bytes += arrival.length
        left -= arrival.length
        if left == 0:
            return


cdef public int udp_receive(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    cdef Udp* udp = <Udp*>wire
    cdef int64_t empty_ns = udp.empty_ns
    cdef uint32_t largest = 1
    cdef int slot
    if wire.condemned:
        fault_set(fault, E_DEVICE, "%s has been given up", udp.interface)
        return -1
    for slot in range(<int>udp.slots_per_call):
        udp.messages[slot].msg_hdr.msg_namelen = sizeof(SocketAddress)
        udp.messages[slot].msg_hdr.msg_controllen = sizeof(udp.ancillary[slot])
    cdef int count = max(recvmmsg(udp.receive_fd, udp.messages, udp.slots_per_call, 0, NULL), 0)
    if count < <int>udp.slots_per_call:
        udp.empty_ns = core.now_ns
    if count == 0 and not udp.timestamping:
        return 0
    core_advance(core, clock_ns())
    cdef int64_t wall_offset_ns = wall_clock_ns() - core.now_ns
    # Departures go first, since the acknowledgements just read may be for them.
    cdef int departures = 0
    if udp.timestamping:
        departures = udp_collect_departures(udp, core, wall_offset_ns)
    for slot in range(count):
        deliver(udp, core, slot, wall_offset_ns, empty_ns)
        largest = max(largest, udp.messages[slot].msg_len)
    if count != 0:
        udp.slots_per_call = min(BATCH_BYTES // largest, SLOTS)
    return count + departures
