from libc.stdint cimport int8_t, uint8_t, uint64_t
from libc.string cimport memcpy

from cext.base.pool cimport Pool, pool_at
from cext.core.packet cimport (
    CHUNK_ALIGN, DATA_HEADER_BYTES, ECHO_PROBE, ECHO_SEGMENT, FLAG_MOVED, FLAG_PROBE, FRAME_ACCEPT,
    FRAME_CANCEL, FRAME_CANCELLED, FRAME_CLOSE, FRAME_CTS, FRAME_DROPPED, FRAME_EAGER, FRAME_FENCE,
    FRAME_FENCED, FRAME_JOIN, FRAME_OFFER, FRAME_OPEN, FRAME_OVERSIZE, KIND_CONTROL, KIND_DATA,
    KIND_HELLO, KIND_RESET, KIND_WELCOME, PIPES_MAX, PORTS_MAX, PROTOCOL_VERSION, Close, Control,
    Cts, Data, Eager, Echo, Frame, Header, Hello, Offer, Open, Oversize, QpInfo, cts_bytes,
    hello_bytes, pair_of)
from cext.core.pipe.pipes cimport Pipe
from cext.core.state cimport Route
from fuzzing cimport take, take_bytes


cdef uint32_t near(Input* source, uint32_t expected) noexcept nogil:
    cdef int8_t step = <int8_t>take(source, 1)
    if step > 100:
        return take(source, 4)
    if step < -120:     # half a wrap away, where "before" and "after" meet
        return expected + 0x80000000u + <int8_t>take(source, 1) * take(source, 1)
    return expected + step if step < -100 or step > 80 else expected + step % 4


cdef uint32_t mostly(Input* source, uint32_t expected) noexcept nogil:
    # For a port, or a count of them. Otherwise it is another small number, or else any byte.
    cdef uint8_t choice = take(source, 1)
    return expected if choice < 176 else choice % (PORTS_MAX + 2) if choice < 248 else take(
        source, 1)


cdef const Route* any_route(Input* source, const Peer* peer) noexcept nogil:
    cdef const Route* route = peer.lead
    for _ in range(take(source, 1) % 4):
        route = route.next if route.next != NULL else peer.routes
    return route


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


cdef char* forge_frame(
    Input* source, const State* state, const Route* route, Frame* frame,
) noexcept nogil:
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
    elif frame.kind == FRAME_OFFER:
        (<Offer*>body).sending_port = mostly(source, route.ends.pair % PORTS_MAX)
        (<Offer*>body).receiving_port = mostly(source, route.port.index)
        (<Offer*>body).index %= PIPES_MAX + 2
    return body + frame.length


cdef char* forge_control(
    Input* source, const State* state, const Route* route, Control* control,
) noexcept nogil:
    cdef const Peer* peer = route.peer
    cdef Echo* echo = <Echo*>(control + 1)
    cdef uint8_t parts = take(source, 1)
    control.reply_session = peer.session.remote_id
    control.reply_port = peer.session.ports.each[0].port
    control.acknowledged = near(source, peer.sequence.next - 3)
    control.segments_applied = near(source, <uint32_t>peer.control_tx.confirmed)
    control.close_barrier = near(source, peer.control_rx.close_barrier)
    control.grant = near(source, route.allowance.granted + 2)
    control.gap_ns = near(source, <uint32_t>route.window.gap_ns)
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
            route.ends.number if echo.flags & ECHO_PROBE else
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
        end = forge_frame(source, state, route, <Frame*>end)
    return end


cdef char* forge_data(
    Input* source, const State* state, const Peer* peer, bint moved, Data* data,
) noexcept nogil:
    data.buffer = live_id(source, &state.requests.records)
    data.sequence = near(source, peer.sack.end)
    data.offset = near(source, 3)
    data.delay_ns = near(source, pair_of(mostly(source, 0), mostly(source, 0)) if moved else 1000)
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
    hello.ports = mostly(source, peer.session.ports.count)
    hello.striped = mostly(source, peer.session.ports.striped)
    hello.round = near(source, peer.pairs.round)
    cdef uint32_t ports = min(max(hello.ports, 1), PORTS_MAX)
    cdef uint32_t i
    for i in range(1, ports):
        hello.others[i - 1] = peer.session.ports.each[mostly(source, i) % peer.session.ports.count]
        hello.others[i - 1].rail = mostly(source, i)
    return <char*>hello + hello_bytes(ports)


cdef public uint32_t forge(
    Input* source, const State* state, const Peer* peer, char* packet, uint32_t* port,
) noexcept nogil:
    cdef const Route* route = any_route(source, peer)
    cdef Header* header = <Header*>packet
    cdef uint8_t choice = take(source, 1)
    cdef char* end = <char*>(header + 1)
    header.version = PROTOCOL_VERSION
    header.kind = (
        KIND_CONTROL if choice < 144 else KIND_DATA if choice < 232 else
        KIND_HELLO if choice < 244 else KIND_WELCOME if choice < 252 else KIND_RESET)
    header.path = take(source, 1)
    header.flags = take(source, 1)
    header.number = near(source, route.ends.newest_header + 1)
    cdef bint is_first = header.kind == KIND_HELLO and not header.flags & FLAG_PROBE
    header.session = state.sessions.engine if is_first else peer.session.id
    header.demand = near(source, route.grants.demand)
    header.window = near(source, route.grants.window)
    header.rivals = near(source, route.grants.rivals)
    header.port_priority = mostly(source, route.ends.pair % PORTS_MAX) << 4 | near(source, 3) & 15
    port[0] = mostly(source, route.port.index) % state.core.ports.count
    header.heard_path = near(source, 1)
    if header.kind == KIND_CONTROL:
        end = forge_control(source, state, route, <Control*>end)
    elif header.kind == KIND_DATA:
        end = forge_data(source, state, peer, header.flags & FLAG_MOVED, <Data*>end)
    elif header.kind != KIND_RESET:
        end = forge_hello(source, state, peer, <Hello*>end)
    return end - packet
