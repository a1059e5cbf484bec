from libc.stdlib cimport calloc, free
from libc.string cimport memset
from posix.time cimport CLOCK_THREAD_CPUTIME_ID, clock_gettime, timespec

from cext.base.fault cimport Fault
from cext.core.api cimport (
    Arrival, Buffer, Config, Core, Flow, Listener, Packet, Request, core_accept, core_advance,
    core_connect, core_create, core_departed, core_destroy, core_listen,
    core_receive, core_recv, core_release, core_send, core_transmit)
from cext.core.packet cimport (
    DATA_HEADER_BYTES, MEMORY_REGISTERED, PIPES_MAX, PRIORITY_DEFAULT, WIRE_SIM, Handle, QpInfo)
from cext.core.pipe_api cimport (
    QP_ACCEPT, QpCommand, core_next_qp_command, core_pipe_released, core_qp_command_done)
from cext.engine.loop cimport loop_pass
from cext.wire.interface cimport Wire
from cext.wire.profiles cimport UD_CAPACITY, UD_JITTER_NS, UD_PATHS, UD_REFILL_NS

cdef enum:
    INFLIGHT_MAX = 1024         # packets; well above a window on the link that `cost` describes
    POSTED = 8                  # messages at each end, as NCCL keeps
    WARM_UP_CHUNKS = 20000      # enough for the pipes to be made and the window to settle
    STALLED_NS = 1000000000     # without a chunk; far beyond any timeout on a lossless link

cdef struct InflightPacket:
    int64_t left_ns
    Packet packet

cdef struct PipePair:
    uint64_t sending        # the two cores' ids for one pipe
    uint64_t receiving

cdef struct End:
    Wire wire               # first, so that the wire's functions can cast it to the end
    Pair* pair
    End* other
    const NullLink* link
    Core* core
    Flow* flow
    Buffer buffer
    double free_ns          # when its link will have sent everything
    uint32_t first          # these count `sent`, a ring: the oldest packet that has not arrived,
    uint32_t departed       # the oldest whose departure has not been reported,
    uint32_t next           # and the next to be sent
    InflightPacket sent[INFLIGHT_MAX]

cdef struct Pair:
    End ends[2]
    int64_t now_ns
    int64_t last_chunk_ns
    uint64_t chunks         # that have arrived
    uint64_t control_packets
    Fault fault
    uint32_t pipe_count
    PipePair pipes[PIPES_MAX]


cdef void on_done(Core* core, Request* request) noexcept nogil:
    cdef End* end = <End*>request.context
    core_release(core, request)
    start_message(end)


cdef void start_message(End* end) noexcept nogil:
    cdef Request* request
    cdef Fault fault
    if not (core_send(end.core, end.flow, &end.buffer, &request, &fault) if end.flow.sending
            else core_recv(end.core, end.flow, &end.buffer, 1, &request, &fault)):
        request.notify = on_done
        request.context = end


cdef void run_qp_commands(Pair* pair, Core* core) noexcept nogil:
    cdef QpCommand command
    cdef QpInfo local = QpInfo(0, 0, 0, 0, 0)
    while core_next_qp_command(core, 0, &command):
        if command.kind == QP_ACCEPT:
            pair.pipes[command.remote.number].receiving = command.pipe
        elif command.qp == NULL:
            local.number = pair.pipe_count % PIPES_MAX
            pair.pipes[local.number].sending = command.pipe
            pair.pipe_count += 1
        core_qp_command_done(core, command.pipe, &pair.pipes[local.number], &local, NULL)


