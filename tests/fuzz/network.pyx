from libc.stdint cimport uintptr_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcmp, memcpy, memmove, memset

from cext.base.fault cimport E_DEVICE, FAULT_TEXT_BYTES, OK, Fault, fault_set
from cext.base.pool cimport Pool, pool_at
from cext.core.api cimport (
    Arrival, Buffer, Config, Packet, core_add_port, core_advance, core_close, core_create,
    core_departed, core_destroy, core_dispatch, core_expire, core_explain, core_fail, core_listen,
    core_receive, core_recv, core_release, core_send, core_transmit, core_unlisten)
from cext.core.packet cimport (
    DATA_HEADER_BYTES, MEMORY_DEVICE, NAME_BYTES, PACKET_BYTES_MIN, WIRE_DIRECT, WIRE_UDP, Address,
    QpInfo)
from cext.core.pipe_api cimport (
    QP_ACCEPT, QP_CONNECT, QP_DESTROY, QpCommand, core_dma_pending, core_dma_ticket,
    core_next_qp_command, core_pipe_released, core_qp_command_done)
from cext.core.state cimport State
from cext.core.stats cimport CoreStats, Records, core_stats
from fuzzing cimport exact_copy, poison, require, require_text, unpoison

cdef extern from *:
    """
    void __real_pool_give(void*, void*);
    void* __real_pool_take_unzeroed(void*);
    """
    void real_pool_give "__real_pool_give"(void*, void*) nogil
    void* real_pool_take_unzeroed "__real_pool_take_unzeroed"(void*) nogil

cdef enum:
    STEP_NS = 5000
    PACKETS_PER_PASS_MAX = 20000
    POOL_BYTES = 16         # of a free record
    HOST_BYTE = 15          # of an address; one more than the host's index
    PORT_BYTE = 14


cdef public void give_poisoned "__wrap_pool_give"(Pool* pool, void* record) noexcept nogil:
    # The sanitizer cannot see inside a pool's slabs unless it is told.
    real_pool_give(pool, record)
    poison(<char*>record + POOL_BYTES, pool.record_bytes - POOL_BYTES)


cdef public void* take_unpoisoned "__wrap_pool_take_unzeroed"(Pool* pool) noexcept nogil:
    cdef void* record = real_pool_take_unzeroed(pool)
    unpoison(record, pool.record_bytes)
    return record


cdef public void* clear_poisoned(void* record, int value, size_t length) noexcept nogil:
    # The pool's memset.
    unpoison(record, length)
    return memset(record, value, length)


cdef void add_port(Core* core, bint spare) noexcept nogil:
    cdef Address address = core.config.address
    address.ip[PORT_BYTE] = address.rail = core.ports.count
    core_add_port(core, &address, core.config.link_bits_per_ns, spare)


cdef public void net_open(Net* net, uint32_t shape) noexcept nogil:
    cdef Config config
    cdef Fault fault
    cdef Host* host
    cdef uint32_t ports = shape >> 8 if shape >> 14 != 0 else 0     # two bits for each host
    cdef int i
    memset(net, 0, sizeof(Net))
    memset(&config, 0, sizeof(config))
    net.now_ns = 1000000
    net.has_pipes = shape & 1
    config.wire = WIRE_DIRECT if net.has_pipes else WIRE_UDP
    config.packet_bytes = 4096 if shape & 2 else PACKET_BYTES_MIN
    config.paths = (32 if net.has_pipes else 64) if shape & 4 else 1 + (shape >> 3 & 1) * 3
    config.capacity = 4 if shape & 16 else 128
    config.burst_max = 4 if shape & 32 else 1
    config.link_bits_per_ns = 10 if shape & 40 == 8 else 0
    config.origin = 0xfffffff8u if shape & 64 else 0x7ffffff8u
    config.refill_ns = config.jitter_ns = 20000
    config.peer_timeout_ns = config.connect_timeout_ns = 4 * <int64_t>1000000000
    config.use_credit = config.use_window = config.use_fence = True
    if net.has_pipes:
        config.pipes_per_peer = 2 if shape & 128 else 4
        config.pipes_total = 3 if shape & 128 else 16
        config.copy_bytes = 512 if shape & 32 else 0
        config.pipe_depth = 8
        config.pipe_chunks = 32
        config.pipe_capacity = config.capacity
        config.stall_ns = 20000000
    for i in range(HOSTS):
        host = &net.hosts[i]
        config.address.ip[HOST_BYTE] = config.address.port = config.seed[0] = i + 1
        snprintf(config.name, NAME_BYTES, "host%d", i)
        host.core = core_create(&config, net.now_ns)
        if ports >> 2 * i & 1:
            add_port(host.core, False)
        if ports >> 2 * i & 2:
            add_port(host.core, True)
        core_listen(host.core, &host.listener, &host.handle, &fault)


