from cext.core.context cimport scaled, wire_has_pipes
from cext.core.tuning cimport PacerTuning


cdef public void pacer_init(Pacer* pacer, const Core* core) noexcept nogil:
    pacer.core = core
    pacer.lead_ns = pacer.least_lead_ns = core.tuning.pacer.lead_min_ns


cdef public void pacer_on_baseline(
    Pacer* pacer, int64_t base_rtt_ns, double link_gap_ns,
) noexcept nogil:
    cdef const PacerTuning* tuning = &pacer.core.tuning.pacer
    if wire_has_pipes(pacer.core):
        pacer.least_lead_ns = max(pacer.least_lead_ns, min(
            scaled(base_rtt_ns, tuning.piped_lead_rtts),
            <int64_t>(tuning.piped_lead_chunks * link_gap_ns)))
        pacer.lead_ns = max(pacer.lead_ns, pacer.least_lead_ns)


cdef public bint pacer_admits(Pacer* pacer) noexcept nogil:
    cdef const PacerTuning* tuning = &pacer.core.tuning.pacer
    if pacer_is_full(pacer):
        pacer.limited = True
        return False
    if pacer.limited:
        # The lead grows by as much as the link stood idle because this pass came late.
        pacer.lead_ns += <int64_t>max(pacer_now(pacer) - pacer.free_ns, 0.0)
        pacer.lead_ns -= scaled(pacer.lead_ns - pacer.least_lead_ns, tuning.lead_decay)
        pacer.lead_ns = min(pacer.lead_ns, tuning.lead_max_ns)
        pacer.limited = False
    return True


cdef public int64_t pacer_book(
    Pacer* pacer, const Window* window, uint32_t length, bint alone,
) noexcept nogil:
    cdef const Core* core = pacer.core
    cdef const PacerTuning* tuning = &core.tuning.pacer
    cdef bint piped = wire_has_pipes(core)
    if pacer_now(pacer) >> EPOCH_BITS != 0:
        pacer.free_ns -= pacer_now(pacer)
        pacer.epoch_ns = core.now_ns
    cdef double start_ns = max(pacer.free_ns, <double>pacer_now(pacer))
    cdef double size = tuning.overhead_bytes + length * (
        tuning.piped_overhead_factor if piped else 1)
    # A queue behind a fully loaded link never drains, so delay takes a little off the rate. But
    # while the pipes of several peers take turns, their receivers' credit bounds the queues.
    cdef double slowdown_ns = (tuning.piped_slowdown_gain if piped else tuning.slowdown_gain) * (
        window.delay_ns - tuning.idle_delay_chunks * window.session.link_gap_ns)
    if slowdown_ns > 0 and (alone or not piped):
        size *= 1 + min(slowdown_ns / (window.delay.base_rtt_ns + 1), tuning.slowdown_max_share)
    pacer.free_ns = start_ns + 8 * size / core.config.link_bits_per_ns
    return pacer.epoch_ns + <int64_t>start_ns
