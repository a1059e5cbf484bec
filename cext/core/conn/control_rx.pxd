# The receiving half of the control stream (control_tx.pxd). It checks segments, and holds those
# that come early, so that frames take effect once each and in order.

from libc.stdint cimport uint32_t, uint64_t

from cext.base.pool cimport Pool
from cext.core.packet cimport (
    CONTROL_SPAN, FRAME_ACCEPT, FRAME_CANCEL, FRAME_CANCELLED, FRAME_DROPPED, FRAME_FENCED,
    SEGMENT_BYTES, ahead)

cdef struct EarlySegment:
    uint64_t id
    uint32_t length
    char bytes[SEGMENT_BYTES]

cdef struct ControlRx:
    Pool* segments
    uint32_t applied        # index of the next segment to take effect
    uint32_t early_mask     # bit i: segment `applied` plus i has arrived
    uint32_t close_barrier  # the peer's latest ControlTx.close_barrier
    EarlySegment* early[CONTROL_SPAN]

cdef extern void control_rx_init(ControlRx* stream, Pool* segments, uint32_t origin) noexcept nogil
# Whether a segment with this index is within reach, and each of its frames has a legal length.
cdef extern bint control_rx_is_valid(
    const ControlRx* stream, uint32_t index, const char* segment, uint32_t length) noexcept nogil
# Keeps a segment until those before it have come. False if memory is short.
cdef extern bint control_rx_hold(
    ControlRx* stream, uint32_t index, const char* segment, uint32_t length) noexcept nogil
# Notes that the next segment has taken effect. Returns the one after it, if that came early.
cdef extern const EarlySegment* control_rx_advance(ControlRx* stream) noexcept nogil
cdef extern void control_rx_destroy(ControlRx* stream) noexcept nogil


cdef inline bint segment_has_arrived(
    uint32_t index, uint32_t applied, uint32_t early_mask,
) noexcept nogil:
    cdef int place = ahead(index, applied)
    return place < 0 or (place < CONTROL_SPAN and (early_mask >> place) & 1)


cdef inline void control_rx_on_barrier(ControlRx* stream, uint32_t barrier) noexcept nogil:
    if ahead(barrier, stream.close_barrier) > 0:
        stream.close_barrier = barrier


cdef inline bint control_rx_awaits_close(const ControlRx* stream) noexcept nogil:
    # Whether the peer has closed a flow in a segment that has not taken effect here yet.
    return ahead(stream.close_barrier, stream.applied) > 0


cdef inline bint frame_holds_number(int kind) noexcept nogil:
    return kind in (FRAME_ACCEPT, FRAME_DROPPED, FRAME_FENCED, FRAME_CANCEL, FRAME_CANCELLED)