cdef Qp* find_qp(Net* net, uint32_t number) noexcept nogil:
    cdef Qp* qp = &net.qps[number % QPS_MAX]
    return qp if qp.pipe != 0 and qp.number == number else NULL


cdef Qp* make_qp(Net* net, int host, uint32_t port, uint64_t pipe) noexcept nogil:
    net.qps_made += 1
    while net.qps[net.qps_made % QPS_MAX].pipe != 0:
        net.qps_made += 1
    cdef Qp* qp = &net.qps[net.qps_made % QPS_MAX]
    qp[0] = Qp(pipe, host, net.qps_made, 0, 0, port)
    return qp


cdef void run_port_commands(Net* net, int host, uint32_t port) noexcept nogil:
    cdef Core* core = net.hosts[host].core
    cdef QpCommand command
    cdef QpInfo local = QpInfo(0, 0, 1024, 0, 0)
    cdef Qp* qp
    cdef uint32_t held = 0
    cdef int i
    while core_next_qp_command(core, port, &command):
        qp = <Qp*>command.qp
        require(qp == NULL or qp.pipe == command.pipe, "a command names a pipe that exists")
        require(qp == NULL or qp.port == port, "a command goes to the port that has the QP")
        if command.kind == QP_DESTROY:
            qp.pipe = 0
        elif net.commands_fail and command.address.port != BYSTANDER + 1 and host != BYSTANDER:
            core_qp_command_done(core, command.pipe, NULL, NULL, "no queue pair is left")
            continue
        elif command.kind == QP_CONNECT:
            qp.remote = command.remote.number
        else:
            qp = make_qp(net, host, port, command.pipe)
            qp.remote = command.remote.number if command.kind == QP_ACCEPT else 0
            local.number = qp.number
        core_qp_command_done(core, command.pipe, qp, &local, NULL)
    for i in range(QPS_MAX):
        qp = &net.qps[i]
        if qp.pipe != 0 and qp.host == host and qp.port == port:
            held += 1
            if qp.unreleased != 0:
                core_pipe_released(core, qp.pipe, qp.unreleased)
                qp.unreleased = 0
    require(held <= 2 * core.config.pipes_total, "the number of pipes is bounded")


cdef void run_qp_commands(Net* net, int host) noexcept nogil:
    cdef uint32_t port
    for port in range(net.hosts[host].core.ports.count):
        run_port_commands(net, host, port)


cdef bint is_lost(const Net* net, const Datagram* datagram) noexcept nogil:
    if not 0 <= datagram.to < HOSTS or datagram.to_port >= net.hosts[datagram.to].core.ports.count:
        return True
    return BYSTANDER not in (datagram.source, datagram.to) and (
        net.hosts[datagram.source].cut_ports >> datagram.source_port
        | net.hosts[datagram.to].cut_ports >> datagram.to_port) & 1


