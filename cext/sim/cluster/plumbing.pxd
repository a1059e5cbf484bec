# The `direct` wire's pipes, on the model of a NIC. One keeper thread for each rank carries out the
# core's orders one at a time, and each takes effect when its time is up.

from cext.core.api cimport Packet
from cext.sim.cluster.fleet cimport Member
from cext.sim.cluster.parcel cimport Parcel

# Reports an order that is done, and takes the next.
cdef extern void plumbing_serve(Member* member) noexcept nogil
cdef extern bint plumbing_idle(const Member* member) noexcept nogil
cdef extern void plumbing_send(Member* member, const Packet* packet) noexcept nogil
cdef extern void plumbing_notice(Member* member, const Parcel* notice) noexcept nogil
