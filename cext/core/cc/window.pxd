# The congestion window of one peer, which protects the fabric as credit protects the last hop.
#
# As in Swift, it grows while delay is below a target, and is cut once a round trip in proportion to
# the excess. Unlike Swift's, it never falls below one chunk; it follows one-way delay averaged over
# all paths, since one slow path is the concern of spraying; its target comes from measured times,
# not hop counts; and loss cuts it only when delay agrees, so a lossy link does not pass for full.

from libc.stdint cimport int64_t, uint32_t

from cext.core.cc.delay cimport Delay
from cext.core.conn.session cimport Session
from cext.core.context cimport Core

cdef enum:
    NOT_OPENING = -1

cdef struct Window:
    const Core* core
    const Session* session
    const Delay* delay
    double chunks
    uint32_t limit          # whole chunks that may be in flight
    bint limited            # the window was what last kept a chunk from going
    int64_t target_ns       # the queueing delay to aim for
    int64_t delay_ns        # smoothed one-way queueing delay
    int64_t last_delay_ns
    int64_t peak_delay_ns   # of recent chunks
    int64_t gap_ns          # the time between chunks that the receiver reports; 0 at first
    int64_t cut_ns          # when the window was last cut

cdef extern void window_init(
    Window* window, const Session* session, const Delay* delay) noexcept nogil
# Recomputes the target, after the base round trip has changed.
cdef extern void window_set_target(Window* window) noexcept nogil
# Sizes the window from the link's known rate, and forgets the delay. While more pipes are being
# made, `ready_pipes` counts those that are ready; otherwise it is NOT_OPENING.
cdef extern void window_restart(Window* window, int ready_pipes) noexcept nogil
cdef extern void window_on_delay(Window* window, int64_t delay_ns, bint marked) noexcept nogil
# Grows the window for chunks that were delivered while window_may_grow held.
cdef extern void window_grow(Window* window, uint32_t chunks, int ready_pipes) noexcept nogil
cdef extern void window_on_loss(Window* window) noexcept nogil


cdef inline void window_on_gap(Window* window, int64_t gap_ns) noexcept nogil:
    if gap_ns != window.gap_ns or window.target_ns == 0:
        window.gap_ns = gap_ns
        window_set_target(window)


cdef inline bint window_may_grow(const Window* window) noexcept nogil:
    return window.limited and window.delay_ns < window.target_ns


cdef inline bint window_admits(Window* window, bint wanted, uint32_t inflight) noexcept nogil:
    # Whether a chunk may go, if one is `wanted`. Only a window that has been the limit grows.
    window.limited = wanted and inflight >= window.limit
    return wanted and not window.limited


cdef inline int64_t burst_delay(const Core* core, int64_t gap_ns) noexcept nogil:
    # The queueing that a few of the wire's own bursts cause.
    return min(
        core.tuning.window.target_bursts * core.config.burst_max * gap_ns, core.config.refill_ns)
