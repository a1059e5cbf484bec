from libc.string cimport memset

from cext.core.cc.lateness cimport lateness_mean
from cext.core.cc.window cimport burst_delay
from cext.core.context cimport scaled
from cext.core.packet cimport FLAG_RESENT, FLAG_STARVED
from cext.core.tuning cimport BudgetTuning


cdef inline int64_t late_ns(const Budget* budget) noexcept nogil:
    return budget.peers_late_ns + lateness_mean(budget.lateness, budget.core)


cdef void resize(Budget* budget, double credits) noexcept nogil:
    cdef const Core* core = budget.core
    cdef const BudgetTuning* tuning = &core.tuning.budget
    cdef double most_chunks = budget_most_chunks(core)
    budget.credits = min(
        max(credits, tuning.min_chunks * core.chunk_credits), most_chunks * core.chunk_credits)
    cdef double waiting = (
        budget.rival_share * tuning.rival_chunks * budget.rivals * core.chunk_credits)
    budget.limit = <uint32_t>min(budget.credits + waiting, most_chunks * core.chunk_credits)
    budget.late_credits = <uint32_t>min(credits_in(budget, late_ns(budget)), budget.credits)


cdef inline double credits_in(const Budget* budget, double time_ns) noexcept nogil:
    return time_ns / budget.gap_ns if budget.gap_ns != 0 else 0


cdef double resting_credits(const Budget* budget) noexcept nogil:
    # What the budget starts at, and returns to while nobody needs more.
    cdef const BudgetTuning* tuning = &budget.core.tuning.budget
    return tuning.start_chunks * budget.core.queue_credits + credits_in(
        budget, tuning.start_bdps * budget.base_rtt_ns + tuning.start_latenesses * late_ns(budget))


cdef public void budget_init(
    Budget* budget, const Core* core, const Lateness* lateness, double bits_per_ns,
) noexcept nogil:
    budget.lateness = lateness
    budget.core = core
    budget.tolerance = budget.rival_share = 1
    budget.idle = True
    if bits_per_ns != 0:
        budget.gap_ns = 8 * core.credit_bytes / bits_per_ns
    resize(budget, resting_credits(budget))


cdef public void budget_set_senders(
    Budget* budget, uint32_t senders, uint32_t rivals,
) noexcept nogil:
    budget.senders = senders
    if rivals != budget.rivals:
        budget.rivals = rivals
        resize(budget, budget.credits)


cdef public void budget_on_peer(Budget* budget, const Delay* delay) noexcept nogil:
    cdef const BudgetTuning* tuning = &budget.core.tuning.budget
    cdef double gain = tuning.peer_gain if budget.base_rtt_ns != 0 else 1
    budget.base_rtt_ns += scaled(delay.base_rtt_ns - budget.base_rtt_ns, gain)
    budget.peers_late_ns += scaled(delay.peer_late_ns - budget.peers_late_ns, gain)
    if budget.last_arrival_ns == 0:
        resize(budget, resting_credits(budget))
    elif budget.idle and budget.core.now_ns - budget.last_arrival_ns > tuning.idle_rtts * (
            budget.base_rtt_ns + budget_chunk_gap(budget)):
        resize(budget, max(budget.credits, budget.tolerance * resting_credits(budget)))


cdef public int64_t budget_longest_gap(const Budget* budget) noexcept nogil:
    # A long pause is a descheduled process, so only part of it counts as the link's time.
    cdef const BudgetTuning* tuning = &budget.core.tuning.budget
    return max(
        tuning.pause_gaps * budget_chunk_gap(budget) or tuning.first_gap_max_ns,
        tuning.pause_rtts * budget.base_rtt_ns, budget.round.delay_sum_ns // (
            budget.round.arrivals + 1), budget.core.config.refill_ns)


cdef inline bint has_overflowed(const Budget* budget) noexcept nogil:
    # Loss while every chunk waits about as long as any has means a full buffer, not a lossy link.
    cdef const Round* round = &budget.round
    return round.shared and round.flags & FLAG_RESENT and round.least_delay_ns > max(
        scaled(budget.peak_delay_ns, budget.core.tuning.budget.overflow_peaks), budget.base_rtt_ns)


cdef double adjusted(Budget* budget, int64_t delay_ns, double gap_ns) noexcept nogil:
    cdef const Core* core = budget.core
    cdef const BudgetTuning* tuning = &core.tuning.budget
    cdef const Round* round = &budget.round
    cdef double credits = budget.credits
    cdef double needed = credits_in(budget, budget.base_rtt_ns + late_ns(budget))
    cdef double usual = max(tuning.target_chunks * core.queue_credits, credits_in(budget, max(
        tuning.target_bdps * budget.base_rtt_ns, burst_delay(core, budget_chunk_gap(budget)))))
    # A lone sender cannot make an incast, and its window protects the fabric.
    cdef double queue = credits_in(budget, delay_ns) if round.shared else 0
    cdef double target = usual * budget.tolerance

    if has_overflowed(budget):
        # The buffer is too shallow for the target, or other receivers share it.
        budget.tolerance = max(min(target, queue) * tuning.overflow_cut_factor, 1.0) / usual
        budget.rival_share *= tuning.rival_cut_factor
        budget.draining = True
        return credits * tuning.overflow_cut_factor
    budget.rival_share = min(budget.rival_share + tuning.tolerance_gain, budget.tolerance)
    budget.tolerance = min(budget.tolerance * (1 + tuning.tolerance_gain), 1.0)
    if queue > target and gap_ns > tuning.busy_gap_factor * budget.gap_ns:
        return credits      # this link has room, so the queue is elsewhere, and for the windows
    if queue > target:
        return max(
            credits - min(queue - target, credits) * tuning.cut_gain,
            min(credits, tuning.floor_bdps * needed))
    if not round.flags & FLAG_STARVED:
        return min(
            credits - max(credits - resting_credits(budget), 0.0) * tuning.idle_decay,
            max(credits / tuning.excess_factor, tuning.excess_factor * resting_credits(budget)))
    if not round.exhausted:
        return credits
    return credits + min((target - queue) * tuning.growth_gain, credits * tuning.growth_max_share)


cdef public void budget_end_round(Budget* budget) noexcept nogil:
    cdef const BudgetTuning* tuning = &budget.core.tuning.budget
    cdef const Round* round = &budget.round
    cdef double gap_ns = <double>(round.busy_ns + 1) / round.timed_credits
    cdef int64_t delay_ns = round.delay_sum_ns // round.arrivals
    cdef bint queued = delay_ns > budget.base_rtt_ns
    if budget.gap_ns == 0 or (gap_ns > tuning.wrong_gap_factor * budget.gap_ns and (
            queued or not round.flags & FLAG_STARVED)):
        budget.gap_ns = gap_ns
        budget.measured = True
        resize(budget, min(budget.credits, resting_credits(budget)))
    elif queued or gap_ns < budget.gap_ns:
        # A port's rate is exact if it is right at all, but a measured one may be a burst's.
        budget.gap_ns += (gap_ns - budget.gap_ns) * (
            tuning.gap_gain if gap_ns < budget.gap_ns or (budget.measured and round.shared)
            else tuning.slower_gap_gain)
    if budget.draining:
        budget.draining = False
    else:
        resize(budget, adjusted(budget, delay_ns, gap_ns))
    budget.peak_delay_ns -= scaled(
        budget.peak_delay_ns, min(round.arrivals * budget.core.tuning.delay.peak_decay, 1.0))
    memset(&budget.round, 0, sizeof(Round))
