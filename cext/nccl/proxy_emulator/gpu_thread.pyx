from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from cext.base.clock cimport clock_ns
from cext.base.threads cimport atomic_get, atomic_set
from cext.nccl.proxy_emulator.payload cimport (
    CANARY, NCCL_PROTO_SIMPLE, canary_check, ll_fill, ll_poll, payload_check, payload_fill,
    payload_seed)
from cext.nccl.proxy_emulator.replay cimport Replay, Sub, replay_idle, sub_size, sub_slot


cdef bint sources_ready(const Sub* sub, int64_t round) noexcept nogil:
    cdef int64_t needed = sub.gpu_count - round * sub.count + 1 - sub.lag
    cdef const Sub* source
    cdef int i
    for i in range(sub.source_count):
        source = sub.sources[i]
        if source.gpu_count - round * source.count < min(needed, source.count):
            return False
    return True


cdef bint fill(const Replay* replay, Sub* sub) noexcept nogil:
    cdef int64_t message = sub.gpu_count
    cdef int64_t step = sub.first + message
    if message - atomic_get(&sub.net_count) >= sub.depth:
        return False
    if not sources_ready(sub, replay.round):
        return False
    cdef char* slot = sub_slot(sub, message)
    cdef size_t size = sub_size(sub, message)
    if sub.user_data:
        memcpy(slot, sub.user_data[message % sub.count], size)
    elif replay.gpu_thread and sub.protocol == NCCL_PROTO_SIMPLE:
        payload_fill(slot, size, payload_seed(sub.seed, step))
    elif replay.gpu_thread:
        ll_fill(slot, size, sub.protocol, payload_seed(sub.seed, step), step)
    return True


cdef void deliver(const Sub* sub, int64_t message, size_t size) noexcept nogil:
    cdef const float* arrived = <const float*>sub_slot(sub, message)
    cdef float* target = <float*>sub.user_data[message % sub.count]
    cdef size_t i
    if sub.reduces[message % sub.count]:
        for i in range(size // sizeof(float)):
            target[i] += arrived[i]
    else:
        memcpy(target, arrived, size)


cdef bint consume(const Replay* replay, Sub* sub) noexcept nogil:
    cdef int64_t message = sub.gpu_count
    cdef int64_t step = sub.first + message
    cdef size_t size = sub_size(sub, message)
    if replay.gpu_thread and sub.protocol != NCCL_PROTO_SIMPLE and size:
        # Under LL and LL128 the GPU polls the flags in the slot, and never waits for `test`.
        sub.verified = ll_poll(
            sub_slot(sub, message), sub.verified, size, sub.protocol,
            payload_seed(sub.seed, step), step, &sub.wrong)
        if sub.verified < size:
            return False
        sub.verified = 0
        return True
    if atomic_get(&sub.net_count) <= message:
        return False
    if sub.user_data:
        deliver(sub, message, size)
    elif replay.gpu_thread:
        sub.wrong += payload_check(sub_slot(sub, message), size, payload_seed(sub.seed, step))
    return True


cdef public bint gpu_pass(Replay* replay) noexcept nogil:
    cdef bint moved = False
    cdef bint ended = True
    cdef int64_t end
    cdef Sub* sub
    cdef int i
    if replay.round == replay.rounds:
        return False
    for i in range(replay.sub_count):
        sub = &replay.subs[i]
        end = (replay.round + 1) * sub.count
        while sub.gpu_count < end and (fill(replay, sub) if sub.sending else consume(replay, sub)):
            atomic_set(&sub.gpu_count, sub.gpu_count + 1)
            moved = True
        ended &= sub.gpu_count == end
    if ended:
        replay.round_end_ns[replay.round] = clock_ns()
        replay.round += 1
    return moved or ended


cdef public void gpu_run(Replay* replay) noexcept nogil:
    while replay.round < replay.rounds and not atomic_get(&replay.stopping):
        if not gpu_pass(replay):
            replay_idle(replay)


cdef inline int64_t slots_checked(const Replay* replay, const Sub* sub) noexcept nogil:
    return 0 if sub.user_data else min(sub.depth, replay.rounds * sub.count)


cdef inline uint64_t slot_seed(const Sub* sub, int64_t slot) noexcept nogil:
    # Without a GPU thread, every message through a slot starts with the same bytes.
    return payload_seed(sub.seed, sub.first + slot)


cdef size_t largest_through(const Replay* replay, const Sub* sub, int64_t slot) noexcept nogil:
    # The size of the largest message that uses this slot.
    cdef int64_t turn
    cdef size_t size = 0
    for turn in range(sub.count):
        if slot + turn * sub.depth >= replay.rounds * sub.count:
            break
        size = max(size, sub_size(sub, slot + turn * sub.depth))
    return size


cdef public void gpu_prepare(Replay* replay) noexcept nogil:
    cdef Sub* sub
    cdef int64_t slot
    cdef int i
    for i in range(replay.sub_count):
        sub = &replay.subs[i]
        for slot in range(slots_checked(replay, sub)):
            if not sub.sending:
                memset(sub_slot(sub, slot), CANARY, sub.slot_bytes)
            elif not replay.gpu_thread:
                payload_fill(
                    sub_slot(sub, slot), largest_through(replay, sub, slot),
                    slot_seed(sub, slot))


cdef public void gpu_final_check(Replay* replay) noexcept nogil:
    cdef Sub* sub
    cdef int64_t slot
    cdef size_t size
    cdef int i
    for i in range(replay.sub_count):
        sub = &replay.subs[i]
        if sub.sending:
            continue
        for slot in range(slots_checked(replay, sub)):
            size = 0 if replay.gpu_thread else largest_through(replay, sub, slot)
            sub.wrong += payload_check(sub_slot(sub, slot), size, slot_seed(sub, slot))
            sub.stray += canary_check(sub_slot(sub, slot) + size, sub.slot_bytes - size)
