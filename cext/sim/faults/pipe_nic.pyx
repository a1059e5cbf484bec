from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from cext.base.fault cimport fault_set
from cext.base.list cimport ListNode, list_append, list_first, list_next, list_pop, list_remove
from cext.core.packet cimport DATA_HEADER_BYTES, MEMORY_PLAIN, QpInfo
from cext.core.pipe.commands cimport QP_CONNECT, QP_CREATE, QP_DESTROY, QpCommand
from cext.core.pipe_api cimport (
    core_next_qp_command, core_pipe_broke, core_pipe_released, core_qp_command_done)
from cext.sim.dice cimport dice_chance, dice_roll
from cext.sim.events cimport events_add
from cext.sim.faults.delivery_audit cimport delivery_covers, delivery_may_read, delivery_write
from cext.sim.faults.fabric cimport fabric_datagram, fabric_send, station_of
from cext.sim.faults.verdict cimport RULE_DRIVER, verdict_out_of_memory, verdict_wants

cdef enum:
    TRIES_MAX = 8

cdef struct End:
    ListNode link
    uint64_t pipe
    bint outgoing
    bint broken
    bint timed              # a retry is on the agenda
    uint32_t number
    uint32_t remote_number
    uint32_t station
    uint32_t label
    uint32_t next           # sequence number to give, or to expect
    int tries
    int64_t retry_at_ns
    List works
    uint32_t held           # chunks, until reported released
    uint32_t released       # of those, the ones to report

cdef struct Work:
    ListNode link
    uint32_t sequence       # of its last datagram
    Packet packet           # a plain payload follows it

cdef struct Job:
    ListNode link
    QpCommand order
    QpInfo local
    bint failed


cdef void* allocate(PipeNic* nic, size_t size) noexcept nogil:
    cdef void* memory = calloc(1, size)
    if memory == NULL:
        verdict_out_of_memory(&nic.fabric.agenda.verdict)
    return memory


cdef void require(PipeNic* nic, bint holds, const char* otherwise) noexcept nogil:
    if not holds and verdict_wants(&nic.fabric.agenda.verdict, RULE_DRIVER):
        fault_set(
            &nic.fabric.agenda.verdict.breach, RULE_DRIVER, "%s %s", nic.core.config.name,
            otherwise)


# ---- Orders

cdef void make_end(PipeNic* nic, Job* job) noexcept nogil:
    cdef End* end = <End*>allocate(nic, sizeof(End))
    if end == NULL:
        job.failed = True
        return
    end.pipe = job.order.pipe
    end.outgoing = job.order.kind == QP_CREATE
    end.number = job.local.number = <uint32_t>dice_roll(&nic.fabric.dice)
    end.remote_number = job.order.remote.number
    end.station = station_of(&job.order.address)
    end.label = job.order.flow_label
    job.order.qp = end
    list_append(&nic.ends, &end.link, end)
    nic.count[end.outgoing] += 1
    require(nic, nic.count[end.outgoing] <= nic.core.config.pipes_total, "made too many pipes")


cdef void close_end(PipeNic* nic, End* end) noexcept nogil:
    # The record stays, since the agenda may point to it.
    while end.works.first != NULL:
        free(list_pop(&end.works))
    nic.chunks -= end.held
    nic.count[end.outgoing] -= 1
    list_remove(&nic.ends, &end.link)
    list_append(&nic.closed, &end.link, end)


cdef void do_job(void* owner, void* subject) noexcept nogil:
    cdef PipeNic* nic = <PipeNic*>owner
    cdef Job* job = <Job*>subject
    if job.order.kind == QP_DESTROY:
        close_end(nic, <End*>job.order.qp)
    elif dice_chance(&nic.fabric.dice, nic.order_failures):
        job.failed = True
    elif job.order.kind == QP_CONNECT:
        (<End*>job.order.qp).remote_number = job.order.remote.number
    else:
        make_end(nic, job)
    list_remove(&nic.jobs, &job.link)
    list_append(&nic.reports, &job.link, job)
    nic.alert(nic.host)


cdef public void nic_take_orders(PipeNic* nic) noexcept nogil:
    cdef QpCommand order
    cdef Job* job
    while core_next_qp_command(nic.core, &order):
        job = <Job*>allocate(nic, sizeof(Job))
        if job == NULL:
            return
        job.order = order
        list_append(&nic.jobs, &job.link, job)
        nic.busy_until_ns = max(nic.busy_until_ns, nic.fabric.agenda.now_ns) + nic.order_ns
        events_add(nic.fabric.agenda, nic.busy_until_ns, do_job, nic, job)


cdef public void nic_report(PipeNic* nic) noexcept nogil:
    cdef End* end = <End*>list_first(&nic.ends)
    cdef Job* job
    cdef const char* trouble
    while end != NULL:
        core_pipe_released(nic.core, end.pipe, end.released)
        end.held -= end.released
        nic.chunks -= end.released
        end.released = 0
        if end.broken:
            core_pipe_broke(nic.core, end.pipe)
        end = <End*>list_next(&end.link)
    while nic.reports.first != NULL:
        job = <Job*>list_pop(&nic.reports)
        trouble = NULL
        if job.failed:
            trouble = "the NIC is out of queue pairs"
        core_qp_command_done(nic.core, job.order.pipe, job.order.qp, &job.local, trouble)
        free(job)


# ---- Sending

