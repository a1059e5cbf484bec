from libc.stdint cimport int64_t, intptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from cext.collective.executor cimport team_resume
from cext.collective.run cimport messages_resume
from cext.core.api cimport (
    core_abort, core_accept, core_close, core_connect, core_explain, core_listen, core_recv,
    core_release, core_send, core_unlisten)
from cext.core.fault cimport (
    E_ABORTED, E_CANCELLED, E_CLOSED, E_HANDLE, E_MISMATCH, E_PEER_FAILED, E_PROTOCOL, E_REFUSED,
    E_UNREACHABLE, E_USAGE, OK, fault_set)
from cext.core.index cimport index_flatten, index_remove
from cext.core.links cimport list_append, list_first, list_remove
from cext.core.state cimport FLOW_CONNECTING, Buffer
from cext.core.turns cimport PRIORITY_DEFAULT

cdef enum:
    # An abort's detail is the rank to blame, with this bit if ranks disagreed.
    DETAIL_MISMATCH = 1 << 30
    # A flow's label is its sender's rank, with one of these bits if a greeting follows, or if the
    # flow only says that its sender leaves.
    LABEL_GREETS = 1 << 30
    LABEL_LEAVES = 1 << 29
    # In a larger team, the sessions of every rank with every other would slow the end of a job.
    FAREWELL_RANKS_MAX = 1024


cdef public bint team_init(Team* team, int rank, int size) noexcept nogil:
    memset(team, 0, sizeof(Team))
    team.outgoing = <Flow**>calloc(2 * size, sizeof(Flow*))
    team.departed = <bint*>calloc(size, sizeof(bint))
    team.waiting = <List*>calloc(size, sizeof(List))
    if team.outgoing == NULL or team.departed == NULL or team.waiting == NULL:
        return False
    team.incoming = team.outgoing + size
    team.rank = rank
    team.size = size
    team.bell.notify = answer_bell
    team.next_slice.notify = continue_steps
    team.bell.context = team.next_slice.context = team
    return True


cdef public void team_free(Team* team) noexcept nogil:
    cdef int lane
    for lane in range(LANES):
        free(team.lanes[lane].workspace)
    index_flatten(&team.unposted)
    free(team.outgoing)
    free(team.departed)
    free(team.waiting)


cdef void continue_steps(Core* core, Request* next_slice) noexcept nogil:
    team_resume(core, <Team*>next_slice.context)


# ---- Ending

cdef public void run_end(Core* core, Run* run) noexcept nogil:
    cdef Team* team = run.team
    cdef Lane* lane = &team.lanes[run.lane]
    list_remove(&lane.runs, &run.link)
    if run.lane == LANE_MESSAGES:
        index_remove(&team.unposted, &run.unposted)
        list_remove(&team.waiting[run.program.steps.peer], &run.waiting)
    free(lane.workspace)
    lane.workspace = NULL
    if run.owner != NULL:
        list_append(&team.ended, &run.link, run)
    team.alerted = team.alerted or run.watched
    core.events += 1
    run.done = True
    if run.detached:
        free(run)


cdef void fail_runs(Core* core, Team* team) noexcept nogil:
    cdef Run* run
    cdef int lane
    list_remove(&core.deferred, &team.next_slice.link)
    for lane in range(LANES):
        while team.lanes[lane].runs.first != NULL:
            run = <Run*>list_first(&team.lanes[lane].runs)
            run.failed = True
            run_end(core, run)


cdef void abort_flow(Core* core, Flow* flow, const Fault* fault) noexcept nogil:
    # It is not closed yet, because one that is still connecting has yet to pass the fault on.
    cdef int64_t detail = fault.detail | (DETAIL_MISMATCH if fault.code == E_MISMATCH else 0)
    core_abort(core, flow, detail, fault.text)
    while flow.requests.first != NULL:
        core_release(core, <Request*>list_first(&flow.requests))


cdef public void team_abort(Core* core, Team* team, const Fault* fault) noexcept nogil:
    cdef int i
    if team.fault.code != OK:
        return
    team.fault = fault[0]
    team.failed_ns = core.now_ns
    for i in range(2 * team.size):
        if team.outgoing[i] != NULL:
            abort_flow(core, team.outgoing[i], fault)
    fail_runs(core, team)


cdef void close_flow(Core* core, Flow** flow) noexcept nogil:
    if flow[0] != NULL:
        core_close(core, flow[0], True)
        flow[0] = NULL


cdef public void team_leave(Core* core, Team* team) noexcept nogil:
    # A rank that has no flow from this one would find nobody here, and blame the network.
    cdef bint tells = (
        team.fault.code == OK and team.handles != NULL and team.size <= FAREWELL_RANKS_MAX)
    cdef bint knows
    cdef int peer
    cdef Fault fault
    if team.fault.code == OK:
        fault_set(&team.fault, E_CANCELLED, "the communicator is closed")
    for peer in range(team.size):
        knows = peer == team.rank or team.incoming[peer] != NULL or team_lost(team, peer)
        close_flow(core, &team.outgoing[peer])
        close_flow(core, &team.incoming[peer])
        if tells and not knows and core_connect(
                core, &team.handles[peer], team.rank | LABEL_LEAVES, &team.outgoing[peer], &fault):
            team.outgoing[peer] = NULL
    if team.listener != NULL:
        core_unlisten(core, team.listener)
        team.listener = NULL
    list_remove(&core.done, &team.bell.link)
    fail_runs(core, team)


