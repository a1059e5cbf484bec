# Checks each arriving packet, and hands its parts to the mechanisms that they concern.
# Nothing changes until the packet is known to be whole and to come from a live session.

from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from cext.base.fault cimport E_CLOSED, E_PEER_FAILED, Fault, fault_set
from cext.base.pool cimport pool_find
from cext.core.api cimport Arrival
from cext.core.budget cimport budget_on_chunk
from cext.core.credit cimport credit_on_chunk, credit_on_demand
from cext.core.due cimport due_ack, due_control, due_data
from cext.core.frames cimport frames_have, frames_receive
from cext.core.lane cimport lane_is_running_dry, link_is_known
from cext.core.ledger cimport ledger_add, ledger_echo, ledger_has, ledger_in_range
from cext.core.packet cimport (
    DATA_HEADER_BYTES, EAGER_ALLOWANCE_MAX, ECHO_BLOCK, ECHO_MARKED, ECHO_NUMBER, FLAG_BYE,
    FLAG_CANCELLED, FLAG_IN_LINE, FLAG_MORE, FLAG_PROBE, KIND_CONTROL, KIND_DATA, KIND_HELLO,
    KIND_RESET, KIND_WELCOME, PROTOCOL_VERSION, Address, Control, Data, Echo, Greeting, Header,
    ahead)
from cext.core.pipes cimport pipes_admit
from cext.core.receiving cimport receiving_on_chunk
from cext.core.recovery cimport recovery_oldest, recovery_on_ack
from cext.core.sending cimport (
    sending_answer_if_owed, sending_lacks_credit, sending_may_owe_answer, sending_settle)
from cext.core.session cimport session_drop, session_greeted, session_replace, session_reset
from cext.core.state cimport Core, Peer
from cext.core.watchdog cimport watchdog_arm, watchdog_progress
from cext.core.window cimport window_aim

cdef enum:
    ANSWER_BYTES = 8192     # of a stream of small chunks, for each acknowledgement
    ANSWER_CHUNKS = 8       # the same, where the link's rate is known


cdef inline uint32_t block_offset(const Control* control) noexcept nogil:
    return (
        sizeof(Header) + sizeof(Control) + control.echoes * sizeof(Echo)
        + control.sack_words * sizeof(uint64_t))


cdef bint well_formed(const Header* header, uint32_t length) noexcept nogil:
    if length < sizeof(Header) or header.version != PROTOCOL_VERSION:
        return False
    if header.kind == KIND_DATA:
        return length >= DATA_HEADER_BYTES
    if header.kind == KIND_CONTROL:
        return (
            length >= sizeof(Header) + sizeof(Control)
            and length >= block_offset(<const Control*>(header + 1)))
    if header.kind == KIND_HELLO or header.kind == KIND_WELCOME:
        return length == sizeof(Header) + sizeof(Greeting)
    return header.kind == KIND_RESET


cdef inline void heard(Core* core, Peer* peer, const Header* header) noexcept nogil:
    peer.heard_ns = core.now_ns
    peer.silence_ns = 0
    if ahead(header.number, peer.newest_state) > 0:
        peer.newest_state = header.number
        credit_on_demand(core, peer, header)
        if 0 < header.heard_path <= core.config.paths:
            peer.proven_path = header.heard_path
            peer.proof_fresh = True
        if ahead(header.number, peer.newest_grant) > 1 << 30:
            peer.newest_grant += 1 << 29


