# Chooses and builds the next packet: resets first, then control, then data, with peers in turn.

from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from cext.base.list cimport list_first, list_pop, list_remove
from cext.base.pool cimport pool_at
from cext.base.rng cimport random_below
from cext.core.api cimport Packet
from cext.core.credit cimport credit_distribute, credit_eager_allowance, credit_speculate
from cext.core.due cimport due_control, due_data
from cext.core.frames cimport frames_next_block
from cext.core.lane cimport lane_enter, lane_has_room, lane_rest, link_is_known
from cext.core.ledger cimport ledger_sack_words, ledger_word
from cext.core.packet cimport (
    CHUNK_ALIGN, DATA_HEADER_BYTES, FLAG_BYE, FLAG_CANCELLED, FLAG_IN_LINE, FLAG_LAST, FLAG_MORE,
    FLAG_PROBE, FLAG_RESENT, FLAG_STARVED, KIND_CONTROL, KIND_DATA, KIND_HELLO, KIND_RESET,
    KIND_WELCOME, MEMORY_PLAIN, PACKET_BYTES_MIN, PROTOCOL_VERSION, Control, Data, Echo, Header,
    ahead)
from cext.core.paths cimport paths_for_chunk, paths_for_control, paths_other
from cext.core.pipes cimport pipes_enter, pipes_have_room
from cext.core.recovery cimport (
    recovery_first_lost, recovery_has_room, recovery_new, recovery_repeat_block, recovery_sent)
from cext.core.sending cimport sending_cut, sending_demand, sending_lacks_credit
from cext.core.session cimport session_drop, session_reset, session_write_greeting
from cext.core.state cimport PROBES_KEPT, Block, Core, Peer, Probe, Request, Reset, Sent
from cext.core.supply cimport supply_serve
from cext.core.turns cimport turns_most_urgent
from cext.core.watchdog cimport watchdog_arm
from cext.core.window cimport window_chunks

cdef enum:
    DEMAND_MAX = 1 << 24        # declaring more would change nothing
    NANOSECONDS_MAX = 1 << 30   # for times in 32-bit fields


cdef Header* start(Packet* packet, uint8_t kind, uint32_t path, uint8_t flags) noexcept nogil:
    cdef Header* header = <Header*>packet.header
    memset(header, 0, sizeof(Header))
    header.version = PROTOCOL_VERSION
    header.kind = kind
    header.path = path
    header.flags = flags
    packet.path = path
    packet.is_data = kind == KIND_DATA
    packet.header_bytes = sizeof(Header)
    packet.payload_bytes = 0
    packet.payload = NULL
    packet.pipe = NULL
    return header


cdef inline void address(Core* core, Peer* peer, Packet* packet) noexcept nogil:
    cdef Header* header = <Header*>packet.header
    packet.to = peer.address
    packet.peer = peer
    header.session = peer.remote_session if peer.established else peer.engine
    header.number = <uint32_t>peer.number
    header.demand = peer.spent + <uint32_t>min(sending_demand(peer), <uint64_t>DEMAND_MAX)
    header.window = window_chunks(core, peer)
    header.priority = turns_most_urgent(&peer.ready)
    header.heard_path = peer.heard_path
    peer.heard_path = 0
    peer.number += 1


cdef void write_reset(Core* core, Packet* packet) noexcept nogil:
    core.reset_count -= 1
    core.counters.resets_sent += 1
    cdef const Reset* reset = &core.resets[core.reset_count]
    cdef uint32_t path = random_below(core.random, core.config.paths)
    start(packet, KIND_RESET, path, reset.flags).session = reset.session
    packet.to = reset.address
    packet.peer = NULL


cdef void write_greeting(Core* core, Peer* peer, Packet* packet) noexcept nogil:
    start(
        packet, KIND_WELCOME if peer.established else KIND_HELLO,
        paths_for_control(core, peer, True), 0)
    session_write_greeting(core, peer, packet)
    address(core, peer, packet)
    peer.hello_due = peer.welcome_due = False


