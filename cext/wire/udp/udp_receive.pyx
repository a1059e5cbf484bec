from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

from cext.base.clock cimport clock_ns
from cext.core.api cimport Arrival, core_advance, core_receive
from cext.wire.interface cimport ECN_CONGESTED, ECN_MASK
from cext.wire.sockets cimport (
    CMSG_DATA, CMSG_FIRSTHDR, CMSG_NXTHDR, IPPROTO_UDP, SOL_SOCKET, SocketAddress,
    address_from_socket, cmsghdr, msghdr, recvmmsg)
from cext.wire.udp.udp_departures cimport udp_collect_departures
from cext.wire.udp.udp_state cimport BATCH_BYTES, SLOTS, Udp, timestamp_ns, wall_clock_ns


cdef void deliver(Udp* udp, Core* core, int slot, int64_t wall_offset_ns) noexcept nogil:
    cdef msghdr* message = &udp.messages[slot].msg_hdr
    cdef cmsghdr* cmsg = CMSG_FIRSTHDR(message)
    cdef uint32_t left = udp.messages[slot].msg_len
    cdef uint32_t gro_bytes = left
    cdef Arrival arrival
    arrival.bytes = <const char*>udp.slots[slot].iov_base
    arrival.placed = arrival.marked = False
    arrival.pipe = 0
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
    while True:
        arrival.length = min(gro_bytes, left)
        core_receive(core, &arrival)
        arrival.bytes += arrival.length
        left -= arrival.length
        if left == 0:
            return


cdef public int udp_receive(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    cdef Udp* udp = <Udp*>wire
    cdef uint32_t largest = 1
    cdef int slot
    for slot in range(<int>udp.slots_per_call):
        udp.messages[slot].msg_hdr.msg_namelen = sizeof(SocketAddress)
        udp.messages[slot].msg_hdr.msg_controllen = sizeof(udp.ancillary[slot])
    cdef int count = max(recvmmsg(udp.receive_fd, udp.messages, udp.slots_per_call, 0, NULL), 0)
    if count == 0 and not udp.timestamping:
        return 0
    core_advance(core, clock_ns())
    cdef int64_t wall_offset_ns = wall_clock_ns() - core.now_ns
    # Departures go first, since the acknowledgements just read may be for them.
    cdef int departures = 0
    if udp.timestamping:
        departures = udp_collect_departures(udp, core, wall_offset_ns)
    for slot in range(count):
        deliver(udp, core, slot, wall_offset_ns)
        largest = max(largest, udp.messages[slot].msg_len)
    if count != 0:
        udp.slots_per_call = min(BATCH_BYTES // largest, SLOTS)
    return count + departures
