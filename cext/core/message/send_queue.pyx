from libc.string cimport memcpy

from cext.base.check cimport check
from cext.base.fault cimport E_CANCELLED, E_CLOSED, E_MEMORY, E_TOO_LARGE
from cext.base.index cimport index_add, index_first, index_flatten, index_last, index_remove
from cext.base.list cimport list_append, list_first, list_insert, list_next, list_remove
from cext.base.pool cimport pool_give, pool_take
from cext.core.conn.control_tx cimport control_tx_append, control_tx_append_number
from cext.core.conn.flow cimport FLOW_OPEN
from cext.core.conn.session cimport cost_of, session_fail_later
from cext.core.context cimport wire_has_pipes
from cext.core.message.priority_rr cimport rr_add, rr_move_back, rr_next, rr_remove
from cext.core.message.request cimport (
    STAGE_CONFIRMING, STAGE_MATCHED, STAGE_UNMATCHED, Stage, eager_cost, request_finish,
    request_is_live)
from cext.core.packet cimport (
    EAGER_BYTES_MAX, FRAME_CANCELLED, FRAME_EAGER, FRAME_OVERSIZE, MEMORY_DEVICE, MEMORY_PLAIN,
    Eager, Oversize)


cdef public void send_queue_init(
    SendQueue* queue, ControlTx* control, Requests* requests, Pool* posted_buffers,
) noexcept nogil:
    queue.session = control.session
    queue.control = control
    queue.requests = requests
    queue.posted_buffers = posted_buffers


# ---- The list for each stage

cdef inline void enlist(SendQueue* queue, Request* request) noexcept nogil:
    cdef SendFlow* flow = <SendFlow*>request.flow
    cdef int level = request.buffer.priority
    if request.stage == STAGE_CONFIRMING:
        list_append(&queue.confirming, &request.node, request)
    elif request.all_cut:
        list_append(&flow.awaiting, &request.node, request)
    else:
        while flow.last_matched[level] == NULL and flow.matched.first != NULL and level > 0:
            level -= 1
        list_insert(&flow.matched, flow.last_matched[level], &request.node, request)
        flow.last_matched[request.buffer.priority] = &request.node


cdef inline void unlist(SendQueue* queue, Request* request) noexcept nogil:
    cdef SendFlow* flow = <SendFlow*>request.flow
    cdef ListNode* previous
    if request.stage == STAGE_UNMATCHED:
        index_remove(&flow.by_tag, &request.entry)
        list_remove(&flow.unmatched, &request.node)
    elif request.stage == STAGE_CONFIRMING:
        list_remove(&queue.confirming, &request.node)
    elif request.all_cut:
        list_remove(&flow.awaiting, &request.node)
    else:
        previous = request.node.previous
        if flow.last_matched[request.buffer.priority] == &request.node:
            flow.last_matched[request.buffer.priority] = previous if previous != NULL and (
                (<Request*>previous.owner).buffer.priority == request.buffer.priority) else NULL
        list_remove(&flow.matched, &request.node)


cdef void set_stage(SendQueue* queue, Request* request, Stage stage) noexcept nogil:
    check(request.stage < stage, "a send's stage only advances")
    unlist(queue, request)
    request.stage = stage
    enlist(queue, request)


cdef void set_all_cut(SendQueue* queue, Request* request, bint all_cut) noexcept nogil:
    unlist(queue, request)
    request.all_cut = all_cut
    request.has_end = all_cut and request.buffer.unready_bytes == 0
    enlist(queue, request)


cdef void finish(SendQueue* queue, Request* request, int outcome) noexcept nogil:
    if request.eager:
        queue.eager_bytes -= eager_cost(request.size)
    unlist(queue, request)
    index_remove(&(<SendFlow*>request.flow).by_buffer, &request.entry)
    request_finish(queue.requests, request, outcome)


# ---- Matching

cdef inline bint may_be_eager(const SendQueue* queue, const Request* request) noexcept nogil:
    if request.buffer.memory == MEMORY_DEVICE or request.cts.memory == MEMORY_DEVICE:
        return False
    return (
        request.flow.state == FLOW_OPEN and request.size <= EAGER_BYTES_MAX
        and request.buffer.unready_bytes == 0
        and queue.eager_bytes + eager_cost(request.size) <= queue.eager_allowance)


