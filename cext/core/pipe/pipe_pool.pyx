from cext.base.bits cimport count_bits
from cext.base.fault cimport E_DEVICE
from cext.core.conn.schedule cimport schedule_data
from cext.core.conn.session cimport session_fail_later
from cext.core.context cimport Core, scaled
from cext.core.pipe.pipes cimport (
    PIPE_OFFERED, PIPE_READY, Pipe, Pipes, pipe_at, pipe_evict, pipe_on_stall, pipe_open,
    pipes_await_room, pipes_usage)
from cext.core.tuning cimport PipesTuning


cdef inline double usage_per_pipe(const Pipe* pipe) noexcept nogil:
    return <double>pipes_usage(pipe.route, pipe.outgoing) / pipe.route.count[pipe.outgoing]


cdef bint may_evict(const Pipe* pipe, const RoutePipes* needy) noexcept nogil:
    cdef const Core* core = needy.all.core
    cdef uint32_t owned = needy.count[pipe.outgoing]
    if pipe.state != PIPE_READY and pipe.state != PIPE_OFFERED:
        return False
    if pipe.route.count[pipe.outgoing] > 1 and pipe.queued == 0:
        return owned == 0 or pipes_usage(needy, pipe.outgoing) > (owned + 1) * (
            core.tuning.pipes.evict_factor * (usage_per_pipe(pipe) + core.chunk_credits))
    # Only a peer that has none takes a busy pipe or a last one, and only after that has had a turn.
    return owned == 0 and (
        pipe.chunks > pipe.queued or core.now_ns - pipe.used_ns > core.tuning.pipes.turn_stalls
        * max(core.config.stall_ns, pipe.route.recovery.window.delay.timeout_ns))


cdef inline bint is_better_victim(const Pipe* pipe, const Pipe* other) noexcept nogil:
    # The best is a spare pipe of the peer that uses its pipes least, and the least recently used.
    cdef bint spare = pipe.route.count[pipe.outgoing] > 1
    if spare != (other.route.count[pipe.outgoing] > 1):
        return spare
    if spare and usage_per_pipe(pipe) != usage_per_pipe(other):
        return usage_per_pipe(pipe) < usage_per_pipe(other)
    return pipe.used_ns < other.used_ns


cdef public bint pipe_pool_make_room(RoutePipes* route, bint outgoing) noexcept nogil:
    cdef Pipes* pipes = route.all
    cdef Pipe* victim = NULL
    cdef Pipe* pipe
    cdef uint32_t slot
    if pipe_pool_has_room(route, outgoing):
        return True
    for slot in range(pipes.records.slots):
        pipe = pipe_at(pipes, slot)
        if (pipe != NULL and pipe.outgoing == outgoing and pipe.route != route
                and may_evict(pipe, route) and (victim == NULL or is_better_victim(pipe, victim))):
            victim = pipe
    if victim != NULL:
        pipe_evict(pipes, victim)
    return victim != NULL


cdef public bint pipe_pool_grow(RoutePipes* route, uint64_t wanted) noexcept nogil:
    cdef const Core* core = route.all.core
    wanted = min(
        wanted, <uint64_t>core.tuning.pipes.growth_factor * max(count_bits(route.ready), 1))
    while (route.count[True] < wanted and route.outgoing_used < core.config.pipes_per_peer
            and not route.due.session.failure):
        if not pipe_pool_make_room(route, True):
            return False
        pipe_open(route)
    return True


cdef public bint pipe_pool_back_off(
    PipePool* pool, const RoutePipes* route, bint crowded,
) noexcept nogil:
    cdef const Core* core = route.all.core
    cdef const PipesTuning* tuning = &core.tuning.pipes
    if crowded and route.ready != 0:
        if pool.crowded_until_ns <= core.now_ns:
            pool.crowded_until_ns = core.now_ns + (
                tuning.turn_stalls * core.config.stall_ns << pool.refusals)
            pool.refusals = min(pool.refusals + 1, tuning.crowded_max_doublings)
        return False
    if pool.retry_ns > core.now_ns:
        return False
    cdef int64_t wait_ns = min(
        (scaled(core.config.stall_ns, tuning.backoff_first_stalls) + 1) << pool.failures,
        tuning.backoff_max_ns)
    pool.failures = min(pool.failures + 1, <int>tuning.backoff_max_doublings)
    pool.retry_ns = core.now_ns + wait_ns
    if route.ready == 0:
        if 0 < core.config.connect_timeout_ns <= pool.lacking_ns:
            session_fail_later(route.due.session, E_DEVICE)
        pool.lacking_ns += wait_ns
    return True


cdef public bint pipe_pool_wait(PipePool* pool, RoutePipes* route) noexcept nogil:
    if route.ready == 0:
        return False        # pipe_on_connected will schedule it
    pipes_await_room(route)
    if route.recovery.inflight != 0 or pool.retry_ns != 0:
        return False
    pool.retry_ns = route.all.core.now_ns + route.all.core.config.stall_ns + 1
    return True


cdef public void pipe_pool_retry(PipePool* pool, RoutePipes* route) noexcept nogil:
    cdef Pipes* pipes = route.all
    cdef Pipe* pipe
    cdef uint32_t slot
    pool.retry_ns = 0
    schedule_data(route.due)
    if route.blocked.owner == NULL:
        return
    # When the NIC's own ACK is lost, it holds a delivered chunk for seconds. Free that room.
    for slot in range(pipes.records.slots):
        pipe = pipe_at(pipes, slot)
        if (pipe != NULL and pipe.state == PIPE_READY and pipe.queued != 0
                and pipe.route.recovery.inflight == 0
                and pipes.core.now_ns - pipe.used_ns > pipes.core.config.stall_ns):
            pipe_on_stall(pipes, pipe)
