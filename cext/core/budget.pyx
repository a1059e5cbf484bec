from libc.string cimport memset

from cext.core.lane cimport link_is_known
from cext.core.packet cimport FLAG_RESENT, FLAG_STARVED
from cext.core.state cimport Budget, Round
from cext.core.window cimport burst_delay

cdef enum:
    BUDGET_START = 8
    BUDGET_MIN = 2
    BUDGET_MAX = 1024
    TARGET_CHUNKS = 5
    RECOVERY_ROUNDS = 128
    ROUND_MIN = 8
    FIRST_GAP_MAX_NS = 10000000


cdef inline double ceiling(const Core* core) noexcept nogil:
    # The other half of the wire's room is for speculative grants and control packets.
    return min(core.config.capacity // 2, <uint32_t>BUDGET_MAX)


cdef inline double queued_round_trips(const Core* core) noexcept nogil:
    # The queue to aim for where the link's rate is known. Larger chunks make longer ones by chance.
    return 3 if core.config.pipes_per_peer != 0 else 2


cdef public void budget_init(Core* core) noexcept nogil:
    core.budget.rest = core.budget.chunks = min(<double>BUDGET_START, ceiling(core))
    core.budget.tolerance = 1


cdef public void budget_meet(Core* core, const Peer* peer) noexcept nogil:
    # Credit is held from the grant to the chunk's arrival, queues in both directions included.
    cdef Budget* budget = &core.budget
    cdef double pipe = peer.base_rtt_ns / peer.link_gap_ns
    cdef double rest = min((1.5 + queued_round_trips(core)) * pipe + BUDGET_START, ceiling(core))
    if rest > budget.rest:
        budget.chunks = min(budget.chunks + rest - budget.rest, ceiling(core))
        budget.rest = rest
    if budget.gap_ns == 0:
        budget.gap_ns = <int64_t>peer.link_gap_ns + 1


cdef inline bint overflowed(const Budget* budget) noexcept nogil:
    # Loss while every chunk waits about as long as any has: a full buffer, not a lossy link.
    cdef const Round* round = &budget.round
    return round.shared and round.resent and round.least_delay_ns > max(
        <int64_t>budget.peak_delay_ns // 2, round.base_rtt_ns)


cdef void adjust(Core* core) noexcept nogil:
    cdef Budget* budget = &core.budget
    cdef const Round* round = &budget.round
    cdef double gap_ns = budget.gap_ns
    cdef double pipe = round.base_rtt_ns / gap_ns
    cdef double usual = max(
        <double>TARGET_CHUNKS, (queued_round_trips(core) if link_is_known(core) else 0.5) * pipe,
        burst_delay(core, budget.gap_ns) / gap_ns)
    # A lone sender cannot make an incast, and its window minds the fabric.
    cdef double queue = round.delay_sum_ns / gap_ns / round.arrivals if round.shared else 0
    cdef double target = usual * budget.tolerance

    if overflowed(budget):
        # The buffer is too shallow for the target, or other receivers share it.
        budget.tolerance = max(min(target, queue) * 0.75, 1.0) / usual
        budget.chunks *= 0.75
        budget.draining = True
        return
    budget.tolerance = min(budget.tolerance * (1 + 1.0 / RECOVERY_ROUNDS), 1.0)
    if queue > target:
        # Each of many senders reports a delay from long ago, so cuts could go on past the pipe.
        budget.chunks = max(
            budget.chunks - min(queue - target, budget.chunks) / 2,
            min(budget.chunks, 1.25 * pipe) if link_is_known(core) else 0)
        budget.draining = queue > target + 2
    elif not round.starved:
        budget.chunks -= max(budget.chunks - budget.rest, 0.0) / 32
    elif round.exhausted:
        budget.chunks = max(
            budget.chunks + min((target - queue) / 2, budget.chunks / 4),
            min(2 * pipe, 2 * budget.chunks))


cdef void end_round(Core* core) noexcept nogil:
    cdef Budget* budget = &core.budget
    cdef int64_t gap_ns = max(budget.round.busy_ns // budget.round.timed_arrivals, <int64_t>1)
    budget.gap_ns += (gap_ns - budget.gap_ns) // 4 if budget.gap_ns != 0 else gap_ns
    if budget.draining:
        budget.draining = False
    else:
        adjust(core)
    budget.chunks = min(max(budget.chunks, <double>BUDGET_MIN), ceiling(core))
    memset(&budget.round, 0, sizeof(Round))


cdef public void budget_on_chunk(
    Core* core, const Peer* peer, uint8_t flags, uint32_t delay_ns, int64_t arrived_ns,
) noexcept nogil:
    cdef Budget* budget = &core.budget
    cdef Round* round = &budget.round
    cdef int64_t interval_ns = max(arrived_ns - budget.last_arrival_ns, <int64_t>0)
    if budget.last_arrival_ns != 0:
        # Longer pauses are a descheduled process, not the link.
        round.busy_ns += min(interval_ns, max(
            8 * budget.gap_ns if budget.gap_ns != 0 else <int64_t>FIRST_GAP_MAX_NS,
            2 * peer.base_rtt_ns, core.config.refill_ns))
        round.timed_arrivals += 1
    budget.last_arrival_ns = arrived_ns
    budget.peak_delay_ns = max(delay_ns, budget.peak_delay_ns - (budget.peak_delay_ns >> 9))
    if round.arrivals == 0:
        round.sender = peer.id
        round.least_delay_ns = delay_ns
    round.arrivals += 1
    round.shared = round.shared or round.sender != peer.id
    round.delay_sum_ns += delay_ns
    round.least_delay_ns = min(round.least_delay_ns, delay_ns)
    round.base_rtt_ns = max(round.base_rtt_ns, peer.base_rtt_ns)
    round.resent = round.resent or flags & FLAG_RESENT
    round.starved = round.starved or flags & FLAG_STARVED
    if round.timed_arrivals >= max(budget.chunks, <double>ROUND_MIN):
        end_round(core)
