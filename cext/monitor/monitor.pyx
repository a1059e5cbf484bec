from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport strcpy, strerror
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec
from posix.unistd cimport unlink

from cext.base.check cimport check
from cext.base.clock cimport clock_ns, ns_timespec, timespec_ns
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
from cext.monitor.report cimport Origin, report_origin, report_write
from cext.monitor.report_file cimport (
    ReportFile, report_file_choose_path, report_file_close, report_file_find_group,
    report_file_remove_dead, report_file_replace)
from cext.monitor.snapshot cimport Snapshot, snapshot_free, snapshot_glance, snapshot_take
from cext.monitor.stall_line cimport STALL_NONE, stall_line
from cext.monitor.waits cimport waits_fade, waits_next_gap
from cext.settings.settings_table cimport MonitorOptions

cdef enum:
    SECOND_NS = 1000000000
    INTERVAL_MAX_NS = SECOND_NS     # between samples; readers expect a report this often
    INTERVAL_MIN_NS = 50000000      # keeps a tiny STALL_TIME from making the monitor busy
    SAMPLES_PER_STALL = 4           # so that a stall is noticed soon after STALL_TIME
    STALL_LOG_GAP_MAX_S = 600       # a lasting stall is logged ever more rarely, up to this gap
    ERROR_KEPT_S = 60               # errors this soon after another are taken as its consequences
    DUMP_GAP_NS = SECOND_NS         # a burst of errors does not wait for a dump each
    WRITE_WAIT_NS = 2000000000      # a write that takes longer means a hung file system
    STOPPED_NS = 50000000           # a thread that wakes later than this was stopped, not delayed

cdef enum:
    TASK_LOOK                   # a glance is due, and perhaps a sample
    TASK_WAKE
    TASK_DUMP
    TASK_STOP

cdef struct Monitor:
    Engine* engine              # the thread never uses it while `writing_ns` is set
    Origin origin
    MonitorOptions options
    int64_t interval_ns
    pthread_t thread
    bint thread_running
    int64_t references          # atomic; of the engine and the thread, as either may end first
    uint64_t idle_activity      # core_activity when the thread fell asleep; under the engine's lock

    # Under `lock`, which is taken after any other
    pthread_mutex_t lock
    pthread_cond_t changed
    int64_t writing_ns          # since when the thread has been using files; 0 if it is not
    bint found_hung             # a caller has given up waiting for the file system
    bint opened                 # the thread has set up its files, and `open_fault` says how it went
    Fault open_fault
    bint woken                  # the engine is no longer idle
    bint dumped                 # False from an error until its dump is written
    char noted_error[FAULT_TEXT_BYTES]
    int64_t noted_ns            # when that error came; 0 if there has been none
    int64_t dump_requested_ns
    bint stopping
    bint stopped

    # Only the thread uses these, except that monitor_disown closes `live` in a forked child
    Snapshot snapshot
    bint active                 # in the last sample, something had moved or was pending
    bint moving                 # data has moved lately, so glances come between the samples
    uint64_t event_rate         # a second, in the last sample
    int64_t sampled_ns
    int64_t sample_due_ns
    int64_t glanced_ns
    int64_t glance_due_ns       # no later than `sample_due_ns`, since each sample starts with one
    ReportFile live
    ReportFile dump
    bint logged_write_error
    char error[FAULT_TEXT_BYTES]    # the thread's copy of `noted_error`
    int64_t dumped_ns           # 0 while there is no dump
    uint64_t dumped_bytes       # the snapshot's `bytes_moved` at that time
    int64_t stall_logged_ns
    int64_t stall_log_gap_ns
    int logged_severity         # STALL_NONE once the stall is over


cdef void begin_writing(Monitor* monitor) noexcept nogil:
    pthread_mutex_lock(&monitor.lock)
    monitor.writing_ns = clock_ns()
    pthread_cond_broadcast(&monitor.changed)
    pthread_mutex_unlock(&monitor.lock)


