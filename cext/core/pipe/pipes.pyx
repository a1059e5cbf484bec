from libc.string cimport memcpy

from cext.base.check cimport check
from cext.base.fault cimport E_MEMORY, copy_printable
from cext.base.list cimport list_pop, list_remove
from cext.base.pool cimport pool_give, pool_take
from cext.base.rare cimport Rare
from cext.base.rng cimport random_below
from cext.core.conn.control_tx cimport control_tx_append, control_tx_append_number
from cext.core.conn.schedule cimport schedule_data
from cext.core.conn.session cimport session_fail_later
from cext.core.loss.recovery cimport recovery_on_fenced, sent_leave_pipe, sent_on_piped
from cext.core.packet cimport (
    FIRST_PIPE_PATH, FRAME_FENCE, FRAME_FENCED, FRAME_JOIN, FRAME_OFFER, PORTS_MAX)
from cext.core.path.paths cimport paths_on_fence
from cext.core.path.weights cimport weights_init, weights_on_new_pipe
from cext.core.pipe.commands cimport FLOW_LABEL_MAX, QP_ACCEPT, QP_CONNECT, QP_CREATE, QP_DESTROY


cdef public void pipes_init(
    Pipes* pipes, Core* core, Pool* records, DmaTickets* dma,
) noexcept nogil:
    pipes.core = core
    pipes.records = records
    pipes.dma = dma


cdef public void route_pipes_init(
    RoutePipes* route, Pipes* pipes, Due* due, Recovery* recovery,
) noexcept nogil:
    cdef double room = pipes.core.config.pipe_chunks * pipes.core.tuning.pipes.peer_room_share
    route.all = pipes
    route.due = due
    route.recovery = recovery
    weights_init(&route.weights, recovery.paths, recovery.window)
    route.queued_max = <uint32_t>room + (<uint32_t>room < room)


cdef inline Pipe** pipe_array(RoutePipes* route, bint outgoing) noexcept nogil:
    if outgoing:
        return route.outgoing
    return route.incoming


cdef inline uint32_t bit(const Pipe* pipe) noexcept nogil:
    return 1u << pipe.index


# ---- Making

cdef inline void queue_command(Pipes* pipes, Pipe* pipe, int kind) noexcept nogil:
    check(pipe.command == 0, "a pipe has one command at a time")
    pipe.command = kind
    list_append(&pipes.commands, &pipe.command_node, pipe)


cdef public bint pipes_next_command(Pipes* pipes, QpCommand* command) noexcept nogil:
    cdef Pipe* pipe = <Pipe*>list_pop(&pipes.commands)
    if pipe != NULL:
        command[0] = QpCommand(
            pipe.command, pipe.id, pipe.qp, pipe.address, pipe.remote, pipe.flow_label,
            pipe.route != NULL and pipe.route.count[pipe.outgoing] == 1)
    return pipe != NULL


cdef Pipe* create(RoutePipes* route, bint outgoing, uint32_t index) noexcept nogil:
    cdef Pipes* pipes = route.all
    check(pipes.count[outgoing] < pipes.core.config.pipes_total, "the number of QPs is bounded")
    cdef Pipe* pipe = <Pipe*>pool_take(pipes.records)
    if pipe == NULL:
        session_fail_later(route.due.session, E_MEMORY)
        return NULL
    pipe.route = route
    pipe.all = pipes
    pipe.address = route.due.ends.address
    pipe.outgoing = outgoing
    pipe.index = index
    pipe_array(route, outgoing)[index] = pipe
    pipes.shared[outgoing] += route.count[outgoing] != 0
    route.count[outgoing] += 1
    pipes.count[outgoing] += 1
    queue_command(pipes, pipe, QP_CREATE if outgoing else QP_ACCEPT)
    return pipe


cdef public void pipe_open(RoutePipes* route) noexcept nogil:
    check(route.outgoing_used < PIPES_MAX, "a peer has a place for each of its pipes")
    cdef uint32_t index = 0
    while route.outgoing[index] != NULL:
        index += 1
    route.outgoing_used += 1
    cdef Pipe* pipe = create(route, True, index)
    if pipe != NULL:
        pipe.flow_label = 1 + random_below(route.all.core.rng, FLOW_LABEL_MAX)
        route.opened_count += 1


cdef public void pipe_accept(
    RoutePipes* route, uint64_t remote_id, const Offer* offer,
) noexcept nogil:
    cdef Pipe* pipe = create(route, False, offer.index)
    if pipe != NULL:
        pipe.remote_id = remote_id
        pipe.remote = offer.qp
        pipe.flow_label = offer.flow_label


cdef public void pipe_on_command_done(
    Pipes* pipes, Pipe* pipe, void* qp, const char* error,
) noexcept nogil:
    cdef int kind = pipe.command
    pipe.command = 0
    if kind == QP_DESTROY:
        pipe.qp = NULL
        pipe_release(pipes, pipe, pipe.queued)
        list_remove(&pipes.dma.pending, &pipe.dma_node)
        finish_close(pipes, pipe)
        return
    if error != NULL:
        copy_printable(pipes.error, PIPE_ERROR_BYTES, error, PIPE_ERROR_BYTES)
    elif kind != QP_CONNECT:
        pipe.qp = qp
    if pipe.state == PIPE_CLOSING:
        queue_qp_destroy(pipes, pipe)


