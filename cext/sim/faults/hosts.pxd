# A host of the fault simulator: one real core, which makes the engine's passes over a wire whose
# packets cross the simulated fabric.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.base.list cimport List
from cext.core.api cimport Config, Core
from cext.core.packet cimport PORTS_MAX
from cext.sim.faults.credit_audit cimport CreditAudit
from cext.sim.faults.delivery_audit cimport DeliveryAudit
from cext.sim.faults.fabric cimport Fabric
from cext.sim.faults.rc_nic cimport RcNic
from cext.wire.interface cimport Wire

cdef enum:
    SEND_SLOTS = 1024       # datagrams that its wire holds for the uplink; then it takes no more

cdef enum HostState:
    HOST_RUNNING
    HOST_LINGERING          # until the core has drained, or until `leave_ns`
    HOST_GONE               # its core can still be read

cdef struct SimPort:
    # Set before host_start
    RcNic nic               # only its number, its times and its probability of failure
    double link_bits_per_ns  # what the core is told

    SimHost* host
    uint32_t arrival_counts[2]  # datagrams, and chunks that came by pipes
    uint32_t queued         # chunks waiting for the uplink
    uint32_t next_slot
    int64_t slots_free_ns[SEND_SLOTS]   # when the datagram in each will have left
    List departures         # chunks not yet reported as gone, in the order in which they leave

cdef struct SimHost:
    Wire wire               # first, so that the wire's functions can cast it to the host

    # Set before host_start
    Fabric* fabric
    DeliveryAudit* deliveries
    uint32_t port_count
    uint32_t striped        # of its ports; the rest are spares
    int64_t reaction_ns     # from an arrival or departure to the pass that sees it
    int64_t lateness_ns     # each pass comes up to this much later still, at random
    bint timestamps         # its wire knows when each packet came or left, and not only that it has
    bint keeps_order        # off only for tests to show what follows when datagrams overtake chunks
    int64_t poll_ns         # between the passes of a caller that polls; 0 for the progress thread
    int64_t clock_offset_ns  # its clock at time zero; positive
    double clock_drift      # seconds gained each second
    SimPort ports[PORTS_MAX]

    Core* core
    CreditAudit audit
    HostState state
    bint stopped            # as by SIGSTOP: its clock runs, and packets queue up to its capacities
    List arrivals           # of all its ports
    uint64_t overflows      # datagrams that found no room
    int64_t unwatched_ns    # when the oldest arrival or departure that it has not seen happened
    uint32_t queued_max     # the most chunks that have waited for one uplink
    uint64_t passes
    uint64_t acks_held      # passes that left an ACK for the next one
    int64_t wake_ns         # of the next pass, or NEVER
    int64_t leave_ns
    uint32_t overdue_passes  # in a row, after which the core wanted another at once
    uint64_t events_seen    # the value of core.events when the script was last interrupted

# Replaces any earlier host with the same numbers. False when memory is short.
cdef extern bint host_start(SimHost* host, const Config* config) noexcept nogil
# A script brackets its calls to the core with these two, as with the engine's lock.
cdef extern Core* host_enter(SimHost* host) noexcept nogil
cdef extern void host_exit(SimHost* host) noexcept nogil
# Has it make a pass, as an arrival would.
cdef extern void host_wake(SimHost* host) noexcept nogil
# Runs the network until a DMA ticket is over, as engine_quiesce does.
cdef extern void host_quiesce(SimHost* host, uint64_t dma_ticket) noexcept nogil
cdef extern void host_stop(SimHost* host, bint stopped) noexcept nogil
# Has one port's wire die for good, as when its NIC is removed.
cdef extern void host_fail_port(SimHost* host, uint32_t index) noexcept nogil
# Ends every flow, and lingers as the engine does.
cdef extern void host_shutdown(SimHost* host) noexcept nogil
# Ends the host at once, without telling its peers.
cdef extern void host_kill(SimHost* host) noexcept nogil
cdef extern void host_destroy(SimHost* host) noexcept nogil
