from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset, strlen

from cext.base.fault cimport (
    E_ABORTED, E_CANCELLED, E_CLOSED, E_DEVICE, E_HANDLE, E_MEMORY, E_REFUSED, FAULT_TEXT_BYTES, OK,
    fault_set)
from cext.base.index cimport index_flatten
from cext.base.list cimport list_append, list_first, list_insert, list_next, list_pop, list_remove
from cext.base.pool cimport pool_at, pool_find, pool_give, pool_take
from cext.base.rng cimport random_next
from cext.core.api cimport core_release
from cext.core.frames cimport frames_append, frames_append_id
from cext.core.packet cimport (
    FRAME_ACCEPT, FRAME_CLOSE, FRAME_DROPPED, FRAME_OPEN, HANDLE_MAGIC, NAME_BYTES,
    PROTOCOL_VERSION, WIRE_UDP, Handle, address_is_ipv4, wire_name)
from cext.core.receiving cimport receiving_end
from cext.core.requests cimport request_is_live
from cext.core.sending cimport sending_end, sending_on_close
from cext.core.session cimport copy_printable, session_doom, session_open
from cext.core.state cimport FLOW_CONNECTING, FLOW_ENDED, FLOW_OPEN, Listener, Request
from cext.core.watchdog cimport watchdog_progress


cdef Flow* create(Core* core, Peer* peer, uint64_t token, uint64_t label) noexcept nogil:
    cdef Flow* flow = <Flow*>pool_take(&core.flows)
    if flow != NULL:
        flow.peer = peer
        flow.token = token
        flow.label = label
        memcpy(flow.peer_name, peer.name, NAME_BYTES)
        list_append(&peer.flows, &flow.link, flow)
    return flow


cdef void ring(Core* core, Request* bell) noexcept nogil:
    if bell != NULL and bell.link.owner == NULL:
        list_append(&core.done, &bell.link, bell)


cdef void send_close(
    Core* core, Peer* peer, uint64_t remote_id, int code, int64_t detail, const char* text,
) noexcept nogil:
    cdef size_t length = strlen(text)
    cdef Close* close = <Close*>frames_append(
        core, peer, FRAME_CLOSE, remote_id, sizeof(Close) + length, 0)
    if close != NULL:
        close.detail = detail
        close.code = code
        memcpy(close + 1, text, length)


cdef void tell_peer(Core* core, Flow* flow, const Fault* fault) noexcept nogil:
    # A flow that has not been accepted yet is closed when its acceptance arrives.
    cdef Request* request = <Request*>list_first(&flow.requests)
    cdef Request* part
    cdef Peer* peer = flow.peer
    if flow.remote_id == 0:
        return
    while request != NULL and not flow.sending:
        part = request
        while part != NULL:
            if request_is_live(part):
                frames_append_id(core, peer, FRAME_DROPPED, flow.remote_id, part.id)
            part = part.next_in_group
        request = <Request*>list_next(&request.owned)
    if fault.code in (E_ABORTED, E_DEVICE, E_REFUSED):
        send_close(core, peer, flow.remote_id, fault.code, fault.detail, fault.text)
    else:
        send_close(core, peer, flow.remote_id, E_CLOSED, 0, "")
    if not flow.sending:
        peer.close_barrier = <uint32_t>peer.blocks_made


cdef public void flow_free_if_unused(Core* core, Flow* flow) noexcept nogil:
    if flow.closed and flow.requests.first == NULL:
        pool_give(&core.flows, flow)


cdef public void flow_free_indexes(Flow* flow) noexcept nogil:
    index_flatten(&flow.by_tag)
    index_flatten(&flow.by_buffer)
    index_flatten(&flow.notes)


cdef public void flow_end(Core* core, Flow* flow, const Fault* fault) noexcept nogil:
    if flow.state == FLOW_CONNECTING:
        flow.peer.pending -= 1
        ring(core, flow.opening_bell)
    flow.fault = fault[0]
    flow.state = FLOW_ENDED
    if flow.sending:
        sending_end(core, flow)
    else:
        receiving_end(core, flow)
    flow_free_indexes(flow)
    list_remove(&flow.peer.flows, &flow.link)
    flow.peer = NULL
    core.events += 1


cdef public void flow_cancel(Core* core, Flow* flow, const char* why) noexcept nogil:
    cdef Fault fault
    if flow.state == FLOW_ENDED:
        return
    fault_set(
        &fault, E_CANCELLED, "the flow %s %s was %s",
        <const char*>"to" if flow.sending else <const char*>"from", flow.peer_name, why)
    tell_peer(core, flow, &fault)
    flow_end(core, flow, &fault)


