from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport strcpy, strerror
from posix.time cimport timespec
from posix.unistd cimport unlink

from cext.base.clock cimport clock_ns, ns_timespec
from cext.base.fault cimport (
    E_CANCELLED, E_DEVICE, E_HANDLE, E_MEMORY, E_SETTING, E_USAGE, FAULT_TEXT_BYTES, OK, fault_set)
from cext.base.log cimport LOG_INFO, LOG_WARN, log_write
from cext.base.threads cimport (
    atomic_add, condition_init, pthread_cond_broadcast, pthread_cond_destroy, pthread_cond_t,
    pthread_cond_timedwait, pthread_cond_wait, pthread_detach, pthread_join, pthread_mutex_destroy,
    pthread_mutex_init, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock, pthread_t,
    thread_start)
from cext.core.stats cimport core_activity
from cext.engine.engine cimport engine_lock, engine_unlock
from cext.monitor.report cimport Origin, report_origin, report_stall, report_write
from cext.monitor.report_file cimport (
    Outlet, outlet_group, outlet_open, outlet_release, outlet_replace, outlet_sweep)
from cext.monitor.snapshot cimport Snapshot, snapshot_free, snapshot_take
from cext.settings.settings cimport WatchOptions

cdef enum:
    SECOND_NS = 1000000000
    INTERVAL_MIN_NS = 50000000
    LINE_GAP_MAX_S = 600
    ERROR_KEPT_S = 60       # the errors that follow one are its consequences
    WRITE_WAIT_NS = 2000000000

cdef enum:
    TASK_SAMPLE
    TASK_DUMP
    TASK_STOP

cdef struct Watch:
    Engine* engine              # the thread uses it only between `rest` and its next write
    Origin origin
    WatchOptions options
    int64_t interval_ns
    pthread_t thread
    bint thread_running
    int64_t owners              # atomic; the engine and the thread, either of which may end first
    uint64_t idle_activity      # under the engine's lock

    # Under `lock`, which is taken after any other
    pthread_mutex_t lock
    pthread_cond_t changed
    int64_t writing_ns          # since when the thread has been using files; 0 if it is not
    bint found_hung
    bint opened
    Fault open_fault
    bint roused
    bint dumped                 # False from an error until its dump is written
    char noted[FAULT_TEXT_BYTES]
    int64_t noted_ns            # when that error came; 0 if there has been none
    int64_t asked_ns            # for the latest dump
    bint stopping
    bint stopped

    # The thread's
    Snapshot snapshot
    bint active
    Outlet live
    Outlet dump
    bint complained             # of a file that cannot be written
    char error[FAULT_TEXT_BYTES]
    int64_t dumped_ns           # 0 while there is no dump
    uint64_t dumped_bytes
    int64_t line_ns             # of the last stall line
    int64_t line_gap_ns
    int line_gravity            # 0 unless a stall goes on


cdef void begin_writing(Watch* watch) noexcept nogil:
    pthread_mutex_lock(&watch.lock)
    watch.writing_ns = clock_ns()
    pthread_cond_broadcast(&watch.changed)
    pthread_mutex_unlock(&watch.lock)


cdef void announce(Watch* watch, bint* flag) noexcept nogil:
    pthread_mutex_lock(&watch.lock)
    flag[0] = True
    pthread_cond_broadcast(&watch.changed)
    pthread_mutex_unlock(&watch.lock)


cdef bint wait_for(Watch* watch, const bint* flag) noexcept nogil:
    # Returns False if the thread is held up by a file system, and has yet to set the flag.
    cdef timespec until
    pthread_mutex_lock(&watch.lock)
    while not (flag[0] or watch.stopped):
        if watch.writing_ns == 0:
            pthread_cond_wait(&watch.changed, &watch.lock)
        elif clock_ns() < watch.writing_ns + WRITE_WAIT_NS:
            until = ns_timespec(watch.writing_ns + WRITE_WAIT_NS)
            pthread_cond_timedwait(&watch.changed, &watch.lock, &until)
        else:
            break
    cdef bint done = flag[0] or watch.stopped
    if not done and not watch.found_hung:
        watch.found_hung = True
        log_write(
            LOG_WARN, "%s: the file system of UCCL_PY_WATCH_DIR or UCCL_PY_DUMP_DIR does not "
            "answer, so reports are late or missing; the job goes on", watch.origin.name)
    pthread_mutex_unlock(&watch.lock)
    return done


cdef int write_report(int fd, void* context) noexcept nogil:
    cdef Watch* watch = <Watch*>context
    return report_write(fd, &watch.origin, &watch.snapshot, watch.active, watch.error)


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


