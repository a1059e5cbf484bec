# When an engine's passes are made, and by whom: callers that poll or wait, and the progress thread.
#
# At most one thread blocks on the wire's file descriptor. Other waiters sleep on `changed`. Whoever
# changes something that the blocked thread must know of wakes it through `wake_fd`.

from libc.errno cimport EINTR, errno
from libc.stdio cimport snprintf
from libc.stdlib cimport free
from libc.string cimport strcspn, strerror, strlen
from posix.time cimport nanosleep, timespec
from posix.unistd cimport close, gethostname

from cext.base.check cimport check
from cext.base.clock cimport clock_ns, ns_timespec
from cext.base.fault cimport E_DEVICE, E_MEMORY, OK, fault_set
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport (
    atomic_add, atomic_get, atomic_set, condition_init, cpu_relax, pthread_cond_broadcast,
    pthread_cond_destroy, pthread_cond_signal, pthread_cond_timedwait, pthread_cond_wait,
    pthread_join, pthread_mutex_destroy, pthread_mutex_init, pthread_mutex_lock,
    pthread_mutex_trylock, pthread_mutex_unlock, sched_yield, thread_start)
from cext.core.api cimport (
    NEVER, Config, core_add_port, core_advance, core_create, core_deadline, core_destroy,
    core_has_output, core_is_drained, core_leave, core_shutdown)
from cext.core.mailbox_api cimport core_has_mail, core_needs_only_mailboxes
from cext.core.packet cimport NAME_BYTES
from cext.core.pipe_api cimport core_dma_pending, core_dma_ticket
from cext.engine.loop cimport Pass, loop_control_first, loop_pass, loop_transmit
from cext.wire.shm.shm cimport shm_arm, shm_close, shm_on_readable, shm_poll, shm_start
from cext.wire.sockets cimport (
    EFD_CLOEXEC, EFD_NONBLOCK, POLLIN, eventfd, eventfd_read, eventfd_write, pollfd, ppoll)

cdef extern from "<sys/random.h>" nogil:
    ssize_t getrandom(void*, size_t, unsigned)

cdef enum:
    NOBODY = 0
    CALLER = 1
    THREAD = 2

cdef enum:
    TAKEOVER_NS = 1000000       # longer than a polling caller's pauses, and well below any timeout
    HANDOFF_NS = 100000         # about as long as a sleeping thread takes to wake and take the lock
    SPIN_NS = 200000            # covers a reply from a nearby host, which saves a sleep and a wake
    WATCH_NS = 10000            # covers a reply by a mailbox, which one sched_yield would delay
    LOOKS_PER_CLOCK = 32        # at the mailboxes; reading the clock takes as long as several
    CROWDED_SPIN_NS = 50000     # with more ranks than CPUs: only for the others to have a turn
    CROWDED_YIELD_NS = 1000000  # there, a sched_yield that takes this long has run no mere turn
    REST_NS = 200000            # between looks at a wire that carries only probes
    CONTENDED_YIELD_NS = 25000  # a sched_yield that takes this long has run another thread
    NO_SPIN_FACTOR = 20         # so that yielding costs at most a twentieth of the time
    NO_SPIN_MAX_NS = 1000000000  # so that a process that was stopped soon spins again
    LINGER_NS = 950000000       # keeps closing within the second that is promised
    DEVICE_NAME_CHARS = 20      # in an engine's name; the rest is for the host's


cdef public void engine_wake(Engine* engine) noexcept nogil:
    if engine.blocked != NOBODY and not engine.wake_sent:
        engine.wake_sent = True
        eventfd_write(engine.wake_fd, 1)


cdef public void engine_arm_eventfd(Engine* engine, EventFd* event_fd) noexcept nogil:
    if not event_fd.armed:
        event_fd.armed = True
        event_fd.next = engine.eventfds
        engine.eventfds = event_fd


cdef public void engine_signal_eventfds(Engine* engine) noexcept nogil:
    while engine.eventfds != NULL:
        eventfd_write(engine.eventfds.fd, 1)
        engine.eventfds.armed = False
        engine.eventfds = engine.eventfds.next


cdef void notify_waiters(Engine* engine) noexcept nogil:
    # Wakes every thread and eventfd for which the lock's holder may have changed something.
    cdef Core* core = engine.core
    if engine.on_unlock != NULL:
        engine.on_unlock(engine)
    if core.events != engine.events_notified:
        engine.events_notified = core.events
        engine_signal_eventfds(engine)
        if engine.changed_waiters != 0:
            pthread_cond_broadcast(&engine.changed)
        if engine.blocked == CALLER:
            engine_wake(engine)
    if engine.blocked != NOBODY and (
            core_has_output(core) or core.callbacks.first != NULL
            or core_deadline(core) < engine.blocked_until_ns):
        engine_wake(engine)