cdef void set_flag(Monitor* monitor, bint* flag) noexcept nogil:
    pthread_mutex_lock(&monitor.lock)
    flag[0] = True
    pthread_cond_broadcast(&monitor.changed)
    pthread_mutex_unlock(&monitor.lock)


cdef bint wait_for(Monitor* monitor, const bint* flag) noexcept nogil:
    # Waits until the thread sets the flag. Returns False if a file system holds the thread up.
    cdef timespec until
    pthread_mutex_lock(&monitor.lock)
    while not (flag[0] or monitor.stopped):
        if monitor.writing_ns == 0:
            pthread_cond_wait(&monitor.changed, &monitor.lock)
        elif clock_ns() < monitor.writing_ns + WRITE_WAIT_NS:
            until = ns_timespec(monitor.writing_ns + WRITE_WAIT_NS)
            pthread_cond_timedwait(&monitor.changed, &monitor.lock, &until)
        else:
            break
    cdef bint done = flag[0] or monitor.stopped
    if not done and not monitor.found_hung:
        monitor.found_hung = True
        log_write(
            LOG_WARN, "%s: the file system of UCCL_PY_WATCH_DIR or UCCL_PY_DUMP_DIR does not "
            "answer, so reports are late or missing; the job goes on", monitor.origin.name)
    pthread_mutex_unlock(&monitor.lock)
    return done


cdef int write_report(int fd, void* context) noexcept nogil:
    cdef Monitor* monitor = <Monitor*>context
    return report_write(fd, &monitor.origin, &monitor.snapshot, monitor.active, monitor.error)


cdef void write_file(Monitor* monitor, ReportFile* file) noexcept nogil:
    check(monitor.writing_ns != 0, "callers can tell that the thread is using a file system")
    cdef int error = report_file_replace(file, write_report, monitor) if file.path[0] != 0 else 0
    if error and not monitor.logged_write_error:
        monitor.logged_write_error = True
        log_write(LOG_WARN, "cannot write %s: %s; the job goes on", file.path, strerror(error))


cdef void write_dump(Monitor* monitor) noexcept nogil:
    write_file(monitor, &monitor.dump)
    report_file_close(&monitor.dump)     # other hosts see a file on NFS once it is closed
    monitor.dumped_ns = clock_ns()
    monitor.dumped_bytes = monitor.snapshot.bytes_moved


cdef bint log_stall(Monitor* monitor) noexcept nogil:
    # Returns whether a request has stalled. The gap between lines doubles while a stall lasts, and
    # starts again if it gets worse.
    cdef char line[640]
    cdef int64_t now_ns = clock_ns()
    cdef int64_t stall_ns = monitor.options.stall_ns
    cdef int64_t gap_max_ns = max(stall_ns, STALL_LOG_GAP_MAX_S * <int64_t>SECOND_NS)
    cdef int severity = stall_line(
        &monitor.origin, &monitor.snapshot, stall_ns, line, sizeof(line))
    if severity == STALL_NONE:
        monitor.logged_severity = STALL_NONE
        return False
    if severity > monitor.logged_severity:
        monitor.stall_log_gap_ns = stall_ns
    if monitor.stall_logged_ns == 0 or now_ns - monitor.stall_logged_ns >= monitor.stall_log_gap_ns:
        log_write(LOG_WARN, "%s", line)
        if severity <= monitor.logged_severity:
            monitor.stall_log_gap_ns = min(2 * monitor.stall_log_gap_ns, gap_max_ns)
        monitor.stall_logged_ns = now_ns
        monitor.logged_severity = severity
    return True


cdef void wake_if_active(Engine* engine) noexcept nogil:
    # This is the engine's `on_unlock` callback while the thread sleeps.
    cdef Monitor* monitor = <Monitor*>engine.monitor
    if core_activity(engine.core) != monitor.idle_activity:
        engine.on_unlock = NULL
        set_flag(monitor, &monitor.woken)