cdef void send_eager(SendQueue* queue, Request* request, uint64_t first_post) noexcept nogil:
    cdef Eager* eager = <Eager*>control_tx_append(
        queue.control, FRAME_EAGER, request.flow.remote_id, sizeof(Eager) + request.size, 0)
    if eager == NULL:
        return
    eager.tag = request.buffer.tag
    eager.posts_seen = <uint32_t>first_post
    if request.size != 0:
        memcpy(eager + 1, request.buffer.data, request.size)
    request.eager = True
    request.index = queue.control.made - 1
    queue.eager_bytes += eager_cost(request.size)
    queue.eager_sent += 1
    queue.bytes_sent += request.size


cdef void refuse_oversize(SendQueue* queue, Request* request) noexcept nogil:
    cdef Oversize* oversize = <Oversize*>control_tx_append(
        queue.control, FRAME_OVERSIZE, request.flow.remote_id, sizeof(Oversize), 0)
    if oversize != NULL:
        oversize.buffer = request.cts.buffer
        oversize.length = request.size
    finish(queue, request, E_TOO_LARGE)


cdef inline void await_turn(SendQueue* queue, SendFlow* flow) noexcept nogil:
    rr_add(&queue.ready, &flow.turn, flow, (<Request*>flow.matched.first.owner).buffer.priority)


cdef inline uint64_t credits_to_cut(const SendQueue* queue, const Request* request) noexcept nogil:
    # Of a message whose end is not ready, only whole chunks count.
    cdef const Session* session = queue.session
    cdef uint64_t ready = request.size - request.buffer.unready_bytes
    if request.buffer.unready_bytes != 0:
        return (ready - ready % session.chunk_bytes - request.progress) // session.credit_bytes
    return 0 if request.has_end else cost_of(session, ready - request.progress)


cdef void match(
    SendQueue* queue, Request* request, const Cts* cts, uint64_t index, int priority,
) noexcept nogil:
    request.cts = cts[0]
    request.buffer.priority = min(request.buffer.priority, priority)
    if request.size > cts.capacity:
        request.outcome = E_TOO_LARGE
        if not request.eager:
            refuse_oversize(queue, request)
            return
    elif not request.eager and may_be_eager(queue, request):
        send_eager(queue, request, index)
    if request.eager:
        set_stage(queue, request, STAGE_CONFIRMING)
        return
    set_stage(queue, request, STAGE_MATCHED)
    cdef uint64_t credits = credits_to_cut(queue, request)
    if credits == 0:
        set_all_cut(queue, request, True)
    else:
        await_turn(queue, <SendFlow*>request.flow)
        queue.backlog += credits


cdef inline bint overtakes(SendFlow* flow, uint64_t tag) noexcept nogil:
    # Whether an eager message would reach the receiver before an earlier send with its tag. Thanks
    # to this test, the eager sends of a tag all come before its others.
    cdef Request* earlier = <Request*>index_last(&flow.by_tag, tag)
    return earlier != NULL and not earlier.eager


cdef inline void free_posted(SendQueue* queue, SendFlow* flow, PostedBuffer* posted) noexcept nogil:
    index_remove(&flow.posted, &posted.by_tag)
    index_remove(&flow.by_buffer, &posted.by_buffer)
    pool_give(queue.posted_buffers, posted)


cdef public void send_queue_submit(SendQueue* queue, Request* request) noexcept nogil:
    cdef SendFlow* flow = <SendFlow*>request.flow
    cdef uint64_t tag = request.buffer.tag
    cdef PostedBuffer* posted = <PostedBuffer*>index_first(&flow.posted, tag)
    request.size = request.buffer.length
    if posted != NULL:
        match(queue, request, &posted.cts, posted.index, posted.priority)
        free_posted(queue, flow, posted)
        return
    # With pipes, the buffer that it will fill may turn out to be one that the CPU cannot reach.
    if ((request.buffer.to_host or not wire_has_pipes(queue.session.core))
            and may_be_eager(queue, request) and not overtakes(flow, tag)):
        send_eager(queue, request, flow.cts_count)
    list_append(&flow.unmatched, &request.node, request)
    index_add(&flow.by_tag, &request.entry, tag, request)


