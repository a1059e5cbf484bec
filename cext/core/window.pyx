from cext.base.bits cimport count_bits
from cext.core.lane cimport link_is_known
from cext.core.shares cimport has_shares, shares_forget

cdef enum:
    # Where the link's rate is known. Spraying at full load queues for about one round trip.
    TARGET_ROUND_TRIPS = 3
    MOST_ROUND_TRIPS = 4


cdef public void window_aim(const Core* core, Peer* peer) noexcept nogil:
    if link_is_known(core):
        peer.window_target_ns = max(
            TARGET_ROUND_TRIPS * peer.base_rtt_ns, 4 * peer.gap_ns,     # its link may be slower
            <int64_t>(WINDOW_TARGET_CHUNKS * peer.link_gap_ns))
    else:       # a round trip, or on slow links the time of a few chunks
        peer.window_target_ns = core.config.noise_ns + max(
            peer.base_rtt_ns, WINDOW_TARGET_CHUNKS * peer.gap_ns, burst_delay(core, peer.gap_ns))


cdef inline double most(const Core* core, const Peer* peer) noexcept nogil:
    if not link_is_known(core):
        return WINDOW_MAX
    # More than this could only queue, unless the peer is slow to answer.
    cdef double covered_ns = max(
        MOST_ROUND_TRIPS * peer.base_rtt_ns, 5 * (peer.response_ns - peer.delay_ns) // 4)
    cdef double chunks = covered_ns / peer.link_gap_ns + WINDOW_START
    # The first few pipes collide, and a NIC that sees marks slows them for milliseconds.
    cdef uint32_t ready = count_bits(peer.pipes.ready) if peer.pipes != NULL else 0
    if peer.pipes != NULL and ready < max(peer.pipes.count[True], 1u):
        chunks = min(chunks, max(peer.base_rtt_ns / peer.link_gap_ns + 2, 2.0 * ready))
    return min(chunks, <double>WINDOW_MAX)


cdef public void window_open(Core* core, Peer* peer) noexcept nogil:
    if link_is_known(core) and peer.baseline_probes == 0:
        peer.delay_ns = 0
        if has_shares(peer):
            shares_forget(peer)
        peer.window = min(
            2.75 * peer.base_rtt_ns / peer.link_gap_ns + WINDOW_START, most(core, peer))


cdef void cut(Core* core, Peer* peer, double factor) noexcept nogil:
    # Once a round trip, since samples until then describe the old window.
    if core.now_ns - peer.window_cut_ns >= peer.base_rtt_ns + peer.delay_ns:
        peer.window = max(peer.window * factor, 1.0)
        peer.window_cut_ns = core.now_ns


cdef public void window_on_delay(
    Core* core, Peer* peer, int64_t delay_ns, bint marked,
) noexcept nogil:
    cdef int64_t target = peer.window_target_ns
    peer.last_delay_ns = delay_ns
    peer.peak_delay_ns = max(delay_ns, peer.peak_delay_ns - (peer.peak_delay_ns >> 9))
    if link_is_known(core):
        # Marks begin at queues that spraying alone makes, and one very slow path is not them all.
        peer.delay_ns += min(delay_ns - peer.delay_ns, 3 * target // 4) // 8
    else:
        delay_ns = max(delay_ns, 2 * target if marked else 0)
        peer.delay_ns += (delay_ns - peer.delay_ns) // 8
    # Until the receiver has timed some arrivals, the target of a slow link is not known.
    if peer.delay_ns > target and delay_ns > target and peer.gap_ns != 0:
        cut(core, peer, max(1.0 - 0.5 * (peer.delay_ns - target) / peer.delay_ns, 0.5))


cdef public void window_on_delivery(Core* core, Peer* peer, uint32_t chunks) noexcept nogil:
    cdef int64_t target = peer.window_target_ns
    if chunks == 0 or not peer.window_limited or peer.delay_ns >= target:
        return
    cdef double step = 0.5 if peer.delay_ns < target // 8 else 1.0 / peer.window
    if link_is_known(core) and peer.delay_ns >= target // 8:
        step *= 1 + 0.2 * (target - peer.delay_ns) / peer.link_gap_ns
    peer.window = min(peer.window + step * chunks, most(core, peer))


cdef public void window_on_loss(Core* core, Peer* peer) noexcept nogil:
    # A buffer too shallow for the target overflows while the delay stands near its peak.
    cdef int64_t full_ns = min(peer.window_target_ns * 7 // 8, peer.peak_delay_ns * 3 // 4)
    if peer.delay_ns > max(full_ns, peer.base_rtt_ns // 2):
        cut(core, peer, 0.8)
