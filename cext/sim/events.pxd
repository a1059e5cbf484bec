# Virtual time: a queue of events, run in order of time, and in order of scheduling among equals.
#
# Events of the next WHEEL_NS nanoseconds hang from a wheel with a slot for each, and cost the same
# however many there are. Later ones wait in a heap.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.sim.faults.verdict cimport Verdict

cdef extern from *:
    """
    /* Without the asm, gcc may find that a function which only prefetches does nothing. */
    #define events_prefetch(address) ({ __builtin_prefetch(address); __asm__ volatile(""); })
    """
    void prefetch "events_prefetch" (const void*) nogil

ctypedef public void (*Action)(void* owner, void* subject) noexcept nogil

cdef enum:
    WHEEL_NS = 8192
    WHEEL_WORDS = WHEEL_NS >> 6
    SHEAF_EVENTS = 10

cdef struct Event:
    int64_t at_ns
    uint64_t order
    Action action
    void* owner
    void* subject

cdef struct NearEvent:
    Action action
    void* owner
    void* subject           # fetched into the cache shortly before

cdef struct Sheaf:
    # Some of the events of one slot, side by side in memory.
    Sheaf* next             # of its slot, or in the spare list
    uint32_t taken
    uint32_t count
    NearEvent events[SHEAF_EVENTS]

cdef struct WheelSlot:
    Sheaf* first
    Sheaf* last

cdef struct Wheel:
    Sheaf* spare
    uint32_t occupied_count
    uint64_t occupied[WHEEL_WORDS]
    uint8_t room[WHEEL_NS]  # in each slot's last sheaf; here, adding an event waits for no memory
    WheelSlot slots[WHEEL_NS]

cdef struct EventQueue:         # all-zero memory is an empty one
    int64_t now_ns
    Verdict verdict
    bint interrupted        # an action asks events_run to return
    Wheel wheel
    Event* heap
    size_t count
    size_t room
    uint64_t scheduled

# A time in the past means now.
cdef extern void events_add(
    EventQueue* agenda, int64_t at_ns, Action action, void* owner, void* subject) noexcept nogil
# Runs events until the clock reads `until_ns`, a rule is broken, or an action interrupts.
cdef extern void events_run(EventQueue* agenda, int64_t until_ns) noexcept nogil
cdef extern void events_destroy(EventQueue* agenda) noexcept nogil
