from libc.stdint cimport int8_t, uint8_t, uint64_t
from libc.string cimport memcpy

from cext.base.pool cimport Pool, pool_at
from cext.core.packet cimport (
    CHUNK_ALIGN, DATA_HEADER_BYTES, ECHO_PROBE, ECHO_SEGMENT, FRAME_ACCEPT, FRAME_CANCEL,
    FRAME_CANCELLED, FRAME_CLOSE, FRAME_CTS, FRAME_DROPPED, FRAME_EAGER, FRAME_FENCE, FRAME_FENCED,
    FRAME_JOIN, FRAME_OFFER, FRAME_OPEN, FRAME_OVERSIZE, KIND_CONTROL, KIND_DATA, KIND_HELLO,
    KIND_RESET, KIND_WELCOME, PORTS_MAX, PROTOCOL_VERSION, Close, Control, Cts, Data, Eager, Echo,
    Frame, Header, Hello, Offer, Open, Oversize, QpInfo, cts_bytes, hello_bytes)
from cext.core.pipe.pipes cimport Pipe
from fuzzing cimport take, take_bytes


cdef uint32_t near(Input* source, uint32_t expected) noexcept nogil:
    cdef int8_t step = <int8_t>take(source, 1)
    if step > 100:
        return take(source, 4)
    if step < -120:     # half a wrap away, where "before" and "after" meet
        return expected + 0x80000000u + <int8_t>take(source, 1) * take(source, 1)
    return expected + step if step < -100 or step > 80 else expected + step % 4


cdef uint64_t live_id(Input* source, const Pool* pool) noexcept nogil:
    cdef uint64_t* record = NULL
    if pool.slots != 0:
        record = <uint64_t*>pool_at(pool, take(source, 1) % pool.slots)
    return record[0] if record != NULL else take(source, 8)


cdef uint32_t body_bytes(Input* source, int kind) noexcept nogil:
    if kind == FRAME_OPEN:
        return sizeof(Open)
    if kind in (FRAME_ACCEPT, FRAME_DROPPED, FRAME_FENCED, FRAME_CANCEL, FRAME_CANCELLED):
        return sizeof(uint64_t)
    if kind == FRAME_CTS:
        return cts_bytes(1) + take(source, 1) % 32
    if kind == FRAME_EAGER:
        return sizeof(Eager) + take(source, 2) % 520
    if kind == FRAME_OVERSIZE:
        return sizeof(Oversize)
    if kind == FRAME_CLOSE:
        return sizeof(Close) + take(source, 2) % 900
    if kind == FRAME_OFFER:
        return sizeof(Offer)
    if kind == FRAME_JOIN:
        return sizeof(QpInfo)
    return 0 if kind == FRAME_FENCE else take(source, 1)


cdef char* forge_frame(Input* source, const State* state, Frame* frame) noexcept nogil:
    cdef char* body = <char*>(frame + 1)
    cdef uint64_t first
    cdef const Pipe* pipe
    cdef const Pool* pipes = &state.pipes
    frame.kind = take(source, 1) % 16
    frame.priority = take(source, 1) % 9
    frame.length = body_bytes(source, frame.kind)
    frame.target = live_id(
        source, pipes if FRAME_OFFER <= frame.kind <= FRAME_FENCED else &state.flows)
    if frame.kind == FRAME_FENCE and pipes.slots != 0:
        pipe = <const Pipe*>pool_at(pipes, take(source, 1) % pipes.slots)
        frame.target = pipe.remote_id if pipe != NULL else frame.target
    take_bytes(source, body, min(frame.length, 40))
    if frame.kind in (FRAME_OPEN, FRAME_OVERSIZE, FRAME_DROPPED, FRAME_CANCEL, FRAME_CANCELLED):
        first = live_id(
            source, &state.listeners if frame.kind == FRAME_OPEN else &state.requests.records)
        memcpy(body, &first, sizeof(first))
    elif frame.kind == FRAME_CTS:
        (<Cts*>body).tag %= 2
        (<Cts*>body).memory %= 4
    elif frame.kind == FRAME_EAGER:
        (<Eager*>body).tag %= 2
    return body + frame.length


