# Implements pipe_api.pxd: what a wire with pipes reports to the core.

from cext.core.failover cimport failover_hand_over
from cext.core.pipe_events cimport pipes_back_off, pipes_grow
from cext.core.state cimport *
from cext.core.teardown cimport flow_end, peer_fail


cdef public bint core_has_qp_commands(const Core* core, uint32_t port) noexcept nogil:
    return (<const State*>core).ports[port].pipes.commands.first != NULL


cdef public bint core_next_qp_command(Core* core, uint32_t port, QpCommand* command) noexcept nogil:
    return core_has_qp_commands(core, port) and pipes_next_command(
        &(<State*>core).ports[port].pipes, command)


cdef inline Pipe* find(Core* core, uint64_t pipe_id) noexcept nogil:
    return <Pipe*>pool_find(&(<State*>core).pipes, pipe_id)


cdef void start_using(State* state, Route* route, Pipe* pipe) noexcept nogil:
    if route.pipes.ready == 0 and allowance_is_short(&route.allowance):
        schedule_probes(&route.due, 1)      # declares the demand that waited for a pipe
    pipe_on_connected(pipe)
    pipe_pool_on_connected(&route.pipe_pool)
    if pipe_pool_may_grow(&route.pipe_pool, route.pipes):
        pipes_grow(state, route)


cdef public void core_qp_command_done(
    Core* core, uint64_t pipe_id, void* qp, const QpInfo* local, const char* error,
) noexcept nogil:
    cdef State* state = <State*>core
    cdef Pipe* pipe = find(core, pipe_id)
    if pipe == NULL or pipe.command == 0 or pipe.command_node.owner != NULL:
        return
    cdef int kind = pipe.command
    cdef bint closing = pipe.state == PIPE_CLOSING
    cdef bint had_ticket = pipe.dma_ticket != 0
    cdef Route* route = route_of(pipe) if pipe.route != NULL else NULL
    pipe_on_command_done(pipe.all, pipe, qp, error)
    if closing:
        if kind == QP_DESTROY and had_ticket:
            requests_on_quiesced(&state.requests, dma_quiesced(&state.dma))
        if route != NULL:
            failover_hand_over(state, route)
    elif error != NULL:
        if pipe.outgoing:
            pipes_back_off(state, route, False)
        pipe_close(pipe.all, pipe)
    elif kind == QP_CONNECT:
        start_using(state, route, pipe)
    else:
        pipe_announce(pipe, local)


cdef inline void on_landed(Route* route, Pipe* pipe) noexcept nogil:
    # A written chunk is in its buffer by now, so its send need not wait for the peer's software.
    cdef Peer* peer = route.peer
    cdef Sent* sent = <Sent*>list_first(&pipe.unreleased)
    cdef bint placed
    while sent != NULL and sent.ordinal < pipe.chunks - pipe.queued:
        placed = sent.chunk.request != NULL and sent.chunk.request.cts.memory != MEMORY_PLAIN
        if placed:
            send_queue_on_ack(&peer.send_queue, &sent.chunk)
        recovery_on_landed(&route.recovery, sent, placed)
        sent = <Sent*>list_first(&pipe.unreleased)
    if peer.send_queue.confirming.first != NULL and not control_rx_awaits_close(&peer.control_rx):
        send_queue_confirm(&peer.send_queue)
    if route.window.limited:
        schedule_data(&route.due)


cdef public void core_pipe_released(Core* core, uint64_t pipe_id, uint32_t chunks) noexcept nogil:
    cdef Pipe* pipe = find(core, pipe_id)
    if pipe == NULL or pipe.queued == 0:    # destroying its QP released chunks that never landed
        return
    pipe_release(pipe.all, pipe, min(chunks, pipe.queued))
    if pipe.route != NULL and not route_of(pipe).peer.session.failure:
        on_landed(route_of(pipe), pipe)


cdef public void core_pipe_broke(Core* core, uint64_t pipe_id) noexcept nogil:
    cdef Pipe* pipe = find(core, pipe_id)
    if pipe != NULL:
        pipe_fence(pipe.all, pipe)


cdef public void core_pipes_broke(Core* core, uint32_t port) noexcept nogil:
    pipes_fence_all(&(<State*>core).ports[port].pipes)


cdef public void core_port_died(Core* core, uint32_t port) noexcept nogil:
    pipes_repeat_commands(&(<State*>core).ports[port].pipes)
    core_pipes_broke(core, port)


cdef public void core_pipe_refused(
    Core* core, uint64_t pipe_id, uint32_t preceding, const char* why,
) noexcept nogil:
    cdef State* state = <State*>core
    cdef Pipe* pipe = find(core, pipe_id)
    cdef Fault fault
    if pipe == NULL or pipe.route == NULL:
        return
    cdef Peer* peer = route_of(pipe).peer
    cdef uint64_t ordinal = pipe.chunks - pipe.queued + preceding
    cdef Sent* sent = <Sent*>list_first(&route_of(pipe).recovery.chunks)
    while sent != NULL and (sent.pipe != pipe_id or sent.ordinal != ordinal):
        sent = <Sent*>list_next(&sent.node)
    pipe_fence(pipe.all, pipe)
    if sent == NULL or not sent_on_refused(sent, core.tuning.pipes.refusals_max):
        return
    if sent.chunk.request != NULL:
        fault_set(
            &fault, E_DEVICE, "peer %s (seen from %s) %s", peer.session.name, core.config.name, why)
        flow_end(state, sent.chunk.request.flow, &fault)
    else:
        # Not even a bare header gets through, and later chunks cannot be acknowledged without it.
        peer_fail(state, peer, E_DEVICE, why)


cdef public bint core_dma_pending(const Core* core, uint64_t ticket) noexcept nogil:
    return ticket > (<const State*>core).requests.quiesced


cdef public uint64_t core_dma_ticket(const Core* core) noexcept nogil:
    return (<const State*>core).dma.issued
