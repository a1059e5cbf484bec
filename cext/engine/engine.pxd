# An engine is one core on one wire, behind one lock. With several ports, that wire is a bundle.
# registry.pxd shares engines within a process.
#
# A caller that waits or polls makes the engine's passes (loop.pxd) itself. The progress thread
# takes over about a millisecond after the last such caller, and sleeps when there is nothing to do.
# To use the core:
#
#     core = engine_lock(engine)
#     core_send(core, ...)
#     engine_transmit(engine)
#     engine_unlock(engine)
#
# Everything that belongs to the core, a request's `done` included, is read with the lock held.

from libc.stdint cimport int64_t, uint64_t

from cext.base.fault cimport Fault
from cext.base.list cimport List
from cext.base.threads cimport pthread_cond_t, pthread_mutex_t, pthread_t
from cext.core.api cimport Core, Move
from cext.core.packet cimport PORTS_MAX
from cext.settings.settings cimport Settings
from cext.wire.interface cimport Device, DeviceSet, Wire
from cext.wire.shm.shm cimport Shm

cdef struct EventFd:
    # Tells a waiter that cannot sleep in engine_wait, such as an event loop, of the next event.
    int fd
    bint armed
    EventFd* next

cdef struct Engine:
    # Fixed once started
    DeviceSet devices           # by port
    Device device               # the first, with only what all the striped ones can do
    Settings settings
    Wire* wire
    Wire* wires[PORTS_MAX]      # each port's own
    Shm* shm                    # NULL if peers on this host go by the wire too
    Core* core
    int pid
    int wake_fd                 # an eventfd that wakes the thread which is blocked on the wire
    pthread_t thread            # the progress thread
    void* monitor               # the monitor's state (cext/monitor), or NULL

    # Under the registry's lock
    Engine* next
    int users

    # Atomic
    int64_t caller_pass_ns      # when a caller last made a pass
    int64_t contenders          # threads that are waiting for the lock
    int64_t waiters             # callers in engine_wait; changed only under `lock`
    int64_t stopping

    # Under `lock`
    pthread_mutex_t lock
    pthread_cond_t changed      # waiters sleep on this while another thread is blocked on the wire
    pthread_cond_t no_waiters   # the progress thread sleeps on this while callers wait
    Fault fault                 # why the wire died, if it has
    bint fault_logged
    Move logged_move            # the last that was logged, and when
    int64_t logged_move_ns
    bint logged_stranded[PORTS_MAX]
    List groups                 # its communicators, for reports (monitor/group.pxd)
    List mrs                    # the MR cache (mr_cache.pxd)
    bint thread_running
    bint thread_parked          # the progress thread is sleeping on `no_waiters`
    int64_t linger_until_ns     # 0 until the engine begins to stop
    int changed_waiters         # callers that are sleeping on `changed`
    int blocked                 # who is blocked on the wire: nobody, a caller or the thread
    bint wake_sent              # `wake_fd` has been signalled since that thread blocked
    int64_t blocked_until_ns
    uint64_t events_notified    # the value of core.events that waiters were last told of
    EventFd* eventfds           # those that are armed
    int64_t no_spin_until_ns    # other threads want this CPU, so waiters sleep without spinning
    # If this is set, it is called under the lock after each pass and before each unlock.
    void (*on_unlock)(Engine* engine) noexcept nogil

# What engine_wait waits for. It runs with the engine locked.
ctypedef public bint (*Condition)(Core* core, void* context) noexcept nogil

# Takes the lock, and brings the core's time up to date. The rest of this group need the lock held.
cdef extern Core* engine_lock(Engine* engine) noexcept nogil
cdef extern void engine_unlock(Engine* engine) noexcept nogil
# Sends what is queued now. Without this call the next pass sends it, so that several calls share
# packets; the progress thread makes that pass if nobody else does.
cdef extern void engine_transmit(Engine* engine) noexcept nogil
# Wakes the thread that is blocked on the wire, for work that neither the core nor a packet shows.
cdef extern void engine_wake(Engine* engine) noexcept nogil
# Makes one pass, and never sleeps. If the pass completes a small message, its ACK waits for the
# next pass or engine_transmit.
cdef extern void engine_poll(Engine* engine) noexcept nogil
# Makes passes until the condition holds (True), or until the timeout or a signal (False). Other
# threads may take the lock meanwhile.
cdef extern bint engine_wait(
    Engine* engine, Condition condition, void* context, int64_t timeout_ns) noexcept nogil
# Waits until a DMA ticket (core/pipe_api.pxd) is over, so that the NIC can no longer touch the
# memory. Destroying QPs can take seconds, so the caller must not hold the GIL.
cdef extern void engine_quiesce(Engine* engine, uint64_t dma_ticket) noexcept nogil
# Has the core's next event signal the eventfd, once. The struct must stay in place until then.
cdef extern void engine_arm_eventfd(Engine* engine, EventFd* event_fd) noexcept nogil
# Signals and disarms every armed eventfd now.
cdef extern void engine_signal_eventfds(Engine* engine) noexcept nogil

# Only the registry calls these four, and it does not hold the engine's lock.

# Creates the core and the progress thread, once engine_open_ports has run.
cdef extern int engine_start(Engine* engine, Fault* fault) noexcept nogil
# Ends every flow, and starts the time for which the engine may linger so that its peers hear of it.
cdef extern void engine_begin_stop(Engine* engine) noexcept nogil
# Calls engine_begin_stop, lingers, and stops the progress thread. It may be called again.
cdef extern void engine_stop(Engine* engine) noexcept nogil
cdef extern void engine_free(Engine* engine) noexcept nogil
