# Driving an engine: the pass, waiting, and the background thread.
#
# At most one thread, the sleeper, blocks on the wire. Other waiters follow it through `changed`,
# and whoever changes something that the sleeper would want to know wakes it through `wake_fd`.

from libc.errno cimport EINTR, errno
from libc.stdio cimport snprintf
from libc.stdlib cimport free
from libc.string cimport strcspn, strerror, strlen
from posix.time cimport nanosleep, timespec
from posix.unistd cimport close, gethostname

from cext.base.clock cimport clock_ns, ns_timespec
from cext.base.fault cimport E_DEVICE, E_MEMORY, OK, fault_set
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport (
    atomic_add, atomic_get, atomic_set, condition_init, pthread_cond_broadcast,
    pthread_cond_destroy, pthread_cond_signal, pthread_cond_timedwait, pthread_cond_wait,
    pthread_join, pthread_mutex_destroy, pthread_mutex_init, pthread_mutex_lock,
    pthread_mutex_trylock, pthread_mutex_unlock, sched_yield, thread_start)
from cext.core.api cimport (
    NEVER, Config, core_advance, core_create, core_deadline, core_destroy, core_has_output,
    core_is_drained, core_leave, core_shutdown)
from cext.core.packet cimport NAME_BYTES
from cext.core.pipe_api cimport core_dma_pending, core_dma_ticket
from cext.engine.loop cimport Pass, loop_control_first, loop_pass, loop_transmit

cdef extern from "<poll.h>" nogil:
    struct pollfd:
        int fd
        short events
    enum:
        POLLIN
    int ppoll(pollfd*, unsigned long, const timespec*, const void*)

cdef extern from "<sys/eventfd.h>" nogil:
    ctypedef uint64_t eventfd_t
    enum:
        EFD_CLOEXEC, EFD_NONBLOCK
    int eventfd(unsigned, int)
    int eventfd_read(int, eventfd_t*)
    int eventfd_write(int, eventfd_t)

cdef extern from "<sys/random.h>" nogil:
    ssize_t getrandom(void*, size_t, unsigned)

cdef enum:
    NOBODY = 0
    CALLER = 1
    THREAD = 2

cdef enum:
    TAKEOVER_NS = 1000000
    DEFERENCE_NS = 100000       # about as long as a sleeping thread takes to wake
    SPIN_NS = 200000
    CROWDED_NS = 25000          # a yield this long ran somebody else
    CROWDED_FACTOR = 20         # so that yielding costs at most a twentieth of the time
    CROWDED_MAX_NS = 1000000000
    LINGER_NS = 950000000


cdef void wake_sleeper(Engine* engine) noexcept nogil:
    if engine.sleeper != NOBODY and not engine.sleeper_woken:
        engine.sleeper_woken = True
        eventfd_write(engine.wake_fd, 1)


cdef public void engine_arm_eventfd(Engine* engine, EventFd* alarm) noexcept nogil:
    if not alarm.armed:
        alarm.armed = True
        alarm.next = engine.alarms
        engine.alarms = alarm


cdef public void engine_signal_eventfds(Engine* engine) noexcept nogil:
    while engine.alarms != NULL:
        eventfd_write(engine.alarms.fd, 1)
        engine.alarms.armed = False
        engine.alarms = engine.alarms.next


cdef void announce(Engine* engine) noexcept nogil:
    cdef Core* core = engine.core
    if engine.on_unlock != NULL:
        engine.on_unlock(engine)
    if core.events != engine.events_announced:
        engine.events_announced = core.events
        engine_signal_eventfds(engine)
        if engine.followers != 0:
            pthread_cond_broadcast(&engine.changed)
        if engine.sleeper == CALLER:
            wake_sleeper(engine)
    if engine.sleeper != NOBODY and (
            core_has_output(core) or core.callbacks.first != NULL
            or core_deadline(core) < engine.sleeper_deadline_ns):
        wake_sleeper(engine)


