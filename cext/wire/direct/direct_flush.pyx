from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from cext.base.fault cimport E_DEVICE, E_MEMORY, OK, Fault, fault_set
from cext.base.list cimport list_append, list_first, list_next, list_pop
from cext.base.threads cimport atomic_get
from cext.core.api cimport Core, core_note_event
from cext.wire.direct.direct_memory cimport memory_is_registered
from cext.wire.direct.direct_state cimport (
    FLUSH_DEPTH, STEP_LOOP, WORK_FLUSH, Direct, Flusher, Read, flush_target)
from cext.wire.interface cimport Wire
from cext.wire.ud.ud_keeper cimport keeper_ask
from cext.wire.ud.ud_state cimport CHORE_PIPE, RANK_USUAL
from cext.wire.verbs.verbs cimport (
    IBV_SEND_SIGNALED, IBV_WC_SUCCESS, IBV_WR_RDMA_READ, STATUS_TEXT_BYTES, ibv_post_send,
    ibv_send_wr, ibv_sge, ibv_wc, verbs_access_remedy, verbs_fault, verbs_status)

cdef enum:
    FAILURES_MAX = 4


cdef inline bint port_is_out(const Direct* direct) noexcept nogil:
    return atomic_get(&direct.ud.keeper.outage) != 0


cdef void note_failure(Direct* direct) noexcept nogil:
    direct.flusher.ready = False
    direct.flusher.failures += not port_is_out(direct)


cdef void post_reads(Direct* direct) noexcept nogil:
    cdef Flusher* flusher = &direct.flusher
    cdef ibv_send_wr request
    cdef ibv_send_wr* refused
    cdef ibv_sge target
    cdef int error
    memset(&request, 0, sizeof(request))
    target.addr = <uint64_t>flush_target(direct)
    target.length = 1
    target.lkey = direct.region.lkey
    request.wr_id = WORK_FLUSH
    request.opcode = IBV_WR_RDMA_READ
    request.send_flags = IBV_SEND_SIGNALED
    request.sg_list = &target
    request.num_sge = 1
    while flusher.ready and flusher.unposted != NULL and flusher.posted < FLUSH_DEPTH:
        request.remote_addr = flusher.unposted.address
        request.rkey = flusher.unposted.key
        error = ibv_post_send(flusher.end.queue_pair, &request, &refused)
        if error != 0:
            verbs_fault(&flusher.fault, direct.ud.port.name, "post a read of GPU memory", error)
            note_failure(direct)
        flusher.posted += 1
        flusher.unposted = <Read*>list_next(&flusher.unposted.link)
    if not (flusher.ready or flusher.busy or port_is_out(direct)):
        flusher.busy = True
        flusher.end.chore.kind = CHORE_PIPE
        flusher.end.step = STEP_LOOP
        keeper_ask(&direct.ud, &flusher.end.chore, RANK_USUAL)


cdef public int flush_start(
    Wire* wire, const char* address, uint32_t remote_key, uint64_t* ticket, Fault* fault,
) noexcept nogil:
    cdef Direct* direct = <Direct*>wire
    cdef Flusher* flusher = &direct.flusher
    cdef Read* read = <Read*>list_pop(&flusher.spare)
    if read == NULL:
        read = <Read*>malloc(sizeof(Read))
        if read == NULL:
            return fault_set(fault, E_MEMORY, "no memory for a flush")
    read.address = <uint64_t>address
    read.key = remote_key
    list_append(&flusher.reads, &read.link, read)
    if flusher.unposted == NULL:
        flusher.unposted = read
    flusher.asked += 1
    ticket[0] = flusher.asked
    if not direct.dead:
        post_reads(direct)
    return OK


cdef public void flush_complete(
    Direct* direct, Core* core, const ibv_wc* completion,
) noexcept nogil:
    cdef Flusher* flusher = &direct.flusher
    cdef Read* read = <Read*>list_first(&flusher.reads)
    cdef char cause[STATUS_TEXT_BYTES]
    if not flusher.ready:
        return      # all that are left will be posted again
    flusher.ready = completion.status == IBV_WC_SUCCESS
    # Memory that has been deregistered since needs no flush.
    if not flusher.ready and memory_is_registered(direct, read.address, read.key):
        verbs_status(direct.ud.port.verbs, completion, cause)
        fault_set(
            &flusher.fault, E_DEVICE, "%s: cannot read GPU memory to flush it (%s). %s",
            direct.ud.port.name, cause, verbs_access_remedy(True))
        note_failure(direct)
        return
    list_pop(&flusher.reads)
    list_append(&flusher.spare, &read.link, read)
    flusher.posted -= 1
    flusher.failures = 0
    direct.ud.wire.flushed += 1
    core_note_event(core)


cdef public void flush_settle(Direct* direct) noexcept nogil:
    cdef Flusher* flusher = &direct.flusher
    flusher.busy = False
    flusher.ready = True
    flusher.posted = 0
    flusher.unposted = <Read*>list_first(&flusher.reads)
    if flusher.end.error != 0:
        verbs_fault(&flusher.fault, direct.ud.port.name, flusher.end.action, flusher.end.error)
        note_failure(direct)


cdef public int flush_advance(Direct* direct, Core* core, Fault* fault) noexcept nogil:
    cdef Flusher* flusher = &direct.flusher
    cdef int64_t patience_ns = core.config.peer_timeout_ns
    if flusher.reads.first == NULL:
        if not flusher.ready and flusher.failures == 0:
            post_reads(direct)
        return OK
    if flusher.failures >= FAILURES_MAX:
        fault[0] = flusher.fault
        return fault.code
    if flusher.ready or not port_is_out(direct):
        flusher.stranded_ns = 0
    elif flusher.stranded_ns == 0:
        flusher.stranded_ns = core.now_ns
    elif patience_ns != 0 and core.now_ns - flusher.stranded_ns > patience_ns:
        return fault_set(
            fault, E_DEVICE, "%s:%d has stayed down, so GPU memory cannot be flushed; check its "
            "link with `rdma link`", direct.ud.port.name, direct.ud.port.number)
    post_reads(direct)
    return OK


cdef public void flush_free(Direct* direct) noexcept nogil:
    while direct.flusher.reads.first != NULL:
        free(list_pop(&direct.flusher.reads))
    while direct.flusher.spare.first != NULL:
        free(list_pop(&direct.flusher.spare))
