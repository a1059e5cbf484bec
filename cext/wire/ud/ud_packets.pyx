# Every send is signalled: its completion frees the slot, and tells the core that the chunk has
# left.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport free
from libc.string cimport memcpy, memset, strerror
from posix.unistd cimport usleep

from cext.base.check cimport check
from cext.base.clock cimport clock_ns
from cext.base.fault cimport E_DEVICE, OK, fault_set
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport atomic_get, atomic_set
from cext.core.api cimport (
    OUTAGE_BYTES, Arrival, core_departed, core_receive, core_transmit, packet_may_end_flows)
from cext.core.packet cimport Address
from cext.wire.interface cimport ECN_CONGESTED, ECN_MASK
from cext.wire.ud.ud_state cimport (
    GRH_BYTES, RECV_BATCH, RECV_SLOT_BYTES, SEND_SLOT_BYTES, SENDS_PER_PASS, SendSlot, UdQp)
from cext.wire.verbs.ah_cache cimport (
    AhSet, QueuedPacket, ah_acquire, ah_cache_dequeue, ah_cache_lookup, ah_release, packet_copy)
from cext.wire.verbs.completion_queue cimport COMPLETIONS_MAX, cq_poll
from cext.wire.verbs.control_thread cimport (
    OUTAGE_GID, OUTAGE_PORT, PRIORITY_SHARED, WorkItem, control_thread_arm, control_thread_poll,
    control_thread_submit, in_outage)
from cext.wire.verbs.verbs cimport (
    IBV_SEND_INLINE, IBV_SEND_SIGNALED, IBV_WC_GRH, IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_QP_OP_ERR,
    IBV_WC_SUCCESS, IBV_WR_SEND, STATUS_TEXT_BYTES, ibv_cq, ibv_poll_cq, ibv_post_recv, ibv_recv_wr,
    ibv_req_notify_cq, ibv_send_wr, ibv_wc, may_warn, verbs_access_remedy, verbs_describe_wc,
    verbs_fault, verbs_wr_remedy)
from cext.wire.verbs.verbs_port cimport QKEY, port_post_send, port_restart_ud_qp

cdef enum:
    # A wr_id holds a slot, whether it is a receive, its QP's index, and that QP's generation.
    ID_SLOT = 0xffff
    ID_RECV = 0x10000
    ID_QP_SHIFT = 24
    ID_GENERATION_SHIFT = 32

cdef enum:
    REFUSALS_MAX = 3                    # in a row end the wire; one alone may be a passing fault
    REFUSALS_APART_NS = 2000000000      # refusals further apart than this are not in a row
    DRAIN_NS = 200000000                # the longest that closing waits for the last sends
    DRAIN_POLL_US = 100                 # closing sleeps this long between polls, rather than spin


cdef inline uint64_t make_wr_id(const Ud* ud, const UdQp* qp, uint32_t slot) noexcept nogil:
    cdef uint64_t index = qp - ud.qps
    return <uint64_t>qp.generation << ID_GENERATION_SHIFT | index << ID_QP_SHIFT | slot


cdef inline UdQp* qp_of(Ud* ud, uint64_t wr_id) noexcept nogil:
    # Returns NULL if the QP has broken since the WR was made.
    cdef UdQp* qp = &ud.qps[<uint32_t>wr_id >> ID_QP_SHIFT]
    return qp if qp.generation == wr_id >> ID_GENERATION_SHIFT else NULL


# ---- Errors

