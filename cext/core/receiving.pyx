from libc.stdint cimport uintptr_t
from libc.string cimport memcpy

from cext.base.fault cimport (
    E_CANCELLED, E_MEMORY, E_PROTOCOL, E_TOO_LARGE, E_USAGE, OK, Fault, fault_set)
from cext.base.index cimport index_add, index_first, index_flatten, index_remove
from cext.base.list cimport List, list_first, list_next
from cext.base.pool cimport pool_find, pool_give, pool_take
from cext.core.credit cimport credit_speculate, eager_cost
from cext.core.frames cimport frames_append
from cext.core.packet cimport (
    CHUNK_ALIGN, EAGER_ALLOWANCE_MAX, EAGER_BYTES_MAX, FLAG_LAST, FRAME_POST, MEMORY_DEVICE,
    MEMORY_PLAIN, Post)
from cext.core.pipes cimport pipes_shut_out
from cext.core.requests cimport (
    request_await_match, request_create, request_finish, request_is_live, request_move)
from cext.core.sending cimport chunks_in
from cext.core.session cimport session_doom
from cext.core.state cimport STAGE_MATCHED, STAGE_UNMATCHED, Block, Buffer, Request


cdef inline void place(
    const Buffer* buffer, uint64_t offset, const char* source, size_t length,
) noexcept nogil:
    if length == 0:
        return
    if buffer.place != NULL:
        buffer.place(buffer, offset, source, length)
    else:
        memcpy(buffer.data + offset, source, length)


cdef inline uint64_t chunks_expected(const Request* request) noexcept nogil:
    # Whatever fills a small buffer will probably come in a frame, and need no credit.
    if request.buffer.length <= EAGER_BYTES_MAX and request.buffer.memory != MEMORY_DEVICE:
        return 0
    return chunks_in(request.flow.peer, request.buffer.length)


cdef void finish(Core* core, Request* request, int outcome) noexcept nogil:
    request.flow.peer.posted -= chunks_expected(request)
    request_finish(core, request, outcome)


cdef void deliver(Core* core, Request* request, const char* source, uint32_t length) noexcept nogil:
    request.size = length
    if length > request.buffer.length:
        finish(core, request, E_TOO_LARGE)
        return
    place(&request.buffer, 0, source, length)
    request.flow.peer.counters.bytes_received += length
    finish(core, request, OK)


cdef void free_held(Core* core, Flow* flow, Block* held) noexcept nogil:
    flow.peer.eager_held -= eager_cost(held.length)
    index_remove(&flow.notes, &held.by_tag)
    pool_give(&core.blocks, held)


cdef void post(Core* core, Flow* flow, Request* request) noexcept nogil:
    cdef const Buffer* buffer = &request.buffer
    cdef Post* frame = <Post*>frames_append(
        core, flow.peer, FRAME_POST, flow.remote_id, sizeof(Post), buffer.priority)
    if frame != NULL:
        frame.buffer = request.id
        frame.tag = buffer.tag
        frame.capacity = buffer.length
        frame.address = <uintptr_t>buffer.data if buffer.memory != MEMORY_PLAIN else 0
        frame.key = buffer.remote_key
        frame.memory = buffer.memory
    request.index = flow.posts
    flow.posts += 1
    flow.peer.posted += chunks_expected(request)
    cdef Block* held = <Block*>index_first(&flow.notes, buffer.tag)
    if held == NULL:
        request_await_match(request)
    else:
        deliver(core, request, held.bytes, held.length)
        free_held(core, flow, held)


cdef public int core_recv(
    Core* core, Flow* flow, const Buffer* buffers, int count, Request** request, Fault* fault,
) noexcept nogil:
    if flow.sending:
        return fault_set(
            fault, E_USAGE, "this flow only sends; accept another one to receive from its peer")
    if request_create(core, flow, buffers, count, request, fault):
        return fault.code
    cdef Request* part = request[0]
    while part != NULL:
        post(core, flow, part)
        part = part.next_in_group
    credit_speculate(core, flow.peer)
    return OK


