from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from cext.base.fault cimport fault_set
from cext.base.list cimport ListNode, list_append, list_first, list_next, list_pop, list_remove
from cext.core.packet cimport DATA_HEADER_BYTES, MEMORY_PLAIN, PORTS_MAX, QpInfo
from cext.core.pipe_api cimport (
    QP_CONNECT, QP_CREATE, QP_DESTROY, QpCommand, core_next_qp_command, core_pipe_broke,
    core_pipe_released, core_qp_command_done)
from cext.sim.events cimport events_add
from cext.sim.faults.delivery_audit cimport Message, delivery_check_read, delivery_write
from cext.sim.faults.fabric cimport fabric_datagram, fabric_send, host_number
from cext.sim.rng cimport rng_chance, rng_next
from cext.sim.violation cimport RULE_WIRE, Violations, report_out_of_memory, rule_is_checked

cdef enum:
    TRIES_MAX = 8           # the first, and the seven retries that verbs allows

cdef struct Qp:
    ListNode node
    uint64_t pipe
    bint outgoing
    bint broken
    bint timer_armed
    bint lacked_room        # incoming: it has turned a chunk away
    uint32_t number
    uint32_t remote_number
    uint32_t remote_host
    uint32_t flow_label
    uint32_t next           # sequence number to give, or to expect
    int tries
    int64_t retry_at_ns
    List send_queue
    uint32_t held           # chunks, until reported released
    uint32_t released       # of those, the ones to report

cdef struct WorkRequest:
    ListNode node
    uint32_t sequence       # of its last datagram
    const Message* message  # whose source holds the payload, or NULL
    Packet packet           # a plain payload follows it

cdef struct PendingCommand:
    ListNode node
    QpCommand command
    QpInfo local
    bint done
    const char* error       # NULL unless it failed


cdef void* allocate(RcNic* nic, size_t size) noexcept nogil:
    cdef void* memory = calloc(1, size)
    if memory == NULL:
        report_out_of_memory(&nic.fabric.events.violations)
    return memory


cdef public void report_misuse(RcNic* nic, const char* what) noexcept nogil:
    cdef Violations* violations = &nic.fabric.events.violations
    if rule_is_checked(violations, RULE_WIRE):
        fault_set(&violations.first, RULE_WIRE, "%s %s", nic.core.config.name, what)


# ---- QP commands

cdef void create_qp(RcNic* nic, PendingCommand* pending) noexcept nogil:
    cdef Qp* qp = <Qp*>allocate(nic, sizeof(Qp))
    if qp == NULL:
        pending.error = "the NIC is out of queue pairs"
        return
    qp.pipe = pending.command.pipe
    qp.outgoing = pending.command.kind == QP_CREATE
    qp.number = pending.local.number = <uint32_t>rng_next(&nic.fabric.rng)
    qp.remote_number = pending.command.remote.number
    qp.remote_host = host_number(&pending.command.address)
    qp.flow_label = pending.command.flow_label
    pending.command.qp = qp
    list_append(&nic.qps, &qp.node, qp)
    nic.qp_count[qp.outgoing] += 1
    if nic.qp_count[qp.outgoing] > nic.core.config.pipes_total:
        report_misuse(nic, "made too many pipes")


cdef void destroy_qp(RcNic* nic, Qp* qp) noexcept nogil:
    # The record stays, since a scheduled event may point to it.
    while qp.send_queue.first != NULL:
        free(list_pop(&qp.send_queue))
    nic.chunks -= qp.held
    nic.qp_count[qp.outgoing] -= 1
    list_remove(&nic.qps, &qp.node)
    list_append(&nic.destroyed_qps, &qp.node, qp)


cdef void on_command_done(void* owner, void* subject) noexcept nogil:
    cdef RcNic* nic = <RcNic*>owner
    cdef PendingCommand* pending = <PendingCommand*>subject
    if nic.failed:
        return
    if pending.command.kind == QP_DESTROY:
        destroy_qp(nic, <Qp*>pending.command.qp)
    elif rng_chance(&nic.fabric.rng, nic.command_failure_probability):
        pending.error = "the NIC is out of queue pairs"
    elif pending.command.kind == QP_CONNECT:
        (<Qp*>pending.command.qp).remote_number = pending.command.remote.number
    else:
        create_qp(nic, pending)
    pending.done = True
    nic.on_completion(nic.host)


