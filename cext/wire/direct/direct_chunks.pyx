# A chunk for a registered buffer is a write of its payload and then a send of its header, whose
# immediate is the payload's length. Any other is one send of both. All sends land in one shared
# queue of slots. A pass rings each pipe's doorbell once, and only its last request is signalled.

from libc.errno cimport EIO
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc
from libc.string cimport memcpy, memset, strerror

from cext.base.clock cimport clock_ns
from cext.base.fault cimport E_MEMORY, OK, Fault, fault_set
from cext.base.list cimport list_append, list_first, list_next, list_pop, list_remove
from cext.base.threads cimport atomic_get
from cext.core.api cimport (
    NEVER, Arrival, Core, Packet, core_advance, core_peer_health, core_receive, core_transmit)
from cext.core.packet cimport DATA_HEADER_BYTES, MEMORY_PLAIN
from cext.core.pipe_api cimport core_pipe_released, core_pipes_broke
from cext.wire.direct.direct_errors cimport errors_break_end, errors_on_completion, errors_on_post
from cext.wire.direct.direct_flush cimport flush_advance, flush_complete, flush_settle
from cext.wire.direct.direct_orders cimport (
    orders_destroy_ends, orders_release_deferred, orders_settle, orders_take, receiving_end)
from cext.wire.direct.direct_receives cimport (
    receive_buffer, receives_advance, receives_fill, receives_repost)
from cext.wire.direct.direct_state cimport (
    HEADROOM, POLL_BATCH, PROBES_MAX, STEP_LOOP, STEP_RENEW, WORK_FLUSH, WORK_MASK, WORK_PROBE,
    WORK_RECEIVE, Direct, End, Send, completions_max, slot_bytes)
from cext.wire.interface cimport Wire
from cext.wire.ud.ud_keeper cimport keeper_stop
from cext.wire.ud.ud_packets cimport (
    packets_arm, packets_post, packets_receive, packets_stage, packets_stage_held)
from cext.wire.ud.ud_state cimport SENDS_PER_PASS, Ud
from cext.wire.verbs.verbs cimport (
    IBV_SEND_INLINE, IBV_SEND_SIGNALED, IBV_WC_SUCCESS, IBV_WC_WITH_IMM, IBV_WR_RDMA_WRITE,
    IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, ibv_poll_cq, ibv_post_send, ibv_req_notify_cq, ibv_send_wr,
    ibv_sge, ibv_wc, verbs_fault)
from cext.wire.verbs.verbs_port cimport port_post

cdef extern from "<endian.h>" nogil:
    uint32_t htobe32(uint32_t)
    uint32_t be32toh(uint32_t)


# ---- Sending

cdef ibv_send_wr* describe(Direct* direct, Send* send, const Packet* packet) noexcept nogil:
    # Returns the chunk's first work request.
    cdef char* header = send.slot + HEADROOM - packet.header_bytes
    cdef ibv_sge* payload = &send.write_piece if packet.writes else &send.send_pieces[1]
    cdef bint copied = packet.memory == MEMORY_PLAIN or packet.payload_bytes == 0
    memcpy(header, packet.header, packet.header_bytes)
    if copied and packet.payload_bytes > 0:
        memcpy(send.slot + HEADROOM, packet.payload, packet.payload_bytes)
    payload.addr = <uint64_t>(<const char*>send.slot + HEADROOM if copied else packet.payload)
    payload.lkey = direct.region.lkey if copied else packet.lkey
    payload.length = packet.payload_bytes
    send.send_pieces[0].addr = <uint64_t>header
    send.send_pieces[0].length = packet.header_bytes
    send.send.next = NULL
    send.send.num_sge = 1
    send.send.opcode = IBV_WR_SEND_WITH_IMM if packet.writes else IBV_WR_SEND
    send.send.imm_data = htobe32(packet.payload_bytes)
    if not packet.writes and copied:
        send.send_pieces[0].length += packet.payload_bytes
    elif not packet.writes:
        send.send.num_sge = 2
    # The CPU copies an inline request, so that must never hold the caller's memory.
    send.send.send_flags = (
        IBV_SEND_INLINE
        if send.send.num_sge == 1 and send.send_pieces[0].length <= send.end.inline_bytes else 0)
    if not packet.writes or packet.payload_bytes == 0:
        return &send.send
    send.write.remote_addr = packet.remote_address
    send.write.rkey = packet.rkey
    return &send.write


