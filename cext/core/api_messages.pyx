# Implements the sends and receives of api.pxd.

from cext.core.carrier cimport carrier_set_mailbox
from cext.core.deadlines cimport deadlines_update
from cext.core.sending cimport next_stripe, schedule_backlog
from cext.core.state cimport *
from cext.core.teardown cimport flow_cancel


cdef inline void expect_replies(State* state, Peer* peer, uint32_t requests) noexcept nogil:
    # A peer is probed only while something is pending, so start that with its first requests.
    cdef Route* route = next_stripe(peer, NULL) if peer.session.pending == requests else NULL
    while route != NULL:
        if not route.liveness.waiting:
            liveness_postpone_probe(&route.liveness, state.core.now_ns)
        deadlines_update(state, route)
        route = next_stripe(peer, route)


cdef inline void expect_chunks(Route* route, uint64_t posted_credits) noexcept nogil:
    cdef Port* port = route.port
    if port.budget.idle and route.delay.base_rtt_ns != 0:
        budget_on_peer(&port.budget, &route.delay)
    credit_set_posted(&port.credit, &route.grants, posted_credits != 0)


cdef void speculate_on_stripes(Peer* peer) noexcept nogil:
    # The CTS brings speculative credit only for the lead route, so the others need a packet too.
    cdef Route* route = next_stripe(peer, NULL)
    while route != NULL:
        if route != peer.lead and route.grants.granted == route.grants.received:
            expect_chunks(route, peer.recv_queue.posted_credits)
            schedule_ack(&route.due)
        route = next_stripe(peer, route)


cdef inline bint all_on_host(const Buffer* buffers, int count) noexcept nogil:
    while count != 0 and buffers[count - 1].memory != MEMORY_DEVICE:
        count -= 1
    return count == 0


cdef public int core_send(
    Core* core, Flow* flow, const Buffer* buffer, Request** request, Fault* fault,
) noexcept nogil:
    cdef State* state = <State*>core
    if not flow.sending:
        return fault_set(
            fault, E_USAGE, "this flow only receives; connect another one to send to its peer")
    if request_create(&state.requests, flow, buffer, 1, request, fault):
        return fault.code
    cdef Peer* peer = peer_of(flow)
    cdef uint64_t backlog = peer.send_queue.backlog
    expect_replies(state, peer, 1)
    send_queue_submit(&peer.send_queue, request[0])
    schedule_backlog(core, peer, backlog)
    return OK


cdef public void core_send_ready(
    Core* core, Request* request, uint64_t unready_bytes,
) noexcept nogil:
    if not request_is_live(request):
        return
    cdef Peer* peer = peer_of(request.flow)
    cdef uint64_t backlog = peer.send_queue.backlog
    send_queue_on_ready(&peer.send_queue, request, unready_bytes)
    schedule_backlog(core, peer, backlog)


cdef public int core_recv(
    Core* core, Flow* flow, const Buffer* buffers, int count, Request** request, Fault* fault,
) noexcept nogil:
    cdef State* state = <State*>core
    if flow.sending:
        return fault_set(
            fault, E_USAGE, "this flow only sends; accept another one to receive from its peer")
    if request_create(&state.requests, flow, buffers, count, request, fault):
        return fault.code
    cdef Peer* peer = peer_of(flow)
    expect_replies(state, peer, count)
    recv_queue_post(&peer.recv_queue, request[0])
    if peer.by_mailbox:
        if all_on_host(buffers, count):
            return OK
        carrier_set_mailbox(state, peer, False)
    expect_chunks(peer.lead, peer.recv_queue.posted_credits)
    if peer.pairs.striping and peer.recv_queue.posted_credits > peer.session.chunk_credits:
        speculate_on_stripes(peer)
    return OK


cdef public void core_release(Core* core, Request* request) noexcept nogil:
    cdef State* state = <State*>core
    if not request.done:
        flow_cancel(state, request.flow, "ended because one of its requests was abandoned")
    request_free(&state.requests, &state.flows, request)


cdef public uint64_t core_deregister(Core* core, void* region) noexcept nogil:
    cdef State* state = <State*>core
    cdef Request* request
    cdef uint32_t slot
    cdef uint64_t dma_ticket = 0
    # Flows can far outnumber requests, so look through the requests.
    for slot in range(state.requests.records.slots):
        request = <Request*>pool_at(&state.requests.records, slot)
        if request == NULL or request.buffer.region != region:
            continue
        if request_is_live(request):
            flow_cancel(state, request.flow, "ended because memory in use was deregistered")
        dma_ticket = max(dma_ticket, request.flow.dma_ticket)
    return dma_ticket


cdef public bint core_cancel_send(Core* core, Request* request) noexcept nogil:
    return request_is_live(request) and send_queue_cancel(
        &peer_of(request.flow).send_queue, request)


cdef public void core_cancel_recv(Core* core, Request* request) noexcept nogil:
    if request_is_live(request):
        recv_queue_cancel(&peer_of(request.flow).recv_queue, request)


cdef public void core_move_send(Request* request, char* data) noexcept nogil:
    send_move(request, data)
    if request_is_live(request) and peer_of(request.flow).mailbox != NULL:
        mailbox_on_moved(peer_of(request.flow).mailbox, request)