cdef public bint team_has_left(Core* core, void* context) noexcept nogil:
    cdef const Team* team = <const Team*>context
    cdef int peer
    for peer in range(team.size):
        if team.outgoing[peer] != NULL and team.outgoing[peer].state == FLOW_CONNECTING:
            return False
    return True


cdef public void team_close(Core* core, Team* team) noexcept nogil:
    cdef int peer
    for peer in range(team.size):
        close_flow(core, &team.outgoing[peer])


cdef public void team_blame(Core* core, Team* team, int peer, const Fault* cause) noexcept nogil:
    cdef Fault fault
    if cause.code == E_ABORTED:
        fault = cause[0]
        peer = cause.detail & (DETAIL_MISMATCH - 1)
        if cause.detail & DETAIL_MISMATCH:
            fault.code = E_MISMATCH
    elif cause.code == E_CLOSED or cause.code == E_REFUSED or team.departed[peer]:
        fault_set(
            &fault, E_CLOSED, "rank %d closed its communicator or exited while rank %d needed it",
            peer, team.rank)
    elif cause.code == E_UNREACHABLE or cause.code == E_HANDLE:
        fault_set(
            &fault, cause.code, "rank %d cannot connect to rank %d: %s", team.rank, peer,
            cause.text)
    elif cause.code == E_PEER_FAILED or cause.code == E_PROTOCOL:
        fault_set(
            &fault, cause.code, "rank %d failed, as seen from rank %d: %s",
            peer, team.rank, cause.text)
    else:
        fault_set(&fault, cause.code, "rank %d failed: %s", team.rank, cause.text)
        peer = team.rank
    fault.detail = peer
    team_abort(core, team, &fault)


# ---- Opening

cdef void greeted(Core* core, Request* request) noexcept nogil:
    cdef Team* team = <Team*>request.context
    cdef int peer = <intptr_t>request.buffer.context
    cdef Fault fault
    core_explain(request, &fault)
    core_release(core, request)
    if fault.code == OK or team.incoming[peer] != NULL:
        return
    if team_lost(team, peer):
        messages_resume(core, team, peer)
        team_resume(core, team)
    else:
        team_blame(core, team, peer, &fault)


cdef int greet(Core* core, Team* team, int peer, Flow* flow, Fault* fault) noexcept nogil:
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
    request.context = team
    return OK


cdef public bint team_link(Core* core, Team* team, int peer) noexcept nogil:
    cdef bint greets = team.incoming[peer] == NULL
    cdef uint64_t label = team.rank | (LABEL_GREETS if greets else 0)
    cdef Flow* flow
    cdef Fault fault
    if team.handles == NULL:
        fault_set(&fault, E_USAGE, "its plan needs a flow with rank %d that it lacks", peer)
    elif team_lost(team, peer):
        fault_set(&fault, E_CLOSED, "")
    elif team.outgoing[peer] != NULL:
        return True
    elif core_connect(core, &team.handles[peer], label, &flow, &fault) == OK:
        team.outgoing[peer] = flow
        flow.bell = &team.bell
        if not greets or greet(core, team, peer, flow, &fault) == OK:
            return True
    team_blame(core, team, peer, &fault)
    return False


cdef void take_flow(Core* core, Team* team, Flow* flow) noexcept nogil:
    cdef uint64_t peer = flow.label & ~(<uint64_t>(LABEL_GREETS | LABEL_LEAVES))
    cdef Fault fault
    if team.fault.code != OK:
        abort_flow(core, flow, &team.fault)
    if team.fault.code != OK or peer >= <uint64_t>team.size:
        core_close(core, flow, True)
        return
    if flow.label & LABEL_LEAVES:
        team.departed[peer] = True
    if team.departed[peer] or team.incoming[peer] != NULL:
        core_close(core, flow, True)
    else:
        team.incoming[peer] = flow
        flow.bell = &team.bell
        if (flow.fault.code == OK and not team_lost(team, peer) and team_link(core, team, peer)
                and flow.label & LABEL_GREETS and greet(core, team, peer, flow, &fault) != OK):
            team_blame(core, team, peer, &fault)
    messages_resume(core, team, peer)


cdef void answer_bell(Core* core, Request* bell) noexcept nogil:
    cdef Team* team = <Team*>bell.context
    cdef Flow* flow
    cdef int i
    while team.listener.flows.first != NULL:
        take_flow(core, team, core_accept(core, team.listener))
    for i in range(2 * team.size):
        flow = team.outgoing[i]
        if flow != NULL and flow.fault.code == E_ABORTED and team.fault.code == OK:
            team_blame(core, team, i % team.size, &flow.fault)
    team_resume(core, team)


cdef public int team_listen(Core* core, Team* team, Handle* handle, Fault* fault) noexcept nogil:
    return core_listen(core, &team.listener, handle, fault)


cdef public void team_join(Core* core, Team* team, const Handle* handles) noexcept nogil:
    if team.fault.code != OK:
        return
    team.handles = handles
    team.listener.bell = &team.bell
    cdef int distance = 1
    while distance < team.size:
        if not (team_link(core, team, team_ahead(team, distance))
                and team_link(core, team, team_ahead(team, -distance))):
            return
        distance *= 2
    answer_bell(core, &team.bell)


cdef public bint team_joined(Core* core, void* context) noexcept nogil:
    cdef const Team* team = <const Team*>context
    cdef int peer, distance = 1
    while distance < team.size and team.fault.code == OK:
        peer = team_ahead(team, -distance)
        if team.incoming[peer] == NULL and not team_lost(team, peer):
            return False
        distance *= 2
    return True
