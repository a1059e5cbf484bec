from libc.stdint cimport int64_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free
from libc.string cimport strerror
from posix.time cimport timespec
from posix.unistd cimport unlink

from cext.core.fault cimport (
    E_CANCELLED, E_DEVICE, E_HANDLE, E_MEMORY, E_SETTING, E_USAGE, FAULT_TEXT_BYTES, OK, fault_set)
from cext.runtime.engine cimport engine_lock, engine_unlock
from cext.runtime.outlet cimport (
    Outlet, outlet_group, outlet_open, outlet_release, outlet_replace, outlet_sweep)
from cext.runtime.report cimport Origin, report_origin, report_stall, report_write
from cext.runtime.settings cimport WatchOptions
from cext.runtime.snapshot cimport Snapshot, activity_of, snapshot_free, snapshot_take
from cext.system.clock cimport clock_ns, ns_timespec
from cext.system.log cimport LOG_INFO, LOG_WARN, log_write
from cext.system.threads cimport (
    condition_init, pthread_cond_destroy, pthread_cond_signal, pthread_cond_t,
    pthread_cond_timedwait, pthread_cond_wait, pthread_join, pthread_mutex_destroy,
    pthread_mutex_init, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock, pthread_t,
    thread_start)

cdef enum:
    SECOND_NS = 1000000000
    INTERVAL_MIN_NS = 50000000
    LINE_GAP_MAX_S = 600
    ERROR_KEPT_S = 60       # the errors that follow one are its consequences

cdef struct Watch:
    Engine* engine
    Origin origin
    int64_t interval_ns
    pthread_t thread
    bint thread_running
    uint64_t idle_activity      # under the engine's lock

    # Under `bell`, which is taken after any other lock
    pthread_mutex_t bell
    pthread_cond_t rung
    bint roused
    bint stopping

    # Under `busy`, which is taken before the engine's lock
    pthread_mutex_t busy
    Snapshot snapshot
    bint active
    Outlet live
    Outlet dump
    bint complained             # of a file that cannot be written
    char error[FAULT_TEXT_BYTES]
    int64_t error_ns            # 0 if there has been none
    int64_t dumped_ns           # 0 while there is no dump
    uint64_t dumped_bytes
    int64_t line_ns             # of the last stall line
    int64_t line_gap_ns
    int line_gravity            # 0 unless a stall goes on


cdef int write_report(int fd, void* context) noexcept nogil:
    cdef Watch* watch = <Watch*>context
    return report_write(
        fd, watch.engine, &watch.origin, &watch.snapshot, watch.active, watch.error)


cdef void publish(Watch* watch, Outlet* outlet) noexcept nogil:
    cdef int error = outlet_replace(outlet, write_report, watch) if outlet.path[0] != 0 else 0
    if error and not watch.complained:
        watch.complained = True
        log_write(LOG_WARN, "cannot write %s: %s; the job goes on", outlet.path, strerror(error))


cdef void dump(Watch* watch) noexcept nogil:
    publish(watch, &watch.dump)
    outlet_release(&watch.dump)     # other hosts see a file on NFS once it is closed
    watch.dumped_ns = clock_ns()
    watch.dumped_bytes = watch.snapshot.bytes_moved


cdef void on_stall(Watch* watch, int gravity, const char* line) noexcept nogil:
    cdef int64_t now_ns = clock_ns()
    cdef int64_t least_ns = watch.engine.settings.watch.stall_ns
    if gravity > watch.line_gravity:
        watch.line_gap_ns = least_ns
    if watch.line_ns == 0 or now_ns - watch.line_ns >= watch.line_gap_ns:
        log_write(LOG_WARN, "%s", line)
        if gravity <= watch.line_gravity:
            watch.line_gap_ns = min(
                2 * watch.line_gap_ns, max(least_ns, LINE_GAP_MAX_S * <int64_t>SECOND_NS))
        watch.line_ns = now_ns
        watch.line_gravity = gravity
    # A job that hangs is usually killed without ever seeing an error.
    if watch.dumped_ns == 0 or now_ns - watch.dumped_ns >= least_ns:
        dump(watch)


