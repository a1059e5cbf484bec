# The life of a pipe (pipe_api.pxd): making it, filling it, and fencing it.
#
# Software cannot filter a write that the NIC places, so a chunk never goes a second time until the
# receiver has destroyed the QP that it went by, and said how many chunks came through. That is a
# fence; it has nothing to do with IBV_SEND_FENCE. A pipe keeps its order, so the count tells
# exactly which chunks to send again.
#
#     sender:   create, OFFER ->            connect, chunks...  FENCE ->, destroy            resend
#     receiver:              accept, JOIN ->                            destroy, FENCED ->
#
# The receiver may fence or refuse a pipe unasked. When it drops a buffer, it fences every pipe that
# exists, and sends DROPPED before the JOIN of any later one. So no pipe can write to that buffer.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.base.list cimport List, ListNode, list_append, list_first
from cext.base.pool cimport Pool, pool_at, pool_find
from cext.core.conn.schedule cimport Due
from cext.core.context cimport Core
from cext.core.loss.recovery cimport Recovery, Sent
from cext.core.packet cimport PIPES_MAX, Address, Offer, QpInfo
from cext.core.path.weights cimport Weights, weights_choose_path
from cext.core.pipe.commands cimport QpCommand

cdef enum:
    PIPE_ERROR_BYTES = 192

cdef enum PipeState:
    PIPE_CREATING           # the wire is making this end's QP
    PIPE_OFFERED            # outgoing: waits for the peer to make the other
    PIPE_CONNECTING         # outgoing: the wire is connecting its QP to that one
    PIPE_READY
    PIPE_CLOSING            # until its QP is destroyed and, if outgoing, the peer has fenced it

cdef struct Pipe:
    uint64_t id
    Pipes* all              # those of its port
    RoutePipes* route       # NULL once the session is over
    PipeState state
    bint outgoing
    uint8_t index           # in its route's `outgoing` or `incoming`
    uint32_t flow_label
    uint64_t remote_id      # incoming: the sender's id for it
    Address address
    QpInfo remote
    void* qp                # the wire's state; NULL before the QP is made, and once it is destroyed
    int command             # the one that the wire has, or is about to get; or 0
    ListNode command_node   # in Pipes.commands
    uint64_t dma_ticket     # not 0 if its QP can touch memory that is being given back
    ListNode dma_node       # in DmaTickets.pending
    bint fenced             # outgoing: the peer's QP is gone, or was never made
    uint64_t chunks         # that went, or came, by it
    uint32_t queued         # those of them that the NIC has not finished with
    List unreleased         # their Sent records, less any that the peer has acknowledged
    uint64_t landed         # once it is fenced: those of them that the peer got
    int64_t used_ns

cdef struct DmaTickets:
    List pending            # pipes that have one, in the tickets' order
    uint64_t issued

cdef struct Pipes:
    # All of a port's pipes. An engine's ports share `records` and `dma`.
    Core* core
    Pool* records
    DmaTickets* dma
    List commands           # pipes with a command that the wire has not taken
    uint32_t count[2]       # incoming and outgoing QPs, until their destruction is commanded
    uint32_t shared[2]      # those that are not closing, less one for each route that has any
    uint64_t carried[2]     # credits that have come and gone by all of them
    uint32_t queued         # chunks that the NIC has not finished with
    List blocked            # the Due of each route that waits for the NIC to finish with a chunk
    char error[PIPE_ERROR_BYTES]    # why the wire last failed to make a QP

cdef struct Usage:
    # The credits that a route's pipes have carried lately in one direction. The count is halved as
    # the port's traffic goes by and not as time does, so a pause changes no route's share.
    uint64_t credits
    uint64_t epoch          # as of which it has been halved

cdef struct RoutePipes:
    Pipes* all
    Due* due
    Recovery* recovery
    Pipe* outgoing[PIPES_MAX]
    Pipe* incoming[PIPES_MAX]
    uint32_t count[2]       # incoming and outgoing pipes that are not closing
    Usage usage[2]
    Weights weights
    uint32_t outgoing_used  # entries of `outgoing`, closing pipes included
    uint32_t ready          # bit i: outgoing[i] is ready
    uint32_t usable         # bit i: outgoing[i] is ready, and has room for a chunk
    uint32_t idle           # bit i: outgoing[i] is ready, and has no chunk
    uint32_t queued         # chunks that the NIC has not finished with
    uint32_t queued_max
    ListNode blocked
    uint64_t opened_count, evicted_count
    uint64_t fenced_count   # pipes that stalled or broke

cdef extern void pipes_init(Pipes* pipes, Core* core, Pool* records, DmaTickets* dma) noexcept nogil
# Frees the port's pipes at once, when every port has died, and so touches no memory.
cdef extern void pipes_abandon(Pipes* pipes) noexcept nogil
# Fences all the port's pipes.
cdef extern void pipes_fence_all(Pipes* pipes) noexcept nogil
# Queues again the commands that the port's wire has taken, and will never report.
cdef extern void pipes_repeat_commands(Pipes* pipes) noexcept nogil
cdef extern bint pipes_next_command(Pipes* pipes, QpCommand* command) noexcept nogil
cdef extern void route_pipes_init(
    RoutePipes* route, Pipes* pipes, Due* due, Recovery* recovery) noexcept nogil
