# An engine: one core on one wire, behind one lock, shared by the whole process.
#
# Whoever waits drives it. A background thread takes over about a millisecond after the last caller
# leaves, and sleeps when there is nothing to do. To use the core:
#
#     core = engine_lock(engine)
#     core_send(core, ...)
#     engine_transmit(engine)
#     engine_unlock(engine)
#
# Everything that hangs from the core, a request's `done` included, is read with the lock held.

from libc.stdint cimport int64_t, uint64_t

from cext.base.fault cimport Fault
from cext.base.list cimport List
from cext.base.threads cimport pthread_cond_t, pthread_mutex_t, pthread_t
from cext.core.api cimport Core
from cext.settings.settings cimport Settings
from cext.wire.interface cimport Device, Wire

cdef struct EventFd:
    # Tells a waiter that cannot sleep in engine_wait, such as an event loop, of the next event.
    int fd                      # an eventfd
    bint armed
    EventFd* next

cdef struct Engine:
    # Fixed once started
    Device device
    Settings settings
    Wire* wire
    Core* core
    int pid
    int wake_fd                 # interrupts the sleeper
    pthread_t thread
    void* monitor               # watch.pxd; may be NULL

    # Under the registry's lock
    Engine* next
    int users

    # Atomic
    int64_t driven_ns           # when a caller last made a pass
    int64_t contenders          # threads waiting for the lock
    int64_t waiters             # callers in engine_wait; changed only under `lock`
    int64_t stopping

    # Under `lock`
    pthread_mutex_t lock
    pthread_cond_t changed      # for waiters other than the sleeper
    pthread_cond_t vacated      # for the background thread, while callers wait
    Fault fault                 # why the wire died, if it has
    bint fault_logged
    List pins                   # the registration cache; see pins.pxd
    bint thread_running
    int64_t linger_until_ns     # 0 until it begins to stop
    int followers               # those of them that wait on `changed`
    bint thread_parked
    void (*on_unlock)(Engine* engine) noexcept nogil
    int sleeper                 # who sleeps on the wire: nobody, a caller or the thread
    bint sleeper_woken
    int64_t sleeper_deadline_ns
    uint64_t events_announced
    EventFd* alarms               # those that are armed
    int64_t crowded_until_ns    # others want the CPU, so waiters sleep without spinning first

# Runs with the engine locked.
ctypedef public bint (*Condition)(Core* core, void* context) noexcept nogil

# The usable devices of the chosen wire, in a stable order. Resolves `auto`, and logs once why if
# that means udp.
cdef extern int engine_devices(
    const Settings* settings, Device* devices, int* count, Fault* fault) noexcept nogil
# The process's engine for this device and these settings, started if need be.
cdef extern int engine_acquire(
    const Settings* settings, const Device* device, Engine** engine, Fault* fault) noexcept nogil
# The last release lingers for at most a second, then frees the engine and all its flows and
# requests.
cdef extern void engine_release(Engine* engine) noexcept nogil
# For process exit: ends every flow of every engine and lingers likewise, but frees nothing, so
# other threads stay safe. It also runs by itself at exit and on dlclose, and does nothing in a
# forked child.
cdef extern void engine_shutdown_all() noexcept nogil
# Lets each engine dump its state, before an error reaches the application. No engine may be locked.
cdef extern void engine_note_error(const Fault* fault) noexcept nogil
# True in a forked child, which must make no other call on the engine, except to release it.
cdef extern bint engine_inherited(const Engine* engine) noexcept nogil

cdef extern Core* engine_lock(Engine* engine) noexcept nogil
# Sends what is queued now. Call it with the engine locked. Otherwise the next pass sends it,
# so that several calls share packets; the background thread makes that pass if nobody else does.
cdef extern void engine_transmit(Engine* engine) noexcept nogil
cdef extern void engine_unlock(Engine* engine) noexcept nogil
# One pass that never sleeps. Call it with the engine locked. If it completes a small message, the
# acknowledgement waits for the next pass or flush.
cdef extern void engine_poll(Engine* engine) noexcept nogil
# Drives the engine until the condition holds (True), or until the timeout or a signal (False).
# Call it with the engine locked; it lets other threads in meanwhile.
cdef extern bint engine_wait(
    Engine* engine, Condition condition, void* context, int64_t timeout_ns) noexcept nogil
# Likewise, until an exposure (core/pipe_api.pxd) is over, so that the NIC can no longer touch the memory.
# Closing queue pairs can take seconds, so never hold the GIL.
cdef extern void engine_quiesce(Engine* engine, uint64_t dma_ticket) noexcept nogil

# With the engine locked. An alarm rings once, and must stay in place until it has.
cdef extern void engine_arm_eventfd(Engine* engine, EventFd* alarm) noexcept nogil
cdef extern void engine_signal_eventfds(Engine* engine) noexcept nogil

# For the registry.
cdef extern int engine_start(Engine* engine, Fault* fault) noexcept nogil
# Ends every flow, and starts the time for lingering.
cdef extern void engine_begin_stop(Engine* engine) noexcept nogil
# The same, then lingers and stops the thread. It can be repeated.
cdef extern void engine_stop(Engine* engine) noexcept nogil
cdef extern void engine_free(Engine* engine) noexcept nogil