cdef inline Request* find_buffer(Core* core, Peer* peer, uint64_t buffer) noexcept nogil:
    cdef Request* request = <Request*>pool_find(&core.requests, buffer)
    if request == NULL or not request_is_live(request):
        return NULL
    return request if request.flow.peer == peer and not request.flow.sending else NULL


cdef public void receiving_on_chunk(
    Core* core, Peer* peer, const Data* data, uint8_t flags, const char* payload, uint32_t length,
) noexcept nogil:
    cdef Request* request = find_buffer(core, peer, data.buffer)
    if request == NULL:
        return
    cdef uint64_t offset = <uint64_t>data.offset * CHUNK_ALIGN
    cdef bint last = flags & FLAG_LAST
    cdef uint64_t end = offset + length
    cdef uint64_t limit = request.size if request.has_end else request.buffer.length
    if (end > limit or request.progress + length > (end if last else limit)
            or (request.has_end if last else length % CHUNK_ALIGN != 0)
            or (payload == NULL) != (request.buffer.memory != MEMORY_PLAIN)):
        session_doom(core, peer, E_PROTOCOL)
        return
    if request.stage == STAGE_UNMATCHED:
        request_move(request, STAGE_MATCHED)
    if payload != NULL:
        place(&request.buffer, offset, payload, length)
    request.progress += length
    peer.counters.bytes_received += length
    if last:
        request.has_end = True
        request.size = end
    if request.has_end and request.progress == request.size:
        finish(core, request, OK)


cdef public void receiving_on_eager(
    Core* core, Flow* flow, const Eager* eager, uint32_t length,
) noexcept nogil:
    cdef uint64_t first_post = flow.posts - <uint32_t>(<uint32_t>flow.posts - eager.posts_seen)
    cdef Request* request = <Request*>index_first(&flow.by_tag, eager.tag)
    while request != NULL and request.index < first_post:
        # Its message comes in chunks, so later eager messages need not look at it again.
        index_remove(&flow.by_tag, &request.entry)
        request = <Request*>index_first(&flow.by_tag, eager.tag)
    if request != NULL and request.buffer.memory != MEMORY_DEVICE:
        deliver(core, request, <const char*>(eager + 1), length)
        return
    if flow.peer.pipes != NULL or flow.peer.eager_held + eager_cost(length) > EAGER_ALLOWANCE_MAX:
        session_doom(core, flow.peer, E_PROTOCOL)
        return
    cdef Block* held = <Block*>pool_take(&core.blocks)
    if held == NULL:
        session_doom(core, flow.peer, E_MEMORY)
        return
    held.length = length
    memcpy(held.bytes, eager + 1, length)
    index_add(&flow.notes, &held.by_tag, eager.tag, held)
    flow.peer.eager_held += eager_cost(length)


cdef public void receiving_on_oversize(
    Core* core, Flow* flow, const Oversize* oversize,
) noexcept nogil:
    cdef Request* request = find_buffer(core, flow.peer, oversize.buffer)
    if request != NULL:
        request.size = oversize.length
        finish(core, request, E_TOO_LARGE)


cdef public void receiving_on_withdrawn(Core* core, Flow* flow, uint64_t buffer) noexcept nogil:
    cdef Request* request = find_buffer(core, flow.peer, buffer)
    if request != NULL and request.withdrawing:
        finish(core, request, E_CANCELLED)


cdef bint nic_can_write(const List* requests) noexcept nogil:
    cdef const Request* request = <const Request*>list_first(requests)
    while request != NULL and request.buffer.memory == MEMORY_PLAIN:
        request = <const Request*>list_next(&request.link)
    return request != NULL


cdef public void receiving_end(Core* core, Flow* flow) noexcept nogil:
    cdef Request* request
    if nic_can_write(&flow.flying) or nic_can_write(&flow.unmatched):
        pipes_shut_out(core, flow)
    while flow.flying.first != NULL or flow.unmatched.first != NULL:
        request = <Request*>list_first(
            &flow.flying if flow.flying.first != NULL else &flow.unmatched)
        request.withdrawing = False
        finish(core, request, flow.fault.code)
    index_flatten(&flow.notes)
    while flow.notes.count != 0:
        free_held(core, flow, <Block*>list_first(&flow.notes.all))
