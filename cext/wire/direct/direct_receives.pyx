# A work request's id holds its place in the order of posting, and its slot.

from libc.errno cimport errno
from libc.stdint cimport uint64_t
from libc.string cimport memset

from cext.base.fault cimport OK, Fault
from cext.base.list cimport list_first, list_next
from cext.base.log cimport LOG_INFO, log_write
from cext.core.api cimport Core
from cext.core.packet cimport DATA_HEADER_BYTES
from cext.core.pipe_api cimport core_pipe_broke
from cext.wire.direct.direct_state cimport (
    POLL_BATCH, SLOTS_MAX, STEP_RENEW, WORK_BITS, WORK_RECEIVE, Direct, End, Receives)
from cext.wire.ud.ud_keeper cimport keeper_ask
from cext.wire.ud.ud_state cimport CHORE_PIPE, RANK_USUAL
from cext.wire.verbs.verbs cimport (
    ibv_post_srq_recv, ibv_recv_wr, ibv_sge, ibv_srq_init_attr, verbs_fault)
from cext.wire.verbs.verbs_port cimport Port


cdef public int receives_create(Direct* direct, Fault* fault) noexcept nogil:
    cdef const Port* port = &direct.ud.port
    cdef ibv_srq_init_attr attributes
    cdef int error = 0
    if direct.receives.queue != NULL:
        error = port.verbs.destroy_srq(direct.receives.queue)
    if error != 0:
        return verbs_fault(fault, port.name, "destroy a shared receive queue", error)
    memset(&attributes, 0, sizeof(attributes))
    attributes.max_wr = direct.slots
    attributes.max_sge = 1
    direct.receives.queue = port.verbs.create_srq(port.domain, &attributes)
    if direct.receives.queue == NULL:
        return verbs_fault(fault, port.name, "create a shared receive queue", errno)
    return OK


cdef int post(Direct* direct, const uint64_t* works, int count, Fault* fault) noexcept nogil:
    cdef ibv_recv_wr requests[POLL_BATCH]
    cdef ibv_sge pieces[POLL_BATCH]
    cdef ibv_recv_wr* refused
    cdef uint64_t slot
    cdef int i
    for i in range(count):
        slot = (works[i] >> WORK_BITS) % SLOTS_MAX
        direct.receives.posted += 1
        requests[i].wr_id = (direct.receives.posted * SLOTS_MAX + slot) << WORK_BITS | WORK_RECEIVE
        requests[i].next = &requests[i + 1] if i + 1 < count else NULL
        requests[i].num_sge = 1
        requests[i].sg_list = &pieces[i]
        pieces[i].addr = <uint64_t>receive_buffer(direct, works[i])
        pieces[i].length = DATA_HEADER_BYTES + direct.chunk_bytes
        pieces[i].lkey = direct.region.lkey
    cdef int error = ibv_post_srq_recv(direct.receives.queue, requests, &refused)
    return OK if error == 0 else verbs_fault(fault, direct.ud.port.name, "post receives", error)


cdef public int receives_fill(Direct* direct, Fault* fault) noexcept nogil:
    cdef Receives* receives = &direct.receives
    cdef uint64_t slot, work
    receives.posted = receives.reached = receives.completed = 0
    receives.closes = receives.latest_closes = 0
    receives.renewing = False
    for slot in range(direct.slots):
        work = slot << WORK_BITS
        if post(direct, &work, 1, fault) != OK:
            return fault.code
    return OK


cdef public int receives_repost(
    Direct* direct, const uint64_t* works, int count, Fault* fault,
) noexcept nogil:
    cdef Receives* receives = &direct.receives
    cdef int i
    for i in range(count):
        receives.reached = max(receives.reached, (works[i] >> WORK_BITS) // SLOTS_MAX)
    receives.completed += count
    receives.latest_closes = 0
    return post(direct, works, count, fault)


cdef inline bint may_run_out(const Direct* direct) noexcept nogil:
    # Each close loses a slot at most, and credit needs half of them.
    cdef const Receives* receives = &direct.receives
    cdef uint64_t passed = receives.reached - receives.completed
    return receives.may_leak and (
        min(passed, receives.closes) >= direct.slots // 4
        or passed + receives.latest_closes >= direct.slots)


cdef public void receives_advance(Direct* direct, Core* core) noexcept nogil:
    cdef Receives* receives = &direct.receives
    cdef End* end
    if not receives.renewing and may_run_out(direct):
        receives.renewing = True
        log_write(
            LOG_INFO, "%s: renewing the shared receive queue, since closed queue pairs may have "
            "kept its slots", direct.ud.port.name)
        end = <End*>list_first(&direct.ends)
        while end != NULL:
            if not end.outgoing:
                core_pipe_broke(core, end.pipe)
            end = <End*>list_next(&end.member)
    if receives.renewing and receives.users == 0 and not receives.renewal.chore.pending:
        receives.renewal.chore.kind = CHORE_PIPE
        receives.renewal.step = STEP_RENEW
        keeper_ask(&direct.ud, &receives.renewal.chore, RANK_USUAL)
