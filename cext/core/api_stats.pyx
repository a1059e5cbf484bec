# Implements stats.pxd.

from libc.string cimport memcpy, memset

from cext.core.state cimport *


cdef public void core_stats(const Core* core, CoreStats* stats) noexcept nogil:
    cdef const State* state = <const State*>core
    cdef const Port* port = state.ports[0]
    memset(stats, 0, sizeof(CoreStats))
    stats.engine = state.sessions.engine
    stats.counters = state.counters
    while port != NULL:
        stats.ports[port.index] = port.counters
        stats.counters.packets_sent += port.counters.packets_sent
        if port.index < core.ports.striped:
            stats.budget += port.budget.credits / core.chunk_credits
        stats.outstanding += port.credit.outstanding
        stats.speculative += port.credit.speculative
        stats.piped_chunks += port.pipes.queued
        port = port.next
    stats.records = Records(
        state.sessions.records.used, state.flows.used, state.listeners.used,
        state.requests.records.used, state.posted_buffers.used, state.unexpected_messages.used,
        state.segments.used, state.sents.used, state.pipes.used,
        state.sessions.timers.count, state.routes.used)
    stats.peer_slots = state.sessions.records.slots
    stats.flow_slots = state.flows.slots
    stats.request_slots = state.requests.records.slots
    stats.former_slots = state.former_peers.used
    stats.former_count = state.former_count


cdef public void core_record_bytes(const Config* config, Records* sizes) noexcept nogil:
    sizes[0] = Records(
        sizeof(Peer), max(sizeof(SendFlow), sizeof(RecvFlow)), sizeof(Listener), sizeof(Request),
        sizeof(PostedBuffer), sizeof(UnexpectedMessage), max(sizeof(Segment), sizeof(EarlySegment)),
        sizeof(Sent), sizeof(Pipe), sizeof(Timer*),
        sizeof(Route) + (sizeof(RoutePipes) if config.pipes_per_peer != 0 else 0))


cdef public size_t core_own_bytes() noexcept nogil:
    return sizeof(State) + sizeof(Port)


cdef public uint64_t core_activity(const Core* core) noexcept nogil:
    cdef const State* state = <const State*>core
    cdef const Port* port = state.ports[0]
    cdef uint64_t activity = core.events + state.counters.packets_received + state.mail_read
    while port != NULL:
        activity += port.counters.packets_sent
        port = port.next
    return activity


cdef void count_peer(const Peer* peer, PeerCounters* counters) noexcept nogil:
    counters.bytes_sent = peer.send_queue.bytes_sent
    counters.bytes_received = peer.recv_queue.bytes_received
    counters.chunks_sent = peer.send_queue.chunks_sent
    counters.chunks_received = peer.chunks_received
    counters.duplicates = peer.duplicates
    counters.eager_sent = peer.send_queue.eager_sent
    counters.control_sent = peer.control_sent


cdef void add_route(const Route* route, PeerStats* stats) noexcept nogil:
    cdef PeerCounters* counters = &stats.counters
    cdef const Path* path
    cdef int i
    counters.chunks_resent += route.recovery.chunks_resent
    counters.control_resent += route.recovery.segments_resent
    counters.probes_sent += route.delay.probes_sent
    counters.credit_waits += route.allowance.waits
    counters.credit_reclaims += route.grants.reclaims
    if route.pipes != NULL:
        counters.pipes_opened += route.pipes.opened_count
        counters.pipes_fenced += route.pipes.fenced_count
        counters.pipes_evicted += route.pipes.evicted_count
        stats.pipes += route.pipes.count[True]
    if route.ends.sending:
        stats.silence_ns = max(stats.silence_ns, route.liveness.silence_ns)
        stats.stuck_ns = max(stats.stuck_ns, route.liveness.stuck_ns)
        stats.delay_ns = max(stats.delay_ns, route.window.delay_ns)
        stats.window += route.window.chunks
    for i in range(PATHS_MAX):
        path = &route.paths.each[i]
        stats.paths[i].chunks += path.chunks
        stats.paths[i].losses += path.losses
        stats.paths[i].delay_ns = max(stats.paths[i].delay_ns, path.delay_ns)
        stats.paths[i].quarantined |= path.retry_ns != 0


cdef public bint core_peer_stats(const Core* core, uint32_t slot, PeerStats* stats) noexcept nogil:
    cdef const Peer* peer = peer_at(<const State*>core, slot)
    if peer == NULL:
        return False
    memset(stats, 0, sizeof(PeerStats))
    stats.session = peer.session.id
    stats.engine = peer.session.engine
    stats.address = peer.session.ports.each[0]
    memcpy(stats.name, peer.session.name, NAME_BYTES)
    memcpy(stats.ports, peer.session.ports.each, sizeof(stats.ports))
    count_peer(peer, &stats.counters)
    stats.established = peer.session.established
    stats.died = peer.session.died_ns != 0
    stats.by_mailbox = peer.by_mailbox
    stats.failure = peer.session.failure
    stats.chunk_bytes = peer.session.chunk_bytes
    stats.pending = peer.session.pending
    stats.base_rtt_ns = peer.lead.delay.base_rtt_ns
    stats.pairs = peer.pairs.chosen
    stats.pairs_left = peer.left
    stats.on_spare = peer.pairs.chosen & peer.pairs.striped == 0
    cdef const Route* route = peer.routes
    while route != NULL:
        add_route(route, stats)
        route = route.next
    return True


