from libc.string cimport memcpy

from cext.base.fault cimport E_DEVICE, E_MEMORY, E_PROTOCOL
from cext.base.list cimport list_append, list_first, list_next, list_pop, list_remove
from cext.base.pool cimport pool_at, pool_find, pool_give, pool_take
from cext.base.rng cimport random_below
from cext.core.due cimport due_data, due_probes
from cext.core.flows cimport flow_fail
from cext.core.frames cimport frames_append, frames_append_id
from cext.core.packet cimport (
    FIRST_PIPE_PATH, FRAME_FENCE, FRAME_FENCED, FRAME_JOIN, FRAME_OFFER, PIPES_MAX, Offer, PipeEnd)
from cext.core.piping cimport (
    LABEL_MAX, ORDER_CLOSE, ORDER_CONNECT, ORDER_JOIN, ORDER_OPEN, PipeOrder)
from cext.core.recovery cimport recovery_on_fenced
from cext.core.requests cimport requests_end_exposure
from cext.core.sending cimport sending_lacks_credit
from cext.core.session cimport copy_printable, session_doom, session_fail
from cext.core.shares cimport shares_start
from cext.core.state cimport (
    PIPE_CONNECTING, PIPE_ENDING, PIPE_OFFERED, PIPE_OPENING, PIPE_READY, PIPE_TROUBLE_BYTES)
from cext.core.supply cimport supply_make_room, supply_open, supply_setback

cdef enum:
    REFUSALS_MAX = 3    # of one chunk, each time by another pipe


cdef inline Pipe** slots(Peer* peer, bint outgoing) noexcept nogil:
    if outgoing:
        return peer.pipes.outgoing
    return peer.pipes.incoming


cdef inline uint32_t bit(const Pipe* pipe) noexcept nogil:
    return 1u << pipe.index


cdef inline void order(Core* core, Pipe* pipe, int kind) noexcept nogil:
    pipe.order = kind
    list_append(&core.pipes.orders, &pipe.ordering, pipe)


cdef Pipe* create(Core* core, Peer* peer, bint outgoing, uint32_t index) noexcept nogil:
    cdef Pipe* pipe = <Pipe*>pool_take(&core.pipes.records)
    if pipe == NULL:
        session_doom(core, peer, E_MEMORY)
        return NULL
    pipe.peer = peer
    pipe.address = peer.address
    pipe.outgoing = outgoing
    pipe.index = index
    slots(peer, outgoing)[index] = pipe
    peer.pipes.count[outgoing] += 1
    core.pipes.count[outgoing] += 1
    order(core, pipe, ORDER_OPEN if outgoing else ORDER_JOIN)
    return pipe


cdef public void pipes_open(Core* core, Peer* peer) noexcept nogil:
    cdef uint32_t index = 0
    while peer.pipes.outgoing[index] != NULL:
        index += 1
    peer.pipes.taken += 1
    cdef Pipe* pipe = create(core, peer, True, index)
    if pipe != NULL:
        pipe.label = 1 + random_below(core.random, LABEL_MAX)
        peer.counters.pipes_opened += 1


# ---- Carrying chunks

cdef public void* pipes_enter(Core* core, Peer* peer, Sent* sent, uint32_t path) noexcept nogil:
    cdef Pipe* pipe = peer.pipes.outgoing[path - FIRST_PIPE_PATH]
    sent.pipe = pipe.id
    sent.ordinal = pipe.chunks
    pipe.chunks += 1
    pipe.used_ns = core.now_ns
    pipe.queued += 1
    peer.pipes.queued += 1
    core.pipes.queued += 1
    if pipe.queued == core.config.pipe_depth:
        peer.pipes.usable &= ~bit(pipe)
    return pipe.held


cdef public bint pipes_admit(Core* core, Peer* peer, uint64_t pipe_id) noexcept nogil:
    cdef Pipe* pipe = <Pipe*>pool_find(&core.pipes.records, pipe_id)
    if pipe == NULL or pipe.peer != peer or pipe.outgoing:
        return False
    pipe.chunks += 1
    pipe.used_ns = core.now_ns
    return True


cdef void release(Core* core, Pipe* pipe, uint32_t chunks) noexcept nogil:
    if chunks == 0:
        return
    pipe.queued -= chunks
    core.pipes.queued -= chunks
    if pipe.peer != NULL:
        pipe.peer.pipes.queued -= chunks
        pipe.peer.pipes.usable |= pipe.peer.pipes.ready & bit(pipe)
    while core.pipes.blocked.first != NULL:
        due_data(core, <Peer*>list_pop(&core.pipes.blocked))


