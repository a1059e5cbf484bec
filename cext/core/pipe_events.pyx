from cext.core.deadlines cimport deadlines_update
from cext.core.failover cimport failover_hand_over
from cext.core.routes cimport route_for
from cext.core.sending cimport least_chunk_size


cdef public void pipes_back_off(State* state, Route* route, bint crowded) noexcept nogil:
    if pipe_pool_back_off(&route.pipe_pool, route.pipes, crowded):
        deadlines_update(state, route)


cdef public Rare pipes_grow(State* state, Route* route) noexcept nogil:
    # A peer gets no more pipes than all its traffic could have been cut into chunks.
    cdef const SendQueue* queue = &route.peer.send_queue
    cdef uint64_t wanted = max(<uint64_t>1, (
        queue.bytes_sent // queue.session.credit_bytes + queue.backlog
    ) // least_chunk_size(state, route))
    if not pipe_pool_grow(route.pipes, wanted):
        pipes_back_off(state, route, True)


cdef void on_offer(State* state, Peer* peer, uint64_t remote_id, const Offer* offer) noexcept nogil:
    cdef Route* route = NULL
    if offer.index < PIPES_MAX and offer.sending_port < PORTS_MAX:
        route = route_for(state, peer, pair_of(offer.receiving_port, offer.sending_port))
    if route == NULL or route.pipes.incoming[offer.index] != NULL:
        session_fail_later(&peer.session, E_PROTOCOL)
    elif pipe_pool_make_room(route.pipes, False):
        pipe_accept(route.pipes, remote_id, offer)
    else:
        control_tx_append_number(&peer.control_tx, FRAME_FENCED, remote_id, 0)


cdef void on_fence(Peer* peer, uint64_t remote_id) noexcept nogil:
    cdef Route* route = peer.routes
    cdef Pipe* pipe
    cdef int i
    while route != NULL:
        for i in range(PIPES_MAX):
            pipe = route.pipes.incoming[i]
            if pipe != NULL and pipe.remote_id == remote_id:
                pipe_close(pipe.all, pipe)
        route = route.next


cdef void on_fenced(State* state, Route* route, Pipe* pipe, uint64_t landed) noexcept nogil:
    cdef bint asked = pipe.state == PIPE_CLOSING
    pipe_on_fenced(pipe, landed)
    if asked:
        failover_hand_over(state, route)
        return
    # The receiver wants the room, or could not make its QP, so do not offer again at once.
    if pipe.state != PIPE_READY or route.pipes.count[True] > 1:
        pipes_back_off(state, route, pipe.state == PIPE_OFFERED)
    pipe_close(pipe.all, pipe)


cdef public void pipes_on_frame(
    State* state, Peer* peer, const Frame* frame, uint64_t number,
) noexcept nogil:
    cdef Pipe* pipe = <Pipe*>pool_find(&state.pipes, frame.target)
    if not wire_has_pipes(&state.core):
        session_fail_later(&peer.session, E_PROTOCOL)
    elif frame.kind == FRAME_OFFER:
        on_offer(state, peer, frame.target, <const Offer*>(frame + 1))
    elif frame.kind == FRAME_FENCE:
        on_fence(peer, frame.target)
    elif (pipe == NULL or pipe.route == NULL or route_of(pipe).peer != peer or not pipe.outgoing
            or pipe.state == PIPE_CREATING):
        session_fail_later(&peer.session, E_PROTOCOL)
    elif frame.kind == FRAME_FENCED:
        on_fenced(state, route_of(pipe), pipe, number)
    else:
        pipe_on_join(pipe, <const QpInfo*>(frame + 1))
