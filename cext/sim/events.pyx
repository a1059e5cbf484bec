from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memset

from cext.sim.faults.verdict cimport verdict_out_of_memory

cdef extern from *:
    int lowest_bit "__builtin_ctzll" (unsigned long long) nogil
    const int64_t NO_EVENT "INT64_MAX"


cdef inline bint precedes(const Event* a, const Event* b) noexcept nogil:
    return a.at_ns < b.at_ns or (a.at_ns == b.at_ns and a.order < b.order)


cdef void add_far(
    EventQueue* agenda, int64_t at_ns, Action action, void* owner, void* subject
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


cdef Event take_earliest(EventQueue* agenda) noexcept nogil:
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


cdef bint extend(Wheel* wheel, uint32_t index) noexcept nogil:
    cdef WheelSlot* slot = &wheel.slots[index]
    cdef Sheaf* sheaf = wheel.spare
    if sheaf != NULL:
        wheel.spare = sheaf.next
    else:
        sheaf = <Sheaf*>malloc(sizeof(Sheaf))
        if sheaf == NULL:
            return False
    sheaf.next = NULL
    sheaf.taken = sheaf.count = 0
    if slot.first == NULL:
        slot.first = sheaf
        wheel.occupied[index >> 6] |= 1ULL << (index & 63)
        wheel.occupied_count += 1
    else:
        slot.last.next = sheaf
    slot.last = sheaf
    wheel.room[index] = SHEAF_EVENTS
    return True


cdef public void events_add(
    EventQueue* agenda, int64_t at_ns, Action action, void* owner, void* subject
) noexcept nogil:
    agenda.scheduled += 1
    at_ns = max(at_ns, agenda.now_ns)
    if at_ns - agenda.now_ns >= WHEEL_NS:
        add_far(agenda, at_ns, action, owner, subject)
        return
    cdef Wheel* wheel = &agenda.wheel
    cdef uint32_t index = at_ns & (WHEEL_NS - 1)
    if wheel.room[index] == 0 and not extend(wheel, index):
        verdict_out_of_memory(&agenda.verdict)
        return
    cdef uint32_t place = SHEAF_EVENTS - wheel.room[index]
    cdef Sheaf* sheaf = wheel.slots[index].last
    cdef NearEvent* event = &sheaf.events[place]
    wheel.room[index] -= 1
    sheaf.count = place + 1
    event.action = action
    event.owner = owner
    event.subject = subject


cdef inline int64_t next_near_ns(const Wheel* wheel, int64_t now_ns) noexcept nogil:
    if wheel.occupied_count == 0:
        return NO_EVENT
    cdef uint64_t word = wheel.occupied[(now_ns >> 6) & (WHEEL_WORDS - 1)] >> (now_ns & 63)
    while word == 0:
        now_ns = (now_ns | 63) + 1
        word = wheel.occupied[(now_ns >> 6) & (WHEEL_WORDS - 1)]
    return now_ns + lowest_bit(word)


cdef inline bint goes_on(const EventQueue* agenda) noexcept nogil:
    return not agenda.interrupted and agenda.verdict.breach.code == 0


cdef inline const Sheaf* sheaf_after(
    const Wheel* wheel, const Sheaf* sheaf, uint32_t* index
) noexcept nogil:
    # The next to run, if it is near. `index` follows to its slot.
    if sheaf.next != NULL:
        return sheaf.next
    cdef uint32_t start = (index[0] + 1) & (WHEEL_NS - 1)
    cdef uint64_t word = wheel.occupied[start >> 6] >> (start & 63)
    if word == 0:
        start = ((start | 63) + 1) & (WHEEL_NS - 1)
        word = wheel.occupied[start >> 6]
        if word == 0:
            return NULL
    index[0] = start + lowest_bit(word)
    return wheel.slots[index[0]].first


cdef inline void look_ahead(const Wheel* wheel, uint32_t index) noexcept nogil:
    # A large run waits mostly for memory. Fetch the next sheaf's subjects, and the sheaf after it.
    cdef const Sheaf* sheaf = sheaf_after(wheel, wheel.slots[index].first, &index)
    cdef uint32_t i
    if sheaf == NULL:
        return
    for i in range(sheaf.count):
        prefetch(sheaf.events[i].subject)
    sheaf = sheaf_after(wheel, sheaf, &index)
    if sheaf != NULL:
        for i in range(0, sizeof(Sheaf), 64):
            prefetch(<const char*>sheaf + i)


cdef inline void run_sheaf(EventQueue* agenda) noexcept nogil:
    cdef Wheel* wheel = &agenda.wheel
    cdef uint32_t index = agenda.now_ns & (WHEEL_NS - 1)
    cdef Sheaf* sheaf = wheel.slots[index].first
    cdef NearEvent* event
    look_ahead(wheel, index)
    while sheaf.taken < sheaf.count:
        if not goes_on(agenda):
            return
        event = &sheaf.events[sheaf.taken]
        sheaf.taken += 1
        event.action(event.owner, event.subject)
    wheel.slots[index].first = sheaf.next
    if sheaf.next == NULL:
        wheel.occupied[index >> 6] &= ~(1ULL << (index & 63))
        wheel.occupied_count -= 1
        wheel.room[index] = 0
    sheaf.next = wheel.spare
    wheel.spare = sheaf


cdef public void events_run(EventQueue* agenda, int64_t until_ns) noexcept nogil:
    cdef Event event
    cdef int64_t near_ns, far_ns, next_ns
    agenda.interrupted = False
    while goes_on(agenda):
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
            run_sheaf(agenda)


cdef void free_sheaves(Sheaf* sheaf) noexcept nogil:
    cdef Sheaf* following
    while sheaf != NULL:
        following = sheaf.next
        free(sheaf)
        sheaf = following


cdef public void events_destroy(EventQueue* agenda) noexcept nogil:
    cdef uint32_t index
    free(agenda.heap)
    agenda.heap = NULL
    agenda.count = agenda.room = 0
    free_sheaves(agenda.wheel.spare)
    for index in range(WHEEL_NS):
        free_sheaves(agenda.wheel.slots[index].first)
    memset(&agenda.wheel, 0, sizeof(Wheel))
