from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from cext.base.fault cimport E_CLOSED, E_MEMORY, E_TOO_LARGE, E_USAGE, OK, Fault, fault_set
from cext.base.index cimport index_add, index_first, index_flatten, index_last, index_remove
from cext.base.list cimport list_first, list_next
from cext.base.pool cimport pool_give, pool_take
from cext.core.credit cimport eager_cost
from cext.core.due cimport due_data, due_probes
from cext.core.frames cimport frames_append, frames_append_id
from cext.core.packet cimport (
    EAGER_BYTES_MAX, FRAME_EAGER, FRAME_OVERSIZE, FRAME_WITHDRAWN, MEMORY_DEVICE, Eager, Oversize)
from cext.core.recovery cimport recovery_cancel
from cext.core.requests cimport (
    request_await_match, request_create, request_finish, request_is_live, request_move,
    request_set_starving)
from cext.core.session cimport session_doom
from cext.core.state cimport FLOW_OPEN, STAGE_MATCHED, STAGE_SETTLING, Buffer, PostNote
from cext.core.turns cimport turns_join, turns_leave, turns_take
from cext.core.window cimport window_open

cdef enum:
    PAUSE_ROUND_TRIPS = 32      # after which the window says nothing of the fabric


cdef void finish(Core* core, Request* request, int outcome) noexcept nogil:
    if request.eager:
        request.flow.peer.eager_bytes -= eager_cost(request.size)
    request_finish(core, request, outcome)


cdef inline bint may_be_eager(const Request* request) noexcept nogil:
    cdef const Peer* peer = request.flow.peer
    if request.buffer.memory == MEMORY_DEVICE or request.remote_memory == MEMORY_DEVICE:
        return False
    return (
        request.flow.state == FLOW_OPEN and request.size <= EAGER_BYTES_MAX
        and request.buffer.withheld == 0
        and peer.eager_bytes + eager_cost(request.size) <= peer.eager_allowance)


cdef void send_eager(Core* core, Request* request, uint64_t first_post) noexcept nogil:
    cdef Flow* flow = request.flow
    cdef Peer* peer = flow.peer
    cdef Eager* eager = <Eager*>frames_append(
        core, peer, FRAME_EAGER, flow.remote_id, sizeof(Eager) + request.size, 0)
    if eager == NULL:
        return
    eager.tag = request.buffer.tag
    eager.posts_seen = <uint32_t>first_post
    if request.size != 0:
        memcpy(eager + 1, request.buffer.data, request.size)
    request.eager = True
    request.index = peer.blocks_made - 1
    peer.eager_bytes += eager_cost(request.size)
    peer.counters.eager_sent += 1
    peer.counters.bytes_sent += request.size


cdef void refuse_oversize(Core* core, Request* request) noexcept nogil:
    cdef Flow* flow = request.flow
    cdef Oversize* oversize = <Oversize*>frames_append(
        core, flow.peer, FRAME_OVERSIZE, flow.remote_id, sizeof(Oversize), 0)
    if oversize != NULL:
        oversize.buffer = request.remote_buffer
        oversize.length = request.size
    finish(core, request, E_TOO_LARGE)


cdef inline void take_turn(Flow* flow) noexcept nogil:
    cdef Request* first = <Request*>list_first(&flow.matched)
    if first != NULL:
        turns_join(&flow.peer.ready, &flow.turn, flow, first.buffer.priority)


cdef inline uint64_t chunks_to_cut(const Request* request) noexcept nogil:
    cdef const Peer* peer = request.flow.peer
    cdef uint64_t left = request.size - request.buffer.withheld - request.progress
    if request.buffer.withheld != 0:
        return left // peer.chunk_bytes
    return 0 if request.has_end else chunks_in(peer, left)


cdef void queue_chunks(Core* core, Request* request, uint64_t chunks) noexcept nogil:
    cdef Peer* peer = request.flow.peer
    if (peer.backlog + peer.flying == 0
            and core.now_ns - peer.last_chunk_ns > PAUSE_ROUND_TRIPS * peer.base_rtt_ns):
        window_open(core, peer)
    take_turn(request.flow)
    peer.backlog += chunks
    due_data(core, peer)
    if sending_needs_to_ask(core, peer):
        due_probes(core, peer, 1)


