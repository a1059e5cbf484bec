# The driver's side of routes. One is made when a peer is first sent to, and lasts as long as the
# wire, because peers keep pointers to it.

from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

from cext.core.api cimport Packet
from cext.system.threads cimport atomic_get
from cext.wire.ud_state cimport Route, Ud

# The packet's route if it is ready. Otherwise NULL: the packet has been held for later or dropped,
# and the keeper has been asked for the route. A reset never causes a route to be made, since anyone
# can provoke one.
cdef extern Route* routes_find(Ud* ud, const Packet* packet, int64_t now_ns) noexcept nogil
# Takes a route back from the keeper.
cdef extern void routes_settle(Ud* ud, Route* route, int64_t now_ns) noexcept nogil
# After the keeper has stopped.
cdef extern void routes_destroy(Ud* ud) noexcept nogil


cdef inline bint route_is_ready(const Ud* ud, const Route* route) noexcept nogil:
    return not route.chore.pending and route.epoch == atomic_get(&ud.keeper.epoch)


cdef inline uint32_t packet_copy(const Packet* packet, char* bytes) noexcept nogil:
    memcpy(bytes, packet.header, packet.header_bytes)
    if packet.payload_bytes > 0:
        memcpy(bytes + packet.header_bytes, packet.payload, packet.payload_bytes)
    return packet.header_bytes + packet.payload_bytes