cdef void count_refusal(Ud* ud, int status, const char* cause) noexcept nogil:
    # Ends the wire if the NIC keeps giving an error that a restart does not mend. On Soft-RoCE an
    # operation error is not such a one, since it comes for any packet that the host drops.
    cdef bint blocked = status == IBV_WC_LOC_PROT_ERR
    cdef int64_t now_ns = clock_ns()
    if in_outage(&ud.control) or not (
            blocked or (status == IBV_WC_LOC_QP_OP_ERR and not ud.port.is_software)):
        return
    ud.refusals = ud.refusals + 1 if now_ns - ud.refused_ns < REFUSALS_APART_NS else 1
    ud.refused_ns = now_ns
    if ud.refusals == REFUSALS_MAX:
        fault_set(
            &ud.fault, E_DEVICE, "%s:%d keeps refusing datagrams (%s). %s", ud.port.name,
            ud.port.number, cause, verbs_access_remedy(False) if blocked else verbs_wr_remedy())


cdef void on_qp_error(Ud* ud, UdQp* qp, int status, const char* cause) noexcept nogil:
    # One failed WR stops a whole QP, so the control thread must restart it.
    if qp.restart.pending:
        return
    qp.generation += 1
    count_refusal(ud, status, cause)
    control_thread_submit(&ud.control, &qp.restart, PRIORITY_SHARED)
    if may_warn(&ud.next_warning_ns):
        log_write(
            LOG_WARN, "%s:%d: restarting a queue pair after an error (%s); its packets will be "
            "resent", ud.port.name, ud.port.number, cause)


cdef void restart_qp(WorkItem* item) noexcept nogil:
    cdef Ud* ud = <Ud*>item.context
    port_restart_ud_qp(&ud.port, (<UdQp*>item).qp, &ud.control.fault)


cdef int on_qp_restarted(WorkItem* item, Core* core, Fault* fault) noexcept nogil:
    # The restart discarded the QP's WRs, so their slots are free again.
    cdef Ud* ud = <Ud*>item.context
    cdef UdQp* qp = <UdQp*>item
    cdef uint32_t index
    for index in range(ud.send_slots):
        if ud.slots[index].qp == qp:
            free_slot(ud, core, index, core.now_ns, 0)
            ud.wire.send_errors += 1
    return post_all_recvs(ud, fault) if qp == ud.qps else OK


cdef void report_outage(Ud* ud, Core* core) noexcept nogil:
    cdef char* outage = core.outages[ud.wire.port]
    ud.reported_outage = atomic_get(&ud.control.outage)
    outage[0] = 0
    if ud.reported_outage & OUTAGE_PORT:
        snprintf(
            outage, OUTAGE_BYTES, "%s:%d is down (see `rdma link`)", ud.port.name, ud.port.number)
    elif ud.reported_outage & OUTAGE_GID:
        snprintf(
            outage, OUTAGE_BYTES, "%s:%d has lost its address (see `ip address`)", ud.port.name,
            ud.port.number)


# ---- Sending

cdef inline void free_slot(
    Ud* ud, Core* core, uint32_t index, int64_t departed_ns, int64_t doubt_ns,
) noexcept nogil:
    cdef SendSlot* slot = &ud.slots[index]
    check(slot.qp != NULL, "a send slot is freed once for each use")
    slot.qp = NULL
    ah_release(&ud.ah_cache, slot.ah_set)
    ud.free_slots[ud.free_count] = index
    ud.free_count += 1
    if slot.is_data:
        core_departed(core, ud.wire.port, slot.ticket, departed_ns, doubt_ns)


cdef SendSlot* stage_slot(
    Ud* ud, AhSet* ah_set, uint32_t remote_qpn, uint32_t path, bint is_data, uint32_t length,
) noexcept nogil:
    # Stages a free slot, whose buffer the caller fills. Returns NULL if the path's QP is broken.
    check(ud.free_count > 0, "a datagram is staged only while a send slot is free")
    cdef UdQp* qp = &ud.qps[ud.first_send_qp + path % <uint32_t>ud.send_qps]
    cdef uint32_t index = ud.free_slots[ud.free_count - 1]
    cdef SendSlot* slot = &ud.slots[index]
    if qp.restart.pending:
        ud.wire.send_errors += 1
        return NULL
    ud.free_count -= 1
    slot.qp = qp
    slot.ah_set = ah_set
    slot.is_data = is_data
    slot.sge.length = length
    slot.wr.wr_id = make_wr_id(ud, qp, index)
    slot.wr.next = NULL
    slot.wr.ah = ah_acquire(&ud.ah_cache, ah_set, path, is_data)
    slot.wr.remote_qpn = remote_qpn
    slot.wr.send_flags = IBV_SEND_SIGNALED | (IBV_SEND_INLINE if length <= ud.inline_bytes else 0)
    if qp.first_staged == NULL:
        qp.first_staged = &slot.wr
        ud.staged[ud.staged_count] = qp
        ud.staged_count += 1
    else:
        qp.last_staged.next = &slot.wr
    qp.last_staged = &slot.wr
    return slot


