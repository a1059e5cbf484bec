# Measuring a route: how long ACKs take, and how long chunks queue on their way to the peer.
#
# Congestion is judged by one-way delay, as in LEDBAT, because an ACK often waits behind the
# receiver's own data. The clocks need not agree, since only the excess over the least transit time
# counts. Nor need they keep pace: that least time is lowered faster than clocks drift, which can
# only overstate the delay, and is raised whenever the delay would exceed the round trip's excess.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.core.context cimport Core

cdef enum:
    PROBES_KEPT = 8

cdef public struct Probe:
    uint64_t number         # of its packet; 0 once it has been acknowledged
    int64_t sent_ns

cdef struct Delay:
    const Core* core
    int64_t response_ns     # smoothed time from sending to the ACK, all waits included
    int64_t response_spread_ns
    int64_t timeout_ns      # how long an ACK may reasonably take
    int64_t least_timeout_ns
    int64_t peer_late_ns    # how late the peer reads its arrivals
    int64_t late_ns         # that and this host's lateness, added together
    int64_t base_rtt_ns     # the least recent round trip; 0 before the first sample
    int64_t next_base_rtt_ns    # the least since the base was last renewed
    int64_t least_rtt_ns    # the least ever
    int64_t base_rtt_expiry_ns
    uint32_t base_transit   # least one-way time, offset by the difference between the clocks
    int64_t base_transit_ns  # when that was last adjusted; 0 before the first sample
    int baseline_probes     # still to be acknowledged before the idle round trip is known
    uint64_t probes_sent
    Probe probes[PROBES_KEPT]

cdef extern void delay_init(Delay* delay, const Core* core) noexcept nogil
# Takes one echo: a packet left at `sent_ns`, arrived at `remote_ns` on the peer's clock, and waited
# `held_ns` for an ACK that came at `acked_ns`. It may have left up to `doubt_ns` earlier than
# `sent_ns`. Returns its queueing delay, or -1 if the sample is unusable.
cdef extern int64_t delay_sample(
    Delay* delay, int64_t sent_ns, int64_t doubt_ns, uint32_t remote_ns, uint32_t held_ns,
    int64_t acked_ns) noexcept nogil
# Takes the time from sending a packet to its ACK. One sample for each ACK is enough.
cdef extern void delay_on_response(Delay* delay, int64_t response_ns) noexcept nogil
# Forgets and returns the probe that went in this packet. Its number is 0 if none is remembered.
cdef extern Probe delay_take_probe(Delay* delay, uint32_t number) noexcept nogil


cdef inline void delay_on_probe_sent(Delay* delay, uint64_t number) noexcept nogil:
    delay.probes[delay.probes_sent % PROBES_KEPT] = Probe(number, delay.core.now_ns)
    delay.probes_sent += 1


cdef inline void delay_on_lateness(
    Delay* delay, int64_t own_ns, int64_t peer_ns, int64_t target_ns,
) noexcept nogil:
    # An ACK may wait for both hosts, and in a queue as long as the target, however prompt the last
    # ones were.
    delay.peer_late_ns = peer_ns
    delay.late_ns = own_ns + peer_ns
    delay.least_timeout_ns = max(delay.core.config.jitter_ns, delay.base_rtt_ns + <int64_t>(
        delay.core.tuning.delay.timeout_targets * target_ns
        + delay.core.tuning.delay.timeout_latenesses * delay.late_ns))
    delay.timeout_ns = max(delay.timeout_ns, delay.least_timeout_ns)


cdef inline void delay_count_baseline_probe(Delay* delay) noexcept nogil:
    delay.baseline_probes -= 1