cdef void carry(Net* net, int host, uint32_t port, const Packet* packet) noexcept nogil:
    cdef Core* core = net.hosts[host].core
    cdef Qp* qp = <Qp*>packet.qp
    cdef Datagram datagram = Datagram(
        host, packet.to.ip[HOST_BYTE] - 1, NULL, packet.header_bytes + packet.payload_bytes, 0,
        False, False, 0, port, packet.to.ip[PORT_BYTE])
    require(
        packet.header_bytes <= PACKET_BYTES_MIN and datagram.length <= core.config.packet_bytes,
        "a packet fits the wire")
    if qp != NULL:
        require(qp.pipe != 0 and qp.host == host, "a chunk goes by a pipe that exists")
        require(qp.port == port, "a chunk goes by the port that has its pipe")
        datagram.qp = qp.number
        datagram.writes = packet.writes
        datagram.address = packet.remote_address
    else:
        require(packet.path < core.config.paths, "a packet takes a path that exists")
        if packet.is_data:
            core_departed(core, port, packet.ticket, net.now_ns, 0)
    cdef Queue* queue = &net.honest if BYSTANDER in (host, datagram.to) else &net.hostile
    if is_lost(net, &datagram) or queue.count == DATAGRAMS_MAX:
        return
    datagram.bytes = <char*>calloc(1, datagram.length)
    memcpy(datagram.bytes, packet.header, packet.header_bytes)
    if packet.payload_bytes != 0 and not (qp != NULL and packet.memory == MEMORY_DEVICE):
        memcpy(datagram.bytes + packet.header_bytes, packet.payload, packet.payload_bytes)
    queue.datagrams[queue.count] = datagram
    queue.count += 1


cdef void write(Host* host, const Datagram* datagram) noexcept nogil:
    # As a NIC would: only into memory that is registered, and whose key the writer was given.
    cdef uint64_t length = datagram.length - DATA_HEADER_BYTES
    cdef uint64_t offset
    cdef Transfer* transfer
    cdef int i
    for i in range(TRANSFERS_MAX):
        transfer = &host.transfers[i]
        offset = datagram.address - <uintptr_t>transfer.data
        if (transfer.request != NULL and transfer.memory != MEMORY_DEVICE
                and (i >= HONEST) == (BYSTANDER in (datagram.source, datagram.to))
                and offset < transfer.length and length <= transfer.length - offset):
            memcpy(transfer.data + offset, datagram.bytes + DATA_HEADER_BYTES, length)


cdef public void net_deliver(Net* net, const Datagram* datagram) noexcept nogil:
    cdef Host* host = &net.hosts[datagram.to]
    cdef Qp* sender = find_qp(net, datagram.qp)
    cdef Qp* qp
    cdef Arrival arrival
    memset(&arrival, 0, sizeof(arrival))
    arrival.port = datagram.to_port
    if datagram.qp != 0:
        qp = find_qp(net, sender.remote) if sender != NULL else NULL
        if qp == NULL or qp.host != datagram.to or qp.remote != datagram.qp:
            return
        sender.unreleased += 1
        arrival.pipe = qp.pipe
        arrival.port = qp.port
        arrival.placed = datagram.writes and datagram.length >= DATA_HEADER_BYTES
    if arrival.placed:
        write(host, datagram)
    arrival.bytes = exact_copy(
        datagram.bytes, DATA_HEADER_BYTES if arrival.placed else datagram.length)
    arrival.length = datagram.length
    arrival.marked = datagram.marked
    arrival.arrived_ns = host.core.now_ns
    arrival.doubt_ns = STEP_NS * (datagram.length & 3)
    arrival.source = net.hosts[datagram.source].core.ports.each[datagram.source_port]
    core_receive(host.core, &arrival)
    free(<void*>arrival.bytes)


cdef public void queue_remove(Queue* queue, uint32_t index) noexcept nogil:
    free(queue.datagrams[index].bytes)
    queue.count -= 1
    memmove(
        &queue.datagrams[index], &queue.datagrams[index] + 1,
        (queue.count - index) * sizeof(Datagram))


cdef void drain(Net* net, Queue* queue, bint deliver) noexcept nogil:
    cdef uint32_t i
    for i in range(queue.count):
        if deliver:
            net_deliver(net, &queue.datagrams[i])
        free(queue.datagrams[i].bytes)
    queue.count = 0


