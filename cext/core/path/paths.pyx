from cext.core.context cimport NEVER, Core


cdef void back_off(const Paths* paths, Path* path) noexcept nogil:
    cdef const Core* core = paths.delay.core
    path.failures = min(path.failures + 1u, core.tuning.spray.quarantine_max_doublings)
    path.retry_ns = core.now_ns + min(
        paths.delay.timeout_ns << path.failures, core.tuning.spray.quarantine_max_ns)


cdef public void paths_on_loss(Paths* paths, uint32_t path) noexcept nogil:
    cdef Path* lossy = &paths.each[path]
    lossy.losses += 1
    if not path_is_healthy(paths, path):
        return
    back_off(paths, lossy)
    if paths.quarantined == 0 or lossy.retry_ns < paths.retry_ns:
        paths.retry_ns = lossy.retry_ns
    paths.quarantined += 1


cdef public void paths_restart(Paths* paths) noexcept nogil:
    cdef uint32_t path
    for path in range(PATHS_MAX):
        paths_on_echo(paths, path)
        paths.each[path].delay_ns = 0


cdef public uint64_t paths_take_probes(Paths* paths) noexcept nogil:
    cdef const Core* core = paths.delay.core
    cdef uint64_t due = 0
    cdef uint32_t path
    paths.retry_ns = NEVER
    for path in range(core.config.paths):
        if path_is_healthy(paths, path):
            continue
        if paths.each[path].retry_ns <= core.now_ns:
            back_off(paths, &paths.each[path])
            due |= <uint64_t>1 << path
        paths.retry_ns = min(paths.retry_ns, paths.each[path].retry_ns)
    return due
