# How many of a port's pipes each peer gets, on each of its routes.
#
# A peer's first pipe is its own, and is made when a flow connects. More come from a shared pool as
# its traffic grows. Once that is used up, a peer takes pipes from those that carry far less on each
# of theirs. Only at the wire's hard bound do peers take turns with their first pipes.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.core.pipe.pipes cimport RoutePipes

cdef struct PipePool:
    int failures            # pipes in a row that were refused, or could not be made
    int64_t retry_ns        # no pipe is opened before this; 0 if any time will do
    uint32_t refusals       # times in a row that a crowded pool had no further pipe for it
    int64_t crowded_until_ns    # it asks for no further pipe before this
    int64_t lacking_ns      # time spent waiting for such retries, with no pipe ready

# Opens pipes until the peer has `wanted`, as far as it may. False if the engine had none to spare.
cdef extern bint pipe_pool_grow(RoutePipes* route, uint64_t wanted) noexcept nogil
# Whether the peer may have another pipe in that direction, at another peer's cost if need be.
cdef extern bint pipe_pool_make_room(RoutePipes* route, bint outgoing) noexcept nogil
# Waits longer before the next pipe, since one was refused or could not be made. A peer that can get
# none for the connect timeout is made to fail. One that has a pipe waits far longer if a pool is
# `crowded`, since asking costs slow commands. True if `retry_ns` has changed.
cdef extern bint pipe_pool_back_off(
    PipePool* pool, const RoutePipes* route, bint crowded) noexcept nogil
# Has the peer wait for room in its pipes. True if `retry_ns` has changed.
cdef extern bint pipe_pool_wait(PipePool* pool, RoutePipes* route) noexcept nogil
# Tries again to send, now that `retry_ns` has come.
cdef extern void pipe_pool_retry(PipePool* pool, RoutePipes* route) noexcept nogil


cdef inline bint pipe_pool_has_room(const RoutePipes* route, bint outgoing) noexcept nogil:
    # Whether the peer may have another pipe in that direction, at no other peer's cost.
    return route.all.count[outgoing] < route.all.core.config.pipes_total and (
        route.count[outgoing] == 0
        or route.all.shared[outgoing] < route.all.core.tuning.pipes.shared_max)


cdef inline bint pipe_pool_may_grow(const PipePool* pool, const RoutePipes* route) noexcept nogil:
    return route.outgoing_used < route.all.core.config.pipes_per_peer and pool.retry_ns == 0 and (
        route.count[True] == 0 or pool.crowded_until_ns <= route.all.core.now_ns)


cdef inline void pipe_pool_restart(PipePool* pool) noexcept nogil:
    pool[0] = PipePool(0, 0, 0, 0, 0)


cdef inline void pipe_pool_on_connected(PipePool* pool) noexcept nogil:
    pool.failures = pool.refusals = pool.lacking_ns = 0
