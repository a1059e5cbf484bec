from cext.core.packet cimport FLAG_RESENT, FLAG_STARVED
from cext.core.state cimport Budget
from cext.core.window cimport burst_delay

cdef enum:
    BUDGET_START = 8
    BUDGET_MIN = 2
    BUDGET_MAX = 1024
    TARGET_CHUNKS = 6
    ROUND_MIN = 8


cdef inline double ceiling(const Core* core) noexcept nogil:
    # The other half of the wire's room is for speculative grants and control packets.
    return min(core.config.capacity // 2, <uint32_t>BUDGET_MAX)


cdef public void budget_init(Core* core) noexcept nogil:
    core.budget.chunks = min(<double>BUDGET_START, ceiling(core))
    core.budget.target = TARGET_CHUNKS


cdef void end_round(Core* core) noexcept nogil:
    cdef Budget* budget = &core.budget
    cdef int64_t gap_ns = max(budget.busy_ns // budget.timed_arrivals, <int64_t>1)
    budget.gap_ns += (gap_ns - budget.gap_ns) // 4 if budget.gap_ns != 0 else gap_ns
    cdef double queue = <double>budget.delay_sum_ns / budget.arrivals / budget.gap_ns
    cdef double pipe = <double>budget.base_rtt_ns / budget.gap_ns
    cdef double usual = max(
        <double>TARGET_CHUNKS, pipe / 2, <double>burst_delay(core, budget.gap_ns) / budget.gap_ns)

    # Loss beside a standing queue means a buffer too shallow for the target, or shared with other
    # receivers. Shortening such a queue costs no throughput.
    if budget.resent != 0 and queue > 0.6 * budget.chunks - pipe:
        budget.target = max(min(budget.target, queue) * 0.75, 1.0)
    else:
        budget.target = min(budget.target * (1 + 1.0 / 512), usual)
        if budget.target > TARGET_CHUNKS - 1:
            budget.target = usual

    if queue > budget.target:
        budget.chunks -= min(queue - budget.target, budget.chunks) / 2
    elif not budget.starved:
        budget.chunks -= max(budget.chunks - BUDGET_START, 0.0) / 32
    elif budget.exhausted:
        budget.chunks = max(
            budget.chunks + min((budget.target - queue) / 2, budget.chunks / 4),
            min(2 * pipe, 2 * budget.chunks))
    budget.chunks = min(max(budget.chunks, <double>BUDGET_MIN), ceiling(core))

    budget.arrivals = budget.timed_arrivals = budget.resent = 0
    budget.busy_ns = budget.delay_sum_ns = budget.base_rtt_ns = 0
    budget.exhausted = budget.starved = False


cdef public void budget_on_chunk(
    Core* core, const Peer* peer, uint8_t flags, uint32_t delay_ns, int64_t arrived_ns,
) noexcept nogil:
    cdef Budget* budget = &core.budget
    cdef int64_t interval_ns = max(arrived_ns - budget.last_arrival_ns, <int64_t>0)
    if budget.last_arrival_ns != 0:
        if budget.gap_ns != 0:
            # Longer pauses are a descheduled process, not the link.
            interval_ns = min(
                interval_ns, max(8 * budget.gap_ns, 2 * peer.base_rtt_ns, core.config.refill_ns))
        budget.busy_ns += interval_ns
        budget.timed_arrivals += 1
    budget.last_arrival_ns = arrived_ns
    budget.arrivals += 1
    budget.delay_sum_ns += delay_ns
    budget.base_rtt_ns = max(budget.base_rtt_ns, peer.base_rtt_ns)
    budget.resent += flags & FLAG_RESENT != 0
    budget.starved = budget.starved or flags & FLAG_STARVED
    if budget.timed_arrivals >= max(budget.chunks, <double>ROUND_MIN):
        end_round(core)
