# A rank's software, as its NIC sees it. Each completion reaches it in order, after the host's delay
# and a random share of its jitter. While it is paused it does nothing, but its NIC goes on.

from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcpy, memset

from cext.core.packet cimport PORTS_MAX, Address
from cext.sim.cluster.clos cimport Clos, clos_port
from cext.sim.cluster.sim_packet cimport PacketQueue, SimPacket
from cext.sim.events cimport Handler, events_add

cdef struct Process:
    Clos* clos
    Process* ranks          # the processes of its job, itself included
    uint32_t job
    uint32_t rank
    uint32_t host
    int64_t delay_ns
    int64_t jitter_ns
    int64_t retry_ns        # the timeout of its sending QPs
    uint8_t retries_max
    int64_t rnr_ns          # how long a peer's QP waits after finding no free slot here
    void (*serve)(Process* process) noexcept nogil  # runs when a completion or a wake is due
    void* software          # the transport's state, for `serve`

    int64_t pause_from_ns   # when its first pause begins
    int64_t pause_ns        # the length of each; 0 if it has none
    int64_t pause_period_ns  # from the start of one to the start of the next; 0 for only one

    PacketQueue completions     # of all its ports
    uint32_t datagrams[PORTS_MAX]   # how many of those are datagrams that arrived at each
    uint32_t capacity       # the most that may wait; more are dropped
    uint32_t free_slots[PORTS_MAX]  # of each port's SRQ
    int64_t wake_ns         # 0 if it is not about to be served

cdef extern void process_complete(Process* process, SimPacket* completion) noexcept nogil
# Takes the next completion that is due, which the caller must discard. NULL if there is none.
cdef extern SimPacket* process_poll(Process* process) noexcept nogil
# Has `serve` run no later than this time. A time in the past means now.
cdef extern void process_wake(Process* process, int64_t at_ns) noexcept nogil


cdef inline int64_t process_resumes_ns(const Process* process) noexcept nogil:
    # The first time from now on at which the process is not paused.
    cdef int64_t at_ns = process.clos.events.now_ns
    cdef int64_t into_ns = at_ns - process.pause_from_ns
    if into_ns < 0:
        return at_ns
    if process.pause_period_ns != 0:
        into_ns %= process.pause_period_ns
    return at_ns + max(process.pause_ns - into_ns, 0)


cdef inline bint process_defer(
    const Process* process, Handler handler, void* owner, void* subject,
) noexcept nogil:
    # If the process is paused, schedules the handler for when it resumes, and returns True.
    cdef int64_t resumes_ns = process_resumes_ns(process)
    if resumes_ns == process.clos.events.now_ns:
        return False
    events_add(process.clos.events, resumes_ns, handler, owner, subject)
    return True


cdef inline uint32_t process_port(const Process* process, const SimPacket* packet) noexcept nogil:
    # The port at which a packet arrives, or a completion is made.
    return clos_port(process.clos, packet.destination)


cdef inline void process_address(
    const Process* process, uint32_t port, Address* address,
) noexcept nogil:
    memset(address, 0, sizeof(Address))
    address.ip[0] = 0xfd
    address.ip[11] = port
    memcpy(&address.ip[12], &process.host, 4)
    address.port = process.rank + 1


cdef inline uint32_t rank_at(const Address* address) noexcept nogil:
    return address.port - 1


cdef inline uint32_t port_at(const Address* address) noexcept nogil:
    return address.ip[11]