cdef Datagram* start(
    PipeNic* nic, const End* end, int cargo, uint32_t sequence, uint32_t length,
) noexcept nogil:
    cdef Datagram* datagram = fabric_datagram(
        nic.fabric, nic.station, end.station, end.label, length)
    if datagram != NULL:
        datagram.cargo = cargo
        datagram.end = end.remote_number
        datagram.sequence = sequence
    return datagram


cdef void transmit(PipeNic* nic, End* end, const Work* work) noexcept nogil:
    cdef const Packet* packet = &work.packet
    cdef Datagram* datagram = start(
        nic, end, CARGO_WRITE if packet.writes else CARGO_SEND, work.sequence - packet.writes,
        DATA_HEADER_BYTES + packet.payload_bytes)
    if datagram == NULL:
        return
    datagram.key = packet.rkey
    datagram.address = packet.remote_address
    memcpy(datagram.bytes, packet.header, DATA_HEADER_BYTES)
    # Memory that has been given back holds something else, which the audit sees if it lands.
    memset(datagram.bytes + DATA_HEADER_BYTES, 0, packet.payload_bytes)
    if packet.payload_bytes != 0 and (
            packet.memory == MEMORY_PLAIN
            or delivery_covers(nic.deliveries, packet.payload, packet.payload_bytes)):
        memcpy(datagram.bytes + DATA_HEADER_BYTES, packet.payload, packet.payload_bytes)
    cdef int64_t left_ns = fabric_send(nic.fabric, datagram)
    datagram = start(
        nic, end, CARGO_PLACED, work.sequence, DATA_HEADER_BYTES) if packet.writes else NULL
    if datagram != NULL:
        datagram.placed_bytes = packet.payload_bytes
        memcpy(datagram.bytes, packet.header, DATA_HEADER_BYTES)
        fabric_send(nic.fabric, datagram)
    end.retry_at_ns = left_ns + nic.retry_ns
    keep_time(nic, end)


cdef void keep_time(PipeNic* nic, End* end) noexcept nogil:
    if not end.timed:
        end.timed = True
        events_add(nic.fabric.agenda, end.retry_at_ns, retry, nic, end)


cdef void retry(void* owner, void* subject) noexcept nogil:
    cdef PipeNic* nic = <PipeNic*>owner
    cdef End* end = <End*>subject
    cdef Work* work = <Work*>list_first(&end.works)
    end.timed = False
    if work == NULL or nic.dead:
        return
    if nic.fabric.agenda.now_ns < end.retry_at_ns:
        keep_time(nic, end)
        return
    end.tries += 1
    end.broken = end.tries == TRIES_MAX
    if end.broken:
        nic.alert(nic.host)
    while work != NULL and not end.broken:
        transmit(nic, end, work)
        work = <Work*>list_next(&work.link)


cdef public void nic_send(PipeNic* nic, const Packet* packet) noexcept nogil:
    cdef End* end = <End*>packet.qp
    cdef uint32_t staged = packet.payload_bytes if packet.memory == MEMORY_PLAIN else 0
    cdef Work* work = <Work*>allocate(nic, sizeof(Work) + staged)
    if work == NULL:
        return
    work.packet = packet[0]
    if packet.payload_bytes != 0 and delivery_may_read(
            nic.deliveries, packet.payload, packet.payload_bytes) and staged != 0:
        memcpy(work + 1, packet.payload, staged)
    if staged != 0:
        work.packet.payload = <const char*>(work + 1)
    end.next += 1 + packet.writes
    work.sequence = end.next - 1
    list_append(&end.works, &work.link, work)
    end.held += 1
    nic.chunks += 1
    require(
        nic, end.held <= nic.core.config.pipe_depth and nic.chunks <= nic.core.config.pipe_chunks,
        "overfilled its pipes")
    if not end.broken:
        transmit(nic, end, work)


# ---- Receiving

cdef void on_receipt(PipeNic* nic, End* end, uint32_t expected) noexcept nogil:
    while end.works.first != NULL and (<Work*>list_first(&end.works)).sequence < expected:
        free(list_pop(&end.works))
        end.released += 1
        end.tries = 0
        nic.alert(nic.host)


cdef public bint nic_arrive(PipeNic* nic, Datagram* datagram, bint host_has_room) noexcept nogil:
    cdef End* end = <End*>list_first(&nic.ends)
    while end != NULL and end.number != datagram.end:
        end = <End*>list_next(&end.link)
    if end == NULL or end.broken:
        return False
    if datagram.cargo == CARGO_RECEIPT:
        on_receipt(nic, end, datagram.sequence)
        return False
    cdef bint accepted = datagram.sequence == end.next and (
        host_has_room or datagram.cargo == CARGO_WRITE)
    end.next += accepted
    if datagram.cargo == CARGO_WRITE:
        if accepted:
            delivery_write(
                nic.deliveries, datagram.key, datagram.address, datagram.bytes + DATA_HEADER_BYTES,
                datagram.length - DATA_HEADER_BYTES)
        return False
    cdef Datagram* receipt = start(nic, end, CARGO_RECEIPT, end.next, 0)
    if receipt != NULL:
        fabric_send(nic.fabric, receipt)
    datagram.pipe = end.pipe
    return accepted


cdef public void nic_destroy(PipeNic* nic) noexcept nogil:
    while nic.ends.first != NULL:
        close_end(nic, <End*>list_first(&nic.ends))
    while nic.closed.first != NULL:
        free(list_pop(&nic.closed))
    while nic.jobs.first != NULL:
        free(list_pop(&nic.jobs))
    while nic.reports.first != NULL:
        free(list_pop(&nic.reports))