cdef bint log_stall(Watch* watch) noexcept nogil:
    # Returns whether there is one.
    cdef char line[512]
    cdef int64_t now_ns = clock_ns()
    cdef int64_t least_ns = watch.options.stall_ns
    cdef int gravity = report_stall(watch.engine, &watch.snapshot, least_ns, line, sizeof(line))
    if gravity == 0:
        watch.line_gravity = 0
        return False
    if gravity > watch.line_gravity:
        watch.line_gap_ns = least_ns
    if watch.line_ns == 0 or now_ns - watch.line_ns >= watch.line_gap_ns:
        log_write(LOG_WARN, "%s", line)
        if gravity <= watch.line_gravity:
            watch.line_gap_ns = min(
                2 * watch.line_gap_ns, max(least_ns, LINE_GAP_MAX_S * <int64_t>SECOND_NS))
        watch.line_ns = now_ns
        watch.line_gravity = gravity
    return True


cdef void sample(Watch* watch, int64_t elapsed_ns) noexcept nogil:
    cdef Snapshot* snapshot = &watch.snapshot
    cdef uint64_t before = snapshot.activity
    snapshot_take(snapshot, watch.engine, elapsed_ns)
    watch.active = snapshot.activity != before or snapshot.pending != 0
    cdef bint stalled = watch.options.stall_ns != 0 and log_stall(watch)
    if not watch.active:
        engine_lock(watch.engine)
        watch.idle_activity = snapshot.activity
        watch.engine.on_unlock = monitor_wake
        engine_unlock(watch.engine)      # which rouses it if something has just happened
    begin_writing(watch)
    publish(watch, &watch.live)
    if stalled:
        # A job that hangs is usually killed without ever seeing an error.
        if watch.dumped_ns == 0 or clock_ns() - watch.dumped_ns >= watch.options.stall_ns:
            dump(watch)
    elif (watch.dumped_ns != 0 and watch.error[0] == 0 and watch.dump.path[0] != 0
            and snapshot.bytes_moved > watch.dumped_bytes):
        unlink(watch.dump.path)     # the job has recovered
        watch.dumped_ns = 0


cdef void dump_error(Watch* watch) noexcept nogil:
    # The error has ended its requests, so the waits stay as they were just before.
    cdef uint64_t activity = watch.snapshot.activity
    snapshot_take(&watch.snapshot, watch.engine, 0)
    watch.snapshot.activity = activity
    begin_writing(watch)
    dump(watch)
    announce(watch, &watch.dumped)


cdef int rest(Watch* watch, int64_t until_ns) noexcept nogil:
    # Returns the next task.
    cdef timespec until = ns_timespec(until_ns)
    cdef int task = TASK_SAMPLE
    pthread_mutex_lock(&watch.lock)
    watch.writing_ns = 0
    while watch.dumped and not watch.stopping:
        if not (watch.active or watch.roused):
            pthread_cond_wait(&watch.changed, &watch.lock)
        elif pthread_cond_timedwait(&watch.changed, &watch.lock, &until) != 0:
            break
    if watch.stopping:
        task = TASK_STOP
    elif not watch.dumped:
        task = TASK_DUMP
        strcpy(watch.error, watch.noted)
    else:
        watch.roused = False
    pthread_mutex_unlock(&watch.lock)
    return task


cdef public void monitor_wake(Engine* engine) noexcept nogil:
    cdef Watch* watch = <Watch*>engine.monitor
    if core_activity(engine.core) != watch.idle_activity:
        engine.on_unlock = NULL
        announce(watch, &watch.roused)


cdef int open_outlets(Watch* watch, Fault* fault) noexcept nogil:
    cdef const WatchOptions* options = &watch.options
    cdef const char* name = watch.origin.name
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


cdef void release(Watch* watch) noexcept nogil:
    if atomic_add(&watch.owners, -1) == 0:
        pthread_cond_destroy(&watch.changed)
        pthread_mutex_destroy(&watch.lock)
        snapshot_free(&watch.snapshot)
        free(watch)


cdef void open_for_starter(Watch* watch) noexcept nogil:
    begin_writing(watch)
    cdef int code = open_outlets(watch, &watch.open_fault)
    pthread_mutex_lock(&watch.lock)
    if code != OK and watch.found_hung:     # nobody waits for the outcome any longer
        log_write(LOG_WARN, "%s", watch.open_fault.text)
    watch.opened = True
    pthread_cond_broadcast(&watch.changed)
    pthread_mutex_unlock(&watch.lock)


