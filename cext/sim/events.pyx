from libc.stdlib cimport free, malloc, realloc

from cext.sim.violation cimport report_out_of_memory

cdef extern from *:
    int lowest_bit "__builtin_ctzll" (unsigned long long) nogil
    const int64_t NO_EVENT "INT64_MAX"


cdef inline bint precedes(const Event* a, const Event* b) noexcept nogil:
    return a.at_ns < b.at_ns or (a.at_ns == b.at_ns and a.order < b.order)


cdef void add_far(
    EventQueue* events, int64_t at_ns, Handler handler, void* owner, void* subject
) noexcept nogil:
    cdef Event* larger
    if events.count == events.room:
        larger = <Event*>realloc(events.heap, (2 * events.room + 64) * sizeof(Event))
        if larger == NULL:
            report_out_of_memory(&events.violations)
            return
        events.heap = larger
        events.room = 2 * events.room + 64

    cdef Event event
    event.at_ns = at_ns
    event.order = events.scheduled
    event.handler = handler
    event.owner = owner
    event.subject = subject
    cdef size_t hole = events.count
    while hole > 0 and precedes(&event, &events.heap[(hole - 1) // 2]):
        events.heap[hole] = events.heap[(hole - 1) // 2]
        hole = (hole - 1) // 2
    events.heap[hole] = event
    events.count += 1


cdef Event take_earliest(EventQueue* events) noexcept nogil:
    cdef Event* heap = events.heap
    cdef Event earliest = heap[0]
    cdef size_t hole = 0, child = 1
    events.count -= 1
    while child < events.count:
        if child + 1 < events.count and precedes(&heap[child + 1], &heap[child]):
            child += 1
        if precedes(&heap[events.count], &heap[child]):
            break
        heap[hole] = heap[child]
        hole = child
        child = 2 * hole + 1
    heap[hole] = heap[events.count]
    return earliest


cdef bint add_block(Wheel* wheel, uint32_t index) noexcept nogil:
    cdef WheelSlot* slot = &wheel.slots[index]
    cdef EventBlock* block = wheel.spare
    if block != NULL:
        wheel.spare = block.next
    else:
        block = <EventBlock*>malloc(sizeof(EventBlock))
        if block == NULL:
            return False
    block.next = NULL
    block.taken = block.count = 0
    if slot.first == NULL:
        slot.first = block
        wheel.occupied[index >> 6] |= 1ULL << (index & 63)
        wheel.occupied_count += 1
    else:
        slot.last.next = block
    slot.last = block
    wheel.room[index] = BLOCK_EVENTS
    return True


cdef public void events_add(
    EventQueue* events, int64_t at_ns, Handler handler, void* owner, void* subject
) noexcept nogil:
    events.scheduled += 1
    at_ns = max(at_ns, events.now_ns)
    if at_ns - events.now_ns >= WHEEL_NS:
        add_far(events, at_ns, handler, owner, subject)
        return
    cdef Wheel* wheel = &events.wheel
    cdef uint32_t index = at_ns & (WHEEL_NS - 1)
    if wheel.room[index] == 0 and not add_block(wheel, index):
        report_out_of_memory(&events.violations)
        return
    cdef uint32_t place = BLOCK_EVENTS - wheel.room[index]
    cdef EventBlock* block = wheel.slots[index].last
    cdef NearEvent* event = &block.events[place]
    wheel.room[index] -= 1
    block.count = place + 1
    event.handler = handler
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


cdef inline bint may_continue(const EventQueue* events) noexcept nogil:
    return not events.interrupted and events.violations.first.code == 0


cdef inline const EventBlock* block_after(
    const Wheel* wheel, const EventBlock* block, uint32_t* index
) noexcept nogil:
    # Returns the block that runs after this one, if that is soon, and sets `index` to its slot.
    if block.next != NULL:
        return block.next
    cdef uint32_t start = (index[0] + 1) & (WHEEL_NS - 1)
    cdef uint64_t word = wheel.occupied[start >> 6] >> (start & 63)
    if word == 0:
        start = ((start | 63) + 1) & (WHEEL_NS - 1)
        word = wheel.occupied[start >> 6]
        if word == 0:
            return NULL
    index[0] = start + lowest_bit(word)
    return wheel.slots[index[0]].first


cdef inline void prefetch_ahead(const Wheel* wheel, uint32_t index) noexcept nogil:
    # A large run waits mostly for memory, so this fetches the next block's subjects, and the block
    # after that one.
    cdef const EventBlock* block = block_after(wheel, wheel.slots[index].first, &index)
    cdef uint32_t i
    if block == NULL:
        return
    for i in range(block.count):
        prefetch(block.events[i].subject)
    block = block_after(wheel, block, &index)
    if block != NULL:
        for i in range(0, sizeof(EventBlock), 64):
            prefetch(<const char*>block + i)


cdef inline void run_block(EventQueue* events) noexcept nogil:
    cdef Wheel* wheel = &events.wheel
    cdef uint32_t index = events.now_ns & (WHEEL_NS - 1)
    cdef EventBlock* block = wheel.slots[index].first
    cdef NearEvent* event
    prefetch_ahead(wheel, index)
    while block.taken < block.count:
        if not may_continue(events):
            return
        event = &block.events[block.taken]
        block.taken += 1
        event.handler(event.owner, event.subject)
    wheel.slots[index].first = block.next
    if block.next == NULL:
        wheel.occupied[index >> 6] &= ~(1ULL << (index & 63))
        wheel.occupied_count -= 1
        wheel.room[index] = 0
    block.next = wheel.spare
    wheel.spare = block


cdef public void events_run(EventQueue* events, int64_t until_ns) noexcept nogil:
    cdef Event event
    cdef int64_t near_ns, far_ns, next_ns
    events.interrupted = False
    while may_continue(events):
        near_ns = next_near_ns(&events.wheel, events.now_ns)
        far_ns = events.heap[0].at_ns if events.count != 0 else NO_EVENT
        next_ns = min(near_ns, far_ns)
        if next_ns > until_ns or next_ns == NO_EVENT:
            events.now_ns = max(events.now_ns, until_ns)
            return
        events.now_ns = next_ns
        if far_ns == next_ns:       # it was scheduled before any event in the wheel for this time
            event = take_earliest(events)
            event.handler(event.owner, event.subject)
        else:
            run_block(events)


cdef void free_blocks(EventBlock* block) noexcept nogil:
    cdef EventBlock* following
    while block != NULL:
        following = block.next
        free(block)
        block = following


cdef public void events_destroy(EventQueue* events) noexcept nogil:
    cdef uint32_t index
    free(events.heap)
    free_blocks(events.wheel.spare)
    for index in range(WHEEL_NS):
        free_blocks(events.wheel.slots[index].first)
