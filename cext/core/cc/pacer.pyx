from cext.core.context cimport scaled
from cext.core.tuning cimport PacerTuning


cdef public void pacer_init(Pacer* pacer, const Core* core, double bits_per_ns) noexcept nogil:
    pacer.core = core
    pacer.lead_ns = core.tuning.pacer.lead_min_ns
    if bits_per_ns != 0:
        pacer.byte_ns = pacer.port_byte_ns = 8 / bits_per_ns


cdef public bint pacer_admits(Pacer* pacer) noexcept nogil:
    cdef const PacerTuning* tuning = &pacer.core.tuning.pacer
    if pacer_holds_back(pacer):
        return False
    if pacer.limited and (pacer.lead_ns != tuning.lead_min_ns or pacer_now(pacer) > pacer.free_ns):
        # The lead grows by as much as the link stood idle because this pass came late.
        pacer.lead_ns += <int64_t>max(pacer_now(pacer) - pacer.free_ns, 0.0)
        pacer.lead_ns -= scaled(pacer.lead_ns - tuning.lead_min_ns, tuning.lead_decay)
        pacer.lead_ns = min(pacer.lead_ns, tuning.lead_max_ns)
    pacer.limited = False
    return True


cdef public int64_t pacer_book_chunk(
    Pacer* pacer, const Window* window, uint32_t length, uint32_t credits, bint alone,
) noexcept nogil:
    cdef const Core* core = pacer.core
    cdef const PacerTuning* tuning = &core.tuning.pacer
    if pacer_now(pacer) >> EPOCH_BITS != 0:
        pacer.free_ns -= pacer_now(pacer)
        pacer.epoch_ns = core.now_ns
    cdef double length_ns = pacer.byte_ns * (
        length + tuning.chunk_overhead_bytes + credits * tuning.packet_overhead_bytes)
    cdef double end_ns = max(pacer.free_ns, <double>pacer_now(pacer)) + length_ns
    pacer.free_ns = end_ns
    pacer.control_bytes = 0
    # A queue behind a fully loaded link never drains, so delay takes a little off the rate. But
    # while several peers take turns, their receivers' credit bounds the queues.
    if alone:
        pacer.free_ns += length_ns * max(
            tuning.slowdown_max_share * window.fullness,
            window.standing.ceded / (1 - window.standing.ceded))
    return pacer.epoch_ns + <int64_t>end_ns
