# How long an engine waits for each peer, and why.
#
# Timing each request would slow the smallest calls. Instead the monitor's thread glances at every
# flow at random moments, and the time since its last glance counts for whatever it finds.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.engine.engine cimport Engine

cdef enum:
    # Where several flows wait at once, the time counts for the last of their causes here.
    CAUSE_EARLY                 # a receive that NCCL posted ahead of its GPU; see group.pxd
    CAUSE_PROGRAM               # the peer has not sent the message, or posted the buffer
    CAUSE_NETWORK
    CAUSE_CREDIT
    CAUSES

cdef struct WaitTimes:
    # By cause.
    int64_t total_ns[CAUSES]
    int64_t recent_ns[CAUSES]   # out of Waits.recent_ns

cdef struct PeerWaits:
    uint64_t session
    int cause                   # during a glance; negative if there is none
    WaitTimes times

cdef struct Waits:
    WaitTimes times             # of the engine as a whole
    int cause
    PeerWaits* peers            # by the core's slot
    uint32_t peer_slots
    uint32_t flow_slots
    # The recent figures all fade together, so that they speak of about the last ten seconds.
    int64_t recent_ns
    double recent_glances
    int64_t faded_ns            # when they last did

# Notes what every flow waits for. The engine must be locked, and other threads may get turns.
cdef extern void waits_note(Waits* waits, Engine* engine) noexcept nogil
# Counts this much time for what was just noted.
cdef extern void waits_add(Waits* waits, int64_t weight_ns) noexcept nogil
# A random time to leave until the next glance, for an engine with this many events a second.
cdef extern int64_t waits_next_gap(const Waits* waits, uint64_t event_rate) noexcept nogil
# Brings the recent figures up to date. Without `keep`, they start afresh.
cdef extern void waits_fade(Waits* waits, bint keep) noexcept nogil
# NULL if no glance has seen that session.
cdef extern const WaitTimes* waits_of_peer(const Waits* waits, uint64_t session) noexcept nogil
cdef extern void waits_free(Waits* waits) noexcept nogil
