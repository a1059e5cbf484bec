from cext.core.stats cimport PathStats

cdef enum:
    # The limit is this many times the usual delay, and a base round trip more. The means of healthy
    # paths differ by up to a factor of two.
    LATE_FACTOR = 3
    # A slow path has a mean over the limit. So that one pause of a host cannot cause that, it must
    # also have been late this often, and at one look in LATE_ONE_IN.
    LATE_LOOKS_MIN = 3
    LATE_ONE_IN = 4
    RECENT_S = 20               # spraying tries a slow path only now and then


cdef inline float mean_ns(const PathRecord* record) noexcept nogil:
    return record.delay_sum_ns / record.looks


cdef void set_limit(SlowPaths* paths, const PeerStats* peer) noexcept nogil:
    cdef float means[PATHS_MAX]     # in rising order
    cdef int path, place, count = 0
    for path in range(PATHS_MAX):
        if paths.each[path].looks < 0.5:
            continue
        place = count
        while place > 0 and means[place - 1] > mean_ns(&paths.each[path]):
            means[place] = means[place - 1]
            place -= 1
        means[place] = mean_ns(&paths.each[path])
        count += 1
    # With one slow spine of two, the median path could be a slow one.
    paths.usual_delay_ns = <int64_t>means[count // 3] if count != 0 else 0
    paths.limit_ns = LATE_FACTOR * paths.usual_delay_ns + peer.base_rtt_ns if count != 0 else 0


cdef public void slow_paths_look(SlowPaths* paths, const PeerStats* peer) noexcept nogil:
    cdef PathRecord* record
    cdef const PathStats* path
    cdef int64_t delay_ns
    cdef bint has_carried = False
    cdef int i
    for i in range(PATHS_MAX):
        has_carried |= <uint32_t>peer.paths[i].chunks != paths.each[i].chunks
    if not has_carried:
        return
    for i in range(PATHS_MAX):
        record = &paths.each[i]
        path = &peer.paths[i]
        if path.quarantined or <uint32_t>path.chunks != record.chunks:
            # A lost packet has no delay, so it counts as well over the limit.
            delay_ns = 2 * paths.limit_ns if path.quarantined else max(path.delay_ns, 0)
            record.carried += <uint32_t>(path.chunks - record.chunks)
            record.chunks = <uint32_t>path.chunks
            record.looks += 1
            record.late_looks += 0 != paths.limit_ns < delay_ns
            record.delay_sum_ns += delay_ns
    if paths.limit_ns == 0:
        set_limit(paths, peer)


cdef public void slow_paths_judge(
    SlowPaths* paths, const PeerStats* peer, int64_t elapsed_ns,
) noexcept nogil:
    cdef float kept = RECENT_S / (RECENT_S + elapsed_ns / 1e9)
    cdef float looks = 0, delay_sum_ns = 0, carried = 0, used = 0
    cdef PathRecord* record
    cdef int i
    set_limit(paths, peer)
    paths.slow = 0
    for i in range(PATHS_MAX):
        carried += paths.each[i].carried
        used += paths.each[i].looks >= 0.5
    for i in range(PATHS_MAX):
        record = &paths.each[i]
        if (record.late_looks >= max(<float>LATE_LOOKS_MIN, record.looks / LATE_ONE_IN)
                and mean_ns(record) > paths.limit_ns and record.carried * used < carried):
            paths.slow |= <uint64_t>1 << i
            looks += record.looks
            delay_sum_ns += record.delay_sum_ns
        record.looks *= kept
        record.late_looks *= kept
        record.delay_sum_ns *= kept
        record.carried *= kept
    paths.slow_delay_ns = <int64_t>(delay_sum_ns / looks) if paths.slow != 0 else 0
