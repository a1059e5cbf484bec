# The network between hosts. A packet crosses three ports: its source's uplink, the port of one
# spine towards its destination, and the destination's downlink. The spine is a hash of source,
# destination and path. Faults strike as a packet leaves the uplink, whatever its kind.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from cext.base.list cimport List, ListNode
from cext.core.packet cimport Address
from cext.sim.events cimport EventQueue
from cext.sim.faults.port cimport Port
from cext.sim.rng cimport Rng

cdef enum:
    SPINES_MAX = 16

cdef struct Datagram:
    ListNode node           # in fabric.datagrams
    ListNode queued         # in its destination's receive queue
    uint32_t source         # the hosts' numbers
    uint32_t destination
    uint32_t path
    void* receiver          # the destination's, while it is queued there
    int64_t arrived_ns
    bint marked             # with ECN's congestion mark
    uint32_t length
    char* bytes

    int opcode              # see rc_nic.pxd; only the packets of RC QPs use the fields below
    uint32_t qp_number      # at the destination
    uint32_t sequence
    uint32_t rkey
    uint64_t address
    uint32_t placed_bytes   # written by the packet before this one
    uint64_t pipe           # the destination's id for the pipe

# Hands over a datagram, which the receiver frees with fabric_discard.
ctypedef void (*Deliver)(void* context, Datagram* datagram) noexcept nogil
# Sees each packet that leaves an uplink, before the faults; True drops it.
ctypedef bint (*Tap)(void* context, const Datagram* datagram) noexcept nogil

cdef struct HostPorts:
    # One NIC's attachment to the fabric: its uplink, and the ports that lead to it. To the fabric,
    # each NIC of a host is a host of its own.
    Port uplink
    Port spines[SPINES_MAX]
    Port downlink
    bint unplugged          # nothing gets in or out
    uint32_t rail           # it reaches only those on the same
    int64_t hold_ns         # what it sends is held up for this long
    uint64_t severed_paths  # bit i: what it sends on path i is lost
    Deliver deliver
    void* context

cdef struct Faults:
    double drop             # probabilities, for each packet
    double duplicate
    double mark
    double delay
    int64_t delay_ns        # a delayed packet, or a duplicate, is held for up to this long
    uint32_t dead_spines    # a bit each
    uint32_t largest_bytes  # larger packets vanish; 0: no limit

cdef struct Fabric:
    EventQueue* events
    Rng rng
    uint64_t hash_salt
    Faults faults
    uint32_t spine_count
    HostPorts** hosts
    uint32_t host_count
    List datagrams          # all that exist
    Tap tap
    void* tap_context

# Adds ports for one more host, and returns its number, or -1 when memory is short. Each port is a
# copy of `port`, except that the uplink's buffer is unbounded.
cdef extern int fabric_add_host(Fabric* fabric, const Port* port) noexcept nogil
# A datagram for the caller to fill, or NULL. The destination need not exist.
cdef extern Datagram* fabric_datagram(
    Fabric* fabric, uint32_t source, uint32_t destination, uint32_t path, uint32_t length,
) noexcept nogil
cdef extern void fabric_discard(Fabric* fabric, Datagram* datagram) noexcept nogil
# Queues a datagram on its source's uplink, and returns when it will have left.
cdef extern int64_t fabric_send(Fabric* fabric, Datagram* datagram) noexcept nogil
# Makes a datagram arrive at that time, past every port, tap and fault.
cdef extern void fabric_inject(Fabric* fabric, Datagram* datagram, int64_t at_ns) noexcept nogil
cdef extern void fabric_destroy(Fabric* fabric) noexcept nogil


cdef inline void host_address(uint32_t number, Address* address) noexcept nogil:
    memset(address, 0, sizeof(Address))
    address.ip[0] = 0xfd
    memcpy(&address.ip[12], &number, 4)
    address.port = 4791     # RoCEv2's


cdef inline uint32_t host_number(const Address* address) noexcept nogil:
    cdef uint32_t number = 0
    memcpy(&number, &address.ip[12], 4)
    return number
