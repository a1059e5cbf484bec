from cext.core.stats cimport PathStats

cdef enum:
    LATE_ONE_IN = 10            # of all looks at a peer's paths
    LIMIT_STEPS = 5             # about this many late looks in a row double the limit
    LIMIT_MIN_NS = 1000
    # A slow path is late more often than chance allows, by this many standard deviations. So that
    # one pause of a host cannot cause that, it must also have been late several times.
    DEVIATIONS = 3
    LATE_LOOKS_MIN = 3
    SHARE_MAX_PERCENT = 67      # of the chunks that the mean path carries
    RECENT_S = 20               # spraying tries a slow path only now and then


cdef bint is_late(SlowPaths* paths, float delay_ns, int64_t base_rtt_ns) noexcept nogil:
    # Also moves the limit, which comes to rest where one delay in LATE_ONE_IN exceeds it.
    cdef float limit_ns = max(paths.limit_ns or delay_ns, <float>LIMIT_MIN_NS)
    cdef float surprise = <float>(delay_ns > limit_ns) - 1.0 / LATE_ONE_IN
    paths.limit_ns = limit_ns * (1 + surprise / LIMIT_STEPS)
    return delay_ns > limit_ns + base_rtt_ns


cdef public void slow_paths_look(SlowPaths* paths, const PeerStats* peer) noexcept nogil:
    cdef PathRecord* record
    cdef const PathStats* path
    cdef bint has_carried = False
    cdef int i
    for i in range(PATHS_MAX):
        has_carried |= <uint32_t>peer.paths[i].chunks != paths.each[i].chunks
    if not has_carried:
        return
    for i in range(PATHS_MAX):
        record = &paths.each[i]
        path = &peer.paths[i]
        if path.quarantined:
            # A lost packet has no delay, so it counts as well over the limit.
            record.late_looks += 1
            record.delay_sum_ns += 2 * paths.limit_ns
        elif <uint32_t>path.chunks != record.chunks:
            record.late_looks += is_late(paths, max(path.delay_ns, 0), peer.base_rtt_ns)
            record.delay_sum_ns += max(path.delay_ns, 0)
        else:
            continue
        record.looks += 1
        record.carried += <uint32_t>(path.chunks - record.chunks)
        record.chunks = <uint32_t>path.chunks


cdef bint is_slow(const PathRecord* record, float mean_carried) noexcept nogil:
    cdef float by_chance = record.looks / LATE_ONE_IN
    cdef float excess = max(record.late_looks - by_chance, 0)
    return (record.late_looks >= LATE_LOOKS_MIN
            and excess * excess > DEVIATIONS * DEVIATIONS * by_chance
            and 100 * record.carried < SHARE_MAX_PERCENT * mean_carried)


cdef public void slow_paths_judge(SlowPaths* paths, int64_t elapsed_ns) noexcept nogil:
    cdef float kept = RECENT_S / (RECENT_S + elapsed_ns / 1e9)
    cdef float[2] looks = [0, 0]            # at the other paths, and at the slow ones
    cdef float[2] delay_sum_ns = [0, 0]
    cdef float carried = 0, used = 0
    cdef PathRecord* record
    cdef int i, slow
    paths.slow = 0
    for i in range(PATHS_MAX):
        carried += paths.each[i].carried
        used += paths.each[i].looks >= 0.5
    for i in range(PATHS_MAX):
        record = &paths.each[i]
        slow = used != 0 and is_slow(record, carried / used)
        paths.slow |= <uint64_t>slow << i
        looks[slow] += record.looks
        delay_sum_ns[slow] += record.delay_sum_ns
        record.looks *= kept
        record.late_looks *= kept
        record.delay_sum_ns *= kept
        record.carried *= kept
    paths.usual_delay_ns = <int64_t>(delay_sum_ns[0] / looks[0]) if looks[0] >= 0.5 else 0
    paths.slow_delay_ns = <int64_t>(delay_sum_ns[1] / looks[1]) if paths.slow != 0 else 0
