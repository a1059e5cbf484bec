from libc.string cimport memcpy, strlen

from cext.base.fault cimport (
    E_ABORTED, E_CLOSED, E_DEVICE, E_HANDLE, E_REFUSED, FAULT_TEXT_BYTES, OK, copy_printable,
    fault_set)
from cext.base.pool cimport pool_take
from cext.core.conn.control_tx cimport control_tx_append
from cext.core.conn.session cimport session_add_flow, session_add_pending
from cext.core.packet cimport (
    FRAME_CLOSE, FRAME_OPEN, HANDLE_MAGIC, PROTOCOL_VERSION, WIRE_UDP, Open, address_is_ipv4,
    ports_are_valid, wire_name)

cdef enum:
    # Each session has its own timeout, so a peer that gave up every one would hold a flow for ever.
    RETRIES_MAX = 8


cdef public Flow* flow_create(
    Pool* flows, Session* session, bint sending, uint64_t token, uint64_t label,
) noexcept nogil:
    cdef Flow* flow = <Flow*>pool_take(flows)
    if flow != NULL:
        flow.session = session
        flow.sending = sending
        flow.token = token
        flow.label = label
        memcpy(flow.peer_name, session.name, NAME_BYTES)
        session_add_flow(session, &flow.node, flow)
    return flow


cdef public void flow_connect(Flow* flow, ControlTx* control) noexcept nogil:
    cdef Session* session = control.session
    if flow.session == NULL:
        flow.session = session
        session_add_flow(session, &flow.node, flow)
    session_add_pending(session, 1)
    cdef Open* opening = <Open*>control_tx_append(control, FRAME_OPEN, flow.id, sizeof(Open), 0)
    if opening != NULL:
        opening.token = flow.token
        opening.label = flow.label


cdef public bint flow_take_retry(Flow* flow) noexcept nogil:
    flow.retries += 1
    return flow.retries <= RETRIES_MAX


cdef void leave_state(Flow* flow, FlowState state) noexcept nogil:
    check(flow.state < state, "a flow's state only advances")
    if flow.sending and flow.state == FLOW_CONNECTING:
        session_add_pending(flow.session, -1)
        core_call_soon(flow.session.core, flow.on_open)
    flow.state = state
    core_note_event(flow.session.core)


cdef public void flow_on_open(Flow* flow, uint64_t remote_id) noexcept nogil:
    flow.remote_id = remote_id
    leave_state(flow, FLOW_OPEN)


cdef public void flow_on_end(Flow* flow, const Fault* fault) noexcept nogil:
    flow.fault = fault[0]
    leave_state(flow, FLOW_ENDED)


cdef public void flow_send_close(
    ControlTx* control, uint64_t remote_id, int code, int64_t detail, const char* text,
) noexcept nogil:
    cdef size_t length = strlen(text)
    cdef Close* close = <Close*>control_tx_append(
        control, FRAME_CLOSE, remote_id, sizeof(Close) + length, 0)
    if close != NULL:
        close.detail = detail
        close.code = code
        memcpy(close + 1, text, length)


cdef public void flow_read_close(
    const Flow* flow, const Close* close, uint32_t text_bytes, Fault* fault,
) noexcept nogil:
    if close.code in (E_ABORTED, E_DEVICE):
        fault.code = close.code
        fault.detail = close.detail
        copy_printable(fault.text, FAULT_TEXT_BYTES, <const char*>(close + 1), text_bytes)
    elif close.code == E_REFUSED:
        fault_set(
            fault, E_REFUSED,
            "peer %s refused the flow: the listener that made the handle has been closed",
            flow.peer_name)
    else:
        fault_set(
            fault, E_CLOSED,
            "peer %s closed the flow; if it should not have finished yet, see its log",
            flow.peer_name)


cdef public int handle_check(const Core* core, const Handle* handle, Fault* fault) noexcept nogil:
    cdef char name[NAME_BYTES]
    cdef bint ipv4 = address_is_ipv4(&handle.address)
    if handle.magic != HANDLE_MAGIC or (
            handle.version == PROTOCOL_VERSION
            and not ports_are_valid(handle.ports, handle.striped)):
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
