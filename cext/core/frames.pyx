from libc.string cimport memcpy

from cext.base.fault cimport E_MEMORY, E_PROTOCOL
from cext.base.list cimport list_append, list_first, list_pop
from cext.base.pool cimport pool_find, pool_give, pool_take
from cext.core.due cimport due_control
from cext.core.flows cimport flow_on_accept, flow_on_close, flow_on_open
from cext.core.packet cimport (
    BLOCK_BYTES, EAGER_BYTES_MAX, FRAME_ACCEPT, FRAME_CLOSE, FRAME_DROPPED, FRAME_EAGER,
    FRAME_FENCE, FRAME_FENCED, FRAME_JOIN, FRAME_OFFER, FRAME_OPEN, FRAME_OVERSIZE, FRAME_POST,
    FRAME_WITHDRAW, FRAME_WITHDRAWN, Close, Eager, Frame, Offer, Open, Oversize, PipeEnd, Post)
from cext.core.pipes cimport pipes_on_frame
from cext.core.receiving cimport receiving_on_eager, receiving_on_oversize, receiving_on_withdrawn
from cext.core.sending cimport sending_on_dropped, sending_on_post, sending_on_withdraw
from cext.core.session cimport session_doom
from cext.core.state cimport Flow
from cext.core.turns cimport PRIORITIES


cdef public char* frames_append(
    Core* core, Peer* peer, int kind, uint64_t flow, uint32_t length, int priority,
) noexcept nogil:
    cdef Block* block = <Block*>peer.blocks.last.owner if peer.blocks.last != NULL else NULL
    cdef uint32_t index = <uint32_t>peer.blocks_made
    if block == NULL or block.length + sizeof(Frame) + length > BLOCK_BYTES:
        block = <Block*>pool_take(&core.blocks)
        if block == NULL:
            session_doom(core, peer, E_MEMORY)
            return NULL
        block.index = peer.blocks_made
        peer.blocks_made += 1
        memcpy(block.bytes, &index, sizeof(index))
        block.length = sizeof(index)
        list_append(&peer.blocks, &block.link, block)
        due_control(core, peer)
    cdef Frame* frame = <Frame*>(block.bytes + block.length)
    frame.kind = kind
    frame.priority = priority
    frame.length = length
    frame.flow = flow
    block.length += sizeof(Frame) + length
    return <char*>(frame + 1)


cdef public void frames_append_id(
    Core* core, Peer* peer, int kind, uint64_t flow, uint64_t value,
) noexcept nogil:
    cdef char* body = frames_append(core, peer, kind, flow, sizeof(value), 0)
    if body != NULL:
        memcpy(body, &value, sizeof(value))


cdef public Block* frames_next_block(const Peer* peer) noexcept nogil:
    cdef Block* block = <Block*>list_first(&peer.blocks)
    if block == NULL or block.index - peer.blocks_confirmed >= CONTROL_SPAN:
        return NULL
    return block


cdef inline bint holds_number(int kind) noexcept nogil:
    return kind in (FRAME_ACCEPT, FRAME_DROPPED, FRAME_FENCED, FRAME_WITHDRAW, FRAME_WITHDRAWN)


cdef bint well_formed(const Frame* frame) noexcept nogil:
    if frame.kind == FRAME_OPEN:
        return frame.length == sizeof(Open)
    if holds_number(frame.kind):
        return frame.length == sizeof(uint64_t)
    if frame.kind == FRAME_POST:
        return frame.length == sizeof(Post) and frame.priority < PRIORITIES
    if frame.kind == FRAME_EAGER:
        return sizeof(Eager) <= frame.length <= sizeof(Eager) + EAGER_BYTES_MAX
    if frame.kind == FRAME_OVERSIZE:
        return frame.length == sizeof(Oversize)
    if frame.kind == FRAME_OFFER:
        return frame.length == sizeof(Offer)
    if frame.kind == FRAME_JOIN:
        return frame.length == sizeof(PipeEnd)
    if frame.kind == FRAME_FENCE:
        return frame.length == 0
    return frame.kind == FRAME_CLOSE and frame.length >= sizeof(Close)


