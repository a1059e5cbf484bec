from cext.base.pool cimport pool_find
from cext.core.state cimport LANE_MAX, NEVER, Lane, Queued

cdef enum:
    LANE_MIN = 4
    WRITE_OFF_NS = 100000000
    LEAD_MIN_NS = 700
    LEAD_MAX_NS = 200000
    PIPED_LEAD_CHUNKS = 6
    EPOCH_BITS = 44         # five hours
    OVERHEAD_BYTES = 130    # of a chunk on the link: every header, and its share of answers


cdef public void lane_init(Core* core) noexcept nogil:
    core.lane.first = core.lane.next = core.config.origin
    core.lane.limit = LANE_MIN
    core.lane.lead_ns = core.lane.least_lead_ns = LEAD_MIN_NS


cdef public void lane_meet(Core* core, const Peer* peer) noexcept nogil:
    # A few large chunks ahead make up for a moment without credit. A lead near the round trip would
    # hide delay, because a chunk may leave that much sooner than booked.
    cdef Lane* lane = &core.lane
    if peer.pipes != NULL:
        lane.least_lead_ns = max(
            lane.least_lead_ns,
            min(peer.base_rtt_ns // 3, <int64_t>(PIPED_LEAD_CHUNKS * peer.link_gap_ns)))
        lane.lead_ns = max(lane.lead_ns, lane.least_lead_ns)


cdef void leave(Core* core, Queued* queued, int64_t departed_ns) noexcept nogil:
    cdef Lane* lane = &core.lane
    cdef Sent* sent = <Sent*>pool_find(&core.sents, queued.sent)
    if sent != NULL and sent.number == queued.number:
        sent.sent_ns = departed_ns
        sent.in_host = False
    queued.departed = True
    lane.waiting -= 1
    while lane.first != lane.next and lane.ring[lane.first % LANE_MAX].departed:
        lane.first += 1


cdef public bint lane_has_room(Core* core) noexcept nogil:
    cdef Lane* lane = &core.lane
    if lane_is_full(core):
        lane.limited = True
        return False
    if lane.limited and link_is_known(core):
        # The lead grows by as much as the link stood idle because nobody came back in time.
        lane.lead_ns += <int64_t>max(lane_now(core) - lane.free_ns, 0.0)
        lane.lead_ns -= (lane.lead_ns - lane.least_lead_ns) >> 6
        lane.lead_ns = min(lane.lead_ns, <int64_t>LEAD_MAX_NS)
    lane.limited = False
    return True


cdef inline void book(Core* core, const Peer* peer, Sent* sent) noexcept nogil:
    if lane_now(core) >> EPOCH_BITS != 0:
        core.lane.free_ns -= lane_now(core)
        core.lane.epoch_ns = core.now_ns
    cdef double start_ns = max(core.lane.free_ns, <double>lane_now(core))
    # A pipe cuts its chunks into packets, each with headers of its own.
    cdef double size = OVERHEAD_BYTES + sent.length * (1.0145 if peer.pipes != NULL else 1)
    # A queue behind a fully loaded link never drains, so delay takes a little off the rate. But
    # while the pipes of several peers take turns, the queues are their receivers' to judge.
    # A chunk is a little later than a probe even on an idle path.
    cdef double easing = (0.045 if peer.pipes != NULL else 0.125) * max(
        peer.delay_ns - 2 * peer.link_gap_ns, 0.0)
    if peer.pipes == NULL or core.data_due.first == core.data_due.last:
        size *= 1 + min(easing / (peer.base_rtt_ns + 1), 0.2)
    sent.sent_ns = core.lane.epoch_ns + <int64_t>start_ns
    sent.booked_ns = sent.sent_ns - core.now_ns
    core.lane.free_ns = start_ns + 8 * size / core.config.link_bits_per_ns


cdef public uint32_t lane_enter(Core* core, const Peer* peer, Sent* sent) noexcept nogil:
    if link_is_known(core):
        book(core, peer, sent)
    if link_is_known(core) or peer.pipes != NULL:
        return 0            # no ticket is ever waited for
    cdef Lane* lane = &core.lane
    cdef Queued* queued = &lane.ring[lane.next % LANE_MAX]
    if lane.next - lane.first == LANE_MAX:
        leave(core, queued, queued.queued_ns)
    queued.sent = sent.id
    queued.number = sent.number
    queued.departed = False
    queued.queued_ns = core.now_ns
    sent.in_host = True
    sent.ticket = lane.next
    lane.waiting += 1
    lane.next += 1
    return sent.ticket


cdef public void core_departed(Core* core, uint32_t ticket, int64_t departed_ns) noexcept nogil:
    cdef Lane* lane = &core.lane
    cdef Queued* queued = &lane.ring[ticket % LANE_MAX]
    if <uint32_t>(ticket - lane.first) >= <uint32_t>(lane.next - lane.first) or queued.departed:
        return
    if departed_ns - queued.queued_ns > core.config.refill_ns:
        lane.limit = max(lane.limit - 0.5, <double>LANE_MIN)
    elif lane.limited:
        lane.limit = min(lane.limit + 0.5, LANE_MAX / 2.0)
    leave(core, queued, max(departed_ns, queued.queued_ns))


cdef public int64_t lane_deadline(const Core* core) noexcept nogil:
    if link_is_known(core) and core.data_due.first != NULL and lane_is_full(core):
        return core.lane.epoch_ns + <int64_t>core.lane.free_ns + 1 - core.lane.lead_ns
    if core.lane.waiting == 0:
        return NEVER
    return core.lane.ring[core.lane.first % LANE_MAX].queued_ns + WRITE_OFF_NS


cdef public void lane_expire(Core* core) noexcept nogil:
    while core.lane.waiting != 0 and lane_deadline(core) <= core.now_ns:
        leave(core, &core.lane.ring[core.lane.first % LANE_MAX], core.now_ns)
