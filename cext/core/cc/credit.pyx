from cext.base.check cimport check
from cext.base.list cimport list_append, list_first, list_remove
from cext.base.rare cimport Apart
from cext.core.cc.budget cimport (
    budget_most_chunks, budget_on_exhausted, budget_on_idle, budget_set_senders)
from cext.core.conn.schedule cimport schedule_ack
from cext.core.context cimport NEVER, scaled
from cext.core.message.priority_rr cimport rr_add, rr_move_back, rr_next, rr_remove
from cext.core.packet cimport EAGER_ALLOWANCE_MAX
from cext.core.tuning cimport CreditTuning


cdef public void credit_init(Credit* credit, Budget* budget) noexcept nogil:
    credit.core = budget.core
    credit.budget = budget


cdef public void grants_init(
    Grants* grants, Due* due, const Delay* delay, uint32_t origin,
) noexcept nogil:
    grants.due = due
    grants.delay = delay
    grants.demand = grants.granted = grants.received = origin


cdef inline uint32_t fair_share(const Credit* credit, const Grants* grants) noexcept nogil:
    # A slow sender must not sit on credit that others could use, or that its own window could not.
    cdef const CreditTuning* tuning = &credit.core.tuning.credit
    cdef uint32_t equals = credit.active[grants.priority]
    cdef uint32_t budget = credit.budget.limit
    cdef uint32_t chunk = credit.core.chunk_credits
    cdef int most = min(
        (budget // equals if equals > 1 else budget) + tuning.share_spare_chunks * chunk,
        scaled(grants.window, 1 + credit.core.tuning.window.slow_start_gain)
        + credit.budget.late_credits + tuning.window_spare_chunks * chunk)
    # The budget can exceed one window, and the rest would queue before a lone urgent sender.
    if credit.most_urgent < grants.priority and credit.active[credit.most_urgent] == 1:
        return min(most, max(1, ahead(
            scaled(budget, tuning.less_urgent_share), credit.outstanding - grants.outstanding)))
    return most


cdef inline void requeue(Credit* credit, Grants* grants) noexcept nogil:
    if grants_await_credit(grants) and grants.outstanding < fair_share(credit, grants):
        rr_add(&credit.grant_queue, &grants.turn, grants, grants.priority)
    else:
        rr_remove(&credit.grant_queue, &grants.turn)


cdef inline void count_active(Credit* credit, int level, int change) noexcept nogil:
    credit.active[level] += change
    credit.senders += change
    credit.most_urgent = 0
    while credit.most_urgent < PRIORITIES and credit.active[credit.most_urgent] == 0:
        credit.most_urgent += 1


cdef void count_rivals(Credit* credit, Grants* grants, uint16_t rivals) noexcept nogil:
    credit.rivals += rivals - grants.rivals
    grants.rivals = rivals
    budget_set_senders(
        credit.budget, credit.senders,
        min(credit.rivals // credit.senders, credit.senders - 1) if credit.senders != 0 else 0)


cdef Apart recompute(Credit* credit, Grants* grants) noexcept nogil:
    # Derives the rest of the account, and the totals, from demand, granted and received.
    check(credit.outstanding >= grants.outstanding, "the total holds each sender's credit")
    check(credit.speculative >= grants.speculative, "the total holds each speculative grant")
    if ahead(grants.received, grants.granted) > 0:
        grants.granted = grants.received
    if ahead(grants.received, grants.demand) > 0:
        grants.demand = grants.received
    cdef uint32_t wanted = grants.demand - grants.received
    cdef uint32_t held = grants.granted - grants.received
    cdef uint32_t outstanding = min(wanted, held)
    if outstanding != 0 and grants.outstanding == 0:
        grants.last_active_ns = credit.core.now_ns
    credit.outstanding += outstanding - grants.outstanding
    credit.speculative += held - outstanding - grants.speculative
    grants.outstanding = outstanding
    grants.speculative = held - outstanding
    if grants.speculative == 0:
        list_remove(&credit.speculating, &grants.speculating)
    elif grants.speculating.owner == NULL:
        list_append(&credit.speculating, &grants.speculating, grants)

    cdef int level = grants.priority + 1 if wanted != 0 and not grants.parked else 0
    if level != grants.active_level:
        if grants.active_level != 0:
            count_active(credit, grants.active_level - 1, -1)
        if level != 0:
            count_active(credit, level - 1, 1)
        grants.active_level = level
        count_rivals(credit, grants, grants.rivals if level != 0 else 0)
    requeue(credit, grants)
    # Reclaimed credit is not idleness: a slow link has its credit reclaimed until its gap is known.
    if wanted == 0 and credit.outstanding == 0 and credit.grant_queue.occupied == 0:
        budget_on_idle(credit.budget)


cdef void take_back_excess(Credit* credit, Grants* grants) noexcept nogil:
    # Credit for demand that another route has met is now speculative, and must fit that bound.
    cdef int excess = min(<int>grants.speculative, <int>credit.speculative - <int>(
        credit.budget.credits * credit.core.tuning.credit.speculative_share))
    if excess > 0:
        grants.granted -= excess
        recompute(credit, grants)
        schedule_ack(grants.due)


cdef public void credit_on_new_demand(
    Credit* credit, Grants* grants, const Header* header,
) noexcept nogil:
    cdef bint has_fallen = ahead(header.demand, grants.demand) < 0
    if demand_differs(grants, header):
        grants.demand = header.demand
        grants.window = header.window
        grants.priority = header_priority(header) % PRIORITIES
        grants.parked = False
        recompute(credit, grants)
    if has_fallen:
        take_back_excess(credit, grants)
    if header.rivals != grants.rivals and grants.active_level != 0:
        count_rivals(credit, grants, header.rivals)


cdef public void credit_on_chunk(Credit* credit, Grants* grants, uint32_t cost) noexcept nogil:
    grants.received += cost
    grants.last_active_ns = credit.core.now_ns
    if grants.outstanding > cost:   # the usual case, in which little of the account changes
        grants.outstanding -= cost
        credit.outstanding -= cost
        if grants.due.ack:
            requeue(credit, grants)
    else:
        recompute(credit, grants)


cdef public Grants* credit_grant_next(Credit* credit) noexcept nogil:
    check(credit_can_grant(credit), "credit for demand is granted only within the budget")
    cdef Grants* grants = <Grants*>rr_next(&credit.grant_queue, credit.core)
    cdef uint32_t share = fair_share(credit, grants)
    if grants.outstanding >= share:
        rr_remove(&credit.grant_queue, &grants.turn)
        return NULL
    check(grants_await_credit(grants), "credit is granted only for declared demand")
    if grants.outstanding == 0:
        grants.last_active_ns = credit.core.now_ns
    cdef uint32_t amount = credit.core.chunk_credits
    if credit.senders == 1:
        amount *= (min(
            share - grants.outstanding, credit.budget.limit - credit.outstanding) - 1) // amount + 1
    amount = min(amount, grants.demand - grants.granted)
    grants.granted += amount
    grants.outstanding += amount
    credit.outstanding += amount
    if grants.granted == grants.demand or grants.outstanding >= share:
        rr_remove(&credit.grant_queue, &grants.turn)
    elif credit.senders == 1:
        # It has the whole budget, and what arrives of that is granted again with each ACK.
        rr_remove(&credit.grant_queue, &grants.turn)
        budget_on_exhausted(credit.budget)
    else:
        rr_move_back(&credit.grant_queue, &grants.turn, grants.priority)
    return grants


cdef inline int64_t reclaim_time(const Credit* credit, const Grants* grants) noexcept nogil:
    cdef int64_t round_ns = <int64_t>(credit.budget.gap_ns * credit.budget.limit)
    return grants.last_active_ns + credit.core.tuning.credit.reclaim_rounds * (
        grants.delay.timeout_ns + round_ns)


cdef public void credit_speculate(
    Credit* credit, Grants* grants, uint64_t posted_credits,
) noexcept nogil:
    credit_set_posted(credit, grants, posted_credits != 0)
    if (posted_credits == 0 or credit.grant_queue.occupied != 0
            or ahead(grants.demand, grants.granted) > 0):
        return
    cdef uint32_t limit = <uint32_t>(
        credit.budget.credits * credit.core.tuning.credit.speculative_share)
    if posted_credits == 1:
        # Such a message is seldom a full packet, and asking for credit would cost as much again.
        limit = max(limit, min(
            <uint32_t>scaled(limit, credit.core.tuning.credit.one_packet_factor),
            <uint32_t>budget_most_chunks(credit.core)))
    # Equal shares keep an all-to-all even from its start.
    cdef uint32_t share = max(limit // credit.posting, min(limit, credit.core.chunk_credits))
    cdef uint32_t wanted = min(posted_credits, <uint64_t>share)
    cdef uint32_t held = grants.outstanding + grants.speculative
    cdef Grants* oldest
    if held >= wanted:
        return
    # Take back speculative credit that others have left unused for too long. A sender that also has
    # outstanding credit is left to its timer, or two such senders could rob each other for ever.
    list_remove(&credit.speculating, &grants.speculating)
    while credit.speculative + wanted - held > limit:
        oldest = <Grants*>list_first(&credit.speculating)
        if oldest == NULL or oldest.outstanding != 0 or (
                credit.core.now_ns < reclaim_time(credit, oldest)):
            break
        oldest.granted -= oldest.speculative
        recompute(credit, oldest)
        schedule_ack(oldest.due)
    if credit.speculative < limit:
        grants.granted += min(wanted - held, limit - credit.speculative)
        if grants.outstanding == 0:
            grants.last_active_ns = credit.core.now_ns
    recompute(credit, grants)


cdef public uint32_t credit_eager_allowance(const Credit* credit, uint32_t senders) noexcept nogil:
    cdef const Core* core = credit.core
    cdef double total = credit.budget.credits * core.credit_bytes * core.tuning.credit.eager_share
    return <uint32_t>min(total / senders, <double>EAGER_ALLOWANCE_MAX)


cdef public int64_t credit_deadline(const Credit* credit, const Grants* grants) noexcept nogil:
    return reclaim_time(credit, grants) if grants.outstanding != 0 else NEVER


cdef public void credit_reclaim(Credit* credit, Grants* grants) noexcept nogil:
    grants.granted = grants.received
    grants.parked = True
    grants.reclaims += 1
    recompute(credit, grants)


cdef public void credit_remove(Credit* credit, Grants* grants) noexcept nogil:
    credit_set_posted(credit, grants, False)
    grants.demand = grants.granted = grants.received
    recompute(credit, grants)
    check(
        grants.turn.node.owner == NULL and grants.speculating.owner == NULL,
        "a sender without demand or credit is in no list")