cdef public void net_step(Net* net) noexcept nogil:
    cdef Packet packet
    cdef Core* core
    cdef int host, count
    cdef uint32_t port
    net.now_ns += STEP_NS
    for host in range(HOSTS):
        core_advance(net.hosts[host].core, net.now_ns)
    drain(net, &net.honest, True)
    for host in range(HOSTS):
        core = net.hosts[host].core
        core_expire(core)
        core_dispatch(core)
        count = 0
        for port in range(core.ports.count):
            while core_transmit(core, port, &packet):
                carry(net, host, port, &packet)
                count += 1
                require(count < PACKETS_PER_PASS_MAX, "a core does not transmit without end")
        if net.has_pipes and not net.commands_held:
            run_qp_commands(net, host)


cdef public void net_run(Net* net, int steps) noexcept nogil:
    for _ in range(steps):
        drain(net, &net.hostile, True)
        net_step(net)


cdef public void transfer_start(
    Host* host, Transfer* transfer, Flow* flow, uint64_t length, uint64_t tag, uint8_t memory,
) noexcept nogil:
    cdef Buffer buffer
    cdef Fault fault
    memset(&buffer, 0, sizeof(buffer))
    transfer.data = buffer.data = buffer.region = <char*>malloc(length)
    transfer.length = buffer.length = length
    transfer.memory = buffer.memory = memory
    buffer.tag = tag
    buffer.priority = length % 8
    memset(transfer.data, length % 255 + 1 if flow.sending else 0, length)
    if memory == MEMORY_DEVICE:
        poison(transfer.data, length)
    if (core_send(host.core, flow, &buffer, &transfer.request, &fault) if flow.sending
            else core_recv(host.core, flow, &buffer, 1, &transfer.request, &fault)):
        require_text(fault.text, FAULT_TEXT_BYTES)
        transfer.request = NULL
        free(transfer.data)


cdef public void transfer_end(Net* net, int host, Transfer* transfer) noexcept nogil:
    cdef Core* core = net.hosts[host].core
    cdef Request* request = transfer.request
    cdef Fault fault
    if request == NULL:
        return
    if request.done and core_explain(request, &fault) == OK:
        require(request.size <= transfer.length, "a message that succeeds fits its buffer")
    core_release(core, request)
    if core_dma_pending(core, core_dma_ticket(core)):
        run_qp_commands(net, host)
        require(
            not core_dma_pending(core, core_dma_ticket(core)),
            "memory comes back without the peer's help")
    free(transfer.data)
    transfer.request = NULL


cdef void close_host(Net* net, int index) noexcept nogil:
    cdef Host* host = &net.hosts[index]
    cdef Core* core = host.core
    cdef const Pool* flows = &(<State*>core).flows
    cdef Records none
    cdef CoreStats stats
    cdef Flow* flow
    cdef Fault fault
    cdef uint32_t i
    for i in range(TRANSFERS_MAX):
        transfer_end(net, index, &host.transfers[i])
    core_unlisten(core, host.listener)
    for i in range(flows.slots):
        flow = <Flow*>pool_at(flows, i)
        if flow != NULL:
            require(not flow.closed, "a closed flow is freed with its last request")
            core_close(core, flow, False)
    fault_set(&fault, E_DEVICE, "the run is over")
    core_fail(core, &fault)
    if net.has_pipes:
        run_qp_commands(net, index)
    core_stats(core, &stats)
    memset(&none, 0, sizeof(none))
    require(memcmp(&stats.records, &none, sizeof(none)) == 0, "no record outlives its session")
    require(stats.outstanding == 0 and stats.speculative == 0, "no credit outlives its session")
    core_destroy(core)


cdef public void net_close(Net* net) noexcept nogil:
    cdef int host
    drain(net, &net.hostile, False)
    drain(net, &net.honest, False)
    for host in range(HOSTS):
        close_host(net, host)
