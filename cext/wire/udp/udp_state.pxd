# What the parts of the `udp` wire share.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec
from posix.uio cimport iovec

from cext.base.clock cimport timespec_ns
from cext.base.fault cimport Fault
from cext.core.api cimport TX_QUEUE_MAX, Core, Packet
from cext.core.packet cimport PATHS_MAX, Address
from cext.wire.interface cimport Device, Wire
from cext.wire.sockets cimport SocketAddress, mmsghdr

cdef enum:
    SEGMENTS_MAX = 64           # the kernel's limit for one segmented send
    DATAGRAM_BYTES = 65487      # and for its size
    SLOTS = 16
    SLOT_BYTES = 65536 + 128
    CMSG_WORDS = 16
    BATCH_BYTES = 262144        # handled in one call, so that it is still in cache when it is used

cdef struct Departure:
    # One send that is in the host's queue.
    int64_t sent_ns             # 0 once it has left
    uint32_t ticket             # of its first chunk
    uint32_t chunks
    uint32_t path

cdef struct Udp:
    Wire wire
    int receiver
    int senders[PATHS_MAX]
    int epoll
    bint ipv4
    bint segmenting             # the kernel and the NIC can split a large send
    int control_class           # traffic class of control packets, or -1 if it is that of data
    int last_error

    char interface[16]
    int interface_index
    bint expects_routes         # warn if a peer can be reached only by another interface
    bint bound_to_interface

    # A ring, oldest first. Unused if the interface has no queue, or gives no timestamps.
    bint timestamping
    Departure departures[TX_QUEUE_MAX]
    uint32_t departure_first
    uint32_t departure_next
    int64_t timestamps_missed   # lately, less those that came

    char* slot_memory
    uint32_t slots_per_call
    mmsghdr messages[SLOTS]
    iovec slots[SLOTS]
    SocketAddress sources[SLOTS]
    uint64_t ancillary[SLOTS][CMSG_WORDS]

    Packet packets[SEGMENTS_MAX + 1]

cdef extern bint udp_is_loopback(const Address* address) noexcept nogil
# False for `lo` and dummy interfaces, which on routed hosts hold the address of all the NICs.
cdef extern bint udp_interface_is_nic(const Device* device) noexcept nogil
cdef extern int udp_receive(Wire* wire, Core* core, Fault* fault) noexcept nogil
cdef extern int udp_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil
# Notes that a run of chunks has been handed to the kernel.
cdef extern void udp_departing(
    Udp* udp, Core* core, const Packet* first, uint32_t chunks, int64_t sent_ns) noexcept nogil
# Tells the core of those that have since left the host, and returns how many sends that was.
cdef extern int udp_collect_departures(Udp* udp, Core* core, int64_t epoch_ns) noexcept nogil


cdef inline int64_t wall_clock_ns() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_REALTIME, &time)
    return timespec_ns(&time)


cdef inline int64_t stamp_ns(const Core* core, const void* stamp, int64_t epoch_ns) noexcept nogil:
    # Kernel timestamps are in wall-clock time, which is `epoch_ns` ahead and can be stepped.
    cdef int64_t time_ns = timespec_ns(<const timespec*>stamp) - epoch_ns
    return time_ns if core.now_ns - 1000000000 < time_ns < core.now_ns else core.now_ns
