# The hosts' RoCEv2 NICs. Each has one queue of datagrams and any number of reliable connections,
# which take turns at the link, a packet each; acknowledgements go first. A connection recovers by
# go-back-N, and is paced by DCQCN.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.base.pool cimport Pool
from cext.sim.cluster.clos cimport Clos, Egress
from cext.sim.cluster.dcqcn cimport Dcqcn, DcqcnSettings
from cext.sim.cluster.parcel cimport Parcel, Parcels
from cext.sim.cluster.process cimport Process

cdef enum:
    WORK_HEADER_BYTES = 64

cdef struct Work:
    # An RDMA write followed by a send; either may be empty. The receiver is told of the whole, and
    # each end's notice has `header`.
    uint64_t id
    Work* next
    uint32_t write_bytes
    uint32_t send_bytes
    uint32_t first          # sequence numbers
    uint32_t first_of_send
    uint32_t stop
    char header[WORK_HEADER_BYTES]

cdef struct PairEnd:
    Pair* pair
    Process* process
    bint open               # a closed end ignores its packets
    uint64_t name           # its owner's

cdef struct Pair:
    # A reliable connection, used one way: the queue pairs at both its ends.
    uint64_t id
    Pair* next              # in its NIC's round
    Work* cursor            # the one that holds `sending`
    uint32_t sending        # sequence numbers: the next to go
    uint32_t acknowledged
    uint32_t highest        # one past the highest that went
    uint32_t posted
    uint32_t entropy
    uint8_t waiting         # in the round, or for its pacer
    uint8_t timing          # an event will check for a timeout
    uint8_t retries
    uint8_t refused         # receiver: it has sent a NAK for `expected`
    uint8_t urgent          # in the traffic class that goes first; for small messages only
    double paced_ns
    Dcqcn dcqcn
    Work* oldest
    Work* newest
    int64_t progress_ns

    uint32_t expected       # receiver
    int64_t next_notification_ns
    PairEnd sender
    PairEnd receiver

cdef struct Nic:
    Nics* nics
    Egress* uplink
    Parcels urgent
    Parcels answers
    Parcels datagrams
    Pair datagram_turn      # stands for those in the round
    uint32_t turn_bytes     # sent in that turn
    Pair* first             # the round
    Pair* last
    Parcel* leaving         # the notice for the packet on the link

cdef struct NicTally:
    uint64_t segments       # first transmissions
    uint64_t segments_resent
    uint64_t notifications
    uint64_t overflows      # datagrams that a process had no room for

cdef struct Nics:
    # Set before nics_start
    Clos* clos
    Process* processes      # by rank
    uint32_t mtu            # of verbs
    uint32_t datagram_overhead_bytes
    int64_t retry_ns
    uint8_t retries_max
    DcqcnSettings dcqcn

    Nic* by_host
    Pool pairs
    Pool works
    NicTally tally

# Plugs a NIC into each host's link. False when memory is short.
cdef extern bint nics_start(Nics* nics) noexcept nogil
cdef extern void nics_destroy(Nics* nics) noexcept nogil
# Sends a PARCEL_DATAGRAM whose header, length, rank, flags and any ticket are set.
cdef extern void nics_send(
    Nics* nics, Process* sender, Parcel* datagram, uint32_t label) noexcept nogil

# A connection with both ends closed, which lasts as long as the NICs. NULL ends the run.
cdef extern Pair* pair_create(
    Nics* nics, Process* sender, Process* receiver, uint32_t label) noexcept nogil
cdef extern void pair_post(
    Nics* nics, Pair* pair, uint32_t write_bytes, uint32_t send_bytes, const void* header,
    uint32_t header_bytes) noexcept nogil
# Work that a sender has not finished is dropped without a notice.
cdef extern void pair_close(Nics* nics, PairEnd* end) noexcept nogil