cdef void check_stalls(Watch* watch) noexcept nogil:
    cdef char line[512]
    cdef int64_t least_ns = watch.engine.settings.watch.stall_ns
    cdef int gravity = report_stall(watch.engine, &watch.snapshot, least_ns, line, sizeof(line))
    if gravity != 0:
        on_stall(watch, gravity, line)
        return
    watch.line_gravity = 0
    if (watch.dumped_ns != 0 and watch.error_ns == 0 and watch.dump.path[0] != 0
            and watch.snapshot.bytes_moved > watch.dumped_bytes):
        unlink(watch.dump.path)     # the job has recovered
        watch.dumped_ns = 0


cdef bint sample(Watch* watch, int64_t elapsed_ns) noexcept nogil:
    # Returns whether anything is going on.
    pthread_mutex_lock(&watch.busy)
    cdef Snapshot* snapshot = &watch.snapshot
    cdef uint64_t before = snapshot.activity
    snapshot_take(snapshot, watch.engine, elapsed_ns)
    cdef uint64_t activity = snapshot.activity
    cdef bint active = activity != before or snapshot.pending != 0
    watch.active = active
    publish(watch, &watch.live)
    if watch.engine.settings.watch.stall_ns != 0:
        check_stalls(watch)
    pthread_mutex_unlock(&watch.busy)
    if not active:
        engine_lock(watch.engine)
        watch.idle_activity = activity
        watch.engine.watch_asleep = True
        engine_unlock(watch.engine, False)      # which rouses it if something has just happened
    return active


cdef bint rest(Watch* watch, bint active) noexcept nogil:
    # Returns False when it is time to stop.
    cdef timespec until = ns_timespec(clock_ns() + watch.interval_ns)
    pthread_mutex_lock(&watch.bell)
    while not (active or watch.roused or watch.stopping):
        pthread_cond_wait(&watch.rung, &watch.bell)
    while not watch.stopping and pthread_cond_timedwait(&watch.rung, &watch.bell, &until) == 0:
        pass
    watch.roused = False
    cdef bint stopping = watch.stopping
    pthread_mutex_unlock(&watch.bell)
    return not stopping


cdef void* keep_watch(void* argument) noexcept nogil:
    cdef Watch* watch = <Watch*>argument
    cdef int64_t sampled_ns = clock_ns()
    cdef int64_t elapsed_ns
    cdef bint active = True
    while rest(watch, active):
        # A longer gap means that this process was stopped, which is no fault of its peers.
        elapsed_ns = min(clock_ns() - sampled_ns, 2 * watch.interval_ns)
        sampled_ns = clock_ns()
        active = sample(watch, elapsed_ns if active else watch.interval_ns)
    return NULL


cdef void ring(Watch* watch, bint* reason) noexcept nogil:
    pthread_mutex_lock(&watch.bell)
    reason[0] = True
    pthread_cond_signal(&watch.rung)
    pthread_mutex_unlock(&watch.bell)


cdef public void watch_rouse(Engine* engine) noexcept nogil:
    cdef Watch* watch = <Watch*>engine.watch
    if activity_of(engine) != watch.idle_activity:
        engine.watch_asleep = False
        ring(watch, &watch.roused)


cdef int open_outlets(Watch* watch, const WatchOptions* options, Fault* fault) noexcept nogil:
    cdef const char* name = watch.engine.wire.config.name
    cdef bint named = options.folder[0] != 0
    cdef const char* folder = <const char*>options.folder if named else <const char*>"/dev/shm"
    cdef int group, error = 0
    if outlet_group(options.group, &group, fault):
        return fault.code
    if options.dump_folder[0] != 0:
        error = outlet_open(&watch.dump, options.dump_folder, True, name, ".json", group)
    if error:
        return fault_set(
            fault, E_SETTING, "UCCL_PY_DUMP_DIR is '%.300s', which cannot be written: %s",
            options.dump_folder, strerror(error))
    if not options.enabled:
        return OK
    outlet_sweep(folder, ".live")
    error = outlet_open(&watch.live, folder, named, name, ".live", group)
    error = error or outlet_replace(&watch.live, write_report, watch)
    if error and named:
        return fault_set(
            fault, E_SETTING, "UCCL_PY_WATCH_DIR is '%.300s', which cannot be written: %s", folder,
            strerror(error))
    if error:
        watch.live.path[0] = 0
        log_write(
            LOG_WARN if group != -1 else LOG_INFO,
            "`uccl-bench top` will not see %s: cannot write in %s (%s); set UCCL_PY_WATCH_DIR",
            name, folder, strerror(error))
    return OK


