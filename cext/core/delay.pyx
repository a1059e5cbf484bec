from cext.core.packet cimport ahead
from cext.core.window cimport window_aim

cdef enum:
    DRIFT_PERIOD_NS = 10000         # the baseline sinks by 1 ns in this time: 100 parts per million
    RESPONSE_MAX_NS = 1000000000
    BASE_RTT_SECONDS = 30           # a longer route is believed after one to two of these
    BASE_RTT_GROWTH = 3             # up to this many times the shortest ever


cdef void note_response(Core* core, Peer* peer, int64_t response_ns) noexcept nogil:
    if peer.response_ns == 0:
        peer.response_ns = response_ns = min(response_ns, <int64_t>FIRST_TIMEOUT_NS)
    # A peer that was stopped answers a whole backlog late; that says little about the next answer.
    cdef int64_t error = min(
        response_ns, 2 * peer.timeout_ns, <int64_t>RESPONSE_MAX_NS) - peer.response_ns
    peer.response_ns += error // 8
    peer.response_spread_ns += (max(error, -error) - peer.response_spread_ns) // 4
    peer.timeout_ns = max(
        peer.response_ns + max(peer.response_ns, 4 * peer.response_spread_ns),
        core.config.jitter_ns)


cdef void note_round_trip(Core* core, Peer* peer, int64_t rtt_ns) noexcept nogil:
    if rtt_ns >= peer.next_base_rtt_ns and core.now_ns < peer.base_rtt_expiry_ns:
        return
    if core.now_ns >= peer.base_rtt_expiry_ns:
        peer.base_rtt_ns = peer.next_base_rtt_ns if peer.next_base_rtt_ns != 0 else rtt_ns
        peer.base_rtt_expiry_ns = core.now_ns + BASE_RTT_SECONDS * <int64_t>1000000000
    # Unbroken load would otherwise pass its queue off as the base, and then aim beyond that.
    peer.least_rtt_ns = min(peer.least_rtt_ns or rtt_ns, rtt_ns)
    peer.base_rtt_ns = min(peer.base_rtt_ns, rtt_ns, BASE_RTT_GROWTH * peer.least_rtt_ns)
    peer.next_base_rtt_ns = rtt_ns
    window_aim(core, peer)


cdef public int64_t delay_sample(
    Core* core, Peer* peer, int64_t sent_ns, int64_t doubt_ns, uint32_t remote_ns,
    uint32_t held_ns, int64_t answered_ns,
) noexcept nogil:
    cdef int64_t rtt_ns = answered_ns - sent_ns - held_ns
    if rtt_ns <= 0:
        return -1
    note_response(core, peer, answered_ns - sent_ns)
    # The least round trip is kept for long, so no guess, and no drift, may shorten it.
    note_round_trip(core, peer, rtt_ns + doubt_ns + 2 * (held_ns // DRIFT_PERIOD_NS))
    cdef uint32_t transit = remote_ns - <uint32_t>sent_ns
    if peer.base_transit_ns == 0:
        peer.base_transit = transit
        peer.base_transit_ns = core.now_ns
    cdef int64_t sunk = (core.now_ns - peer.base_transit_ns) // DRIFT_PERIOD_NS
    peer.base_transit_ns += sunk * DRIFT_PERIOD_NS
    cdef int64_t delay_ns = max(
        <int64_t>0, min(ahead(transit, peer.base_transit) + sunk, rtt_ns - peer.base_rtt_ns))
    peer.base_transit = transit - <uint32_t>delay_ns
    return delay_ns
