from libc.stdlib cimport free, realloc
from libc.string cimport memset

from cext.sim.verdict cimport verdict_out_of_memory

cdef extern from *:
    int lowest_bit "__builtin_ctzll" (unsigned long long) nogil
    const int64_t NO_EVENT "INT64_MAX"


cdef inline bint precedes(const Event* a, const Event* b) noexcept nogil:
    return a.at_ns < b.at_ns or (a.at_ns == b.at_ns and a.order < b.order)


cdef void add_far(
    Agenda* agenda, int64_t at_ns, Action action, void* owner, void* subject
) noexcept nogil:
    cdef Event* larger
    if agenda.count == agenda.room:
        larger = <Event*>realloc(agenda.heap, (2 * agenda.room + 64) * sizeof(Event))
        if larger == NULL:
            verdict_out_of_memory(&agenda.verdict)
            return
        agenda.heap = larger
        agenda.room = 2 * agenda.room + 64

    cdef Event event
    event.at_ns = at_ns
    event.order = agenda.scheduled
    event.action = action
    event.owner = owner
    event.subject = subject
    cdef size_t hole = agenda.count
    while hole > 0 and precedes(&event, &agenda.heap[(hole - 1) // 2]):
        agenda.heap[hole] = agenda.heap[(hole - 1) // 2]
        hole = (hole - 1) // 2
    agenda.heap[hole] = event
    agenda.count += 1


cdef Event take_earliest(Agenda* agenda) noexcept nogil:
    cdef Event* heap = agenda.heap
    cdef Event earliest = heap[0]
    cdef size_t hole = 0, child = 1
    agenda.count -= 1
    while child < agenda.count:
        if child + 1 < agenda.count and precedes(&heap[child + 1], &heap[child]):
            child += 1
        if precedes(&heap[agenda.count], &heap[child]):
            break
        heap[hole] = heap[child]
        hole = child
        child = 2 * hole + 1
    heap[hole] = heap[agenda.count]
    return earliest


cdef bint grow(Wheel* wheel) noexcept nogil:
    cdef uint32_t room = 2 * wheel.room + 64
    cdef uint32_t number
    cdef NearEvent* larger = <NearEvent*>realloc(wheel.events, room * sizeof(NearEvent))
    if larger == NULL:
        return False
    for number in range(max(wheel.room, 1u), room):
        larger[number].next = wheel.free
        wheel.free = number
    wheel.events = larger
    wheel.room = room
    return True


cdef public void agenda_add(
    Agenda* agenda, int64_t at_ns, Action action, void* owner, void* subject
) noexcept nogil:
    cdef Wheel* wheel = &agenda.wheel
    agenda.scheduled += 1
    at_ns = max(at_ns, agenda.now_ns)
    if at_ns - agenda.now_ns >= WHEEL_NS:
        add_far(agenda, at_ns, action, owner, subject)
        return
    if wheel.free == 0 and not grow(wheel):
        verdict_out_of_memory(&agenda.verdict)
        return
    cdef uint32_t slot = at_ns & (WHEEL_NS - 1)
    cdef uint32_t number = wheel.free
    cdef NearEvent* event = &wheel.events[number]
    wheel.free = event.next
    event.action = action
    event.owner = owner
    event.subject = subject
    if wheel.last[slot] == 0:
        event.next = number
        wheel.occupied[slot >> 6] |= 1ULL << (slot & 63)
    else:
        event.next = wheel.events[wheel.last[slot]].next
        wheel.events[wheel.last[slot]].next = number
    wheel.last[slot] = number
    wheel.count += 1


cdef inline int64_t next_near_ns(const Wheel* wheel, int64_t now_ns) noexcept nogil:
    if wheel.count == 0:
        return NO_EVENT
    cdef uint64_t word = wheel.occupied[(now_ns >> 6) & (WHEEL_WORDS - 1)] >> (now_ns & 63)
    while word == 0:
        now_ns = (now_ns | 63) + 1
        word = wheel.occupied[(now_ns >> 6) & (WHEEL_WORDS - 1)]
    return now_ns + lowest_bit(word)


cdef inline void run_near(Wheel* wheel, uint32_t slot) noexcept nogil:
    cdef uint32_t number = wheel.events[wheel.last[slot]].next
    cdef NearEvent* event = &wheel.events[number]
    if number == wheel.last[slot]:
        wheel.last[slot] = 0
        wheel.occupied[slot >> 6] &= ~(1ULL << (slot & 63))
    else:
        wheel.events[wheel.last[slot]].next = event.next
    event.next = wheel.free
    wheel.free = number
    wheel.count -= 1
    event.action(event.owner, event.subject)


cdef public void agenda_run(Agenda* agenda, int64_t until_ns) noexcept nogil:
    cdef Event event
    cdef int64_t near_ns, far_ns, next_ns
    agenda.interrupted = False
    while not agenda.interrupted and agenda.verdict.breach.code == 0:
        near_ns = next_near_ns(&agenda.wheel, agenda.now_ns)
        far_ns = agenda.heap[0].at_ns if agenda.count != 0 else NO_EVENT
        next_ns = min(near_ns, far_ns)
        if next_ns > until_ns or next_ns == NO_EVENT:
            agenda.now_ns = max(agenda.now_ns, until_ns)
            return
        agenda.now_ns = next_ns
        if far_ns == next_ns:       # it was scheduled before any near event for the same time
            event = take_earliest(agenda)
            event.action(event.owner, event.subject)
        else:
            run_near(&agenda.wheel, next_ns & (WHEEL_NS - 1))


cdef public void agenda_destroy(Agenda* agenda) noexcept nogil:
    free(agenda.heap)
    agenda.heap = NULL
    agenda.count = agenda.room = 0
    free(agenda.wheel.events)
    memset(&agenda.wheel, 0, sizeof(Wheel))
