from cext.sim.cluster.parcel cimport PARCEL_DATAGRAM, parcels_append, parcels_pop
from cext.sim.dice cimport dice_below
from cext.sim.events cimport events_add


cdef void on_wake(void* owner, void* subject) noexcept nogil:
    cdef Process* process = <Process*>owner
    if process.wake_ns != process.clos.agenda.now_ns:
        return
    process.wake_ns = 0
    process.serve(process)
    if process.notices.first != NULL:
        process_wake(process, process.notices.first.time_ns + process.notices.first.lag_ns)


cdef public void process_wake(Process* process, int64_t at_ns) noexcept nogil:
    at_ns = max(at_ns, process.clos.agenda.now_ns)
    if process.wake_ns == 0 or at_ns < process.wake_ns:
        process.wake_ns = at_ns
        events_add(process.clos.agenda, at_ns, on_wake, process, NULL)


cdef public void process_notify(Process* process, Parcel* notice) noexcept nogil:
    notice.time_ns = process.clos.agenda.now_ns
    notice.lag_ns = process.delay_ns + dice_below(&process.clos.dice, process.jitter_ns)
    process.datagrams += notice.kind == PARCEL_DATAGRAM
    parcels_append(&process.notices, notice)
    if process.notices.first == notice:
        process_wake(process, notice.time_ns + notice.lag_ns)


cdef public Parcel* process_notice(Process* process) noexcept nogil:
    cdef Parcel* notice = process.notices.first
    if notice == NULL or notice.time_ns + notice.lag_ns > process.clos.agenda.now_ns:
        return NULL
    process.datagrams -= notice.kind == PARCEL_DATAGRAM
    return parcels_pop(&process.notices)
