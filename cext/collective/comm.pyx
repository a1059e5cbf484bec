from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from cext.base.fault cimport E_ABORTED, E_CANCELLED, OK, fault_set
from cext.base.index cimport index_flatten
from cext.base.list cimport List
from cext.collective.call cimport comm_abort_flow, comm_fail, comm_fail_calls
from cext.collective.call_names cimport comm_name_call
from cext.collective.comm_connect cimport LABEL_GOODBYE, LABEL_PING, comm_connect, comm_post_ping
from cext.collective.comm_state cimport CALL_QUEUES, comm_peer_left, comm_rank_ahead
from cext.collective.executor cimport comm_resume_collectives, comm_resume_messages
from cext.core.api cimport (
    FLOW_CONNECTING, Flow, core_accept, core_cancel_call, core_close, core_connect, core_listen,
    core_unlisten)

cdef enum:
    # A larger communicator says no goodbyes: a session for every pair of ranks would slow its end.
    GOODBYE_RANKS_MAX = 1024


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
    comm.on_flow_event.function = on_flow_event
    comm.on_next_pass.function = on_next_pass
    comm.on_flow_event.context = comm.on_next_pass.context = comm
    comm.on_peer_left = on_peer_left
    comm.group.owner, comm.group.rank, comm.group.size = comm, rank, size
    comm.group.name_call = comm_name_call
    return True


cdef public void comm_free(Comm* comm) noexcept nogil:
    cdef int queue
    for queue in range(CALL_QUEUES):
        free(comm.call_queues[queue].workspace)
    index_flatten(&comm.unposted)
    free(comm.outgoing)
    free(comm.departed)
    free(comm.waiting)


# ---- Callbacks

cdef void on_next_pass(Core* core, void* comm) noexcept nogil:
    comm_resume_collectives(core, <Comm*>comm)


cdef void on_peer_left(Core* core, Comm* comm, int peer) noexcept nogil:
    comm_resume_messages(core, comm, peer)
    comm_resume_collectives(core, comm)


cdef void accept_flow(Core* core, Comm* comm, Flow* flow) noexcept nogil:
    cdef uint64_t peer = flow.label & ~(<uint64_t>(LABEL_PING | LABEL_GOODBYE))
    if comm.fault.code != OK:
        comm_abort_flow(core, comm, flow)
    if comm.fault.code != OK or peer >= <uint64_t>comm.size:
        core_close(core, flow, True)
        return
    if flow.label & LABEL_GOODBYE:
        comm.departed[peer] = True
    if comm.departed[peer] or comm.incoming[peer] != NULL:
        core_close(core, flow, True)
    else:
        comm.incoming[peer] = flow
        flow.group, flow.peer_rank = &comm.group, peer
        flow.on_close = &comm.on_flow_event
        if (flow.fault.code == OK and not comm_peer_left(comm, peer)
                and comm_connect(core, comm, peer) and flow.label & LABEL_PING):
            comm_post_ping(core, comm, peer, flow)
    comm_resume_messages(core, comm, peer)


cdef void on_flow_event(Core* core, void* context) noexcept nogil:
    cdef Comm* comm = <Comm*>context
    cdef Flow* flow
    cdef int i
    while comm.listener.flows.first != NULL:
        accept_flow(core, comm, core_accept(core, comm.listener))
    for i in range(2 * comm.size):      # the incoming flows too
        flow = comm.outgoing[i]
        if flow != NULL and flow.fault.code == E_ABORTED and comm.fault.code == OK:
            comm_fail(core, comm, i % comm.size, &flow.fault)
    comm_resume_collectives(core, comm)


# ---- Joining

cdef public int comm_listen(Core* core, Comm* comm, Handle* handle, Fault* fault) noexcept nogil:
    return core_listen(core, &comm.listener, handle, fault)


cdef public void comm_join(Core* core, Comm* comm, const Handle* handles) noexcept nogil:
    if comm.fault.code != OK:
        return
    comm.handles = handles
    comm.listener.on_flow = &comm.on_flow_event
    cdef int distance = 1
    while distance < comm.size:
        if not (comm_connect(core, comm, comm_rank_ahead(comm, distance))
                and comm_connect(core, comm, comm_rank_ahead(comm, -distance))):
            return
        distance *= 2
    on_flow_event(core, comm)


cdef public bint comm_joined(Core* core, void* context) noexcept nogil:
    cdef const Comm* comm = <const Comm*>context
    cdef int peer, distance = 1
    while distance < comm.size and comm.fault.code == OK:
        peer = comm_rank_ahead(comm, -distance)
        if comm.incoming[peer] == NULL and not comm_peer_left(comm, peer):
            return False
        distance *= 2
    return True


# ---- Leaving

cdef void close_flow(Core* core, Flow** flow) noexcept nogil:
    if flow[0] != NULL:
        core_close(core, flow[0], True)
        flow[0] = NULL


cdef public void comm_leave(Core* core, Comm* comm) noexcept nogil:
    # Without a goodbye, a rank that connected later would get no reply, and suspect the network.
    cdef bint says_goodbye = (
        comm.fault.code == OK and comm.handles != NULL and comm.size <= GOODBYE_RANKS_MAX)
    cdef bint will_know
    cdef Flow* goodbye
    cdef int peer
    cdef Fault fault
    if comm.fault.code == OK:
        fault_set(&comm.fault, E_CANCELLED, "the communicator is closed")
    for peer in range(comm.size):
        will_know = peer == comm.rank or comm.incoming[peer] != NULL or comm_peer_left(comm, peer)
        close_flow(core, &comm.outgoing[peer])
        close_flow(core, &comm.incoming[peer])
        if says_goodbye and not will_know and core_connect(
                core, &comm.handles[peer], comm.rank | LABEL_GOODBYE, &goodbye, &fault) == OK:
            goodbye.carries_nothing = True
            comm.outgoing[peer] = goodbye
    if comm.listener != NULL:
        core_unlisten(core, comm.listener)
        comm.listener = NULL
    core_cancel_call(core, &comm.on_flow_event)
    comm_fail_calls(core, comm)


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
