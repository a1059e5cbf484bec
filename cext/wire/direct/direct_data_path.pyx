# A chunk for a registered buffer is an RDMA write of its payload, and then a send of its header
# with the payload's length as immediate data. Any other chunk is one send of both. All sends land
# in the SRQ. A pass posts one chain of WRs to each QP, and only the last WR of a chain is
# signalled.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc
from libc.string cimport memcpy, memset, strerror

from cext.base.check cimport check
from cext.base.fault cimport E_DEVICE, E_MEMORY, FAULT_TEXT_BYTES, OK, fault_set
from cext.base.list cimport list_append, list_first, list_next, list_pop, list_remove
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport atomic_get
from cext.core.api cimport NEVER, Arrival, Packet, core_peer_health, core_receive, core_transmit
from cext.core.packet cimport DATA_HEADER_BYTES, MEMORY_DEVICE, MEMORY_PLAIN
from cext.core.pipe_api cimport (
    core_pipe_broke, core_pipe_refused, core_pipe_released, core_pipes_broke)
from cext.wire.direct.direct_commands cimport (
    direct_destroy_all_qps, direct_on_command_done, direct_stop_all_qps, direct_submit_deferred,
    direct_take_commands, find_receiving_qp)
from cext.wire.direct.direct_flush cimport (
    flusher_has_work, flusher_on_command_done, flusher_on_completion, flusher_progress)
from cext.wire.direct.direct_srq cimport srq_buffer, srq_fill, srq_renew_if_depleted, srq_repost
from cext.wire.direct.direct_state cimport (
    EMPTY_WRITES_MAX, HEADROOM, POLL_BATCH, WR_CHUNK, WR_EMPTY_WRITE, WR_FLUSH, WR_KIND_MASK,
    WR_RECV, ChunkSlot, RcQp, chunks_before, cq_depth, slot_bytes)
from cext.wire.interface cimport ADDRESS_TEXT_BYTES, address_format
from cext.wire.ud.ud_packets cimport (
    ud_arm, ud_deliver, ud_may_end_flows, ud_poll, ud_post_staged, ud_stage, ud_stage_backlog)
from cext.wire.ud.ud_state cimport SENDS_PER_PASS, Ud
from cext.wire.verbs.completion_queue cimport Completions, cq_poll
from cext.wire.verbs.control_thread cimport WorkItem, in_outage
from cext.wire.verbs.verbs cimport (
    IBV_SEND_INLINE, IBV_SEND_SIGNALED, IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_PROT_ERR,
    IBV_WC_LOC_QP_OP_ERR, IBV_WC_REM_ACCESS_ERR, IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_OP_ERR,
    IBV_WC_SUCCESS, IBV_WC_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_SEND, IBV_WR_SEND_WITH_IMM,
    STATUS_TEXT_BYTES, ibv_post_send, ibv_req_notify_cq, ibv_send_wr, ibv_sge, ibv_wc, may_warn,
    verbs_access_remedy, verbs_describe_wc, verbs_wr_remedy)
from cext.wire.verbs.verbs_port cimport port_post_send

cdef extern from "<endian.h>" nogil:
    uint32_t htobe32(uint32_t)
    uint32_t be32toh(uint32_t)

cdef enum:
    PROMPT_STALL_SHARE = 4      # an empty write goes within 1/4 of stall_ns, well before a fence
    RECHECK_JITTER_SHARE = 4    # one that must wait is looked at every 1/4 of Config.jitter_ns
    RECHECK_NS_PER_QP = 200     # and so much later for each that waits, to keep the looking cheap


# ---- Errors
#
# Most failed WRs only cost their pipe. Those that would fail on any pipe are also reported to the
# core as refusals, with a text that names the likely cause.

cdef void break_pipe(Direct* direct, Core* core, RcQp* rc, const char* cause) noexcept nogil:
    # Tells the core that the QP's pipe is broken, unless it knows already.
    cdef char text[ADDRESS_TEXT_BYTES]
    if rc.broken:
        return
    rc.broken = True
    direct.ud.wire.send_errors += rc.is_sender
    core_pipe_broke(core, rc.pipe)
    if may_warn(&direct.ud.next_warning_ns):
        address_format(&rc.address, text)
        log_write(
            LOG_WARN, "%s:%d: replacing a queue pair to %s after an error (%s); its chunks will be "
            "resent", direct.ud.port.name, direct.ud.port.number, text, cause)


