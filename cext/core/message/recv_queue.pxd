# The receiver's queues: posting buffers, and placing what arrives in them.
#
# Each chunk is passed on only once, so counting bytes tells when a buffer is whole. A chunk finds
# its buffer by an id that dies with the request, so nothing can land after completion.

from libc.stdint cimport uint8_t, uint32_t, uint64_t

from cext.base.index cimport Entry, Index
from cext.base.list cimport List
from cext.base.pool cimport Pool
from cext.core.conn.control_tx cimport ControlTx
from cext.core.conn.flow cimport Flow
from cext.core.conn.session cimport Session
from cext.core.message.request cimport Request, Requests
from cext.core.packet cimport EAGER_BYTES_MAX, Data, Eager, Oversize

cdef struct UnexpectedMessage:
    # An eager message that came before its buffer was posted.
    uint64_t id
    Entry by_tag
    uint32_t length
    char bytes[EAGER_BYTES_MAX]

cdef struct RecvFlow:
    Flow flow
    List unmatched          # buffers, in posting order
    Index by_tag            # the same buffers, less those that no eager message can be for
    List filling            # buffers for which a chunk has arrived
    Index unexpected        # UnexpectedMessages by tag
    uint64_t post_count

cdef struct RecvQueue:
    # All receives from one peer.
    Session* session
    ControlTx* control
    Requests* requests
    Pool* unexpected_messages
    uint64_t posted_credits  # what it would cost to fill the rest of the posted buffers
    uint32_t unexpected_bytes
    uint64_t bytes_received

cdef extern void recv_queue_init(
    RecvQueue* queue, ControlTx* control, Requests* requests, Pool* unexpected_messages,
) noexcept nogil
# Posts a new group of buffers, and sends a CTS for each.
cdef extern void recv_queue_post(RecvQueue* queue, Request* leader) noexcept nogil
# `payload` is NULL if the NIC has already written it into the buffer.
cdef extern void recv_queue_on_chunk(
    RecvQueue* queue, const Data* data, uint8_t flags, const char* payload, uint32_t length,
    uint32_t credits) noexcept nogil
# The same in two steps. The first finds the buffer, or NULL if it has gone or the bytes do not fit.
cdef extern Request* recv_queue_find_room(
    RecvQueue* queue, uint64_t buffer, uint64_t offset, uint32_t length, bint last) noexcept nogil
cdef extern void recv_queue_fill(
    RecvQueue* queue, Request* request, uint64_t offset, const char* payload, uint32_t length,
    bint last) noexcept nogil
cdef extern void recv_queue_on_eager(
    RecvQueue* queue, RecvFlow* flow, const Eager* eager, uint32_t length) noexcept nogil
cdef extern void recv_queue_on_oversize(RecvQueue* queue, const Oversize* oversize) noexcept nogil
# Asks the sender to forget a buffer that no chunk has reached.
cdef extern void recv_queue_cancel(RecvQueue* queue, Request* request) noexcept nogil
cdef extern void recv_queue_on_cancelled(RecvQueue* queue, uint64_t buffer) noexcept nogil
# Lists for the sender the buffers that a closing flow will not fill.
cdef extern void recv_queue_send_dropped(RecvQueue* queue, RecvFlow* flow) noexcept nogil
# Fails the unfinished receives of an ended flow.
cdef extern void recv_queue_end_flow(RecvQueue* queue, RecvFlow* flow) noexcept nogil
# Whether the peer has been told to write into any of the flow's unfinished buffers.
cdef extern bint recv_flow_is_writable(const RecvFlow* flow) noexcept nogil
cdef extern void recv_flow_free_indexes(RecvFlow* flow) noexcept nogil
