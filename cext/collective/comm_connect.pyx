from libc.stdint cimport intptr_t, uint64_t
from libc.string cimport memset

from cext.base.fault cimport E_CLOSED, E_USAGE, OK, Fault, fault_set
from cext.collective.call cimport comm_fail
from cext.collective.comm_state cimport TAG_PING, comm_peer_left
from cext.core.api cimport (
    Buffer, Request, core_connect, core_explain, core_recv, core_release, core_send)
from cext.core.packet cimport PRIORITY_DEFAULT


cdef void on_ping_done(Core* core, Request* request) noexcept nogil:
    cdef Comm* comm = <Comm*>request.context
    cdef int peer = <intptr_t>request.buffer.context
    cdef Fault fault
    core_explain(request, &fault)
    core_release(core, request)
    if fault.code == OK or comm.incoming[peer] != NULL:
        return
    if comm_peer_left(comm, peer):
        comm.on_peer_left(core, comm, peer)
    else:
        comm_fail(core, comm, peer, &fault)


cdef public bint comm_post_ping(Core* core, Comm* comm, int peer, Flow* flow) noexcept nogil:
    cdef Buffer buffer
    cdef Request* request
    cdef Fault fault
    memset(&buffer, 0, sizeof(buffer))
    buffer.tag = TAG_PING
    buffer.priority = PRIORITY_DEFAULT
    buffer.to_host = True
    buffer.context = <void*><intptr_t>peer
    if (core_send(core, flow, &buffer, &request, &fault) if flow.sending
            else core_recv(core, flow, &buffer, 1, &request, &fault)):
        comm_fail(core, comm, peer, &fault)
        return False
    request.notify = on_ping_done
    request.context = comm
    return True


cdef public bint comm_connect(Core* core, Comm* comm, int peer) noexcept nogil:
    cdef bint is_first = comm.incoming[peer] == NULL
    cdef uint64_t label = comm.rank | (LABEL_PING if is_first else 0)
    cdef Flow* flow
    cdef Fault fault
    if comm.handles == NULL:
        fault_set(&fault, E_USAGE, "its plan needs a flow with rank %d that it lacks", peer)
    elif comm_peer_left(comm, peer):
        fault_set(&fault, E_CLOSED, "")
    elif comm.outgoing[peer] != NULL:
        return True
    elif core_connect(core, &comm.handles[peer], label, &flow, &fault) == OK:
        comm.outgoing[peer] = flow
        flow.group, flow.peer_rank = &comm.group, peer
        flow.on_close = &comm.on_flow_event
        return not is_first or comm_post_ping(core, comm, peer, flow)
    comm_fail(core, comm, peer, &fault)
    return False