cdef void sample(Monitor* monitor, int64_t elapsed_ns) noexcept nogil:
    cdef Snapshot* snapshot = &monitor.snapshot
    cdef uint64_t before = snapshot.activity
    cdef uint64_t events = snapshot.events, bytes_moved = snapshot.bytes_moved
    # Ranks start at different times, so their recent waits can be compared only once data moves.
    waits_fade(&snapshot.waits, bytes_moved != 0 or snapshot.waits.recent_ns != 0)
    snapshot_take(snapshot, monitor.engine, elapsed_ns)
    monitor.moving = snapshot.events != events or snapshot.bytes_moved != bytes_moved
    monitor.event_rate = <uint64_t>((snapshot.events - events) * 1e9 / elapsed_ns)
    monitor.active = snapshot.activity != before or snapshot.pending != 0
    cdef bint stalled = monitor.options.stall_ns != 0 and log_stall(monitor)
    if not monitor.active:
        engine_lock(monitor.engine)
        monitor.idle_activity = snapshot.activity
        monitor.engine.on_unlock = wake_if_active
        engine_unlock(monitor.engine)   # calls it at once, in case something has just happened
    begin_writing(monitor)
    write_file(monitor, &monitor.live)
    if stalled:
        # A job that hangs is usually killed without ever seeing an error.
        if monitor.dumped_ns == 0 or clock_ns() - monitor.dumped_ns >= monitor.options.stall_ns:
            write_dump(monitor)
    elif (monitor.dumped_ns != 0 and monitor.error[0] == 0 and monitor.dump.path[0] != 0
            and snapshot.bytes_moved > monitor.dumped_bytes):
        unlink(monitor.dump.path)     # the job has recovered
        monitor.dumped_ns = 0


cdef void plan_sample(Monitor* monitor) noexcept nogil:
    # All engines sample at the same times of day, so that their reports cover the same seconds.
    cdef timespec now
    clock_gettime(CLOCK_REALTIME, &now)
    cdef int64_t gap_ns = monitor.interval_ns - timespec_ns(&now) % monitor.interval_ns
    if gap_ns < monitor.interval_ns // 2:
        gap_ns += monitor.interval_ns
    monitor.sample_due_ns = clock_ns() + gap_ns


cdef void plan_glance(Monitor* monitor) noexcept nogil:
    monitor.glance_due_ns = monitor.sample_due_ns
    if monitor.moving and (monitor.live.path[0] != 0 or monitor.dump.path[0] != 0):
        monitor.glance_due_ns = min(
            monitor.sample_due_ns,
            clock_ns() + waits_next_gap(&monitor.snapshot.waits, monitor.event_rate))


cdef void look(Monitor* monitor) noexcept nogil:
    # Any time for which this process was stopped is left out, as it is no fault of its peers.
    cdef int64_t now_ns = clock_ns()
    snapshot_glance(
        &monitor.snapshot, monitor.engine,
        min(now_ns, monitor.glance_due_ns + STOPPED_NS) - monitor.glanced_ns)
    monitor.glanced_ns = now_ns
    if now_ns >= monitor.sample_due_ns:
        sample(monitor, min(now_ns - monitor.sampled_ns, 2 * monitor.interval_ns))
        monitor.sampled_ns = now_ns
        plan_sample(monitor)


cdef void wake(Monitor* monitor) noexcept nogil:
    # Nothing has waited while the engine was idle.
    monitor.active = monitor.moving = True
    monitor.glanced_ns = clock_ns()
    monitor.sampled_ns = max(monitor.sampled_ns, monitor.glanced_ns - monitor.interval_ns)
    if monitor.sample_due_ns < monitor.glanced_ns:
        # The report must soon say that the engine is no longer idle.
        monitor.sample_due_ns = monitor.glanced_ns + INTERVAL_MIN_NS


cdef void dump_error(Monitor* monitor) noexcept nogil:
    # The error has ended its requests, so the dump keeps the waits of the last sample. The next
    # sample must still see the activity since then.
    cdef uint64_t activity = monitor.snapshot.activity
    snapshot_take(&monitor.snapshot, monitor.engine, 0)
    monitor.snapshot.activity = activity
    begin_writing(monitor)
    write_dump(monitor)
    set_flag(monitor, &monitor.dumped)


