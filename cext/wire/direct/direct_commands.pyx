from libc.stdint cimport uint32_t
from libc.stdlib cimport calloc, free

from cext.base.check cimport check
from cext.base.fault cimport Fault
from cext.base.list cimport List, list_append, list_first, list_next, list_pop, list_remove
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport atomic_set
from cext.core.pipe_api cimport (
    QP_ACCEPT, QP_CONNECT, QP_CREATE, QP_DESTROY, QpCommand, core_has_qp_commands,
    core_next_qp_command, core_qp_command_done)
from cext.wire.direct.direct_mr cimport direct_revoke_mrs
from cext.wire.direct.direct_rc_qp cimport rc_qp_destroy, rc_qp_init, rc_qp_stop
from cext.wire.direct.direct_state cimport QP_DISCARD, QP_DRAIN
from cext.wire.verbs.control_thread cimport (
    PRIORITY_BACKGROUND, PRIORITY_DESTROY, PRIORITY_FIRST_CONNECT, PRIORITY_FIRST_PIPE,
    PRIORITY_MORE_CONNECTS, control_thread_stop, control_thread_submit, in_outage)
from cext.wire.verbs.verbs cimport may_warn, verbs_fault


cdef void submit(Direct* direct, RcQp* rc, int command) noexcept nogil:
    cdef int priority = PRIORITY_DESTROY
    if command in (QP_ACCEPT, QP_CONNECT) and direct.ud.port.is_ethernet:
        priority = PRIORITY_FIRST_CONNECT if rc.is_first else PRIORITY_MORE_CONNECTS
    elif command in (QP_CREATE, QP_ACCEPT, QP_CONNECT):
        priority = PRIORITY_FIRST_PIPE if rc.is_first else PRIORITY_BACKGROUND
    rc.command = command
    control_thread_submit(&direct.ud.control, &rc.work, priority)


cdef public void direct_submit_deferred(Direct* direct, bint is_sender) noexcept nogil:
    # The core's bound on QPs holds only if none is created ahead of an earlier QP_DESTROY.
    cdef List* deferred = &direct.deferred[is_sender]
    cdef RcQp* rc = <RcQp*>list_first(deferred)
    if direct.srq.renewing and not is_sender:
        return
    while rc != NULL and rc.destroys_ahead <= direct.destroys_done[is_sender]:
        list_pop(deferred)
        direct.srq.users += not is_sender
        submit(direct, rc, QP_CREATE if is_sender else QP_ACCEPT)
        rc = <RcQp*>list_first(deferred)


cdef void add_qp(Direct* direct, Core* core, const QpCommand* command) noexcept nogil:
    cdef RcQp* rc = <RcQp*>calloc(1, sizeof(RcQp))
    if rc == NULL:
        core_qp_command_done(core, command.pipe, NULL, NULL, "no memory for a queue pair")
        return
    atomic_set(&direct.ud.wire.has_piped, True)
    rc_qp_init(direct, rc)
    rc.pipe = command.pipe
    rc.is_sender = command.kind == QP_CREATE
    rc.is_first = command.first
    rc.address = command.address
    rc.remote = command.remote
    rc.flow_label = command.flow_label
    rc.destroys_ahead = direct.destroys_started[rc.is_sender]
    list_append(&direct.qps, &rc.node, rc)
    list_append(&direct.deferred[rc.is_sender], &rc.work.node, rc)
    direct_submit_deferred(direct, rc.is_sender)


cdef public int direct_take_commands(Direct* direct, Core* core) noexcept nogil:
    cdef QpCommand command
    cdef RcQp* rc
    cdef int count = 0
    cdef uint32_t port = direct.ud.wire.port
    while core_has_qp_commands(core, port) and core_next_qp_command(core, port, &command):
        count += 1
        rc = <RcQp*>command.qp
        if command.kind == QP_CONNECT:
            rc.remote = command.remote
            submit(direct, rc, QP_CONNECT)
        elif command.kind == QP_DESTROY:
            rc.broken = True        # so that the flush errors which follow are not reported
            direct.destroys_started[rc.is_sender] += 1
            submit(direct, rc, QP_DESTROY if rc.is_sender else QP_DRAIN)
        else:
            add_qp(direct, core, &command)
    return count


