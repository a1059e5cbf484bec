# The congestion window of one route, which protects the fabric as credit protects the last hop.
#
# As in Swift, it grows while delay is below a target, and is cut once a round trip in proportion to
# the excess. Unlike Swift's, it never falls below one chunk; it follows one-way delay averaged over
# all paths, since one slow path is the concern of spraying; its target comes from measured times,
# not hop counts; and loss cuts it only when delay agrees, so a lossy link does not pass for full.
#
# Delay that is still there when the window is at its least is somebody else's queue, such as TCP's.
# Giving way to that would only starve this flow, so the target rises above it.

from libc.stdint cimport int64_t, uint32_t

from cext.core.cc.delay cimport Delay
from cext.core.cc.standing cimport Standing
from cext.core.conn.session cimport Session
from cext.core.context cimport Core

cdef struct Window:
    const Core* core
    const Session* session
    const Delay* delay
    double credits
    double chunks           # the same, in full chunks
    uint32_t limit          # whole credits that may be in flight
    bint limited            # the window was what last kept a chunk from going
    int64_t limited_ns      # when it last was
    bint marked             # the last ACK told of an ECN mark that it gave way to
    int64_t target_ns       # the queueing delay to aim for, when the queues are ours
    int64_t foreign_ns      # how much more is borne, because others' traffic makes it
    int64_t delay_ns        # smoothed one-way queueing delay
    int64_t last_delay_ns
    int64_t peak_delay_ns   # of recent chunks
    double fullness         # from 0 on an empty path to 1 at the target
    int64_t idle_ns         # the delay that chunks may meet on a path with room
    Standing standing
    int64_t gap_ns          # a credit's time at the receiver's bottleneck, by its report; or 0
    int64_t chunk_gap_ns    # a full chunk's
    double uncut_credits    # the window before the cuts that have not yet brought the delay down
    int64_t cut_ns          # when the window was last cut

cdef struct Samples:
    # The queueing delays of the chunks that one ACK echoes.
    uint32_t count
    uint32_t credits        # what they cost
    int64_t delay_sum_ns
    int64_t least_delay_ns
    int64_t most_delay_ns
    int64_t sent_ns         # of the last of them
    bint marked             # any had an ECN mark, other than on a late path

cdef extern void window_init(
    Window* window, const Session* session, const Delay* delay) noexcept nogil
# Takes the receiver's gap, and recomputes the target from that and the base round trip.
cdef extern void window_set_target(Window* window, int64_t gap_ns) noexcept nogil
# Forgets the delay, and makes the window large enough to fill an idle path.
cdef extern void window_restart(Window* window) noexcept nogil
# Takes the delays that one ACK has shown. There is at least one.
cdef extern void window_on_ack(Window* window, const Samples* samples) noexcept nogil
# Grows the window for credits that were delivered while window_may_grow held.
cdef extern void window_grow(Window* window, uint32_t credits) noexcept nogil
cdef extern void window_on_loss(Window* window, int64_t sent_ns) noexcept nogil


cdef inline void samples_add(
    Samples* samples, const Window* window, uint32_t credits, int64_t delay_ns, int64_t sent_ns,
    bint marked,
) noexcept nogil:
    # One very slow path must not pass for all of them, so each counts for only so much, and a
    # mark on a late path is left to spraying.
    samples.count += 1
    samples.credits += credits
    samples.least_delay_ns = min(samples.least_delay_ns, delay_ns)
    samples.delay_sum_ns += min(delay_ns, window.delay_ns + window.target_ns + window.foreign_ns)
    samples.most_delay_ns = max(samples.most_delay_ns, delay_ns)
    samples.sent_ns = sent_ns
    samples.marked |= marked and delay_ns <= window.delay_ns + window.gap_ns


cdef inline bint window_may_grow(const Window* window) noexcept nogil:
    # While ACKs come back in a train the link is the limit, however small the window is. So it
    # is enough that the window has been the limit within the last round trip.
    return not window.marked and window.delay_ns < window.target_ns + window.foreign_ns and (
        window.core.now_ns - window.limited_ns < window.delay.response_ns + window.delay.late_ns
        or window.limited)


cdef inline bint window_admits(Window* window, bint wanted, uint32_t inflight) noexcept nogil:
    # Whether a chunk may go, if one is `wanted`. Only a window that has been the limit grows.
    if window.limited:
        window.limited_ns = window.core.now_ns
    window.limited = wanted and inflight >= window.limit
    return wanted and not window.limited


cdef inline int64_t burst_delay(const Core* core, int64_t chunk_gap_ns) noexcept nogil:
    # The queueing that a few of the wire's own bursts cause.
    return min(
        core.tuning.window.target_bursts * core.config.burst_max * chunk_gap_ns,
        core.config.refill_ns)
