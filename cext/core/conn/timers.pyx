from libc.stdlib cimport realloc

from cext.base.check cimport check


cdef public bint timers_reserve(Timers* timers, uint32_t count) noexcept nogil:
    cdef Timer** heap = <Timer**>realloc(timers.heap, count * sizeof(Timer*))
    if heap != NULL:
        timers.heap = heap
    return heap != NULL


cdef inline void put(Timers* timers, Timer* timer, uint32_t index) noexcept nogil:
    timers.heap[index] = timer
    timer.heap_index = index + 1


cdef void sift(Timers* timers, Timer* timer, uint32_t index) noexcept nogil:
    cdef Timer** heap = timers.heap
    cdef uint32_t child
    while index > 0 and heap[(index - 1) // 2].when_ns > timer.when_ns:
        put(timers, heap[(index - 1) // 2], index)
        index = (index - 1) // 2
    while 2 * index + 1 < timers.count:
        child = 2 * index + 1
        if child + 1 < timers.count and heap[child + 1].when_ns < heap[child].when_ns:
            child += 1
        if heap[child].when_ns >= timer.when_ns:
            break
        put(timers, heap[child], index)
        index = child
    put(timers, timer, index)


cdef public void timer_set(
    Timers* timers, Timer* timer, void* owner, int64_t when_ns,
) noexcept nogil:
    if when_ns == NEVER or (timer.heap_index != 0 and timer.when_ns <= when_ns):
        return
    if timer.heap_index == 0:
        timers.count += 1
        timer.heap_index = timers.count
    timer.owner = owner
    timer.when_ns = when_ns
    sift(timers, timer, timer.heap_index - 1)


cdef public void timer_clear(Timers* timers, Timer* timer) noexcept nogil:
    if timer.heap_index == 0:
        return
    check(timers.heap[timer.heap_index - 1] == timer, "a timer knows its place in the heap")
    timers.count -= 1
    if timers.heap[timers.count] != timer:
        sift(timers, timers.heap[timers.count], timer.heap_index - 1)
    timer.heap_index = 0
