from cext.core.deadlines cimport deadlines_update
from cext.core.sending cimport least_chunk_size


cdef public void pipes_back_off(State* state, Peer* peer, bint crowded) noexcept nogil:
    if pipe_pool_back_off(&peer.pipe_pool, peer.pipes, crowded):
        deadlines_update(state, peer)


cdef public void pipes_grow(State* state, Peer* peer) noexcept nogil:
    # A peer gets no more pipes than all its traffic could have been cut into chunks.
    cdef uint32_t least = least_chunk_size(state, peer)
    cdef uint64_t wanted = max(<uint64_t>1, (
        peer.send_queue.bytes_sent // peer.session.credit_bytes + peer.send_queue.backlog) // least)
    if not pipe_pool_grow(peer.pipes, wanted):
        pipes_back_off(state, peer, True)


cdef void on_offer(Peer* peer, uint64_t remote_id, const Offer* offer) noexcept nogil:
    if offer.index >= PIPES_MAX or peer.pipes.incoming[offer.index] != NULL:
        session_fail_later(&peer.session, E_PROTOCOL)
    elif pipe_pool_make_room(peer.pipes, False):
        pipe_accept(peer.pipes, remote_id, offer)
    else:
        control_tx_append_number(&peer.control_tx, FRAME_FENCED, remote_id, 0)


cdef void on_fence(State* state, PeerPipes* pipes, uint64_t remote_id) noexcept nogil:
    cdef int i
    for i in range(PIPES_MAX):
        if pipes.incoming[i] != NULL and pipes.incoming[i].remote_id == remote_id:
            pipe_close(&state.pipes, pipes.incoming[i])


cdef void on_fenced(State* state, Peer* peer, Pipe* pipe, uint64_t landed) noexcept nogil:
    cdef bint asked = pipe.state == PIPE_CLOSING
    pipe_on_fenced(pipe, landed)
    if asked:
        return
    # The receiver wants the room, or could not make its QP, so do not offer again at once.
    if pipe.state != PIPE_READY or peer.pipes.count[True] > 1:
        pipes_back_off(state, peer, pipe.state == PIPE_OFFERED)
    pipe_close(&state.pipes, pipe)


cdef public void pipes_on_frame(
    State* state, Peer* peer, const Frame* frame, uint64_t number,
) noexcept nogil:
    cdef Pipe* pipe = pipes_find(&state.pipes, frame.target)
    if peer.pipes == NULL:
        session_fail_later(&peer.session, E_PROTOCOL)
    elif frame.kind == FRAME_OFFER:
        on_offer(peer, frame.target, <const Offer*>(frame + 1))
    elif frame.kind == FRAME_FENCE:
        on_fence(state, peer.pipes, frame.target)
    elif (pipe == NULL or pipe.peer != peer.pipes or not pipe.outgoing
            or pipe.state == PIPE_CREATING):
        session_fail_later(&peer.session, E_PROTOCOL)
    elif frame.kind == FRAME_FENCED:
        on_fenced(state, peer, pipe, number)
    else:
        pipe_on_join(pipe, <const QpInfo*>(frame + 1))
