# Above its kind, a wr_id holds the WR's number in the order of posting, times DIRECT_RECV_SLOTS,
# plus its slot.

from libc.errno cimport errno
from libc.string cimport memset

from cext.base.check cimport check
from cext.base.fault cimport OK
from cext.base.list cimport list_first, list_next
from cext.base.log cimport LOG_INFO, log_write
from cext.core.pipe_api cimport core_pipe_broke
from cext.wire.direct.direct_state cimport POLL_BATCH, WR_RECV, RcQp, Srq, defer_until_cq_drained
from cext.wire.verbs.control_thread cimport PRIORITY_SHARED, WorkItem, control_thread_submit
from cext.wire.verbs.verbs cimport (
    ibv_post_srq_recv, ibv_recv_wr, ibv_sge, ibv_srq_init_attr, verbs_fault)
from cext.wire.verbs.verbs_port cimport Port, port_is_mlx5

cdef enum:
    LOST_SLOTS_SHARE = 4        # the SRQ is replaced when 1/4 may be lost, so that it seldom fills


cdef int create_srq(Direct* direct, Fault* fault) noexcept nogil:
    # Destroys any former SRQ first.
    cdef const Port* port = &direct.ud.port
    cdef ibv_srq_init_attr attr
    cdef int error = port.verbs.destroy_srq(direct.srq.srq) if direct.srq.srq != NULL else 0
    if error != 0:
        return verbs_fault(fault, port.name, "destroy a shared receive queue", error)
    memset(&attr, 0, sizeof(attr))
    attr.max_wr = direct.recv_slots
    attr.max_sge = 1
    direct.srq.srq = port.verbs.create_srq(port.pd, &attr)
    if direct.srq.srq == NULL:
        return verbs_fault(fault, port.name, "create a shared receive queue", errno)
    return OK


cdef void run_renewal(WorkItem* item) noexcept nogil:
    cdef Direct* direct = <Direct*>item.context
    create_srq(direct, &direct.ud.control.fault)


cdef public int srq_start(Direct* direct, Fault* fault) noexcept nogil:
    direct.srq.may_leak = not port_is_mlx5(&direct.ud.port)
    direct.srq.renewal.context = direct
    direct.srq.renewal.run = run_renewal
    direct.srq.renewal.complete = defer_until_cq_drained
    return create_srq(direct, fault) or srq_fill(direct, fault)


cdef int post_slots(Direct* direct, const uint64_t* wr_ids, int count, Fault* fault) noexcept nogil:
    # Posts a new WR for the slot in each of `wr_ids`.
    cdef ibv_recv_wr wrs[POLL_BATCH]
    cdef ibv_sge sges[POLL_BATCH]
    cdef ibv_recv_wr* bad_wr
    cdef uint64_t slot
    cdef int i
    for i in range(count):
        slot = (wr_ids[i] >> WR_KIND_BITS) % DIRECT_RECV_SLOTS
        direct.srq.posted += 1
        wrs[i].wr_id = (direct.srq.posted * DIRECT_RECV_SLOTS + slot) << WR_KIND_BITS | WR_RECV
        wrs[i].next = &wrs[i + 1] if i + 1 < count else NULL
        wrs[i].num_sge = 1
        wrs[i].sg_list = &sges[i]
        sges[i].addr = <uint64_t>srq_buffer(direct, wr_ids[i])
        sges[i].length = DATA_HEADER_BYTES + direct.copy_bytes
        sges[i].lkey = direct.mr.lkey
    cdef int error = ibv_post_srq_recv(direct.srq.srq, wrs, &bad_wr)
    return OK if error == 0 else verbs_fault(fault, direct.ud.port.name, "post receives", error)


cdef public int srq_fill(Direct* direct, Fault* fault) noexcept nogil:
    cdef Srq* srq = &direct.srq
    cdef uint64_t slot, wr_id
    check(srq.users == 0, "no QP uses an SRQ before it has been filled")
    srq.posted = srq.highest_completed = srq.completed = srq.destroys = srq.recent_destroys = 0
    srq.renewing = False
    for slot in range(direct.recv_slots):
        wr_id = slot << WR_KIND_BITS
        if post_slots(direct, &wr_id, 1, fault) != OK:
            return fault.code
    return OK


cdef public int srq_repost(
    Direct* direct, const uint64_t* wr_ids, int count, Fault* fault,
) noexcept nogil:
    cdef Srq* srq = &direct.srq
    cdef int i
    for i in range(count):
        srq.highest_completed = max(
            srq.highest_completed, (wr_ids[i] >> WR_KIND_BITS) // DIRECT_RECV_SLOTS)
    srq.completed += count
    srq.recent_destroys = 0
    return post_slots(direct, wr_ids, count, fault)


cdef inline bint may_be_depleted(const Direct* direct) noexcept nogil:
    # A destroyed QP loses at most one slot. A slot that was lost since the last completion cannot
    # have been overtaken yet, so the second test covers an SRQ that has stopped altogether.
    cdef const Srq* srq = &direct.srq
    cdef uint64_t overtaken = srq.highest_completed - srq.completed
    return srq.may_leak and (
        min(overtaken, srq.destroys) >= direct.recv_slots // LOST_SLOTS_SHARE
        or overtaken + srq.recent_destroys >= direct.recv_slots)


cdef public void srq_renew_if_depleted(Direct* direct, Core* core) noexcept nogil:
    cdef Srq* srq = &direct.srq
    cdef RcQp* rc
    if not srq.renewing and may_be_depleted(direct):
        srq.renewing = True
        log_write(
            LOG_INFO, "%s: renewing the shared receive queue, since closed queue pairs may have "
            "kept its slots", direct.ud.port.name)
        rc = <RcQp*>list_first(&direct.qps)
        while rc != NULL:
            if not rc.is_sender:
                core_pipe_broke(core, rc.pipe)
            rc = <RcQp*>list_next(&rc.node)
    if srq.renewing and srq.users == 0 and not srq.renewal.pending:
        control_thread_submit(&direct.ud.control, &srq.renewal, PRIORITY_SHARED)