cdef public void pipe_announce(Pipe* pipe, const QpInfo* local) noexcept nogil:
    cdef uint32_t pair = pipe.route.due.ends.pair
    cdef Offer offer = Offer(
        local[0], pipe.flow_label, pair // PORTS_MAX, pair % PORTS_MAX, pipe.index)
    cdef uint32_t length = sizeof(Offer) if pipe.outgoing else sizeof(QpInfo)
    cdef void* body = control_tx_append(
        pipe.route.recovery.control, FRAME_OFFER if pipe.outgoing else FRAME_JOIN,
        pipe.id if pipe.outgoing else pipe.remote_id, length, 0)
    if body != NULL:
        memcpy(body, &offer, length)
    pipe.state = PIPE_OFFERED if pipe.outgoing else PIPE_READY
    pipe.used_ns = pipe.route.all.core.now_ns


cdef public void pipe_on_join(Pipe* pipe, const QpInfo* remote) noexcept nogil:
    if pipe.state == PIPE_OFFERED:
        pipe.remote = remote[0]
        pipe.state = PIPE_CONNECTING
        queue_command(pipe.route.all, pipe, QP_CONNECT)


cdef public void pipe_on_connected(Pipe* pipe) noexcept nogil:
    cdef RoutePipes* route = pipe.route
    pipe.state = PIPE_READY
    pipe.used_ns = route.all.core.now_ns
    route.ready |= bit(pipe)
    route.usable |= bit(pipe)
    route.idle |= bit(pipe)
    weights_on_new_pipe(&route.weights, pipe.index)
    schedule_data(route.due)


# ---- Carrying chunks

cdef inline void count_usage(RoutePipes* route, bint outgoing, uint32_t cost) noexcept nogil:
    cdef Usage* usage = &route.usage[outgoing]
    if usage.epoch != pipes_epoch(route.all, outgoing):
        usage[0] = Usage(pipes_usage(route, outgoing), pipes_epoch(route.all, outgoing))
    usage.credits += cost
    route.all.carried[outgoing] += cost


cdef public void* pipes_on_sent(RoutePipes* route, Sent* sent) noexcept nogil:
    cdef Pipe* pipe = route.outgoing[sent.path - FIRST_PIPE_PATH]
    cdef Pipes* pipes = route.all
    check(pipe != NULL and route.usable & bit(pipe), "a chunk goes by a pipe that has room")
    sent_on_piped(sent, pipe.id, pipe.chunks, &pipe.unreleased)
    count_usage(route, True, sent.chunk.credits)
    route.idle &= ~bit(pipe)
    pipe.chunks += 1
    pipe.used_ns = sent.sent_ns
    pipe.queued += 1
    route.queued += 1
    pipes.queued += 1
    if pipe.queued == pipes.core.config.pipe_depth:
        route.usable &= ~bit(pipe)
    return pipe.qp


cdef public bint pipes_on_arrival(
    RoutePipes* route, uint64_t pipe_id, uint32_t cost,
) noexcept nogil:
    cdef Pipe* pipe = pipes_find(route.all, pipe_id)
    if pipe == NULL or pipe.route != route or pipe.outgoing:
        return False
    count_usage(route, False, cost)
    pipe.chunks += 1
    pipe.used_ns = route.all.core.now_ns
    return True


cdef Rare unblock(Pipes* pipes) noexcept nogil:
    while pipes.blocked.first != NULL:
        schedule_data(<Due*>list_pop(&pipes.blocked))


cdef public void pipe_release(Pipes* pipes, Pipe* pipe, uint32_t chunks) noexcept nogil:
    if chunks == 0:
        return
    check(chunks <= pipe.queued <= pipes.queued, "the total holds each pipe's chunks")
    pipe.queued -= chunks
    pipes.queued -= chunks
    if pipe.route != NULL:
        pipe.route.queued -= chunks
        if pipe.queued == 0:
            pipe.route.idle |= pipe.route.ready & bit(pipe)
        pipe.route.usable |= pipe.route.ready & bit(pipe)
    if pipes.blocked.first != NULL:
        unblock(pipes)


# ---- Closing

cdef void stop_using(Pipe* pipe) noexcept nogil:
    if pipe.outgoing and pipe.route != NULL:
        pipe.route.ready &= ~bit(pipe)
        pipe.route.usable &= ~bit(pipe)
        pipe.route.idle &= ~bit(pipe)


cdef void uncount(const Pipe* pipe) noexcept nogil:
    pipe.route.count[pipe.outgoing] -= 1
    pipe.route.all.shared[pipe.outgoing] -= pipe.route.count[pipe.outgoing] != 0


cdef void finish_close(Pipes* pipes, Pipe* pipe) noexcept nogil:
    # This ends a fence. Once its QP is destroyed, the receiver sends FENCED with its count. Once
    # the sender has that too, it marks the other chunks as lost, so that they go again.
    cdef RoutePipes* route = pipe.route
    if pipe.command != 0 or (pipe.outgoing and route != NULL and not pipe.fenced):
        return
    check(pipe.qp == NULL and pipe.queued == 0, "a pipe's QP is destroyed before the fence ends")
    while pipe.unreleased.first != NULL:
        sent_leave_pipe(<Sent*>list_first(&pipe.unreleased))
    if route != NULL:
        pipe_array(route, pipe.outgoing)[pipe.index] = NULL
        if pipe.outgoing:
            route.outgoing_used -= 1
            recovery_on_fenced(route.recovery, pipe.id, pipe.landed)
            schedule_data(route.due)
        else:
            control_tx_append_number(
                route.recovery.control, FRAME_FENCED, pipe.remote_id, pipe.chunks)
    pool_give(pipes.records, pipe)


cdef void queue_qp_destroy(Pipes* pipes, Pipe* pipe) noexcept nogil:
    pipes.count[pipe.outgoing] -= 1
    if pipe.qp != NULL:
        queue_command(pipes, pipe, QP_DESTROY)
    else:
        finish_close(pipes, pipe)


cdef public void pipe_close(Pipes* pipes, Pipe* pipe) noexcept nogil:
    if pipe.state == PIPE_CLOSING:
        return
    pipe.fenced = pipe.fenced or pipe.state == PIPE_CREATING
    pipe.state = PIPE_CLOSING
    stop_using(pipe)
    if pipe.route != NULL:
        uncount(pipe)
        if pipe.outgoing and not pipe.fenced:
            control_tx_append(pipe.route.recovery.control, FRAME_FENCE, pipe.id, 0, 0)
    if pipe.command_node.owner != NULL:
        list_remove(&pipes.commands, &pipe.command_node)
        pipe.command = 0
    if pipe.command == 0:       # otherwise the QP is destroyed when the wire reports that command
        queue_qp_destroy(pipes, pipe)


cdef public void pipe_on_fenced(Pipe* pipe, uint64_t landed) noexcept nogil:
    pipe.landed = landed
    pipe.fenced = True
    if pipe.state == PIPE_CLOSING:
        finish_close(pipe.route.all, pipe)


cdef public void pipe_fence(Pipes* pipes, Pipe* pipe) noexcept nogil:
    if pipe.state != PIPE_CLOSING and pipe.outgoing:
        pipe.route.fenced_count += 1
        paths_on_fence(pipe.route.recovery.paths, FIRST_PIPE_PATH + pipe.index)
    pipe_close(pipes, pipe)


cdef public void pipe_on_stall(Pipes* pipes, Pipe* pipe) noexcept nogil:
    if pipes.core.config.use_fence:
        pipe_fence(pipes, pipe)
    else:       # tests resend without a fence, to show the corruption that follows
        stop_using(pipe)
        recovery_on_fenced(pipe.route.recovery, pipe.id, pipe.chunks - pipe.queued)


cdef public void pipe_evict(Pipes* pipes, Pipe* pipe) noexcept nogil:
    pipe.route.evicted_count += 1
    pipe_close(pipes, pipe)


cdef public uint64_t pipe_quiesce(Pipes* pipes, Pipe* pipe) noexcept nogil:
    if pipe.qp != NULL and pipe.dma_ticket == 0:
        pipes.dma.issued += 1
        pipe.dma_ticket = pipes.dma.issued
        list_append(&pipes.dma.pending, &pipe.dma_node, pipe)
    cdef uint64_t ticket = pipe.dma_ticket if pipe.qp != NULL else 0
    pipe_close(pipes, pipe)
    return ticket


cdef public void route_pipes_destroy(RoutePipes* route) noexcept nogil:
    cdef Pipe* pipe
    cdef int i
    list_remove(&route.all.blocked, &route.blocked)
    for i in range(2 * PIPES_MAX):
        pipe = pipe_array(route, i & 1)[i >> 1]
        if pipe == NULL:
            continue
        if pipe.state != PIPE_CLOSING:
            uncount(pipe)
        pipe.route = NULL
        if pipe.state == PIPE_CLOSING:
            finish_close(route.all, pipe)
        else:
            pipe_close(route.all, pipe)


cdef public void pipes_fence_all(Pipes* pipes) noexcept nogil:
    cdef uint32_t slot
    for slot in range(pipes.records.slots):
        if pipe_at(pipes, slot) != NULL:
            pipe_fence(pipes, pipe_at(pipes, slot))


cdef public void pipes_repeat_commands(Pipes* pipes) noexcept nogil:
    cdef Pipe* pipe
    cdef uint32_t slot
    for slot in range(pipes.records.slots):
        pipe = pipe_at(pipes, slot)
        if pipe != NULL and pipe.command != 0 and pipe.command_node.owner == NULL:
            list_append(&pipes.commands, &pipe.command_node, pipe)


cdef public void pipes_abandon(Pipes* pipes) noexcept nogil:
    cdef uint32_t slot
    for slot in range(pipes.records.slots):
        if pipe_at(pipes, slot) != NULL:
            pool_give(pipes.records, pipe_at(pipes, slot))
    pipes.commands = pipes.dma.pending = List(NULL, NULL)
