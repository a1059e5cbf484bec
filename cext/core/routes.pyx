from cext.base.bits cimport lowest_bit
from cext.core.deadlines cimport deadlines_on_progress


cdef public Route* route_create(State* state, Peer* peer, uint32_t pair) noexcept nogil:
    if pair >= PORTS_MAX * PORTS_MAX or not peer.pairs.all & pair_bit(pair):
        return NULL
    cdef Route* route = <Route*>pool_take(&state.routes)
    cdef Route** place = &peer.routes
    if route == NULL:
        session_fail_later(&peer.session, E_MEMORY)
        return NULL
    while place[0] != NULL:
        place = &place[0].next
    place[0] = route
    route.peer = peer
    route.port = state.ports[pair // PORTS_MAX]
    ends_init(&route.ends, &peer.session, pair)
    schedule_init(&route.due, &route.port.schedule, &route.ends)
    liveness_init(&route.liveness, &route.ends)
    allowance_init(&route.allowance, &state.core)
    delay_init(&route.delay, &state.core)
    window_init(&route.window, &peer.session, &route.delay)
    paths_init(&route.paths, &route.delay)
    spray_init(&route.spray, &state.core, &route.paths, &route.window)
    recovery_init(
        &route.recovery, &state.sents, &peer.sequence, &peer.control_tx, &route.paths,
        &route.window)
    if wire_has_pipes(&state.core):
        route.pipes = <RoutePipes*>(route + 1)
        route_pipes_init(route.pipes, &route.port.pipes, &route.due, &route.recovery)
    if peer.session.established:
        route_establish(state, route)
    return route


cdef public void route_establish(State* state, Route* route) noexcept nogil:
    ends_on_established(&route.ends)
    window_restart(&route.window)
    next_ack_init(&route.ack, &route.peer.sack)
    grants_init(&route.grants, &route.due, &route.delay, route.peer.session.remote_origin)
    liveness_on_packet(&route.liveness, state.core.now_ns)
    unschedule_greeting(&route.due, False)
    schedule_probes(&route.due, 1)
    deadlines_on_progress(state, route)


cdef public void routes_destroy(State* state, Peer* peer) noexcept nogil:
    cdef Route* route = peer.routes
    cdef uint32_t port
    while route != NULL:
        if route.pipes != NULL:
            route_pipes_destroy(route.pipes)
        route = route.next
    while peer.routes != NULL:
        route = peer.routes
        peer.routes = route.next
        recovery_destroy(&route.recovery)
        credit_remove(&route.port.credit, &route.grants)
        unschedule_control(&route.due)
        unschedule_data(&route.due)
        schedule_set_backlogged(&route.due, False)
        pool_give(&state.routes, route)
    for port in range(state.core.ports.count):
        list_remove(&state.ports[port].greetings, &peer.greeting_nodes[port])


cdef public void routes_greet(
    State* state, Peer* peer, uint64_t pairs, bint welcome,
) noexcept nogil:
    cdef Route* route
    cdef uint32_t pair, port
    while pairs != 0:
        pair = lowest_bit(pairs)
        pairs &= pairs - 1
        port = pair // PORTS_MAX
        route = peer_find_route(peer, pair)
        if route != NULL:
            schedule_greeting(&route.due, welcome)
            continue
        peer.greetings[welcome] |= pair_bit(pair)
        if peer.greeting_nodes[port].owner == NULL:
            list_append(&state.ports[port].greetings, &peer.greeting_nodes[port], peer)