cdef inline void log_fault_once(Engine* engine) noexcept nogil:
    if engine.fault.code != OK and not engine.fault_logged:
        engine.fault_logged = True
        log_write(LOG_WARN, "%s", engine.fault.text)


cdef bint transmit(Engine* engine) noexcept nogil:
    cdef bint sent = loop_transmit(engine.core, engine.wire, &engine.fault)
    log_fault_once(engine)
    return sent


cdef inline void rest_wire(Engine* engine) noexcept nogil:
    # Looking at a wire can take as long as a whole message does through a mailbox.
    cdef const Core* core = engine.core
    if not core_needs_only_mailboxes(core):
        engine.wire.resting_until_ns = 0
    elif core.now_ns >= engine.wire.resting_until_ns:
        engine.wire.resting_until_ns = core.now_ns + REST_NS


cdef bint run_pass(Engine* engine, bint polling) noexcept nogil:
    # Returns whether anything happened.
    core_advance(engine.core, clock_ns())
    cdef Pass result = loop_pass(engine.core, engine.wire, polling, &engine.fault)
    log_fault_once(engine)
    if engine.shm != NULL:
        rest_wire(engine)
        if shm_poll(engine.shm):
            result.received = result.busy = True
    if result.received:
        engine_wake(engine)        # this pass may have consumed the wire's notification
    notify_waiters(engine)
    return result.busy


cdef void wait_out_pollers(Engine* engine, pollfd* wake) noexcept nogil:
    # The progress thread keeps off the lock while callers poll, since they would hand it over. It
    # still counts as blocked, so it returns as soon as a caller wants to block on the wire itself.
    cdef timespec tick = ns_timespec(TAKEOVER_NS)
    cdef uint64_t wakes
    while callers_are_active(engine) and not atomic_get(&engine.stopping):
        eventfd_read(engine.wake_fd, &wakes)
        if atomic_get(&engine.waiters) != 0:
            return
        ppoll(wake, 1, &tick, NULL)


cdef bint block_on_wire(Engine* engine, int who, int64_t until_ns) noexcept nogil:
    # Returns False if a signal ended the sleep.
    cdef pollfd fds[3]
    cdef uint64_t wakes
    cdef uint64_t events = engine.core.events
    check(engine.blocked == NOBODY, "only one thread blocks on the wire")
    engine.wire.resting_until_ns = 0
    if engine.wire.arm != NULL and not engine.fault.code:
        engine.wire.arm(engine.wire)
        if run_pass(engine, False) or engine.core.events != events:
            return True
    if engine.shm != NULL and not shm_arm(engine.shm):
        return True
    cdef int64_t deadline_ns = min(core_deadline(engine.core), until_ns)
    cdef timespec timeout = ns_timespec(max(deadline_ns - clock_ns(), <int64_t>0))
    fds[0].fd = engine.wake_fd
    fds[1].fd = engine.wire.fd if not engine.fault.code else -1
    fds[2].fd = engine.shm.fd if engine.shm != NULL else -1
    fds[0].events = fds[1].events = fds[2].events = POLLIN
    engine.blocked = who
    engine.blocked_until_ns = deadline_ns
    atomic_set(&engine.wire.woke_ns, NEVER)
    pthread_mutex_unlock(&engine.lock)
    cdef bint interrupted = (
        ppoll(fds, 3, &timeout if deadline_ns != NEVER else NULL, NULL) < 0 and errno == EINTR)
    atomic_set(&engine.wire.woke_ns, clock_ns())
    if who == THREAD:
        wait_out_pollers(engine, fds)
    take_lock(engine)
    engine.blocked = NOBODY
    if fds[1].revents != 0:
        engine.wire.resting_until_ns = 0
    if fds[2].revents != 0:
        shm_on_readable(engine.shm)
    if engine.wake_sent:
        engine.wake_sent = False
        eventfd_read(engine.wake_fd, &wakes)
    if who == THREAD and engine.changed_waiters != 0:
        pthread_cond_broadcast(&engine.changed)
    return not interrupted


