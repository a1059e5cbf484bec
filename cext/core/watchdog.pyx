from libc.stdint cimport int64_t
from libc.stdio cimport snprintf

from cext.base.fault cimport E_DEVICE, E_MEMORY, E_PEER_FAILED, E_UNREACHABLE
from cext.core.credit cimport credit_deadline, credit_reclaim
from cext.core.due cimport due_control, due_probes
from cext.core.packet cimport WIRE_UDP
from cext.core.paths cimport paths_probe
from cext.core.pipes cimport pipes_flush
from cext.core.recovery cimport recovery_oldest, recovery_repeat_block
from cext.core.sending cimport sending_needs_to_ask
from cext.core.session cimport session_fail
from cext.core.state cimport NEVER, Sent
from cext.core.supply cimport supply_retry
from cext.core.timers cimport timer_set

cdef enum:
    KEEPALIVE_NS = 1000000000
    PROBE_INTERVAL_MAX_NS = 100000000   # and so the most that a healed link stays unused
    BACKOFF_MAX = 40
    BLACK_HOLE_S = 30                   # about as long as NCCL's own transport retries


cdef inline int64_t patience(const Core* core, const Peer* peer) noexcept nogil:
    return core.config.peer_timeout_ns if peer.established else core.config.connect_timeout_ns