cdef void report_refusal(
    Direct* direct, Core* core, const ChunkSlot* slot, const char* what, const char* cause,
    const char* remedy,
) noexcept nogil:
    cdef char why[FAULT_TEXT_BYTES]
    if slot.rc.broken or in_outage(&direct.ud.control):
        return
    snprintf(why, sizeof(why), "cannot be sent data, because %s (%s). %s", what, cause, remedy)
    core_pipe_refused(core, slot.rc.pipe, slot.rc.landed + chunks_before(slot), why)


cdef void report_if_refusal(
    Direct* direct, Core* core, const ChunkSlot* slot, int status, const char* cause,
) noexcept nogil:
    cdef bint local = status == IBV_WC_LOC_PROT_ERR
    cdef bint on_gpu = (slot.memory if local else slot.remote_memory) == MEMORY_DEVICE
    cdef char what[64]
    if local or status in (IBV_WC_REM_ACCESS_ERR, IBV_WC_REM_OP_ERR):
        snprintf(
            what, sizeof(what), "the %s %s memory",
            <const char*>"sender's NIC cannot read" if local
            else <const char*>"receiver's NIC cannot write",
            <const char*>"GPU" if on_gpu else <const char*>"host")
        report_refusal(direct, core, slot, what, cause, verbs_access_remedy(on_gpu))
    # Soft-RoCE gives an operation error for any packet that its host drops, which is no refusal.
    elif status in (IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR) or (
            status == IBV_WC_LOC_QP_OP_ERR and not direct.ud.port.is_software):
        report_refusal(direct, core, slot, "a NIC refuses the requests", cause, verbs_wr_remedy())


cdef void on_wc_error(
    Direct* direct, Core* core, RcQp* rc, const ChunkSlot* slot, const ibv_wc* wc,
) noexcept nogil:
    # `slot` is the chunk that was being sent, or NULL for any other WR.
    cdef char cause[STATUS_TEXT_BYTES]
    verbs_describe_wc(direct.ud.port.verbs, wc, cause)
    if slot != NULL:
        report_if_refusal(direct, core, slot, wc.status, cause)
    break_pipe(direct, core, rc, cause)


# ---- Sending

cdef ibv_send_wr* fill_wrs(Direct* direct, ChunkSlot* slot, const Packet* packet) noexcept nogil:
    # Returns the chunk's first WR.
    cdef ibv_send_wr* send = &slot.send_wr
    cdef char* header = slot.buffer + HEADROOM - packet.header_bytes
    cdef ibv_sge* payload = &slot.write_sge if packet.writes else &slot.send_sges[1]
    cdef bint copied = packet.memory == MEMORY_PLAIN or packet.payload_bytes == 0
    check(
        packet.payload_bytes <= direct.copy_bytes or (packet.writes and not copied),
        "a chunk that passes through a slot fits in it")
    memcpy(header, packet.header, packet.header_bytes)
    if copied and packet.payload_bytes > 0:
        memcpy(slot.buffer + HEADROOM, packet.payload, packet.payload_bytes)
    payload.addr = <uint64_t>(<const char*>slot.buffer + HEADROOM if copied else packet.payload)
    payload.lkey = direct.mr.lkey if copied else packet.lkey
    payload.length = packet.payload_bytes
    slot.send_sges[0].addr = <uint64_t>header
    slot.send_sges[0].length = packet.header_bytes
    send.next = NULL
    send.num_sge = 1
    send.opcode = IBV_WR_SEND_WITH_IMM if packet.writes else IBV_WR_SEND
    send.imm_data = htobe32(packet.payload_bytes)
    if not packet.writes and copied:
        slot.send_sges[0].length += packet.payload_bytes
    elif not packet.writes:
        send.num_sge = 2
    # The CPU copies inline data, so an inline WR must never refer to the caller's memory.
    cdef bint fits_inline = send.num_sge == 1 and slot.send_sges[0].length <= slot.rc.inline_bytes
    send.send_flags = IBV_SEND_INLINE if fits_inline else 0
    if not packet.writes or packet.payload_bytes == 0:
        return send
    slot.write_wr.remote_addr = packet.remote_address
    slot.write_wr.rkey = packet.rkey
    return &slot.write_wr


