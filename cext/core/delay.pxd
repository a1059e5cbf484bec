# Measuring a peer: how long answers take, and how long chunks queue on their way to it.
#
# Congestion is judged by one-way delay, because an acknowledgement often waits behind the
# receiver's own data. The clocks need not agree: only the excess over the least transit time
# counts. Nor need they keep pace. That baseline sinks faster than clocks drift, which can only
# overstate the delay, and is lifted whenever the delay would exceed the round trip's own excess.

from libc.stdint cimport int64_t, uint32_t

from cext.core.state cimport Core, Peer

cdef enum:
    FIRST_TIMEOUT_NS = 10000000

# Takes one echo: a packet left at `sent_ns`, arrived at `remote_ns` on the peer's clock, and waited
# `held_ns` for an answer that came at `answered_ns`. Returns its queueing delay, or -1 if unusable.
# The packet may have left up to `doubt_ns` earlier.
cdef extern int64_t delay_sample(
    Core* core, Peer* peer, int64_t sent_ns, int64_t doubt_ns, uint32_t remote_ns,
    uint32_t held_ns, int64_t answered_ns) noexcept nogil
