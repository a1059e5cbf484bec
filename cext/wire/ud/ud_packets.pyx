# A work request's id holds its pair's generation, its pair's index, whether it is a receive, and
# its slot. Every send is signalled: its completion frees the slot and tells the core that the chunk
# has left.

from libc.errno cimport EIO
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport free
from libc.string cimport memcpy, memset, strerror
from posix.unistd cimport usleep

from cext.base.clock cimport clock_ns
from cext.base.fault cimport E_DEVICE, OK, Fault, fault_set
from cext.base.list cimport list_append, list_first, list_pop, list_remove
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport atomic_get
from cext.core.api cimport (
    Arrival, Core, Packet, core_advance, core_departed, core_receive, core_transmit)
from cext.core.packet cimport Address
from cext.wire.interface cimport Wire
from cext.wire.ud.ud_keeper cimport keeper_ask, keeper_collect, keeper_rearm
from cext.wire.ud.ud_routes cimport (
    packet_copy, routes_find, routes_free_handles, routes_release, routes_settle)
from cext.wire.ud.ud_state cimport (
    BATCH, CHORE_PIPE, CHORE_RESOLVE, CHORE_RETIRE, GRH_BYTES, OUTAGE_GID, OUTAGE_PORT, RANK_USUAL,
    RECEIVE_SLOT_BYTES, SEND_SLOT_BYTES, SENDS_PER_PASS, Chore, HandleSet, Held, Pair, Route, Slot,
    Ud, may_warn)
from cext.wire.verbs.verbs cimport (
    IBV_SEND_INLINE, IBV_SEND_SIGNALED, IBV_WC_GRH, IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_QP_OP_ERR,
    IBV_WC_SUCCESS, IBV_WR_SEND, STATUS_TEXT_BYTES, ibv_cq, ibv_poll_cq, ibv_post_recv, ibv_recv_wr,
    ibv_req_notify_cq, ibv_send_wr, ibv_wc, verbs_access_remedy, verbs_fault, verbs_request_remedy,
    verbs_status)
from cext.wire.verbs.verbs_port cimport QUEUE_KEY, port_post

cdef enum:
    ID_SLOT = 0xffff
    ID_RECEIVE = 0x10000
    ID_PAIR_SHIFT = 24
    COMPLETIONS_PER_PASS = 128      # as many arrivals again as departures
    ECN_CONGESTED = 3
    REFUSALS_MAX = 3
    REFUSALS_APART_NS = 2000000000   # at most, to count together
    DRAIN_NS = 200000000


cdef inline uint64_t request_id(const Ud* ud, const Pair* pair, uint32_t slot) noexcept nogil:
    return <uint64_t>pair.generation << 32 | <uint64_t>(pair - ud.pairs) << ID_PAIR_SHIFT | slot


cdef inline Pair* pair_of(Ud* ud, uint64_t work) noexcept nogil:
    # NULL if the pair has broken since.
    cdef Pair* pair = &ud.pairs[<uint32_t>work >> ID_PAIR_SHIFT]
    return pair if pair.generation == work >> 32 else NULL


cdef void count_refusal(Ud* ud, int status, const char* cause) noexcept nogil:
    # Soft-RoCE gives an operation error for any packet that its host drops.
    cdef bint blocked = status == IBV_WC_LOC_PROT_ERR
    cdef int64_t now_ns = clock_ns()
    if atomic_get(&ud.keeper.outage) != 0 or not (
            blocked or (status == IBV_WC_LOC_QP_OP_ERR and not ud.port.is_software)):
        return
    ud.refusals = ud.refusals + 1 if now_ns - ud.refused_ns < REFUSALS_APART_NS else 1
    ud.refused_ns = now_ns
    if ud.refusals == REFUSALS_MAX:
        fault_set(
            &ud.fault, E_DEVICE, "%s:%d keeps refusing datagrams (%s). %s", ud.port.name,
            ud.port.number, cause,
            verbs_access_remedy(False) if blocked else verbs_request_remedy())


