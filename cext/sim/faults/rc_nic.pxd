# A NIC with RC QPs, which carries the pipes (core/pipe_api.pxd) of a host of the fault simulator.
#
# Like a real one it works whether or not its host is running, reads a payload anew for each try,
# and places any write that reaches an open QP in order, without asking the core. Only destroying
# that QP stops a late write. It acknowledges a chunk once that is in its host's queue of arrivals,
# which is read in order, and before the news that a QP has been destroyed.

from libc.stdint cimport int64_t, uint32_t

from cext.base.list cimport List
from cext.core.api cimport Core, Packet
from cext.sim.faults.delivery_audit cimport DeliveryAudit
from cext.sim.faults.fabric cimport Datagram, Fabric

cdef enum:
    OPCODE_DATAGRAM = 0     # not a QP's packet
    OPCODE_WRITE = 1
    OPCODE_PLACED = 2       # the header that follows a write
    OPCODE_SEND = 3
    OPCODE_ACK = 4          # the NIC's own acknowledgement
    OPCODE_ROOM = 5         # a chunk found no room, and there is some now; stands for the RNR timer

cdef struct RcNic:          # all-zero memory is one that has no QP
    # Set by its host
    Fabric* fabric
    DeliveryAudit* deliveries
    Core* core
    uint32_t port           # the core's number for it
    uint32_t number         # in the fabric
    int64_t command_ns      # how long each QP command takes; they are done one at a time
    int64_t retry_ns        # of silence, after which a QP sends everything again
    double command_failure_probability
    void (*on_completion)(void* host) noexcept nogil  # nic_report has something to report
    void* host

    bint dead               # its host is gone
    bint failed             # it has no QPs, and reports nothing, though its host may go on
    int64_t busy_until_ns
    List commands           # not yet reported, in the order in which they finish
    List qps
    List destroyed_qps
    uint32_t qp_count[2]    # incoming, outgoing
    uint32_t chunks         # taken and not yet reported released

# Starts every QP command that the core has.
cdef extern void nic_take_commands(RcNic* nic) noexcept nogil
cdef extern void nic_send(RcNic* nic, const Packet* packet) noexcept nogil
# Takes in a QP's packet. True if the host should now get it, as a chunk from `datagram.pipe`.
cdef extern bint nic_arrive(RcNic* nic, Datagram* datagram, bint host_has_room) noexcept nogil
# Tells the core of released chunks, broken pipes and finished commands. The host has just emptied
# its queue of arrivals.
cdef extern void nic_report(RcNic* nic) noexcept nogil
# Records a violation of RULE_WIRE: the core did `what`.
cdef extern void report_misuse(RcNic* nic, const char* what) noexcept nogil
cdef extern void nic_fail(RcNic* nic) noexcept nogil
cdef extern void nic_destroy(RcNic* nic) noexcept nogil
