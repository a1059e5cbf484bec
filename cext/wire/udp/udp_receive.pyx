# Receiving on the `udp` wire: several datagrams a call, each perhaps many packets joined by GRO.

from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

from cext.base.clock cimport clock_ns
from cext.base.fault cimport Fault
from cext.core.api cimport Arrival, Core, core_advance, core_receive
from cext.wire.interface cimport Wire
from cext.wire.sockets cimport (
    CMSG_DATA, CMSG_FIRSTHDR, CMSG_NXTHDR, IPPROTO_UDP, SOL_SOCKET, SocketAddress,
    address_from_socket, cmsghdr, msghdr, recvmmsg)
from cext.wire.udp.udp_state cimport (
    BATCH_BYTES, SLOTS, Udp, stamp_ns, udp_collect_departures, wall_clock_ns)

cdef enum:
    ECN_MARKED = 3


cdef void deliver(Udp* udp, Core* core, int slot, int64_t epoch_ns) noexcept nogil:
    cdef msghdr* message = &udp.messages[slot].msg_hdr
    cdef cmsghdr* item = CMSG_FIRSTHDR(message)
    cdef uint32_t left = udp.messages[slot].msg_len
    cdef uint32_t segment = left
    cdef Arrival arrival
    arrival.bytes = <const char*>udp.slots[slot].iov_base
    arrival.placed = arrival.marked = False
    arrival.pipe = 0
    arrival.arrived_ns = core.now_ns
    address_from_socket(&arrival.source, &udp.sources[slot].any)
    while item != NULL:
        if item.cmsg_level == SOL_SOCKET:
            arrival.arrived_ns = stamp_ns(core, CMSG_DATA(item), epoch_ns)
        elif item.cmsg_level == IPPROTO_UDP:
            memcpy(&segment, CMSG_DATA(item), sizeof(segment))
        else:
            arrival.marked = CMSG_DATA(item)[0] & 3 == ECN_MARKED
        item = CMSG_NXTHDR(message, item)
    while True:
        arrival.length = min(segment, left)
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
    cdef int count = max(recvmmsg(udp.receiver, udp.messages, udp.slots_per_call, 0, NULL), 0)
    if count == 0 and not udp.timestamping:
        return 0
    core_advance(core, clock_ns())
    cdef int64_t epoch_ns = wall_clock_ns() - core.now_ns
    # Departures go first, since the acknowledgements just read may be for them.
    cdef int departures = udp_collect_departures(udp, core, epoch_ns) if udp.timestamping else 0
    for slot in range(count):
        deliver(udp, core, slot, epoch_ns)
        largest = max(largest, udp.messages[slot].msg_len)
    if count != 0:
        udp.slots_per_call = min(BATCH_BYTES // largest, SLOTS)
    return count + departures
