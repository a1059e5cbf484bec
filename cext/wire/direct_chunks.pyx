# A chunk for a registered buffer is a write of its payload and then a send of its header, whose
# immediate is the payload's length. Any other is one send of both. All sends land in one shared
# queue of slots. A pass rings each pipe's doorbell once, and only its last request is signalled.

from libc.errno cimport EIO, ENOMEM
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc
from libc.string cimport memcpy, strerror

from cext.core.api cimport Arrival, Packet, core_advance, core_receive, core_transmit
from cext.core.fault cimport OK, Fault
from cext.core.links cimport list_pop
from cext.core.packet cimport DATA_HEADER_BYTES, MEMORY_PLAIN
from cext.core.piping cimport core_pipe_broke, core_pipe_released, core_pipes_broke
from cext.core.state cimport Core
from cext.system.clock cimport clock_ns
from cext.system.log cimport LOG_WARN, log_write
from cext.system.threads cimport atomic_get
from cext.wire.direct_flush cimport flush_advance, flush_complete, flush_settle
from cext.wire.direct_orders cimport orders_destroy_ends, orders_settle, orders_take, receiving_end
from cext.wire.direct_state cimport (
    HEADROOM, STEP_LOOP, WORK_BITS, WORK_FLUSH, WORK_MASK, WORK_RECEIVE, Direct, End, Send,
    completions_max, slot_bytes)
from cext.wire.interface cimport Wire, address_format
from cext.wire.ud_keeper cimport keeper_stop
from cext.wire.ud_packets cimport (
    packets_arm, packets_may_warn, packets_post, packets_receive, packets_stage, packets_stage_held)
from cext.wire.ud_state cimport SENDS_PER_PASS, Ud
from cext.wire.verbs cimport (
    IBV_SEND_INLINE, IBV_SEND_SIGNALED, IBV_WC_SUCCESS, IBV_WC_WITH_IMM, IBV_WR_RDMA_WRITE,
    IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, ibv_poll_cq, ibv_post_send, ibv_post_srq_recv, ibv_recv_wr,
    ibv_req_notify_cq, ibv_send_wr, ibv_sge, ibv_wc, verbs_fault)

cdef extern from "<endian.h>" nogil:
    uint32_t htobe32(uint32_t)
    uint32_t be32toh(uint32_t)

cdef enum:
    POLL_BATCH = 64

cdef struct Reposts:
    ibv_recv_wr requests[POLL_BATCH]
    ibv_sge pieces[POLL_BATCH]
    int count


cdef void break_end(Direct* direct, Core* core, End* end, const char* cause) noexcept nogil:
    cdef char text[46]
    if end.broken:
        return
    end.broken = True
    direct.ud.wire.send_errors += end.outgoing
    core_pipe_broke(core, end.pipe)
    if packets_may_warn(&direct.ud):
        address_format(&end.address, text)
        log_write(
            LOG_WARN, "%s:%d: replacing a queue pair to %s after an error (%s); its chunks will be "
            "resent", direct.ud.port.name, direct.ud.port.number, text, cause)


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
    payload.lkey = direct.region.lkey if copied else packet.key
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
    send.write.rkey = packet.remote_key
    return &send.write


cdef void stage(Direct* direct, Core* core, const Packet* packet) noexcept nogil:
    cdef End* end = <End*>packet.pipe
    cdef Send* send = direct.free_sends
    if send == NULL:
        break_end(direct, core, end, "no free slot")
    if end.broken:
        return
    direct.free_sends = send.next
    send.next = NULL
    send.end = end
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


cdef void post_staged(Direct* direct, Core* core) noexcept nogil:
    cdef ibv_send_wr* refused
    cdef End* end
    cdef int error
    while direct.staged != NULL:
        end = direct.staged
        direct.staged = end.next_staged
        end.newest.send.send_flags |= IBV_SEND_SIGNALED
        error = ibv_post_send(end.queue_pair, end.first, &refused)
        end.first = NULL
        if error != 0:
            break_end(direct, core, end, strerror(error))


cdef public int chunks_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    cdef Direct* direct = <Direct*>wire
    cdef Ud* ud = &direct.ud
    cdef int count = packets_stage_held(ud)
    cdef Packet packet
    while count < SENDS_PER_PASS and ud.free_count > 0 and core_transmit(core, &packet):
        count += 1
        if packet.pipe != NULL:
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