cdef public void nic_take_commands(RcNic* nic) noexcept nogil:
    cdef QpCommand command
    cdef PendingCommand* pending
    while core_next_qp_command(nic.core, nic.port, &command):
        pending = <PendingCommand*>allocate(nic, sizeof(PendingCommand))
        if pending == NULL:
            return
        pending.command = command
        list_append(&nic.commands, &pending.node, pending)
        nic.busy_until_ns = max(nic.busy_until_ns, nic.fabric.events.now_ns) + nic.command_ns
        events_add(nic.fabric.events, nic.busy_until_ns, on_command_done, nic, pending)


cdef public void nic_report(RcNic* nic) noexcept nogil:
    cdef Qp* qp = <Qp*>list_first(&nic.qps)
    cdef PendingCommand* pending
    while qp != NULL:
        core_pipe_released(nic.core, qp.pipe, qp.released)
        qp.held -= qp.released
        nic.chunks -= qp.released
        qp.released = 0
        if qp.broken:
            core_pipe_broke(nic.core, qp.pipe)
        if qp.lacked_room:
            qp.lacked_room = False
            reply(nic, qp, OPCODE_ROOM)
        qp = <Qp*>list_next(&qp.node)
    while nic.commands.first != NULL and (<PendingCommand*>list_first(&nic.commands)).done:
        pending = <PendingCommand*>list_pop(&nic.commands)
        core_qp_command_done(
            nic.core, pending.command.pipe, pending.command.qp, &pending.local, pending.error)
        if pending.command.kind == QP_DESTROY:      # a QP's last completions can trail this news
            core_pipe_released(nic.core, pending.command.pipe, (<Qp*>pending.command.qp).released)
        free(pending)


# ---- Sending

cdef Datagram* new_datagram(
    RcNic* nic, const Qp* qp, int opcode, uint32_t sequence, uint32_t length,
) noexcept nogil:
    cdef Datagram* datagram = fabric_datagram(
        nic.fabric, nic.number, qp.remote_host, qp.flow_label, length)
    if datagram != NULL:
        datagram.opcode = opcode
        datagram.qp_number = qp.remote_number
        datagram.sequence = sequence
    return datagram


cdef void transmit(RcNic* nic, Qp* qp, const WorkRequest* work) noexcept nogil:
    cdef const Packet* packet = &work.packet
    cdef Datagram* datagram = new_datagram(
        nic, qp, OPCODE_WRITE if packet.writes else OPCODE_SEND, work.sequence - packet.writes,
        DATA_HEADER_BYTES + packet.payload_bytes)
    if datagram == NULL:
        return
    datagram.rkey = packet.rkey
    datagram.address = packet.remote_address
    memcpy(datagram.bytes, packet.header, DATA_HEADER_BYTES)
    # A retry after the send is done carries zeros, which the audit reports if they are placed. The
    # message decides this, and not the address, which malloc may have given to another source.
    memset(datagram.bytes + DATA_HEADER_BYTES, 0, packet.payload_bytes)
    if work.message != NULL and (packet.memory == MEMORY_PLAIN or work.message.source != NULL):
        memcpy(datagram.bytes + DATA_HEADER_BYTES, packet.payload, packet.payload_bytes)
    cdef int64_t left_ns = fabric_send(nic.fabric, datagram)
    datagram = new_datagram(
        nic, qp, OPCODE_PLACED, work.sequence, DATA_HEADER_BYTES) if packet.writes else NULL
    if datagram != NULL:
        datagram.placed_bytes = packet.payload_bytes
        memcpy(datagram.bytes, packet.header, DATA_HEADER_BYTES)
        fabric_send(nic.fabric, datagram)
    qp.retry_at_ns = left_ns + nic.retry_ns
    arm_retry_timer(nic, qp)


cdef void transmit_all(RcNic* nic, Qp* qp) noexcept nogil:
    cdef WorkRequest* work = <WorkRequest*>list_first(&qp.send_queue)
    while work != NULL and not qp.broken:
        transmit(nic, qp, work)
        work = <WorkRequest*>list_next(&work.node)


cdef void arm_retry_timer(RcNic* nic, Qp* qp) noexcept nogil:
    if not qp.timer_armed:
        qp.timer_armed = True
        events_add(nic.fabric.events, qp.retry_at_ns, on_retry_timer, nic, qp)


