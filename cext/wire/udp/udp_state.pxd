# What the parts of the `udp` wire share.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec
from posix.uio cimport iovec

from cext.base.clock cimport timespec_ns
from cext.core.api cimport TX_QUEUE_MAX, Core, Packet
from cext.core.packet cimport PACKET_BYTES_MAX, PATHS_MAX
from cext.wire.interface cimport Wire
from cext.wire.sockets cimport SocketAddress, mmsghdr

cdef enum:
    # With generic segmentation offload (GSO), one send carries several packets.
    GSO_SEGMENTS_MAX = 64       # the kernel's limit on the packets in one send
    GSO_BYTES_MAX = PACKET_BYTES_MAX    # together they must fit in one datagram
    SLOTS = 16                  # receive buffers, and so the most datagrams that one call takes
    CMSG_WORDS = 16             # room for the ancillary data of one datagram, in 8-byte words
    BATCH_BYTES = 262144        # handled in one call, so that it is still in cache when it is used
    RECEIVE_FD_TAG = PATHS_MAX  # epoll data of the receiving socket; a sending one has its path
    TIMESTAMP_AGE_MAX_NS = 1000000000   # an older timestamp means that the wall clock was stepped

cdef struct Departure:
    # One send that is in the host's queue.
    int64_t sent_ns             # 0 once it has left
    uint32_t ticket             # of its first chunk
    uint32_t chunks
    uint32_t path

cdef struct Udp:
    Wire wire
    int receive_fd
    int send_fds[PATHS_MAX]
    int epoll_fd
    bint ipv4
    bint use_gso                # the kernel and the NIC can split a large send
    int control_class           # traffic class of control packets, or -1 if it is that of data
    int last_error              # the errno that was last logged, which is not logged again

    char interface[16]
    int interface_index
    bint is_nic                 # so a peer should not be reached only by another interface
    bint warned_of_route
    bint bound_to_interface

    # A ring of sends, oldest first. It is unused if the interface has no queue, or gives no
    # timestamps.
    bint timestamping
    Departure departures[TX_QUEUE_MAX]
    uint32_t departure_first
    uint32_t departure_next
    int64_t timestamps_missed   # sends that got no timestamp, less those that got one

    int64_t empty_ns            # when the receiving socket was last seen empty
    char* slot_memory
    uint32_t slots_per_call
    mmsghdr messages[SLOTS]
    iovec slots[SLOTS]
    SocketAddress sources[SLOTS]
    uint64_t ancillary[SLOTS][CMSG_WORDS]

    Packet packets[GSO_SEGMENTS_MAX + 1]    # those of one send, and the first of the next


cdef inline int64_t wall_clock_ns() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_REALTIME, &time)
    return timespec_ns(&time)


cdef inline int64_t timestamp_ns(
    const Core* core, const void* timestamp, int64_t wall_offset_ns,
) noexcept nogil:
    # Converts a kernel timestamp to the core's time. The kernel uses the wall clock, which is
    # `wall_offset_ns` ahead and can be stepped, so an implausible result is replaced by now.
    cdef int64_t time_ns = timespec_ns(<const timespec*>timestamp) - wall_offset_ns
    return time_ns if core.now_ns - TIMESTAMP_AGE_MAX_NS < time_ns < core.now_ns else core.now_ns
