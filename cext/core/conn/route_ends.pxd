# The two ends of a route: one of this engine's ports, and one of the peer's. Packets are numbered
# for each route, since what they say of credit and the window holds only for their own.

from libc.stdint cimport uint32_t, uint64_t

from cext.core.conn.session cimport Session
from cext.core.packet cimport PORTS_MAX, Address, ahead

cdef struct RouteEnds:
    uint64_t id             # in the pool of routes; 0 if these ends serve only one greeting
    Session* session
    uint32_t pair
    bint sending            # this end has chosen the route; otherwise it only answers on it
    Address address         # of the peer's port
    void* wire_state        # the wire keeps here what it needs for that address; starts as NULL
    uint64_t number         # of the next packet; only the low half travels, and 0 means "none"
    uint32_t newest_header  # number of the newest packet to arrive; older ones' demand is stale
    uint32_t newest_grant   # number of the newest control packet; older ones' grants are stale


cdef inline void ends_init(RouteEnds* ends, Session* session, uint32_t pair) noexcept nogil:
    ends.session = session
    ends.pair = pair
    ends.address = session.ports.each[pair % PORTS_MAX]
    ends.wire_state = NULL
    ends.number = (<uint64_t>1 << 32) + session.core.config.origin


cdef inline void ends_on_established(RouteEnds* ends) noexcept nogil:
    ends.newest_header = ends.newest_grant = ends.session.remote_origin - 1


cdef inline void ends_set_sending(RouteEnds* ends, bint sending) noexcept nogil:
    # What the wire knew of the address may date from when the route did not work.
    ends.sending = sending
    ends.wire_state = NULL


cdef inline uint32_t ends_take_number(RouteEnds* ends) noexcept nogil:
    ends.number += 1
    return <uint32_t>(ends.number - 1)


cdef inline bint ends_on_header(RouteEnds* ends, uint32_t number) noexcept nogil:
    # Notes an arrival, and says whether it is the newest so far.
    if ahead(number, ends.newest_header) <= 0:
        return False
    ends.newest_header = number
    if ahead(number, ends.newest_grant) > 1 << 30:
        ends.newest_grant += 1 << 29        # keeps the two close enough for `ahead` to compare
    return True


cdef inline bint ends_on_grant(RouteEnds* ends, uint32_t number) noexcept nogil:
    # Notes the arrival of a control packet, and says whether it is the newest of those.
    if ahead(number, ends.newest_grant) <= 0:
        return False
    ends.newest_grant = number
    return True