cdef inline int64_t probe_interval(const Core* core, const Peer* peer) noexcept nogil:
    cdef int64_t interval = KEEPALIVE_NS
    cdef int64_t timeout = peer.timeout_ns
    if peer.waiting:
        # Doubling only every other time, since it can take many tries to find a path that works.
        interval = min(
            timeout << (peer.backoff // 2), max(timeout, <int64_t>PROBE_INTERVAL_MAX_NS))
    if patience(core, peer) != 0:
        interval = min(interval, patience(core, peer) // 8 + 1)
    return interval


cdef inline int64_t probe_deadline(const Core* core, const Peer* peer) noexcept nogil:
    if peer.waiting:
        return peer.probed_ns + probe_interval(core, peer)
    if peer.pending != 0:
        return max(peer.probed_ns, peer.heard_ns) + probe_interval(core, peer)
    return NEVER


cdef inline int64_t stuck_patience(const Core* core, const Peer* peer) noexcept nogil:
    # A long timeout is for peers that pause, and one that takes our later packets has not.
    return min(patience(core, peer), BLACK_HOLE_S * <int64_t>1000000000)


cdef inline int64_t stuck_deadline(const Core* core, const Peer* peer) noexcept nogil:
    if recovery_oldest(peer) == NULL or patience(core, peer) == 0:
        return NEVER
    return peer.stuck_checked_ns + stuck_patience(core, peer) // 8 + 1


cdef void check_stuck(Core* core, Peer* peer) noexcept nogil:
    # This keeps its own time, because resends and other traffic can keep probes from falling due.
    cdef const Sent* oldest = recovery_oldest(peer)
    if oldest.sequence != peer.stuck_sequence or peer.stuck_checked_ns == 0:
        peer.stuck_sequence = oldest.sequence
        peer.stuck_ns = 0
    elif peer.arrived_sent_ns > peer.stuck_checked_ns:
        peer.stuck_ns += patience(core, peer) // 8 + 1
    elif peer.heard_ns > peer.stuck_checked_ns:
        peer.stuck_ns += stuck_patience(core, peer) // 8 + 1
    peer.stuck_checked_ns = core.now_ns


cdef inline int64_t loss_deadline(const Peer* peer) noexcept nogil:
    # A chunk serves as well as a probe, so give one a moment to leave.
    if peer.loss_ns == 0 or peer.last_chunk_ns >= peer.loss_ns:
        return NEVER
    return peer.loss_ns + 2 * peer.gap_ns


cdef inline bint awaits_frames(const Peer* peer) noexcept nogil:
    # Records are held for a missing block, or for the answer to a fence, and the peer may die.
    return peer.blocks_early != 0 or (
        peer.pipes != NULL and peer.pipes.taken != peer.pipes.count[True])


cdef public void watchdog_arm(Core* core, Peer* peer) noexcept nogil:
    cdef bint waiting = (
        peer.baseline_probes != 0 or recovery_oldest(peer) != NULL or peer.parked
        or sending_needs_to_ask(core, peer) or awaits_frames(peer))
    if waiting and not peer.waiting:
        peer.probed_ns = core.now_ns
        peer.backoff = 0
    peer.waiting = waiting
    cdef int64_t deadline = min(probe_deadline(core, peer), credit_deadline(core, peer))
    deadline = min(deadline, stuck_deadline(core, peer), loss_deadline(peer))
    if peer.quarantined != 0 and peer.pending != 0:
        deadline = min(deadline, peer.path_retry_ns)
    if peer.pipes != NULL and peer.pipes.retry_ns != 0:
        deadline = min(deadline, peer.pipes.retry_ns)
    timer_set(core, peer, deadline)


cdef public void watchdog_progress(Core* core, Peer* peer) noexcept nogil:
    peer.probed_ns = core.now_ns
    peer.backoff = 0
    watchdog_arm(core, peer)


cdef bint give_up(Core* core, Peer* peer) noexcept nogil:
    cdef char why[384]
    cdef int64_t limit = patience(core, peer)
    if limit == 0 or max(peer.silence_ns, peer.stuck_ns) < limit:
        return False
    cdef const char* form
    if not peer.established and core.config.wire == WIRE_UDP:
        snprintf(
            why, sizeof(why),
            "is unreachable: no answer in %g s from its UDP port %u to our %u. If a firewall "
            "blocks either, set UCCL_PY_PORT_RANGE to ports that it passes. On rails with no route "
            "between them, set NCCL_CROSS_NIC=0. Otherwise check that it is running, and "
            "UCCL_PY_IFNAME, with `uccl-bench doctor`, or raise UCCL_PY_CONNECT_TIMEOUT",
            limit / 1e9, <unsigned>peer.address.port, <unsigned>core.config.address.port)
        session_fail(core, peer, E_UNREACHABLE, why)
        return True
    if not peer.established:
        form = (
            "is unreachable: no answer in %g s. If these NICs are on rails with no route between "
            "them, keep each connection on one rail (NCCL_CROSS_NIC=0). Otherwise check that it is "
            "running, UCCL_PY_HCA, UCCL_PY_GID_INDEX, UCCL_PY_IFNAME and firewalls, with "
            "`uccl-bench doctor`, or raise UCCL_PY_CONNECT_TIMEOUT")
    elif peer.silence_ns >= limit // 2:
        form = (
            "has been silent for %g s: its process died or was stopped, or its link is down. See "
            "its log, or raise UCCL_PY_PEER_TIMEOUT if it was only paused")
    else:
        if core.now_ns - peer.arrived_sent_ns < stuck_patience(core, peer):
            limit = stuck_patience(core, peer)
        form = (
            "answers, but has not received our data for %g s: a link on the way drops large "
            "packets, or works in one direction only. Raise its MTU, or lower UCCL_PY_MTU to the "
            "size that `uccl-bench doctor` finds")
    snprintf(why, sizeof(why), form, limit / 1e9)
    session_fail(core, peer, E_PEER_FAILED if peer.established else E_UNREACHABLE, why)
    return True


cdef bint probe(Core* core, Peer* peer) noexcept nogil:
    # Returns False if the peer has been given up instead.
    cdef int64_t most = 2 * probe_interval(core, peer)
    cdef bint answered = peer.heard_ns >= peer.probed_ns
    peer.silence_ns += min(core.now_ns - max(peer.probed_ns, peer.heard_ns), most)
    if give_up(core, peer):
        return False
    peer.probed_ns = core.now_ns
    peer.backoff = min(peer.backoff + 1, <int>BACKOFF_MAX)
    if peer.established:
        if peer.backoff > 2:
            peer.proven_path = 0
        recovery_repeat_block(peer)
        if peer.pipes != NULL and peer.silence_ns > max(KEEPALIVE_NS, 8 * core.config.stall_ns):
            pipes_flush(core, peer)
        # Two, on different paths, unless this only checks on a peer that has been answering.
        due_probes(core, peer, 1 if answered and not peer.waiting else 2)
    else:
        peer.hello_due = True
        due_control(core, peer)
    return True


cdef void drop_doomed(Core* core, Peer* peer) noexcept nogil:
    cdef char why[384]
    cdef const char* form = (
        "broke the protocol. Check that both ends run the same release of uccl-py")
    if peer.failure == E_MEMORY:
        form = "was dropped because this process ran out of memory"
    elif peer.failure == E_DEVICE and core.pipes.trouble[0] != 0:
        form = "answers, but no queue pair could be connected to it: %s"
    elif peer.failure == E_DEVICE:
        form = "answers, but one end has had no queue pair to spare for it. See both logs"
    snprintf(why, sizeof(why), form, core.pipes.trouble)
    session_fail(core, peer, peer.failure, why)


cdef public void watchdog_fire(Core* core, Peer* peer) noexcept nogil:
    if peer.failure:
        drop_doomed(core, peer)
        return
    if stuck_deadline(core, peer) <= core.now_ns:
        check_stuck(core, peer)
        if give_up(core, peer):
            return
    if probe_deadline(core, peer) <= core.now_ns and not probe(core, peer):
        return
    if loss_deadline(peer) <= core.now_ns:
        peer.loss_ns = 0
        peer.last_chunk_ns = core.now_ns
        due_probes(core, peer, 1)
    if credit_deadline(core, peer) <= core.now_ns:
        credit_reclaim(core, peer)
    if peer.quarantined != 0 and peer.path_retry_ns <= core.now_ns:
        paths_probe(core, peer)
    if peer.pipes != NULL and 0 < peer.pipes.retry_ns <= core.now_ns:
        supply_retry(core, peer)
    watchdog_arm(core, peer)
