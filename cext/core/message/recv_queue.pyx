from libc.stdint cimport UINT32_MAX, uintptr_t
from libc.string cimport memcpy

from cext.base.check cimport check
from cext.base.fault cimport E_CANCELLED, E_MEMORY, E_PROTOCOL, E_TOO_LARGE, OK
from cext.base.index cimport index_add, index_first, index_flatten, index_remove
from cext.base.list cimport list_append, list_first, list_next, list_remove
from cext.base.pool cimport pool_find, pool_give, pool_take
from cext.core.conn.control_tx cimport control_tx_append, control_tx_append_number
from cext.core.conn.session cimport cost_of, session_fail_later
from cext.core.message.request cimport (
    STAGE_MATCHED, STAGE_UNMATCHED, Buffer, Place, eager_cost, request_finish, request_is_live)
from cext.core.packet cimport (
    CHUNK_ALIGN, EAGER_ALLOWANCE_MAX, FLAG_LAST, FRAME_CANCEL, FRAME_CTS, FRAME_DROPPED,
    MEMORY_DEVICE, MEMORY_PLAIN, Cts, cts_bytes)


cdef public void recv_queue_init(
    RecvQueue* queue, ControlTx* control, Requests* requests, Pool* unexpected_messages,
) noexcept nogil:
    queue.session = control.session
    queue.control = control
    queue.requests = requests
    queue.unexpected_messages = unexpected_messages


cdef inline void place_bytes(
    const Buffer* buffer, uint64_t offset, const char* source, size_t length,
) noexcept nogil:
    check(offset + length <= buffer.length, "a message stays within its buffer")
    if length == 0:
        return
    if buffer.place != NULL:
        buffer.place(buffer, offset, source, length)
    else:
        memcpy(buffer.data + offset, source, length)


cdef inline uint32_t cost_to_fill(const RecvQueue* queue, const Request* request) noexcept nogil:
    # Whatever fills a small buffer will probably come in a frame, and need no credit.
    if request.buffer.length <= EAGER_BYTES_MAX and request.buffer.memory != MEMORY_DEVICE:
        return 0
    return min(cost_of(queue.session, request.buffer.length), <uint64_t>UINT32_MAX)


cdef inline void unlist(Request* request) noexcept nogil:
    cdef RecvFlow* flow = <RecvFlow*>request.flow
    if request.stage == STAGE_UNMATCHED:
        index_remove(&flow.by_tag, &request.entry)
        list_remove(&flow.unmatched, &request.node)
    else:
        list_remove(&flow.filling, &request.node)


cdef void finish(RecvQueue* queue, Request* request, int outcome) noexcept nogil:
    queue.posted_credits -= request.awaited_credits
    unlist(request)
    request_finish(queue.requests, request, outcome)


cdef void deliver_eager(
    RecvQueue* queue, Request* request, const char* source, uint32_t length,
) noexcept nogil:
    request.size = length
    if length > request.buffer.length:
        finish(queue, request, E_TOO_LARGE)
        return
    place_bytes(&request.buffer, 0, source, length)
    queue.bytes_received += length
    finish(queue, request, OK)


cdef void free_unexpected(
    RecvQueue* queue, RecvFlow* flow, UnexpectedMessage* message,
) noexcept nogil:
    queue.unexpected_bytes -= eager_cost(message.length)
    index_remove(&flow.unexpected, &message.by_tag)
    pool_give(queue.unexpected_messages, message)


