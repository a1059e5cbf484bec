from cext.core.pool cimport pool_find
from cext.core.state cimport LANE_MAX, NEVER, Lane, Queued

cdef enum:
    WRITE_OFF_NS = 100000000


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
    core.lane.limited = core.lane.waiting >= <uint32_t>core.lane.limit
    return not core.lane.limited


cdef public uint32_t lane_enter(Core* core, Sent* sent) noexcept nogil:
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
    if core.lane.waiting == 0:
        return NEVER
    return core.lane.ring[core.lane.first % LANE_MAX].queued_ns + WRITE_OFF_NS


cdef public void lane_expire(Core* core) noexcept nogil:
    while lane_deadline(core) <= core.now_ns:
        leave(core, &core.lane.ring[core.lane.first % LANE_MAX], core.now_ns)