# ---- Receiving

cdef inline char* receive_buffer(const Direct* direct, uint64_t slot) noexcept nogil:
    return direct.memory + (direct.slots + slot) * slot_bytes(direct) + HEADROOM - DATA_HEADER_BYTES


cdef void queue_repost(Direct* direct, Reposts* reposts, uint64_t slot) noexcept nogil:
    cdef ibv_recv_wr* request = &reposts.requests[reposts.count]
    request.wr_id = slot << WORK_BITS | WORK_RECEIVE
    request.next = request + 1
    request.num_sge = 1
    request.sg_list = &reposts.pieces[reposts.count]
    request.sg_list.addr = <uint64_t>receive_buffer(direct, slot)
    request.sg_list.length = DATA_HEADER_BYTES + direct.chunk_bytes
    request.sg_list.lkey = direct.region.lkey
    reposts.count += 1


cdef int repost(Direct* direct, Reposts* reposts) noexcept nogil:
    cdef ibv_recv_wr* refused
    if reposts.count == 0:
        return 0
    reposts.requests[reposts.count - 1].next = NULL
    reposts.count = 0
    return ibv_post_srq_recv(direct.receives, reposts.requests, &refused)


cdef void deliver(Direct* direct, Core* core, const ibv_wc* completion) noexcept nogil:
    cdef End* end = receiving_end(direct, completion.qp_num)
    cdef Arrival arrival
    if end == NULL:
        return
    if completion.status != IBV_WC_SUCCESS:
        break_end(direct, core, end, direct.ud.port.verbs.wc_status_str(completion.status))
        return
    arrival.bytes = receive_buffer(direct, completion.wr_id >> WORK_BITS)
    arrival.length = completion.byte_len
    arrival.placed = completion.wc_flags & IBV_WC_WITH_IMM != 0
    if arrival.placed:
        if arrival.length != DATA_HEADER_BYTES or be32toh(completion.imm_data) > direct.chunk_bytes:
            break_end(direct, core, end, "a malformed chunk")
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
    cdef Reposts reposts
    cdef int count = ibv_poll_cq(direct.completions, POLL_BATCH, completions)
    cdef int i, error
    if count < 0:
        verbs_fault(fault, direct.ud.port.name, "poll for completions", EIO)
        return -1
    if count > 0:
        core_advance(core, clock_ns())
    reposts.count = 0
    for i in range(count):
        completion = &completions[i]
        if completion.wr_id & WORK_MASK == WORK_RECEIVE:
            deliver(direct, core, completion)
            queue_repost(direct, &reposts, completion.wr_id >> WORK_BITS)
        elif completion.wr_id & WORK_MASK == WORK_FLUSH:
            flush_complete(direct, core, completion.status)
        elif completion.status == IBV_WC_SUCCESS:
            release(direct, core, <Send*>completion.wr_id)
        else:
            break_end(
                direct, core, (<Send*>completion.wr_id).end,
                direct.ud.port.verbs.wc_status_str(completion.status))
    error = repost(direct, &reposts)
    if error != 0:
        verbs_fault(fault, direct.ud.port.name, "post receives", error)
        return -1
    return count


cdef int receive(Direct* direct, Core* core, Fault* fault) noexcept nogil:
    cdef Ud* ud = &direct.ud
    cdef int datagrams = packets_receive(&ud.wire, core, fault)
    cdef int64_t moves = atomic_get(&ud.keeper.moves)
    cdef int batch = POLL_BATCH
    cdef int count = 0
    cdef End* end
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
    while ud.pipe_chores.first != NULL:
        end = <End*>list_pop(&ud.pipe_chores)
        if end.step == STEP_LOOP:
            flush_settle(direct)
        else:
            orders_settle(direct, core, end)
    if direct.flusher.reads.first != NULL and flush_advance(direct, core, fault) != OK:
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

cdef public int chunks_start(Direct* direct) noexcept nogil:
    cdef Reposts reposts
    cdef Send* send
    cdef uint32_t i
    cdef int error = 0
    direct.sends = <Send*>calloc(direct.slots, sizeof(Send))
    if direct.sends == NULL:
        return ENOMEM
    reposts.count = 0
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
        queue_repost(direct, &reposts, i)
        if reposts.count == POLL_BATCH or i + 1 == direct.slots:
            error = error or repost(direct, &reposts)
            reposts.count = 0
    return error
