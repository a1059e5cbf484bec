from cext.core.routes cimport routes_destroy
from cext.core.sending cimport next_stripe


cdef void drop_payloads(Route* route, Flow* flow) noexcept nogil:
    cdef Sent* sent = <Sent*>list_first(&route.recovery.chunks)
    cdef const Request* request
    cdef Pipe* pipe
    while sent != NULL:
        request = sent.chunk.request
        if request != NULL and request.flow == flow:
            # The NIC would go on reading the memory, and deliver whatever is put there next.
            pipe = pipe_still_sending(&route.port.pipes, sent)
            if pipe != NULL and request.buffer.memory != MEMORY_PLAIN:
                flow_await_dma(flow, pipe_quiesce(pipe.all, pipe))
            sent_drop_payload(sent)
        sent = <Sent*>list_next(&sent.node)


cdef public void flow_drop_payloads(State* state, SendFlow* flow) noexcept nogil:
    cdef Route* route = peer_of(&flow.flow).routes
    if peer_of(&flow.flow).mailbox != NULL:
        mailbox_drop_payloads(peer_of(&flow.flow).mailbox, flow)
    while route != NULL and (flow.matched.first != NULL or flow.awaiting.first != NULL):
        drop_payloads(route, &flow.flow)
        route = route.next


cdef void stop_writes(Flow* flow) noexcept nogil:
    # Closes the incoming pipes, which can write into the flow's buffers. One that is still being
    # made can stay, because the sender will hear of it only after it has heard of those buffers.
    cdef Route* route = peer_of(flow).routes
    cdef Pipe* pipe
    cdef int i
    while route != NULL:
        for i in range(PIPES_MAX):
            pipe = route.pipes.incoming[i]
            if pipe != NULL and pipe.state != PIPE_CREATING:
                flow_await_dma(flow, pipe_quiesce(pipe.all, pipe))
        route = route.next


cdef void declare_less_demand(Peer* peer) noexcept nogil:
    cdef Route* route = next_stripe(peer, NULL)
    while route != NULL:
        allowance_on_backlog_cut(&route.allowance)
        schedule_probes(&route.due, 1)
        route = next_stripe(peer, route)


cdef public void flow_end_locally(State* state, Flow* flow, const Fault* fault) noexcept nogil:
    cdef Peer* peer = peer_of(flow)
    flow_on_end(flow, fault)
    if flow.sending:
        flow_drop_payloads(state, <SendFlow*>flow)
        if send_queue_end_flow(&peer.send_queue, <SendFlow*>flow):
            declare_less_demand(peer)
    else:
        if recv_flow_is_writable(<RecvFlow*>flow):
            stop_writes(flow)
        recv_queue_end_flow(&peer.recv_queue, <RecvFlow*>flow)
    flow_detach(flow)


cdef void tell_peer(Peer* peer, Flow* flow, const Fault* fault) noexcept nogil:
    if not flow.sending:
        recv_queue_send_dropped(&peer.recv_queue, <RecvFlow*>flow)
    if fault.code in (E_ABORTED, E_DEVICE, E_REFUSED):
        flow_send_close(&peer.control_tx, flow.remote_id, fault.code, fault.detail, fault.text)
    else:
        flow_send_close(&peer.control_tx, flow.remote_id, E_CLOSED, 0, "")
    if not flow.sending:
        control_tx_set_barrier(&peer.control_tx)


cdef public void flow_end(State* state, Flow* flow, const Fault* fault) noexcept nogil:
    if flow.state == FLOW_ENDED:
        return
    if flow.remote_id != 0:     # otherwise the peer is told when its acceptance arrives
        tell_peer(peer_of(flow), flow, fault)
    flow_end_locally(state, flow, fault)


cdef public void flow_cancel(State* state, Flow* flow, const char* why) noexcept nogil:
    cdef Fault fault
    fault_set(
        &fault, E_CANCELLED, "the flow %s %s was %s",
        <const char*>"to" if flow.sending else <const char*>"from", flow.peer_name, why)
    flow_end(state, flow, &fault)


cdef void keep_stats(State* state, const Peer* peer, int failure) noexcept nogil:
    # A job's last look at its counters should not race with the other ranks' exit.
    cdef PeerStats* stats = <PeerStats*>(
        pool_take(&state.former_peers) if state.former_peers.used < FORMER_PEERS_MAX
        else pool_at(&state.former_peers, state.former_count % FORMER_PEERS_MAX))
    if stats != NULL:
        core_peer_stats(&state.core, pool_slot(peer.session.id), stats)
        stats.failure = failure
        stats.pipes = 0
        state.former_count += 1


cdef void close_mailbox(State* state, Peer* peer) noexcept nogil:
    cdef Mailbox* mailbox = peer.mailbox
    list_remove(&state.newcomers, &peer.newcomer_node)
    if mailbox != NULL:
        state.peers_by_mailbox -= peer.by_mailbox
        unschedule_control(&mailbox.due)
        list_remove(&state.core.mailboxes, &mailbox.node)
        mailbox.ends.close(mailbox.ends.owner)
        pool_give(&state.mailbox_records, mailbox)


cdef public void peer_drop(State* state, Peer* peer, const Fault* fault) noexcept nogil:
    cdef int failure = fault.code if peer.session.flows.first != NULL else E_CLOSED
    while peer.session.flows.first != NULL:
        flow_end_locally(state, <Flow*>list_first(&peer.session.flows), fault)
    check(
        peer.send_queue.eager_bytes + peer.recv_queue.unexpected_bytes == 0
        and peer.send_queue.backlog + peer.recv_queue.posted_credits == 0,
        "a peer without flows has nothing queued")
    if not state.leaving:
        keep_stats(state, peer, failure)
    close_mailbox(state, peer)
    routes_destroy(state, peer)
    control_tx_destroy(&peer.control_tx)
    control_rx_destroy(&peer.control_rx)
    session_free(&peer.session)


cdef public void peer_fail(State* state, Peer* peer, int code, const char* why) noexcept nogil:
    cdef const Core* core = &state.core
    cdef const Session* session = &peer.session
    cdef Route* lead = peer.lead
    cdef const char* outage = core.outages[lead.port.index]
    cdef Fault fault
    if outage[0] != 0 and session.died_ns == 0:
        fault_set(
            &fault, E_DEVICE, "%s, so peer %s (seen from %s) %s", outage, session.name,
            core.config.name, why)
    else:
        fault_set(&fault, code, "peer %s (seen from %s) %s", session.name, core.config.name, why)
    state.counters.peers_failed += 1
    if session.established:
        resets_add(&lead.port.resets, &lead.ends.address, session.remote_id, 0)
    peer_drop(state, peer, &fault)