cdef void match(
    Core* core, Request* request, const Post* post, uint64_t index, int priority,
) noexcept nogil:
    request.remote_buffer = post.buffer
    request.remote_address = post.address
    request.remote_capacity = post.capacity
    request.remote_key = post.key
    request.remote_memory = post.memory
    request.buffer.priority = min(request.buffer.priority, priority)
    if request.size > post.capacity:
        request.outcome = E_TOO_LARGE
        if not request.eager:
            refuse_oversize(core, request)
            return
    elif not request.eager and may_be_eager(request):
        send_eager(core, request, index)
    if request.eager:
        request_move(request, STAGE_SETTLING)
        return
    request_move(request, STAGE_MATCHED)
    if chunks_to_cut(request) == 0:
        request_set_starving(request, True)
    else:
        queue_chunks(core, request, chunks_to_cut(request))


cdef public void core_supply(Core* core, Request* request, uint64_t withheld) noexcept nogil:
    if withheld >= request.buffer.withheld:
        return
    cdef uint64_t before = chunks_to_cut(request) if request.stage == STAGE_MATCHED else 0
    request.buffer.withheld = withheld
    if request.stage == STAGE_MATCHED and chunks_to_cut(request) > before:
        if request.starving:
            request_set_starving(request, False)
        queue_chunks(core, request, chunks_to_cut(request) - before)


cdef inline bint overtakes(Flow* flow, uint64_t tag) noexcept nogil:
    # Whether an eager message would reach the receiver before an earlier send with its tag. Thanks
    # to this test, the eager sends of a tag all come before its others.
    cdef Request* earlier = <Request*>index_last(&flow.by_tag, tag)
    return earlier != NULL and not earlier.eager


cdef inline void free_note(Core* core, Flow* flow, PostNote* note) noexcept nogil:
    index_remove(&flow.notes, &note.by_tag)
    index_remove(&flow.by_buffer, &note.by_buffer)
    pool_give(&core.post_notes, note)


cdef void free_notes(Core* core, Flow* flow) noexcept nogil:
    index_flatten(&flow.notes)
    while flow.notes.count != 0:
        free_note(core, flow, <PostNote*>list_first(&flow.notes.all))


cdef public int core_send(
    Core* core, Flow* flow, const Buffer* buffer, Request** request, Fault* fault,
) noexcept nogil:
    if not flow.sending:
        return fault_set(
            fault, E_USAGE, "this flow only receives; connect another one to send to its peer")
    if request_create(core, flow, buffer, 1, request, fault):
        return fault.code
    cdef Request* send = request[0]
    cdef PostNote* note = <PostNote*>index_first(&flow.notes, buffer.tag)
    send.size = buffer.length
    if note != NULL:
        match(core, send, &note.post, note.index, note.priority)
        free_note(core, flow, note)
        return OK
    # With pipes, the buffer that it will fill may turn out to be one that the CPU cannot reach.
    if flow.peer.pipes == NULL and may_be_eager(send) and not overtakes(flow, buffer.tag):
        send_eager(core, send, flow.posts)
    request_await_match(send)
    return OK


cdef public void sending_on_post(
    Core* core, Flow* flow, const Post* post, int priority,
) noexcept nogil:
    cdef Request* request = <Request*>index_first(&flow.by_tag, post.tag)
    cdef PostNote* note
    if request != NULL:
        match(core, request, post, flow.posts, priority)
    else:
        note = <PostNote*>pool_take(&core.post_notes)
        if note == NULL:
            session_doom(core, flow.peer, E_MEMORY)
            return
        note.post = post[0]
        note.index = flow.posts
        note.priority = priority
        index_add(&flow.notes, &note.by_tag, post.tag, note)
        if flow.by_buffer.count != 0:
            index_add(&flow.by_buffer, &note.by_buffer, post.buffer, note)
    flow.posts += 1


