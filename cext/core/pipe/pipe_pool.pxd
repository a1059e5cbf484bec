# How many pipes each peer gets.
#
# A peer's first pipe is its own, and is made when a flow connects. More come from a shared pool as
# its traffic grows. Once that is used up, a peer takes pipes from those that carry far less on each
# of theirs. Only at the wire's hard bound do peers take turns with their first pipes.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.core.pipe.pipes cimport PeerPipes

cdef struct PipePool:
    int failures            # pipes in a row that were refused, or could not be made
    int64_t retry_ns        # no pipe is opened before this; 0 if any time will do
    uint32_t refusals       # times in a row that a crowded pool had no further pipe for it
    int64_t crowded_until_ns    # it asks for no further pipe before this
    int64_t lacking_ns      # time spent waiting for such retries, with no pipe ready

# Opens pipes until the peer has `wanted`, as far as it may. False if the engine had none to spare.
cdef extern bint pipe_pool_grow(PeerPipes* peer, uint64_t wanted) noexcept nogil
# Whether the peer may have another pipe in that direction, at another peer's cost if need be.
cdef extern bint pipe_pool_make_room(PeerPipes* peer, bint outgoing) noexcept nogil
# Waits longer before the next pipe, since one was refused or could not be made. A peer that can get
# none for the connect timeout is made to fail. One that has a pipe waits far longer if a pool is
# `crowded`, since asking costs slow commands. True if `retry_ns` has changed.
cdef extern bint pipe_pool_back_off(
    PipePool* pool, const PeerPipes* peer, bint crowded) noexcept nogil
# Has the peer wait for room in its pipes. True if `retry_ns` has changed.
cdef extern bint pipe_pool_wait(PipePool* pool, PeerPipes* peer) noexcept nogil
# Tries again to send, now that `retry_ns` has come.
cdef extern void pipe_pool_retry(PipePool* pool, PeerPipes* peer) noexcept nogil


cdef inline bint pipe_pool_has_room(const PeerPipes* peer, bint outgoing) noexcept nogil:
    # Whether the peer may have another pipe in that direction, at no other peer's cost.
    return peer.all.count[outgoing] < peer.all.core.config.pipes_total and (
        peer.count[outgoing] == 0
        or peer.all.shared[outgoing] < peer.all.core.tuning.pipes.shared_max)


cdef inline bint pipe_pool_may_grow(const PipePool* pool, const PeerPipes* peer) noexcept nogil:
    return peer.outgoing_used < peer.all.core.config.pipes_per_peer and pool.retry_ns == 0 and (
        peer.count[True] == 0 or pool.crowded_until_ns <= peer.all.core.now_ns)


cdef inline void pipe_pool_on_connected(PipePool* pool) noexcept nogil:
    pool.failures = pool.refusals = pool.lacking_ns = 0