cdef void break_pair(Ud* ud, Pair* pair, int status, const char* cause) noexcept nogil:
    # One failed request stops a whole queue pair.
    if pair.chore.pending:
        return
    pair.generation += 1
    count_refusal(ud, status, cause)
    keeper_ask(ud, &pair.chore, RANK_USUAL)
    if may_warn(&ud.next_warning_ns):
        log_write(
            LOG_WARN, "%s:%d: restarting a queue pair after an error (%s); its packets will be "
            "resent", ud.port.name, ud.port.number, cause)


# ---- Sending

cdef inline void free_slot(Ud* ud, Core* core, uint32_t index) noexcept nogil:
    cdef Slot* slot = &ud.slots[index]
    slot.pair = NULL
    routes_release(ud, slot.handles)
    ud.free_slots[ud.free_count] = index
    ud.free_count += 1
    if slot.is_data:
        core_departed(core, slot.ticket, core.now_ns)


cdef Slot* stage(
    Ud* ud, const Route* route, uint32_t queue_pair, uint32_t path, bint is_data, uint32_t length,
) noexcept nogil:
    # Takes a free slot for the caller to fill. NULL if the path's pair is broken.
    cdef Pair* pair = &ud.pairs[ud.first_sender + path % <uint32_t>ud.senders]
    cdef uint32_t index = ud.free_slots[ud.free_count - 1]
    cdef Slot* slot = &ud.slots[index]
    if pair.chore.pending:
        ud.wire.send_errors += 1
        return NULL
    ud.free_count -= 1
    slot.pair = pair
    slot.is_data = is_data
    slot.request.wr_id = request_id(ud, pair, index)
    slot.request.next = NULL
    slot.request.remote_qpn = queue_pair
    slot.request.send_flags = IBV_SEND_SIGNALED | (
        IBV_SEND_INLINE if length <= ud.inline_bytes else 0)
    slot.piece.length = length
    slot.handles = route.current
    slot.handles.users += 1
    slot.request.ah = slot.handles.handles[
        path % slot.handles.paths * ud.classes + (ud.classes - 1 if is_data else 0)]
    if pair.first == NULL:
        pair.first = &slot.request
        ud.staged[ud.staged_count] = pair
        ud.staged_count += 1
    else:
        pair.last.next = &slot.request
    pair.last = &slot.request
    return slot


cdef public void packets_post(Ud* ud) noexcept nogil:
    cdef ibv_send_wr* refused
    cdef Pair* pair
    cdef int i, error
    for i in range(ud.staged_count):
        pair = ud.staged[i]
        error = port_post(&ud.port, pair.queue_pair, pair.first, &refused)
        pair.first = NULL
        if error != 0:
            break_pair(ud, pair, IBV_WC_LOC_QP_OP_ERR, strerror(error))
    ud.staged_count = 0


cdef public int packets_stage_held(Ud* ud) noexcept nogil:
    cdef int count = 0
    cdef Route* route
    cdef Held* held
    cdef Slot* slot
    while count < SENDS_PER_PASS and ud.free_count > 0 and ud.releasing.first != NULL:
        route = <Route*>list_first(&ud.releasing)
        held = <Held*>list_pop(&route.held)
        route.held_count -= 1
        if route.held_count == 0:
            list_remove(&ud.releasing, &route.releasing)
        slot = stage(ud, route, held.queue_pair, held.path, False, held.length)
        if slot != NULL:
            memcpy(<char*>slot.piece.addr, held.bytes, held.length)
        free(held)
        count += 1
    return count


cdef public void packets_stage(Ud* ud, Core* core, const Packet* packet) noexcept nogil:
    cdef Route* route = routes_find(ud, packet, core.now_ns)
    cdef Slot* slot = NULL
    if route != NULL:
        slot = stage(
            ud, route, packet.to.port, packet.path, packet.is_data,
            packet.header_bytes + packet.payload_bytes)
    if slot != NULL:
        slot.ticket = packet.ticket
        packet_copy(packet, <char*>slot.piece.addr)
    elif packet.is_data:
        core_departed(core, packet.ticket, core.now_ns)


