# Implements stats.pxd.

from libc.string cimport memcpy

from cext.core.state cimport *


cdef public void core_stats(const Core* core, CoreStats* stats) noexcept nogil:
    cdef const State* state = <const State*>core
    stats.engine = state.sessions.engine
    stats.counters = state.counters
    stats.budget = state.budget.credits / core.chunk_credits
    stats.outstanding = state.credit.outstanding
    stats.speculative = state.credit.speculative
    stats.piped_chunks = state.pipes.queued
    stats.records = Records(
        state.sessions.records.used, state.flows.used, state.listeners.used,
        state.requests.records.used, state.posted_buffers.used, state.unexpected_messages.used,
        state.segments.used, state.sents.used, state.pipes.records.used,
        state.sessions.timers.count)
    stats.peer_slots = state.sessions.records.slots
    stats.request_slots = state.requests.records.slots
    stats.former_slots = state.former_peers.used
    stats.former_count = state.former_count


cdef public void core_record_bytes(const Config* config, Records* sizes) noexcept nogil:
    sizes[0] = Records(
        sizeof(Peer) + (sizeof(PeerPipes) if config.pipes_per_peer != 0 else 0),
        max(sizeof(SendFlow), sizeof(RecvFlow)), sizeof(Listener), sizeof(Request),
        sizeof(PostedBuffer), sizeof(UnexpectedMessage), max(sizeof(Segment), sizeof(EarlySegment)),
        sizeof(Sent), sizeof(Pipe), sizeof(Timer*))


cdef public size_t core_own_bytes() noexcept nogil:
    return sizeof(State)


cdef public uint64_t core_activity(const Core* core) noexcept nogil:
    cdef const Counters* counters = &(<const State*>core).counters
    return core.events + counters.packets_sent + counters.packets_received


cdef void count(const Peer* peer, PeerCounters* counters) noexcept nogil:
    counters.bytes_sent = peer.send_queue.bytes_sent
    counters.bytes_received = peer.recv_queue.bytes_received
    counters.chunks_sent = peer.send_queue.chunks_sent
    counters.chunks_received = peer.chunks_received
    counters.chunks_resent = peer.recovery.chunks_resent
    counters.duplicates = peer.duplicates
    counters.eager_sent = peer.send_queue.eager_sent
    counters.control_sent = peer.control_sent
    counters.control_resent = peer.recovery.segments_resent
    counters.probes_sent = peer.delay.probes_sent
    counters.credit_waits = peer.send_queue.credit_waits
    counters.credit_reclaims = peer.grants.reclaims
    counters.pipes_opened = peer.pipes.opened_count if peer.pipes != NULL else 0
    counters.pipes_fenced = peer.pipes.fenced_count if peer.pipes != NULL else 0
    counters.pipes_evicted = peer.pipes.evicted_count if peer.pipes != NULL else 0


cdef public bint core_peer_stats(const Core* core, uint32_t slot, PeerStats* stats) noexcept nogil:
    cdef const Peer* peer = peer_at(<const State*>core, slot)
    cdef const Path* path
    cdef int i
    if peer == NULL:
        return False
    stats.session = peer.session.id
    stats.engine = peer.session.engine
    stats.address = peer.session.address
    memcpy(stats.name, peer.session.name, NAME_BYTES)
    count(peer, &stats.counters)
    stats.established = peer.session.established
    stats.failure = peer.session.failure
    stats.chunk_bytes = peer.session.chunk_bytes
    stats.pending = peer.session.pending
    stats.silence_ns = peer.liveness.silence_ns
    stats.stuck_ns = peer.liveness.stuck_ns
    stats.base_rtt_ns = peer.delay.base_rtt_ns
    stats.delay_ns = peer.window.delay_ns
    stats.window = peer.window.chunks
    stats.pipes = peer.pipes.count[True] if peer.pipes != NULL else 0
    for i in range(PATHS_MAX):
        path = &peer.paths.each[i]
        stats.paths[i] = PathStats(path.chunks, path.losses, path.delay_ns, path.retry_ns != 0)
    return True


cdef public const PeerStats* core_former_peer(const Core* core, uint32_t slot) noexcept nogil:
    return <const PeerStats*>pool_at(&(<const State*>core).former_peers, slot)


cdef public bint core_has_baselines(const Core* core) noexcept nogil:
    cdef const State* state = <const State*>core
    cdef uint32_t slot
    for slot in range(state.sessions.records.slots):
        if peer_at(state, slot) != NULL and peer_at(state, slot).delay.baseline_probes != 0:
            return False
    return True


cdef bint is_next(const Request* request) noexcept nogil:
    # Whether the request is at the head of its flow, and waits for the peer or the network.
    cdef const SendFlow* sends = <const SendFlow*>request.flow
    cdef const RecvFlow* receives = <const RecvFlow*>request.flow
    if request.buffer.unready_bytes != 0 and request.all_cut and request.unacked_chunks == 0:
        return False
    if request.stage == STAGE_CONFIRMING:
        return request.node.previous == NULL
    if request.flow.sending:
        return &request.node == (
            sends.awaiting.first or sends.matched.first or sends.unmatched.first)
    return &request.node == (receives.filling.first or receives.unmatched.first)


cdef int wait_of(const Peer* peer, const Request* request) noexcept nogil:
    if request.flow.state == FLOW_CONNECTING:
        return WAIT_HELLO
    if not request.flow.sending:
        return WAIT_MESSAGE if request.stage == STAGE_UNMATCHED else WAIT_ARRIVAL
    if request.stage == STAGE_UNMATCHED:
        return WAIT_BUFFER
    if peer.pipe_pool.lacking_ns != 0:
        return WAIT_PIPE
    if (request.stage == STAGE_MATCHED and request.unacked_chunks == 0 and not request.has_end
            and peer.recovery.inflight + peer.recovery.lost_chunks == 0):
        return WAIT_CREDIT
    return WAIT_DELIVERY


cdef public bint core_request_stats(
    const Core* core, uint32_t slot, RequestStats* stats,
) noexcept nogil:
    cdef const Request* request = <const Request*>pool_at(
        &(<const State*>core).requests.records, slot)
    if request == NULL or not request_is_live(request) or not is_next(request):
        return False
    cdef const Peer* peer = peer_of(request.flow)
    stats[0] = RequestStats(
        request.id, peer.session.id,
        request.progress + (<uint64_t>request.unacked_chunks << 40) + <uint64_t>request.stage,
        request.buffer.tag, request.buffer.length, wait_of(peer, request),
        ahead(peer.grants.demand, peer.grants.received) > 0)
    return True