cdef int wire_receive(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    cdef End* end = <End*>wire
    cdef End* other = end.other
    cdef Pair* pair = end.pair
    cdef InflightPacket* sent
    cdef Arrival arrival
    memset(&arrival, 0, sizeof(arrival))
    while other.first != other.next:
        sent = &other.sent[other.first % INFLIGHT_MAX]
        arrival.arrived_ns = sent.left_ns + end.link.delay_ns
        if arrival.arrived_ns > pair.now_ns:
            break
        arrival.bytes = sent.packet.header
        arrival.length = sent.packet.header_bytes + sent.packet.payload_bytes
        arrival.placed = sent.packet.qp != NULL
        arrival.pipe = (<PipePair*>sent.packet.qp).receiving if arrival.placed else 0
        core_receive(core, &arrival)
        other.first += 1
        if sent.packet.is_data:
            pair.chunks += 1
            pair.last_chunk_ns = pair.now_ns
    while end.departed != end.next:
        sent = &end.sent[end.departed % INFLIGHT_MAX]
        if sent.left_ns > pair.now_ns:
            break
        if sent.packet.qp != NULL:
            core_pipe_released(core, (<PipePair*>sent.packet.qp).sending, 1)
        elif sent.packet.is_data:
            core_departed(core, 0, sent.packet.ticket, sent.left_ns, 0)
        end.departed += 1
    return 0


cdef int wire_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    cdef End* end = <End*>wire
    cdef Pair* pair = end.pair
    cdef InflightPacket* sent
    while end.next - end.first < INFLIGHT_MAX:
        sent = &end.sent[end.next % INFLIGHT_MAX]
        if not core_transmit(core, 0, &sent.packet):
            break
        end.free_ns = max(end.free_ns, <double>pair.now_ns) + (
            sent.packet.header_bytes + sent.packet.payload_bytes
        ) * 8e9 / end.link.bits_per_second
        sent.left_ns = <int64_t>end.free_ns
        end.next += 1
        pair.control_packets += not sent.packet.is_data
    run_qp_commands(pair, core)
    return 0


cdef void make_pass(Pair* pair, End* end) noexcept nogil:
    # Passes come at fixed times, so the wire counts nothing and no deadline is needed.
    core_advance(end.core, pair.now_ns)
    loop_pass(end.core, &end.wire, False, &pair.fault)


cdef void step(Pair* pair) noexcept nogil:
    pair.now_ns += pair.ends[0].link.pass_ns
    make_pass(pair, &pair.ends[0])
    make_pass(pair, &pair.ends[1])


cdef bint stream(Pair* pair, uint64_t until_chunks) noexcept nogil:
    while pair.chunks < until_chunks:
        step(pair)
        if pair.now_ns - pair.last_chunk_ns > STALLED_NS:
            return False
    return True


cdef void discard(
    const Buffer* buffer, uint64_t offset, const char* source, size_t length,
) noexcept nogil:
    pass


cdef bint start_end(Pair* pair, const NullLink* link, uint32_t number) noexcept nogil:
    cdef End* end = &pair.ends[number]
    cdef Config config
    memset(&config, 0, sizeof(config))
    config.address.ip[15] = number + 1
    config.address.port = 1
    config.wire = WIRE_SIM
    config.packet_bytes = link.chunk_bytes + DATA_HEADER_BYTES
    config.paths = min(UD_PATHS, PIPES_MAX) if link.piped else UD_PATHS
    config.capacity = config.pipe_chunks = config.pipe_depth = config.pipes_total = UD_CAPACITY
    config.pipe_capacity = UD_CAPACITY
    config.pipes_per_peer = PIPES_MAX if link.piped else 0
    config.burst_max = 1
    config.link_bits_per_ns = link.bits_per_second / 1e9
    config.refill_ns = UD_REFILL_NS
    config.jitter_ns = UD_JITTER_NS
    config.stall_ns = STALLED_NS
    config.use_credit = config.use_window = config.use_fence = True
    config.seed[0] = number + 1
    end.wire.receive = wire_receive
    end.wire.transmit = wire_transmit
    end.pair = pair
    end.other = &pair.ends[1 - number]
    end.link = link
    end.buffer.length = link.message_bytes
    end.buffer.priority = PRIORITY_DEFAULT
    end.buffer.memory = MEMORY_REGISTERED if link.piped else 0
    end.buffer.place = discard
    end.core = core_create(&config, 1)
    return end.core != NULL


cdef bint connect(Pair* pair, const NullLink* link) noexcept nogil:
    cdef Listener* listener
    cdef Handle handle
    cdef Fault fault
    cdef int _
    if (not start_end(pair, link, 0) or not start_end(pair, link, 1)
            or core_listen(pair.ends[1].core, &listener, &handle, &fault)
            or core_connect(pair.ends[0].core, &handle, 0, &pair.ends[0].flow, &fault)):
        return False
    while pair.ends[1].flow == NULL:
        step(pair)
        pair.ends[1].flow = core_accept(pair.ends[1].core, listener)
    for _ in range(POSTED):
        start_message(&pair.ends[0])
        start_message(&pair.ends[1])
    return True


cdef void take_difference(const Pair* pair, NullResult* result) noexcept nogil:
    # The first call stores the totals, and the second replaces them with their growth.
    cdef timespec now
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now)
    result.cpu_ns = now.tv_sec * 1000000000LL + now.tv_nsec - result.cpu_ns
    result.virtual_ns = pair.now_ns - result.virtual_ns
    result.chunks = pair.chunks - result.chunks
    result.control_packets = pair.control_packets - result.control_packets


cdef public bint null_wire_run(
    const NullLink* link, uint64_t chunks, NullResult* result,
) noexcept nogil:
    cdef Pair* pair = <Pair*>calloc(1, sizeof(Pair))
    cdef int i
    if pair == NULL:
        return False
    memset(result, 0, sizeof(NullResult))
    cdef bint ran = connect(pair, link) and stream(pair, WARM_UP_CHUNKS)
    if ran:
        take_difference(pair, result)
        ran = stream(pair, WARM_UP_CHUNKS + chunks)
    if ran:
        take_difference(pair, result)
    for i in range(2):
        if pair.ends[i].core != NULL:
            core_destroy(pair.ends[i].core)
    free(pair)
    return ran