cdef public void send_queue_on_cts(
    SendQueue* queue, SendFlow* flow, const Cts* cts, int priority,
) noexcept nogil:
    cdef Request* request = <Request*>index_first(&flow.by_tag, cts.tag)
    cdef PostedBuffer* posted
    if request != NULL:
        match(queue, request, cts, flow.cts_count, priority)
    else:
        posted = <PostedBuffer*>pool_take(queue.posted_buffers)
        if posted == NULL:
            session_fail_later(queue.session, E_MEMORY)
            return
        posted.cts = cts[0]
        posted.index = flow.cts_count
        posted.priority = priority
        index_add(&flow.posted, &posted.by_tag, cts.tag, posted)
        if flow.by_buffer.count != 0:
            index_add(&flow.by_buffer, &posted.by_buffer, cts.buffer, posted)
    flow.cts_count += 1


cdef public void send_queue_on_ready(
    SendQueue* queue, Request* request, uint64_t unready_bytes,
) noexcept nogil:
    cdef uint64_t before = credits_to_cut(queue, request) if request.stage == STAGE_MATCHED else 0
    request.buffer.unready_bytes = min(request.buffer.unready_bytes, unready_bytes)
    if request.stage == STAGE_MATCHED and credits_to_cut(queue, request) > before:
        if request.all_cut:
            set_all_cut(queue, request, False)
        await_turn(queue, <SendFlow*>request.flow)
        queue.backlog += credits_to_cut(queue, request) - before


# ---- Sending

cdef inline uint32_t chunk_limit(
    const SendQueue* queue, const Request* request, uint32_t most,
) noexcept nogil:
    # The most that the message's next chunk may cost.
    cdef const Session* session = queue.session
    if most < session.chunk_credits:        # the end of a long message needs no smaller chunks
        most = min(<uint64_t>session.chunk_credits, max(<uint64_t>most, request.size // (
            session.credit_bytes * session.core.tuning.spray.chunks_per_load)))
    if request.buffer.memory == MEMORY_PLAIN or request.cts.memory == MEMORY_PLAIN:
        most = min(most, session.copy_credits)
    return most


cdef inline void cut(SendQueue* queue, SendFlow* flow, Chunk* chunk, uint32_t most) noexcept nogil:
    cdef Request* request = <Request*>flow.matched.first.owner
    cdef uint64_t left = credits_to_cut(queue, request)
    chunk.request = request
    chunk.offset = request.progress
    chunk.credits = min(left, <uint64_t>most)
    chunk.length = min(
        request.size - request.progress, <uint64_t>chunk.credits * queue.session.credit_bytes)
    request.progress += chunk.length
    request.unacked_chunks += 1
    check(
        request.progress <= min(request.cts.capacity, request.size - request.buffer.unready_bytes),
        "a chunk is ready, and lies within the buffer that it matched")
    if chunk.credits == left:
        set_all_cut(queue, request, True)
        request = <Request*>list_first(&flow.matched)
    if request != NULL:
        rr_move_back(&queue.ready, &flow.turn, request.buffer.priority)
    else:
        rr_remove(&queue.ready, &flow.turn)
    queue.backlog -= chunk.credits
    queue.chunks_sent += 1
    queue.bytes_sent += chunk.length


cdef inline SendFlow* next_flow(SendQueue* queue) noexcept nogil:
    check(queue.backlog != 0, "a chunk comes from the backlog")
    return <SendFlow*>rr_next(&queue.ready, queue.session.core)


cdef public void send_queue_cut(
    SendQueue* queue, Chunk* chunk, uint32_t most, uint32_t credit,
) noexcept nogil:
    cdef SendFlow* flow = next_flow(queue)
    cdef const Request* request = <const Request*>flow.matched.first.owner
    cut(queue, flow, chunk, min(chunk_limit(queue, request, most), credit))


cdef public bint send_queue_cut_for_cpu(
    SendQueue* queue, Chunk* chunk, uint32_t length,
) noexcept nogil:
    cdef SendFlow* flow = next_flow(queue)
    cdef const Request* request = <const Request*>flow.matched.first.owner
    if request.buffer.memory == MEMORY_DEVICE or request.cts.memory == MEMORY_DEVICE:
        return False
    cut(queue, flow, chunk, cost_of(queue.session, length))
    return True


cdef public void send_queue_on_ack(SendQueue* queue, const Chunk* chunk) noexcept nogil:
    cdef Request* request = chunk.request
    if request == NULL:
        return
    check(request.unacked_chunks != 0, "a chunk is acknowledged only once")
    request.unacked_chunks -= 1
    if request.unacked_chunks == 0 and request.has_end:
        set_stage(queue, request, STAGE_CONFIRMING)


