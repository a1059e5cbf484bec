# Checks from one host's packets alone that it sends nothing beyond its credit: on each route, its
# distinct chunks never cost more than the highest grant that reached it. The audit works out the
# costs for itself, from the sizes in the two hellos.

from libc.stdint cimport uint32_t, uint64_t

from cext.base.list cimport List, ListNode
from cext.core.api cimport Config, Packet
from cext.core.packet cimport PORTS_MAX, SEQUENCE_SPAN
from cext.sim.violation cimport Violations

cdef struct Account:
    ListNode node
    uint64_t session        # the receiver's id for the audited host
    uint32_t copy_bytes     # the largest payload with plain memory at either end
    uint32_t credit_bytes   # what one credit pays for
    uint32_t granted[PORTS_MAX * PORTS_MAX]     # credits, from zero, by pair of ports
    uint32_t spent[PORTS_MAX * PORTS_MAX]
    uint64_t seen[SEQUENCE_SPAN]    # the latest sequence number in each residue class, plus one
    uint32_t costs[SEQUENCE_SPAN]   # what those chunks cost

cdef struct CreditAudit:
    Violations* violations
    const Config* config    # the audited host's
    List accounts           # most recently used last

# Notes the grant, or the sizes, in a packet that has reached this port of the host.
cdef extern void audit_arrival(
    CreditAudit* audit, uint32_t port, const char* packet, size_t length) noexcept nogil
# Counts a chunk that the host sends.
cdef extern void audit_chunk(CreditAudit* audit, const Packet* packet) noexcept nogil
cdef extern void audit_destroy(CreditAudit* audit) noexcept nogil