cdef inline void log_fault_once(Engine* engine) noexcept nogil:
    if engine.fault.code != OK and not engine.fault_logged:
        engine.fault_logged = True
        log_write(LOG_WARN, "%s", engine.fault.text)


cdef bint transmit(Engine* engine) noexcept nogil:
    cdef bint sent = loop_transmit(engine.core, engine.wire, &engine.fault)
    log_fault_once(engine)
    return sent


cdef bint run_pass(Engine* engine, bint polling) noexcept nogil:
    # Returns whether anything happened.
    core_advance(engine.core, clock_ns())
    cdef Pass result = loop_pass(engine.core, engine.wire, polling, &engine.fault)
    log_fault_once(engine)
    if result.received:
        wake_sleeper(engine)        # this pass may have used up the notification that it waits for
    announce(engine)
    return result.busy


cdef void stand_by(Engine* engine, pollfd* wake) noexcept nogil:
    # The thread keeps off the lock while callers poll, since they would stand aside for it. It is
    # still the sleeper meanwhile, so it goes on as soon as a caller wants to sleep on the wire.
    cdef timespec tick = ns_timespec(TAKEOVER_NS)
    cdef eventfd_t wakes
    while callers_drive(engine) and not atomic_get(&engine.stopping):
        eventfd_read(engine.wake_fd, &wakes)
        if atomic_get(&engine.waiters) != 0:
            return
        ppoll(wake, 1, &tick, NULL)


cdef bint sleep_on_wire(Engine* engine, int who, int64_t until_ns) noexcept nogil:
    # Returns False if a signal ended the sleep.
    cdef pollfd watched[2]
    cdef eventfd_t wakes
    cdef uint64_t events = engine.core.events
    if engine.wire.arm != NULL and not engine.fault.code:
        engine.wire.arm(engine.wire)
        if run_pass(engine, False) or engine.core.events != events:
            return True
    cdef int64_t deadline_ns = min(core_deadline(engine.core), until_ns)
    cdef timespec timeout = ns_timespec(max(deadline_ns - clock_ns(), <int64_t>0))
    watched[0].fd = engine.wake_fd
    watched[1].fd = engine.wire.fd if not engine.fault.code else -1
    watched[0].events = watched[1].events = POLLIN
    engine.sleeper = who
    engine.sleeper_deadline_ns = deadline_ns
    pthread_mutex_unlock(&engine.lock)
    cdef bint interrupted = (
        ppoll(watched, 2, &timeout if deadline_ns != NEVER else NULL, NULL) < 0 and errno == EINTR)
    if who == THREAD:
        stand_by(engine, watched)
    take_lock(engine)
    engine.sleeper = NOBODY
    if engine.sleeper_woken:
        engine.sleeper_woken = False
        eventfd_read(engine.wake_fd, &wakes)
    if who == THREAD and engine.followers != 0:
        pthread_cond_broadcast(&engine.changed)
    return not interrupted


cdef void take_lock(Engine* engine) noexcept nogil:
    # A thread that locks in a tight loop would win every time, so it defers to any that is waiting.
    cdef int64_t until_ns
    if atomic_get(&engine.contenders) != 0:
        until_ns = clock_ns() + DEFERENCE_NS
        while atomic_get(&engine.contenders) != 0 and clock_ns() < until_ns:
            sched_yield()
    if pthread_mutex_trylock(&engine.lock) != 0:
        atomic_add(&engine.contenders, 1)
        pthread_mutex_lock(&engine.lock)
        atomic_add(&engine.contenders, -1)


cdef inline void admit_others(Engine* engine) noexcept nogil:
    if atomic_get(&engine.contenders) != 0:
        pthread_mutex_unlock(&engine.lock)
        take_lock(engine)


cdef public Core* engine_lock(Engine* engine) noexcept nogil:
    take_lock(engine)
    core_advance(engine.core, clock_ns())
    return engine.core


cdef bint is_quiesced(Core* core, void* dma_ticket) noexcept nogil:
    return not core_dma_pending(core, (<uint64_t*>dma_ticket)[0])


