# The hosts' RoCEv2 NICs. Each has one queue of datagrams and any number of reliable connections,
# which take turns at the link, a packet each; acknowledgements go first. A connection recovers by
# go-back-N, and is paced by DCQCN. A send takes a slot of the receiving process's SRQ. If none is
# free, the receiver replies with an RNR NAK, and the sender tries again after a wait, for ever.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.base.pool cimport Pool
from cext.sim.cluster.clos cimport Clos, Egress
from cext.sim.cluster.dcqcn cimport Dcqcn, DcqcnConfig
from cext.sim.cluster.process cimport Process
from cext.sim.cluster.sim_packet cimport PacketQueue, SimPacket

cdef enum:
    WORK_HEADER_BYTES = 64  # room for a chunk's header

cdef struct WorkRequest:
    # An RDMA write followed by a send; either may be empty. Each end gets one completion for the
    # whole, which carries `header`, unless the connection is unsignalled.
    uint64_t id             # for the pool
    WorkRequest* next
    uint32_t write_bytes
    uint32_t send_bytes
    uint32_t first          # sequence numbers: of its first segment,
    uint32_t first_of_send  # of the first after the write,
    uint32_t stop           # and one past its last
    char header[WORK_HEADER_BYTES]

cdef struct Qp:
    Connection* connection
    Process* process
    uint32_t nic
    bint open               # a QP that is not open ignores its packets
    uint64_t pipe           # the core's id for it

cdef struct Connection:
    # A reliable connection, used one way: the QPs at both its ends.
    uint64_t id             # for the pool
    Connection* next        # in its NIC's round robin
    WorkRequest* cursor     # the work request that holds `sending`
    uint32_t sending        # the sequence number to send next
    uint32_t acknowledged   # the lowest that is not acknowledged
    uint32_t highest        # one past the highest that was sent
    uint32_t posted         # one past the highest that was posted
    uint32_t entropy
    uint8_t scheduled       # it is in the round robin, or waits for its pacer
    uint8_t timer_armed     # an event will check for a timeout
    uint8_t retries
    uint8_t nak_sent        # the receiver has sent a NAK for `expected`
    uint8_t holds_slot      # the receiver has taken one for a send that is still arriving
    uint8_t control_class   # it goes first and is not paced; for small messages only
    uint8_t unsignalled     # its sender gets no completion for what is acknowledged
    double paced_ns         # when DCQCN lets the next segment go
    int64_t resume_ns       # when the wait after an RNR NAK ends
    Dcqcn dcqcn
    WorkRequest* oldest
    WorkRequest* newest
    int64_t progress_ns     # when the retry timer last started

    uint32_t expected       # the sequence number that the receiver takes next
    int64_t next_notification_ns
    Qp sender
    Qp receiver

cdef struct Nic:
    Nics* nics
    Egress* uplink
    PacketQueue control
    PacketQueue acks
    PacketQueue datagrams
    Connection datagram_turn    # stands for `datagrams` in the round robin
    uint32_t turn_bytes         # sent in that turn
    Connection* first           # the round robin
    Connection* last
    SimPacket* leaving          # the completion for the datagram that is on the link

cdef struct NicCounters:
    uint64_t segments       # first transmissions
    uint64_t segments_resent
    uint64_t notifications  # CNPs
    uint64_t overflows      # datagrams that a process had no room for
    uint64_t rnr_naks       # sends that found no free slot

cdef struct Nics:
    # Set before nics_start
    Clos* clos
    uint32_t mtu            # of verbs
    uint32_t datagram_overhead_bytes
    DcqcnConfig dcqcn

    Nic* each
    Pool connections
    Pool work_requests
    NicCounters counters

# Attaches a NIC to each of the hosts' links. False when memory is short.
cdef extern bint nics_start(Nics* nics) noexcept nogil
cdef extern void nics_destroy(Nics* nics) noexcept nogil
# Sends a PACKET_DATAGRAM whose header, length, rank, destination, flags and any ticket are set.
cdef extern void nics_send(
    Nics* nics, Process* sender, uint32_t port, SimPacket* datagram, uint32_t flow_label,
) noexcept nogil

# Makes a connection whose QPs are not open yet, and which lasts as long as the NICs. When memory is
# short, this ends the run and returns NULL.
cdef extern Connection* connection_create(
    Nics* nics, Process* sender, uint32_t sender_port, Process* receiver, uint32_t receiver_port,
    uint32_t flow_label) noexcept nogil
# Posts a WorkRequest. Both its completions carry a copy of the header.
cdef extern void connection_post(
    Nics* nics, Connection* connection, uint32_t write_bytes, uint32_t send_bytes,
    const void* header, uint32_t header_bytes) noexcept nogil
# A sending QP's unfinished work requests are dropped without a completion.
cdef extern void qp_destroy(Nics* nics, Qp* qp) noexcept nogil
