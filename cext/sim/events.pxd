# Virtual time: a queue of events, run in order of time, and in order of scheduling among equals.
#
# Events of the next WHEEL_NS nanoseconds are in a timing wheel with a slot for each nanosecond, so
# they cost the same however many there are. Later ones wait in a heap.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.sim.violation cimport Violations

cdef extern from *:
    """
    /* Without the asm, gcc may find that a function which only prefetches does nothing. */
    #define events_prefetch(address) ({ __builtin_prefetch(address); __asm__ volatile(""); })
    """
    void prefetch "events_prefetch" (const void*) nogil

ctypedef public void (*Handler)(void* owner, void* subject) noexcept nogil

cdef enum:
    WHEEL_NS = 8192         # longer than a hop of a fast fabric, so most events are in the wheel
    WHEEL_WORDS = WHEEL_NS >> 6
    BLOCK_EVENTS = 10       # makes a block four cache lines

cdef struct Event:
    int64_t at_ns
    uint64_t order
    Handler handler
    void* owner
    void* subject

cdef struct NearEvent:
    Handler handler
    void* owner
    void* subject           # prefetched shortly before the event runs

cdef struct EventBlock:
    # Some of the events of one slot, side by side in memory.
    EventBlock* next             # in its slot, or in the spare list
    uint32_t taken
    uint32_t count
    NearEvent events[BLOCK_EVENTS]

cdef struct WheelSlot:
    EventBlock* first
    EventBlock* last

cdef struct Wheel:
    EventBlock* spare
    uint32_t occupied_count
    uint64_t occupied[WHEEL_WORDS]
    # The room in each slot's last block. It is kept here so that adding an event misses no cache.
    uint8_t room[WHEEL_NS]
    WheelSlot slots[WHEEL_NS]

cdef struct EventQueue:     # all-zero memory is an empty one
    int64_t now_ns
    Violations violations
    bint interrupted        # a handler asks events_run to return
    Wheel wheel
    Event* heap
    size_t count
    size_t room
    uint64_t scheduled      # how many events have ever been added

# Schedules handler(owner, subject). A time in the past means now.
cdef extern void events_add(
    EventQueue* events, int64_t at_ns, Handler handler, void* owner, void* subject) noexcept nogil
# Runs events until the clock reads `until_ns`, a rule is broken, or a handler interrupts.
cdef extern void events_run(EventQueue* events, int64_t until_ns) noexcept nogil
cdef extern void events_destroy(EventQueue* events) noexcept nogil
