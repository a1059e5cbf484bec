# A rank's software, as its NIC sees it. Each notice reaches it in order, after the host's delay and
# a random share of its jitter.

from libc.stdint cimport int64_t, uint32_t

from cext.sim.cluster.clos cimport Clos
from cext.sim.cluster.parcel cimport Parcel, Parcels

ctypedef void (*Serve)(Process* process) noexcept nogil

cdef struct Process:
    Clos* clos
    uint32_t rank
    uint32_t host
    int64_t delay_ns
    int64_t jitter_ns
    Serve serve             # runs when a notice is due, or after process_wake
    void* software

    Parcels notices
    uint32_t datagrams      # among those
    uint32_t capacity       # for them; more are dropped
    int64_t wake_ns         # 0 if it is not about to be served

cdef extern void process_notify(Process* process, Parcel* notice) noexcept nogil
# The next notice that is due, for the caller to discard; or NULL.
cdef extern Parcel* process_notice(Process* process) noexcept nogil
cdef extern void process_wake(Process* process, int64_t at_ns) noexcept nogil
