from libc.string cimport memcpy

from cext.base.check cimport check
from cext.base.pool cimport pool_give, pool_take
from cext.core.packet cimport (
    EAGER_BYTES_MAX, FRAME_CLOSE, FRAME_CTS, FRAME_EAGER, FRAME_FENCE, FRAME_JOIN, FRAME_OFFER,
    FRAME_OPEN, FRAME_OVERSIZE, PRIORITIES, Close, Cts, Eager, Frame, Offer, Open, Oversize, QpInfo,
    cts_bytes)


cdef public void control_rx_init(ControlRx* stream, Pool* segments, uint32_t origin) noexcept nogil:
    stream.segments = segments
    stream.applied = stream.close_barrier = origin


cdef bint is_well_formed(const Frame* frame) noexcept nogil:
    if frame.kind == FRAME_OPEN:
        return frame.length == sizeof(Open)
    if frame_holds_number(frame.kind):
        return frame.length == sizeof(uint64_t)
    if frame.kind == FRAME_CTS:
        return cts_bytes(1) <= frame.length <= sizeof(Cts) and frame.priority < PRIORITIES
    if frame.kind == FRAME_EAGER:
        return sizeof(Eager) <= frame.length <= sizeof(Eager) + EAGER_BYTES_MAX
    if frame.kind == FRAME_OVERSIZE:
        return frame.length == sizeof(Oversize)
    if frame.kind == FRAME_OFFER:
        return frame.length == sizeof(Offer)
    if frame.kind == FRAME_JOIN:
        return frame.length == sizeof(QpInfo)
    if frame.kind == FRAME_FENCE:
        return frame.length == 0
    return frame.kind == FRAME_CLOSE and frame.length >= sizeof(Close)


cdef public bint control_rx_is_valid(
    const ControlRx* stream, uint32_t index, const char* segment, uint32_t length,
) noexcept nogil:
    cdef uint32_t offset = sizeof(uint32_t)
    while offset + sizeof(Frame) <= length and is_well_formed(<const Frame*>(segment + offset)):
        offset += sizeof(Frame) + (<const Frame*>(segment + offset)).length
    return offset == length and length <= SEGMENT_BYTES and index - stream.applied < CONTROL_SPAN


cdef public bint control_rx_hold(
    ControlRx* stream, uint32_t index, const char* segment, uint32_t length,
) noexcept nogil:
    check(stream.early[index % CONTROL_SPAN] == NULL, "a segment is held only once")
    cdef EarlySegment* early = <EarlySegment*>pool_take(stream.segments)
    if early != NULL:
        memcpy(early.bytes, segment, length)
        early.length = length
        stream.early[index % CONTROL_SPAN] = early
        stream.early_mask |= 1u << (index - stream.applied)
    return early != NULL


cdef inline void free_early(ControlRx* stream, uint32_t place) noexcept nogil:
    if stream.early[place] != NULL:
        pool_give(stream.segments, stream.early[place])
        stream.early[place] = NULL


cdef public const EarlySegment* control_rx_advance(ControlRx* stream) noexcept nogil:
    free_early(stream, stream.applied % CONTROL_SPAN)
    stream.applied += 1
    stream.early_mask >>= 1
    return stream.early[stream.applied % CONTROL_SPAN]


cdef public void control_rx_destroy(ControlRx* stream) noexcept nogil:
    cdef uint32_t place
    for place in range(CONTROL_SPAN):
        free_early(stream, place)