cdef void write_state(Core* core, Peer* peer, Packet* packet, bint whole) noexcept nogil:
    # Echoes are evidence of loss, so they never go without the acknowledgements around them.
    cdef Control* control = <Control*>(packet.header + sizeof(Header))
    cdef char* end = <char*>(control + 1)
    cdef uint32_t word
    credit_speculate(core, peer)
    if ahead(<uint32_t>peer.blocks_confirmed, peer.close_barrier) > 0:
        peer.close_barrier = <uint32_t>peer.blocks_confirmed
    control.reply_session = peer.id
    control.reply_port = core.config.address.port
    control.acknowledged = peer.expected
    control.blocks_applied = peer.blocks_applied
    control.close_barrier = peer.close_barrier
    control.grant = peer.granted
    control.gap_ns = min(core.budget.gap_ns, NANOSECONDS_MAX)
    control.clock_ns = <uint32_t>core.now_ns
    control.blocks_early = peer.blocks_early
    control.eager_bytes = credit_eager_allowance(core)
    control.echoes = peer.echo_count
    control.sack_words = ledger_sack_words(peer) if whole else 0
    memcpy(end, peer.echoes, peer.echo_count * sizeof(Echo))
    end += peer.echo_count * sizeof(Echo)
    for word in range(control.sack_words):
        memcpy(end, ledger_word(peer, peer.expected + 64 * word), sizeof(uint64_t))
        end += sizeof(uint64_t)
    packet.header_bytes = end - packet.header
    peer.echo_count = 0
    peer.ack_due = peer.answer_awaited = False
    peer.unanswered = 0
    if ahead(peer.demand, peer.granted) > 0 and not peer.parked:
        (<Header*>packet.header).flags |= FLAG_IN_LINE


cdef void note_probe(Core* core, Peer* peer) noexcept nogil:
    cdef Probe* probe = &peer.probes[peer.counters.probes_sent % PROBES_KEPT]
    probe.number = peer.number
    probe.sent_ns = core.now_ns
    peer.counters.probes_sent += 1


cdef void attach_block(Core* core, Peer* peer, Sent* sent, Packet* packet) noexcept nogil:
    if sent == NULL:
        sent = recovery_new(core, peer, True)
        if sent == NULL:
            return
    peer.counters.control_resent += sent.lost
    recovery_sent(core, peer, sent, packet.path)
    memcpy(packet.header + packet.header_bytes, sent.block.bytes, sent.block.length)
    packet.header_bytes += sent.block.length


cdef bint write_control(Core* core, Peer* peer, Packet* packet) noexcept nogil:
    cdef Sent* lost = recovery_first_lost(peer, True) if peer.lost_blocks != 0 else NULL
    cdef Block* block = lost.block if lost != NULL else NULL
    if block == NULL:
        block = frames_next_block(peer)
    cdef bint fits = block == NULL or (
        sizeof(Header) + sizeof(Control) + peer.echo_count * sizeof(Echo)
        + ledger_sack_words(peer) * sizeof(uint64_t) + block.length <= PACKET_BYTES_MIN)
    if not fits and (peer.ack_due or peer.echo_count != 0):
        # Acknowledge first; the block then has the next packet to itself.
        block = NULL
        fits = peer.ack_due = True

    cdef bint probe = peer.probes_due != 0
    cdef uint32_t path = 0
    if block != NULL or probe or peer.ack_due:
        path = paths_for_control(core, peer, lost != NULL or (probe and peer.backoff != 0))
        peer.probes_due -= probe
    elif peer.path_probes != 0:
        while not (peer.path_probes >> path) & 1:
            path += 1
        peer.path_probes &= peer.path_probes - 1
        probe = True
    else:
        return False
    start(packet, KIND_CONTROL, path, FLAG_PROBE if probe else 0)
    write_state(core, peer, packet, fits)
    if probe:
        note_probe(core, peer)
    if block != NULL:
        attach_block(core, peer, lost, packet)
        if lost != NULL and peer.probes_due != 0:
            recovery_repeat_block(peer)
    address(core, peer, packet)
    peer.counters.control_sent += 1
    watchdog_arm(core, peer)
    return True


cdef bint find_control(Core* core, Packet* packet) noexcept nogil:
    cdef Peer* peer
    while core.control_due.first != NULL:
        peer = <Peer*>list_pop(&core.control_due)
        if peer.failure:
            continue        # what it failed to take in must not be acknowledged
        if peer.hello_due or peer.welcome_due:
            write_greeting(core, peer, packet)
        elif not peer.established or not write_control(core, peer, packet):
            continue
        due_control(core, peer)
        return True
    return False


cdef inline bint next_control(Core* core, Packet* packet) noexcept nogil:
    return core.control_due.first != NULL and find_control(core, packet)


