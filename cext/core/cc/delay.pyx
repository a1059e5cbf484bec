from cext.core.context cimport scaled
from cext.core.packet cimport ahead
from cext.core.tuning cimport DelayTuning


cdef public void delay_init(Delay* delay, const Core* core) noexcept nogil:
    delay.core = core
    delay.least_timeout_ns = core.config.jitter_ns
    delay.baseline_probes = core.tuning.delay.baseline_probes
    delay.timeout_ns = core.tuning.delay.first_timeout_ns


cdef public void delay_on_response(Delay* delay, int64_t response_ns) noexcept nogil:
    cdef const Core* core = delay.core
    cdef const DelayTuning* tuning = &core.tuning.delay
    if delay.response_ns == 0:
        delay.response_ns = response_ns = min(response_ns, tuning.first_timeout_ns)
    cdef int64_t error = min(
        response_ns, tuning.response_max_timeouts * delay.timeout_ns, tuning.response_max_ns,
    ) - delay.response_ns
    delay.response_ns += scaled(error, tuning.response_gain)
    delay.response_spread_ns += scaled(
        max(error, -error) - delay.response_spread_ns, tuning.spread_gain)
    delay.timeout_ns = max(
        delay.response_ns + max(
            delay.response_ns, tuning.timeout_spreads * delay.response_spread_ns),
        delay.least_timeout_ns)


cdef inline void note_round_trip(Delay* delay, const Core* core, int64_t rtt_ns) noexcept nogil:
    if rtt_ns >= delay.next_base_rtt_ns and core.now_ns < delay.base_rtt_expiry_ns:
        return
    if core.now_ns >= delay.base_rtt_expiry_ns:
        delay.base_rtt_ns = delay.next_base_rtt_ns if delay.next_base_rtt_ns != 0 else rtt_ns
        delay.base_rtt_expiry_ns = core.now_ns + core.tuning.delay.base_rtt_lifetime_ns
    delay.least_rtt_ns = min(delay.least_rtt_ns or rtt_ns, rtt_ns)
    delay.base_rtt_ns = min(
        delay.base_rtt_ns, rtt_ns, core.tuning.delay.base_rtt_growth_factor * delay.least_rtt_ns)
    delay.next_base_rtt_ns = rtt_ns


cdef public int64_t delay_sample(
    Delay* delay, int64_t sent_ns, int64_t doubt_ns, uint32_t remote_ns, uint32_t held_ns,
    int64_t acked_ns,
) noexcept nogil:
    cdef const Core* core = delay.core
    cdef int64_t drift_period_ns = core.tuning.delay.drift_period_ns
    cdef int64_t rtt_ns = acked_ns - sent_ns - held_ns
    if rtt_ns <= 0:
        return -1
    # The base round trip is kept for long, so neither doubt nor drift may shorten it.
    note_round_trip(delay, core, rtt_ns + doubt_ns + 2 * (held_ns // drift_period_ns))
    cdef uint32_t transit = remote_ns - <uint32_t>sent_ns
    if delay.base_transit_ns == 0:
        delay.base_transit = transit
        delay.base_transit_ns = core.now_ns
    cdef int64_t drift_ns = (core.now_ns - delay.base_transit_ns) // drift_period_ns
    delay.base_transit_ns += drift_ns * drift_period_ns
    cdef int64_t delay_ns = max(
        <int64_t>0, min(ahead(transit, delay.base_transit) + drift_ns, rtt_ns - delay.base_rtt_ns))
    delay.base_transit = transit - <uint32_t>delay_ns
    return delay_ns


cdef public Probe delay_take_probe(Delay* delay, uint32_t number) noexcept nogil:
    cdef Probe taken = Probe(0, 0)
    cdef int i
    for i in range(PROBES_KEPT):
        if delay.probes[i].number != 0 and <uint32_t>delay.probes[i].number == number:
            taken = delay.probes[i]
            delay.probes[i].number = 0
    return taken