cdef public void flow_fail(Core* core, Flow* flow, const char* why) noexcept nogil:
    cdef Fault fault
    fault_set(&fault, E_DEVICE, "peer %s (seen from %s) %s", flow.peer_name, core.config.name, why)
    tell_peer(core, flow, &fault)
    flow_end(core, flow, &fault)


cdef public void core_abort(
    Core* core, Flow* flow, int64_t detail, const char* text,
) noexcept nogil:
    cdef Fault fault
    if flow.state == FLOW_ENDED:
        return
    fault_set(&fault, E_ABORTED, "%s", text)
    fault.detail = detail
    tell_peer(core, flow, &fault)
    flow_end(core, flow, &fault)


cdef public uint64_t core_close(Core* core, Flow* flow, bint release) noexcept nogil:
    flow_cancel(core, flow, "closed at this end")
    cdef uint64_t exposure = flow.exposure
    while release and flow.requests.first != NULL:
        core_release(core, <Request*>list_first(&flow.requests))
    flow.closed = True
    flow_free_if_unused(core, flow)
    return exposure


cdef public uint64_t core_deregister(Core* core, void* region) noexcept nogil:
    cdef Request* request
    cdef uint32_t slot
    cdef uint64_t exposure = 0
    # Flows can far outnumber requests, so look through the requests.
    for slot in range(core.requests.slots):
        request = <Request*>pool_at(&core.requests, slot)
        if request == NULL or request.buffer.region != region:
            continue
        if request_is_live(request):
            flow_cancel(core, request.flow, "ended because memory in use was deregistered")
        exposure = max(exposure, request.flow.exposure)
    return exposure


cdef public int core_listen(
    Core* core, Listener** listener, Handle* handle, Fault* fault,
) noexcept nogil:
    if core.closing.code:
        fault[0] = core.closing
        return fault.code
    core.listeners.stamp = random_next(core.secrets)
    listener[0] = <Listener*>pool_take(&core.listeners)
    if listener[0] == NULL:
        return fault_set(fault, E_MEMORY, "out of memory for a listener")
    memset(handle, 0, sizeof(Handle))
    handle.magic = HANDLE_MAGIC
    handle.version = PROTOCOL_VERSION
    handle.wire = core.config.wire
    handle.engine = core.engine
    handle.token = listener[0].id
    handle.address = core.config.address
    memcpy(handle.name, core.config.name, NAME_BYTES)
    return OK


cdef public Flow* core_accept(Core* core, Listener* listener) noexcept nogil:
    return <Flow*>list_pop(&listener.flows)


cdef public void core_put_back(Core* core, Listener* listener, Flow* flow) noexcept nogil:
    list_insert(&listener.flows, NULL, &flow.queued, flow)
    ring(core, listener.bell)
    core.events += 1


cdef public void core_unlisten(Core* core, Listener* listener) noexcept nogil:
    cdef Fault fault
    cdef Flow* flow
    fault_set(&fault, E_REFUSED, "")
    while listener.flows.first != NULL:
        flow = <Flow*>list_pop(&listener.flows)
        if flow.state != FLOW_ENDED:
            tell_peer(core, flow, &fault)
            flow_end(core, flow, &fault)
        core_close(core, flow, True)
    pool_give(&core.listeners, listener)
    core.events += 1


cdef int check_handle(const Core* core, const Handle* handle, Fault* fault) noexcept nogil:
    cdef char name[NAME_BYTES]
    cdef bint ipv4 = address_is_ipv4(&handle.address)
    if handle.magic != HANDLE_MAGIC:
        return fault_set(
            fault, E_HANDLE,
            "the handle is foreign: it was not made by uccl-py, or was damaged on the way. Every "
            "rank must use uccl-py; under NCCL, set NCCL_NET=UCCLpy so that none falls back")
    if handle.version != PROTOCOL_VERSION:
        return fault_set(
            fault, E_HANDLE,
            "the peer speaks protocol version %d and %s speaks version %d; install the same "
            "release of uccl-py on every host", handle.version, core.config.name, PROTOCOL_VERSION)
    copy_printable(name, NAME_BYTES, handle.name, NAME_BYTES)
    if handle.wire != core.config.wire:
        return fault_set(
            fault, E_HANDLE,
            "peer %s uses the %s wire and %s uses the %s wire; set UCCL_PY_WIRE alike on every "
            "host", name, wire_name(handle.wire), core.config.name, wire_name(core.config.wire))
    if ipv4 != address_is_ipv4(&core.config.address):
        return fault_set(
            fault, E_HANDLE, "peer %s uses IPv%d and %s uses IPv%d; set %s alike on every host",
            name, 4 if ipv4 else 6, core.config.name, 6 if ipv4 else 4,
            <const char*>"UCCL_PY_SOCKET_FAMILY" if handle.wire == WIRE_UDP
            else <const char*>"UCCL_PY_ADDR_FAMILY and UCCL_PY_GID_INDEX")
    return OK


