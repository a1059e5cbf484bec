from libc.stdlib cimport calloc, free

from cext.base.fault cimport E_PEER_FAILED, fault_set
from cext.sim.cluster.clos cimport clos_discard
from cext.sim.cluster.nic cimport pair_create, pair_post
from cext.sim.cluster.parcel cimport NOTICE_BROKEN, PARCEL_MESSAGE, Parcel, parcel_header
from cext.sim.cluster.process cimport Process, process_notice
from cext.sim.cluster.script cimport End, script_done
from cext.sim.dice cimport dice_roll

cdef enum:
    ALIGN_BYTES = 128
    ADDRESS_BYTES = 64          # an entry of the sender's queue of posted buffers
    SHARE_BYTES_MIN = 16384     # a smaller message takes fewer channels
    ADDRESS_SLOT = SLOTS_MAX

cdef struct Label:
    Channel* channel
    uint32_t slot


cdef inline uint64_t share(uint64_t size, uint32_t parts, uint32_t part) noexcept nogil:
    cdef uint64_t each = ((size + parts - 1) // parts + ALIGN_BYTES - 1) // ALIGN_BYTES
    each *= ALIGN_BYTES
    return min(size, each * (part + 1)) - min(size, each * part)


cdef inline uint32_t channels_for(const Baseline* baseline, const Move* move) noexcept nogil:
    return max(1ULL, min(<uint64_t>baseline.channels, move.size // SHARE_BYTES_MIN))


cdef void post_slice(
    Baseline* baseline, Channel* channel, bint receiving, uint32_t size,
) noexcept nogil:
    cdef Side* side = &channel.sides[receiving]
    cdef uint32_t parts = baseline.queue_pairs if baseline.split else 1
    cdef uint32_t part
    cdef Label label
    label.channel = channel
    label.slot = side.started % SLOTS_MAX
    side.parts[label.slot] = parts
    if receiving:
        label.slot = ADDRESS_SLOT
        baseline.addresses_flying += 1
        pair_post(baseline.nics, channel.addresses, ADDRESS_BYTES, 0, &label, sizeof(label))
    else:
        for part in range(parts):
            pair_post(
                baseline.nics, channel.pairs[(side.started * parts + part) % baseline.queue_pairs],
                share(size, parts, part), 0, &label, sizeof(label))
    side.started += 1


cdef void cut_slices(Baseline* baseline, Channel* channel, bint receiving) noexcept nogil:
    cdef Side* side = &channel.sides[receiving]
    cdef Move* move
    cdef uint64_t left
    while side.moves != 0:
        move = &baseline.script.moves[side.move]
        if channel.number < channels_for(baseline, move):
            if side.started - side.finished == baseline.slots or (
                    not receiving and side.started == channel.cleared):
                return
            left = share(move.size, channels_for(baseline, move), channel.number) - side.offset
            side.ending[side.started % SLOTS_MAX] = move if left <= baseline.slice_bytes else NULL
            post_slice(baseline, channel, receiving, min(left, <uint64_t>baseline.slice_bytes))
            if left > baseline.slice_bytes:
                side.offset += baseline.slice_bytes
                continue
        side.offset = 0
        side.move = move.next
        side.moves -= 1


cdef void on_part(
    Baseline* baseline, Channel* channel, bint receiving, uint32_t slot,
) noexcept nogil:
    cdef Side* side = &channel.sides[receiving]
    cdef Move* move
    side.parts[slot] -= 1
    while side.finished < side.started and side.parts[side.finished % SLOTS_MAX] == 0:
        move = side.ending[side.finished % SLOTS_MAX]
        side.finished += 1
        if move != NULL:
            move.pieces -= 1
            if move.pieces == 0:
                script_done(baseline.script, move)
    cut_slices(baseline, channel, receiving)


cdef void take_notice(Baseline* baseline, const Parcel* notice) noexcept nogil:
    cdef const Label* label = <const Label*>parcel_header(notice)
    cdef const Pair* pair = <const Pair*>notice.subject
    cdef bint arrived = notice.kind == PARCEL_MESSAGE
    if notice.kind == NOTICE_BROKEN:
        fault_set(
            &baseline.script.agenda.verdict.breach, E_PEER_FAILED,
            "a queue pair from rank %u to rank %u ran out of retries",
            pair.sender.process.rank, pair.receiver.process.rank)
    elif label.slot != ADDRESS_SLOT:
        if arrived:
            label.channel.received_bytes += notice.length
        on_part(baseline, <Channel*>label.channel, arrived, label.slot)
    elif arrived:
        baseline.addresses_flying -= 1
        label.channel.cleared += 1
        cut_slices(baseline, <Channel*>label.channel, False)


cdef void serve(Process* process) noexcept nogil:
    cdef Parcel* notice = process_notice(process)
    while notice != NULL:
        take_notice(<Baseline*>process.software, notice)
        clos_discard(process.clos, notice)
        notice = process_notice(process)


cdef public void baseline_carry(void* transport, Move* move) noexcept nogil:
    cdef Baseline* baseline = <Baseline*>transport
    cdef Channel* channels = &baseline.all_channels[move.end // 2 * baseline.channels]
    cdef Side* side
    cdef uint32_t i
    move.pieces = channels_for(baseline, move)
    for i in range(baseline.channels):
        side = &channels[i].sides[move.end % 2]
        if side.moves == 0:
            side.move = move - baseline.script.moves
        side.moves += 1
        cut_slices(baseline, &channels[i], move.end % 2)


cdef Pair* connect(Nics* nics, const End* sender, const End* receiver) noexcept nogil:
    # The UDP source port follows from the queue pairs' numbers, which nobody chooses.
    cdef Pair* pair = pair_create(
        nics, &nics.processes[sender.rank], &nics.processes[receiver.rank],
        <uint32_t>dice_roll(&nics.clos.dice))
    if pair != NULL:
        pair.sender.open = pair.receiver.open = True
    return pair


cdef public bint baseline_start(Baseline* baseline, uint32_t ranks) noexcept nogil:
    cdef size_t count = <size_t>(baseline.script.end_count // 2) * baseline.channels
    cdef const End* ends
    cdef Channel* channel
    cdef size_t i, j
    baseline.all_channels = <Channel*>calloc(count + 1, sizeof(Channel))
    baseline.all_pairs = <Pair**>calloc(count * baseline.queue_pairs + 1, sizeof(Pair*))
    if baseline.all_channels == NULL or baseline.all_pairs == NULL:
        return False
    for i in range(ranks):
        baseline.nics.processes[i].serve = serve
        baseline.nics.processes[i].software = baseline
    for i in range(count):
        ends = &baseline.script.ends[i // baseline.channels * 2]
        channel = &baseline.all_channels[i]
        channel.number = i % baseline.channels
        channel.pairs = &baseline.all_pairs[i * baseline.queue_pairs]
        channel.addresses = connect(baseline.nics, ends + 1, ends)
        if channel.addresses != NULL:
            channel.addresses.urgent = baseline.urgent_addresses
        for j in range(baseline.queue_pairs):
            channel.pairs[j] = connect(baseline.nics, ends, ends + 1)
    return baseline.script.agenda.verdict.breach.code == 0


cdef public void baseline_destroy(Baseline* baseline) noexcept nogil:
    free(baseline.all_channels)
    free(baseline.all_pairs)
