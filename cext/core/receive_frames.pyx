from libc.string cimport memcpy, memset

from cext.core.pipe_events cimport pipes_on_frame
from cext.core.sending cimport schedule_backlog
from cext.core.teardown cimport flow_drop_payloads, flow_end_locally


cdef void on_open(State* state, Peer* peer, uint64_t remote_id, const Open* opening) noexcept nogil:
    cdef Listener* listener = <Listener*>pool_find(&state.listeners, opening.token)
    if listener == NULL or state.core.closing.code:
        flow_send_close(&peer.control_tx, remote_id, E_REFUSED, 0, "")
        return
    cdef Flow* flow = flow_create(&state.flows, &peer.session, False, opening.token, opening.label)
    if flow == NULL:
        session_fail_later(&peer.session, E_MEMORY)
        return
    flow_on_open(flow, remote_id)
    control_tx_append_number(&peer.control_tx, FRAME_ACCEPT, remote_id, flow.id)
    listener_add(&state.core, listener, flow, False)


cdef void on_accept(State* state, Peer* peer, Flow* flow, uint64_t remote_id) noexcept nogil:
    # If the flow has ended meanwhile, the peer can only now be told.
    cdef Route* lead = peer.lead
    if flow != NULL and peer_of(flow) == peer and flow.state == FLOW_CONNECTING:
        flow_on_open(flow, remote_id)
        # A pipe takes milliseconds to make, which the first message should not have to wait.
        # After a failure only chunks try again, or the failures would add up to a timeout.
        if (lead.pipes != NULL and lead.pipes.outgoing_used == 0 and lead.pipe_pool.failures == 0
                and not flow.carries_nothing and pipe_pool_has_room(lead.pipes, True)):
            pipe_open(lead.pipes)
    elif flow != NULL and flow.fault.code == E_ABORTED:
        flow_send_close(&peer.control_tx, remote_id, E_ABORTED, flow.fault.detail, flow.fault.text)
    else:
        flow_send_close(&peer.control_tx, remote_id, E_CLOSED, 0, "")


cdef void on_close(State* state, Peer* peer, Flow* flow, const Frame* frame) noexcept nogil:
    cdef Fault fault
    flow_read_close(flow, <const Close*>(frame + 1), frame.length - sizeof(Close), &fault)
    if flow.sending:
        flow_drop_payloads(state, <SendFlow*>flow)
        send_queue_on_close(&peer.send_queue, <SendFlow*>flow)
    flow_end_locally(state, flow, &fault)
    core_call_soon(&state.core, flow.on_close)


cdef inline void on_cts(State* state, Peer* peer, Flow* flow, const Frame* frame) noexcept nogil:
    cdef uint64_t backlog = peer.send_queue.backlog
    cdef Cts cts
    memset(&cts, 0, sizeof(cts))
    memcpy(&cts, frame + 1, frame.length)
    send_queue_on_cts(&peer.send_queue, <SendFlow*>flow, &cts, frame.priority)
    schedule_backlog(&state.core, peer, backlog)


cdef void apply_frame(State* state, Route* route, const Frame* frame) noexcept nogil:
    cdef Peer* peer = route.peer
    cdef const void* body = frame + 1
    cdef uint64_t number = 0
    if frame.kind != FRAME_CTS:
        next_ack_on_awaited_frame(&route.ack)
    if frame_holds_number(frame.kind):
        memcpy(&number, body, sizeof(number))
    cdef Flow* flow = <Flow*>pool_find(&state.flows, frame.target)
    if FRAME_OFFER <= frame.kind <= FRAME_FENCED:
        pipes_on_frame(state, peer, frame, number)
    elif frame.kind == FRAME_OPEN:
        on_open(state, peer, frame.target, <const Open*>body)
    elif frame.kind == FRAME_ACCEPT:
        on_accept(state, peer, flow, number)
    elif flow == NULL or peer_of(flow) != peer:
        pass        # the frame crossed our Close on the way
    elif frame.kind == FRAME_CLOSE:
        on_close(state, peer, flow, frame)
    elif flow.state == FLOW_CONNECTING:
        session_fail_later(&peer.session, E_PROTOCOL)       # Accept comes before any other frame
    elif frame.kind == FRAME_CTS and flow.sending:
        on_cts(state, peer, flow, frame)
    elif frame.kind == FRAME_DROPPED and flow.sending:
        send_queue_on_dropped(&peer.send_queue, <SendFlow*>flow, number)
    elif frame.kind == FRAME_CANCEL and flow.sending:
        send_queue_on_cancel(&peer.send_queue, <SendFlow*>flow, number)
    elif frame.kind == FRAME_EAGER and not flow.sending:
        recv_queue_on_eager(
            &peer.recv_queue, <RecvFlow*>flow, <const Eager*>body, frame.length - sizeof(Eager))
    elif frame.kind == FRAME_OVERSIZE and not flow.sending:
        recv_queue_on_oversize(&peer.recv_queue, <const Oversize*>body)
    elif frame.kind == FRAME_CANCELLED and not flow.sending:
        recv_queue_on_cancelled(&peer.recv_queue, number)
    else:
        session_fail_later(&peer.session, E_PROTOCOL)


cdef public bint receive_segment(
    State* state, Route* route, uint32_t index, const char* segment, uint32_t length,
) noexcept nogil:
    cdef Peer* peer = route.peer
    cdef const EarlySegment* early
    cdef uint32_t offset
    if not control_rx_is_valid(&peer.control_rx, index, segment, length):
        state.counters.packets_malformed += 1
        return False
    if index != peer.control_rx.applied:
        return control_rx_hold(&peer.control_rx, index, segment, length)
    while True:
        offset = sizeof(index)
        while offset < length and not peer.session.failure:
            apply_frame(state, route, <const Frame*>(segment + offset))
            offset += sizeof(Frame) + (<const Frame*>(segment + offset)).length
        early = control_rx_advance(&peer.control_rx)
        if early == NULL:
            return True
        segment = <const char*>&early.bytes[0]
        length = early.length