cdef public void core_pipe_released(Core* core, uint64_t pipe_id, uint32_t chunks) noexcept nogil:
    cdef Pipe* pipe = <Pipe*>pool_find(&core.pipes.records, pipe_id)
    if pipe != NULL:
        release(core, pipe, min(chunks, pipe.queued))


cdef public Pipe* pipes_holder(Core* core, const Sent* sent) noexcept nogil:
    cdef Pipe* pipe = <Pipe*>pool_find(&core.pipes.records, sent.pipe)
    return pipe if pipe != NULL and sent.ordinal >= pipe.chunks - pipe.queued else NULL


# ---- Ending

cdef void withdraw(Pipe* pipe) noexcept nogil:
    if pipe.outgoing and pipe.peer != NULL:
        pipe.peer.pipes.ready &= ~bit(pipe)
        pipe.peer.pipes.usable &= ~bit(pipe)


cdef void dispose(Core* core, Pipe* pipe) noexcept nogil:
    # Frees an ending pipe once both its ends are gone.
    cdef Peer* peer = pipe.peer
    if pipe.order != 0 or (pipe.outgoing and peer != NULL and not pipe.fenced):
        return
    if peer != NULL:
        slots(peer, pipe.outgoing)[pipe.index] = NULL
        if pipe.outgoing:
            peer.pipes.taken -= 1
            recovery_on_fenced(peer, pipe.id, pipe.landed)
            due_data(core, peer)
        else:
            frames_append_id(core, peer, FRAME_FENCED, pipe.remote_id, pipe.chunks)
    pool_give(&core.pipes.records, pipe)


cdef void close_end(Core* core, Pipe* pipe) noexcept nogil:
    # For an ending pipe of which the wire has no order.
    core.pipes.count[pipe.outgoing] -= 1
    if pipe.held != NULL:
        order(core, pipe, ORDER_CLOSE)
    else:
        dispose(core, pipe)


cdef public void pipes_end(Core* core, Pipe* pipe) noexcept nogil:
    if pipe.state == PIPE_ENDING:
        return
    pipe.fenced = pipe.fenced or pipe.state == PIPE_OPENING
    pipe.state = PIPE_ENDING
    withdraw(pipe)
    if pipe.peer != NULL:
        pipe.peer.pipes.count[pipe.outgoing] -= 1
        if pipe.outgoing and not pipe.fenced:
            frames_append(core, pipe.peer, FRAME_FENCE, pipe.id, 0, 0)
    if pipe.ordering.owner != NULL:
        list_remove(&core.pipes.orders, &pipe.ordering)
        pipe.order = 0
    if pipe.order == 0:
        close_end(core, pipe)


cdef public void pipes_expose(Core* core, Pipe* pipe, Flow* flow) noexcept nogil:
    if pipe.held != NULL:
        if pipe.exposure == 0:
            core.pipes.exposures += 1
            pipe.exposure = core.pipes.exposures
            list_append(&core.pipes.exposing, &pipe.exposing, pipe)
        flow.exposure = max(flow.exposure, pipe.exposure)
    pipes_end(core, pipe)


cdef void fence(Core* core, Pipe* pipe) noexcept nogil:
    if pipe.state != PIPE_ENDING and pipe.outgoing:
        pipe.peer.counters.pipes_fenced += 1
        pipe.peer.paths[FIRST_PIPE_PATH + pipe.index].losses += 1
    pipes_end(core, pipe)


cdef public void pipes_stalled(Core* core, Pipe* pipe) noexcept nogil:
    if core.config.use_fence:
        fence(core, pipe)
    else:
        withdraw(pipe)
        recovery_on_fenced(pipe.peer, pipe.id, 0)


cdef public void core_pipe_broke(Core* core, uint64_t pipe_id) noexcept nogil:
    cdef Pipe* pipe = <Pipe*>pool_find(&core.pipes.records, pipe_id)
    if pipe != NULL:
        fence(core, pipe)