cdef public void sending_cut(Core* core, Peer* peer, Sent* sent) noexcept nogil:
    cdef Flow* flow = <Flow*>turns_take(&peer.ready)
    cdef Request* request = <Request*>list_first(&flow.matched)
    sent.request = request
    sent.offset = request.progress
    sent.length = min(request.size - request.progress, <uint64_t>peer.chunk_bytes)
    request.progress += sent.length
    request.unacknowledged += 1
    if request.progress == request.size or (
            request.buffer.withheld != 0 and chunks_to_cut(request) == 0):
        request_set_starving(request, True)
    take_turn(flow)
    peer.backlog -= 1
    peer.spent += 1
    peer.counters.chunks_sent += 1
    peer.counters.bytes_sent += sent.length
    if peer.backlog == 0:
        peer.in_line = False
    else:
        peer.counters.credit_waits += sending_lacks_credit(core, peer)
        sending_answer_if_owed(core, peer)


cdef public void sending_acknowledged(Request* request) noexcept nogil:
    request.unacknowledged -= 1
    if request.unacknowledged == 0 and request.has_end:
        request_move(request, STAGE_SETTLING)


cdef public void sending_settle(Core* core, Peer* peer) noexcept nogil:
    # A receiver also acknowledges what it drops for a closed flow, so hear of its closes first.
    if ahead(peer.remote_close_barrier, peer.blocks_applied) > 0:
        return
    cdef Request* request = <Request*>list_first(&peer.settling)
    cdef Request* following
    while request != NULL:
        following = <Request*>list_next(&request.link)
        if request.outcome != E_CLOSED and (
                not request.eager or request.index < peer.blocks_confirmed):
            finish(core, request, request.outcome)
        request = following


cdef public void sending_on_withdraw(Core* core, Flow* flow, uint64_t buffer) noexcept nogil:
    cdef PostNote* note = NULL
    if flow.dropping:
        return
    # Few flows ever withdraw a post, so `by_buffer` holds either none of them or all.
    if flow.by_buffer.count == 0:
        index_flatten(&flow.notes)
        note = <PostNote*>list_first(&flow.notes.all)
    while note != NULL:
        index_add(&flow.by_buffer, &note.by_buffer, note.post.buffer, note)
        note = <PostNote*>list_next(&note.by_tag.link)
    note = <PostNote*>index_first(&flow.by_buffer, buffer)
    if note != NULL:
        free_note(core, flow, note)
        frames_append_id(core, flow.peer, FRAME_WITHDRAWN, flow.remote_id, buffer)


cdef public void sending_on_dropped(Core* core, Flow* flow, uint64_t buffer) noexcept nogil:
    # Every unmatched buffer is being dropped. The close may be blocks behind, and a send made
    # meanwhile must match none of them.
    free_notes(core, flow)
    cdef Request* request = NULL if flow.dropping else <Request*>list_first(&flow.requests)
    flow.dropping = True
    while request != NULL:
        if request.stage == STAGE_MATCHED or request.stage == STAGE_SETTLING:
            index_add(&flow.by_buffer, &request.entry, request.remote_buffer, request)
        request = <Request*>list_next(&request.owned)
    request = <Request*>index_first(&flow.by_buffer, buffer)
    if request != NULL:
        request.outcome = E_CLOSED


cdef public void sending_on_close(Core* core, Flow* flow) noexcept nogil:
    cdef Request* request = <Request*>list_first(&flow.requests)
    recovery_cancel(core, flow)
    while request != NULL:
        if request.outcome != E_CLOSED and (
                request.stage == STAGE_SETTLING
                or (request.stage == STAGE_MATCHED and request.has_end)):
            finish(core, request, request.outcome)
        request = <Request*>list_next(&request.owned)


cdef public void sending_end(Core* core, Flow* flow) noexcept nogil:
    cdef Peer* peer = flow.peer
    cdef Request* request = <Request*>list_first(&flow.requests)
    recovery_cancel(core, flow)
    turns_leave(&peer.ready, &flow.turn)
    while request != NULL:
        if request.stage == STAGE_MATCHED and not request.has_end:
            peer.backlog -= chunks_to_cut(request)
            # The peer holds credit for the demand that has just been withdrawn.
            due_probes(core, peer, 1)
        if request_is_live(request):
            finish(core, request, flow.fault.code)
        request = <Request*>list_next(&request.owned)
    if peer.backlog == 0:
        peer.in_line = False
    free_notes(core, flow)