cdef int wait_for_task(Monitor* monitor) noexcept nogil:
    # An idle engine gets no glances or samples.
    cdef timespec until = ns_timespec(monitor.glance_due_ns)
    cdef int task = TASK_LOOK
    pthread_mutex_lock(&monitor.lock)
    monitor.writing_ns = 0
    while monitor.dumped and not monitor.stopping and not monitor.woken:
        if not monitor.active:
            pthread_cond_wait(&monitor.changed, &monitor.lock)
        elif pthread_cond_timedwait(&monitor.changed, &monitor.lock, &until) != 0:
            break
    if monitor.stopping:
        task = TASK_STOP
    elif not monitor.dumped:
        task = TASK_DUMP
        strcpy(monitor.error, monitor.noted_error)
    elif monitor.woken:
        task = TASK_WAKE
        monitor.woken = False
    pthread_mutex_unlock(&monitor.lock)
    return task


cdef int open_files(Monitor* monitor, Fault* fault) noexcept nogil:
    cdef const MonitorOptions* options = &monitor.options
    cdef const char* name = monitor.origin.name
    cdef bint named = options.live_folder[0] != 0
    cdef const char* folder = <const char*>options.live_folder if named else <const char*>"/dev/shm"
    cdef int group, error = 0
    if report_file_find_group(options.group, &group, fault):
        return fault.code
    if options.dump_folder[0] != 0:
        error = report_file_choose_path(
            &monitor.dump, options.dump_folder, True, name, ".json", group)
    if error:
        return fault_set(
            fault, E_SETTING, "UCCL_PY_DUMP_DIR is '%.300s', which cannot be written: %s",
            options.dump_folder, strerror(error))
    if not options.keeps_live_report:
        return OK
    report_file_remove_dead(folder, ".live")
    error = report_file_choose_path(&monitor.live, folder, named, name, ".live", group)
    error = error or report_file_replace(&monitor.live, write_report, monitor)
    if error and named:
        return fault_set(
            fault, E_SETTING, "UCCL_PY_WATCH_DIR is '%.300s', which cannot be written: %s", folder,
            strerror(error))
    if error:
        monitor.live.path[0] = 0
        log_write(
            LOG_WARN if group != -1 else LOG_INFO,
            "`uccl-bench top` will not see %s: cannot write in %s (%s); set UCCL_PY_WATCH_DIR",
            name, folder, strerror(error))
    return OK


cdef void release(Monitor* monitor) noexcept nogil:
    if atomic_add(&monitor.references, -1) == 0:
        pthread_cond_destroy(&monitor.changed)
        pthread_mutex_destroy(&monitor.lock)
        snapshot_free(&monitor.snapshot)
        free(monitor)


cdef void open_and_signal(Monitor* monitor) noexcept nogil:
    begin_writing(monitor)
    cdef int code = open_files(monitor, &monitor.open_fault)
    pthread_mutex_lock(&monitor.lock)
    if code != OK and monitor.found_hung:     # monitor_start has stopped waiting for the outcome
        log_write(LOG_WARN, "%s", monitor.open_fault.text)
    monitor.opened = True
    pthread_cond_broadcast(&monitor.changed)
    pthread_mutex_unlock(&monitor.lock)


cdef void* run_thread(void* argument) noexcept nogil:
    cdef Monitor* monitor = <Monitor*>argument
    open_and_signal(monitor)
    monitor.sampled_ns = monitor.glanced_ns = monitor.snapshot.waits.faded_ns = clock_ns()
    plan_sample(monitor)
    cdef int task = TASK_WAKE
    while task != TASK_STOP:
        if task == TASK_DUMP:
            dump_error(monitor)
        elif task == TASK_WAKE:
            wake(monitor)
        else:
            look(monitor)
        plan_glance(monitor)
        task = wait_for_task(monitor)
    begin_writing(monitor)
    if monitor.live.fd >= 0:
        unlink(monitor.live.path)
        report_file_close(&monitor.live)
    set_flag(monitor, &monitor.stopped)
    release(monitor)
    return NULL