cdef void free_qp(Direct* direct, RcQp* rc) noexcept nogil:
    # Frees an RcQp whose verbs QP is gone, and takes back its send slots.
    if rc.oldest != NULL:
        rc.newest.next = direct.free_slots
        direct.free_slots = rc.oldest
    direct.srq.users -= not rc.is_sender
    direct.empty_writes -= rc.prompting
    list_remove(&direct.landed, &rc.landed_node)
    list_remove(&direct.unprompted, &rc.unprompted)
    list_remove(&direct.qps, &rc.node)
    free(rc)


cdef void report_failure(Direct* direct, Core* core, RcQp* rc) noexcept nogil:
    cdef Fault fault
    verbs_fault(&fault, direct.ud.port.name, rc.failed_action, rc.error)
    if not in_outage(&direct.ud.control) and may_warn(&direct.ud.next_warning_ns):
        log_write(LOG_WARN, "%s", fault.text)
    core_qp_command_done(core, rc.pipe, NULL, NULL, fault.text)
    # The core already knows a QP that failed to connect, and will have it destroyed.
    if rc.command != QP_CONNECT:
        free_qp(direct, rc)


cdef void remove_from_bucket(Direct* direct, RcQp* rc) noexcept nogil:
    cdef RcQp** place = &direct.buckets[rc.local.number % QP_BUCKETS]
    while place[0] != rc:
        check(place[0] != NULL, "a receiving QP is in the table until it is destroyed")
        place = &place[0].next_in_bucket
    place[0] = rc.next_in_bucket


cdef void report_destroyed(Direct* direct, Core* core, RcQp* rc) noexcept nogil:
    cdef bint is_sender = rc.is_sender
    check(rc.qp == NULL, "the core hears that a QP is destroyed only once it can touch no memory")
    if not is_sender:
        remove_from_bucket(direct, rc)
        direct.srq.destroys += 1
        direct.srq.recent_destroys += 1
    core_qp_command_done(core, rc.pipe, NULL, NULL, NULL)
    free_qp(direct, rc)
    direct.ud.wire.queue_pairs -= 1
    direct.destroys_done[is_sender] += 1
    direct_submit_deferred(direct, is_sender)


cdef public void direct_on_command_done(Direct* direct, Core* core, RcQp* rc) noexcept nogil:
    cdef RcQp** bucket = &direct.buckets[rc.local.number % QP_BUCKETS]
    if rc.command == QP_DRAIN:
        submit(direct, rc, QP_DESTROY)
    elif rc.command == QP_DESTROY:
        report_destroyed(direct, core, rc)
    elif rc.error != 0 and rc.command != QP_CONNECT and rc.qp != NULL:
        submit(direct, rc, QP_DISCARD)
    elif rc.error != 0:
        report_failure(direct, core, rc)
    else:
        if rc.command == QP_ACCEPT:
            rc.next_in_bucket = bucket[0]
            bucket[0] = rc
        direct.ud.wire.queue_pairs += rc.command != QP_CONNECT
        core_qp_command_done(core, rc.pipe, rc, &rc.local, NULL)


cdef public void direct_stop_all_qps(Direct* direct) noexcept nogil:
    cdef RcQp* rc = <RcQp*>list_first(&direct.qps)
    control_thread_stop(&direct.ud.control)
    while rc != NULL:
        rc.broken = True
        if rc.qp != NULL and not rc.is_sender:
            rc_qp_stop(direct, rc)
        rc = <RcQp*>list_next(&rc.node)


cdef public void direct_destroy_all_qps(Direct* direct) noexcept nogil:
    cdef RcQp* rc
    control_thread_stop(&direct.ud.control)
    cdef bint all_destroyed = rc_qp_destroy(direct, &direct.flusher.rc)
    while direct.qps.first != NULL:
        rc = <RcQp*>list_first(&direct.qps)
        all_destroyed &= rc_qp_destroy(direct, rc)
        free_qp(direct, rc)
    if not all_destroyed:
        direct_revoke_mrs(direct)
    direct.ud.wire.queue_pairs = direct.ud.qp_count
