# The per-peer window, which protects the fabric as credit protects the last hop.
#
# It follows the smoothed delay of all paths: one slow path is the concern of paths.pyx. Loss
# shrinks it only when delay agrees, so a lossy link is not taken for a full one.

from libc.stdint cimport int64_t, uint32_t

from cext.core.state cimport Core, Peer

cdef enum:
    WINDOW_START = 8
    WINDOW_MAX = 1024
    WINDOW_TARGET_CHUNKS = 8

# Sets peer.window_target_ns, for when the base round trip or the peer's gap may have changed.
cdef extern void window_aim(const Core* core, Peer* peer) noexcept nogil
# For when the idle round trip has been measured, and for each start after a long pause.
cdef extern void window_open(Core* core, Peer* peer) noexcept nogil
cdef extern void window_on_delay(
    Core* core, Peer* peer, int64_t delay_ns, bint marked) noexcept nogil
cdef extern void window_on_delivery(Core* core, Peer* peer, uint32_t chunks) noexcept nogil
cdef extern void window_on_loss(Core* core, Peer* peer) noexcept nogil


cdef inline int64_t burst_delay(const Core* core, int64_t gap_ns) noexcept nogil:
    # The queueing that a few of the wire's own bursts cause, which is not congestion.
    return min(4 * core.config.burst_max * gap_ns, core.config.refill_ns)


cdef inline uint32_t window_chunks(const Core* core, const Peer* peer) noexcept nogil:
    return <uint32_t>peer.window if core.config.use_window else <uint32_t>WINDOW_MAX