cdef void post_buffer(RecvQueue* queue, RecvFlow* flow, Request* request) noexcept nogil:
    cdef const Buffer* buffer = &request.buffer
    cdef uint32_t port
    cdef uint32_t ports = 1 if buffer.memory == MEMORY_PLAIN else queue.session.core.ports.count
    cdef Cts* cts = <Cts*>control_tx_append(
        queue.control, FRAME_CTS, flow.flow.remote_id, cts_bytes(ports), buffer.priority)
    if cts != NULL:
        cts.buffer = request.id
        cts.tag = buffer.tag
        cts.capacity = buffer.length
        cts.address = <uintptr_t>buffer.data if buffer.memory != MEMORY_PLAIN else (
            buffer.place == NULL)
        cts.memory = buffer.memory
        cts.note = buffer.note
        for port in range(ports):
            cts.rkeys[port] = buffer.rkeys[port]
    request.index = flow.post_count
    flow.post_count += 1
    request.awaited_credits = cost_to_fill(queue, request)
    queue.posted_credits += request.awaited_credits
    cdef UnexpectedMessage* message = <UnexpectedMessage*>index_first(&flow.unexpected, buffer.tag)
    if message != NULL and buffer.memory == MEMORY_DEVICE:
        session_fail_later(queue.session, E_PROTOCOL)       # the sender's `to_host` was wrong
        message = NULL
    if message == NULL:
        list_append(&flow.unmatched, &request.node, request)
        index_add(&flow.by_tag, &request.entry, buffer.tag, request)
    else:
        deliver_eager(queue, request, message.bytes, message.length)
        free_unexpected(queue, flow, message)


cdef public void recv_queue_post(RecvQueue* queue, Request* leader) noexcept nogil:
    cdef Request* request = leader
    while request != NULL:
        post_buffer(queue, <RecvFlow*>leader.flow, request)
        request = request.next_in_group


cdef inline Request* find_buffer(const RecvQueue* queue, uint64_t buffer) noexcept nogil:
    cdef Request* request = <Request*>pool_find(&queue.requests.records, buffer)
    if request == NULL or not request_is_live(request):
        return NULL
    return request if request.flow.session == queue.session and not request.flow.sending else NULL


cdef inline Request* find_room(
    RecvQueue* queue, uint64_t buffer, uint64_t offset, uint32_t length, bint last,
) noexcept nogil:
    cdef Request* request = find_buffer(queue, buffer)
    if request == NULL:
        return NULL
    cdef uint64_t end = offset + length
    cdef uint64_t limit = request.size if request.has_end else request.buffer.length
    if (end > limit or request.progress + length > (end if last else limit)
            or (request.has_end if last else length % CHUNK_ALIGN != 0)):
        session_fail_later(queue.session, E_PROTOCOL)
        return NULL
    return request


cdef inline void fill(
    RecvQueue* queue, Request* request, uint64_t offset, const char* payload, uint32_t length,
    bint last, uint32_t credits,
) noexcept nogil:
    if request.stage == STAGE_UNMATCHED:
        unlist(request)
        request.stage = STAGE_MATCHED
        list_append(&(<RecvFlow*>request.flow).filling, &request.node, request)
    if payload != NULL:
        place_bytes(&request.buffer, offset, payload, length)
    request.progress += length
    credits = min(credits, request.awaited_credits)
    request.awaited_credits -= credits
    queue.posted_credits -= credits
    queue.bytes_received += length
    if last:
        request.has_end = True
        request.size = offset + length
    if request.has_end and request.progress == request.size:
        finish(queue, request, OK)


cdef public void recv_queue_on_chunk(
    RecvQueue* queue, const Data* data, uint8_t flags, const char* payload, uint32_t length,
    uint32_t credits,
) noexcept nogil:
    cdef uint64_t offset = <uint64_t>data.offset * CHUNK_ALIGN
    cdef Request* request = find_room(queue, data.buffer, offset, length, flags & FLAG_LAST)
    if request == NULL:
        return
    if (payload == NULL) != (request.buffer.memory != MEMORY_PLAIN):
        session_fail_later(queue.session, E_PROTOCOL)
    else:
        fill(queue, request, offset, payload, length, flags & FLAG_LAST, credits)


cdef public Request* recv_queue_find_room(
    RecvQueue* queue, uint64_t buffer, uint64_t offset, uint32_t length, bint last,
) noexcept nogil:
    if offset % CHUNK_ALIGN == 0 and offset // CHUNK_ALIGN <= UINT32_MAX:
        return find_room(queue, buffer, offset, length, last)
    session_fail_later(queue.session, E_PROTOCOL)
    return NULL


cdef public void recv_queue_fill(
    RecvQueue* queue, Request* request, uint64_t offset, const char* payload, uint32_t length,
    bint last,
) noexcept nogil:
    fill(queue, request, offset, payload, length, last, 0)


