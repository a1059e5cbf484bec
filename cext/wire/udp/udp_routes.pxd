from cext.core.packet cimport Address

cdef enum:
    ROUTE_AS_IT_IS = 1      # it leaves by the interface, stays in this host, or does not exist
    ROUTE_ON_REQUEST = 2    # the interface leads there, but the kernel prefers another
    ROUTE_ELSEWHERE = 3     # only another interface leads there

# Which of these holds for packets from `source`, an address of the interface with this index.
cdef extern int route_from(const Address* source, int interface, const Address* to) noexcept nogil
