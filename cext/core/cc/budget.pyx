from libc.string cimport memset

from cext.base.check cimport check
from cext.core.cc.window cimport burst_delay
from cext.core.context cimport scaled, wire_has_pipes
from cext.core.packet cimport FLAG_RESENT, FLAG_STARVED
from cext.core.tuning cimport BudgetTuning


cdef inline double largest(const Core* core) noexcept nogil:
    cdef const BudgetTuning* tuning = &core.tuning.budget
    cdef uint32_t capacity = core.config.pipe_capacity or core.config.capacity
    return min(<double>scaled(capacity, tuning.capacity_share), tuning.max_chunks)


cdef inline double target_bdps(const Core* core) noexcept nogil:
    cdef const BudgetTuning* tuning = &core.tuning.budget
    if not core.link_rate_is_known:
        return tuning.target_bdps
    return tuning.piped_target_bdps if wire_has_pipes(core) else tuning.known_target_bdps


cdef public void budget_init(Budget* budget, const Core* core) noexcept nogil:
    budget.core = core
    budget.resting_chunks = budget.chunks = min(core.tuning.budget.start_chunks, largest(core))
    budget.tolerance = 1


cdef public void budget_on_baseline(
    Budget* budget, int64_t base_rtt_ns, double link_gap_ns,
) noexcept nogil:
    cdef const Core* core = budget.core
    cdef const BudgetTuning* tuning = &core.tuning.budget
    cdef double bdp = base_rtt_ns / link_gap_ns
    cdef double resting = min(
        (tuning.known_held_bdps + target_bdps(core)) * bdp + tuning.start_chunks, largest(core))
    if resting > budget.resting_chunks:
        budget.chunks = min(budget.chunks + resting - budget.resting_chunks, largest(core))
        budget.resting_chunks = resting
    if budget.gap_ns == 0:
        budget.gap_ns = <int64_t>link_gap_ns + 1


cdef inline bint has_overflowed(const Budget* budget) noexcept nogil:
    # Loss while every chunk waits about as long as any has means a full buffer, not a lossy link.
    cdef const Round* round = &budget.round
    return round.shared and round.resent and round.least_delay_ns > max(
        scaled(budget.peak_delay_ns, budget.core.tuning.budget.overflow_peaks), round.base_rtt_ns)


cdef void adjust(Budget* budget) noexcept nogil:
    cdef const Core* core = budget.core
    cdef const BudgetTuning* tuning = &core.tuning.budget
    cdef const Round* round = &budget.round
    cdef double gap_ns = budget.gap_ns
    cdef double bdp = round.base_rtt_ns / gap_ns
    cdef double usual = max(
        tuning.target_chunks, target_bdps(core) * bdp, burst_delay(core, budget.gap_ns) / gap_ns)
    # A lone sender cannot make an incast, and its window protects the fabric.
    cdef double queue = round.delay_sum_ns / gap_ns / round.arrivals if round.shared else 0
    cdef double target = usual * budget.tolerance

    if has_overflowed(budget):
        # The buffer is too shallow for the target, or other receivers share it.
        budget.tolerance = max(min(target, queue) * tuning.overflow_cut_factor, 1.0) / usual
        budget.chunks *= tuning.overflow_cut_factor
        budget.draining = True
        return
    budget.tolerance = min(budget.tolerance * (1 + tuning.tolerance_gain), 1.0)
    if queue > target:
        budget.chunks = max(
            budget.chunks - min(queue - target, budget.chunks) * tuning.cut_gain,
            min(budget.chunks, tuning.known_floor_bdps * bdp) if core.link_rate_is_known else 0)
        budget.draining = queue > target + tuning.drain_chunks
    elif not round.starved:
        budget.chunks -= max(budget.chunks - budget.resting_chunks, 0.0) * tuning.idle_decay
    elif round.exhausted:
        budget.chunks = max(
            budget.chunks + min(
                (target - queue) * tuning.growth_gain, budget.chunks * tuning.growth_max_share),
            min(tuning.ramp_max_bdps * bdp, tuning.ramp_factor * budget.chunks))


cdef void end_round(Budget* budget) noexcept nogil:
    cdef const BudgetTuning* tuning = &budget.core.tuning.budget
    cdef int64_t gap_ns = max(budget.round.busy_ns // budget.round.timed_arrivals, <int64_t>1)
    if budget.gap_ns == 0:
        budget.gap_ns = gap_ns
    budget.gap_ns += scaled(gap_ns - budget.gap_ns, tuning.gap_gain)
    if budget.draining:
        budget.draining = False
    else:
        adjust(budget)
    budget.chunks = min(max(budget.chunks, tuning.min_chunks), largest(budget.core))
    check(1 <= budget.chunks <= budget.core.config.capacity, "the wire can hold the budget")
    memset(&budget.round, 0, sizeof(Round))


cdef public void budget_on_chunk(
    Budget* budget, uint64_t sender, int64_t base_rtt_ns, uint8_t flags, uint32_t delay_ns,
    int64_t arrived_ns,
) noexcept nogil:
    cdef const Core* core = budget.core
    cdef const BudgetTuning* tuning = &core.tuning.budget
    cdef Round* round = &budget.round
    cdef int64_t interval_ns = max(arrived_ns - budget.last_arrival_ns, <int64_t>0)
    if budget.last_arrival_ns != 0:
        if interval_ns > core.config.refill_ns:
            # A long pause is a descheduled process, so only part of it counts as the link's time.
            interval_ns = min(interval_ns, max(
                tuning.pause_gaps * budget.gap_ns or tuning.first_gap_max_ns,
                tuning.pause_rtts * base_rtt_ns, core.config.refill_ns))
        round.busy_ns += interval_ns
        round.timed_arrivals += 1
    budget.last_arrival_ns = arrived_ns
    budget.peak_delay_ns = max(
        delay_ns, budget.peak_delay_ns - scaled(budget.peak_delay_ns, core.tuning.delay.peak_decay))
    if round.arrivals == 0:
        round.sender = sender
        round.least_delay_ns = delay_ns
    round.arrivals += 1
    round.shared |= round.sender != sender
    round.delay_sum_ns += delay_ns
    round.least_delay_ns = min(round.least_delay_ns, delay_ns)
    round.base_rtt_ns = max(round.base_rtt_ns, base_rtt_ns)
    round.resent |= flags & FLAG_RESENT
    round.starved |= flags & FLAG_STARVED
    if round.timed_arrivals >= budget.chunks and round.timed_arrivals >= tuning.round_min_chunks:
        end_round(budget)