cdef void take_lock(Engine* engine) noexcept nogil:
    # A thread that locks in a tight loop would win every time, so it defers to any that is waiting.
    cdef int64_t until_ns
    if atomic_get(&engine.contenders) != 0:
        until_ns = clock_ns() + HANDOFF_NS
        while atomic_get(&engine.contenders) != 0 and clock_ns() < until_ns:
            sched_yield()
    if pthread_mutex_trylock(&engine.lock) != 0:
        atomic_add(&engine.contenders, 1)
        pthread_mutex_lock(&engine.lock)
        atomic_add(&engine.contenders, -1)


cdef inline void hand_off_lock(Engine* engine) noexcept nogil:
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
    if engine.blocked == THREAD and core_has_output(engine.core):
        engine_wake(engine)


cdef public void engine_unlock(Engine* engine) noexcept nogil:
    if engine.blocked == THREAD and not engine.wake_sent and core_has_output(engine.core):
        # This caller will probably poll next, so the progress thread need not take the lock yet.
        atomic_set(&engine.caller_pass_ns, engine.core.now_ns)
    notify_waiters(engine)
    pthread_mutex_unlock(&engine.lock)


cdef bint caller_pass(Engine* engine, bint polling) noexcept nogil:
    cdef bint sent = loop_control_first(engine.core, engine.wire, &engine.fault)
    cdef bint busy = run_pass(engine, polling)
    atomic_set(&engine.caller_pass_ns, engine.core.now_ns)
    return sent or busy


cdef public void engine_poll(Engine* engine) noexcept nogil:
    caller_pass(engine, True)


cdef inline bint is_crowded(const Engine* engine) noexcept nogil:
    return engine.shm != NULL and engine.shm.crowded


cdef void spin(Engine* engine) noexcept nogil:
    # Spinning pays only on a CPU that nobody else wants, and ranks often outnumber cores. So this
    # yields the CPU, and if another thread takes it, waiters stop spinning for a while.
    cdef int64_t before_ns = engine.core.now_ns
    pthread_mutex_unlock(&engine.lock)
    sched_yield()
    cdef int64_t lost_ns = clock_ns() - before_ns
    take_lock(engine)
    if lost_ns > (CROWDED_YIELD_NS if is_crowded(engine) else CONTENDED_YIELD_NS):
        engine.no_spin_until_ns = before_ns + lost_ns + min(
            NO_SPIN_FACTOR * lost_ns, <int64_t>NO_SPIN_MAX_NS)


cdef void watch_mailboxes(Engine* engine, int64_t until_ns) noexcept nogil:
    cdef int looks = 0
    while not (core_has_mail(engine.core) or atomic_get(&engine.contenders) != 0):
        cpu_relax()
        looks += 1
        if looks % LOOKS_PER_CLOCK == 0 and clock_ns() >= until_ns:
            return


cdef inline int64_t spin_time(const Engine* engine) noexcept nogil:
    if engine.core.now_ns <= engine.no_spin_until_ns:
        return 0
    return CROWDED_SPIN_NS if is_crowded(engine) else SPIN_NS


cdef inline bint may_watch(const Engine* engine) noexcept nogil:
    return engine.wire.resting_until_ns != 0 and spin_time(engine) == SPIN_NS


cdef void sleep_on_changed(Engine* engine, int64_t until_ns) noexcept nogil:
    cdef timespec until = ns_timespec(until_ns)
    if engine.blocked == THREAD:
        engine.wake_sent = False    # it may have consumed an earlier wake in wait_out_pollers
        engine_wake(engine)
    engine.changed_waiters += 1
    pthread_cond_timedwait(&engine.changed, &engine.lock, &until)
    engine.changed_waiters -= 1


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
        busy = caller_pass(engine, False)
        holds = condition(core, context)
        if holds or core.now_ns >= until_ns:
            break
        if busy:
            active_ns = clock_ns()
            hand_off_lock(engine)
        elif engine.blocked == CALLER:
            sleep_on_changed(engine, until_ns)
        elif core.now_ns - active_ns < WATCH_NS and may_watch(engine):
            watch_mailboxes(engine, active_ns + WATCH_NS)
            hand_off_lock(engine)
        elif core.now_ns - active_ns < spin_time(engine):
            spin(engine)
        elif engine.blocked == THREAD:
            sleep_on_changed(engine, until_ns)
        elif not block_on_wire(engine, CALLER, until_ns):
            break
    atomic_add(&engine.waiters, -1)
    if engine.changed_waiters != 0 and engine.blocked == NOBODY:
        pthread_cond_broadcast(&engine.changed)
    if engine.thread_parked and engine.waiters == 0:
        pthread_cond_signal(&engine.no_waiters)
    return holds


cdef inline bint callers_are_active(Engine* engine) noexcept nogil:
    return clock_ns() - atomic_get(&engine.caller_pass_ns) < TAKEOVER_NS