cdef public void core_pipe_refused(
    Core* core, uint64_t pipe_id, uint32_t ahead, const char* why,
) noexcept nogil:
    cdef Pipe* pipe = <Pipe*>pool_find(&core.pipes.records, pipe_id)
    if pipe == NULL or pipe.peer == NULL:
        return
    cdef Peer* peer = pipe.peer
    cdef uint64_t ordinal = pipe.chunks - pipe.queued + ahead
    cdef Sent* sent = <Sent*>list_first(&peer.sent)
    while sent != NULL and (sent.pipe != pipe_id or sent.ordinal != ordinal):
        sent = <Sent*>list_next(&sent.link)
    fence(core, pipe)
    if sent == NULL:
        return
    sent.refusals += 1
    if sent.refusals < REFUSALS_MAX:
        return
    sent.refusals = 0
    if sent.request != NULL:
        flow_fail(core, sent.request.flow, why)
    else:
        # Not even a bare header gets through, and later chunks cannot be acknowledged without it.
        session_fail(core, peer, E_DEVICE, why)


cdef public void core_pipes_broke(Core* core) noexcept nogil:
    cdef Pipe* pipe
    cdef uint32_t slot
    for slot in range(core.pipes.records.slots):
        pipe = <Pipe*>pool_at(&core.pipes.records, slot)
        if pipe != NULL:
            fence(core, pipe)


cdef public void pipes_flush(Core* core, Peer* peer) noexcept nogil:
    cdef int i
    for i in range(PIPES_MAX):
        if peer.pipes.outgoing[i] != NULL and peer.pipes.outgoing[i].queued != 0:
            fence(core, peer.pipes.outgoing[i])


cdef public void pipes_shut_out(Core* core, Flow* flow) noexcept nogil:
    # One that is still being made will be announced after the buffers' fate, and can stay.
    cdef Peer* peer = flow.peer
    cdef int i
    for i in range(PIPES_MAX):
        if peer.pipes.incoming[i] != NULL and peer.pipes.incoming[i].state != PIPE_OPENING:
            pipes_expose(core, peer.pipes.incoming[i], flow)


cdef public void pipes_forget(Core* core, Peer* peer) noexcept nogil:
    cdef Pipe* pipe
    cdef int i
    list_remove(&core.pipes.blocked, &peer.pipes.blocked)
    for i in range(2 * PIPES_MAX):
        pipe = slots(peer, i & 1)[i >> 1]
        if pipe == NULL:
            continue
        pipe.peer = NULL
        if pipe.state == PIPE_ENDING:
            dispose(core, pipe)
        else:
            pipes_end(core, pipe)


cdef public void pipes_abandon(Core* core) noexcept nogil:
    cdef uint32_t slot
    for slot in range(core.pipes.records.slots):
        if pool_at(&core.pipes.records, slot) != NULL:
            pool_give(&core.pipes.records, pool_at(&core.pipes.records, slot))
    core.pipes.orders.first = core.pipes.orders.last = NULL
    core.pipes.exposing.first = core.pipes.exposing.last = NULL
    requests_end_exposure(core)


# ---- The wire's orders

cdef public bint core_pipe_order(Core* core, PipeOrder* taken) noexcept nogil:
    cdef Pipe* pipe = <Pipe*>list_pop(&core.pipes.orders)
    if pipe == NULL:
        return False
    taken.kind = pipe.order
    taken.pipe = pipe.id
    taken.held = pipe.held
    taken.address = pipe.address
    taken.remote = pipe.remote
    taken.label = pipe.label
    taken.first = pipe.index == 0
    return True


cdef void announce(Core* core, Pipe* pipe, const PipeEnd* local) noexcept nogil:
    cdef Offer offer
    cdef uint32_t length = sizeof(Offer) if pipe.outgoing else sizeof(PipeEnd)
    cdef char* body = frames_append(
        core, pipe.peer, FRAME_OFFER if pipe.outgoing else FRAME_JOIN,
        pipe.id if pipe.outgoing else pipe.remote_id, length, 0)
    offer.end = local[0]
    offer.label = pipe.label
    offer.index = pipe.index
    if body != NULL:
        memcpy(body, &offer, length)
    pipe.state = PIPE_OFFERED if pipe.outgoing else PIPE_READY
    pipe.used_ns = core.now_ns