cdef public int packets_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    cdef Ud* ud = <Ud*>wire
    cdef int count = packets_stage_held(ud)
    cdef Packet packet
    while count < SENDS_PER_PASS and ud.free_count > 0 and core_transmit(core, &packet):
        count += 1
        packets_stage(ud, core, &packet)
    packets_post(ud)
    return count


# ---- Receiving

cdef inline char* receive_buffer(const Ud* ud, uint32_t slot) noexcept nogil:
    return ud.memory + ud.send_slots * SEND_SLOT_BYTES + slot * RECEIVE_SLOT_BYTES


cdef void queue_repost(Ud* ud, uint32_t slot) noexcept nogil:
    cdef ibv_recv_wr* request = &ud.reposts[ud.repost_count]
    request.wr_id = request_id(ud, ud.pairs, ID_RECEIVE | slot)
    request.sg_list.addr = <uint64_t>receive_buffer(ud, slot)
    ud.repost_count += 1


cdef int repost(Ud* ud) noexcept nogil:
    # Posts a full batch. `Config.capacity` leaves out the slots that wait for one.
    cdef ibv_recv_wr* refused
    ud.repost_count = 0
    return ibv_post_recv(ud.pairs[0].queue_pair, ud.reposts, &refused)


cdef int post_all_receives(Ud* ud) noexcept nogil:
    cdef uint32_t slot
    cdef int error = 0
    ud.repost_count = 0
    for slot in range(ud.receive_slots):
        queue_repost(ud, slot)
        if ud.repost_count == BATCH:
            error = repost(ud) or error
    return error


cdef void read_network_header(const Ud* ud, const uint8_t* header, Arrival* arrival) noexcept nogil:
    if ud.has_ipv4_header:
        # It fills the second half of the space.
        arrival.marked = header[21] & 3 == ECN_CONGESTED
        arrival.source.ip[10] = arrival.source.ip[11] = 0xff
        memcpy(&arrival.source.ip[12], header + 32, 4)
    else:
        arrival.marked = ud.port.is_ethernet and header[1] >> 4 & 3 == ECN_CONGESTED
        memcpy(arrival.source.ip, header + 8, 16)


cdef void deliver(Ud* ud, Core* core, const ibv_wc* completion) noexcept nogil:
    cdef uint32_t slot = completion.wr_id & ID_SLOT
    cdef const char* buffer = receive_buffer(ud, slot)
    cdef Arrival arrival
    cdef int error
    arrival.bytes = buffer + GRH_BYTES
    arrival.length = max(completion.byte_len, <uint32_t>GRH_BYTES) - GRH_BYTES
    arrival.placed = arrival.marked = False
    arrival.pipe = 0
    arrival.arrived_ns = core.now_ns
    memset(&arrival.source, 0, sizeof(Address))
    if not ud.port.is_ethernet:
        arrival.source.lid = completion.slid
    if completion.wc_flags & IBV_WC_GRH:
        read_network_header(ud, <const uint8_t*>buffer, &arrival)
    core_receive(core, &arrival)
    queue_repost(ud, slot)
    if ud.repost_count == BATCH:
        error = repost(ud)
        if error != 0:
            break_pair(ud, ud.pairs, IBV_WC_LOC_QP_OP_ERR, strerror(error))


cdef int resume_pair(Ud* ud, Core* core, Pair* pair) noexcept nogil:
    cdef uint32_t index
    for index in range(ud.send_slots):
        if ud.slots[index].pair == pair:
            free_slot(ud, core, index)
            ud.wire.send_errors += 1
    return post_all_receives(ud) if pair == ud.pairs else 0


cdef void report_outage(Ud* ud, Core* core) noexcept nogil:
    ud.outage = atomic_get(&ud.keeper.outage)
    core.outage[0] = 0
    if ud.outage & OUTAGE_PORT:
        snprintf(
            core.outage, sizeof(core.outage), "%s:%d is down (see `rdma link`)", ud.port.name,
            ud.port.number)
    elif ud.outage & OUTAGE_GID:
        snprintf(
            core.outage, sizeof(core.outage), "%s:%d has lost its address (see `ip address`)",
            ud.port.name, ud.port.number)


