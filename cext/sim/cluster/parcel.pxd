# A parcel is a packet on a link, or a NIC's notice to a process. It holds headers, and only counts
# its payload.

from libc.stdint cimport int64_t, uint8_t, uint32_t

from cext.sim.events cimport prefetch

cdef enum:
    PARCEL_UNIT_BYTES = 64
    PARCEL_UNITS_MAX = 17       # the struct, and PACKET_BYTES_MIN of headers

cdef enum:
    PARCEL_DATAGRAM = 1         # also the notice of its arrival
    PARCEL_SEGMENT = 2          # of a work request on a reliable connection
    PARCEL_MESSAGE = 3          # its last segment; also the notice of its arrival
    PARCEL_ACK = 4              # everything before `sequence` has arrived
    PARCEL_NAK = 5              # and what followed has not
    PARCEL_CONGESTION = 6       # DCQCN's notification
    NOTICE_DEPARTED = 7         # `sequence` is the ticket of a datagram that has left
    NOTICE_COMPLETED = 8        # the oldest work request of a connection was acknowledged
    NOTICE_BROKEN = 9           # a connection ran out of retries

cdef struct Parcel:
    Parcel* next
    void* via                   # the Egress that it last left by
    void* subject               # its Pair; or a datagram's sending Process
    int64_t time_ns             # when the NIC made a notice of it
    uint32_t destination        # host
    uint32_t entropy            # stands for the header fields that switches hash
    uint32_t wire_bytes
    uint32_t length             # of a datagram or message, as its receiver sees it
    uint32_t sequence
    uint32_t rank               # of the process that a datagram is for
    uint32_t lag_ns             # until the process sees the notice
    uint8_t kind
    uint8_t units               # of memory
    uint8_t marked              # by ECN
    uint8_t flags

cdef enum:
    PARCEL_URGENT = 1           # in the traffic class that goes first, and is never paused
    PARCEL_TICKETED = 2         # its sender wants NOTICE_DEPARTED
    PARCEL_ASKS = 4             # a segment that wants an acknowledgement

cdef struct Parcels:            # a queue; all-zero memory is an empty one
    Parcel* first
    Parcel* last

cdef struct Depot:              # where parcels come from; all-zero memory is an empty one
    Parcel* spare[PARCEL_UNITS_MAX + 1]
    void* slabs

# False when memory is short.
cdef extern bint depot_restock(Depot* depot, uint32_t units) noexcept nogil
cdef extern void depot_destroy(Depot* depot) noexcept nogil


cdef inline Parcel* depot_take(Depot* depot, uint8_t kind, uint32_t header_bytes) noexcept nogil:
    # NULL when memory is short.
    cdef uint32_t units = 1 + (header_bytes + PARCEL_UNIT_BYTES - 1) // PARCEL_UNIT_BYTES
    if depot.spare[units] == NULL and not depot_restock(depot, units):
        return NULL
    cdef Parcel* parcel = depot.spare[units]
    depot.spare[units] = parcel.next
    prefetch(parcel.next)
    parcel.kind = kind
    parcel.marked = parcel.flags = 0
    return parcel


cdef inline void depot_give(Depot* depot, Parcel* parcel) noexcept nogil:
    parcel.next = depot.spare[parcel.units]
    depot.spare[parcel.units] = parcel


cdef inline char* parcel_header(const Parcel* parcel) noexcept nogil:
    return <char*>parcel + PARCEL_UNIT_BYTES


cdef inline void parcels_append(Parcels* queue, Parcel* parcel) noexcept nogil:
    parcel.next = NULL
    if queue.first == NULL:
        queue.first = parcel
    else:
        queue.last.next = parcel
    queue.last = parcel


cdef inline Parcel* parcels_pop(Parcels* queue) noexcept nogil:
    cdef Parcel* parcel = queue.first
    if parcel != NULL:
        queue.first = parcel.next
    return parcel
