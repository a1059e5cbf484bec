from libc.stdlib cimport free, realloc

from cext.sim.verdict cimport verdict_out_of_memory


cdef inline bint precedes(const Event* a, const Event* b) noexcept nogil:
    return a.at_ns < b.at_ns or (a.at_ns == b.at_ns and a.order < b.order)


cdef public void agenda_add(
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
    event.at_ns = max(at_ns, agenda.now_ns)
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
    agenda.scheduled += 1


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


cdef public void agenda_run(Agenda* agenda, int64_t until_ns) noexcept nogil:
    cdef Event event
    agenda.interrupted = False
    while not agenda.interrupted and agenda.verdict.breach.code == 0:
        if agenda.count == 0 or agenda.heap[0].at_ns > until_ns:
            agenda.now_ns = max(agenda.now_ns, until_ns)
            return
        event = take_earliest(agenda)
        agenda.now_ns = event.at_ns
        event.action(event.owner, event.subject)


cdef public void agenda_destroy(Agenda* agenda) noexcept nogil:
    free(agenda.heap)
    agenda.heap = NULL
    agenda.count = agenda.room = 0