cdef public int ud_stage_backlog(Ud* ud) noexcept nogil:
    cdef int count = 0
    cdef AhSet* ah_set
    cdef QueuedPacket* queued
    cdef SendSlot* slot
    while count < SENDS_PER_PASS and ud.free_count > 0 and ud.ah_cache.sendable.first != NULL:
        queued = ah_cache_dequeue(&ud.ah_cache, &ah_set)
        slot = stage_slot(ud, ah_set, queued.remote_qpn, queued.path, False, queued.length)
        if slot != NULL:
            memcpy(<char*>slot.sge.addr, queued.bytes, queued.length)
        free(queued)
        count += 1
    return count


cdef public void ud_stage(Ud* ud, Core* core, const Packet* packet) noexcept nogil:
    cdef AhSet* ah_set = ah_cache_lookup(&ud.ah_cache, packet, core.now_ns)
    cdef SendSlot* slot = NULL
    if ah_set != NULL:
        slot = stage_slot(
            ud, ah_set, packet.to.port, packet.path, packet.is_data,
            packet.header_bytes + packet.payload_bytes)
    if slot != NULL:
        slot.ticket = packet.ticket
        packet_copy(packet, <char*>slot.sge.addr)
    elif packet.is_data:
        core_departed(core, ud.wire.port, packet.ticket, core.now_ns, 0)


cdef public void ud_post_staged(Ud* ud) noexcept nogil:
    cdef ibv_send_wr* bad_wr
    cdef UdQp* qp
    cdef int i, error
    for i in range(ud.staged_count):
        qp = ud.staged[i]
        error = port_post_send(&ud.port, qp.qp, qp.first_staged, &bad_wr)
        qp.first_staged = NULL
        if error != 0:
            on_qp_error(ud, qp, IBV_WC_LOC_QP_OP_ERR, strerror(error))
    ud.staged_count = 0


cdef public int ud_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    cdef Ud* ud = <Ud*>wire
    cdef int count = ud_stage_backlog(ud)
    cdef Packet packet
    while count < SENDS_PER_PASS and ud.free_count > 0 and core_transmit(core, wire.port, &packet):
        count += 1
        ud_stage(ud, core, &packet)
    ud_post_staged(ud)
    return count


# ---- Receiving

cdef inline char* recv_buffer(const Ud* ud, uint32_t slot) noexcept nogil:
    return ud.memory + ud.send_slots * SEND_SLOT_BYTES + slot * RECV_SLOT_BYTES


cdef int post_recv(Ud* ud, uint32_t slot) noexcept nogil:
    # Adds a slot to the batch, and posts the batch if that fills it. Returns 0 or an errno.
    cdef ibv_recv_wr* wr = &ud.recv_wrs[ud.recv_wr_count]
    cdef ibv_recv_wr* bad_wr
    wr.wr_id = make_wr_id(ud, ud.qps, ID_RECV | slot)
    wr.sg_list.addr = <uint64_t>recv_buffer(ud, slot)
    ud.recv_wr_count += 1
    if ud.recv_wr_count < RECV_BATCH:
        return 0
    ud.recv_wr_count = 0
    return ibv_post_recv(ud.qps[0].qp, ud.recv_wrs, &bad_wr)


