# Making room for traffic that does not spray, such as another job's NCCL.
#
# DCQCN gives way to a far shorter queue than the window's target, so a sender that filled a link up
# to that target would leave such a flow almost nothing. Spraying's own queues come and go, and
# differ from path to path. One that every chunk of a round trip meets is a standing queue: the link
# is full, so a slower pace loses no bytes. A sender that has over half of the link then cedes part
# of its pace, and takes it back about as slowly as DCQCN would.

from libc.stdint cimport int64_t, uint32_t

from cext.core.context cimport Core
from cext.core.tuning cimport StandingTuning

cdef struct Standing:
    double ceded            # the share of the link's rate that is left to others
    int64_t since_ns        # when this round trip began
    int64_t least_delay_ns  # of the chunks delivered since then
    int64_t most_delay_ns
    uint32_t credits        # what they cost
    uint32_t vain_rtts      # round trips in a row for which ceding all that may be has not helped
    int64_t fixed_ns        # delay that it did not remove: a longer route's, or a stubborn queue's


cdef inline void standing_restart(Standing* standing) noexcept nogil:
    standing.ceded = 0


cdef inline void standing_on_ack(
    Standing* standing, uint32_t credits, int64_t least_delay_ns, int64_t most_delay_ns,
) noexcept nogil:
    if standing.credits == 0 or least_delay_ns < standing.least_delay_ns:
        standing.least_delay_ns = least_delay_ns
    standing.most_delay_ns = max(standing.most_delay_ns, most_delay_ns)
    standing.credits += credits


cdef inline void standing_end_round_trip(
    Standing* standing, const Core* core, int64_t idle_delay_ns, int64_t gap_ns,
) noexcept nogil:
    # Delay up to `idle_delay_ns` shows no queue, and `gap_ns` is a credit's time on the link.
    cdef const StandingTuning* tuning = &core.tuning.standing
    cdef int64_t least_ns = standing.least_delay_ns
    cdef bint stands = least_ns > max(
        standing.fixed_ns + core.config.noise_ns + tuning.idle_factor * idle_delay_ns,
        tuning.alike_share * standing.most_delay_ns)
    standing.fixed_ns = min(standing.fixed_ns, least_ns)
    standing.vain_rtts = (
        standing.vain_rtts + 1 if stands and standing.ceded == tuning.most_share else 0)
    if standing.vain_rtts >= tuning.vain_rtts:
        standing.fixed_ns = least_ns
        standing.ceded = 0
    elif standing.credits * gap_ns < tuning.greedy_share * (core.now_ns - standing.since_ns):
        standing.ceded /= tuning.growth_factor
    elif stands:
        standing.ceded = min(
            tuning.growth_factor * standing.ceded + tuning.first_share, tuning.most_share)
    else:
        standing.ceded = max(standing.ceded - tuning.return_share, 0.0)
    standing.since_ns = core.now_ns
    standing.credits = standing.most_delay_ns = 0