cdef void* keep_watch(void* argument) noexcept nogil:
    cdef Watch* watch = <Watch*>argument
    open_for_starter(watch)
    cdef int64_t sampled_ns = clock_ns()
    cdef int64_t rested_ns = sampled_ns
    cdef int64_t elapsed_ns
    cdef int task = rest(watch, rested_ns + watch.interval_ns)
    while task != TASK_STOP:
        if task == TASK_DUMP:
            dump_error(watch)
        else:
            # A longer gap means that this process was stopped, which is no fault of its peers.
            elapsed_ns = min(clock_ns() - sampled_ns, 2 * watch.interval_ns)
            sampled_ns = clock_ns()
            sample(watch, elapsed_ns if watch.active else watch.interval_ns)
            rested_ns = clock_ns()
        task = rest(watch, rested_ns + watch.interval_ns)
    begin_writing(watch)
    if watch.live.fd >= 0:
        unlink(watch.live.path)
        outlet_release(&watch.live)
    announce(watch, &watch.stopped)
    release(watch)
    return NULL


cdef public int monitor_start(Engine* engine, Fault* fault) noexcept nogil:
    cdef const WatchOptions* options = &engine.settings.watch
    if not (options.enabled or options.stall_ns != 0 or options.dump_folder[0] != 0):
        return OK
    cdef Watch* watch = <Watch*>calloc(1, sizeof(Watch))
    if watch == NULL:
        return fault_set(fault, E_MEMORY, "out of memory for an engine")
    engine.monitor = watch
    watch.engine = engine
    watch.options = options[0]
    watch.live.fd = watch.dump.fd = -1
    watch.interval_ns = SECOND_NS
    if options.stall_ns != 0:
        watch.interval_ns = max(
            min(options.stall_ns // 4, <int64_t>SECOND_NS), <int64_t>INTERVAL_MIN_NS)
    pthread_mutex_init(&watch.lock, NULL)
    condition_init(&watch.changed)
    report_origin(&watch.origin, engine)
    snapshot_take(&watch.snapshot, engine, 0)
    watch.active = watch.dumped = True
    watch.owners = 2
    cdef int error = thread_start(&watch.thread, "uccl-py-watch", keep_watch, watch)
    if error != 0:
        watch.owners = 1
        return fault_set(
            fault, E_DEVICE, "cannot start the engine's thread: %s; check `ulimit -u`",
            strerror(error))
    watch.thread_running = True
    if not wait_for(watch, &watch.opened) or watch.open_fault.code == OK:
        return OK
    fault[0] = watch.open_fault
    return fault.code


cdef public void monitor_note_error(Engine* engine, const Fault* fault) noexcept nogil:
    cdef Watch* watch = <Watch*>engine.monitor
    if (watch == NULL or watch.options.dump_folder[0] == 0
            or fault.code in (E_SETTING, E_USAGE, E_HANDLE, E_CANCELLED)):
        return
    pthread_mutex_lock(&watch.lock)
    cdef int64_t now_ns = clock_ns()
    cdef bint fresh = (
        watch.noted_ns == 0 or now_ns - watch.noted_ns > ERROR_KEPT_S * <int64_t>SECOND_NS)
    if fresh:
        strcpy(watch.noted, fault.text)
        watch.noted_ns = now_ns
    if fresh or now_ns - watch.asked_ns >= SECOND_NS:
        watch.asked_ns = now_ns
        watch.dumped = False
        pthread_cond_broadcast(&watch.changed)
    pthread_mutex_unlock(&watch.lock)


cdef public void monitor_wait_for_dump(Engine* engine) noexcept nogil:
    if engine.monitor != NULL:
        wait_for(<Watch*>engine.monitor, &(<Watch*>engine.monitor).dumped)


cdef public void monitor_begin_stop(Engine* engine) noexcept nogil:
    if engine.monitor != NULL:
        announce(<Watch*>engine.monitor, &(<Watch*>engine.monitor).stopping)


cdef public void monitor_stop(Engine* engine) noexcept nogil:
    cdef Watch* watch = <Watch*>engine.monitor
    if watch == NULL or not watch.thread_running:
        return
    watch.thread_running = False
    monitor_begin_stop(engine)
    if wait_for(watch, &watch.stopped):
        pthread_join(watch.thread, NULL)
    else:
        pthread_detach(watch.thread)


cdef public void monitor_free(Engine* engine) noexcept nogil:
    if engine.monitor != NULL:
        release(<Watch*>engine.monitor)


cdef public void monitor_disown(Engine* engine) noexcept nogil:
    if engine.monitor != NULL:
        outlet_release(&(<Watch*>engine.monitor).live)