cdef int post_all_recvs(Ud* ud, Fault* fault) noexcept nogil:
    cdef uint32_t slot
    cdef int error = 0
    ud.recv_wr_count = 0
    for slot in range(ud.recv_slots):
        error = post_recv(ud, slot) or error
    check(ud.recv_wr_count == 0, "the receive slots make whole batches")
    return OK if error == 0 else verbs_fault(fault, ud.port.name, "post receives", error)


cdef void read_grh(const Ud* ud, const uint8_t* grh, Arrival* arrival) noexcept nogil:
    # Takes the ECN bits and the source address. A GRH has the layout of an IPv6 header, and an IPv4
    # header fills only the last 20 of its 40 bytes.
    if ud.grh_is_ipv4:
        arrival.marked = grh[21] & ECN_MASK == ECN_CONGESTED
        arrival.source.ip[10] = arrival.source.ip[11] = 0xff
        memcpy(&arrival.source.ip[12], grh + 32, 4)
    else:
        arrival.marked = ud.port.is_ethernet and grh[1] >> 4 & ECN_MASK == ECN_CONGESTED
        memcpy(arrival.source.ip, grh + 8, 16)


cdef void deliver(
    Ud* ud, Core* core, const ibv_wc* wc, int64_t arrived_ns, int64_t doubt_ns,
) noexcept nogil:
    cdef uint32_t slot = wc.wr_id & ID_SLOT
    cdef const char* buffer = recv_buffer(ud, slot)
    cdef Arrival arrival
    arrival.bytes = buffer + GRH_BYTES
    arrival.length = max(wc.byte_len, <uint32_t>GRH_BYTES) - GRH_BYTES
    arrival.port = ud.wire.port
    arrival.placed = arrival.marked = False
    arrival.pipe = 0
    arrival.arrived_ns = arrived_ns
    arrival.doubt_ns = doubt_ns
    memset(&arrival.source, 0, sizeof(Address))
    if not ud.port.is_ethernet:
        arrival.source.lid = wc.slid
    if wc.wc_flags & IBV_WC_GRH:
        read_grh(ud, <const uint8_t*>buffer, &arrival)
    core_receive(core, &arrival)
    cdef int error = post_recv(ud, slot)
    if error != 0:
        on_qp_error(ud, ud.qps, IBV_WC_LOC_QP_OP_ERR, strerror(error))


cdef public int ud_poll(Ud* ud, Core* core, Completions* found, Fault* fault) noexcept nogil:
    cdef int items = control_thread_poll(&ud.control, core, fault)
    if items < 0:
        return -1
    if atomic_get(&ud.control.outage) != ud.reported_outage:
        report_outage(ud, core)
    if atomic_get(&ud.control.dead):
        ud.fault = ud.control.fault
    if ud.wire.condemned and ud.fault.code == OK:
        fault_set(&ud.fault, E_DEVICE, "%s:%d has been given up", ud.port.name, ud.port.number)
    if ud.fault.code != OK:
        fault[0] = ud.fault
        return -1
    if cq_poll(&ud.cq, &ud.wire, core, COMPLETIONS_MAX, found, fault) < 0:
        return -1
    return items + found.count


cdef public bint ud_may_end_flows(Ud* ud, const Completions* found) noexcept nogil:
    cdef const ibv_wc* wc
    cdef int i
    for i in range(found.count):
        wc = &found.wcs[i]
        if (wc.status == IBV_WC_SUCCESS and wc.wr_id & ID_RECV and wc.byte_len > GRH_BYTES
                and packet_may_end_flows(
                    recv_buffer(ud, wc.wr_id & ID_SLOT) + GRH_BYTES, wc.byte_len - GRH_BYTES)):
            return True
    return False


