# A binary heap of timers, one for each peer. A timer is only ever moved earlier: one that fires too
# soon is set again, which is cheaper than moving it with every packet.

from libc.stdint cimport int64_t, uint32_t

from cext.core.context cimport NEVER

cdef struct Timer:
    int64_t when_ns
    uint32_t heap_index     # plus one; 0 while the timer is not set
    void* owner

cdef struct Timers:
    Timer** heap
    uint32_t count

# Makes room for this many timers. False if memory is short.
cdef extern bint timers_reserve(Timers* timers, uint32_t count) noexcept nogil
cdef extern void timer_set(
    Timers* timers, Timer* timer, void* owner, int64_t when_ns) noexcept nogil
cdef extern void timer_clear(Timers* timers, Timer* timer) noexcept nogil


cdef inline int64_t timers_deadline(const Timers* timers) noexcept nogil:
    return timers.heap[0].when_ns if timers.count != 0 else NEVER
