# A NIC with pipes (core/pipe_api.pxd), for the fault-testing network.
#
# Like a real one it works whether or not its host is running, reads a payload anew for each try,
# and places any write that reaches an open end in order, without asking the core. Only closing that
# end stops a late one.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.base.list cimport List
from cext.core.api cimport Core, Packet
from cext.sim.faults.delivery_audit cimport DeliveryAudit
from cext.sim.faults.fabric cimport Datagram, Fabric

cdef enum:
    CARGO_DATAGRAM = 0
    CARGO_WRITE = 1
    CARGO_PLACED = 2        # the header that follows a write
    CARGO_SEND = 3
    CARGO_RECEIPT = 4       # the NIC's own acknowledgement

cdef struct PipeNic:        # all-zero memory is one that has had no order
    # Set by its host
    Fabric* fabric
    DeliveryAudit* deliveries
    Core* core
    uint32_t station
    int64_t order_ns        # how long each order takes; they are done one at a time
    int64_t retry_ns        # of silence, after which a pipe sends everything again
    double order_failures   # probability
    void (*alert)(void* host) noexcept nogil    # there is something to report
    void* host

    bint dead
    int64_t busy_until_ns
    List jobs               # orders in progress
    List reports
    List ends               # open
    List closed
    uint32_t count[2]       # of `ends`: incoming, outgoing
    uint32_t chunks         # taken and not yet reported released

cdef extern void nic_take_orders(PipeNic* nic) noexcept nogil
cdef extern void nic_send(PipeNic* nic, const Packet* packet) noexcept nogil
# Takes in a datagram of a pipe. True if the host should now get it, as a chunk from `pipe`.
cdef extern bint nic_arrive(PipeNic* nic, Datagram* datagram, bint host_has_room) noexcept nogil
cdef extern void nic_report(PipeNic* nic) noexcept nogil
cdef extern void nic_destroy(PipeNic* nic) noexcept nogil
