from libc.stdlib cimport free
from libc.string cimport memset

from cext.base.clock cimport clock_ns
from cext.base.pool cimport pool_slot
from cext.base.rng cimport scramble
from cext.core.api cimport Core
from cext.core.stats cimport (
    WAIT_BUFFER, WAIT_CREDIT, WAIT_MESSAGE, WAIT_NONE, CoreStats, FlowStats, core_flow_stats,
    core_stats)
from cext.monitor.group cimport Group, group_is_early
from cext.monitor.slots cimport FLOWS_AT_ONCE, grow_array, yield_lock

cdef enum:
    NO_CAUSE = -1
    RECENT_S = 10               # long enough for several steps, and short enough to follow a change
    # The mean gap between glances. In three seconds they show a share of time to within about 4%.
    GAP_NS = 20000000
    GAP_PER_FLOW_NS = 40000     # a flow takes up to 100 ns, so very many make glances rarer
    # So do calls of a few microseconds, to which a turn of another thread is a long pause.
    GAP_PER_EVENT_RATE_NS = 100
    HURRIED_GAP_NS = 4 * GAP_NS


cdef int cause_of(int wait, bint early) noexcept nogil:
    if wait == WAIT_MESSAGE:
        return CAUSE_EARLY if early else CAUSE_PROGRAM
    if wait == WAIT_BUFFER:
        return CAUSE_PROGRAM
    return CAUSE_CREDIT if wait == WAIT_CREDIT else CAUSE_NETWORK


cdef int note_flow(Waits* waits, const Core* core, uint32_t slot) noexcept nogil:
    # Notes a flow's wait for its peer, and returns the cause for which it holds up the engine.
    cdef FlowStats flow
    if (not core_flow_stats(core, slot, &flow) or flow.wait == WAIT_NONE
            or pool_slot(flow.session) >= waits.peer_slots):
        return NO_CAUSE
    cdef PeerWaits* peer = &waits.peers[pool_slot(flow.session)]
    cdef bint early = not flow.sending and group_is_early(<const Group*>flow.group, core.now_ns)
    cdef int cause = cause_of(flow.wait, early)
    if peer.session != flow.session:
        memset(peer, 0, sizeof(PeerWaits))
        peer.session = flow.session
    peer.cause = max(peer.cause, cause)
    return CAUSE_EARLY if early else cause


cdef inline void add_time(WaitTimes* times, int cause, int64_t weight_ns) noexcept nogil:
    if cause != NO_CAUSE:
        times.total_ns[cause] += weight_ns
        times.recent_ns[cause] += weight_ns


cdef public void waits_note(Waits* waits, Engine* engine) noexcept nogil:
    cdef CoreStats stats
    cdef uint32_t slot
    core_stats(engine.core, &stats)
    waits.cause = NO_CAUSE
    waits.flow_slots = stats.flow_slots
    waits.peers = <PeerWaits*>grow_array(
        waits.peers, &waits.peer_slots, stats.peer_slots, sizeof(PeerWaits))
    for slot in range(waits.flow_slots):
        waits.cause = max(waits.cause, note_flow(waits, engine.core, slot))
        yield_lock(engine, slot + 1, FLOWS_AT_ONCE)


cdef public void waits_add(Waits* waits, int64_t weight_ns) noexcept nogil:
    cdef uint32_t slot
    add_time(&waits.times, waits.cause, weight_ns)
    for slot in range(waits.peer_slots):
        if waits.peers[slot].session != 0:
            add_time(&waits.peers[slot].times, waits.peers[slot].cause, weight_ns)
            waits.peers[slot].cause = NO_CAUSE
    waits.recent_glances += 1


cdef public int64_t waits_next_gap(const Waits* waits, uint64_t event_rate) noexcept nogil:
    # An even gap could fall into step with the job, and see only one part of each step.
    cdef uint64_t mean_ns = max(
        <uint64_t>GAP_NS, <uint64_t>waits.flow_slots * GAP_PER_FLOW_NS,
        min(event_rate * GAP_PER_EVENT_RATE_NS, <uint64_t>HURRIED_GAP_NS))
    return mean_ns // 2 + scramble(clock_ns()) % mean_ns


cdef void fade(WaitTimes* times, double kept) noexcept nogil:
    cdef int cause
    for cause in range(CAUSES):
        times.recent_ns[cause] = <int64_t>(times.recent_ns[cause] * kept)


cdef public void waits_fade(Waits* waits, bint keep) noexcept nogil:
    cdef int64_t elapsed_ns = clock_ns() - waits.faded_ns
    cdef double kept = RECENT_S / (RECENT_S + elapsed_ns / 1e9) if keep else 0
    cdef uint32_t slot
    waits.faded_ns += elapsed_ns
    waits.recent_ns = <int64_t>((waits.recent_ns + elapsed_ns) * kept)
    waits.recent_glances *= kept
    fade(&waits.times, kept)
    for slot in range(waits.peer_slots):
        fade(&waits.peers[slot].times, kept)


cdef public const WaitTimes* waits_of_peer(const Waits* waits, uint64_t session) noexcept nogil:
    cdef uint32_t slot = pool_slot(session)
    if slot < waits.peer_slots and waits.peers[slot].session == session:
        return &waits.peers[slot].times
    return NULL


cdef public void waits_free(Waits* waits) noexcept nogil:
    free(waits.peers)
