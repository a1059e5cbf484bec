from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from cext.base.check cimport check
from cext.base.fault cimport E_DEVICE, E_MEMORY, OK, fault_set
from cext.base.list cimport list_append, list_first, list_next, list_pop
from cext.core.api cimport core_note_event
from cext.wire.direct.direct_mr cimport direct_is_registered
from cext.wire.direct.direct_state cimport (
    FLUSH_DEPTH, QP_DISCARD, QP_LOOPBACK, WR_FLUSH, Flush, Flusher, all_slots_bytes)
from cext.wire.verbs.control_thread cimport PRIORITY_SHARED, control_thread_submit, in_outage
from cext.wire.verbs.verbs cimport (
    IBV_SEND_SIGNALED, IBV_WC_SUCCESS, IBV_WR_RDMA_READ, STATUS_TEXT_BYTES, ibv_post_send,
    ibv_send_wr, ibv_sge, verbs_access_remedy, verbs_describe_wc, verbs_fault)

cdef enum:
    FAILURES_MAX = 4            # in a row end the wire; after fewer, a new QP may mend the fault


cdef void count_failure(Direct* direct) noexcept nogil:
    direct.flusher.ready = False
    direct.flusher.failures += not in_outage(&direct.ud.control)


cdef void submit(Direct* direct, int command) noexcept nogil:
    direct.flusher.busy = True
    direct.flusher.ready = False
    direct.flusher.rc.command = command
    control_thread_submit(&direct.ud.control, &direct.flusher.rc.work, PRIORITY_SHARED)


cdef inline bint needs_no_read(const Direct* direct) noexcept nogil:
    return direct.ud.wire.siblings != NULL and (
        direct.srq.users == 0 or in_outage(&direct.ud.control))


cdef void post_reads(Direct* direct) noexcept nogil:
    # Posts what the QP has room for. If the QP does not work, it asks for a new one instead.
    cdef Flusher* flusher = &direct.flusher
    cdef ibv_send_wr wr
    cdef ibv_send_wr* bad_wr
    cdef ibv_sge sge
    cdef int error
    memset(&wr, 0, sizeof(wr))
    sge.addr = <uint64_t>(direct.memory + all_slots_bytes(direct))
    sge.length = 1
    sge.lkey = direct.mr.lkey
    wr.wr_id = WR_FLUSH
    wr.opcode = IBV_WR_RDMA_READ
    wr.send_flags = IBV_SEND_SIGNALED
    wr.sg_list = &sge
    wr.num_sge = 1
    while flusher.ready and flusher.first_unposted != NULL and flusher.inflight < FLUSH_DEPTH:
        wr.remote_addr = flusher.first_unposted.address
        wr.rkey = flusher.first_unposted.rkey
        error = ibv_post_send(flusher.rc.qp, &wr, &bad_wr)
        if error != 0:
            verbs_fault(&flusher.fault, direct.ud.port.name, "post a read of GPU memory", error)
            count_failure(direct)
        flusher.inflight += 1
        flusher.first_unposted = <Flush*>list_next(&flusher.first_unposted.node)
    if not (flusher.ready or flusher.busy or in_outage(&direct.ud.control)):
        submit(direct, QP_LOOPBACK)


cdef public int flusher_add(
    Wire* wire, const char* address, const Registration* registration, uint64_t* ticket,
    Fault* fault,
) noexcept nogil:
    cdef Direct* direct = <Direct*>wire
    cdef Flusher* flusher = &direct.flusher
    if flusher.flushes.first == NULL and needs_no_read(direct):
        flusher.last_ticket += 1
        ticket[0] = wire.flushed = flusher.last_ticket
        return OK
    cdef Flush* flush = <Flush*>list_pop(&flusher.spare)
    if flush == NULL:
        flush = <Flush*>malloc(sizeof(Flush))
        if flush == NULL:
            return fault_set(fault, E_MEMORY, "no memory for a flush")
    flush.address = <uint64_t>address
    flush.rkey = registration.rkeys[wire.port]
    list_append(&flusher.flushes, &flush.node, flush)
    if flusher.first_unposted == NULL:
        flusher.first_unposted = flush
    flusher.last_ticket += 1
    ticket[0] = flusher.last_ticket
    if not direct.dead:
        post_reads(direct)
    return OK


