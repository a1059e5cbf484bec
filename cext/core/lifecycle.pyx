# Making a core, giving it the time, and closing it.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free

from cext.base.fault cimport E_CANCELLED, Fault, fault_set
from cext.base.list cimport list_first
from cext.base.pool cimport SLOT_BITS, pool_at, pool_destroy, pool_init
from cext.base.rng cimport random_next, random_seed
from cext.core.budget cimport budget_init
from cext.core.flows cimport flow_cancel, flow_free_indexes
from cext.core.lane cimport lane_deadline, lane_expire, lane_init
from cext.core.packet cimport NAME_BYTES
from cext.core.pipes cimport pipes_abandon
from cext.core.session cimport session_drop
from cext.core.state cimport (
    NEVER, Block, Config, Core, Flow, Listener, Peer, PeerPipes, Pipe, PostNote, Request, Sent)
from cext.core.timers cimport timer_clear
from cext.core.watchdog cimport watchdog_fire


cdef public Core* core_create(const Config* config, int64_t now_ns) noexcept nogil:
    cdef Core* core = <Core*>calloc(1, sizeof(Core))
    if core == NULL:
        return NULL
    core.config = config[0]
    core.config.name[NAME_BYTES - 1] = 0
    core.now_ns = now_ns
    random_seed(core.random, config.seed, 1)
    random_seed(core.secrets, config.seed, 2)
    core.engine = random_next(core.secrets)
    # An origin near its wrap puts the stamps as near to theirs.
    cdef uint64_t stamp = (<uint64_t>1 << (64 - SLOT_BITS)) - (<uint64_t>1 << 32) + config.origin
    # A peer's pipes follow it in its record.
    pool_init(
        &core.peers, sizeof(Peer) + (sizeof(PeerPipes) if config.pipes_per_peer != 0 else 0), stamp)
    pool_init(&core.pipes.records, sizeof(Pipe), stamp)
    pool_init(&core.former_peers, sizeof(Peer), stamp)
    pool_init(&core.flows, sizeof(Flow), stamp)
    pool_init(&core.listeners, sizeof(Listener), stamp)
    pool_init(&core.requests, sizeof(Request), stamp)
    pool_init(&core.post_notes, sizeof(PostNote), stamp)
    pool_init(&core.blocks, sizeof(Block), stamp)
    pool_init(&core.sents, sizeof(Sent), stamp)
    lane_init(core)
    budget_init(core)
    return core


cdef public void core_destroy(Core* core) noexcept nogil:
    cdef uint32_t slot
    for slot in range(core.flows.slots):
        if pool_at(&core.flows, slot) != NULL:
            flow_free_indexes(<Flow*>pool_at(&core.flows, slot))
    pool_destroy(&core.peers)
    pool_destroy(&core.pipes.records)
    pool_destroy(&core.former_peers)
    pool_destroy(&core.flows)
    pool_destroy(&core.listeners)
    pool_destroy(&core.requests)
    pool_destroy(&core.post_notes)
    pool_destroy(&core.blocks)
    pool_destroy(&core.sents)
    free(core.buckets)
    free(core.heap)
    free(core)


cdef public void core_advance(Core* core, int64_t now_ns) noexcept nogil:
    core.now_ns = max(core.now_ns, now_ns)


cdef public void core_expire(Core* core) noexcept nogil:
    cdef Peer* peer
    lane_expire(core)
    while core.heap_count != 0 and core.heap[0].timer_ns <= core.now_ns:
        peer = core.heap[0]
        timer_clear(core, peer)
        watchdog_fire(core, peer)


cdef public int64_t core_deadline(const Core* core) noexcept nogil:
    return min(lane_deadline(core), core.heap[0].timer_ns if core.heap_count != 0 else NEVER)


cdef public void core_shutdown(Core* core) noexcept nogil:
    cdef Peer* peer
    cdef uint32_t slot
    if not core.closing.code:
        fault_set(&core.closing, E_CANCELLED, "the engine on %s has shut down", core.config.name)
    for slot in range(core.peers.slots):
        peer = <Peer*>pool_at(&core.peers, slot)
        while peer != NULL and peer.flows.first != NULL:
            flow_cancel(core, <Flow*>list_first(&peer.flows), "closed because the engine shut down")
    core.events += 1


cdef public bint core_settled(const Core* core) noexcept nogil:
    cdef const Peer* peer
    cdef uint32_t slot
    for slot in range(core.peers.slots):
        peer = <const Peer*>pool_at(&core.peers, slot)
        if peer != NULL and peer.established and peer.blocks_confirmed != peer.blocks_made:
            return False
    return True


cdef public void core_leave(Core* core) noexcept nogil:
    core_shutdown(core)
    core.leaving = True


cdef public void core_fail(Core* core, const Fault* fault) noexcept nogil:
    cdef Peer* peer
    cdef uint32_t slot
    core.closing = fault[0]
    for slot in range(core.peers.slots):
        peer = <Peer*>pool_at(&core.peers, slot)
        if peer != NULL:
            session_drop(core, peer, fault)
    pipes_abandon(core)
    core.events += 1
