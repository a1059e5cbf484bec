# What the ranks do: messages on one-way connections, each of which may wait for others of its rank.
# Each end of a connection starts its steps in order. A transport carries them, and reports each
# one done.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.sim.cluster.process cimport Process
from cext.sim.events cimport EventQueue

cdef struct ScriptStep:
    # The send or the receive of one message.
    uint64_t size
    int64_t delay_ns        # from when it is no longer waiting
    int priority
    uint32_t end
    uint32_t next           # the next step of its end; Script.step_count after the last
    uint32_t waits          # how many other steps it waits for
    uint32_t first_dependent  # in Script.dependents; its range ends where the next step's starts
    uint32_t waiting        # how many of those steps remain, plus its delay and script_start
    uint32_t channels_left  # the baseline's channels that have not finished it

cdef struct End:
    # Connection c has the sending end 2c, and the receiving end 2c + 1. One from a rank to
    # itself carries nothing: its steps are the rank's own work, done as soon as they start.
    uint32_t rank
    uint32_t depth          # messages in flight at most
    uint32_t first          # its first step
    uint32_t next           # the step to start next
    uint32_t inflight
    int64_t finished_ns     # when its latest step was done
    void* state             # the engines keep its Flow here

ctypedef void (*StartStep)(void* transport, ScriptStep* step) noexcept nogil

cdef struct Script:
    EventQueue* events
    Process* processes      # by rank
    StartStep start_step
    void* transport
    ScriptStep* steps       # with one more, for the end of the last range
    uint32_t step_count
    uint32_t* dependents
    End* ends
    uint32_t end_count
    uint64_t unfinished     # steps and collectives; at 0, events_run returns
    int64_t* finished_ns    # by rank: when it last finished something

# Makes every step unfinished, and starts the receives that wait for nothing.
cdef extern void script_prepare(Script* script) noexcept nogil
# Starts the other steps that wait for nothing.
cdef extern void script_start(Script* script) noexcept nogil
cdef extern void script_done(Script* script, ScriptStep* step) noexcept nogil


cdef inline bint script_is_local(const Script* script, uint32_t end) noexcept nogil:
    return script.ends[end].rank == script.ends[end ^ 1].rank


cdef inline void script_count_finished(Script* script, uint32_t rank) noexcept nogil:
    script.finished_ns[rank] = script.events.now_ns
    script.unfinished -= 1
    if script.unfinished == 0:
        script.events.interrupted = True