cdef char* forge_control(
    Input* source, const State* state, const Peer* peer, Control* control,
) noexcept nogil:
    cdef Echo* echo = <Echo*>(control + 1)
    cdef uint8_t parts = take(source, 1)
    control.reply_session = peer.session.remote_id
    control.reply_port = peer.session.ports.each[0].port
    control.acknowledged = near(source, peer.sequence.next - 3)
    control.segments_applied = near(source, <uint32_t>peer.control_tx.confirmed)
    control.close_barrier = near(source, peer.control_rx.close_barrier)
    control.grant = near(source, peer.lead.allowance.granted + 2)
    control.gap_ns = near(source, <uint32_t>peer.lead.window.gap_ns)
    control.clock_ns = near(source, <uint32_t>state.core.now_ns)
    control.segments_early = near(source, 0)
    control.eager_bytes = near(source, peer.send_queue.eager_allowance)
    control.late_us = near(source, 3)
    control.doubt_us = near(source, 3)
    control.span = near(source, peer.control_tx.span)
    control.echoes = parts & 3
    control.sack_words = parts >> 2 & 3
    for _ in range(control.echoes):
        echo.flags = take(source, 1)
        echo.id = near(source, <uint32_t>(
            peer.lead.ends.number if echo.flags & ECHO_PROBE else
            peer.control_tx.made if echo.flags & ECHO_SEGMENT else peer.sequence.next) - 1)
        echo.clock_ns = near(source, <uint32_t>state.core.now_ns)
        echo.path = take(source, 1) % 66
        echo += 1
    take_bytes(source, echo, control.sack_words * sizeof(uint64_t))
    cdef char* end = <char*>echo + control.sack_words * sizeof(uint64_t)
    cdef uint32_t index = peer.control_rx.applied
    if parts >> 5 != 0:
        index = near(source, index) if parts & 16 else index
        memcpy(end, &index, sizeof(index))
        end += sizeof(index)
    for _ in range(parts >> 5):
        end = forge_frame(source, state, <Frame*>end)
    return end


cdef char* forge_data(
    Input* source, const State* state, const Peer* peer, Data* data,
) noexcept nogil:
    data.buffer = live_id(source, &state.requests.records)
    data.sequence = near(source, peer.sack.end)
    data.offset = near(source, 3)
    data.delay_ns = near(source, 1000)
    cdef uint32_t length = near(source, CHUNK_ALIGN * (take(source, 1) % 8))
    return <char*>(data + 1) + length % (
        state.core.config.packet_bytes - DATA_HEADER_BYTES + 1)


cdef char* forge_hello(
    Input* source, const State* state, const Peer* peer, Hello* hello,
) noexcept nogil:
    hello.engine = peer.session.engine + near(source, 0)
    hello.session = peer.session.remote_id + near(source, 0)
    hello.incarnation = near(source, <uint32_t>peer.session.remote_incarnation)
    hello.origin = near(source, state.core.config.origin)
    hello.packet_bytes = near(source, state.core.config.packet_bytes)
    hello.copy_bytes = near(source, state.core.config.copy_bytes)
    hello.address = peer.session.ports.each[0]
    hello.wire = state.core.config.wire
    take_bytes(source, hello.name, take(source, 1) % (sizeof(hello.name) + 1))
    hello.ports = near(source, 1) % (PORTS_MAX + 2)
    hello.striped = near(source, 1)
    return <char*>hello + hello_bytes(min(max(hello.ports, 1), PORTS_MAX))


cdef public uint32_t forge(
    Input* source, const State* state, const Peer* peer, char* packet,
) noexcept nogil:
    cdef Header* header = <Header*>packet
    cdef uint8_t choice = take(source, 1)
    cdef char* end = <char*>(header + 1)
    header.version = PROTOCOL_VERSION
    header.kind = (
        KIND_CONTROL if choice < 144 else KIND_DATA if choice < 232 else
        KIND_HELLO if choice < 244 else KIND_WELCOME if choice < 252 else KIND_RESET)
    header.path = take(source, 1)
    header.flags = take(source, 1)
    header.number = near(source, peer.lead.ends.newest_header + 1)
    header.session = state.sessions.engine if header.kind == KIND_HELLO else peer.session.id
    header.demand = near(source, peer.lead.grants.demand)
    header.window = near(source, peer.lead.grants.window)
    header.rivals = near(source, peer.lead.grants.rivals)
    header.port_priority = near(source, 3)
    header.heard_path = near(source, 1)
    if header.kind == KIND_CONTROL:
        end = forge_control(source, state, peer, <Control*>end)
    elif header.kind == KIND_DATA:
        end = forge_data(source, state, peer, <Data*>end)
    elif header.kind != KIND_RESET:
        end = forge_hello(source, state, peer, <Hello*>end)
    return end - packet