cdef void apply_frame(Core* core, Peer* peer, const Frame* frame) noexcept nogil:
    cdef const char* body = <const char*>(frame + 1)
    cdef uint64_t named = 0
    peer.answer_awaited = peer.answer_awaited or frame.kind != FRAME_POST
    if holds_number(frame.kind):
        memcpy(&named, body, sizeof(named))
    if FRAME_OFFER <= frame.kind <= FRAME_FENCED:
        pipes_on_frame(core, peer, frame)
        return
    if frame.kind == FRAME_OPEN:
        flow_on_open(core, peer, frame.flow, <const Open*>body)
        return
    if frame.kind == FRAME_ACCEPT:
        flow_on_accept(core, peer, frame.flow, named)
        return
    cdef Flow* flow = <Flow*>pool_find(&core.flows, frame.flow)
    if flow == NULL or flow.peer != peer:
        return      # it crossed our close
    if frame.kind == FRAME_CLOSE:
        flow_on_close(core, flow, <const Close*>body, frame.length - sizeof(Close))
    elif frame.kind == FRAME_POST and flow.sending:
        sending_on_post(core, flow, <const Post*>body, frame.priority)
    elif frame.kind == FRAME_DROPPED and flow.sending:
        sending_on_dropped(core, flow, named)
    elif frame.kind == FRAME_EAGER and not flow.sending:
        receiving_on_eager(core, flow, <const Eager*>body, frame.length - sizeof(Eager))
    elif frame.kind == FRAME_OVERSIZE and not flow.sending:
        receiving_on_oversize(core, flow, <const Oversize*>body)
    elif frame.kind == FRAME_WITHDRAW and flow.sending:
        sending_on_withdraw(core, flow, named)
    elif frame.kind == FRAME_WITHDRAWN and not flow.sending:
        receiving_on_withdrawn(core, flow, named)
    else:
        session_doom(core, peer, E_PROTOCOL)


cdef bint block_well_formed(const char* block, uint32_t length) noexcept nogil:
    cdef uint32_t offset = sizeof(uint32_t)
    while offset + sizeof(Frame) <= length and well_formed(<const Frame*>(block + offset)):
        offset += sizeof(Frame) + (<const Frame*>(block + offset)).length
    return offset == length and length <= BLOCK_BYTES


cdef void apply_block(Core* core, Peer* peer, const char* block, uint32_t length) noexcept nogil:
    cdef uint32_t offset = sizeof(uint32_t)
    while offset < length and not peer.failure:
        apply_frame(core, peer, <const Frame*>(block + offset))
        offset += sizeof(Frame) + (<const Frame*>(block + offset)).length
    peer.blocks_applied += 1
    peer.blocks_early >>= 1


cdef public bint frames_receive(
    Core* core, Peer* peer, const char* block, uint32_t length,
) noexcept nogil:
    cdef uint32_t index = 0
    cdef Block* early
    cdef bint valid = block_well_formed(block, length)
    if valid:
        memcpy(&index, block, sizeof(index))
    if not valid or index - peer.blocks_applied >= CONTROL_SPAN:
        core.counters.packets_malformed += 1
        return False
    if index != peer.blocks_applied:
        early = peer.early[index % CONTROL_SPAN] = <Block*>pool_take(&core.blocks)
        if early != NULL:
            memcpy(early.bytes, block, length)
            early.length = length
            peer.blocks_early |= 1u << (index - peer.blocks_applied)
        return early != NULL
    apply_block(core, peer, block, length)
    while peer.blocks_early & 1:
        early = peer.early[peer.blocks_applied % CONTROL_SPAN]
        peer.early[peer.blocks_applied % CONTROL_SPAN] = NULL
        apply_block(core, peer, early.bytes, early.length)
        pool_give(&core.blocks, early)
    return True


cdef public void frames_forget(Core* core, Peer* peer) noexcept nogil:
    cdef int i
    while peer.blocks.first != NULL:
        pool_give(&core.blocks, list_pop(&peer.blocks))
    for i in range(CONTROL_SPAN):
        if peer.early[i] != NULL:
            pool_give(&core.blocks, peer.early[i])
