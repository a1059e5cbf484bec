# Making and freeing the routes to a peer, and greeting it on any pair of ports.

from cext.core.state cimport *

# Makes a route, which only answers until it is chosen. If memory is short, or the pair does not
# exist, it returns NULL.
cdef extern Route* route_create(State* state, Peer* peer, uint32_t pair) noexcept nogil
# Starts the mechanisms of receiving, whose counters start at the peer's origin.
cdef extern void route_establish(State* state, Route* route) noexcept nogil
cdef extern void routes_destroy(State* state, Peer* peer) noexcept nogil
# Schedules a hello, or a welcome, on each of these pairs.
cdef extern void routes_greet(State* state, Peer* peer, uint64_t pairs, bint welcome) noexcept nogil


cdef inline Route* route_for(State* state, Peer* peer, uint32_t pair) noexcept nogil:
    cdef Route* route = peer_find_route(peer, pair)
    return route if route != NULL else route_create(state, peer, pair)
