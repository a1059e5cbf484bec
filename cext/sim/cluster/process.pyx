from cext.sim.cluster.sim_packet cimport PACKET_DATAGRAM, PACKET_HOLDS_SLOT, queue_append, queue_pop
from cext.sim.events cimport events_add
from cext.sim.rng cimport rng_below


cdef void on_wake(void* owner, void* subject) noexcept nogil:
    cdef Process* process = <Process*>owner
    if process.wake_ns != process.clos.events.now_ns:
        return
    process.wake_ns = 0
    if process_resumes_ns(process) > process.clos.events.now_ns:
        process_wake(process, process_resumes_ns(process))
        return
    process.serve(process)
    if process.completions.first != NULL:
        process_wake(process, process.completions.first.time_ns + process.completions.first.lag_ns)


cdef public void process_wake(Process* process, int64_t at_ns) noexcept nogil:
    at_ns = max(at_ns, process.clos.events.now_ns)
    if process.wake_ns == 0 or at_ns < process.wake_ns:
        process.wake_ns = at_ns
        events_add(process.clos.events, at_ns, on_wake, process, NULL)


cdef public void process_complete(Process* process, SimPacket* completion) noexcept nogil:
    completion.time_ns = process.clos.events.now_ns
    completion.lag_ns = process.delay_ns + rng_below(&process.clos.rng, process.jitter_ns)
    process.datagrams[process_port(process, completion)] += completion.kind == PACKET_DATAGRAM
    queue_append(&process.completions, completion)
    if process.completions.first == completion:
        process_wake(process, completion.time_ns + completion.lag_ns)


cdef public SimPacket* process_poll(Process* process) noexcept nogil:
    cdef SimPacket* completion = process.completions.first
    if completion == NULL or completion.time_ns + completion.lag_ns > process.clos.events.now_ns:
        return NULL
    cdef uint32_t port = process_port(process, completion)
    process.datagrams[port] -= completion.kind == PACKET_DATAGRAM
    process.free_slots[port] += completion.flags & PACKET_HOLDS_SLOT != 0
    return queue_pop(&process.completions)
