from cext.base.bits cimport lowest_bit
from cext.core.carrier cimport carrier_choose
from cext.core.deadlines cimport deadlines_update, deadlines_update_all
from cext.core.routes cimport route_for, routes_greet
from cext.core.sending cimport next_stripe, schedule_chunks


# ---- Starting and leaving routes

cdef void start_sending(State* state, Route* route) noexcept nogil:
    ends_set_sending(&route.ends, True)
    allowance_set_backlog(&route.allowance, route_backlog(route.peer))
    liveness_restart(&route.liveness)
    paths_restart(&route.paths)
    if route.peer.session.established:
        window_restart(&route.window)
        schedule_probes(&route.due, 1)      # its ACK tells what credit the route has
    if route.allowance.backlog[0] != 0:
        schedule_chunks(&state.core, route, False)


cdef void stop_sending(Route* route) noexcept nogil:
    cdef int i
    ends_set_sending(&route.ends, False)
    allowance_set_backlog(&route.allowance, NULL)
    paths_restart(&route.paths)
    pipe_pool_restart(&route.pipe_pool)
    recovery_set_loss_time(&route.recovery, NEVER)
    schedule_set_backlogged(&route.due, False)
    schedule_ack(&route.due)                # tells the peer that our demand has gone
    for i in range(PIPES_MAX if route.pipes != NULL else 0):
        if route.pipes.outgoing[i] != NULL:
            pipe_on_stall(&route.port.pipes, route.pipes.outgoing[i])


cdef void hand_over_segments(Route* route, Route* heir) noexcept nogil:
    while route.recovery.segments.first != NULL:
        recovery_move(
            &route.recovery, <Sent*>list_first(&route.recovery.segments), route.ends.pair,
            &heir.recovery)
    schedule_control(&heir.due)


cdef public void failover_hand_over(State* state, Route* route) noexcept nogil:
    cdef Route* heir = route.peer.lead
    cdef Sent* following = <Sent*>list_first(&route.recovery.chunks)
    cdef Sent* sent
    if route.ends.sending or following == NULL:
        return
    while following != NULL:
        sent = following
        following = <Sent*>list_next(&sent.node)
        if sent.lost or pipes_find(&route.port.pipes, sent.pipe) == NULL:
            recovery_move(&route.recovery, sent, route.ends.pair, &heir.recovery)
    schedule_data(&heir.due)
    schedule_probes(&heir.due, 1)           # some of them have arrived, which its ACK will show
    deadlines_update(state, heir)


cdef public void failover_apply(State* state, Peer* peer) noexcept nogil:
    cdef uint64_t chosen = peer.pairs.chosen
    cdef uint64_t pairs = chosen
    cdef Route* route
    while pairs != 0:
        route = route_for(state, peer, lowest_bit(pairs))
        if route == NULL:
            return
        if not route.ends.sending:
            start_sending(state, route)
        pairs &= pairs - 1
    route = peer.lead
    peer.lead = peer_find_route(peer, lowest_bit(chosen))
    carrier_choose(state, peer)
    if route != NULL and route != peer.lead:
        hand_over_segments(route, peer.lead)
    route = peer.routes
    while route != NULL:
        if route.ends.sending and not chosen & pair_bit(route.ends.pair):
            stop_sending(route)
            failover_hand_over(state, route)
        route = route.next
    deadlines_update_all(state, peer)


# ---- Telling the owner

cdef void report(
    State* state, Peer* peer, uint32_t from_pair, uint32_t to_pair, bint back,
) noexcept nogil:
    cdef const Config* config = &state.core.config
    cdef const Address* addresses = peer.session.ports.each
    cdef Move move = Move(
        &peer.session.name[0], back, from_pair // PORTS_MAX, to_pair // PORTS_MAX,
        addresses[from_pair % PORTS_MAX], addresses[to_pair % PORTS_MAX],
        state.core.now_ns - peer_find_route(peer, from_pair).liveness.asked_ns)
    state.counters.failovers += not back
    state.counters.failbacks += back
    if config.on_move != NULL:
        config.on_move(config.owner, &move)


cdef void report_changes(State* state, Peer* peer, uint64_t before, uint64_t failed) noexcept nogil:
    # Finding that two striped ports have never been connected is not news.
    cdef uint64_t chosen = peer.pairs.chosen
    cdef uint64_t gained = chosen & ~before
    cdef uint64_t lost = before & failed
    cdef bint on_spare = chosen & peer.pairs.striped == 0
    cdef uint32_t pair
    if gained & peer.left != 0:
        pair = lowest_bit(gained & peer.left)
        report(state, peer, lowest_bit(before & ~chosen or before), pair, True)
    while lost != 0:
        pair = lowest_bit(lost)
        lost &= lost - 1
        if on_spare or peer_find_route(peer, pair).liveness.has_worked:
            peer.left |= pair_bit(pair)
            report(state, peer, pair, lowest_bit(gained or chosen), False)
    peer.left &= ~chosen if on_spare else ~chosen & peer.pairs.striped


cdef void report_stranded(State* state, Peer* peer) noexcept nogil:
    cdef const Config* config = &state.core.config
    cdef uint32_t port
    for port in range(state.core.ports.striped):
        if config.on_stranded != NULL and pairs_strand(&peer.pairs, port):
            config.on_stranded(config.owner, port, peer.session.name)


# ---- Greetings

cdef uint64_t suspects(const State* state, const Peer* peer) noexcept nogil:
    cdef const Route* route = peer.routes
    cdef uint64_t found = 0
    while route != NULL:
        if liveness_suspect_time(&route.liveness) <= state.core.now_ns:
            found |= pair_bit(route.ends.pair)
        route = route.next
    return found & ~peer.pairs.fallen


cdef public void failover_start_round(State* state, Peer* peer) noexcept nogil:
    routes_greet(state, peer, pairs_start_round(&peer.pairs, suspects(state, peer)), False)
    if peer.pairs.rounds == state.core.tuning.failover.stranded_rounds:
        report_stranded(state, peer)


cdef void probe_suspects(State* state, Peer* peer) noexcept nogil:
    cdef Route* route = peer.routes
    while route != NULL:
        if peer.pairs.suspects & pair_bit(route.ends.pair):
            schedule_path_probes(
                &route.due, spray_search(&route.spray, state.core.tuning.failover.last_probes))
        route = route.next


cdef public void failover_on_welcome(
    State* state, Peer* peer, uint32_t pair, uint8_t round,
) noexcept nogil:
    cdef uint64_t before = peer.pairs.chosen
    if pairs_await_witness(&peer.pairs):
        probe_suspects(state, peer)
    cdef uint64_t failed = pairs_on_welcome(&peer.pairs, pair, round, suspects(state, peer))
    if peer.pairs.chosen != before:
        failover_apply(state, peer)
        if not peer.session.failure:
            report_changes(state, peer, before, failed)
    deadlines_update_all(state, peer)


cdef public void failover_on_hello(State* state, Peer* peer) noexcept nogil:
    cdef Route* route = next_stripe(peer, NULL)
    while route != NULL and peer.session.pending != 0:
        if not route.liveness.waiting:
            liveness_on_probe(&route.liveness)
            schedule_probes(&route.due, 1)
        route = next_stripe(peer, route)