cdef public void engine_quiesce(Engine* engine, uint64_t dma_ticket) noexcept nogil:
    while core_dma_pending(engine.core, dma_ticket):
        engine_wait(engine, is_quiesced, &dma_ticket, NEVER)


cdef public void engine_transmit(Engine* engine) noexcept nogil:
    transmit(engine)
    if engine.sleeper == THREAD and core_has_output(engine.core):
        wake_sleeper(engine)


cdef public void engine_unlock(Engine* engine) noexcept nogil:
    if engine.sleeper == THREAD and not engine.sleeper_woken and core_has_output(engine.core):
        atomic_set(&engine.driven_ns, engine.core.now_ns)       # this caller is about to poll
    announce(engine)
    pthread_mutex_unlock(&engine.lock)


cdef bint drive(Engine* engine, bint polling) noexcept nogil:
    cdef bint sent = loop_control_first(engine.core, engine.wire, &engine.fault)
    cdef bint busy = run_pass(engine, polling)
    atomic_set(&engine.driven_ns, engine.core.now_ns)
    return sent or busy


cdef public void engine_poll(Engine* engine) noexcept nogil:
    drive(engine, True)


cdef void spin(Engine* engine) noexcept nogil:
    # Spinning is for a CPU that nobody else wants. Ranks often outnumber cores, so offer it, and if
    # the offer is taken, sleep for a good while instead.
    cdef int64_t before_ns = engine.core.now_ns
    pthread_mutex_unlock(&engine.lock)
    sched_yield()
    cdef int64_t lost_ns = clock_ns() - before_ns
    take_lock(engine)
    if lost_ns > CROWDED_NS:
        engine.crowded_until_ns = before_ns + lost_ns + min(
            CROWDED_FACTOR * lost_ns, <int64_t>CROWDED_MAX_NS)


cdef void follow(Engine* engine, int64_t until_ns) noexcept nogil:
    cdef timespec until = ns_timespec(until_ns)
    if engine.sleeper == THREAD:
        engine.sleeper_woken = False    # it may have taken an earlier wake, and be standing by
        wake_sleeper(engine)
    engine.followers += 1
    pthread_cond_timedwait(&engine.changed, &engine.lock, &until)
    engine.followers -= 1


