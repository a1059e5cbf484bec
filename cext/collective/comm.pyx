from libc.stdint cimport int64_t, intptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from cext.base.fault cimport (
    E_ABORTED, E_CANCELLED, E_CLOSED, E_HANDLE, E_MISMATCH, E_PEER_FAILED, E_PROTOCOL, E_REFUSED,
    E_UNREACHABLE, E_USAGE, OK, fault_set)
from cext.base.index cimport index_flatten, index_remove
from cext.base.list cimport list_append, list_first, list_remove
from cext.collective.call cimport messages_resume
from cext.collective.executor cimport comm_resume
from cext.core.api cimport (
    FLOW_CONNECTING, Buffer, core_abort, core_accept, core_cancel_call, core_cancel_deferred,
    core_close, core_connect, core_explain, core_listen, core_note_event, core_recv, core_release,
    core_send, core_unlisten)
from cext.core.packet cimport PRIORITY_DEFAULT

cdef enum:
    # An abort's detail is the rank to blame, with this bit if ranks disagreed.
    DETAIL_MISMATCH = 1 << 30
    # A flow's label is its sender's rank, with one of these bits if a greeting follows, or if the
    # flow only says that its sender leaves.
    LABEL_GREETS = 1 << 30
    LABEL_LEAVES = 1 << 29
    # In a larger comm, the sessions of every rank with every other would slow the end of a job.
    FAREWELL_RANKS_MAX = 1024


cdef public bint comm_init(Comm* comm, int rank, int size) noexcept nogil:
    memset(comm, 0, sizeof(Comm))
    comm.outgoing = <Flow**>calloc(2 * size, sizeof(Flow*))
    comm.departed = <bint*>calloc(size, sizeof(bint))
    comm.waiting = <List*>calloc(size, sizeof(List))
    if comm.outgoing == NULL or comm.departed == NULL or comm.waiting == NULL:
        return False
    comm.incoming = comm.outgoing + size
    comm.rank = rank
    comm.size = size
    comm.bell.function = answer_bell
    comm.next_slice.function = continue_steps
    comm.bell.context = comm.next_slice.context = comm
    return True


cdef public void comm_free(Comm* comm) noexcept nogil:
    cdef int lane
    for lane in range(LANES):
        free(comm.lanes[lane].workspace)
    index_flatten(&comm.unposted)
    free(comm.outgoing)
    free(comm.departed)
    free(comm.waiting)


cdef void continue_steps(Core* core, void* comm) noexcept nogil:
    comm_resume(core, <Comm*>comm)


# ---- Ending

cdef public void call_end(Core* core, Call* run) noexcept nogil:
    cdef Comm* comm = run.comm
    cdef Lane* lane = &comm.lanes[run.lane]
    list_remove(&lane.runs, &run.link)
    if run.lane == LANE_MESSAGES:
        index_remove(&comm.unposted, &run.unposted)
        list_remove(&comm.waiting[run.program.steps.peer], &run.waiting)
    free(lane.workspace)
    lane.workspace = NULL
    if run.owner != NULL:
        list_append(&comm.ended, &run.link, run)
    comm.alerted = comm.alerted or run.watched
    core_note_event(core)
    run.done = True
    if run.detached:
        free(run)


cdef void fail_runs(Core* core, Comm* comm) noexcept nogil:
    cdef Call* run
    cdef int lane
    core_cancel_deferred(core, &comm.next_slice)
    for lane in range(LANES):
        while comm.lanes[lane].runs.first != NULL:
            run = <Call*>list_first(&comm.lanes[lane].runs)
            run.failed = True
            call_end(core, run)


cdef void abort_flow(Core* core, Flow* flow, const Fault* fault) noexcept nogil:
    # It is not closed yet, because one that is still connecting has yet to pass the fault on.
    cdef int64_t detail = fault.detail | (DETAIL_MISMATCH if fault.code == E_MISMATCH else 0)
    core_abort(core, flow, detail, fault.text)
    while flow.requests.first != NULL:
        core_release(core, <Request*>list_first(&flow.requests))


cdef public void comm_abort(Core* core, Comm* comm, const Fault* fault) noexcept nogil:
    cdef int i
    if comm.fault.code != OK:
        return
    comm.fault = fault[0]
    comm.failed_ns = core.now_ns
    for i in range(2 * comm.size):
        if comm.outgoing[i] != NULL:
            abort_flow(core, comm.outgoing[i], fault)
    fail_runs(core, comm)


cdef void close_flow(Core* core, Flow** flow) noexcept nogil:
    if flow[0] != NULL:
        core_close(core, flow[0], True)
        flow[0] = NULL


cdef public void comm_leave(Core* core, Comm* comm) noexcept nogil:
    # A rank that has no flow from this one would find nobody here, and blame the network.
    cdef bint tells = (
        comm.fault.code == OK and comm.handles != NULL and comm.size <= FAREWELL_RANKS_MAX)
    cdef bint knows
    cdef int peer
    cdef Fault fault
    if comm.fault.code == OK:
        fault_set(&comm.fault, E_CANCELLED, "the communicator is closed")
    for peer in range(comm.size):
        knows = peer == comm.rank or comm.incoming[peer] != NULL or comm_lost(comm, peer)
        close_flow(core, &comm.outgoing[peer])
        close_flow(core, &comm.incoming[peer])
        if tells and not knows and core_connect(
                core, &comm.handles[peer], comm.rank | LABEL_LEAVES, &comm.outgoing[peer], &fault):
            comm.outgoing[peer] = NULL
    if comm.listener != NULL:
        core_unlisten(core, comm.listener)
        comm.listener = NULL
    core_cancel_call(core, &comm.bell)
    fail_runs(core, comm)