cdef void write_chunk(Core* core, Peer* peer, Sent* sent, Packet* packet) noexcept nogil:
    cdef const Request* request = sent.request
    cdef uint32_t path = (
        paths_other(core, peer, sent.path) if sent.lost else paths_for_chunk(core, peer, sent))
    cdef Header* header = start(packet, KIND_DATA, path, FLAG_STARVED if peer.starved else 0)
    cdef Data* data = <Data*>(header + 1)
    if sent.lost:
        header.flags |= FLAG_RESENT
        peer.counters.chunks_resent += 1
    data.buffer = 0
    data.sequence = sent.sequence
    data.offset = sent.offset // CHUNK_ALIGN
    data.delay_ns = min(peer.last_delay_ns, NANOSECONDS_MAX)
    packet.header_bytes = DATA_HEADER_BYTES
    packet.memory = packet.remote_memory = MEMORY_PLAIN
    packet.writes = False
    if request == NULL:
        header.flags |= FLAG_CANCELLED
    else:
        if sent.offset + sent.length == request.size:
            header.flags |= FLAG_LAST
        data.buffer = request.remote_buffer
        packet.payload = request.buffer.data + sent.offset
        packet.payload_bytes = sent.length
        packet.memory = request.buffer.memory
        packet.remote_memory = request.remote_memory
        packet.writes = request.remote_memory != MEMORY_PLAIN
        packet.key = request.buffer.key
        packet.remote_key = request.remote_key
        packet.remote_address = request.remote_address + sent.offset
    recovery_sent(core, peer, sent, path)
    if peer.pipes != NULL:
        packet.pipe = pipes_enter(core, peer, sent, path)
    packet.ticket = lane_enter(core, peer, sent)
    if (may_send(core, peer) and not header.flags & (FLAG_LAST | FLAG_RESENT)
            and (peer.pipes == NULL or pipes_have_room(core, peer))):
        header.flags |= FLAG_MORE
    address(core, peer, packet)
    peer.paths[path].chunks += 1
    peer.starved = False
    peer.probed_ns = peer.last_chunk_ns = core.now_ns
    if not peer.waiting:        # otherwise a timer is set, and a chunk only puts deadlines off
        watchdog_arm(core, peer)


cdef inline bint may_send(Core* core, Peer* peer) noexcept nogil:
    if peer.failure or not (peer.lost_chunks != 0 or (
            peer.backlog != 0 and not sending_lacks_credit(core, peer)
            and recovery_has_room(peer))):
        peer.window_limited = False
        return False
    peer.window_limited = peer.flying >= window_chunks(core, peer)
    return not peer.window_limited


cdef inline bint has_way(Core* core, Peer* peer) noexcept nogil:
    return (
        peer.pipes == NULL or peer.backlog + peer.lost_chunks == 0 or supply_serve(core, peer))


cdef bint next_data(Core* core, Packet* packet) noexcept nogil:
    cdef Peer* peer
    cdef Sent* sent
    while core.data_due.first != NULL:
        if link_is_known(core) and not lane_has_room(core):
            return False
        peer = <Peer*>list_first(&core.data_due)
        if not has_way(core, peer) or not may_send(core, peer):
            list_remove(&core.data_due, &peer.data_due)
            continue
        if not link_is_known(core) and not lane_has_room(core):
            return False
        if peer.lost_chunks != 0:
            sent = recovery_first_lost(peer, False)
        else:
            sent = recovery_new(core, peer, False)
            if sent == NULL:
                continue
            sending_cut(core, peer, sent)
        write_chunk(core, peer, sent, packet)
        if peer.burst_left == 0 and core.data_due.first != core.data_due.last:
            list_remove(&core.data_due, &peer.data_due)
            due_data(core, peer)
        return True
    lane_rest(core)
    return False


cdef void say_goodbye(Core* core) noexcept nogil:
    # To the next peer, twice, since nothing will repeat it.
    cdef Peer* peer
    while core.reset_count == 0 and core.leaving_slot < core.peers.slots:
        peer = <Peer*>pool_at(&core.peers, core.leaving_slot)
        core.leaving_slot += 1
        if peer == NULL:
            continue
        if peer.established:
            session_reset(core, &peer.address, peer.remote_session, FLAG_BYE)
            session_reset(core, &peer.address, peer.remote_session, FLAG_BYE)
        session_drop(core, peer, &core.closing)


cdef public bint core_transmit(Core* core, Packet* packet) noexcept nogil:
    credit_distribute(core)
    # Looking for a chunk can evict a pipe, which makes a frame.
    if core.reset_count != 0 or not (
            next_control(core, packet) or next_data(core, packet) or next_control(core, packet)):
        if core.leaving:
            say_goodbye(core)
        if core.reset_count == 0:
            return False
        write_reset(core, packet)
    core.counters.packets_sent += 1
    return True
