# Opening pipes as traffic calls for them, and acting on the peer's frames about pipes.

from cext.core.state cimport *

# Opens the pipes that the peer's traffic calls for. Call it only if pipe_pool_may_grow.
cdef extern Rare pipes_grow(State* state, Route* route) noexcept nogil
# Waits before opening another pipe, because one was refused or could not be made.
cdef extern void pipes_back_off(State* state, Route* route, bint crowded) noexcept nogil
# `number` is the body of a frame that holds one.
cdef extern void pipes_on_frame(
    State* state, Peer* peer, const Frame* frame, uint64_t number) noexcept nogil
