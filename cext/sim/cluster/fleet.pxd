# One real core for each rank, driven as the runtime drives it, over a model of one of the wires.
# No chunk's payload is ever read or written.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.core.api cimport Buffer, Config, Core, Listener
from cext.core.packet cimport EAGER_BYTES_MAX, Address, Handle
from cext.core.pipe.commands cimport QpCommand
from cext.nccl.net.posting_order cimport Lineup
from cext.sim.cluster.nic cimport Nics
from cext.sim.cluster.process cimport Process
from cext.sim.cluster.script cimport Move, Script
from cext.wire.interface cimport Wire

cdef struct Member:
    Wire wire               # first, so that the wire's functions can cast it to the member
    Fleet* fleet
    Process* process
    Core* core
    Listener* listener
    Handle handle
    int64_t timer_ns        # of the earliest event that will look at the core's deadline, or NEVER
    uint32_t restless       # passes in a row after which the core wanted another at once
    void* parts             # the first of its parts in collectives
    QpCommand order         # that the wire's keeper thread is carrying out; its kind is 0 if none
    int64_t order_done_ns
    Lineup lineup

cdef struct Fleet:
    # Set before fleet_start
    Nics* nics
    Script* script
    Config config           # but for each member's address, name and seed
    bint timestamps         # the wire knows when a packet came or left, not only when it looked
    bint urgent_control     # datagrams without a chunk have a traffic class of their own
    bint posting_order      # it sets priorities, as in the NCCL plugin, instead of the script
    int64_t poll_ns         # between the polls of NCCL's proxy; 0 for ranks that wait instead
    int64_t order_ns[5]     # by kind

    Member* members
    uint32_t member_count
    uint32_t unaccepted     # connections
    char memory[EAGER_BYTES_MAX]    # of every scripted message

# Makes the cores, and starts to connect the script's ends. False when memory is short.
cdef extern bint fleet_start(Fleet* fleet, uint32_t ranks) noexcept nogil
cdef extern void fleet_destroy(Fleet* fleet) noexcept nogil
# Whether all is connected, measured and acknowledged, and no pipe is being made.
cdef extern bint fleet_settled(const Fleet* fleet) noexcept nogil
# Makes a buffer one that chunks never touch: on a wire with pipes, as if it were a GPU's.
cdef extern void fleet_hollow(const Core* core, Buffer* buffer) noexcept nogil
# The script's Carry.
cdef extern void fleet_carry(void* fleet, Move* move) noexcept nogil
# The member's core, ready for calls, which a pass will follow.
cdef extern Core* member_enter(Member* member) noexcept nogil


cdef inline uint32_t rank_at(const Address* address) noexcept nogil:
    return address.port - 1
