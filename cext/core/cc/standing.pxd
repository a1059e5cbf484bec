# Making room for traffic that does not spray, such as another job's NCCL.
#
# DCQCN gives way to a far shorter queue than the window's target, so a sender that filled a link up
# to that target would leave such a flow almost nothing. Spraying's own queues come and go, and
# differ from path to path. One that every chunk of a round trip meets is a standing queue: the link
# is full, so a slower pace loses no bytes. A sender that has over half of the link then cedes part
# of its pace, and takes it back about as slowly as DCQCN would.

from libc.stdint cimport int64_t, uint32_t

from cext.core.context cimport Core

cdef struct Standing:
    double ceded            # the share of the link's rate that is left to others
    int64_t since_ns        # when this round trip began
    int64_t least_delay_ns  # of the chunks delivered since then
    uint32_t chunks         # how many they are


cdef inline void standing_restart(Standing* standing) noexcept nogil:
    standing.ceded = 0


cdef inline void standing_on_ack(
    Standing* standing, uint32_t chunks, int64_t least_delay_ns,
) noexcept nogil:
    if standing.chunks == 0 or least_delay_ns < standing.least_delay_ns:
        standing.least_delay_ns = least_delay_ns
    standing.chunks += chunks


cdef inline void standing_end_round_trip(
    Standing* standing, const Core* core, int64_t mean_delay_ns, int64_t idle_delay_ns,
    int64_t chunk_gap_ns,
) noexcept nogil:
    # Delay up to `idle_delay_ns` shows no queue.
    if standing.chunks * chunk_gap_ns < core.tuning.standing.greedy_share * (
            core.now_ns - standing.since_ns):
        standing.ceded /= core.tuning.standing.growth_factor
    elif standing.least_delay_ns > max(
            core.tuning.standing.idle_factor * idle_delay_ns,
            core.tuning.standing.alike_share * mean_delay_ns):
        standing.ceded = min(
            core.tuning.standing.growth_factor * standing.ceded + core.tuning.standing.first_share,
            core.tuning.standing.most_share)
    else:
        standing.ceded = max(standing.ceded - core.tuning.standing.return_share, 0.0)
    standing.since_ns = core.now_ns
    standing.chunks = 0
