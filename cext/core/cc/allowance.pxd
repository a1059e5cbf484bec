# The sender's side of credit (credit.pxd): what it has been granted on one route, and has spent.
# Both count from the start of the session. Every route that sends may spend on the whole backlog.

from libc.stdint cimport UINT32_MAX, uint8_t, uint32_t, uint64_t

from cext.base.check cimport check
from cext.core.context cimport Core
from cext.core.packet cimport FLAG_CREDIT_PENDING, ahead

cdef struct Allowance:
    const uint64_t* backlog  # the peer's; or `nothing`, while the route does not send
    uint32_t spent
    uint32_t granted        # the peer's latest grant
    bint use_credit
    bint starved            # the link went idle for want of credit; the next chunk says so
    bint demand_known       # the peer has said that more credit will follow
    uint64_t waits          # times that the backlog ran out of credit
    uint64_t nothing


cdef inline void allowance_init(Allowance* allowance, const Core* core) noexcept nogil:
    allowance.backlog = &allowance.nothing
    allowance.use_credit = core.config.use_credit
    allowance.spent = allowance.granted = core.config.origin


cdef inline void allowance_set_backlog(
    Allowance* allowance, const uint64_t* backlog,
) noexcept nogil:
    # With NULL the route stops sending. The peer may take back its credit meanwhile.
    allowance.backlog = backlog if backlog != NULL else &allowance.nothing
    allowance.granted = allowance.spent
    allowance.demand_known = False


cdef inline bint allowance_is_short(const Allowance* allowance) noexcept nogil:
    return (
        ahead(allowance.granted, allowance.spent) <= 0 and allowance.backlog[0] != 0
        and allowance.use_credit)


cdef inline uint32_t allowance_left(const Allowance* allowance) noexcept nogil:
    check(not allowance_is_short(allowance), "a chunk needs credit")
    return allowance.granted - allowance.spent if allowance.use_credit else UINT32_MAX


cdef inline void allowance_on_backlog_cut(Allowance* allowance) noexcept nogil:
    if allowance.backlog[0] == 0:
        allowance.demand_known = False


cdef inline void allowance_spend(Allowance* allowance, uint32_t credits) noexcept nogil:
    allowance.spent += credits
    allowance.waits += allowance_is_short(allowance)


cdef inline void allowance_on_grant(
    Allowance* allowance, uint32_t grant, uint8_t flags, bint starved,
) noexcept nogil:
    # `starved` says that the link went idle while this grant was awaited.
    allowance.starved |= starved
    allowance.granted = grant
    allowance.demand_known = flags & FLAG_CREDIT_PENDING and allowance.backlog[0] != 0


cdef inline bint allowance_take_starved(Allowance* allowance) noexcept nogil:
    cdef bint starved = allowance.starved
    allowance.starved = False
    return starved
