# The engines of a simulated job: one real core for each rank, which makes the engine's passes
# over a model of one of the wires. No chunk's payload is ever read or written.

from libc.stdint cimport int64_t, uint8_t, uint32_t

from cext.core.api cimport Config, Core, Listener
from cext.core.packet cimport EAGER_BYTES_MAX, PORTS_MAX, Handle
from cext.nccl.net.posting_order cimport PostingOrder
from cext.sim.cluster.collectives cimport SimCall
from cext.sim.cluster.nic cimport Nics
from cext.sim.cluster.process cimport Process
from cext.sim.cluster.rc_model cimport RcModel
from cext.sim.cluster.script cimport Script, ScriptStep
from cext.wire.interface cimport Wire

cdef struct SimEngine:
    Wire wire               # first, so that the wire's functions can cast it to the engine
    Engines* engines
    Process* process
    Core* core
    Listener* listener
    Handle handle
    int64_t timer_ns        # of the earliest event that will look at the core's deadline, or NEVER
    uint32_t overdue_passes  # in a row, after which the core wanted another at once
    SimCall* calls          # the first of its collectives
    RcModel rc[PORTS_MAX]
    PostingOrder posted

cdef struct Engines:
    # Set before engines_start
    Nics* nics
    Script* script
    Config config           # each engine adds its own address, name and seed
    uint32_t ports          # of each engine: the first so many NICs of its host
    uint32_t striped        # the others are spares
    double link_bits_per_ns[PORTS_MAX]  # the first estimate of each one's rate
    bint control_class      # datagrams without a chunk have a traffic class of their own
    bint posting_order      # priorities follow the order of posting, as in the NCCL plugin
    bint timestamps         # each completion says when it was made
    int64_t poll_ns         # between the polls of NCCL's proxy; 0 for ranks that wait instead
    int64_t retry_ns        # the timeout of the pipes' QPs
    uint8_t retries_max
    uint32_t slots          # of each port's SRQ
    int64_t rnr_ns          # how long a chunk that found none free waits

    SimEngine* by_rank
    uint32_t count
    uint32_t unaccepted     # the script's connections that are still being made
    char memory[EAGER_BYTES_MAX]  # the buffer of every scripted message

# Makes the cores, and starts to connect the script's ends. False when memory is short.
cdef extern bint engines_start(Engines* engines, uint32_t ranks) noexcept nogil
cdef extern void engines_destroy(Engines* engines) noexcept nogil
# Whether everything is connected, measured and acknowledged, and no pipe is being made.
cdef extern bint engines_are_idle(const Engines* engines) noexcept nogil
# Starts a send or a receive, for Script.start_step.
cdef extern void engines_start_step(void* engines, ScriptStep* step) noexcept nogil