cdef public void flusher_on_completion(Direct* direct, Core* core, const ibv_wc* wc) noexcept nogil:
    cdef Flusher* flusher = &direct.flusher
    cdef Flush* flush = <Flush*>list_first(&flusher.flushes)
    cdef char cause[STATUS_TEXT_BYTES]
    if not flusher.ready:
        return      # every unfinished flush will be posted again, to a new QP
    check(flush != NULL and flusher.inflight > 0, "a read completes only for a posted flush")
    flusher.ready = wc.status == IBV_WC_SUCCESS
    # A read also fails if its memory has been deregistered since, but that memory needs no flush.
    if not flusher.ready and direct_is_registered(direct, flush.address, flush.rkey):
        verbs_describe_wc(direct.ud.port.verbs, wc, cause)
        fault_set(
            &flusher.fault, E_DEVICE, "%s: cannot read GPU memory to flush it (%s). %s",
            direct.ud.port.name, cause, verbs_access_remedy(True))
        count_failure(direct)
        return
    list_pop(&flusher.flushes)
    list_append(&flusher.spare, &flush.node, flush)
    flusher.inflight -= 1
    flusher.failures = 0
    direct.ud.wire.flushed += 1
    core_note_event(core)


cdef public void flusher_on_command_done(Direct* direct) noexcept nogil:
    cdef Flusher* flusher = &direct.flusher
    flusher.busy = False
    flusher.ready = flusher.has_qp = flusher.rc.qp != NULL
    flusher.inflight = 0
    flusher.first_unposted = <Flush*>list_first(&flusher.flushes)
    if flusher.rc.error != 0 and flusher.rc.command == QP_LOOPBACK:
        verbs_fault(&flusher.fault, direct.ud.port.name, flusher.rc.failed_action, flusher.rc.error)
        count_failure(direct)


cdef void skip_flushes(Direct* direct, Core* core) noexcept nogil:
    cdef Flusher* flusher = &direct.flusher
    cdef Flush* flush
    flusher.ready = False
    flusher.first_unposted = NULL
    while flusher.flushes.first != NULL:
        flush = <Flush*>list_pop(&flusher.flushes)
        list_append(&flusher.spare, &flush.node, flush)
        direct.ud.wire.flushed += 1
    core_note_event(core)


cdef public int flusher_progress(Direct* direct, Core* core, Fault* fault) noexcept nogil:
    cdef Flusher* flusher = &direct.flusher
    cdef int64_t timeout_ns = core.config.peer_timeout_ns
    if flusher.flushes.first == NULL:
        if direct.ud.wire.is_spare and direct.srq.users == 0:
            if not flusher.busy:
                submit(direct, QP_DISCARD)
        elif not flusher.ready and flusher.failures == 0:
            post_reads(direct)
        return OK
    if needs_no_read(direct):
        skip_flushes(direct, core)
        return flusher_progress(direct, core, fault)
    if flusher.failures >= FAILURES_MAX:
        fault[0] = flusher.fault
        return fault.code
    if flusher.ready or not in_outage(&direct.ud.control):
        flusher.outage_since_ns = 0
    elif flusher.outage_since_ns == 0:
        flusher.outage_since_ns = core.now_ns
    elif timeout_ns != 0 and core.now_ns - flusher.outage_since_ns > timeout_ns:
        return fault_set(
            fault, E_DEVICE, "%s:%d has stayed down, so GPU memory cannot be flushed; check its "
            "link with `rdma link`", direct.ud.port.name, direct.ud.port.number)
    post_reads(direct)
    return OK


cdef public void flusher_free(Direct* direct) noexcept nogil:
    while direct.flusher.flushes.first != NULL:
        free(list_pop(&direct.flusher.flushes))
    while direct.flusher.spare.first != NULL:
        free(list_pop(&direct.flusher.spare))