cdef void ask_to_open(Core* core, Flow* flow) noexcept nogil:
    cdef Peer* peer = flow.peer
    # Until it is accepted, the flow is owed an answer just as a request is.
    peer.pending += 1
    if not peer.waiting:
        watchdog_progress(core, peer)
    cdef Open* opening = <Open*>frames_append(core, peer, FRAME_OPEN, flow.id, sizeof(Open), 0)
    if opening != NULL:
        opening.token = flow.token
        opening.label = flow.label


cdef public void flow_reopen(Core* core, Flow* flow, Peer* peer) noexcept nogil:
    cdef Request* request = <Request*>list_first(&flow.unmatched)
    while request != NULL:
        peer.pending += 1
        request = <Request*>list_next(&request.link)
    flow.peer = peer
    list_append(&peer.flows, &flow.link, flow)
    ask_to_open(core, flow)


cdef public int core_connect(
    Core* core, const void* handle, uint64_t label, Flow** flow, Fault* fault,
) noexcept nogil:
    cdef const Handle* remote = <const Handle*>handle
    if core.closing.code:
        fault[0] = core.closing
        return fault.code
    if check_handle(core, remote, fault):
        return fault.code
    cdef Peer* peer = session_open(core, remote)
    flow[0] = create(core, peer, remote.token, label) if peer != NULL else NULL
    if flow[0] == NULL:
        return fault_set(fault, E_MEMORY, "out of memory for a flow")
    flow[0].sending = True
    flow[0].state = FLOW_CONNECTING
    ask_to_open(core, flow[0])
    return OK


cdef public void flow_on_open(
    Core* core, Peer* peer, uint64_t remote_id, const Open* opening,
) noexcept nogil:
    cdef Listener* listener = <Listener*>pool_find(&core.listeners, opening.token)
    if listener == NULL or core.closing.code:
        send_close(core, peer, remote_id, E_REFUSED, 0, "")
        return
    cdef Flow* flow = create(core, peer, opening.token, opening.label)
    if flow == NULL:
        session_doom(core, peer, E_MEMORY)
        return
    flow.state = FLOW_OPEN
    flow.remote_id = remote_id
    list_append(&listener.flows, &flow.queued, flow)
    frames_append_id(core, peer, FRAME_ACCEPT, remote_id, flow.id)
    ring(core, listener.bell)
    core.events += 1


cdef public void flow_on_accept(
    Core* core, Peer* peer, uint64_t flow_id, uint64_t remote_id,
) noexcept nogil:
    cdef Flow* flow = <Flow*>pool_find(&core.flows, flow_id)
    if flow != NULL and flow.peer == peer and flow.state == FLOW_CONNECTING:
        flow.remote_id = remote_id
        flow.state = FLOW_OPEN
        peer.pending -= 1
        ring(core, flow.opening_bell)
        core.events += 1
    elif flow != NULL and flow.fault.code == E_ABORTED:
        send_close(core, peer, remote_id, E_ABORTED, flow.fault.detail, flow.fault.text)
    else:
        send_close(core, peer, remote_id, E_CLOSED, 0, "")


cdef public void flow_on_close(
    Core* core, Flow* flow, const Close* close, uint32_t text_bytes,
) noexcept nogil:
    cdef Fault fault
    if close.code in (E_ABORTED, E_DEVICE):
        fault.code = close.code
        fault.detail = close.detail
        copy_printable(fault.text, FAULT_TEXT_BYTES, <const char*>(close + 1), text_bytes)
    elif close.code == E_REFUSED:
        fault_set(
            &fault, E_REFUSED,
            "peer %s refused the flow: the listener that made the handle has been closed",
            flow.peer_name)
    else:
        fault_set(
            &fault, E_CLOSED,
            "peer %s closed the flow; if it should not have finished yet, see its log",
            flow.peer_name)
    if flow.sending:
        sending_on_close(core, flow)
    flow_end(core, flow, &fault)
    ring(core, flow.bell)
