from libc.stdlib cimport calloc, free

from cext.base.fault cimport Fault
from cext.base.list cimport List, list_append, list_first, list_pop, list_remove
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport atomic_get
from cext.core.api cimport Core
from cext.core.pipe.commands cimport QP_CONNECT, QP_CREATE, QP_DESTROY, QpCommand
from cext.core.pipe_api cimport core_has_qp_commands, core_next_qp_command, core_qp_command_done
from cext.wire.direct.direct_ends cimport end_destroy
from cext.wire.direct.direct_memory cimport memory_revoke
from cext.wire.direct.direct_state cimport (
    END_BUCKETS, STEP_CONNECT, STEP_DESTROY, STEP_JOIN, STEP_OPEN, STEP_STOP, Direct, End, Step)
from cext.wire.ud.ud_keeper cimport keeper_ask
from cext.wire.ud.ud_state cimport CHORE_PIPE, RANK_CLOSING, RANK_GROWTH, RANK_USUAL, may_warn
from cext.wire.verbs.verbs cimport verbs_fault


cdef void ask(Direct* direct, End* end, Step step) noexcept nogil:
    end.step = step
    keeper_ask(
        &direct.ud, &end.chore,
        RANK_CLOSING if step == STEP_STOP or step == STEP_DESTROY else end.rank)


cdef public void orders_release_deferred(Direct* direct, bint outgoing) noexcept nogil:
    # The core's bound on queue pairs holds only if none is made ahead of an earlier close.
    cdef List* deferred = &direct.deferred[outgoing]
    cdef End* end = <End*>list_first(deferred)
    if direct.receives.renewing and not outgoing:
        return
    while end != NULL and end.closes_ahead <= direct.closes_done[outgoing]:
        list_pop(deferred)
        direct.receives.users += not outgoing
        ask(direct, end, STEP_OPEN if outgoing else STEP_JOIN)
        end = <End*>list_first(deferred)


cdef void make(Direct* direct, Core* core, const QpCommand* order) noexcept nogil:
    cdef End* end = <End*>calloc(1, sizeof(End))
    if end == NULL:
        core_qp_command_done(core, order.pipe, NULL, NULL, "no memory for a queue pair")
        return
    end.chore.kind = CHORE_PIPE
    end.pipe = order.pipe
    end.outgoing = order.kind == QP_CREATE
    end.rank = RANK_USUAL if order.first else RANK_GROWTH
    end.address = order.address
    end.remote = order.remote
    end.label = order.flow_label
    end.closes_ahead = direct.closes_ordered[end.outgoing]
    list_append(&direct.ends, &end.member, end)
    list_append(&direct.deferred[end.outgoing], &end.chore.link, end)
    orders_release_deferred(direct, end.outgoing)


cdef public int orders_take(Direct* direct, Core* core) noexcept nogil:
    cdef QpCommand order
    cdef End* end
    cdef int count = 0
    while core_has_qp_commands(core) and core_next_qp_command(core, &order):
        count += 1
        end = <End*>order.qp
        if order.kind == QP_CONNECT:
            end.remote = order.remote
            ask(direct, end, STEP_CONNECT)
        elif order.kind == QP_DESTROY:
            end.broken = True       # so that the errors which follow are not news
            direct.closes_ordered[end.outgoing] += 1
            ask(direct, end, STEP_DESTROY if end.outgoing else STEP_STOP)
        else:
            make(direct, core, &order)
    return count


cdef void forget(Direct* direct, End* end) noexcept nogil:
    if end.oldest != NULL:
        end.newest.next = direct.free_sends
        direct.free_sends = end.oldest
    direct.receives.users -= not end.outgoing
    direct.probes -= end.probing
    list_remove(&direct.unprobed, &end.unprobed)
    list_remove(&direct.ends, &end.member)
    free(end)


cdef void report_failure(Direct* direct, Core* core, End* end) noexcept nogil:
    cdef Fault fault
    verbs_fault(&fault, direct.ud.port.name, end.action, end.error)
    if atomic_get(&direct.ud.keeper.outage) == 0 and may_warn(&direct.ud.next_warning_ns):
        log_write(LOG_WARN, "%s", fault.text)
    core_qp_command_done(core, end.pipe, NULL, NULL, fault.text)
    if end.step != STEP_CONNECT:
        forget(direct, end)


cdef void report_closed(Direct* direct, Core* core, End* end) noexcept nogil:
    cdef bint outgoing = end.outgoing
    core_qp_command_done(core, end.pipe, NULL, NULL, NULL)
    forget(direct, end)
    direct.ud.wire.queue_pairs -= 1
    direct.closes_done[outgoing] += 1
    orders_release_deferred(direct, outgoing)


cdef void unlist(Direct* direct, End* end) noexcept nogil:
    cdef End** place = &direct.buckets[end.local.number % END_BUCKETS]
    while place[0] != end:
        place = &place[0].same_bucket
    place[0] = end.same_bucket


cdef public void orders_settle(Direct* direct, Core* core, End* end) noexcept nogil:
    cdef End** bucket = &direct.buckets[end.local.number % END_BUCKETS]
    if end.step == STEP_STOP:
        ask(direct, end, STEP_DESTROY)
    elif end.step == STEP_DESTROY:
        if not end.outgoing:
            unlist(direct, end)
            direct.receives.closes += 1
            direct.receives.latest_closes += 1
        report_closed(direct, core, end)
    elif end.error != 0:
        report_failure(direct, core, end)
    else:
        if end.step == STEP_JOIN:
            end.same_bucket = bucket[0]
            bucket[0] = end
        direct.ud.wire.queue_pairs += end.step != STEP_CONNECT
        core_qp_command_done(core, end.pipe, end, &end.local, NULL)


cdef public void orders_destroy_ends(Direct* direct) noexcept nogil:
    cdef End* end
    cdef bint all_gone = end_destroy(direct, &direct.flusher.end)
    while direct.ends.first != NULL:
        end = <End*>list_first(&direct.ends)
        all_gone &= end_destroy(direct, end)
        forget(direct, end)
    if not all_gone:
        memory_revoke(direct)
    direct.ud.wire.queue_pairs = direct.ud.pair_count