cdef public int watch_start(Engine* engine, Fault* fault) noexcept nogil:
    cdef const WatchOptions* options = &engine.settings.watch
    if not (options.enabled or options.stall_ns != 0 or options.dump_folder[0] != 0):
        return OK
    cdef Watch* watch = <Watch*>calloc(1, sizeof(Watch))
    if watch == NULL:
        return fault_set(fault, E_MEMORY, "out of memory for an engine")
    engine.watch = watch
    watch.engine = engine
    watch.live.fd = watch.dump.fd = -1
    watch.interval_ns = SECOND_NS
    if options.stall_ns != 0:
        watch.interval_ns = max(
            min(options.stall_ns // 4, <int64_t>SECOND_NS), <int64_t>INTERVAL_MIN_NS)
    pthread_mutex_init(&watch.bell, NULL)
    pthread_mutex_init(&watch.busy, NULL)
    condition_init(&watch.rung)
    report_origin(&watch.origin)
    snapshot_take(&watch.snapshot, engine, 0)
    watch.active = True
    if open_outlets(watch, options, fault):
        return fault.code
    cdef int error = thread_start(&watch.thread, "uccl-py-watch", keep_watch, watch)
    if error != 0:
        return fault_set(
            fault, E_DEVICE, "cannot start the engine's thread: %s; check `ulimit -u`",
            strerror(error))
    watch.thread_running = True
    return OK


cdef public void watch_note_error(Engine* engine, const Fault* fault) noexcept nogil:
    cdef Watch* watch = <Watch*>engine.watch
    if (watch == NULL or watch.dump.path[0] == 0
            or fault.code in (E_SETTING, E_USAGE, E_HANDLE, E_CANCELLED)):
        return
    pthread_mutex_lock(&watch.busy)
    cdef int64_t now_ns = clock_ns()
    cdef bint fresh = (
        watch.error_ns == 0 or now_ns - watch.error_ns > ERROR_KEPT_S * <int64_t>SECOND_NS)
    cdef uint64_t activity = watch.snapshot.activity
    if fresh:
        snprintf(watch.error, FAULT_TEXT_BYTES, "%s", fault.text)
        watch.error_ns = now_ns
    if fresh or now_ns - watch.dumped_ns >= SECOND_NS:
        # The error has ended its requests, so the waits stay as they were just before.
        snapshot_take(&watch.snapshot, engine, 0)
        watch.snapshot.activity = activity
        dump(watch)
    pthread_mutex_unlock(&watch.busy)


cdef public void watch_stop(Engine* engine) noexcept nogil:
    cdef Watch* watch = <Watch*>engine.watch
    if watch == NULL:
        return
    if watch.thread_running:
        watch.thread_running = False
        ring(watch, &watch.stopping)
        pthread_join(watch.thread, NULL)
    if watch.live.fd >= 0:
        unlink(watch.live.path)
        outlet_release(&watch.live)


cdef public void watch_free(Engine* engine) noexcept nogil:
    cdef Watch* watch = <Watch*>engine.watch
    if watch == NULL:
        return
    pthread_cond_destroy(&watch.rung)
    pthread_mutex_destroy(&watch.bell)
    pthread_mutex_destroy(&watch.busy)
    snapshot_free(&watch.snapshot)
    free(watch)


cdef public void watch_disown(Engine* engine) noexcept nogil:
    if engine.watch != NULL:
        outlet_release(&(<Watch*>engine.watch).live)
