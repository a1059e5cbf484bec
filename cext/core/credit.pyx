from cext.base.bits cimport lowest_bit
from cext.base.list cimport list_append, list_first, list_remove
from cext.core.budget cimport budget_idle
from cext.core.due cimport due_ack, due_probes
from cext.core.packet cimport DATA_HEADER_BYTES, EAGER_ALLOWANCE_MAX, ahead
from cext.core.state cimport NEVER
from cext.core.turns cimport PRIORITIES, turns_join, turns_leave, turns_take
from cext.core.watchdog cimport watchdog_arm


cdef inline uint32_t share(const Core* core, const Peer* peer) noexcept nogil:
    # A slow sender must not sit on credit that others, or its own window, could not use.
    cdef uint32_t equals = core.active[peer.remote_priority]
    cdef uint32_t budget = <uint32_t>core.budget.chunks
    cdef int most = min((budget // equals if equals > 1 else budget) + 1, peer.remote_window + 2u)
    cdef uint32_t more_urgent = core.active_levels & ((1 << peer.remote_priority) - 1)
    # With pipes the budget can exceed one window, and the rest would queue before urgent chunks.
    if more_urgent and peer.pipes != NULL and core.active[lowest_bit(more_urgent)] == 1:
        return min(most, max(1, ahead(3 * budget // 4, core.outstanding - peer.outstanding)))
    return most


cdef inline void line_up(Core* core, Peer* peer) noexcept nogil:
    if (ahead(peer.demand, peer.granted) > 0 and not peer.parked
            and peer.outstanding < share(core, peer)):
        turns_join(&core.hungry, &peer.turn, peer, peer.remote_priority)
    else:
        turns_leave(&core.hungry, &peer.turn)


cdef inline void count_active(Core* core, int level, int change) noexcept nogil:
    core.active[level] += change
    core.active_levels = core.active_levels & ~(1 << level) | (core.active[level] != 0) << level


cdef void account(Core* core, Peer* peer) noexcept nogil:
    # Derives everything else from the peer's demand, granted and received.
    if ahead(peer.received, peer.granted) > 0:
        peer.granted = peer.received
    if ahead(peer.received, peer.demand) > 0:
        peer.demand = peer.received
    cdef uint32_t wanted = peer.demand - peer.received
    cdef uint32_t held = peer.granted - peer.received
    cdef uint32_t outstanding = min(wanted, held)
    if outstanding != 0 and peer.outstanding == 0:
        peer.granted_ns = core.now_ns
    core.outstanding += outstanding - peer.outstanding
    core.speculative += held - outstanding - peer.speculative
    peer.outstanding = outstanding
    peer.speculative = held - outstanding
    if peer.speculative == 0:
        list_remove(&core.speculating, &peer.speculating)
    elif peer.speculating.owner == NULL:
        list_append(&core.speculating, &peer.speculating, peer)

    if peer.active_level != 0:
        count_active(core, peer.active_level - 1, -1)
    peer.active_level = peer.remote_priority + 1 if wanted != 0 and not peer.parked else 0
    if peer.active_level != 0:
        count_active(core, peer.active_level - 1, 1)
    line_up(core, peer)
    # Reclaiming is not idleness: on a slow link it happens until the time between chunks is known.
    if wanted == 0 and core.outstanding == 0 and core.hungry.occupied == 0:
        budget_idle(core)


cdef public void credit_on_demand(Core* core, Peer* peer, const Header* header) noexcept nogil:
    if (header.demand == peer.demand and header.window == peer.remote_window
            and header.priority == peer.remote_priority and not peer.parked):
        return
    peer.demand = header.demand
    peer.remote_window = header.window
    peer.remote_priority = header.priority % PRIORITIES
    peer.parked = False
    account(core, peer)


cdef public void credit_on_chunk(Core* core, Peer* peer) noexcept nogil:
    peer.received += 1
    peer.granted_ns = core.now_ns
    if peer.outstanding > 1:        # the usual case, in which little of the account changes
        peer.outstanding -= 1
        core.outstanding -= 1
        line_up(core, peer)
    else:
        account(core, peer)


cdef public void credit_distribute(Core* core) noexcept nogil:
    cdef Peer* peer
    while core.hungry.occupied != 0:
        if core.outstanding >= <uint32_t>core.budget.chunks:
            core.budget.round.exhausted = True
            return
        peer = <Peer*>turns_take(&core.hungry)
        if peer.outstanding < share(core, peer):
            if peer.outstanding == 0:
                peer.granted_ns = core.now_ns
            peer.granted += 1
            peer.outstanding += 1
            core.outstanding += 1
            line_up(core, peer)
            if peer.unanswered == 0:        # otherwise the next chunk's answer carries it
                due_ack(core, peer)


cdef inline int64_t patience(const Core* core, const Peer* peer) noexcept nogil:
    # A sender may have to wait for a round of everybody else's chunks.
    return 2 * (peer.timeout_ns + <int64_t>(core.budget.chunks * core.budget.gap_ns))


cdef public void credit_speculate(Core* core, Peer* peer) noexcept nogil:
    cdef uint32_t pool = <uint32_t>(core.budget.chunks / 2)
    cdef uint32_t wanted = min(peer.posted, <uint64_t>pool)
    cdef uint32_t held = peer.outstanding + peer.speculative
    cdef Peer* oldest
    if core.hungry.occupied != 0 or ahead(peer.demand, peer.granted) > 0 or held >= wanted:
        return
    list_remove(&core.speculating, &peer.speculating)
    while core.speculative + wanted - held > pool:
        oldest = <Peer*>list_first(&core.speculating)
        if oldest == NULL or core.now_ns - oldest.granted_ns < patience(core, oldest):
            break
        oldest.granted -= oldest.speculative
        account(core, oldest)
        due_ack(core, oldest)
    if core.speculative < pool:
        peer.granted += min(wanted - held, pool - core.speculative)
        if peer.outstanding == 0:
            peer.granted_ns = core.now_ns
    account(core, peer)


cdef public uint32_t credit_eager_allowance(const Core* core) noexcept nogil:
    cdef double pool = core.budget.chunks * (core.config.packet_bytes - DATA_HEADER_BYTES) / 4
    return <uint32_t>min(pool / core.table_size, <double>EAGER_ALLOWANCE_MAX)


cdef public int64_t credit_deadline(const Core* core, const Peer* peer) noexcept nogil:
    return peer.granted_ns + patience(core, peer) if peer.outstanding != 0 else NEVER


cdef public void credit_reclaim(Core* core, Peer* peer) noexcept nogil:
    # If it is only the grant that was lost, the answer to the probe brings the peer back at once.
    peer.granted = peer.received
    peer.parked = True
    peer.counters.credit_reclaims += 1
    account(core, peer)
    due_probes(core, peer, 1)
    watchdog_arm(core, peer)


cdef public void credit_forget(Core* core, Peer* peer) noexcept nogil:
    peer.demand = peer.granted = peer.received
    account(core, peer)
