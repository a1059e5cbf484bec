# Making packets leave by the wire's own interface. Linux routes by destination alone, whatever
# address a socket is bound to, so where two NICs lead to a peer it sends everything by the first.

from cext.core.packet cimport Address

cdef enum:
    ROUTE_DEFAULT = 1       # the route leaves by the interface, stays in this host, or is missing
    ROUTE_IF_NAMED = 2      # the interface leads there, but the kernel prefers another
    ROUTE_ELSEWHERE = 3     # only another interface leads there

# Returns the ROUTE_ value for packets from `source`, an address of the interface with this index.
cdef extern int udp_classify_route(
    const Address* source, int interface, const Address* to) noexcept nogil
