# The size of one port's credit budget: what is on its way while a grant goes round, plus a short
# queue. A grant's time round is the path's round trip and the lateness of both hosts.
#
# Homa and EQDS are told the bandwidth-delay product (BDP); here it is measured. After each round,
# at least a budget's worth of arrivals, the delay that senders report divided by the time between
# arrivals tells how much of this port's credit stood in queues.
#
# The port's rate gives only the first estimate of that time. Faster arrivals always correct it.
# Slower ones do if they queued on the way, since otherwise the senders were the limit.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.core.cc.delay cimport Delay
from cext.core.cc.lateness cimport Lateness
from cext.core.context cimport Core, scaled
from cext.core.packet cimport FLAG_RESENT

cdef struct Round:
    int64_t arrivals        # wide, since a round of lone chunks never ends
    int64_t credits         # what they cost
    uint32_t timed_arrivals  # those that did not follow an idle time
    uint32_t timed_credits  # what those cost
    int64_t busy_ns         # the time that those took
    int64_t delay_sum_ns
    uint32_t least_delay_ns
    uint64_t sender         # the session of the first chunk
    bint shared             # there were other senders too
    uint8_t flags           # those of all its chunks
    bint exhausted          # demand went unmet because the budget was spent

cdef struct Budget:
    const Core* core
    const Lateness* lateness    # this host's
    double credits          # how much may be outstanding, if no sender has other peers to serve
    uint32_t senders        # that have demand
    uint32_t rivals         # how many other peers a sender serves, on average
    uint32_t limit          # how much may be outstanding, given that
    double tolerance        # the share of the usual target queue that the network has room for
    double rival_share      # of the usual allowance for rivals; overflows lower it
    double gap_ns           # a credit's time at the bottleneck; 0 until there is an estimate
    bint measured           # arrivals have replaced the port's estimate of that
    int64_t base_rtt_ns     # the mean over the peers that were heard lately
    int64_t peers_late_ns   # their mean lateness
    uint32_t late_credits   # what arrives while they and this host are late
    int64_t last_arrival_ns
    bint idle               # nothing has been expected at some time since then
    uint32_t peak_delay_ns  # of recent chunks
    bint draining           # the last round overflowed a buffer, so this one's delays are stale
    Round round

cdef extern void budget_init(
    Budget* budget, const Core* core, const Lateness* lateness, double bits_per_ns) noexcept nogil
# Takes a peer's round trip and lateness. After a pause, it also makes the budget large enough to
# fill an idle link.
cdef extern void budget_on_peer(Budget* budget, const Delay* delay) noexcept nogil
# Credit waits at a sender while its rivals have their turns, so the budget grows with their number.
cdef extern void budget_set_senders(
    Budget* budget, uint32_t senders, uint32_t rivals) noexcept nogil
cdef extern void budget_end_round(Budget* budget) noexcept nogil
# How much of a long time between two arrivals the link may have taken.
cdef extern int64_t budget_longest_gap(const Budget* budget) noexcept nogil


cdef inline int64_t budget_most_chunks(const Core* core) noexcept nogil:
    # The wire's room for chunks that one kind of credit may fill, however small those are.
    return scaled(
        core.config.pipe_capacity or core.config.capacity, core.tuning.budget.capacity_share)


cdef inline bint shows_wrong_rate(const Budget* budget) noexcept nogil:
    # Too high a rate makes the budget, and so the round, far too long to wait for its end. A lone
    # sender's slow round is more likely that of a slow path.
    return budget.round.shared and not budget.measured and budget.round.busy_ns > (
        budget.core.tuning.budget.wrong_gap_factor * budget.gap_ns * budget.limit) > 0


cdef inline void budget_on_chunk(
    Budget* budget, uint64_t sender, uint32_t credits, uint8_t flags, uint32_t delay_ns,
    int64_t arrived_ns, int64_t doubt_ns,
) noexcept nogil:
    # Takes a chunk's first arrival, with the flags and the delay in its header.
    cdef Round* round = &budget.round
    cdef int64_t interval_ns = max(arrived_ns - budget.last_arrival_ns, <int64_t>0)
    if not (budget.idle or flags & FLAG_RESENT):    # the wait for a resend is not the link's
        if interval_ns > budget.core.config.refill_ns:
            interval_ns = min(interval_ns, budget_longest_gap(budget) + doubt_ns)
        round.busy_ns += interval_ns
        round.timed_arrivals += 1
        round.timed_credits += credits
    budget.idle = False
    budget.last_arrival_ns = arrived_ns
    budget.peak_delay_ns = max(delay_ns, budget.peak_delay_ns)
    if round.arrivals == 0:
        round.sender = sender
        round.least_delay_ns = delay_ns
    round.arrivals += 1
    round.credits += credits
    if round.sender != sender:
        round.shared = True
    round.delay_sum_ns += delay_ns
    round.least_delay_ns = min(round.least_delay_ns, delay_ns)
    round.flags |= flags
    # A chunk reports the delay of its sender's last. Unless a round lets every sender have a turn,
    # the budget would change many times before the first change showed, and so would swing.
    # Resends count too, though they are not timed, or an overflow would put off its own remedy.
    cdef int64_t counted = round.credits if round.flags & FLAG_RESENT else round.timed_credits
    if (counted >= budget.limit or shows_wrong_rate(budget)) and round.timed_arrivals >= max(
            budget.senders, budget.core.tuning.budget.round_min_chunks):
        budget_end_round(budget)


cdef inline void budget_on_exhausted(Budget* budget) noexcept nogil:
    budget.round.exhausted = True


cdef inline void budget_on_idle(Budget* budget) noexcept nogil:
    # Nothing is expected, so the time until the next chunk says nothing about the link.
    budget.idle = True


cdef inline int64_t budget_chunk_gap(const Budget* budget) noexcept nogil:
    return <int64_t>(budget.gap_ns * budget.core.chunk_credits)