cdef inline uint32_t chunks_per_answer(const Core* core, const Peer* peer) noexcept nogil:
    # Several answers in each window, or the sender would stop and wait for every one.
    cdef uint32_t allowed = min(<uint32_t>peer.remote_window, <uint32_t>core.budget.chunks)
    cdef uint32_t worthwhile = ANSWER_BYTES // peer.chunk_bytes
    if link_is_known(core):
        worthwhile = ANSWER_CHUNKS
    elif core.budget.gap_ns != 0:
        # Answers much closer together than the wire's reaction time only cost CPU.
        worthwhile = max(worthwhile, <uint32_t>(core.config.refill_ns // (2 * core.budget.gap_ns)))
    return max(2u, min(worthwhile, allowed // 4))


cdef void on_data(Core* core, Peer* peer, const Arrival* arrival) noexcept nogil:
    cdef const Header* header = <const Header*>arrival.bytes
    cdef const Data* data = <const Data*>(header + 1)
    if not ledger_in_range(peer, data.sequence):
        core.counters.packets_malformed += 1
        return
    if peer.pipes != NULL and not pipes_admit(core, peer, arrival.pipe):
        core.counters.packets_unknown += 1
        return
    heard(core, peer, header)
    ledger_echo(
        peer, data.sequence, header.path, ECHO_MARKED if arrival.marked else 0, arrival.arrived_ns)
    peer.unanswered += 1
    # The promise of another chunk is void if that one has overtaken this.
    if ahead(data.sequence, peer.horizon) >= 0:
        peer.more_expected = header.flags & FLAG_MORE
    if (not (header.flags & FLAG_MORE and peer.more_expected)
            or peer.unanswered >= chunks_per_answer(core, peer)):
        due_ack(core, peer)
    if ledger_has(peer, data.sequence):
        peer.counters.duplicates += 1
        return
    ledger_add(peer, data.sequence)
    peer.counters.chunks_received += 1
    budget_on_chunk(core, peer, header.flags, data.delay_ns, arrival.arrived_ns)
    credit_on_chunk(core, peer)
    if not header.flags & FLAG_CANCELLED:
        receiving_on_chunk(
            core, peer, data, header.flags, NULL if arrival.placed else <char*>(data + 1),
            arrival.length - DATA_HEADER_BYTES)


cdef bint take_grant(Core* core, Peer* peer, uint8_t flags, const Control* control) noexcept nogil:
    # Returns whether it ends the wait. While anything is unacknowledged it does not: grants that
    # are reclaimed and made again would put off for ever the probe that finds a lost chunk.
    cdef bint raised = ahead(control.grant, peer.credit) > 0
    if raised and sending_lacks_credit(core, peer) and lane_is_running_dry(core, peer):
        peer.starved = True
    peer.credit = control.grant
    peer.in_line = flags & FLAG_IN_LINE and peer.backlog != 0
    peer.gap_ns = control.gap_ns
    window_aim(core, peer)
    peer.eager_allowance = min(control.eager_bytes, EAGER_ALLOWANCE_MAX)
    return raised and recovery_oldest(peer) == NULL


cdef void on_block(Core* core, Peer* peer, const Arrival* arrival) noexcept nogil:
    cdef const Header* header = <const Header*>arrival.bytes
    cdef const Control* control = <const Control*>(header + 1)
    cdef uint32_t offset = block_offset(control)
    cdef uint32_t index = 0
    memcpy(&index, arrival.bytes + offset, sizeof(index))
    if frames_have(peer, index):
        peer.counters.duplicates += 1
        due_ack(core, peer)
    elif not frames_receive(core, peer, arrival.bytes + offset, arrival.length - offset):
        return
    ledger_echo(peer, index, header.path, ECHO_BLOCK, arrival.arrived_ns)
    if not sending_may_owe_answer(core, peer):
        due_ack(core, peer)


cdef void on_control(Core* core, Peer* peer, const Arrival* arrival) noexcept nogil:
    cdef const Header* header = <const Header*>arrival.bytes
    cdef const Control* control = <const Control*>(header + 1)
    cdef bint has_block = arrival.length > block_offset(control)
    cdef int confirmed = ahead(control.blocks_applied, <uint32_t>peer.blocks_confirmed)
    if (ahead(control.acknowledged, peer.sequence) > 0
            or (confirmed > 0 and peer.blocks_confirmed + confirmed > peer.blocks_made)
            or (has_block and arrival.length < block_offset(control) + sizeof(uint32_t))):
        core.counters.packets_malformed += 1
        return
    heard(core, peer, header)
    cdef bint progress = False
    if ahead(header.number, peer.newest_grant) > 0:
        peer.newest_grant = header.number
        peer.heard_path = header.path + 1
        progress = take_grant(core, peer, header.flags, control)
    if ahead(control.close_barrier, peer.remote_close_barrier) > 0:
        peer.remote_close_barrier = control.close_barrier
    peer.blocks_confirmed += max(confirmed, 0)
    progress |= recovery_on_ack(core, peer, control, arrival.arrived_ns)
    if has_block:
        on_block(core, peer, arrival)
    else:
        sending_answer_if_owed(core, peer)
    if header.flags & FLAG_PROBE:
        ledger_echo(peer, header.number, header.path, ECHO_NUMBER, arrival.arrived_ns)
        due_ack(core, peer)
    if peer.failure:
        return
    sending_settle(core, peer)
    if peer.blocks.first != NULL:
        due_control(core, peer)
    if peer.backlog != 0 or peer.lost_chunks != 0:
        due_data(core, peer)
    if progress:
        watchdog_progress(core, peer)
    else:
        watchdog_arm(core, peer)


cdef void on_reset(Core* core, Peer* peer, uint8_t flags) noexcept nogil:
    cdef Fault fault
    if flags & FLAG_BYE:
        fault_set(
            &fault, E_CLOSED,
            "peer %s has shut down; if it should not have finished yet, see its log", peer.name)
        session_drop(core, peer, &fault)
    else:
        core.counters.peers_failed += 1
        fault_set(
            &fault, E_PEER_FAILED,
            "peer %s no longer knows %s: it is shutting down, or gave this end up as silent. See "
            "its log, and raise UCCL_PY_PEER_TIMEOUT there if this process was only paused",
            peer.name, core.config.name)
        session_replace(core, peer, &fault)


cdef void on_stranger(Core* core, const Arrival* arrival) noexcept nogil:
    cdef const Header* header = <const Header*>arrival.bytes
    cdef const Control* control = <const Control*>(header + 1)
    cdef Address source = arrival.source
    core.counters.packets_unknown += 1
    if header.kind == KIND_CONTROL:
        source.port = control.reply_port
        session_reset(core, &source, control.reply_session, 0)


cdef public void core_receive(Core* core, const Arrival* arrival) noexcept nogil:
    cdef const Header* header = <const Header*>arrival.bytes
    core.counters.packets_received += 1
    if (arrival.placed and header.kind != KIND_DATA) or not well_formed(header, arrival.length):
        core.counters.packets_malformed += 1
        return
    if header.kind == KIND_HELLO or header.kind == KIND_WELCOME:
        session_greeted(core, header, <const Greeting*>(header + 1))
        return
    cdef Peer* peer = <Peer*>pool_find(&core.peers, header.session)
    if peer == NULL:
        on_stranger(core, arrival)
    elif header.kind == KIND_RESET:
        on_reset(core, peer, header.flags)
    elif not peer.established or peer.failure:
        pass        # it overtook the welcome, or came too late
    elif header.kind == KIND_DATA:
        on_data(core, peer, arrival)
    elif (<const Control*>(header + 1)).reply_session == peer.remote_session:
        on_control(core, peer, arrival)
    else:
        on_stranger(core, arrival)
