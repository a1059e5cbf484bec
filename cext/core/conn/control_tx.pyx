from libc.string cimport memcpy

from cext.base.check cimport check
from cext.base.fault cimport E_MEMORY
from cext.base.list cimport list_append
from cext.base.pool cimport pool_take
from cext.core.conn.schedule cimport schedule_control
from cext.core.conn.session cimport session_fail_later
from cext.core.packet cimport Frame


cdef public void control_tx_init(
    ControlTx* stream, Session* session, Pool* segments,
) noexcept nogil:
    stream.session = session
    stream.segments = segments
    stream.span = 1         # until the peer allows more
    stream.made = stream.confirmed = stream.close_barrier = session.core.config.origin


cdef public void* control_tx_append(
    ControlTx* stream, int kind, uint64_t target, uint32_t length, int priority,
) noexcept nogil:
    cdef Segment* segment = (
        <Segment*>stream.unsent.last.owner if stream.unsent.last != NULL else NULL)
    cdef uint32_t index = <uint32_t>stream.made
    if segment == NULL or segment.length + sizeof(Frame) + length > SEGMENT_BYTES:
        segment = <Segment*>pool_take(stream.segments)
        if segment == NULL:
            session_fail_later(stream.session, E_MEMORY)
            return NULL
        segment.index = stream.made
        stream.made += 1
        memcpy(segment.bytes, &index, sizeof(index))
        segment.length = sizeof(index)
        list_append(&stream.unsent, &segment.node, segment)
        schedule_control(stream.due)
    cdef Frame* frame = <Frame*>(segment.bytes + segment.length)
    frame.kind = kind
    frame.priority = priority
    frame.length = length
    frame.target = target
    segment.length += sizeof(Frame) + length
    check(segment.length <= SEGMENT_BYTES, "every frame fits in a segment")
    return frame + 1


cdef public void control_tx_append_number(
    ControlTx* stream, int kind, uint64_t target, uint64_t number,
) noexcept nogil:
    cdef void* body = control_tx_append(stream, kind, target, sizeof(number), 0)
    if body != NULL:
        memcpy(body, &number, sizeof(number))


cdef public void control_tx_destroy(ControlTx* stream) noexcept nogil:
    while stream.unsent.first != NULL:
        control_tx_free(stream, control_tx_take(stream))