cdef public void send_queue_confirm(SendQueue* queue) noexcept nogil:
    cdef Request* request = <Request*>list_first(&queue.confirming)
    cdef Request* following
    while request != NULL:
        following = <Request*>list_next(&request.node)
        if request.outcome != E_CLOSED and (
                not request.eager or request.index < queue.control.confirmed):
            finish(queue, request, request.outcome)
        request = following


# ---- Cancelling and closing

cdef public bint send_queue_cancel(SendQueue* queue, Request* request) noexcept nogil:
    if request.stage != STAGE_UNMATCHED or request.eager:
        return False
    finish(queue, request, E_CANCELLED)
    return True


cdef public void send_move(Request* request, char* data) noexcept nogil:
    if request.buffer.length != 0:
        memcpy(data, request.buffer.data, request.buffer.length)
    request.buffer.data = data


cdef public void send_queue_on_cancel(
    SendQueue* queue, SendFlow* flow, uint64_t buffer,
) noexcept nogil:
    cdef PostedBuffer* posted = NULL
    if flow.dropping:
        return
    # Few flows ever cancel a receive, so `by_buffer` is filled only when the first one does.
    if flow.by_buffer.count == 0:
        index_flatten(&flow.posted)
        posted = <PostedBuffer*>list_first(&flow.posted.all)
    while posted != NULL:
        index_add(&flow.by_buffer, &posted.by_buffer, posted.cts.buffer, posted)
        posted = <PostedBuffer*>list_next(&posted.by_tag.node)
    posted = <PostedBuffer*>index_first(&flow.by_buffer, buffer)
    if posted != NULL:
        free_posted(queue, flow, posted)
        control_tx_append_number(queue.control, FRAME_CANCELLED, flow.flow.remote_id, buffer)


cdef void free_all_posted(SendQueue* queue, SendFlow* flow) noexcept nogil:
    index_flatten(&flow.posted)
    while flow.posted.count != 0:
        free_posted(queue, flow, <PostedBuffer*>list_first(&flow.posted.all))


cdef public void send_queue_on_dropped(
    SendQueue* queue, SendFlow* flow, uint64_t buffer,
) noexcept nogil:
    # Every unmatched buffer is being dropped. The Close frame may be segments behind, and a send
    # that is submitted meanwhile must match none of them.
    free_all_posted(queue, flow)
    cdef Request* request = NULL if flow.dropping else <Request*>list_first(&flow.flow.requests)
    flow.dropping = True
    while request != NULL:
        if request.stage == STAGE_MATCHED or request.stage == STAGE_CONFIRMING:
            index_add(&flow.by_buffer, &request.entry, request.cts.buffer, request)
        request = <Request*>list_next(&request.flow_node)
    request = <Request*>index_first(&flow.by_buffer, buffer)
    if request != NULL:
        request.outcome = E_CLOSED


cdef public void send_queue_on_close(SendQueue* queue, SendFlow* flow) noexcept nogil:
    cdef Request* request = <Request*>list_first(&flow.flow.requests)
    while request != NULL:
        if request.outcome != E_CLOSED and (
                request.stage == STAGE_CONFIRMING
                or (request.stage == STAGE_MATCHED and request.has_end)):
            finish(queue, request, request.outcome)
        request = <Request*>list_next(&request.flow_node)


cdef public bint send_queue_end_flow(SendQueue* queue, SendFlow* flow) noexcept nogil:
    cdef Request* request = <Request*>list_first(&flow.flow.requests)
    cdef bint had_demand = False
    rr_remove(&queue.ready, &flow.turn)
    while request != NULL:
        if request.stage == STAGE_MATCHED and not request.has_end:
            queue.backlog -= credits_to_cut(queue, request)
            had_demand = True
        if request_is_live(request):
            finish(queue, request, flow.flow.fault.code)
        request = <Request*>list_next(&request.flow_node)
    check((queue.backlog == 0) == (queue.ready.occupied == 0), "the backlog is that of the flows")
    free_all_posted(queue, flow)
    send_flow_free_indexes(flow)
    return had_demand


cdef public void send_flow_free_indexes(SendFlow* flow) noexcept nogil:
    index_flatten(&flow.by_tag)
    index_flatten(&flow.by_buffer)
    index_flatten(&flow.posted)