cdef int collect_chores(Ud* ud, Core* core, Fault* fault) noexcept nogil:
    cdef Chore* chore = keeper_collect(ud)
    cdef int count = 0
    cdef int error
    while chore != NULL:
        if chore.kind == CHORE_RESOLVE:
            routes_settle(ud, <Route*>chore, core.now_ns)
        elif chore.kind == CHORE_RETIRE:
            routes_free_handles(ud, <HandleSet*>chore)
        elif chore.kind == CHORE_PIPE:
            list_append(&ud.pipe_chores, &chore.link, chore)
        else:
            error = resume_pair(ud, core, <Pair*>chore)
            if error != 0:
                verbs_fault(fault, ud.port.name, "post receives", error)
                return -1
        count += 1
        chore = keeper_collect(ud)
    if atomic_get(&ud.keeper.outage) != ud.outage:
        report_outage(ud, core)
    if atomic_get(&ud.keeper.dead):
        ud.fault = ud.keeper.fault
    if ud.fault.code != OK:
        fault[0] = ud.fault
        return -1
    return count


cdef public int packets_receive(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    cdef Ud* ud = <Ud*>wire
    cdef ibv_wc completions[COMPLETIONS_PER_PASS]
    cdef const ibv_wc* completion
    cdef char cause[STATUS_TEXT_BYTES]
    cdef Pair* pair
    cdef int chores = collect_chores(ud, core, fault)
    cdef int count, i
    if chores < 0:
        return -1
    count = ibv_poll_cq(ud.completions, COMPLETIONS_PER_PASS, completions)
    if count < 0:
        verbs_fault(fault, ud.port.name, "poll for completions", EIO)
        return -1
    if count > 0:
        core_advance(core, clock_ns())
    for i in range(count):
        completion = &completions[i]
        pair = pair_of(ud, completion.wr_id)
        if pair == NULL:
            continue
        if completion.status != IBV_WC_SUCCESS:
            verbs_status(ud.port.verbs, completion, cause)
            break_pair(ud, pair, completion.status, cause)
        elif completion.wr_id & ID_RECEIVE:
            deliver(ud, core, completion)
        else:
            free_slot(ud, core, completion.wr_id & ID_SLOT)
    return chores + count


cdef public void packets_arm(Wire* wire) noexcept nogil:
    cdef Ud* ud = <Ud*>wire
    cdef ibv_cq* queue
    cdef void* context
    keeper_rearm(ud)
    while ud.port.verbs.get_cq_event(ud.channel, &queue, &context) == 0:
        ud.port.verbs.ack_cq_events(queue, 1)
    ibv_req_notify_cq(ud.completions, 0)


# ---- Life cycle

cdef public int packets_start(Ud* ud) noexcept nogil:
    cdef Slot* slot
    cdef uint32_t i
    for i in range(ud.send_slots):
        slot = &ud.slots[i]
        slot.piece.addr = <uint64_t>(ud.memory + i * SEND_SLOT_BYTES)
        slot.piece.lkey = ud.region.lkey
        slot.request.sg_list = &slot.piece
        slot.request.num_sge = 1
        slot.request.opcode = IBV_WR_SEND
        slot.request.remote_qkey = QUEUE_KEY
        ud.free_slots[i] = i
    ud.free_count = ud.send_slots
    for i in range(BATCH):
        ud.repost_pieces[i].length = RECEIVE_SLOT_BYTES
        ud.repost_pieces[i].lkey = ud.region.lkey
        ud.reposts[i].sg_list = &ud.repost_pieces[i]
        ud.reposts[i].num_sge = 1
        ud.reposts[i].next = &ud.reposts[i + 1] if i + 1 < BATCH else NULL
    return post_all_receives(ud)


cdef public void packets_drain(Ud* ud) noexcept nogil:
    cdef int64_t deadline_ns = clock_ns() + DRAIN_NS
    cdef uint32_t flying = ud.send_slots - ud.free_count
    cdef ibv_wc completion
    while flying > 0 and not atomic_get(&ud.keeper.dead) and clock_ns() < deadline_ns:
        if ibv_poll_cq(ud.completions, 1, &completion) <= 0:
            usleep(100)
        elif not completion.wr_id & ID_RECEIVE:
            flying -= 1
