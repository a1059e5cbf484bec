# Spraying over pipes, where the link's rate is known.
#
# Tokens (paths.pxd) move large chunks at random, and the luck of one round trip is then megabytes
# of queue. Here the pipes take turns, each at a steady share of its turns. A share leans away from
# delay, gently, because every sender sees the same queue a round trip late.

from libc.stdint cimport int64_t, uint32_t

from cext.core.state cimport Peer

# For a path that has a new pipe.
cdef extern void shares_start(Peer* peer, uint32_t path) noexcept nogil
# The path of the next chunk. Some pipe must have room.
cdef extern uint32_t shares_next(Peer* peer) noexcept nogil
cdef extern void shares_delivered(Peer* peer, uint32_t path, int64_t delay_ns) noexcept nogil
cdef extern void shares_overtaken(Peer* peer, uint32_t path, int64_t by_ns) noexcept nogil


cdef inline void shares_forget(Peer* peer) noexcept nogil:
    # After a long pause, the queues that the pipes met are gone. Their leans stay.
    peer.pipes.measured = peer.pipes.samples = 0


cdef inline bint has_shares(const Peer* peer) noexcept nogil:
    return peer.pipes != NULL and peer.link_gap_ns != 0