cdef public int monitor_start(Engine* engine, Fault* fault) noexcept nogil:
    cdef const MonitorOptions* options = &engine.settings.monitor
    if not (options.keeps_live_report or options.stall_ns != 0 or options.dump_folder[0] != 0):
        return OK
    cdef Monitor* monitor = <Monitor*>calloc(1, sizeof(Monitor))
    if monitor == NULL:
        return fault_set(fault, E_MEMORY, "out of memory for an engine")
    engine.monitor = monitor
    monitor.engine = engine
    monitor.options = options[0]
    monitor.live.fd = monitor.dump.fd = -1
    monitor.interval_ns = INTERVAL_MAX_NS
    if options.stall_ns != 0:
        monitor.interval_ns = max(
            min(options.stall_ns // SAMPLES_PER_STALL, monitor.interval_ns),
            <int64_t>INTERVAL_MIN_NS)
    pthread_mutex_init(&monitor.lock, NULL)
    condition_init(&monitor.changed)
    report_origin(&monitor.origin, engine)
    snapshot_take(&monitor.snapshot, engine, 0)
    monitor.active = monitor.dumped = True
    monitor.references = 2
    cdef int error = thread_start(&monitor.thread, "uccl-py-monitor", run_thread, monitor)
    if error != 0:
        monitor.references = 1
        return fault_set(
            fault, E_DEVICE, "cannot start the engine's thread: %s; check `ulimit -u`",
            strerror(error))
    monitor.thread_running = True
    if not wait_for(monitor, &monitor.opened) or monitor.open_fault.code == OK:
        return OK
    fault[0] = monitor.open_fault
    return fault.code


cdef public void monitor_note_error(Engine* engine, const Fault* fault) noexcept nogil:
    cdef Monitor* monitor = <Monitor*>engine.monitor
    if (monitor == NULL or monitor.options.dump_folder[0] == 0
            or fault.code in (E_SETTING, E_USAGE, E_HANDLE, E_CANCELLED)):
        return
    pthread_mutex_lock(&monitor.lock)
    cdef int64_t now_ns = clock_ns()
    cdef bint is_new = (
        monitor.noted_ns == 0 or now_ns - monitor.noted_ns > ERROR_KEPT_S * <int64_t>SECOND_NS)
    if is_new:
        strcpy(monitor.noted_error, fault.text)
        monitor.noted_ns = now_ns
    if is_new or now_ns - monitor.dump_requested_ns >= DUMP_GAP_NS:
        monitor.dump_requested_ns = now_ns
        monitor.dumped = False
        pthread_cond_broadcast(&monitor.changed)
    pthread_mutex_unlock(&monitor.lock)


cdef public void monitor_wait_for_dump(Engine* engine) noexcept nogil:
    if engine.monitor != NULL:
        wait_for(<Monitor*>engine.monitor, &(<Monitor*>engine.monitor).dumped)


cdef public void monitor_begin_stop(Engine* engine) noexcept nogil:
    if engine.monitor != NULL:
        set_flag(<Monitor*>engine.monitor, &(<Monitor*>engine.monitor).stopping)


cdef public void monitor_stop(Engine* engine) noexcept nogil:
    cdef Monitor* monitor = <Monitor*>engine.monitor
    if monitor == NULL or not monitor.thread_running:
        return
    monitor.thread_running = False
    monitor_begin_stop(engine)
    if wait_for(monitor, &monitor.stopped):
        pthread_join(monitor.thread, NULL)
    else:
        pthread_detach(monitor.thread)


cdef public void monitor_free(Engine* engine) noexcept nogil:
    if engine.monitor != NULL:
        release(<Monitor*>engine.monitor)


cdef public void monitor_disown(Engine* engine) noexcept nogil:
    if engine.monitor != NULL:
        report_file_close(&(<Monitor*>engine.monitor).live)