cdef public const PeerStats* core_former_peer(const Core* core, uint32_t slot) noexcept nogil:
    return <const PeerStats*>pool_at(&(<const State*>core).former_peers, slot)


cdef public bint core_has_baselines(const Core* core) noexcept nogil:
    cdef const State* state = <const State*>core
    cdef uint32_t slot
    cdef const Route* route
    for slot in range(state.routes.slots):
        route = <const Route*>pool_at(&state.routes, slot)
        if route != NULL and route.delay.baseline_probes != 0 and route.liveness.waiting:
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


cdef bint has_chunks_out(const Peer* peer) noexcept nogil:
    cdef const Route* route = peer.routes
    while route != NULL and route.recovery.inflight + route.recovery.lost_chunks == 0:
        route = route.next
    return route != NULL or peer.by_mailbox


cdef bint has_demand(const Peer* peer) noexcept nogil:
    # A route that has been left keeps the demand that was last declared on it.
    cdef const Route* route = peer.routes
    while route != NULL and (ahead(route.grants.demand, route.grants.received) <= 0 or (
            route.grants.parked and not route.ends.sending)):
        route = route.next
    return route != NULL


cdef int wait_of(const Peer* peer, const Request* request) noexcept nogil:
    if request.flow.state == FLOW_CONNECTING:
        return WAIT_HELLO
    if not request.flow.sending:
        return WAIT_MESSAGE if request.stage == STAGE_UNMATCHED else WAIT_ARRIVAL
    if request.stage == STAGE_UNMATCHED:
        return WAIT_BUFFER
    if peer.lead.pipe_pool.lacking_ns != 0:
        return WAIT_PIPE
    if (request.stage == STAGE_MATCHED and request.unacked_chunks == 0 and not request.has_end
            and not has_chunks_out(peer)):
        return WAIT_CREDIT
    return WAIT_DELIVERY


cdef bint lacks_credit(const Peer* peer) noexcept nogil:
    cdef const Route* route = peer.routes
    while route != NULL and (not route.ends.sending or allowance_is_short(&route.allowance)):
        route = route.next
    return route == NULL and not peer.by_mailbox


cdef int wait_of_flow(const Flow* flow) noexcept nogil:
    cdef const Peer* peer = peer_of(<Flow*>flow)
    cdef const SendFlow* sends = <const SendFlow*>flow
    cdef const RecvFlow* receives = <const RecvFlow*>flow
    cdef const Request* oldest = <const Request*>list_first(&flow.requests)
    if oldest == NULL:
        return WAIT_NONE
    if flow.state == FLOW_CONNECTING:
        return WAIT_HELLO
    if not flow.sending:
        if receives.filling.first == NULL and receives.unmatched.first == NULL:
            return WAIT_NONE
        return WAIT_ARRIVAL if receives.filling.first != NULL or has_demand(peer) else WAIT_MESSAGE
    if sends.matched.first != NULL:
        return WAIT_CREDIT if lacks_credit(peer) else WAIT_DELIVERY
    if sends.awaiting.first != NULL or oldest.stage == STAGE_CONFIRMING:
        return WAIT_DELIVERY
    return WAIT_BUFFER if sends.unmatched.first != NULL else WAIT_NONE


cdef FlowStats stats_of_flow(const Flow* flow) noexcept nogil:
    return FlowStats(flow.session.id, flow.group, flow.peer_rank, flow.sending, wait_of_flow(flow))


cdef public bint core_flow_stats(const Core* core, uint32_t slot, FlowStats* stats) noexcept nogil:
    cdef const Flow* flow = <const Flow*>pool_at(&(<const State*>core).flows, slot)
    if flow == NULL or flow.state == FLOW_ENDED:
        return False
    stats[0] = stats_of_flow(flow)
    return True


cdef public bint core_request_stats(
    const Core* core, uint32_t slot, RequestStats* stats,
) noexcept nogil:
    cdef const Request* request = <const Request*>pool_at(
        &(<const State*>core).requests.records, slot)
    if request == NULL or not request_is_live(request) or not is_next(request):
        return False
    cdef const Peer* peer = peer_of(request.flow)
    stats[0] = RequestStats(
        request.id, stats_of_flow(request.flow), request.context,
        request.progress + (<uint64_t>request.unacked_chunks << 40) + <uint64_t>request.stage,
        request.buffer.tag, request.buffer.length, wait_of(peer, request), has_demand(peer))
    return True