# Closes the pipes of a session that is over.
cdef extern void route_pipes_destroy(RoutePipes* route) noexcept nogil

cdef extern void pipe_open(RoutePipes* route) noexcept nogil
cdef extern void pipe_accept(
    RoutePipes* route, uint64_t remote_id, const Offer* offer) noexcept nogil
# Takes the wire's report of a command. `qp` is NULL unless one was made, and `error` unless the
# command failed. A pipe that was closing may be freed. For any other, the caller then calls
# pipe_announce, pipe_on_connected or pipe_close.
cdef extern void pipe_on_command_done(
    Pipes* pipes, Pipe* pipe, void* qp, const char* error) noexcept nogil
# Tells the peer of a QP that has just been made.
cdef extern void pipe_announce(Pipe* pipe, const QpInfo* local) noexcept nogil
cdef extern void pipe_on_connected(Pipe* pipe) noexcept nogil
# Starts to close a pipe, which may free it at once.
cdef extern void pipe_close(Pipes* pipes, Pipe* pipe) noexcept nogil
cdef extern void pipe_on_join(Pipe* pipe, const QpInfo* remote) noexcept nogil
# The peer has destroyed its QP, which had got so many chunks. A closing pipe may be freed.
cdef extern void pipe_on_fenced(Pipe* pipe, uint64_t landed) noexcept nogil

# Closes a pipe that has broken or stalled, so that its chunks go again by others.
cdef extern void pipe_fence(Pipes* pipes, Pipe* pipe) noexcept nogil
# Fences a pipe whose chunks are overdue.
cdef extern void pipe_on_stall(Pipes* pipes, Pipe* pipe) noexcept nogil
# Closes a pipe to make room for another.
cdef extern void pipe_evict(Pipes* pipes, Pipe* pipe) noexcept nogil
# Closes a pipe that can touch memory which is being given back. Returns a DMA ticket, or 0.
cdef extern uint64_t pipe_quiesce(Pipes* pipes, Pipe* pipe) noexcept nogil

# Puts the chunk in the pipe of its path, and returns the wire's state for that pipe's QP.
cdef extern void* pipes_on_sent(RoutePipes* route, Sent* sent) noexcept nogil
# Counts a chunk that came by a pipe. False if it must be ignored.
cdef extern bint pipes_on_arrival(
    RoutePipes* route, uint64_t pipe_id, uint32_t cost) noexcept nogil
# The NIC has finished with this many more of the pipe's chunks.
cdef extern void pipe_release(Pipes* pipes, Pipe* pipe, uint32_t chunks) noexcept nogil


cdef inline Pipe* pipes_find(const Pipes* pipes, uint64_t pipe_id) noexcept nogil:
    return <Pipe*>pool_find(pipes.records, pipe_id)


cdef inline Pipe* pipe_at(const Pipes* pipes, uint32_t slot) noexcept nogil:
    # NULL unless the slot, which is below pipes.records.slots, holds a pipe of this port.
    cdef Pipe* pipe = <Pipe*>pool_at(pipes.records, slot)
    return pipe if pipe != NULL and pipe.all == pipes else NULL


cdef inline Pipe* pipe_still_sending(const Pipes* pipes, const Sent* sent) noexcept nogil:
    # The pipe in which the chunk is still waiting, or NULL.
    cdef Pipe* pipe = pipes_find(pipes, sent.pipe)
    return pipe if pipe != NULL and sent.ordinal >= pipe.chunks - pipe.queued else NULL


cdef inline uint64_t dma_quiesced(const DmaTickets* dma) noexcept nogil:
    # Every DMA ticket up to this one is over.
    cdef const Pipe* oldest = <const Pipe*>list_first(&dma.pending)
    return oldest.dma_ticket - 1 if oldest != NULL else dma.issued


cdef inline uint64_t pipes_epoch(const Pipes* pipes, bint outgoing) noexcept nogil:
    return pipes.carried[outgoing] >> pipes.core.tuning.pipes.usage_shift


cdef inline uint64_t pipes_usage(const RoutePipes* route, bint outgoing) noexcept nogil:
    cdef const Usage* usage = &route.usage[outgoing]
    return usage.credits >> min(pipes_epoch(route.all, outgoing) - usage.epoch, <uint64_t>63)


cdef inline bint pipes_have_room(const RoutePipes* route) noexcept nogil:
    return (
        route.usable != 0 and route.queued < route.queued_max
        and route.all.queued < route.all.core.config.pipe_chunks)


cdef inline uint32_t pipes_choose_path(RoutePipes* route) noexcept nogil:
    return weights_choose_path(&route.weights, route.usable, route.idle)


cdef inline void pipes_await_room(RoutePipes* route) noexcept nogil:
    # Has the route scheduled again when the NIC next finishes with any chunk.
    if route.blocked.owner == NULL:
        list_append(&route.all.blocked, &route.blocked, route.due)
