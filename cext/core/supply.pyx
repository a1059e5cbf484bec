from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.base.bits cimport count_bits
from cext.base.fault cimport E_DEVICE
from cext.base.list cimport list_append
from cext.base.pool cimport pool_at
from cext.core.due cimport due_data
from cext.core.pipes cimport pipes_end, pipes_have_room, pipes_open, pipes_stalled
from cext.core.session cimport session_doom
from cext.core.state cimport PIPE_OFFERED, PIPE_READY, Pipe
from cext.core.watchdog cimport watchdog_arm

cdef enum:
    IDLE_SECONDS = 30       # longer than a training step, so that a steady job keeps its pipes
    WAIT_MAX_NS = 1000000000
    SETBACKS_MAX = 16


cdef bint may_take(const Core* core, const Pipe* pipe, uint32_t owned) noexcept nogil:
    # Whether a peer that owns this many may have the pipe's place.
    cdef int64_t idle_ns = core.now_ns - pipe.used_ns
    if pipe.state != PIPE_READY and pipe.state != PIPE_OFFERED:
        return False
    if owned == 0 and (pipe.chunks > pipe.queued or idle_ns > 8 * max(
            core.config.stall_ns, pipe.peer.timeout_ns)):
        return True         # it has had its turn
    return pipe.queued == 0 and (
        pipe.peer.pipes.count[pipe.outgoing] > owned + 1
        or idle_ns > IDLE_SECONDS * <int64_t>1000000000)


cdef inline bint goes_before(const Pipe* pipe, const Pipe* other) noexcept nogil:
    # From the peer that has most, the one that was used least lately.
    cdef int more = pipe.peer.pipes.count[pipe.outgoing] - other.peer.pipes.count[pipe.outgoing]
    return more > 0 or (more == 0 and pipe.used_ns < other.used_ns)


cdef public bint supply_make_room(Core* core, Peer* peer, bint outgoing) noexcept nogil:
    cdef Pipe* victim = NULL
    cdef Pipe* pipe
    cdef uint32_t slot
    if core.pipes.count[outgoing] < core.config.pipes_total:
        return True
    for slot in range(core.pipes.records.slots):
        pipe = <Pipe*>pool_at(&core.pipes.records, slot)
        if (pipe != NULL and pipe.outgoing == outgoing and pipe.peer != peer
                and may_take(core, pipe, peer.pipes.count[outgoing])
                and (victim == NULL or goes_before(pipe, victim))):
            victim = pipe
    if victim == NULL:
        return False
    victim.peer.counters.pipes_evicted += 1
    pipes_end(core, victim)
    return True


cdef public void supply_setback(Core* core, Peer* peer) noexcept nogil:
    if peer.pipes.retry_ns > core.now_ns:
        return
    cdef int64_t wait_ns = min(
        (core.config.stall_ns // 16 + 1) << peer.pipes.setbacks, <int64_t>WAIT_MAX_NS)
    peer.pipes.setbacks = min(peer.pipes.setbacks + 1, <int>SETBACKS_MAX)
    peer.pipes.retry_ns = core.now_ns + wait_ns
    if peer.pipes.ready == 0:
        if 0 < core.config.connect_timeout_ns <= peer.pipes.lacking_ns:
            session_doom(core, peer, E_DEVICE)
        peer.pipes.lacking_ns += wait_ns
    watchdog_arm(core, peer)


cdef public void supply_open(Core* core, Peer* peer) noexcept nogil:
    if peer.pipes.taken >= core.config.pipes_per_peer or peer.pipes.retry_ns != 0:
        return
    cdef uint64_t wanted = max(
        peer.backlog + peer.flying + peer.lost_chunks,
        peer.counters.bytes_sent // peer.chunk_bytes)
    # By doubling, so that the first pipes of every peer do not wait behind the last of one.
    wanted = min(wanted, <uint64_t>max(2 * count_bits(peer.pipes.ready), 2))
    while (peer.pipes.count[True] < wanted and peer.pipes.taken < core.config.pipes_per_peer
            and not peer.failure):
        if not supply_make_room(core, peer, True):
            supply_setback(core, peer)
            return
        pipes_open(core, peer)


cdef public bint supply_serve(Core* core, Peer* peer) noexcept nogil:
    supply_open(core, peer)
    if pipes_have_room(core, peer):
        return True
    if peer.pipes.ready == 0:
        return False
    if peer.pipes.blocked.owner == NULL:
        list_append(&core.pipes.blocked, &peer.pipes.blocked, peer)
    if peer.flying == 0 and peer.pipes.retry_ns == 0:
        peer.pipes.retry_ns = core.now_ns + core.config.stall_ns + 1
        watchdog_arm(core, peer)
    return False


cdef public void supply_retry(Core* core, Peer* peer) noexcept nogil:
    cdef Pipe* pipe
    cdef uint32_t slot
    peer.pipes.retry_ns = 0
    due_data(core, peer)
    if peer.pipes.blocked.owner == NULL:
        return
    # When the NIC's own acknowledgement is lost, it holds a delivered chunk for seconds.
    for slot in range(core.pipes.records.slots):
        pipe = <Pipe*>pool_at(&core.pipes.records, slot)
        if (pipe != NULL and pipe.state == PIPE_READY and pipe.queued != 0
                and pipe.peer.flying == 0 and core.now_ns - pipe.used_ns > core.config.stall_ns):
            pipes_stalled(core, pipe)
