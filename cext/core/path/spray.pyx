from cext.base.check cimport check
from cext.base.rng cimport random_below
from cext.core.cc.window cimport burst_delay
from cext.core.context cimport scaled
from cext.core.path.paths cimport path_is_healthy
from cext.core.tuning cimport SprayTuning

cdef enum:
    NO_PATH = 255
    LAGGING = 128           # marks a recycled path that is very late


cdef public void spray_init(
    Spray* spray, Core* core, Paths* paths, const Window* window,
) noexcept nogil:
    spray.core = core
    spray.paths = paths
    spray.window = window


cdef uint32_t draw(Spray* spray, uint32_t avoid) noexcept nogil:
    cdef uint32_t count = spray.core.config.paths
    cdef uint32_t path = 0
    cdef uint32_t _
    # Draw again before scanning, which would favour the paths that follow quarantined ones.
    for _ in range(spray.core.tuning.spray.healthy_draws):
        path = random_below(spray.core.rng, count)
        if path != avoid and path_is_healthy(spray.paths, path):
            return path
    for _ in range(count):
        path = (path + 1) % count
        if path != avoid and path_is_healthy(spray.paths, path):
            return path
    return path if path != avoid else (path + 1) % count


cdef public uint32_t spray_choose_resend_path(Spray* spray, uint32_t avoid) noexcept nogil:
    # Of a few paths, take the one that delivered last. Others may have died with the same link.
    cdef uint32_t best = draw(spray, avoid)
    cdef uint32_t path, _
    for _ in range(spray.core.tuning.spray.explore_draws):
        path = draw(spray, avoid)
        if spray.paths.each[path].newest > spray.paths.each[best].newest:
            best = path
    return best


cdef inline double lateness(const Spray* spray, int64_t delay_ns) noexcept nogil:
    # 0 for a path as prompt as the average, and 1 for one that is clearly worse.
    cdef const SprayTuning* tuning = &spray.core.tuning.spray
    cdef const Window* window = spray.window
    return (delay_ns - window.delay_ns) / max(
        tuning.late_gaps * window.chunk_gap_ns,
        tuning.late_rtts * window.delay.base_rtt_ns + tuning.late_delay_share * window.delay_ns + 1)


cdef uint32_t next_in_turn(Spray* spray) noexcept nogil:
    cdef uint32_t count = spray.core.config.paths
    cdef uint32_t _
    for _ in range(count):
        spray.turn_path = spray.turn_path + 1 if spray.turn_path + 1u < count else 0
        if path_is_healthy(spray.paths, spray.turn_path):
            return spray.turn_path
    return random_below(spray.core.rng, count)


cdef uint32_t explore(Spray* spray, uint32_t avoid) noexcept nogil:
    # Takes any path, but passes over those that were late until that memory has faded. A large
    # first window has nothing to recycle, and taking paths in turn loads links better than chance.
    cdef const SprayTuning* tuning = &spray.core.tuning.spray
    cdef bint in_turn = avoid == NO_PATH
    cdef uint32_t path = 0
    cdef int64_t delay_ns
    cdef uint32_t _
    for _ in range(tuning.explore_draws):
        path = next_in_turn(spray) if in_turn else draw(spray, avoid)
        delay_ns = spray.paths.each[path].delay_ns
        if lateness(spray, delay_ns) < 1:
            break
        paths_set_delay(spray.paths, path, delay_ns - scaled(delay_ns, tuning.delay_decay))
    return path


cdef inline uint32_t take_recycled(Spray* spray) noexcept nogil:
    cdef uint32_t entry = spray.recycled[spray.recycled_first % RECYCLED_MAX]
    spray.recycled_first += 1
    spray.recycled_count -= 1
    spray.lagging -= entry >= LAGGING
    return entry


cdef uint32_t recycled_or_new(Spray* spray, uint32_t inflight, bint* lagging) noexcept nogil:
    cdef const SprayTuning* tuning = &spray.core.tuning.spray
    cdef uint32_t entry, path
    cdef int64_t delay_ns
    spray.since_explored += 1
    if spray.since_explored < max(
            tuning.explore_one_in, tuning.explore_windows * spray.window.chunks):
        # With few chunks in flight, recycling alone would keep to as few paths.
        while spray.recycled_count != 0 and spray.recycled_count + inflight >= tuning.least_paths:
            entry = take_recycled(spray)
            path = entry % LAGGING
            delay_ns = spray.paths.each[path].delay_ns
            if path_is_healthy(spray.paths, path) and (
                    delay_ns <= spray.window.delay_ns or entry >= LAGGING
                    or lateness(spray, delay_ns) < tuning.very_late_lateness):
                lagging[0] = entry >= LAGGING
                return path
    spray.since_explored = 0
    return explore(spray, NO_PATH)


