# Implements pipe_api.pxd: what a wire with pipes reports to the core.

from cext.core.pipe_events cimport pipes_back_off, pipes_grow
from cext.core.state cimport *
from cext.core.teardown cimport flow_end, peer_fail


cdef public bint core_has_qp_commands(const Core* core) noexcept nogil:
    return (<const State*>core).pipes.commands.first != NULL


cdef public bint core_next_qp_command(Core* core, QpCommand* command) noexcept nogil:
    return pipes_next_command(&(<State*>core).pipes, command)


cdef inline Peer* owner_of(const Pipe* pipe) noexcept nogil:
    return <Peer*>pipe.peer.due.session


cdef void start_using(State* state, Peer* peer, Pipe* pipe) noexcept nogil:
    if peer.pipes.ready == 0 and send_queue_lacks_credit(&peer.send_queue):
        schedule_probes(&peer.due, 1)       # declares the demand that waited for a pipe
    pipe_on_connected(pipe)
    pipe_pool_on_connected(&peer.pipe_pool)
    if pipe_pool_may_grow(&peer.pipe_pool, peer.pipes):
        pipes_grow(state, peer)


cdef public void core_qp_command_done(
    Core* core, uint64_t pipe_id, void* qp, const QpInfo* local, const char* error,
) noexcept nogil:
    cdef State* state = <State*>core
    cdef Pipe* pipe = pipes_find(&state.pipes, pipe_id)
    if pipe == NULL or pipe.command == 0 or pipe.command_node.owner != NULL:
        return
    cdef int kind = pipe.command
    cdef bint closing = pipe.state == PIPE_CLOSING
    cdef bint had_ticket = pipe.dma_ticket != 0
    pipe_on_command_done(&state.pipes, pipe, qp, error)
    if closing:
        if kind == QP_DESTROY and had_ticket:
            requests_on_quiesced(&state.requests, pipes_quiesced(&state.pipes))
    elif error != NULL:
        if pipe.outgoing:
            pipes_back_off(state, owner_of(pipe), False)
        pipe_close(&state.pipes, pipe)
    elif kind == QP_CONNECT:
        start_using(state, owner_of(pipe), pipe)
    else:
        pipe_announce(pipe, local)


cdef inline void on_landed(Peer* peer, Pipe* pipe) noexcept nogil:
    # A written chunk is in its buffer by now, so its send need not wait for the peer's software.
    cdef Sent* sent = <Sent*>list_first(&pipe.unreleased)
    cdef bint placed
    while sent != NULL and sent.ordinal < pipe.chunks - pipe.queued:
        placed = sent.chunk.request != NULL and sent.chunk.request.cts.memory != MEMORY_PLAIN
        if placed:
            send_queue_on_ack(&peer.send_queue, &sent.chunk)
        recovery_on_landed(&peer.recovery, sent, placed)
        sent = <Sent*>list_first(&pipe.unreleased)
    if peer.send_queue.confirming.first != NULL and not control_rx_awaits_close(&peer.control_rx):
        send_queue_confirm(&peer.send_queue)
    if peer.window.limited:
        schedule_data(&peer.due)


cdef public void core_pipe_released(Core* core, uint64_t pipe_id, uint32_t chunks) noexcept nogil:
    cdef Pipes* pipes = &(<State*>core).pipes
    cdef Pipe* pipe = pipes_find(pipes, pipe_id)
    if pipe == NULL or pipe.queued == 0:    # destroying its QP released chunks that never landed
        return
    pipe_release(pipes, pipe, min(chunks, pipe.queued))
    if pipe.peer != NULL and not owner_of(pipe).session.failure:
        on_landed(owner_of(pipe), pipe)


cdef public void core_pipe_broke(Core* core, uint64_t pipe_id) noexcept nogil:
    cdef Pipes* pipes = &(<State*>core).pipes
    if pipes_find(pipes, pipe_id) != NULL:
        pipe_fence(pipes, pipes_find(pipes, pipe_id))


cdef public void core_pipes_broke(Core* core) noexcept nogil:
    cdef Pipes* pipes = &(<State*>core).pipes
    cdef uint32_t slot
    for slot in range(pipes.records.slots):
        if pool_at(&pipes.records, slot) != NULL:
            pipe_fence(pipes, <Pipe*>pool_at(&pipes.records, slot))


cdef public void core_pipe_refused(
    Core* core, uint64_t pipe_id, uint32_t preceding, const char* why,
) noexcept nogil:
    cdef State* state = <State*>core
    cdef Pipe* pipe = pipes_find(&state.pipes, pipe_id)
    cdef Fault fault
    if pipe == NULL or pipe.peer == NULL:
        return
    cdef Peer* peer = owner_of(pipe)
    cdef uint64_t ordinal = pipe.chunks - pipe.queued + preceding
    cdef Sent* sent = <Sent*>list_first(&peer.recovery.chunks)
    while sent != NULL and (sent.pipe != pipe_id or sent.ordinal != ordinal):
        sent = <Sent*>list_next(&sent.node)
    pipe_fence(&state.pipes, pipe)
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
    return (<const State*>core).pipes.dma_tickets
