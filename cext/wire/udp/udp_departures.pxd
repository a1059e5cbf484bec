# Learning when chunks leave the host, from the kernel's transmit timestamps.
#
# A socket's sends leave in order, so each timestamp belongs to the oldest send on its path. A send
# that the host drops gets no timestamp, and some drivers give none at all. Such a send counts as
# having left once its socket's queue is found empty.

from libc.stdint cimport int64_t, uint32_t

from cext.core.api cimport Core, Packet
from cext.wire.udp.udp_state cimport Udp

# Records a send of consecutive chunks that the kernel has accepted.
cdef extern void udp_track_departure(
    Udp* udp, Core* core, const Packet* first, uint32_t chunks, int64_t sent_ns) noexcept nogil
# Tells the core of the chunks that have since left the host, and returns how many sends that was.
cdef extern int udp_collect_departures(Udp* udp, Core* core, int64_t wall_offset_ns) noexcept nogil
