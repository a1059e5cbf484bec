from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

from cext.base.check cimport check
from cext.base.fault cimport (
    E_ABORTED, E_CLOSED, E_HANDLE, E_MEMORY, E_MISMATCH, E_PEER_FAILED, E_PROTOCOL, E_REFUSED,
    E_TOO_LARGE, E_UNREACHABLE, OK, fault_set)
from cext.base.index cimport index_remove
from cext.base.list cimport list_append, list_first, list_remove
from cext.collective.call_names cimport comm_add_call_to_fault, comm_name_call
from cext.collective.comm_state cimport (
    CALL_QUEUES, CallQueue, call_is_message, comm_flow, comm_peer_left)
from cext.collective.signature cimport CALL_PRIORITY_HIGH, CALL_PRIORITY_LOW
from cext.core.api cimport (
    core_abort, core_cancel_deferred, core_explain, core_note_event, core_recv, core_release,
    core_send)
from cext.core.packet cimport PRIORITIES, PRIORITY_DEFAULT

cdef enum:
    # Plans use the core's default priority and the two beside it. The requests of a high or low
    # call are shifted by this many levels, which takes them past those of every normal call.
    PRIORITY_SHIFT = 3
    # The detail of an abort is the rank that caused it, with this bit set if ranks disagreed.
    DETAIL_MISMATCH = 1 << 30


cdef public Call* call_create(
    Core* core, Comm* comm, const Program* program, int queue, size_t extra,
) noexcept nogil:
    if comm.fault.code != OK:
        return NULL
    cdef Call* call = <Call*>calloc(1, sizeof(Call) + extra)
    if call == NULL:
        comm_fail_out_of_memory(core, comm)
        return NULL
    call.comm = comm
    call.queue = queue
    call.program = program
    call.unfinished = 1 + (program.step_count if program != NULL else 0)
    list_append(&comm.call_queues[queue].calls, &call.node, call)
    return call


cdef public void call_end(Core* core, Call* call) noexcept nogil:
    cdef Comm* comm = call.comm
    cdef CallQueue* queue = &comm.call_queues[call.queue]
    check(not call.done, "a call ends once")
    check(call_is_message(call) or call.node.previous == NULL, "collectives end in queue order")
    list_remove(&queue.calls, &call.node)
    if call_is_message(call):
        index_remove(&comm.unposted, &call.unposted)
        list_remove(&comm.waiting[call.program.steps.peer], &call.waiting)
    free(queue.workspace)
    queue.workspace = NULL
    if call.owner != NULL:
        list_append(&comm.ended, &call.node, call)
    comm.callback_due = comm.callback_due or call.has_callback
    core_note_event(core)
    call.done = True
    if call.detached:
        free(call)


# ---- Requests

cdef int request_priority(const Call* call, int planned) noexcept nogil:
    if call.comm.ignores_priorities:
        return PRIORITY_DEFAULT
    if call.queue == CALL_PRIORITY_HIGH:
        return max(planned - PRIORITY_SHIFT, 0)
    if call.queue == CALL_PRIORITY_LOW:
        return min(planned + PRIORITY_SHIFT, PRIORITIES - 1)
    return planned


cdef public Request* call_post(
    Core* core, Call* call, int peer, bint sending, Buffer* buffer,
    void (*notify)(Core*, Request*) noexcept nogil, void* context,
) noexcept nogil:
    cdef Flow* flow = comm_flow(call.comm, peer, sending)
    cdef Request* request
    cdef Fault fault
    buffer.priority = request_priority(call, buffer.priority)
    if flow == NULL:
        fault_set(&fault, E_CLOSED, "")     # The peer left before the flow was opened.
    elif (core_send(core, flow, buffer, &request, &fault) if sending
          else core_recv(core, flow, buffer, 1, &request, &fault)) == OK:
        request.notify = notify
        request.context = context
        return request
    comm_fail(core, call.comm, peer, &fault)
    return NULL


cdef public bint call_collect(Core* core, Call* call, int peer, Request* request) noexcept nogil:
    cdef bint failed = request.status != OK and request.status != E_TOO_LARGE
    cdef Fault fault
    call.peer_closed = failed and call_is_message(call) and comm_peer_left(call.comm, peer)
    if failed and not call.peer_closed:
        core_explain(request, &fault)
        comm_fail(core, call.comm, peer, &fault)
        return False
    call.size = call.capacity = request.size
    if not request.flow.sending:
        call.capacity = request.buffer.length
    elif request.status != OK:
        call.capacity = request.cts.capacity
    core_release(core, request)
    return True


# ---- Failure

cdef public void comm_fail_calls(Core* core, Comm* comm) noexcept nogil:
    cdef Call* call
    cdef int queue
    core_cancel_deferred(core, &comm.on_next_pass)
    for queue in range(CALL_QUEUES):
        while comm.call_queues[queue].calls.first != NULL:
            call = <Call*>list_first(&comm.call_queues[queue].calls)
            call.failed = True
            call_end(core, call)


cdef public void comm_abort_flow(Core* core, const Comm* comm, Flow* flow) noexcept nogil:
    # The flow is not closed here, because one that is still connecting has yet to send the fault.
    cdef const Fault* fault = &comm.fault
    cdef int64_t detail = fault.detail | (DETAIL_MISMATCH if fault.code == E_MISMATCH else 0)
    core_abort(core, flow, detail, fault.text)
    while flow.requests.first != NULL:
        core_release(core, <Request*>list_first(&flow.requests))


cdef public void comm_abort(Core* core, Comm* comm, const Fault* fault) noexcept nogil:
    cdef int i
    if comm.fault.code != OK:
        return
    comm.failed_call = comm_name_call(&comm.group, NULL)
    comm.fault = fault[0]
    comm.failed_ns = core.now_ns
    for i in range(2 * comm.size):      # the incoming flows too
        if comm.outgoing[i] != NULL:
            comm_abort_flow(core, comm, comm.outgoing[i])
    comm_fail_calls(core, comm)


cdef public void comm_fail(Core* core, Comm* comm, int peer, const Fault* cause) noexcept nogil:
    cdef Fault fault
    if cause.code == E_ABORTED:
        fault = cause[0]
        peer = cause.detail & (DETAIL_MISMATCH - 1)
        if cause.detail & DETAIL_MISMATCH:
            fault.code = E_MISMATCH
    elif cause.code == E_CLOSED or cause.code == E_REFUSED or comm.departed[peer]:
        fault_set(
            &fault, E_CLOSED, "rank %d closed its communicator or exited while rank %d needed it",
            peer, comm.rank)
    elif cause.code == E_UNREACHABLE or cause.code == E_HANDLE:
        fault_set(
            &fault, cause.code, "rank %d cannot connect to rank %d: %s", comm.rank, peer,
            cause.text)
        comm_add_call_to_fault(comm, &fault)
    elif cause.code == E_PEER_FAILED or cause.code == E_PROTOCOL:
        fault_set(
            &fault, cause.code, "rank %d failed, as seen from rank %d: %s",
            peer, comm.rank, cause.text)
        comm_add_call_to_fault(comm, &fault)
    else:
        fault_set(&fault, cause.code, "rank %d failed: %s", comm.rank, cause.text)
        peer = comm.rank
    fault.detail = peer
    comm_abort(core, comm, &fault)


cdef public void comm_fail_out_of_memory(Core* core, Comm* comm) noexcept nogil:
    cdef Fault fault
    fault_set(&fault, E_MEMORY, "no memory to start a collective")
    comm_fail(core, comm, comm.rank, &fault)
