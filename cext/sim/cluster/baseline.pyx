from libc.stdlib cimport calloc, free

from cext.base.fault cimport E_PEER_FAILED, fault_set
from cext.sim.cluster.clos cimport clos_discard
from cext.sim.cluster.nic cimport connection_create, connection_post
from cext.sim.cluster.process cimport Process, process_poll
from cext.sim.cluster.script cimport End, script_done
from cext.sim.cluster.sim_packet cimport (
    COMPLETION_FAILED, PACKET_LAST_SEGMENT, SimPacket, packet_header)
from cext.sim.rng cimport rng_next

cdef enum:
    ALIGN_BYTES = 128           # NCCL cuts messages at multiples of this
    CTS_BYTES = 64              # an entry of the sender's queue of posted buffers
    SHARE_BYTES_MIN = 16384     # a smaller message takes fewer channels
    TIMEOUT_EXPONENT = 20       # NCCL_IB_TIMEOUT
    RETRIES = 7                 # NCCL_IB_RETRY_CNT
    CTS_SLOT = SLOTS_MAX        # marks a CTS, which has no slot

cdef struct SliceHeader:
    Channel* channel
    uint32_t slot


cdef inline uint64_t share(uint64_t size, uint32_t parts, uint32_t part) noexcept nogil:
    cdef uint64_t each = ((size + parts - 1) // parts + ALIGN_BYTES - 1) // ALIGN_BYTES
    each *= ALIGN_BYTES
    return min(size, each * (part + 1)) - min(size, each * part)


cdef inline uint32_t channels_for(const Baseline* baseline, const ScriptStep* step) noexcept nogil:
    return max(1ULL, min(<uint64_t>baseline.channels, step.size // SHARE_BYTES_MIN))


cdef void post_slice(
    Baseline* baseline, Channel* channel, bint receiving, uint32_t size,
) noexcept nogil:
    cdef Side* side = &channel.sides[receiving]
    cdef uint32_t parts = baseline.queue_pairs if baseline.split else baseline.ports
    cdef uint32_t part
    cdef SliceHeader header
    header.channel = channel
    header.slot = side.started % SLOTS_MAX
    side.parts[header.slot] = parts
    if receiving:
        header.slot = CTS_SLOT
        baseline.cts_inflight += 1
        connection_post(baseline.nics, channel.cts, CTS_BYTES, 0, &header, sizeof(header))
    else:
        for part in range(parts):
            connection_post(
                baseline.nics,
                channel.connections[(side.started * parts + part) % baseline.queue_pairs],
                share(size, parts, part), 0, &header, sizeof(header))
    side.started += 1


cdef void cut_slices(Baseline* baseline, Channel* channel, bint receiving) noexcept nogil:
    cdef Side* side = &channel.sides[receiving]
    cdef ScriptStep* step
    cdef uint64_t left
    while side.steps != 0:
        step = &baseline.script.steps[side.step]
        if channel.number < channels_for(baseline, step):
            if side.started - side.finished == baseline.slots or (
                    not receiving and side.started == channel.cts_received):
                return
            left = share(step.size, channels_for(baseline, step), channel.number) - side.offset
            side.ending[side.started % SLOTS_MAX] = step if left <= baseline.slice_bytes else NULL
            post_slice(baseline, channel, receiving, min(left, <uint64_t>baseline.slice_bytes))
            if left > baseline.slice_bytes:
                side.offset += baseline.slice_bytes
                continue
        side.offset = 0
        side.step = step.next
        side.steps -= 1


cdef void on_part_done(
    Baseline* baseline, Channel* channel, bint receiving, uint32_t slot,
) noexcept nogil:
    cdef Side* side = &channel.sides[receiving]
    cdef ScriptStep* step
    side.parts[slot] -= 1
    while side.finished < side.started and side.parts[side.finished % SLOTS_MAX] == 0:
        step = side.ending[side.finished % SLOTS_MAX]
        side.finished += 1
        if step != NULL:
            step.channels_left -= 1
            if step.channels_left == 0:
                script_done(baseline.script, step)
    cut_slices(baseline, channel, receiving)


cdef void on_completion(Baseline* baseline, const SimPacket* completion) noexcept nogil:
    cdef const SliceHeader* header = <const SliceHeader*>packet_header(completion)
    cdef const Connection* connection = <const Connection*>completion.subject
    cdef bint arrived = completion.kind == PACKET_LAST_SEGMENT
    if completion.kind == COMPLETION_FAILED:
        fault_set(
            &baseline.script.events.violations.first, E_PEER_FAILED,
            "a queue pair from rank %u to rank %u ran out of retries",
            connection.sender.process.rank, connection.receiver.process.rank)
    elif header.slot != CTS_SLOT:
        if arrived:
            header.channel.received_bytes += completion.length
        on_part_done(baseline, <Channel*>header.channel, arrived, header.slot)
    else:
        baseline.cts_inflight -= 1
        header.channel.cts_received += 1
        cut_slices(baseline, <Channel*>header.channel, False)


cdef void serve(Process* process) noexcept nogil:
    cdef SimPacket* completion = process_poll(process)
    while completion != NULL:
        on_completion(<Baseline*>process.software, completion)
        clos_discard(process.clos, completion)
        completion = process_poll(process)


cdef public void baseline_start_step(void* transport, ScriptStep* step) noexcept nogil:
    cdef Baseline* baseline = <Baseline*>transport
    cdef Channel* channels = &baseline.all_channels[step.end // 2 * baseline.channels]
    cdef Side* side
    cdef uint32_t i
    step.channels_left = channels_for(baseline, step)
    for i in range(baseline.channels):
        side = &channels[i].sides[step.end % 2]
        if side.steps == 0:
            side.step = step - baseline.script.steps
        side.steps += 1
        cut_slices(baseline, &channels[i], step.end % 2)


cdef Connection* connect(
    Baseline* baseline, const End* sender, const End* receiver, uint32_t port,
) noexcept nogil:
    # The UDP source port follows from the QPs' numbers, which nobody chooses.
    cdef Process* processes = baseline.script.processes
    cdef Connection* connection = connection_create(
        baseline.nics, &processes[sender.rank], port, &processes[receiver.rank], port,
        <uint32_t>rng_next(&baseline.nics.clos.rng))
    if connection != NULL:
        connection.sender.open = connection.receiver.open = True
    return connection


cdef public bint baseline_start(Baseline* baseline, uint32_t ranks) noexcept nogil:
    cdef size_t count = <size_t>(baseline.script.end_count // 2) * baseline.channels
    cdef const End* ends
    cdef Channel* channel
    cdef size_t i, j
    baseline.all_channels = <Channel*>calloc(count + 1, sizeof(Channel))
    baseline.all_connections = (
        <Connection**>calloc(count * baseline.queue_pairs + 1, sizeof(Connection*)))
    if baseline.all_channels == NULL or baseline.all_connections == NULL:
        return False
    for i in range(ranks):
        baseline.script.processes[i].serve = serve
        baseline.script.processes[i].software = baseline
        baseline.script.processes[i].retry_ns = 4096LL << TIMEOUT_EXPONENT
        baseline.script.processes[i].retries_max = RETRIES
    for i in range(count):
        ends = &baseline.script.ends[i // baseline.channels * 2]
        channel = &baseline.all_channels[i]
        channel.number = i % baseline.channels
        channel.connections = &baseline.all_connections[i * baseline.queue_pairs]
        channel.cts = connect(baseline, ends + 1, ends, 0)
        if channel.cts != NULL:
            channel.cts.control_class = baseline.control_class
            channel.cts.unsignalled = True  # NCCL signals only one CTS in each lap of its queue
        for j in range(baseline.queue_pairs):
            channel.connections[j] = connect(baseline, ends, ends + 1, j % baseline.ports)
    return baseline.script.events.violations.first.code == 0


cdef public void baseline_destroy(Baseline* baseline) noexcept nogil:
    free(baseline.all_channels)
    free(baseline.all_connections)
