# The driver's side of routes. One is made when a peer is first sent to, and lasts as long as the
# wire, because peers keep pointers to it. Its handles are replaced when one of our GIDs moves, and
# when a peer stops answering, since on RoCE they hold the next hop's MAC address.

from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

from cext.core.api cimport Packet
from cext.wire.ud.ud_keeper cimport keeper_ask
from cext.wire.ud.ud_state cimport RANK_GROWTH, HandleSet, Route, Ud

# The packet's route if it is ready. Otherwise NULL: the packet has been held for later or dropped,
# and the keeper has been asked for the route. A reset never causes a route to be made, since anyone
# can provoke one.
cdef extern Route* routes_find(Ud* ud, const Packet* packet, int64_t now_ns) noexcept nogil
# Takes a route back from the keeper.
cdef extern void routes_settle(Ud* ud, Route* route, int64_t now_ns) noexcept nogil
# Takes retired handles back from the keeper.
cdef extern void routes_free_handles(Ud* ud, HandleSet* handles) noexcept nogil
# After the keeper has stopped, and the queue pairs have been destroyed.
cdef extern void routes_destroy(Ud* ud) noexcept nogil


cdef inline void routes_release(Ud* ud, HandleSet* handles) noexcept nogil:
    handles.users -= 1
    if handles.users == 0:
        keeper_ask(ud, &handles.chore, RANK_GROWTH)


cdef inline uint32_t packet_copy(const Packet* packet, char* bytes) noexcept nogil:
    memcpy(bytes, packet.header, packet.header_bytes)
    if packet.payload_bytes > 0:
        memcpy(bytes + packet.header_bytes, packet.payload, packet.payload_bytes)
    return packet.header_bytes + packet.payload_bytes
