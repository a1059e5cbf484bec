from cext.base.check cimport check
from cext.base.fault cimport E_CANCELLED, E_MEMORY, E_TOO_LARGE, E_USAGE, OK, fault_set
from cext.base.list cimport list_append, list_first, list_next, list_remove
from cext.base.pool cimport pool_give, pool_init, pool_take
from cext.core.conn.flow cimport FLOW_ENDED, flow_add_request, flow_remove_request
from cext.core.conn.session cimport session_add_pending
from cext.core.context cimport core_call_soon, core_cancel_call, core_note_event, wire_has_pipes
from cext.core.packet cimport CHUNK_ALIGN, MEMORY_PLAIN, PRIORITIES


cdef public void requests_init(Requests* requests, Core* core, uint64_t stamp) noexcept nogil:
    requests.core = core
    pool_init(&requests.records, sizeof(Request), stamp)


cdef void free_group(Requests* requests, Request* request) noexcept nogil:
    cdef Request* following
    while request != NULL:
        following = request.next_in_group
        pool_give(&requests.records, request)
        request = following


cdef int validate(const Core* core, const Buffer* buffers, int count, Fault* fault) noexcept nogil:
    cdef int i
    if not 1 <= count <= GROUP_MAX:
        return fault_set(
            fault, E_USAGE, "a receive takes 1 to %d buffers, not %d", GROUP_MAX, count)
    for i in range(count):
        if buffers[i].length > <uint64_t>CHUNK_ALIGN << 32:
            return fault_set(fault, E_USAGE, "a message can be at most 512 GiB; split it")
        if buffers[i].memory != MEMORY_PLAIN and not wire_has_pipes(core):
            return fault_set(
                fault, E_USAGE, "only the direct wire reaches GPU memory; set UCCL_PY_WIRE=direct")
        if buffers[i].unready_bytes > buffers[i].length:
            return fault_set(fault, E_USAGE, "more bytes are unready than the message holds")
        if not 0 <= buffers[i].priority < PRIORITIES:
            return fault_set(
                fault, E_USAGE, "priority %d is not in 0 to %d", buffers[i].priority,
                PRIORITIES - 1)
    return OK


cdef public int request_create(
    Requests* requests, Flow* flow, const Buffer* buffers, int count, Request** leader,
    Fault* fault,
) noexcept nogil:
    cdef Request* first = NULL
    cdef Request** tail = &first
    cdef Request* request
    cdef int i
    if flow.state == FLOW_ENDED:
        fault[0] = flow.fault
        return fault.code
    if validate(requests.core, buffers, count, fault):
        return fault.code
    for i in range(count):
        request = tail[0] = <Request*>pool_take(&requests.records)
        if request == NULL:
            free_group(requests, first)
            return fault_set(fault, E_MEMORY, "out of memory for a request")
        request.buffer = buffers[i]
        request.flow = flow
        request.leader = first
        tail = &request.next_in_group
    first.unfinished = count
    flow_add_request(flow, &first.flow_node, first)
    session_add_pending(flow.session, count)
    leader[0] = first
    return OK


cdef void notify(Core* core, void* context) noexcept nogil:
    cdef Request* request = <Request*>context
    if request.notify != NULL:
        request.notify(core, request)


cdef inline void complete(Core* core, Request* leader) noexcept nogil:
    leader.done = True
    leader.completion.function = notify
    leader.completion.context = leader
    core_call_soon(core, &leader.completion)
    core_note_event(core)


cdef public void request_finish(Requests* requests, Request* request, int outcome) noexcept nogil:
    check(request_is_live(request), "a request finishes only once")
    check(request.node.owner == NULL, "a finished request is in no queue")
    cdef Request* leader = request.leader
    request.stage = STAGE_FINISHED
    request.outcome = outcome
    session_add_pending(request.flow.session, -1)
    if leader.status == OK:
        leader.status = outcome
    leader.unfinished -= 1
    if leader.unfinished != 0:
        return
    if leader.flow.dma_ticket > requests.quiesced:
        list_append(&requests.dma_pending, &leader.node, leader)
    else:
        complete(requests.core, leader)


cdef public void requests_on_quiesced(Requests* requests, uint64_t ticket) noexcept nogil:
    cdef Request* request = <Request*>list_first(&requests.dma_pending)
    cdef Request* following
    check(ticket >= requests.quiesced, "a DMA ticket that is over stays over")
    requests.quiesced = ticket
    while request != NULL:
        following = <Request*>list_next(&request.node)
        if request.flow.dma_ticket <= ticket:
            list_remove(&requests.dma_pending, &request.node)
            complete(requests.core, request)
        request = following
    core_note_event(requests.core)


cdef public int core_explain(const Request* request, Fault* fault) noexcept nogil:
    cdef const Flow* flow = request.flow
    if request.status == OK:
        return fault_set(fault, OK, "")
    if request.status == E_CANCELLED and flow.fault.code == OK:
        return fault_set(fault, E_CANCELLED, "the request was cancelled")
    if request.status != E_TOO_LARGE:
        fault[0] = flow.fault
        return fault.code
    while request.outcome != E_TOO_LARGE:
        request = request.next_in_group
    return fault_set(
        fault, E_TOO_LARGE,
        "a message of %llu bytes %s %s (tag %llu) does not fit the buffer of %llu bytes posted for "
        "it, and was not delivered; post a larger buffer",
        <unsigned long long>request.size,
        <const char*>"to" if flow.sending else <const char*>"from", flow.peer_name,
        <unsigned long long>request.buffer.tag,
        <unsigned long long>(request.cts.capacity if flow.sending else request.buffer.length))


cdef public void request_free(Requests* requests, Pool* flows, Request* leader) noexcept nogil:
    check(leader.unfinished == 0, "a request is finished before it is freed")
    core_cancel_call(requests.core, &leader.completion)
    list_remove(&requests.dma_pending, &leader.node)
    flow_remove_request(flows, leader.flow, &leader.flow_node)
    free_group(requests, leader)