cdef void stage(Direct* direct, Core* core, const Packet* packet) noexcept nogil:
    cdef End* end = <End*>packet.qp
    cdef Send* send = direct.free_sends
    if send == NULL:
        errors_break_end(direct, core, end, "no free slot")
    if end.broken:
        return
    direct.free_sends = send.next
    send.next = NULL
    send.end = end
    send.memory = packet.memory
    send.remote_memory = packet.remote_memory
    cdef ibv_send_wr* request = describe(direct, send, packet)
    if end.first == NULL:
        end.first = request
        end.next_staged = direct.staged
        direct.staged = end
    else:
        end.newest.send.next = request
    if end.oldest == NULL:
        end.oldest = send
    else:
        end.newest.next = send
    end.newest = send
    end.probe_ns = core.now_ns + min(core_peer_health(packet).timeout_ns, core.config.stall_ns // 4)
    direct.probe_ns = min(direct.probe_ns, end.probe_ns)
    if end.unprobed.owner == NULL:
        list_append(&direct.unprobed, &end.unprobed, end)


cdef void post_staged(Direct* direct, Core* core) noexcept nogil:
    cdef ibv_send_wr* refused
    cdef End* end
    cdef int error
    while direct.staged != NULL:
        end = direct.staged
        direct.staged = end.next_staged
        end.newest.send.send_flags |= IBV_SEND_SIGNALED
        error = port_post(&direct.ud.port, end.queue_pair, end.first, &refused)
        end.first = NULL
        if error != 0:
            errors_on_post(direct, core, <Send*>refused.wr_id, error)


cdef public int chunks_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    cdef Direct* direct = <Direct*>wire
    cdef Ud* ud = &direct.ud
    cdef int count = packets_stage_held(ud)
    cdef Packet packet
    while count < SENDS_PER_PASS and ud.free_count > 0 and core_transmit(core, &packet):
        count += 1
        if packet.qp != NULL:
            stage(direct, core, &packet)
        else:
            packets_stage(ud, core, &packet)
    packets_post(ud)
    post_staged(direct, core)
    return count + orders_take(direct, core)


cdef void release(Direct* direct, Core* core, Send* last) noexcept nogil:
    cdef End* end = last.end
    cdef Send* send = end.oldest
    cdef uint32_t count = 1
    while send != last:
        send = send.next
        count += 1
    send = end.oldest
    end.oldest = last.next
    last.next = direct.free_sends
    direct.free_sends = send
    core_pipe_released(core, end.pipe, count)


# ---- Probing
#
# A receiving NIC asks for a lost packet only when a later one on its queue pair shows the gap. So
# an overdue chunk is followed by an empty write, which has it repaired without a fence.

cdef void probe(Direct* direct, Core* core, End* end) noexcept nogil:
    cdef ibv_send_wr request
    cdef ibv_send_wr* refused
    memset(&request, 0, sizeof(request))
    request.wr_id = <uint64_t>end | WORK_PROBE
    request.opcode = IBV_WR_RDMA_WRITE
    request.send_flags = IBV_SEND_SIGNALED
    cdef int error = ibv_post_send(end.queue_pair, &request, &refused)
    if error != 0:
        errors_break_end(direct, core, end, strerror(error))
        return
    end.probing = True
    direct.probes += 1


cdef void probe_overdue(Direct* direct, Core* core) noexcept nogil:
    # The core's own timer for an unacknowledged chunk makes sure that there is a pass for this.
    cdef End* following = <End*>list_first(&direct.unprobed)
    cdef End* end
    direct.probe_ns = NEVER
    while following != NULL:
        end = following
        following = <End*>list_next(&end.unprobed)
        if end.oldest != NULL and not end.broken:
            if core.now_ns < end.probe_ns or end.probing or direct.probes == PROBES_MAX:
                direct.probe_ns = min(
                    direct.probe_ns, max(end.probe_ns, core.now_ns + core.config.jitter_ns // 4))
                continue
            probe(direct, core, end)
        list_remove(&direct.unprobed, &end.unprobed)


cdef void complete_probe(Direct* direct, Core* core, const ibv_wc* completion) noexcept nogil:
    cdef End* end = <End*>(completion.wr_id - WORK_PROBE)
    end.probing = False
    direct.probes -= 1
    if completion.status != IBV_WC_SUCCESS:
        errors_on_completion(direct, core, end, NULL, completion)


# ---- Receiving

cdef void deliver(Direct* direct, Core* core, const ibv_wc* completion) noexcept nogil:
    cdef End* end = receiving_end(direct, completion.qp_num)
    cdef Arrival arrival
    if end == NULL:
        return
    if completion.status != IBV_WC_SUCCESS:
        errors_on_completion(direct, core, end, NULL, completion)
        return
    arrival.bytes = receive_buffer(direct, completion.wr_id)
    arrival.length = completion.byte_len
    arrival.placed = completion.wc_flags & IBV_WC_WITH_IMM != 0
    if arrival.placed:
        if arrival.length != DATA_HEADER_BYTES or be32toh(completion.imm_data) > direct.chunk_bytes:
            errors_break_end(direct, core, end, "a malformed chunk")
            return
        arrival.length += be32toh(completion.imm_data)
    arrival.pipe = end.pipe
    arrival.marked = False
    arrival.arrived_ns = core.now_ns
    arrival.source = end.address
    core_receive(core, &arrival)


cdef int poll_batch(Direct* direct, Core* core, Fault* fault) noexcept nogil:
    cdef ibv_wc completions[POLL_BATCH]
    cdef const ibv_wc* completion
    cdef Send* send
    cdef uint64_t reposts[POLL_BATCH]
    cdef int received = 0
    cdef int count = ibv_poll_cq(direct.completions, POLL_BATCH, completions)
    cdef int i
    if count < 0:
        verbs_fault(fault, direct.ud.port.name, "poll for completions", EIO)
        return -1
    if count > 0:
        core_advance(core, clock_ns())
    for i in range(count):
        completion = &completions[i]
        send = <Send*>completion.wr_id
        if completion.wr_id & WORK_MASK == WORK_RECEIVE:
            deliver(direct, core, completion)
            reposts[received] = completion.wr_id
            received += 1
        elif completion.wr_id & WORK_MASK == WORK_FLUSH:
            flush_complete(direct, core, completion)
        elif completion.wr_id & WORK_MASK == WORK_PROBE:
            complete_probe(direct, core, completion)
        elif completion.status == IBV_WC_SUCCESS:
            release(direct, core, send)
        else:
            errors_on_completion(direct, core, send.end, send, completion)
    if received != 0 and receives_repost(direct, reposts, received, fault) != OK:
        return -1
    return count


cdef int settle_chores(Direct* direct, Core* core, Fault* fault) noexcept nogil:
    cdef End* end
    while direct.ud.pipe_chores.first != NULL:
        end = <End*>list_pop(&direct.ud.pipe_chores)
        if end.step == STEP_LOOP:
            flush_settle(direct)
        elif end.step != STEP_RENEW:
            orders_settle(direct, core, end)
        elif receives_fill(direct, fault) == OK:
            orders_release_deferred(direct, False)
        else:
            return fault.code
    return OK


cdef int receive(Direct* direct, Core* core, Fault* fault) noexcept nogil:
    cdef Ud* ud = &direct.ud
    cdef int datagrams = packets_receive(&ud.wire, core, fault)
    cdef int64_t moves = atomic_get(&ud.keeper.moves)
    cdef int batch = POLL_BATCH
    cdef int count = 0
    if datagrams < 0:
        return -1
    if moves != direct.moves:
        direct.moves = moves
        direct.flusher.ready = False
        core_pipes_broke(core)
        count += 1
    # An end that is back from the keeper may have completions anywhere in the queue.
    while batch == POLL_BATCH and count <= completions_max(direct):
        batch = poll_batch(direct, core, fault)
        if batch < 0:
            return -1
        count += batch
        if ud.pipe_chores.first == NULL:
            break
    if settle_chores(direct, core, fault) != OK:
        return -1
    receives_advance(direct, core)
    if core.now_ns >= direct.probe_ns and batch < POLL_BATCH:
        probe_overdue(direct, core)
    if ((direct.flusher.reads.first != NULL or atomic_get(&direct.flusher.wanted))
            and flush_advance(direct, core, fault) != OK):
        return -1
    return datagrams + count


cdef public int chunks_receive(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    cdef Direct* direct = <Direct*>wire
    cdef int count = receive(direct, core, fault)
    if count < 0:
        # Callers are about to have their memory back, which is worth blocking for, once.
        direct.dead = True
        keeper_stop(&direct.ud)
        orders_destroy_ends(direct)
    return count


cdef public void chunks_arm(Wire* wire) noexcept nogil:
    packets_arm(wire)
    ibv_req_notify_cq((<Direct*>wire).completions, 0)


# ---- Life cycle

cdef public int chunks_start(Direct* direct, Fault* fault) noexcept nogil:
    cdef Send* send
    cdef uint32_t i
    direct.sends = <Send*>calloc(direct.slots, sizeof(Send))
    if direct.sends == NULL:
        return fault_set(fault, E_MEMORY, "no memory for the direct wire")
    for i in range(direct.slots):
        send = &direct.sends[i]
        send.slot = direct.memory + i * slot_bytes(direct)
        send.write.wr_id = send.send.wr_id = <uint64_t>send
        send.write.opcode = IBV_WR_RDMA_WRITE
        send.write.sg_list = &send.write_piece
        send.write.num_sge = 1
        send.write.next = &send.send
        send.send.sg_list = send.send_pieces
        send.send_pieces[0].lkey = direct.region.lkey
        send.next = direct.free_sends
        direct.free_sends = send
    return OK