cdef void put_to_use(Core* core, Pipe* pipe) noexcept nogil:
    cdef Peer* peer = pipe.peer
    if peer.pipes.ready == 0 and sending_lacks_credit(core, peer):
        due_probes(core, peer, 1)       # demand was not declared while no credit could be used
    pipe.state = PIPE_READY
    pipe.used_ns = core.now_ns
    peer.pipes.ready |= bit(pipe)
    peer.pipes.usable |= bit(pipe)
    peer.pipes.setbacks = 0
    peer.pipes.lacking_ns = 0
    peer.paths[FIRST_PIPE_PATH + pipe.index].delay_ns = 0
    shares_start(peer, FIRST_PIPE_PATH + pipe.index)
    due_data(core, peer)
    supply_open(core, peer)


cdef public void core_pipe_done(
    Core* core, uint64_t pipe_id, void* held, const PipeEnd* local, const char* trouble,
) noexcept nogil:
    cdef Pipe* pipe = <Pipe*>pool_find(&core.pipes.records, pipe_id)
    if pipe == NULL or pipe.order == 0 or pipe.ordering.owner != NULL:
        return
    cdef int kind = pipe.order
    pipe.order = 0
    if kind == ORDER_CLOSE:
        pipe.held = NULL
        release(core, pipe, pipe.queued)
        if pipe.exposure != 0:
            list_remove(&core.pipes.exposing, &pipe.exposing)
            requests_end_exposure(core)
        dispose(core, pipe)
        return
    if trouble != NULL:
        copy_printable(core.pipes.trouble, PIPE_TROUBLE_BYTES, trouble, PIPE_TROUBLE_BYTES)
    elif kind != ORDER_CONNECT:
        pipe.held = held
    if pipe.state == PIPE_ENDING:
        close_end(core, pipe)
    elif trouble != NULL:
        if pipe.outgoing:
            supply_setback(core, pipe.peer)
        pipes_end(core, pipe)
    elif kind == ORDER_CONNECT:
        put_to_use(core, pipe)
    else:
        announce(core, pipe, local)


# ---- The peer's frames

cdef void on_offer(Core* core, Peer* peer, uint64_t remote_id, const Offer* offer) noexcept nogil:
    if offer.index >= PIPES_MAX or peer.pipes.incoming[offer.index] != NULL:
        session_doom(core, peer, E_PROTOCOL)
        return
    if not supply_make_room(core, peer, False):
        frames_append_id(core, peer, FRAME_FENCED, remote_id, 0)
        return
    cdef Pipe* pipe = create(core, peer, False, offer.index)
    if pipe != NULL:
        pipe.remote_id = remote_id
        pipe.remote = offer.end
        pipe.label = offer.label


cdef void on_fence(Core* core, Peer* peer, uint64_t remote_id) noexcept nogil:
    cdef int i
    for i in range(PIPES_MAX):
        if peer.pipes.incoming[i] != NULL and peer.pipes.incoming[i].remote_id == remote_id:
            pipes_end(core, peer.pipes.incoming[i])


cdef void on_fenced(Core* core, Pipe* pipe, const char* body) noexcept nogil:
    memcpy(&pipe.landed, body, sizeof(uint64_t))
    pipe.fenced = True
    if pipe.state == PIPE_ENDING:
        dispose(core, pipe)
        return
    # The receiver wants the room, or could not make its end, so do not offer again at once.
    if pipe.state != PIPE_READY or pipe.peer.pipes.count[True] > 1:
        supply_setback(core, pipe.peer)
    pipes_end(core, pipe)


cdef public void pipes_on_frame(Core* core, Peer* peer, const Frame* frame) noexcept nogil:
    cdef const char* body = <const char*>(frame + 1)
    cdef Pipe* pipe = <Pipe*>pool_find(&core.pipes.records, frame.flow)
    if peer.pipes == NULL:
        session_doom(core, peer, E_PROTOCOL)
    elif frame.kind == FRAME_OFFER:
        on_offer(core, peer, frame.flow, <const Offer*>body)
    elif frame.kind == FRAME_FENCE:
        on_fence(core, peer, frame.flow)
    elif pipe == NULL or pipe.peer != peer or not pipe.outgoing or pipe.state == PIPE_OPENING:
        session_doom(core, peer, E_PROTOCOL)
    elif frame.kind == FRAME_FENCED:
        on_fenced(core, pipe, body)
    elif pipe.state == PIPE_OFFERED:
        pipe.remote = (<const PipeEnd*>body)[0]
        pipe.state = PIPE_CONNECTING
        order(core, pipe, ORDER_CONNECT)
