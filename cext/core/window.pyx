cdef void cut(Core* core, Peer* peer, double factor) noexcept nogil:
    # Once a round trip, since samples until then describe the old window.
    if core.now_ns - peer.window_cut_ns >= peer.base_rtt_ns + peer.delay_ns:
        peer.window = max(peer.window * factor, 1.0)
        peer.window_cut_ns = core.now_ns


cdef public void window_on_delay(
    Core* core, Peer* peer, int64_t delay_ns, bint marked,
) noexcept nogil:
    cdef int64_t target = window_target(core, peer)
    peer.last_delay_ns = delay_ns
    peer.peak_delay_ns = max(delay_ns, peer.peak_delay_ns - (peer.peak_delay_ns >> 9))
    if marked:
        delay_ns = max(delay_ns, 2 * target)
    peer.delay_ns += (delay_ns - peer.delay_ns) // 8
    # Until the receiver has timed some arrivals, the target of a slow link is not known.
    if peer.delay_ns > target and delay_ns > target and peer.gap_ns != 0:
        cut(core, peer, max(1.0 - 0.5 * (peer.delay_ns - target) / peer.delay_ns, 0.5))


cdef public void window_on_delivery(Core* core, Peer* peer, uint32_t chunks) noexcept nogil:
    cdef int64_t target = window_target(core, peer)
    if chunks == 0 or not peer.window_limited or peer.delay_ns >= target:
        return
    cdef double step = 0.5 if peer.delay_ns < target // 8 else 1.0 / peer.window
    peer.window = min(peer.window + step * chunks, <double>WINDOW_MAX)


cdef public void window_on_loss(Core* core, Peer* peer) noexcept nogil:
    # A buffer too shallow for the target overflows while the delay stands near its peak.
    cdef int64_t full_ns = min(window_target(core, peer) * 7 // 8, peer.peak_delay_ns * 3 // 4)
    if peer.delay_ns > max(full_ns, peer.base_rtt_ns // 2):
        cut(core, peer, 0.8)
