# When to probe a route, and when to give the peer up.
# It is like QUIC's probe timeout, but backs off more slowly and only so far, because each probe
# tries another path.
#
# No timer declares a chunk lost. It only sends a probe, whose ACK is the evidence, so a peer that
# is merely descheduled costs a few headers. Time counts against a peer only from one probe to the
# next, so an engine that was itself stopped blames nobody.

from libc.stdint cimport int64_t, uint32_t

from cext.core.conn.route_ends cimport RouteEnds
from cext.core.conn.session cimport Session
from cext.core.context cimport NEVER, Core, scaled
from cext.core.tuning cimport FailoverTuning, LivenessTuning

cdef struct Liveness:
    const RouteEnds* ends
    const Session* session
    bint waiting            # the peer owes us an ACK or a grant
    int backoff             # probes since the last progress
    int64_t silent_probes   # rounds of probes since a packet last came
    int64_t heard_ns        # when a packet last came
    int64_t probed_ns       # the later of the last probe and the start of the wait
    int64_t silence_ns      # time for which the peer was probed and sent nothing
    int64_t stuck_ns        # time in which it sent packets but did not acknowledge stuck_sequence
    int64_t stuck_checked_ns
    uint32_t stuck_sequence
    uint32_t unanswered     # rounds of probes since the peer last told of a packet of ours
    int64_t asked_ns        # when the first of those went
    bint has_worked         # the peer has ever told of one

# Adds the time since the last probe to the silence. `timeout_ns`, here and below, is how long an
# ACK may reasonably take.
cdef extern void liveness_count_silence(Liveness* liveness, int64_t timeout_ns) noexcept nogil
# Counts the time for which the oldest unacknowledged sequence number has stayed the same.
# `delivered_ns` is when the newest packet that is known to have arrived was sent.
cdef extern void liveness_count_stuck(
    Liveness* liveness, uint32_t oldest, int64_t delivered_ns) noexcept nogil
# If the peer is to be given up, returns a fault code, and says why in words that follow its name.
cdef extern int liveness_diagnose(
    const Liveness* liveness, int64_t delivered_ns, char* why, size_t size) noexcept nogil


cdef inline void liveness_init(Liveness* liveness, const RouteEnds* ends) noexcept nogil:
    liveness.ends = ends
    liveness.session = ends.session


cdef inline void liveness_restart(Liveness* liveness) noexcept nogil:
    # Forgets what was held against a route that had been left.
    liveness.silence_ns = liveness.silent_probes = liveness.stuck_checked_ns = liveness.stuck_ns = 0
    liveness.unanswered = 0
    liveness_on_progress(liveness, liveness.session.core.now_ns)


cdef inline void liveness_on_answer(Liveness* liveness) noexcept nogil:
    liveness.unanswered = 0
    liveness.has_worked = True


cdef inline void liveness_on_packet(Liveness* liveness, int64_t now_ns) noexcept nogil:
    liveness.heard_ns = now_ns
    liveness.silence_ns = liveness.silent_probes = 0


cdef inline void liveness_postpone_probe(Liveness* liveness, int64_t now_ns) noexcept nogil:
    liveness.probed_ns = now_ns


cdef inline void liveness_on_progress(Liveness* liveness, int64_t now_ns) noexcept nogil:
    liveness.probed_ns = now_ns
    liveness.backoff = 0


cdef inline void liveness_on_probe(Liveness* liveness) noexcept nogil:
    cdef const Core* core = liveness.session.core
    liveness.probed_ns = core.now_ns
    liveness.silent_probes += 1
    if liveness.unanswered == 0:
        liveness.asked_ns = core.now_ns
    liveness.unanswered += 1
    liveness.backoff = min(liveness.backoff + 1, core.tuning.liveness.backoff_max_probes)


cdef inline void liveness_set_waiting(Liveness* liveness, bint waiting) noexcept nogil:
    if waiting and not liveness.waiting:
        liveness_on_progress(liveness, liveness.session.core.now_ns)
    liveness.waiting = waiting


cdef inline bint liveness_is_searching(const Liveness* liveness) noexcept nogil:
    # Whether the peer has been silent for so long that most paths may be dead, in either direction.
    cdef const LivenessTuning* tuning = &liveness.session.core.tuning.liveness
    return (
        liveness.silent_probes > tuning.distrust_path_probes
        and liveness.silence_ns >= tuning.search_silence_ns)


cdef inline int64_t liveness_suspect_time(const Liveness* liveness) noexcept nogil:
    # From when a port may be blamed for the probes that have gone unanswered; or NEVER.
    cdef const FailoverTuning* tuning = &liveness.session.core.tuning.failover
    if liveness.unanswered < tuning.suspect_probes or not liveness.waiting:
        return NEVER
    return liveness.asked_ns + (
        tuning.suspect_ns if liveness.has_worked else tuning.first_suspect_ns)


cdef inline bint liveness_asks_in_vain(const Liveness* liveness) noexcept nogil:
    cdef const Core* core = liveness.session.core
    return liveness.unanswered >= core.tuning.failover.suspect_probes and (
        core.now_ns - liveness.asked_ns > core.tuning.failover.vain_ns)


cdef inline int64_t stuck_timeout(const Session* session) noexcept nogil:
    # A long peer timeout is for peers that pause, and one that takes our later packets has not.
    return min(session.timeout_ns, session.core.tuning.liveness.black_hole_ns)


cdef inline int64_t check_interval(const Session* session, int64_t timeout_ns) noexcept nogil:
    return scaled(timeout_ns, session.core.tuning.liveness.check_timeout_share) + 1


cdef inline int64_t liveness_backed_off(
    const Liveness* liveness, int64_t timeout_ns,
) noexcept nogil:
    if liveness.backoff == 0:
        return timeout_ns
    return timeout_ns << (
        liveness.backoff // liveness.session.core.tuning.liveness.probes_per_doubling)


cdef inline int64_t probe_interval(const Liveness* liveness, int64_t timeout_ns) noexcept nogil:
    cdef const Session* session = liveness.session
    cdef const LivenessTuning* tuning = &session.core.tuning.liveness
    cdef int64_t interval = tuning.keepalive_ns
    if liveness.waiting:
        interval = min(
            liveness_backed_off(liveness, timeout_ns),
            max(timeout_ns, tuning.probe_interval_max_ns))
    if session.timeout_ns != 0:
        interval = min(interval, check_interval(session, session.timeout_ns))
    return interval


cdef inline int64_t probe_deadline(const Liveness* liveness, int64_t timeout_ns) noexcept nogil:
    if liveness.waiting:
        return liveness.probed_ns + probe_interval(liveness, timeout_ns)
    if liveness.session.pending != 0 and liveness.ends.sending:
        return max(liveness.probed_ns, liveness.heard_ns) + probe_interval(liveness, timeout_ns)
    return NEVER


cdef inline int64_t stuck_deadline(const Liveness* liveness, bint unacknowledged) noexcept nogil:
    # This has a deadline of its own, because other traffic can keep probes from falling due.
    cdef const Session* session = liveness.session
    if not unacknowledged or session.timeout_ns == 0:
        return NEVER
    return liveness.stuck_checked_ns + check_interval(session, stuck_timeout(session))