cdef void on_retry_timer(void* owner, void* subject) noexcept nogil:
    cdef RcNic* nic = <RcNic*>owner
    cdef Qp* qp = <Qp*>subject
    qp.timer_armed = False
    if qp.send_queue.first == NULL or nic.dead:
        return
    if nic.fabric.events.now_ns < qp.retry_at_ns:
        arm_retry_timer(nic, qp)
        return
    qp.tries += 1
    qp.broken = qp.tries == TRIES_MAX
    if qp.broken:
        nic.on_completion(nic.host)
    transmit_all(nic, qp)


cdef public void nic_send(RcNic* nic, const Packet* packet) noexcept nogil:
    cdef Qp* qp = <Qp*>packet.qp
    cdef uint32_t staged = packet.payload_bytes if packet.memory == MEMORY_PLAIN else 0
    cdef WorkRequest* work = <WorkRequest*>allocate(nic, sizeof(WorkRequest) + staged)
    if work == NULL:
        return
    work.packet = packet[0]
    if packet.payload_bytes != 0:
        work.message = delivery_check_read(nic.deliveries, packet.payload, packet.payload_bytes)
    if staged != 0 and work.message != NULL:
        memcpy(work + 1, packet.payload, staged)
        work.packet.payload = <const char*>(work + 1)
    qp.next += 1 + packet.writes
    work.sequence = qp.next - 1
    list_append(&qp.send_queue, &work.node, work)
    qp.held += 1
    nic.chunks += 1
    if qp.held > nic.core.config.pipe_depth or nic.chunks > nic.core.config.pipe_chunks:
        report_misuse(nic, "overfilled its pipes")
    if not qp.broken:
        transmit(nic, qp, work)


# ---- Receiving

cdef void reply(RcNic* nic, const Qp* qp, int opcode) noexcept nogil:
    cdef Datagram* datagram = new_datagram(nic, qp, opcode, qp.next, 0)
    if datagram != NULL:
        fabric_send(nic.fabric, datagram)


cdef void on_ack(RcNic* nic, Qp* qp, uint32_t expected) noexcept nogil:
    while (qp.send_queue.first != NULL
            and (<WorkRequest*>list_first(&qp.send_queue)).sequence < expected):
        free(list_pop(&qp.send_queue))
        qp.released += 1
        qp.tries = 0
        nic.on_completion(nic.host)


cdef public bint nic_arrive(RcNic* nic, Datagram* datagram, bint host_has_room) noexcept nogil:
    cdef Qp* qp = <Qp*>list_first(&nic.qps)
    while qp != NULL and qp.number != datagram.qp_number:
        qp = <Qp*>list_next(&qp.node)
    if qp == NULL or qp.broken:
        return False
    if datagram.opcode in (OPCODE_ACK, OPCODE_ROOM):
        on_ack(nic, qp, datagram.sequence)
        if datagram.opcode == OPCODE_ROOM:
            transmit_all(nic, qp)
        return False
    cdef bint accepted = datagram.sequence == qp.next and (
        host_has_room or datagram.opcode == OPCODE_WRITE)
    qp.lacked_room |= datagram.sequence == qp.next and not accepted
    qp.next += accepted
    if datagram.opcode == OPCODE_WRITE:
        if datagram.rkey % PORTS_MAX != nic.port:
            report_misuse(nic, "was written to with the key of another port")
        if accepted:
            delivery_write(
                nic.deliveries, datagram.rkey, datagram.address, datagram.bytes + DATA_HEADER_BYTES,
                datagram.length - DATA_HEADER_BYTES)
        return False
    reply(nic, qp, OPCODE_ACK)
    datagram.pipe = qp.pipe
    return accepted


cdef public void nic_fail(RcNic* nic) noexcept nogil:
    nic.failed = True
    while nic.qps.first != NULL:
        destroy_qp(nic, <Qp*>list_first(&nic.qps))


cdef public void nic_destroy(RcNic* nic) noexcept nogil:
    nic_fail(nic)
    while nic.destroyed_qps.first != NULL:
        free(list_pop(&nic.destroyed_qps))
    while nic.commands.first != NULL:
        free(list_pop(&nic.commands))