cdef public void recv_queue_on_eager(
    RecvQueue* queue, RecvFlow* flow, const Eager* eager, uint32_t length,
) noexcept nogil:
    cdef uint64_t first_post = flow.post_count - <uint32_t>(flow.post_count - eager.posts_seen)
    cdef Request* request = <Request*>index_first(&flow.by_tag, eager.tag)
    while request != NULL and request.index < first_post:
        # This buffer's message comes in chunks, so later eager messages need not look at it again.
        index_remove(&flow.by_tag, &request.entry)
        request = <Request*>index_first(&flow.by_tag, eager.tag)
    if request != NULL and request.buffer.memory != MEMORY_DEVICE:
        deliver_eager(queue, request, <const char*>(eager + 1), length)
        return
    if request != NULL or queue.unexpected_bytes + eager_cost(length) > EAGER_ALLOWANCE_MAX:
        session_fail_later(queue.session, E_PROTOCOL)
        return
    cdef UnexpectedMessage* message = <UnexpectedMessage*>pool_take(queue.unexpected_messages)
    if message == NULL:
        session_fail_later(queue.session, E_MEMORY)
        return
    message.length = length
    memcpy(message.bytes, eager + 1, length)
    index_add(&flow.unexpected, &message.by_tag, eager.tag, message)
    queue.unexpected_bytes += eager_cost(length)


cdef public void recv_queue_on_oversize(RecvQueue* queue, const Oversize* oversize) noexcept nogil:
    cdef Request* request = find_buffer(queue, oversize.buffer)
    if request != NULL:
        request.size = oversize.length
        finish(queue, request, E_TOO_LARGE)


# ---- Cancelling and closing

cdef public void recv_queue_cancel(RecvQueue* queue, Request* request) noexcept nogil:
    if request.stage == STAGE_UNMATCHED and not request.cancelling:
        request.cancelling = True
        control_tx_append_number(queue.control, FRAME_CANCEL, request.flow.remote_id, request.id)


cdef public void recv_queue_on_cancelled(RecvQueue* queue, uint64_t buffer) noexcept nogil:
    cdef Request* request = find_buffer(queue, buffer)
    if request != NULL and request.cancelling:
        finish(queue, request, E_CANCELLED)


cdef public void core_move_recv(Request* request, Place place, void* context) noexcept nogil:
    request.buffer.place = place
    request.buffer.context = context
    if request.progress != 0:
        place(
            &request.buffer, 0, request.buffer.data,
            request.size if request.has_end else request.buffer.length)
    request.buffer.data = NULL


cdef public void recv_queue_send_dropped(RecvQueue* queue, RecvFlow* flow) noexcept nogil:
    cdef Request* leader = <Request*>list_first(&flow.flow.requests)
    cdef Request* part
    while leader != NULL:
        part = leader
        while part != NULL:
            if request_is_live(part):
                control_tx_append_number(queue.control, FRAME_DROPPED, flow.flow.remote_id, part.id)
            part = part.next_in_group
        leader = <Request*>list_next(&leader.flow_node)


cdef bint any_is_registered(const List* requests) noexcept nogil:
    cdef const Request* request = <const Request*>list_first(requests)
    while request != NULL and request.buffer.memory == MEMORY_PLAIN:
        request = <const Request*>list_next(&request.node)
    return request != NULL


cdef public bint recv_flow_is_writable(const RecvFlow* flow) noexcept nogil:
    return any_is_registered(&flow.filling) or any_is_registered(&flow.unmatched)


cdef public void recv_queue_end_flow(RecvQueue* queue, RecvFlow* flow) noexcept nogil:
    cdef Request* request
    while flow.filling.first != NULL or flow.unmatched.first != NULL:
        request = <Request*>list_first(
            &flow.filling if flow.filling.first != NULL else &flow.unmatched)
        request.cancelling = False
        finish(queue, request, flow.flow.fault.code)
    recv_flow_free_indexes(flow)
    while flow.unexpected.count != 0:
        free_unexpected(queue, flow, <UnexpectedMessage*>list_first(&flow.unexpected.all))


cdef public void recv_flow_free_indexes(RecvFlow* flow) noexcept nogil:
    index_flatten(&flow.by_tag)
    index_flatten(&flow.unexpected)
