# A rank's software, as its NIC sees it. Each completion reaches it in order, after the host's delay
# and a random share of its jitter.

from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy, memset

from cext.core.packet cimport Address
from cext.sim.cluster.clos cimport Clos
from cext.sim.cluster.sim_packet cimport PacketQueue, SimPacket

cdef struct Process:
    Clos* clos
    uint32_t rank
    uint32_t host
    int64_t delay_ns
    int64_t jitter_ns
    void (*serve)(Process* process) noexcept nogil  # runs when a completion or a wake is due
    void* software          # the transport's state, for `serve`

    PacketQueue completions
    uint32_t datagrams      # how many of the completions are arrived datagrams
    uint32_t capacity       # the most that may wait; more are dropped
    int64_t wake_ns         # 0 if it is not about to be served

cdef extern void process_complete(Process* process, SimPacket* completion) noexcept nogil
# Takes the next completion that is due, which the caller must discard. NULL if there is none.
cdef extern SimPacket* process_poll(Process* process) noexcept nogil
# Has `serve` run no later than this time. A time in the past means now.
cdef extern void process_wake(Process* process, int64_t at_ns) noexcept nogil


cdef inline void process_address(const Process* process, Address* address) noexcept nogil:
    memset(address, 0, sizeof(Address))
    address.ip[0] = 0xfd
    memcpy(&address.ip[12], &process.host, 4)
    address.port = process.rank + 1


cdef inline uint32_t rank_at(const Address* address) noexcept nogil:
    return address.port - 1