cdef public bint comm_has_left(Core* core, void* context) noexcept nogil:
    cdef const Comm* comm = <const Comm*>context
    cdef int peer
    for peer in range(comm.size):
        if comm.outgoing[peer] != NULL and comm.outgoing[peer].state == FLOW_CONNECTING:
            return False
    return True


cdef public void comm_close(Core* core, Comm* comm) noexcept nogil:
    cdef int peer
    for peer in range(comm.size):
        close_flow(core, &comm.outgoing[peer])


cdef public void comm_blame(Core* core, Comm* comm, int peer, const Fault* cause) noexcept nogil:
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
    elif cause.code == E_PEER_FAILED or cause.code == E_PROTOCOL:
        fault_set(
            &fault, cause.code, "rank %d failed, as seen from rank %d: %s",
            peer, comm.rank, cause.text)
    else:
        fault_set(&fault, cause.code, "rank %d failed: %s", comm.rank, cause.text)
        peer = comm.rank
    fault.detail = peer
    comm_abort(core, comm, &fault)


# ---- Opening

cdef void greeted(Core* core, Request* request) noexcept nogil:
    cdef Comm* comm = <Comm*>request.context
    cdef int peer = <intptr_t>request.buffer.context
    cdef Fault fault
    core_explain(request, &fault)
    core_release(core, request)
    if fault.code == OK or comm.incoming[peer] != NULL:
        return
    if comm_lost(comm, peer):
        messages_resume(core, comm, peer)
        comm_resume(core, comm)
    else:
        comm_blame(core, comm, peer, &fault)


cdef int greet(Core* core, Comm* comm, int peer, Flow* flow, Fault* fault) noexcept nogil:
    # An empty message, which the peer takes only after connecting back. So until its flow is here
    # there is a request with it, and its death is noticed.
    cdef Buffer buffer
    cdef Request* request
    memset(&buffer, 0, sizeof(buffer))
    buffer.tag = TAG_GREETING
    buffer.priority = PRIORITY_DEFAULT
    buffer.context = <void*><intptr_t>peer
    if (core_send(core, flow, &buffer, &request, fault) if flow.sending
            else core_recv(core, flow, &buffer, 1, &request, fault)):
        return fault.code
    request.notify = greeted
    request.context = comm
    return OK


cdef public bint comm_link(Core* core, Comm* comm, int peer) noexcept nogil:
    cdef bint greets = comm.incoming[peer] == NULL
    cdef uint64_t label = comm.rank | (LABEL_GREETS if greets else 0)
    cdef Flow* flow
    cdef Fault fault
    if comm.handles == NULL:
        fault_set(&fault, E_USAGE, "its plan needs a flow with rank %d that it lacks", peer)
    elif comm_lost(comm, peer):
        fault_set(&fault, E_CLOSED, "")
    elif comm.outgoing[peer] != NULL:
        return True
    elif core_connect(core, &comm.handles[peer], label, &flow, &fault) == OK:
        comm.outgoing[peer] = flow
        flow.on_close = &comm.bell
        if not greets or greet(core, comm, peer, flow, &fault) == OK:
            return True
    comm_blame(core, comm, peer, &fault)
    return False


cdef void take_flow(Core* core, Comm* comm, Flow* flow) noexcept nogil:
    cdef uint64_t peer = flow.label & ~(<uint64_t>(LABEL_GREETS | LABEL_LEAVES))
    cdef Fault fault
    if comm.fault.code != OK:
        abort_flow(core, flow, &comm.fault)
    if comm.fault.code != OK or peer >= <uint64_t>comm.size:
        core_close(core, flow, True)
        return
    if flow.label & LABEL_LEAVES:
        comm.departed[peer] = True
    if comm.departed[peer] or comm.incoming[peer] != NULL:
        core_close(core, flow, True)
    else:
        comm.incoming[peer] = flow
        flow.on_close = &comm.bell
        if (flow.fault.code == OK and not comm_lost(comm, peer) and comm_link(core, comm, peer)
                and flow.label & LABEL_GREETS and greet(core, comm, peer, flow, &fault) != OK):
            comm_blame(core, comm, peer, &fault)
    messages_resume(core, comm, peer)


cdef void answer_bell(Core* core, void* context) noexcept nogil:
    cdef Comm* comm = <Comm*>context
    cdef Flow* flow
    cdef int i
    while comm.listener.flows.first != NULL:
        take_flow(core, comm, core_accept(core, comm.listener))
    for i in range(2 * comm.size):
        flow = comm.outgoing[i]
        if flow != NULL and flow.fault.code == E_ABORTED and comm.fault.code == OK:
            comm_blame(core, comm, i % comm.size, &flow.fault)
    comm_resume(core, comm)


cdef public int comm_listen(Core* core, Comm* comm, Handle* handle, Fault* fault) noexcept nogil:
    return core_listen(core, &comm.listener, handle, fault)


cdef public void comm_join(Core* core, Comm* comm, const Handle* handles) noexcept nogil:
    if comm.fault.code != OK:
        return
    comm.handles = handles
    comm.listener.on_flow = &comm.bell
    cdef int distance = 1
    while distance < comm.size:
        if not (comm_link(core, comm, comm_ahead(comm, distance))
                and comm_link(core, comm, comm_ahead(comm, -distance))):
            return
        distance *= 2
    answer_bell(core, comm)


cdef public bint comm_joined(Core* core, void* context) noexcept nogil:
    cdef const Comm* comm = <const Comm*>context
    cdef int peer, distance = 1
    while distance < comm.size and comm.fault.code == OK:
        peer = comm_ahead(comm, -distance)
        if comm.incoming[peer] == NULL and not comm_lost(comm, peer):
            return False
        distance *= 2
    return True
