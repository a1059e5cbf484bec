# Implements the listeners and flows of api.pxd.

from libc.string cimport memcpy, memset

from cext.base.rng cimport random_next
from cext.core.handshake cimport peer_connect_flow, peer_for_handle
from cext.core.state cimport *
from cext.core.teardown cimport flow_cancel, flow_end


cdef public int core_listen(
    Core* core, Listener** listener, Handle* handle, Fault* fault,
) noexcept nogil:
    cdef State* state = <State*>core
    if core.closing.code:
        fault[0] = core.closing
        return fault.code
    listener[0] = <Listener*>pool_take_stamped(&state.listeners, random_next(core.secret_rng))
    if listener[0] == NULL:
        return fault_set(fault, E_MEMORY, "out of memory for a listener")
    memset(handle, 0, sizeof(Handle))
    handle.magic = HANDLE_MAGIC
    handle.version = PROTOCOL_VERSION
    handle.wire = core.config.wire
    handle.engine = state.sessions.engine
    handle.token = listener[0].id
    handle.ports = core.ports.count
    handle.striped = core.ports.striped
    handle.address = core.config.address
    memcpy(handle.others, &core.ports.each[1], sizeof(handle.others))
    memcpy(handle.name, core.config.name, NAME_BYTES)
    return OK


cdef public Flow* core_accept(Core* core, Listener* listener) noexcept nogil:
    return listener_take(listener)


cdef public void core_put_back(Core* core, Listener* listener, Flow* flow) noexcept nogil:
    listener_add(core, listener, flow, True)


cdef public void core_unlisten(Core* core, Listener* listener) noexcept nogil:
    cdef State* state = <State*>core
    cdef Fault fault
    cdef Flow* flow
    fault_set(&fault, E_REFUSED, "")
    while listener.flows.first != NULL:
        flow = listener_take(listener)
        flow_end(state, flow, &fault)
        core_close(core, flow, True)
    pool_give(&state.listeners, listener)
    core_note_event(core)


cdef public int core_connect(
    Core* core, const void* handle, uint64_t label, Flow** flow, Fault* fault,
) noexcept nogil:
    cdef State* state = <State*>core
    cdef const Handle* remote = <const Handle*>handle
    if core.closing.code:
        fault[0] = core.closing
        return fault.code
    if handle_check(core, remote, fault):
        return fault.code
    cdef Peer* peer = peer_for_handle(state, remote)
    flow[0] = NULL if peer == NULL else flow_create(
        &state.flows, &peer.session, True, remote.token, label)
    if flow[0] == NULL:
        return fault_set(fault, E_MEMORY, "out of memory for a flow")
    peer_connect_flow(state, peer, flow[0])
    return OK


cdef public void core_abort(
    Core* core, Flow* flow, int64_t detail, const char* text,
) noexcept nogil:
    cdef Fault fault
    fault_set(&fault, E_ABORTED, "%s", text)
    fault.detail = detail
    flow_end(<State*>core, flow, &fault)


cdef public uint64_t core_close(Core* core, Flow* flow, bint release) noexcept nogil:
    cdef State* state = <State*>core
    flow_cancel(state, flow, "closed at this end")
    cdef uint64_t dma_ticket = flow.dma_ticket
    while release and flow.requests.first != NULL:
        request_free(&state.requests, &state.flows, <Request*>list_first(&flow.requests))
    flow_release(&state.flows, flow)
    return dma_ticket
