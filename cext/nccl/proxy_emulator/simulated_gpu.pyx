# The GPU's side of a replay: it fills send slots, and consumes receive slots.

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from cext.base.clock cimport clock_ns
from cext.base.threads cimport atomic_get, atomic_set
from cext.nccl.proxy_emulator.payload cimport (
    CANARY, canary_check, flagged_fill, flagged_poll, payload_check, payload_fill, payload_key)
from cext.nccl.proxy_emulator.replay cimport (
    PROTOCOL_SIMPLE, Lane, Replay, lane_size, lane_slot, replay_idle)


cdef bint sources_ready(const Lane* lane, int64_t round) noexcept nogil:
    cdef int64_t needed = lane.by_gpu - round * lane.count + 1 - lane.lag
    cdef const Lane* source
    cdef int i
    for i in range(lane.source_count):
        source = lane.sources[i]
        if source.by_gpu - round * source.count < min(needed, source.count):
            return False
    return True


cdef bint fill(const Replay* replay, Lane* lane) noexcept nogil:
    cdef int64_t message = lane.by_gpu
    cdef int64_t step = lane.first + message
    if message - atomic_get(&lane.by_network) >= lane.depth:
        return False
    if not sources_ready(lane, replay.round):
        return False
    if lane.places:
        memcpy(
            lane_slot(lane, message), lane.places[message % lane.count], lane_size(lane, message))
    elif replay.live and lane.protocol == PROTOCOL_SIMPLE:
        payload_fill(
            lane_slot(lane, message), lane_size(lane, message), payload_key(lane.seed, step))
    elif replay.live:
        flagged_fill(
            lane_slot(lane, message), lane_size(lane, message), lane.protocol,
            payload_key(lane.seed, step), step)
    return True


cdef void deliver(const Lane* lane, int64_t message, size_t size) noexcept nogil:
    cdef const float* arrived = <const float*>lane_slot(lane, message)
    cdef float* place = <float*>lane.places[message % lane.count]
    cdef size_t i
    if lane.sums[message % lane.count]:
        for i in range(size // sizeof(float)):
            place[i] += arrived[i]
    else:
        memcpy(place, arrived, size)


cdef bint consume(const Replay* replay, Lane* lane) noexcept nogil:
    cdef int64_t message = lane.by_gpu
    cdef int64_t step = lane.first + message
    cdef size_t size = lane_size(lane, message)
    if replay.live and lane.protocol != PROTOCOL_SIMPLE and size:
        # LL and LL128 never wait for `test`.
        lane.verified = flagged_poll(
            lane_slot(lane, message), lane.verified, size, lane.protocol,
            payload_key(lane.seed, step), step, &lane.wrong)
        if lane.verified < size:
            return False
        lane.verified = 0
        return True
    if atomic_get(&lane.by_network) <= message:
        return False
    if lane.places:
        deliver(lane, message, size)
    elif replay.live:
        lane.wrong += payload_check(lane_slot(lane, message), size, payload_key(lane.seed, step))
    return True


cdef public bint gpu_pass(Replay* replay) noexcept nogil:
    cdef bint moved = False
    cdef bint ended = True
    cdef int64_t end
    cdef Lane* lane
    cdef int i
    if replay.round == replay.rounds:
        return False
    for i in range(replay.lane_count):
        lane = &replay.lanes[i]
        end = (replay.round + 1) * lane.count
        while lane.by_gpu < end and (fill(replay, lane) if lane.sending else consume(replay, lane)):
            atomic_set(&lane.by_gpu, lane.by_gpu + 1)
            moved = True
        ended &= lane.by_gpu == end
    if ended:
        replay.round_end_ns[replay.round] = clock_ns()
        replay.round += 1
    return moved or ended


cdef public void gpu_run(Replay* replay) noexcept nogil:
    while replay.round < replay.rounds and not atomic_get(&replay.stopping):
        if not gpu_pass(replay):
            replay_idle(replay)


cdef inline int64_t slots_checked(const Replay* replay, const Lane* lane) noexcept nogil:
    return 0 if lane.places else min(lane.depth, replay.rounds * lane.count)


cdef inline uint64_t slot_key(const Lane* lane, int64_t slot) noexcept nogil:
    # Without a live GPU, every message through a slot starts with the same bytes.
    return payload_key(lane.seed, lane.first + slot)


cdef size_t largest_through(const Replay* replay, const Lane* lane, int64_t slot) noexcept nogil:
    cdef int64_t turn
    cdef size_t size = 0
    for turn in range(lane.count):
        if slot + turn * lane.depth >= replay.rounds * lane.count:
            break
        size = max(size, lane_size(lane, slot + turn * lane.depth))
    return size


cdef public void gpu_prepare(Replay* replay) noexcept nogil:
    cdef Lane* lane
    cdef int64_t slot
    cdef int i
    for i in range(replay.lane_count):
        lane = &replay.lanes[i]
        for slot in range(slots_checked(replay, lane)):
            if not lane.sending:
                memset(lane_slot(lane, slot), CANARY, lane.slot_bytes)
            elif not replay.live:
                payload_fill(
                    lane_slot(lane, slot), largest_through(replay, lane, slot),
                    slot_key(lane, slot))


cdef public void gpu_audit(Replay* replay) noexcept nogil:
    cdef Lane* lane
    cdef int64_t slot
    cdef size_t size
    cdef int i
    for i in range(replay.lane_count):
        lane = &replay.lanes[i]
        if lane.sending:
            continue
        for slot in range(slots_checked(replay, lane)):
            size = 0 if replay.live else largest_through(replay, lane, slot)
            lane.wrong += payload_check(lane_slot(lane, slot), size, slot_key(lane, slot))
            lane.stray += canary_check(lane_slot(lane, slot) + size, lane.slot_bytes - size)
