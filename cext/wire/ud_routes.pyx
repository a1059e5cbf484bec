from libc.stdint cimport int64_t, uint32_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcmp, strerror

from cext.core.api cimport Packet
from cext.core.links cimport list_append, list_pop, list_remove
from cext.core.packet cimport Address
from cext.system.log cimport LOG_WARN, log_write
from cext.wire.interface cimport address_format
from cext.wire.ud_keeper cimport keeper_ask, route_destroy_handles
from cext.wire.ud_state cimport (
    CHORE_RESOLVE, RANK_RETRY, RANK_USUAL, ROUTE_BUCKETS, Held, Route, Ud)

cdef enum:
    HELD_MAX = 32               # enough to greet every rank of a host
    RETRY_NS = 50000000         # doubles with each failure
    RETRY_DOUBLINGS_MAX = 5


cdef Route** locate(Ud* ud, const Address* address) noexcept nogil:
    # On InfiniBand the LID names a port, and a packet need not carry a GID.
    cdef uint32_t digest = address.lid
    cdef Route** place
    cdef int i
    if address.lid == 0:
        for i in range(16):
            digest = digest * 257 + address.ip[i]
    place = &ud.buckets[digest % ROUTE_BUCKETS]
    while place[0] != NULL:
        if place[0].address.lid == address.lid and (
                address.lid != 0 or memcmp(place[0].address.ip, address.ip, 16) == 0):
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


cdef public Route* routes_find(Ud* ud, const Packet* packet, int64_t now_ns) noexcept nogil:
    cdef Route* route = <Route*>packet.peer.route if packet.peer != NULL else NULL
    if route == NULL:
        route = adopt(ud, packet)
    if route != NULL and route_is_ready(ud, route):
        return route
    if route != NULL and packet.peer != NULL:
        if not route.chore.pending and now_ns >= route.retry_ns:
            list_remove(&ud.releasing, &route.releasing)
            keeper_ask(ud, &route.chore, RANK_USUAL if route.failures == 0 else RANK_RETRY)
        if route.chore.pending and hold(ud, route, packet):
            return NULL
    ud.wire.send_errors += 1
    return NULL


cdef public void routes_settle(Ud* ud, Route* route, int64_t now_ns) noexcept nogil:
    cdef char text[46]
    if route.error == 0:
        route.failures = 0
        if route.held_count > 0:
            list_append(&ud.releasing, &route.releasing, route)
        return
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


cdef public void routes_destroy(Ud* ud) noexcept nogil:
    cdef Route* route
    cdef int i
    for i in range(ROUTE_BUCKETS):
        while ud.buckets[i] != NULL:
            route = ud.buckets[i]
            ud.buckets[i] = route.same_bucket
            route_destroy_handles(ud, route)
            while route.held_count > 0:
                drop_oldest(ud, route)
            free(route)
