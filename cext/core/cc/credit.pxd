# Granting credit: how a receiver shares a port's budget (budget.pxd) among senders.
#
# As in Homa and EQDS, a sender declares its demand, and may spend up to its grant. Both count
# from the start of the session, so a lost grant is repaired by the next. Unlike Homa's, senders of
# one priority take turns, whatever they have left; and the latest grant holds even if it is lower,
# so credit can be taken back from a silent peer without waiting for it.
#
# Credit for declared demand is granted only while less than the budget is outstanding. Speculative
# credit and eager allowances each have a bound of their own, on top of that.

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from cext.base.list cimport List, ListNode
from cext.core.cc.budget cimport Budget
from cext.core.cc.delay cimport Delay
from cext.core.conn.schedule cimport Due
from cext.core.context cimport Core
from cext.core.message.priority_rr cimport PriorityRr, RrNode
from cext.core.packet cimport PRIORITIES, Header, ahead, header_priority

cdef struct Credit:
    const Core* core
    Budget* budget
    PriorityRr grant_queue  # senders that want credit and may have more
    List speculating        # senders with speculative credit, oldest grant first
    uint32_t outstanding    # granted for declared demand, over all senders
    uint32_t speculative    # granted beyond demand, over all senders
    uint32_t active[PRIORITIES]     # senders with unmet demand, by priority
    uint32_t posting        # senders for which buffers wait to be filled
    uint32_t senders        # of all priorities
    uint32_t rivals         # the sum of theirs
    uint8_t most_urgent     # the first priority that has any, if one has

cdef struct Grants:
    # One sender's account on one route, in credits.
    Due* due
    const Delay* delay
    RrNode turn             # in Credit.grant_queue
    ListNode speculating
    uint32_t demand
    uint32_t granted
    uint32_t received
    uint32_t outstanding    # granted for declared demand, and not yet arrived
    uint32_t speculative    # granted beyond demand
    uint16_t window         # the sender's
    uint16_t rivals         # the sender's, while it is counted as active
    uint8_t priority        # of the sender's most urgent chunk
    int active_level        # the priority under which Credit.active counts it, plus one; or 0
    bint posted             # it is counted in Credit.posting
    bint parked             # its credit was reclaimed, and it gets no more until it sends a packet
    int64_t last_active_ns  # the last sign that its credit is in use
    uint64_t reclaims

cdef extern void credit_init(Credit* credit, Budget* budget) noexcept nogil
cdef extern void grants_init(
    Grants* grants, Due* due, const Delay* delay, uint32_t origin) noexcept nogil
cdef extern void credit_on_new_demand(
    Credit* credit, Grants* grants, const Header* header) noexcept nogil
# Counts a chunk's first arrival. Its sender may get no more until an ACK is due.
cdef extern void credit_on_chunk(Credit* credit, Grants* grants, uint32_t cost) noexcept nogil
# Grants to the sender whose turn it is a chunk's cost, or more if nobody else waits. Returns its
# account, or NULL if it has its share already. Call it only while credit_can_grant.
cdef extern Grants* credit_grant_next(Credit* credit) noexcept nogil
# Grants ahead of demand for the buffers that are posted for a sender, if none awaits its turn.
cdef extern void credit_speculate(
    Credit* credit, Grants* grants, uint64_t posted_credits) noexcept nogil
# The bytes of eager messages that each of so many senders may have on their way.
cdef extern uint32_t credit_eager_allowance(const Credit* credit, uint32_t senders) noexcept nogil
# When the sender's unused credit is to be reclaimed, or NEVER.
cdef extern int64_t credit_deadline(const Credit* credit, const Grants* grants) noexcept nogil
cdef extern void credit_reclaim(Credit* credit, Grants* grants) noexcept nogil
cdef extern void credit_remove(Credit* credit, Grants* grants) noexcept nogil


cdef inline bint demand_differs(const Grants* grants, const Header* header) noexcept nogil:
    return (
        header.demand != grants.demand or header.window != grants.window
        or header_priority(header) != grants.priority or grants.parked)


cdef inline void credit_on_demand(
    Credit* credit, Grants* grants, const Header* header,
) noexcept nogil:
    # Takes the demand from a packet that is newer than any before it. Most say nothing new.
    if demand_differs(grants, header) or header.rivals != grants.rivals:
        credit_on_new_demand(credit, grants, header)


cdef inline bint credit_can_grant(const Credit* credit) noexcept nogil:
    return credit.grant_queue.occupied != 0 and credit.outstanding < credit.budget.limit


cdef inline void credit_set_posted(Credit* credit, Grants* grants, bint posted) noexcept nogil:
    credit.posting += posted - grants.posted
    grants.posted = posted


cdef inline bint grants_await_credit(const Grants* grants) noexcept nogil:
    return ahead(grants.demand, grants.granted) > 0 and not grants.parked
