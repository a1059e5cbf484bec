from libc.stdint cimport uint64_t

from cext.base.fault cimport E_CANCELLED, E_MEMORY, E_TOO_LARGE, E_USAGE, OK, fault_set
from cext.base.index cimport index_add, index_remove
from cext.base.list cimport (
    ListNode, list_append, list_first, list_insert, list_next, list_pop, list_remove)
from cext.base.pool cimport pool_give, pool_take
from cext.core.flows cimport flow_cancel, flow_free_if_unused
from cext.core.packet cimport CHUNK_ALIGN, MEMORY_PLAIN
from cext.core.piping cimport core_exposed
from cext.core.state cimport FLOW_ENDED, GROUP_MAX, STAGE_SETTLING, STAGE_UNMATCHED, Stage
from cext.core.turns cimport PRIORITIES
from cext.core.watchdog cimport watchdog_arm


cdef inline void enlist(Request* request) noexcept nogil:
    # For a request that has been matched.
    cdef Flow* flow = request.flow
    cdef int level = request.buffer.priority
    if request.stage == STAGE_SETTLING:
        list_append(&flow.peer.settling, &request.link, request)
    elif request.starving or not flow.sending:
        list_append(&flow.flying, &request.link, request)
    else:
        while flow.last_matched[level] == NULL and flow.matched.first != NULL and level > 0:
            level -= 1
        list_insert(&flow.matched, flow.last_matched[level], &request.link, request)
        flow.last_matched[request.buffer.priority] = &request.link


cdef inline void unlist(Request* request) noexcept nogil:
    cdef Flow* flow = request.flow
    cdef ListNode* previous
    if request.stage == STAGE_UNMATCHED:
        index_remove(&flow.by_tag, &request.entry)
        list_remove(&flow.unmatched, &request.link)
    elif request.stage == STAGE_SETTLING:
        list_remove(&flow.peer.settling, &request.link)
    elif request.starving or not flow.sending:
        list_remove(&flow.flying, &request.link)
    else:
        previous = request.link.previous
        if flow.last_matched[request.buffer.priority] == &request.link:
            flow.last_matched[request.buffer.priority] = previous if previous != NULL and (
                (<Request*>previous.owner).buffer.priority == request.buffer.priority) else NULL
        list_remove(&flow.matched, &request.link)


cdef void free_group(Core* core, Request* request) noexcept nogil:
    cdef Request* following
    while request != NULL:
        following = request.next_in_group
        pool_give(&core.requests, request)
        request = following


cdef int check(const Core* core, const Buffer* buffers, int count, Fault* fault) noexcept nogil:
    cdef int i
    if not 1 <= count <= GROUP_MAX:
        return fault_set(
            fault, E_USAGE, "a receive takes 1 to %d buffers, not %d", GROUP_MAX, count)
    for i in range(count):
        if buffers[i].length > <uint64_t>CHUNK_ALIGN << 32:
            return fault_set(fault, E_USAGE, "a message can be at most 512 GiB; split it")
        if buffers[i].memory != MEMORY_PLAIN and core.config.pipes_per_peer == 0:
            return fault_set(
                fault, E_USAGE, "only the direct wire reaches GPU memory; set UCCL_PY_WIRE=direct")
        if buffers[i].withheld > buffers[i].length:
            return fault_set(fault, E_USAGE, "more is withheld than the message holds")
        if not 0 <= buffers[i].priority < PRIORITIES:
            return fault_set(
                fault, E_USAGE, "priority %d is not in 0 to %d", buffers[i].priority,
                PRIORITIES - 1)
    return OK


cdef public int request_create(
    Core* core, Flow* flow, const Buffer* buffers, int count, Request** leader, Fault* fault,
) noexcept nogil:
    cdef Request* first = NULL
    cdef Request** tail = &first
    cdef Request* request
    cdef int i
    if flow.state == FLOW_ENDED:
        fault[0] = flow.fault
        return fault.code
    if check(core, buffers, count, fault):
        return fault.code
    for i in range(count):
        request = tail[0] = <Request*>pool_take(&core.requests)
        if request == NULL:
            free_group(core, first)
            return fault_set(fault, E_MEMORY, "out of memory for a request")
        request.buffer = buffers[i]
        request.flow = flow
        request.leader = first
        tail = &request.next_in_group
    first.unfinished = count
    list_append(&flow.requests, &first.owned, first)
    leader[0] = first
    flow.peer.pending += count
    if flow.peer.pending == <unsigned>count:
        if not flow.peer.waiting:
            flow.peer.probed_ns = core.now_ns
        watchdog_arm(core, flow.peer)
    return OK


cdef public void request_await_match(Request* request) noexcept nogil:
    list_append(&request.flow.unmatched, &request.link, request)
    index_add(&request.flow.by_tag, &request.entry, request.buffer.tag, request)


cdef public void request_move(Request* request, int stage) noexcept nogil:
    unlist(request)
    request.stage = <Stage>stage
    enlist(request)


cdef public void request_set_starving(Request* request, bint starving) noexcept nogil:
    unlist(request)
    request.starving = starving
    request.has_end = starving and request.buffer.withheld == 0
    enlist(request)


cdef inline void mark_done(Core* core, Request* leader) noexcept nogil:
    leader.done = True
    core.events += 1
    list_append(&core.done, &leader.link, leader)


cdef public void request_finish(Core* core, Request* request, int outcome) noexcept nogil:
    cdef Request* leader = request.leader
    unlist(request)
    index_remove(&request.flow.by_buffer, &request.entry)
    request.stage = STAGE_FINISHED
    request.outcome = outcome
    request.flow.peer.pending -= 1
    if leader.status == OK:
        leader.status = outcome
    leader.unfinished -= 1
    if leader.unfinished != 0:
        return
    if core_exposed(core, leader.flow.exposure):
        list_append(&core.exposed, &leader.link, leader)
    else:
        mark_done(core, leader)


cdef public void requests_end_exposure(Core* core) noexcept nogil:
    cdef Request* request = <Request*>list_first(&core.exposed)
    cdef Request* following
    while request != NULL:
        following = <Request*>list_next(&request.link)
        if not core_exposed(core, request.flow.exposure):
            list_remove(&core.exposed, &request.link)
            mark_done(core, request)
        request = following
    core.events += 1


cdef public void core_dispatch(Core* core) noexcept nogil:
    cdef Request* request
    while core.done.first != NULL:
        request = <Request*>list_pop(&core.done)
        if request.notify != NULL:
            request.notify(core, request)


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
        <unsigned long long>(request.remote_capacity if flow.sending else request.buffer.length))


cdef public void core_release(Core* core, Request* request) noexcept nogil:
    cdef Flow* flow = request.flow
    if not request.done:
        flow_cancel(core, flow, "ended because one of its requests was abandoned")
    list_remove(&core.done if request.done else &core.exposed, &request.link)
    list_remove(&flow.requests, &request.owned)
    free_group(core, request)
    flow_free_if_unused(core, flow)