cdef public bint engine_wait(
    Engine* engine, Condition condition, void* context, int64_t timeout_ns,
) noexcept nogil:
    cdef Core* core = engine.core
    cdef int64_t active_ns = clock_ns()
    cdef int64_t until_ns = active_ns + min(timeout_ns, NEVER // 2)
    cdef bint holds = False
    cdef bint busy
    atomic_add(&engine.waiters, 1)
    while True:
        busy = drive(engine, False)
        holds = condition(core, context)
        if holds or core.now_ns >= until_ns:
            break
        if busy:
            active_ns = clock_ns()
            admit_others(engine)
        elif engine.sleeper == CALLER:
            follow(engine, until_ns)
        elif core.now_ns - active_ns < SPIN_NS and core.now_ns > engine.crowded_until_ns:
            spin(engine)
        elif engine.sleeper == THREAD:
            follow(engine, until_ns)
        elif not sleep_on_wire(engine, CALLER, until_ns):
            break
    atomic_add(&engine.waiters, -1)
    if engine.followers != 0 and engine.sleeper == NOBODY:
        pthread_cond_broadcast(&engine.changed)
    if engine.thread_parked and engine.waiters == 0:
        pthread_cond_signal(&engine.vacated)
    return holds


cdef inline bint callers_drive(Engine* engine) noexcept nogil:
    return clock_ns() - atomic_get(&engine.driven_ns) < TAKEOVER_NS


cdef void* background(void* argument) noexcept nogil:
    cdef Engine* engine = <Engine*>argument
    cdef timespec tick = ns_timespec(TAKEOVER_NS)
    take_lock(engine)
    while not engine.stopping:
        if callers_drive(engine):
            # Watch the clock and not the wire, which would wake this thread for every packet.
            pthread_mutex_unlock(&engine.lock)
            while callers_drive(engine) and not atomic_get(&engine.stopping):
                nanosleep(&tick, NULL)
            take_lock(engine)
        elif engine.waiters != 0:
            engine.thread_parked = True
            pthread_cond_wait(&engine.vacated, &engine.lock)
            engine.thread_parked = False
        elif run_pass(engine, False):
            admit_others(engine)
        else:
            sleep_on_wire(engine, THREAD, NEVER)
    pthread_mutex_unlock(&engine.lock)
    return NULL


cdef void name_engine(char* name, const Device* device) noexcept nogil:
    cdef char host[256]
    host[0] = host[255] = 0
    gethostname(host, 255)
    cdef int room = NAME_BYTES - 2 - min(<int>strlen(device.name), 20)
    if <int>strlen(host) > room:
        host[strcspn(host, ".")] = 0
    snprintf(name, NAME_BYTES, "%.*s/%.20s", room, host, device.name)


cdef public int engine_start(Engine* engine, Fault* fault) noexcept nogil:
    cdef Config* config = &engine.wire.config
    pthread_mutex_init(&engine.lock, NULL)
    condition_init(&engine.changed)
    condition_init(&engine.vacated)
    engine.wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
    if engine.wake_fd < 0 or getrandom(config.seed, sizeof(config.seed), 0) < 0:
        return fault_set(fault, E_DEVICE, "cannot start an engine: %s", strerror(errno))
    name_engine(config.name, &engine.device)
    config.peer_timeout_ns = engine.settings.peer_timeout_ns
    config.connect_timeout_ns = engine.settings.connect_timeout_ns
    config.use_credit = engine.settings.use_credit
    config.use_window = engine.settings.use_window
    # Counters wrap early in every run, so that a mistake there cannot wait for a long job.
    config.origin = 0xffffff00u
    engine.core = core_create(config, clock_ns())
    if engine.core == NULL:
        return fault_set(fault, E_MEMORY, "out of memory for an engine")
    cdef int error = thread_start(&engine.thread, "uccl-py", background, engine)
    if error != 0:
        return fault_set(
            fault, E_DEVICE, "cannot start the engine's thread: %s; check `ulimit -u`",
            strerror(error))
    engine.thread_running = True
    return OK


cdef bint is_settled(Core* core, void* context) noexcept nogil:
    return core_is_drained(core)


cdef public void engine_begin_stop(Engine* engine) noexcept nogil:
    core_shutdown(engine_lock(engine))
    if engine.linger_until_ns == 0:
        engine.linger_until_ns = engine.core.now_ns + LINGER_NS
    engine_transmit(engine)
    engine_unlock(engine)


cdef public void engine_stop(Engine* engine) noexcept nogil:
    engine_begin_stop(engine)
    cdef Core* core = engine_lock(engine)
    engine_quiesce(engine, core_dma_ticket(core))
    cdef int64_t until_ns = engine.linger_until_ns
    cdef bint must_join = engine.thread_running
    engine.thread_running = False
    # In short waits, because settling is not an event that another driver would announce.
    while core.now_ns < until_ns and not engine_wait(engine, is_settled, NULL, TAKEOVER_NS):
        pass
    core_leave(core)
    while transmit(engine):
        pass
    atomic_set(&engine.stopping, True)
    wake_sleeper(engine)
    pthread_cond_signal(&engine.vacated)
    engine_unlock(engine)
    if must_join:
        pthread_join(engine.thread, NULL)


cdef public void engine_free(Engine* engine) noexcept nogil:
    engine.wire.close(engine.wire)
    if engine.core != NULL:
        core_destroy(engine.core)
    if engine.wake_fd >= 0:
        close(engine.wake_fd)
    pthread_cond_destroy(&engine.changed)
    pthread_cond_destroy(&engine.vacated)
    pthread_mutex_destroy(&engine.lock)
    free(engine)
