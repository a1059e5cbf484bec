# The sending half of the control stream: the reliable, ordered frames between two engines.
#
# Frames are packed into segments. A segment is acknowledged and resent like a chunk, but needs no
# credit or window, because the peer allows only a few to be unconfirmed at once.

from libc.stdint cimport uint32_t, uint64_t

from cext.base.list cimport List, ListNode, list_first, list_pop
from cext.base.pool cimport Pool, pool_give
from cext.core.conn.schedule cimport Due
from cext.core.conn.session cimport Session
from cext.core.packet cimport CONTROL_SPAN, SEGMENT_BYTES, ahead

cdef struct Segment:
    uint64_t id
    ListNode node
    uint64_t index
    uint32_t length
    char bytes[SEGMENT_BYTES]   # the low half of the index, then frames

cdef struct ControlTx:
    Session* session
    Due* due                # of the one route that carries the segments
    Pool* segments
    List unsent             # the last one may have room for more frames
    uint64_t made           # index of the next segment
    uint64_t confirmed      # the peer has applied every segment before this one
    uint32_t span           # the most segments that may be unconfirmed
    uint32_t close_barrier  # the peer must apply all before this one before it completes a send

cdef extern void control_tx_init(ControlTx* stream, Session* session, Pool* segments) noexcept nogil
# Adds a frame, and returns its `length` bytes of body for the caller to fill. If memory is short,
# it returns NULL and has the session fail.
cdef extern void* control_tx_append(
    ControlTx* stream, int kind, uint64_t target, uint32_t length, int priority) noexcept nogil
# Adds a frame whose body is one number.
cdef extern void control_tx_append_number(
    ControlTx* stream, int kind, uint64_t target, uint64_t number) noexcept nogil
cdef extern void control_tx_destroy(ControlTx* stream) noexcept nogil


cdef inline void control_tx_move(ControlTx* stream, Due* due) noexcept nogil:
    stream.due = due


cdef inline Segment* control_tx_peek(const ControlTx* stream) noexcept nogil:
    # The next segment for a first transmission, or NULL if none may go.
    cdef Segment* segment = <Segment*>list_first(&stream.unsent)
    return segment if segment != NULL and segment.index - stream.confirmed < stream.span else NULL


cdef inline Segment* control_tx_take(ControlTx* stream) noexcept nogil:
    return <Segment*>list_pop(&stream.unsent)


cdef inline void control_tx_free(ControlTx* stream, Segment* segment) noexcept nogil:
    pool_give(stream.segments, segment)


cdef inline bint control_tx_has_made(const ControlTx* stream, uint32_t applied) noexcept nogil:
    # Whether the peer can truly have applied every segment before `applied`.
    return stream.confirmed + max(ahead(applied, <uint32_t>stream.confirmed), 0) <= stream.made


cdef inline void control_tx_confirm(ControlTx* stream, uint32_t applied) noexcept nogil:
    stream.confirmed += max(ahead(applied, <uint32_t>stream.confirmed), 0)
    if ahead(<uint32_t>stream.confirmed, stream.close_barrier) > 0:
        stream.close_barrier = <uint32_t>stream.confirmed       # so that it never lags by a wrap


cdef inline void control_tx_set_span(ControlTx* stream, uint32_t span) noexcept nogil:
    stream.span = min(max(span, 1u), <uint32_t>CONTROL_SPAN)


cdef inline void control_tx_set_barrier(ControlTx* stream) noexcept nogil:
    stream.close_barrier = <uint32_t>stream.made


cdef inline bint control_tx_is_drained(const ControlTx* stream) noexcept nogil:
    return stream.confirmed == stream.made
