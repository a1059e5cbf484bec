# The network between hosts. A packet crosses three ports: its station's uplink, the port of one
# spine towards its destination, and the destination's downlink. The spine is a hash of source,
# destination and path. Faults strike as a packet leaves the uplink, whatever its kind.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from cext.base.list cimport List, ListNode
from cext.core.packet cimport Address
from cext.sim.dice cimport Dice
from cext.sim.events cimport EventQueue
from cext.sim.faults.port cimport Port

cdef enum:
    SPINES_MAX = 16

cdef struct Datagram:
    ListNode link               # in fabric.datagrams
    ListNode queued             # its holder's
    uint32_t source         # stations
    uint32_t destination
    uint32_t path
    int64_t arrived_ns
    uint32_t length
    char* bytes

    int cargo               # pipe_nic.pxd; the rest is for the datagrams of pipes
    uint32_t end
    uint32_t sequence
    uint32_t key
    uint64_t address
    uint32_t placed_bytes
    uint64_t pipe

# Hands over a datagram, which the holder frees with fabric_discard.
ctypedef void (*Deliver)(void* holder, Datagram* datagram) noexcept nogil
# Sees each packet that leaves an uplink, before the faults; True drops it.
ctypedef bint (*Tap)(void* context, const Datagram* datagram) noexcept nogil

cdef struct Station:
    Port uplink
    Port spines[SPINES_MAX]
    Port downlink
    bint unplugged          # nothing gets in or out
    uint64_t severed_paths  # bit i: what it sends on path i is lost
    Deliver deliver
    void* holder

cdef struct Faults:
    double drop             # probabilities, for each packet
    double duplicate
    double delay
    int64_t delay_ns        # a delayed packet, or a duplicate, is held up to this long: reordering
    uint32_t dead_spines    # a bit each
    uint32_t largest_bytes  # larger packets vanish; 0: no limit

cdef struct Fabric:
    EventQueue* agenda
    Dice dice
    uint64_t hash_salt
    Faults faults
    uint32_t spine_count
    Station** stations
    uint32_t station_count
    List datagrams          # all that exist
    Tap tap
    void* tap_context

# The number of a new station whose ports all start as `port`, the uplink unbounded; or -1.
cdef extern int fabric_add_station(Fabric* fabric, const Port* port) noexcept nogil
cdef extern uint32_t fabric_spine(
    const Fabric* fabric, uint32_t source, uint32_t destination, uint32_t path) noexcept nogil
# A datagram for the caller to fill, or NULL. The destination need not exist.
cdef extern Datagram* fabric_datagram(
    Fabric* fabric, uint32_t source, uint32_t destination, uint32_t path, uint32_t length,
) noexcept nogil
cdef extern void fabric_discard(Fabric* fabric, Datagram* datagram) noexcept nogil
# Queues it on its source's uplink, and returns when it will have left.
cdef extern int64_t fabric_send(Fabric* fabric, Datagram* datagram) noexcept nogil
# Makes it arrive at that time, past every port, tap and fault.
cdef extern void fabric_inject(Fabric* fabric, Datagram* datagram, int64_t at_ns) noexcept nogil
cdef extern void fabric_destroy(Fabric* fabric) noexcept nogil


cdef inline void station_address(uint32_t station, Address* address) noexcept nogil:
    memset(address, 0, sizeof(Address))
    address.ip[0] = 0xfd
    memcpy(&address.ip[12], &station, 4)
    address.port = 4791


cdef inline uint32_t station_of(const Address* address) noexcept nogil:
    cdef uint32_t station = 0
    memcpy(&station, &address.ip[12], 4)
    return station
