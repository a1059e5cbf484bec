from libc.stdint cimport int64_t, uint32_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcmp, strerror

from cext.base.list cimport list_append, list_first, list_pop, list_remove
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport atomic_get
from cext.core.api cimport Packet, PeerHealth, core_peer_health
from cext.core.packet cimport Address
from cext.wire.interface cimport address_format
from cext.wire.ud.ud_handles cimport handles_destroy
from cext.wire.ud.ud_keeper cimport keeper_ask
from cext.wire.ud.ud_state cimport (
    CHORE_RESOLVE, CHORE_RETIRE, RANK_ADDRESS, RANK_PATHS, RANK_RETRY, ROUTE_BUCKETS, HandleSet,
    Held, Route, Ud)

cdef enum:
    HELD_MAX = 32               # enough to greet every rank of a host
    RETRY_NS = 50000000         # doubles with each failure
    RETRY_DOUBLINGS_MAX = 5
    REFRESH_NS = 1000000000     # the least time between resolutions of an address that has handles
    SLOW_PROBES_NS = 20000000   # a peer that is only waking answers before probes slow to this


cdef Route** locate(Ud* ud, const Address* address) noexcept nogil:
    # On InfiniBand a packet need not carry a GID, unless virtual functions share their port's LID.
    cdef uint32_t digest = address.lid
    cdef Route** place
    cdef int i
    if ud.port.needs_gids:
        for i in range(16):
            digest = digest * 257 + address.ip[i]
    place = &ud.buckets[digest % ROUTE_BUCKETS]
    while place[0] != NULL:
        if place[0].address.lid == address.lid and (
                not ud.port.needs_gids or memcmp(place[0].address.ip, address.ip, 16) == 0):
            break
        place = &place[0].same_bucket
    return place


cdef void drop_oldest(Ud* ud, Route* route) noexcept nogil:
    free(list_pop(&route.held))
    route.held_count -= 1
    ud.wire.send_errors += 1


cdef bint hold(Ud* ud, Route* route, const Packet* packet) noexcept nogil:
    cdef Held* held
    if packet.is_data or packet.header_bytes + packet.payload_bytes > sizeof(held.bytes):
        return False
    held = <Held*>malloc(sizeof(Held))
    if held == NULL:
        return False
    if route.held_count == HELD_MAX:
        drop_oldest(ud, route)
    held.queue_pair = packet.to.port
    held.path = packet.path
    held.length = packet_copy(packet, held.bytes)
    list_append(&route.held, &held.link, held)
    route.held_count += 1
    return True


cdef Route* adopt(Ud* ud, const Packet* packet) noexcept nogil:
    cdef Route** place = locate(ud, &packet.to)
    if packet.peer == NULL:
        return place[0]
    if place[0] == NULL:
        place[0] = <Route*>calloc(1, sizeof(Route))
        if place[0] == NULL:
            return NULL
        place[0].chore.kind = CHORE_RESOLVE
        place[0].address = packet.to
    packet.peer.route = place[0]
    return place[0]


cdef inline bint is_ready(const Ud* ud, const Route* route) noexcept nogil:
    return route.current != NULL and route.current.epoch == atomic_get(&ud.keeper.epoch)


cdef inline bint may_have_moved(
    const Ud* ud, const Route* route, const Packet* packet, int64_t now_ns,
) noexcept nogil:
    # Whether nothing that we send arrives. A peer that is only paused is checked ever less often.
    cdef PeerHealth peer = core_peer_health(packet)
    return (
        peer.backed_off_ns >= SLOW_PROBES_NS and ud.port.is_ethernet
        and now_ns - max(peer.delivered_ns, route.resolved_ns)
        > REFRESH_NS + peer.silence_ns // 4)


cdef void resolve_afresh(Ud* ud, Route* route, int rank) noexcept nogil:
    route.making = <HandleSet*>calloc(1, sizeof(HandleSet))
    if route.making != NULL:
        route.making.chore.kind = CHORE_RETIRE
        route.making.users = 1
        list_append(&ud.handle_sets, &route.making.member, route.making)
        keeper_ask(ud, &route.chore, rank)


cdef void add_paths(Ud* ud, Route* route) noexcept nogil:
    if route.current.paths < <uint32_t>ud.handles:
        route.making = route.current
        keeper_ask(ud, &route.chore, RANK_PATHS if route.failures == 0 else RANK_RETRY)


cdef public Route* routes_find(Ud* ud, const Packet* packet, int64_t now_ns) noexcept nogil:
    cdef Route* route = <Route*>packet.peer.route if packet.peer != NULL else NULL
    if route == NULL:
        route = adopt(ud, packet)
    cdef bint ready = route != NULL and is_ready(ud, route)
    if route != NULL and packet.peer != NULL:
        if route.chore.pending or now_ns < route.retry_ns:
            pass
        elif not ready:
            list_remove(&ud.releasing, &route.releasing)
            resolve_afresh(ud, route, RANK_ADDRESS if route.failures == 0 else RANK_RETRY)
        elif may_have_moved(ud, route, packet, now_ns):
            route.resolved_ns = now_ns
            resolve_afresh(ud, route, RANK_RETRY)
        else:
            add_paths(ud, route)
        if not ready and route.chore.pending and hold(ud, route, packet):
            return NULL
    ud.wire.send_errors += not ready
    return route if ready else NULL


cdef public void routes_settle(Ud* ud, Route* route, int64_t now_ns) noexcept nogil:
    cdef HandleSet* handles = route.making
    cdef char text[46]
    handles.paths = handles.made // ud.classes
    list_remove(&ud.releasing, &route.releasing)
    if route.error == 0:
        if route.current != NULL and route.current != handles:
            routes_release(ud, route.current)
        route.current = handles
        route.resolved_ns = now_ns
        route.failures = 0
        if route.held_count > 0:
            list_append(&ud.releasing, &route.releasing, route)
        add_paths(ud, route)
        return
    if handles != route.current:
        routes_release(ud, handles)
    if route.failures == 0:
        address_format(&route.address, text)
        log_write(
            LOG_WARN, "%s:%d cannot reach %s (%s), and will keep trying; check that the two NICs "
            "can ping each other or, if they are on separate rails, set NCCL_CROSS_NIC=0",
            ud.port.name, ud.port.number, text, strerror(route.error))
    route.retry_ns = now_ns + (<int64_t>RETRY_NS << min(route.failures, <int>RETRY_DOUBLINGS_MAX))
    route.failures += 1
    while route.held_count > 0:
        drop_oldest(ud, route)


cdef public void routes_free_handles(Ud* ud, HandleSet* handles) noexcept nogil:
    list_remove(&ud.handle_sets, &handles.member)
    free(handles)


cdef public void routes_destroy(Ud* ud) noexcept nogil:
    cdef Route* route
    cdef int i
    while ud.handle_sets.first != NULL:
        handles_destroy(ud, <HandleSet*>list_first(&ud.handle_sets))
        routes_free_handles(ud, <HandleSet*>list_first(&ud.handle_sets))
    for i in range(ROUTE_BUCKETS):
        while ud.buckets[i] != NULL:
            route = ud.buckets[i]
            ud.buckets[i] = route.same_bucket
            while route.held_count > 0:
                drop_oldest(ud, route)
            free(route)
