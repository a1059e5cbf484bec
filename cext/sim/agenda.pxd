# Virtual time: a queue of events, run in order of time, and in order of scheduling among equals.

from libc.stdint cimport int64_t, uint64_t

from cext.sim.verdict cimport Verdict

ctypedef public void (*Action)(void* owner, void* subject) noexcept nogil

cdef struct Event:
    int64_t at_ns
    uint64_t order
    Action action
    void* owner
    void* subject

cdef struct Agenda:         # all-zero memory is an empty one
    int64_t now_ns
    Verdict verdict
    bint interrupted        # an action asks agenda_run to return
    Event* heap
    size_t count
    size_t room
    uint64_t scheduled

# A time in the past means now.
cdef extern void agenda_add(
    Agenda* agenda, int64_t at_ns, Action action, void* owner, void* subject) noexcept nogil
# Runs events until the clock reads `until_ns`, a rule is broken, or an action interrupts.
cdef extern void agenda_run(Agenda* agenda, int64_t until_ns) noexcept nogil
cdef extern void agenda_destroy(Agenda* agenda) noexcept nogil