cdef void* progress_thread(void* argument) noexcept nogil:
    cdef Engine* engine = <Engine*>argument
    cdef timespec tick = ns_timespec(TAKEOVER_NS)
    take_lock(engine)
    while not engine.stopping:
        if callers_are_active(engine):
            # It sleeps on a timer, because the wire would wake it for every packet.
            pthread_mutex_unlock(&engine.lock)
            while callers_are_active(engine) and not atomic_get(&engine.stopping):
                nanosleep(&tick, NULL)
            take_lock(engine)
        elif engine.waiters != 0:
            engine.thread_parked = True
            pthread_cond_wait(&engine.no_waiters, &engine.lock)
            engine.thread_parked = False
        elif run_pass(engine, False):
            hand_off_lock(engine)
        else:
            block_on_wire(engine, THREAD, NEVER)
    pthread_mutex_unlock(&engine.lock)
    return NULL


cdef void name_engine(char* name, const Device* device) noexcept nogil:
    cdef char host[256]
    host[0] = host[255] = 0
    gethostname(host, 255)
    cdef int device_chars = min(<int>strlen(device.name), <int>DEVICE_NAME_CHARS)
    cdef int room = NAME_BYTES - 2 - device_chars
    if <int>strlen(host) > room:
        host[strcspn(host, ".")] = 0
    snprintf(name, NAME_BYTES, "%.*s/%.*s", room, host, device_chars, device.name)


cdef bint add_ports(Engine* engine) noexcept nogil:
    cdef const Config* config
    cdef int port
    for port in range(1, engine.devices.count):
        config = &engine.wires[port].config
        if not core_add_port(
                engine.core, &config.address, config.link_bits_per_ns,
                port >= engine.devices.striped):
            return False
    return True


cdef public int engine_start(Engine* engine, Fault* fault) noexcept nogil:
    cdef Config* config = &engine.wire.config
    pthread_mutex_init(&engine.lock, NULL)
    condition_init(&engine.changed)
    condition_init(&engine.no_waiters)
    engine.wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
    if engine.wake_fd < 0 or getrandom(config.seed, sizeof(config.seed), 0) < 0:
        return fault_set(fault, E_DEVICE, "cannot start an engine: %s", strerror(errno))
    name_engine(config.name, &engine.device)
    for port in range(engine.devices.count):    # for each wire's own warnings
        name_engine(engine.wires[port].config.name, &engine.devices.each[port])
    config.peer_timeout_ns = engine.settings.peer_timeout_ns
    config.connect_timeout_ns = engine.settings.connect_timeout_ns
    config.use_credit = engine.settings.use_credit
    config.use_window = engine.settings.use_window
    config.has_mailboxes = engine.settings.use_shared_memory
    # Counters wrap early in every run, so that a mistake there cannot wait for a long job.
    config.origin = 0xffffff00u
    engine.core = core_create(config, clock_ns())
    if engine.core == NULL or not add_ports(engine):
        return fault_set(fault, E_MEMORY, "out of memory for an engine")
    if config.has_mailboxes:
        engine.shm = shm_start(engine.core)
        if engine.shm == NULL:
            return fault_set(fault, E_MEMORY, "out of memory for an engine")
    cdef int error = thread_start(&engine.thread, "uccl-py", progress_thread, engine)
    if error != 0:
        return fault_set(
            fault, E_DEVICE, "cannot start the engine's thread: %s; check `ulimit -u`",
            strerror(error))
    engine.thread_running = True
    return OK


cdef bint is_drained(Core* core, void* context) noexcept nogil:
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
    # The waits are short, because draining is not an event that another thread would tell us of.
    while core.now_ns < until_ns and not engine_wait(engine, is_drained, NULL, TAKEOVER_NS):
        pass
    core_leave(core)
    while transmit(engine):
        pass
    atomic_set(&engine.stopping, True)
    engine_wake(engine)
    pthread_cond_signal(&engine.no_waiters)
    engine_unlock(engine)
    if must_join:
        pthread_join(engine.thread, NULL)


cdef public void engine_free(Engine* engine) noexcept nogil:
    engine.wire.close(engine.wire)
    if engine.shm != NULL:
        shm_close(engine.shm)
    if engine.core != NULL:
        core_destroy(engine.core)
    if engine.wake_fd >= 0:
        close(engine.wake_fd)
    pthread_cond_destroy(&engine.changed)
    pthread_cond_destroy(&engine.no_waiters)
    pthread_mutex_destroy(&engine.lock)
    free(engine)