cdef public uint32_t spray_choose_path(
    Spray* spray, double queue_limit, uint32_t inflight, bint* lagging,
) noexcept nogil:
    # Where the CPU is the limit, the TX queue and the window grow large, and chunks go in bursts
    # that the wire can send in one call. Where links are the limit, each chunk picks its own path.
    if spray.burst_left == 0 or not path_is_healthy(spray.paths, spray.burst_path):
        spray.burst_path = recycled_or_new(spray, inflight, lagging)
    if spray.burst_left != 0:
        spray.burst_left -= 1
        return spray.burst_path
    cdef uint32_t burst = <uint32_t>(
        min(queue_limit, spray.window.chunks) * spray.core.tuning.spray.burst_share)
    burst = min(burst, spray.core.config.burst_max)
    if burst > 1 and burst * spray.window.chunk_gap_ns > spray.core.config.refill_ns:
        burst = spray.core.config.refill_ns // spray.window.chunk_gap_ns    # the link is the limit
    spray.burst_left = max(1u, burst) - 1
    return spray.burst_path


cdef public uint32_t spray_choose_control_path(
    Spray* spray, bint fresh, bint streaming,
) noexcept nogil:
    cdef Core* core = spray.core
    cdef const SprayTuning* tuning = &core.tuning.spray
    # Staying on a path for a moment keeps its socket or QP warm in the CPU's cache.
    cdef int64_t stay_ns = burst_delay(core, spray.window.chunk_gap_ns) or core.config.refill_ns
    if (not fresh and core.now_ns - spray.control_path_ns < stay_ns
            and path_is_healthy(spray.paths, spray.control_path)):
        return spray.control_path
    cdef uint32_t confirmed = spray.confirmed_path - 1
    cdef uint32_t one_in = (
        tuning.stale_explore_one_in if not spray.confirmation_is_fresh
        else tuning.ack_explore_one_in if streaming else tuning.explore_one_in)
    if (spray.confirmed_path != 0 and not (fresh and confirmed == spray.control_path)
            and random_below(core.rng, one_in) != 0):
        spray.control_path = confirmed
    else:
        spray.control_path = explore(spray, spray.control_path)
    spray.confirmation_is_fresh = False
    spray.control_path_ns = core.now_ns
    return spray.control_path


cdef public uint64_t spray_search(Spray* spray, uint32_t count) noexcept nogil:
    cdef uint64_t paths = 0
    cdef uint32_t _
    for _ in range(min(count, spray.core.config.paths)):
        paths |= <uint64_t>1 << spray.search_path
        if spray.good_path != 0 and spray.search_path % spray.core.tuning.spray.search_stride == 0:
            paths |= <uint64_t>1 << (spray.good_path - 1)
        spray.search_path = (spray.search_path + 1) % spray.core.config.paths
    return paths


cdef public void spray_on_delivery(
    Spray* spray, uint32_t path, int64_t delay_ns, uint32_t lagging_chunks, bint alone,
) noexcept nogil:
    cdef Core* core = spray.core
    cdef const SprayTuning* tuning = &core.tuning.spray
    cdef double window = spray.window.chunks
    cdef double late = lateness(spray, delay_ns)
    paths_set_delay(spray.paths, path, delay_ns)
    if late >= tuning.very_late_lateness and (
            lagging_chunks + spray.lagging < window * tuning.lagging_window_share):
        # A slow link that every sender left at once would stand idle, so a few chunks stay on it.
        path += LAGGING
        spray.lagging += 1
    elif late < -tuning.early_lateness:
        spray.early_path = path + 1
    elif late >= 1 or (late > 0 and random_below(core.rng, 1024) < 1024 * late * (
            tuning.move_share if alone else tuning.rivals_move_share)):
        # All senders see a queue at once and a round trip late, so if all left it they would
        # overshoot. A path is therefore replaced with a chance that grows with its lateness.
        if spray.early_path == 0:
            return
        path = spray.early_path - 1
        spray.early_path = 0
    if spray.recycled_count >= RECYCLED_MAX or spray.recycled_count >= max(
            <uint32_t>(window * tuning.recycled_window_share), tuning.recycled_min_paths):
        take_recycled(spray)
    spray.recycled[(spray.recycled_first + spray.recycled_count) % RECYCLED_MAX] = path
    spray.recycled_count += 1
    check(spray.lagging <= spray.recycled_count <= RECYCLED_MAX, "recycled paths fit their ring")