cdef void stage_chunk(Direct* direct, Core* core, const Packet* packet) noexcept nogil:
    # Chains the chunk's WRs to its QP's others, for post_staged.
    cdef RcQp* rc = <RcQp*>packet.qp
    cdef ChunkSlot* slot = direct.free_slots
    if slot == NULL:
        break_pipe(direct, core, rc, "no free slot")
    if rc.broken:
        return
    direct.free_slots = slot.next
    slot.next = NULL
    slot.rc = rc
    slot.memory = packet.memory
    slot.remote_memory = packet.remote_memory
    cdef ibv_send_wr* wr = fill_wrs(direct, slot, packet)
    if rc.first_staged == NULL:
        rc.first_staged = wr
        rc.next_staged = direct.staged
        direct.staged = rc
    else:
        rc.newest.send_wr.next = wr
    if rc.oldest == NULL:
        rc.oldest = slot
    else:
        rc.newest.next = slot
    rc.newest = slot
    rc.prompt_ns = core.now_ns + min(
        core_peer_health(packet).timeout_ns, core.config.stall_ns // PROMPT_STALL_SHARE)
    direct.prompt_ns = min(direct.prompt_ns, rc.prompt_ns)
    if rc.unprompted.owner == NULL:
        list_append(&direct.unprompted, &rc.unprompted, rc)


cdef void post_staged(Direct* direct, Core* core) noexcept nogil:
    cdef ibv_send_wr* bad_wr
    cdef ChunkSlot* slot
    cdef RcQp* rc
    cdef int error
    while direct.staged != NULL:
        rc = direct.staged
        direct.staged = rc.next_staged
        rc.newest.send_wr.send_flags |= IBV_SEND_SIGNALED
        error = port_post_send(&direct.ud.port, rc.qp, rc.first_staged, &bad_wr)
        rc.first_staged = NULL
        if error != 0:
            slot = <ChunkSlot*>bad_wr.wr_id
            report_if_refusal(direct, core, slot, IBV_WC_LOC_QP_OP_ERR, strerror(error))
            break_pipe(direct, core, slot.rc, strerror(error))


cdef public int direct_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    cdef Direct* direct = <Direct*>wire
    cdef Ud* ud = &direct.ud
    cdef int count = ud_stage_backlog(ud)
    cdef Packet packet
    while count < SENDS_PER_PASS and ud.free_count > 0 and core_transmit(core, wire.port, &packet):
        count += 1
        if packet.qp != NULL:
            stage_chunk(direct, core, &packet)
        else:
            ud_stage(ud, core, &packet)
    ud_post_staged(ud)
    post_staged(direct, core)
    return count + direct_take_commands(direct, core)


cdef void on_chunks_sent(Direct* direct, ChunkSlot* last) noexcept nogil:
    # A signalled WR's success also stands for the unsignalled ones before it on its QP. Nothing
    # else may release a chunk, since the core takes that to mean that the peer's NIC has it.
    cdef RcQp* rc = last.rc
    cdef ChunkSlot* first = rc.oldest
    if rc.landed == 0:
        list_append(&direct.landed, &rc.landed_node, rc)
    rc.landed += chunks_before(last) + 1
    rc.oldest = last.next
    last.next = direct.free_slots
    direct.free_slots = first


cdef void release_landed(Direct* direct, Core* core) noexcept nogil:
    cdef RcQp* rc
    while direct.landed.first != NULL:
        rc = <RcQp*>list_pop(&direct.landed)
        core_pipe_released(core, rc.pipe, rc.landed)
        rc.landed = 0


# ---- Prompting the NIC to retransmit
#
# A receiving NIC asks for a lost packet only when a later one on its QP shows the gap. So an
# overdue chunk is followed by an empty write, which makes the NICs repair the loss without a fence.

cdef void post_empty_write(Direct* direct, Core* core, RcQp* rc) noexcept nogil:
    cdef ibv_send_wr wr
    cdef ibv_send_wr* bad_wr
    memset(&wr, 0, sizeof(wr))
    wr.wr_id = <uint64_t>rc | WR_EMPTY_WRITE
    wr.opcode = IBV_WR_RDMA_WRITE
    wr.send_flags = IBV_SEND_SIGNALED
    cdef int error = ibv_post_send(rc.qp, &wr, &bad_wr)
    if error != 0:
        break_pipe(direct, core, rc, strerror(error))
        return
    rc.prompting = True
    direct.empty_writes += 1


cdef void prompt_overdue(Direct* direct, Core* core) noexcept nogil:
    # This needs no timer of its own, because the core's for an unacknowledged chunk causes a pass.
    cdef int64_t recheck_ns = core.now_ns + core.config.jitter_ns // RECHECK_JITTER_SHARE
    cdef RcQp* following = <RcQp*>list_first(&direct.unprompted)
    cdef RcQp* rc
    cdef int64_t earliest_ns = NEVER
    while following != NULL:
        rc = following
        following = <RcQp*>list_next(&rc.unprompted)
        if rc.oldest != NULL and not rc.broken:
            if (core.now_ns < rc.prompt_ns or rc.prompting
                    or direct.empty_writes == EMPTY_WRITES_MAX):
                earliest_ns = min(earliest_ns, rc.prompt_ns)
                recheck_ns += RECHECK_NS_PER_QP
                continue
            post_empty_write(direct, core, rc)
        list_remove(&direct.unprompted, &rc.unprompted)
    direct.prompt_ns = max(earliest_ns, recheck_ns)


cdef void on_empty_write_done(Direct* direct, Core* core, const ibv_wc* wc) noexcept nogil:
    cdef RcQp* rc = <RcQp*>(wc.wr_id - WR_EMPTY_WRITE)
    check(rc.prompting and direct.empty_writes > 0, "an empty write completes once")
    rc.prompting = False
    direct.empty_writes -= 1
    if wc.status != IBV_WC_SUCCESS:
        on_wc_error(direct, core, rc, NULL, wc)


# ---- Receiving

cdef void deliver(
    Direct* direct, Core* core, const ibv_wc* wc, int64_t arrived_ns, int64_t doubt_ns,
) noexcept nogil:
    cdef RcQp* rc = find_receiving_qp(direct, wc.qp_num)
    cdef Arrival arrival
    if rc == NULL:
        return
    if wc.status != IBV_WC_SUCCESS:
        on_wc_error(direct, core, rc, NULL, wc)
        return
    arrival.bytes = srq_buffer(direct, wc.wr_id)
    arrival.length = wc.byte_len
    arrival.placed = wc.wc_flags & IBV_WC_WITH_IMM != 0
    if arrival.placed:
        if arrival.length != DATA_HEADER_BYTES or be32toh(wc.imm_data) > direct.chunk_bytes:
            break_pipe(direct, core, rc, "a malformed chunk")
            return
        arrival.length += be32toh(wc.imm_data)
    arrival.port = direct.ud.wire.port
    arrival.pipe = rc.pipe
    arrival.marked = False
    arrival.arrived_ns = arrived_ns
    arrival.doubt_ns = doubt_ns
    arrival.source = rc.address
    core_receive(core, &arrival)


cdef int poll_batch(Direct* direct, Core* core, Fault* fault) noexcept nogil:
    # Handles up to POLL_BATCH completions. Returns how many, or -1 with `fault` set.
    cdef Completions found
    cdef const ibv_wc* wc
    cdef ChunkSlot* slot
    cdef uint64_t recv_wr_ids[POLL_BATCH]
    cdef int received = 0
    cdef int count = cq_poll(&direct.cq, &direct.ud.wire, core, POLL_BATCH, &found, fault)
    cdef int i
    for i in range(count):
        wc = &found.wcs[i]
        slot = <ChunkSlot*>wc.wr_id
        if wc.wr_id & WR_KIND_MASK == WR_RECV:
            deliver(direct, core, wc, found.times_ns[i], found.doubts_ns[i])
            recv_wr_ids[received] = wc.wr_id
            received += 1
        elif wc.wr_id & WR_KIND_MASK == WR_FLUSH:
            flusher_on_completion(direct, core, wc)
        elif wc.wr_id & WR_KIND_MASK == WR_EMPTY_WRITE:
            on_empty_write_done(direct, core, wc)
        elif wc.status == IBV_WC_SUCCESS:
            on_chunks_sent(direct, slot)
        else:
            on_wc_error(direct, core, slot.rc, slot, wc)
    if received != 0 and not direct.dead and srq_repost(direct, recv_wr_ids, received, fault) != OK:
        return -1
    return count


cdef int take_finished_work(Direct* direct, Core* core, Fault* fault) noexcept nogil:
    cdef WorkItem* item
    while direct.finished.first != NULL:
        item = <WorkItem*>list_pop(&direct.finished)
        if item == &direct.flusher.rc.work:
            flusher_on_command_done(direct)
        elif item != &direct.srq.renewal:
            direct_on_command_done(direct, core, <RcQp*>item)
        elif srq_fill(direct, fault) == OK:
            direct_submit_deferred(direct, False)
        else:
            return fault.code
    return OK


cdef void drain_cq(Direct* direct, Core* core) noexcept nogil:
    # A failure is left for the wire's next `receive` to report.
    cdef Fault fault
    cdef int batch = POLL_BATCH
    cdef int count = 0
    while batch == POLL_BATCH and count <= cq_depth(direct):
        batch = poll_batch(direct, core, &fault)
        count += batch
    if batch < 0:
        direct.ud.fault = fault


cdef void deliver_after_siblings(
    Direct* direct, Core* core, const Completions* datagrams,
) noexcept nogil:
    # The chunks that must come before a datagram may have come by any of the engine's ports.
    cdef Direct** siblings = <Direct**>direct.ud.wire.siblings
    cdef uint32_t port
    for port in range(core.ports.count):
        if siblings[port] != direct and not siblings[port].dead:
            drain_cq(siblings[port], core)
    ud_deliver(&direct.ud, core, datagrams)
    for port in range(core.ports.count):
        release_landed(siblings[port], core)


cdef int receive(Direct* direct, Core* core, Fault* fault) noexcept nogil:
    # A peer's send is done once our NIC has acknowledged its chunks, and the peer may then close
    # the flow. The core must see those chunks before that datagram. So datagrams are taken from
    # their CQ first, but are held until the pipes' CQ has been read. Our own sends are the other
    # way round: a held datagram may say that the peer dropped a message, so releases come last.
    cdef Completions datagrams
    cdef int news = ud_poll(&direct.ud, core, &datagrams, fault)
    cdef int64_t address_moves = atomic_get(&direct.ud.control.address_moves)
    cdef int batch = POLL_BATCH
    cdef int count = 0
    if news < 0:
        return -1
    cdef bint may_end_flows = ud_may_end_flows(&direct.ud, &datagrams)
    cdef bint must_drain = direct.finished.first != NULL or may_end_flows
    # Every RC QP was connected with the former index of our GID.
    if address_moves != direct.address_moves:
        direct.address_moves = address_moves
        direct.flusher.ready = False
        core_pipes_broke(core, direct.ud.wire.port)
        count += 1
    # One batch is enough for a pass, unless a held datagram may end a flow, or work has finished:
    # the QPs concerned may have completions anywhere in the CQ.
    while batch == POLL_BATCH and count <= cq_depth(direct):
        batch = poll_batch(direct, core, fault)
        if batch < 0:
            return -1
        count += batch
        if not must_drain:
            break
    if may_end_flows and direct.ud.wire.siblings != NULL:
        deliver_after_siblings(direct, core, &datagrams)
    else:
        ud_deliver(&direct.ud, core, &datagrams)
    release_landed(direct, core)
    if take_finished_work(direct, core, fault) != OK:
        return -1
    srq_renew_if_depleted(direct, core)
    if core.now_ns >= direct.prompt_ns and batch < POLL_BATCH:
        prompt_overdue(direct, core)
    if flusher_has_work(direct) and flusher_progress(direct, core, fault) != OK:
        return -1
    return news + count


cdef public int direct_receive(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    cdef Direct* direct = <Direct*>wire
    if atomic_get(&wire.condemned):
        fault_set(
            &direct.ud.fault, E_DEVICE, "%s:%d could not register some memory", direct.ud.port.name,
            direct.ud.port.number)
    cdef int count = receive(direct, core, fault)
    if count < 0:
        direct.dead = True
        if wire.siblings != NULL:
            # Sessions go on, and a peer cannot send again what our NIC has acknowledged.
            direct_stop_all_qps(direct)
            drain_cq(direct, core)
            release_landed(direct, core)
        # Callers are about to get their memory back, so no QP may be left that could reach it.
        # That is worth blocking the data path for, once.
        direct_destroy_all_qps(direct)
    return count


cdef public void direct_arm(Wire* wire) noexcept nogil:
    ud_arm(wire)
    ibv_req_notify_cq((<Direct*>wire).cq.cq, 0)


# ---- Life cycle

cdef public int direct_init_data_path(Direct* direct, Fault* fault) noexcept nogil:
    cdef ChunkSlot* slot
    cdef uint32_t i
    direct.slots = <ChunkSlot*>calloc(direct.send_slots, sizeof(ChunkSlot))
    if direct.slots == NULL:
        return fault_set(fault, E_MEMORY, "no memory for the direct wire")
    for i in range(direct.send_slots):
        slot = &direct.slots[i]
        slot.buffer = direct.memory + i * slot_bytes(direct)
        slot.write_wr.wr_id = slot.send_wr.wr_id = <uint64_t>slot | WR_CHUNK
        slot.write_wr.opcode = IBV_WR_RDMA_WRITE
        slot.write_wr.sg_list = &slot.write_sge
        slot.write_wr.num_sge = 1
        slot.write_wr.next = &slot.send_wr
        slot.send_wr.sg_list = slot.send_sges
        slot.send_sges[0].lkey = direct.mr.lkey
        slot.next = direct.free_slots
        direct.free_slots = slot
    return OK
