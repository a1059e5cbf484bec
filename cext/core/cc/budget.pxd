# The size of a receiver's credit budget: one bandwidth-delay product (BDP), plus a short queue.
#
# Homa and EQDS are told the BDP; here it is measured. After each round, a budget's worth of
# arrivals, the delay that senders report divided by the time between arrivals tells how many of
# this engine's chunks stood in queues.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.core.context cimport Core

cdef struct Round:
    uint32_t arrivals
    uint32_t timed_arrivals  # those that did not follow an idle time
    int64_t busy_ns         # the time that those took
    int64_t delay_sum_ns
    uint32_t least_delay_ns
    int64_t base_rtt_ns     # of the farthest sender
    uint64_t sender         # the session of the first chunk
    bint shared             # there were other senders too
    bint resent             # some chunk had been lost
    bint exhausted          # demand went unmet because the budget was spent
    bint starved            # some sender's link went idle for want of credit

cdef struct Budget:
    const Core* core
    double chunks           # how much credit may be outstanding
    double resting_chunks   # what it starts at, and returns to while nobody needs more
    double tolerance        # the share of the usual target queue that the network has room for
    int64_t gap_ns          # smoothed time between chunks
    int64_t last_arrival_ns  # 0 while nothing is expected
    uint32_t peak_delay_ns  # of recent chunks
    bint draining           # the last round ended with a cut, so this one's delays are stale
    Round round

cdef extern void budget_init(Budget* budget, const Core* core) noexcept nogil
# Raises the budget to cover a peer's idle round trip, on a link of known rate.
cdef extern void budget_on_baseline(
    Budget* budget, int64_t base_rtt_ns, double link_gap_ns) noexcept nogil
# Takes a chunk's first arrival, with the flags and the delay in its header.
cdef extern void budget_on_chunk(
    Budget* budget, uint64_t sender, int64_t base_rtt_ns, uint8_t flags, uint32_t delay_ns,
    int64_t arrived_ns) noexcept nogil


cdef inline void budget_on_exhausted(Budget* budget) noexcept nogil:
    budget.round.exhausted = True


cdef inline void budget_on_idle(Budget* budget) noexcept nogil:
    # Nothing is expected, so the time until the next chunk says nothing about the link.
    budget.last_arrival_ns = 0