cdef public void ud_deliver(Ud* ud, Core* core, const Completions* found) noexcept nogil:
    cdef const ibv_wc* wc
    cdef char cause[STATUS_TEXT_BYTES]
    cdef UdQp* qp
    cdef int i
    for i in range(found.count):
        wc = &found.wcs[i]
        qp = qp_of(ud, wc.wr_id)
        if qp == NULL:
            continue
        if wc.status != IBV_WC_SUCCESS:
            verbs_describe_wc(ud.port.verbs, wc, cause)
            on_qp_error(ud, qp, wc.status, cause)
        elif wc.wr_id & ID_RECV:
            deliver(ud, core, wc, found.times_ns[i], found.doubts_ns[i])
        else:
            free_slot(ud, core, wc.wr_id & ID_SLOT, found.times_ns[i], found.doubts_ns[i])


cdef public int ud_receive(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    cdef Completions found
    cdef int count = ud_poll(<Ud*>wire, core, &found, fault)
    if count > 0:
        ud_deliver(<Ud*>wire, core, &found)
    return count


cdef public void ud_arm(Wire* wire) noexcept nogil:
    cdef Ud* ud = <Ud*>wire
    cdef ibv_cq* cq
    cdef void* cq_context
    control_thread_arm(&ud.control)
    while ud.port.verbs.get_cq_event(ud.channel, &cq, &cq_context) == 0:
        ud.port.verbs.ack_cq_events(cq, 1)
    ibv_req_notify_cq(ud.cq.cq, 0)


# ---- Life cycle

cdef public int ud_init_data_path(Ud* ud, Fault* fault) noexcept nogil:
    cdef SendSlot* slot
    cdef uint32_t i
    ud.ah_cache.control = &ud.control
    ud.ah_cache.send_errors = &ud.wire.send_errors
    ud.ah_cache.address = &ud.wire.config.address
    ud.ah_cache.local_qpn = ud.qps[0].qp.qp_num
    for i in range(<uint32_t>ud.qp_count):
        ud.qps[i].restart.context = ud
        ud.qps[i].restart.run = restart_qp
        ud.qps[i].restart.complete = on_qp_restarted
    for i in range(ud.send_slots):
        slot = &ud.slots[i]
        slot.sge.addr = <uint64_t>(ud.memory + i * SEND_SLOT_BYTES)
        slot.sge.lkey = ud.mr.lkey
        slot.wr.sg_list = &slot.sge
        slot.wr.num_sge = 1
        slot.wr.opcode = IBV_WR_SEND
        slot.wr.remote_qkey = QKEY
        ud.free_slots[i] = i
    ud.free_count = ud.send_slots
    for i in range(RECV_BATCH):
        ud.recv_sges[i].length = RECV_SLOT_BYTES
        ud.recv_sges[i].lkey = ud.mr.lkey
        ud.recv_wrs[i].sg_list = &ud.recv_sges[i]
        ud.recv_wrs[i].num_sge = 1
        ud.recv_wrs[i].next = &ud.recv_wrs[i + 1] if i + 1 < RECV_BATCH else NULL
    return post_all_recvs(ud, fault)


cdef void stop_resolving(Wire** wires) noexcept nogil:
    # Each wire waits for its resolvers as it closes, so the later ones must not start any more.
    while wires[0] != NULL:
        atomic_set(&(<Ud*>wires[0]).control.stopping, 1)
        wires += 1


cdef public void ud_begin_close(Ud* ud) noexcept nogil:
    cdef int64_t deadline_ns = clock_ns() + DRAIN_NS
    cdef uint32_t inflight = ud.send_slots - ud.free_count
    cdef ibv_wc wc
    if ud.wire.siblings != NULL:
        stop_resolving(ud.wire.siblings + ud.wire.port)
    while inflight > 0 and not atomic_get(&ud.control.dead) and clock_ns() < deadline_ns:
        if ibv_poll_cq(ud.cq.cq, 1, &wc) <= 0:
            usleep(DRAIN_POLL_US)
        elif not wc.wr_id & ID_RECV:
            inflight -= 1
