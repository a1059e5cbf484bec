# What the ranks do: messages on one-way connections, each of which may wait for others of its rank.
# One end starts its messages in order. A transport carries them, and reports each done.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.sim.events cimport EventQueue

cdef struct Move:
    # One end's part in one message.
    uint64_t size
    int64_t delay_ns        # from when it is no longer waiting
    int priority
    uint32_t end
    uint32_t next           # of its end; Script.move_count after the last
    uint32_t waits          # for this many others
    uint32_t first_follower  # its range of Script.followers ends where the next move's starts
    uint32_t waiting        # what is left of `waits`, and of the delay
    uint32_t pieces         # the transport's

cdef struct End:
    # Connection c has the sending end 2c, and the receiving end 2c + 1. One from a rank to
    # itself carries nothing: its moves are the rank's own work, done as soon as they start.
    uint32_t rank
    uint32_t depth          # messages in flight at most
    uint32_t first
    uint32_t next           # move to start
    uint32_t flying
    int64_t finished_ns     # its latest move
    void* state             # the transport's

ctypedef void (*Carry)(void* transport, Move* move) noexcept nogil

cdef struct Script:
    EventQueue* agenda
    Carry carry
    void* transport
    Move* moves             # with one more, for the end of the last range
    uint32_t move_count
    uint32_t* followers
    End* ends
    uint32_t end_count
    uint64_t unfinished     # moves, and whatever else the run waits for; at 0 the agenda stops
    int64_t* finished_ns    # by rank: when it last finished something

# Makes every move unfinished, and starts the receives that wait for nothing.
cdef extern void script_prepare(Script* script) noexcept nogil
cdef extern void script_start(Script* script) noexcept nogil
cdef extern void script_done(Script* script, Move* move) noexcept nogil


cdef inline bint script_is_local(const Script* script, uint32_t end) noexcept nogil:
    return script.ends[end].rank == script.ends[end ^ 1].rank


cdef inline void script_count_finished(Script* script, uint32_t rank) noexcept nogil:
    script.finished_ns[rank] = script.agenda.now_ns
    script.unfinished -= 1
    if script.unfinished == 0:
        script.agenda.interrupted = True
