# Setting a peer's one timer to the earliest of its routes' deadlines. timeouts.pyx acts on it.

from cext.core.state cimport *

# Call it after any change that could bring a deadline nearer.
cdef extern void deadlines_update(State* state, Route* route) noexcept nogil


cdef inline void deadlines_on_credit(State* state, Route* route) noexcept nogil:
    # A peer that may hold credit needs a timer, or its death would keep that credit from others.
    if route.peer.session.timer.heap_index == 0:
        deadlines_update(state, route)


cdef inline void deadlines_on_progress(State* state, Route* route) noexcept nogil:
    # Starts the wait for the peer afresh.
    liveness_on_progress(&route.liveness, state.core.now_ns)
    deadlines_update(state, route)


cdef inline void deadlines_update_all(State* state, Peer* peer) noexcept nogil:
    cdef Route* route = peer.routes
    while route != NULL:
        deadlines_update(state, route)
        route = route.next
