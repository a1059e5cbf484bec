from libc.stdio cimport snprintf

from cext.base.fault cimport E_PEER_FAILED, E_UNREACHABLE, OK
from cext.core.context cimport Config
from cext.core.packet cimport WIRE_UDP


cdef public void liveness_count_silence(Liveness* liveness, int64_t timeout_ns) noexcept nogil:
    cdef const Core* core = liveness.session.core
    liveness.silence_ns += min(
        core.now_ns - max(liveness.probed_ns, liveness.heard_ns),
        core.tuning.liveness.counted_max_intervals * probe_interval(liveness, timeout_ns))


cdef public void liveness_count_stuck(
    Liveness* liveness, uint32_t oldest, int64_t delivered_ns,
) noexcept nogil:
    # stuck_ns is compared with the peer timeout. While later packets get through, it grows fast
    # enough to reach that within the stuck timeout.
    cdef const Session* session = liveness.session
    if oldest != liveness.stuck_sequence or liveness.stuck_checked_ns == 0:
        liveness.stuck_sequence = oldest
        liveness.stuck_ns = 0
    elif delivered_ns > liveness.stuck_checked_ns:
        liveness.stuck_ns += check_interval(session, session.timeout_ns)
    elif liveness.heard_ns > liveness.stuck_checked_ns:
        liveness.stuck_ns += check_interval(session, stuck_timeout(session))
    liveness.stuck_checked_ns = session.core.now_ns


cdef public int liveness_diagnose(
    const Liveness* liveness, int64_t delivered_ns, char* why, size_t size,
) noexcept nogil:
    cdef const Session* session = liveness.session
    cdef const Config* config = &session.core.config
    cdef int64_t limit = session.timeout_ns
    cdef const char* form
    if limit == 0 or max(liveness.silence_ns, liveness.stuck_ns) < limit:
        return OK
    if session.died_ns != 0:
        snprintf(
            why, size, "has gone: its process was killed, or exited without closing. See its log")
        return E_PEER_FAILED
    if not session.established and config.wire == WIRE_UDP:
        snprintf(
            why, size,
            "is unreachable: no answer in %g s from its UDP port %u to our %u. If a firewall "
            "blocks either, set UCCL_PY_PORT_RANGE to ports that it passes. On rails with no route "
            "between them, set NCCL_CROSS_NIC=0. Otherwise check that it is running, and "
            "UCCL_PY_IFNAME, with `uccl-bench doctor`, or raise UCCL_PY_CONNECT_TIMEOUT",
            limit / 1e9, <unsigned>session.ports.each[0].port, <unsigned>config.address.port)
        return E_UNREACHABLE
    if not session.established:
        form = (
            "is unreachable: no answer in %g s. If these NICs are on rails with no route between "
            "them, keep each connection on one rail (NCCL_CROSS_NIC=0). Otherwise check that it is "
            "running, UCCL_PY_HCA, UCCL_PY_GID_INDEX, UCCL_PY_IFNAME and firewalls, with "
            "`uccl-bench doctor`, or raise UCCL_PY_CONNECT_TIMEOUT")
    elif liveness.silence_ns >= limit // 2:     # it was silent for most of the time
        form = (
            "has been silent for %g s: its process died or was stopped, or its link is down. See "
            "its log, or raise UCCL_PY_PEER_TIMEOUT if it was only paused")
    else:
        if session.core.now_ns - delivered_ns < stuck_timeout(session):
            limit = stuck_timeout(session)
        form = (
            "answers, but has not received our data for %g s: a link on the way drops large "
            "packets, or works in one direction only. Raise its MTU, or lower UCCL_PY_MTU to the "
            "size that `uccl-bench doctor` finds")
    snprintf(why, size, form, limit / 1e9)
    return E_PEER_FAILED if session.established else E_UNREACHABLE
