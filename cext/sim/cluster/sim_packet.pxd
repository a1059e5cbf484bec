# A SimPacket is a packet on a link, or a completion that a NIC gives to a process. A packet that
# arrives becomes its own completion. It holds headers, and only counts its payload.

from libc.stdint cimport int64_t, uint8_t, uint32_t

from cext.sim.events cimport prefetch

cdef enum:
    PACKET_UNIT_BYTES = 64      # a cache line
    PACKET_UNITS_MAX = 17       # the struct, and PACKET_BYTES_MIN of headers

cdef enum:
    PACKET_DATAGRAM = 1
    PACKET_SEGMENT = 2          # part of a work request on a reliable connection
    PACKET_LAST_SEGMENT = 3     # the receiver gets a completion only for this part
    PACKET_ACK = 4              # everything before `sequence` has arrived
    PACKET_NAK = 5              # an ACK which adds that the packet at `sequence` is missing
    PACKET_CNP = 6              # DCQCN's congestion notification
    PACKET_RNR_NAK = 7          # an ACK which adds that the send at `sequence` found no slot
    COMPLETION_DEPARTED = 8     # `sequence` is the ticket of a datagram that has left
    COMPLETION_ACKED = 9        # the oldest work request of a connection was acknowledged
    COMPLETION_FAILED = 10      # a connection ran out of retries
    COMPLETION_DRAINED = 11     # a destroyed QP has no completion after this one

cdef struct SimPacket:
    SimPacket* next
    void* via                   # the Egress that it last left by
    void* subject               # its Connection, or the Process that sent a datagram
    int64_t time_ns             # when the NIC made it a completion
    uint32_t destination        # the NIC that it is for, or that made the completion
    uint32_t entropy            # stands for the header fields that switches hash
    uint32_t wire_bytes
    uint32_t length             # of a datagram or message, as its receiver sees it
    uint32_t sequence
    uint32_t rank               # of the process that a datagram is for
    uint32_t lag_ns             # until the process sees the completion
    uint8_t kind
    uint8_t units               # of memory
    uint8_t marked              # by ECN
    uint8_t flags

cdef enum:
    PACKET_CONTROL_CLASS = 1    # in the traffic class that goes first, and is never paused
    PACKET_TICKETED = 2         # its sender wants COMPLETION_DEPARTED
    PACKET_ACK_REQUEST = 4      # a segment that the receiving NIC must acknowledge
    PACKET_NEEDS_SLOT = 8       # the first segment of a send, which takes a slot of the SRQ
    PACKET_HOLDS_SLOT = 16      # a completion whose slot is free again once the process reads it
    PACKET_PORT_SHIFT = 5       # the bits from here up hold the port that sent a datagram

cdef struct PacketQueue:        # all-zero memory is an empty one
    SimPacket* first
    SimPacket* last

cdef struct PacketPool:         # all-zero memory is an empty one
    SimPacket* spare[PACKET_UNITS_MAX + 1]      # by size in units
    void* slabs

# Adds spare packets of this size. False when memory is short.
cdef extern bint packet_pool_grow(PacketPool* pool, uint32_t units) noexcept nogil
cdef extern void packet_pool_destroy(PacketPool* pool) noexcept nogil


cdef inline SimPacket* packet_pool_take(
    PacketPool* pool, uint8_t kind, uint32_t header_bytes,
) noexcept nogil:
    # Returns NULL when memory is short.
    cdef uint32_t units = 1 + (header_bytes + PACKET_UNIT_BYTES - 1) // PACKET_UNIT_BYTES
    if pool.spare[units] == NULL and not packet_pool_grow(pool, units):
        return NULL
    cdef SimPacket* packet = pool.spare[units]
    pool.spare[units] = packet.next
    prefetch(packet.next)
    packet.kind = kind
    packet.marked = packet.flags = 0
    return packet


cdef inline void packet_pool_give(PacketPool* pool, SimPacket* packet) noexcept nogil:
    packet.next = pool.spare[packet.units]
    pool.spare[packet.units] = packet


cdef inline char* packet_header(const SimPacket* packet) noexcept nogil:
    return <char*>packet + PACKET_UNIT_BYTES


cdef inline void queue_append(PacketQueue* queue, SimPacket* packet) noexcept nogil:
    packet.next = NULL
    if queue.first == NULL:
        queue.first = packet
    else:
        queue.last.next = packet
    queue.last = packet


cdef inline SimPacket* queue_pop(PacketQueue* queue) noexcept nogil:
    cdef SimPacket* packet = queue.first
    if packet != NULL:
        queue.first = packet.next
    return packet
