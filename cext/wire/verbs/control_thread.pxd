# The control thread makes the verbs calls that can block, so that the data path never does. It also
# reads the device's asynchronous events, and so tracks the port's state and its source GIDs.
#
# The data path is whichever thread holds the engine's lock. It submits a work item, and leaves the
# object that holds the item alone until the item's `complete` is called. Resolving an address that
# does not reply takes a second, so that work goes to short-lived resolver threads. On RoCE it is
# part of making an AH, and of connecting an RC QP.

from libc.stdint cimport int64_t

from cext.base.fault cimport Fault
from cext.base.list cimport List, ListNode
from cext.base.threads cimport atomic_get, pthread_mutex_t, pthread_t
from cext.core.api cimport Core
from cext.core.packet cimport PATHS_MAX
from cext.wire.verbs.verbs cimport ibv_async_event
from cext.wire.verbs.verbs_gids cimport Gid
from cext.wire.verbs.verbs_port cimport Port

cdef enum:
    # The control thread runs items of these priorities itself, lowest number first.
    PRIORITY_SHARED = 0         # it serves all peers, so it must not queue behind thousands of QPs
    PRIORITY_DESTROY = 1        # a caller may be waiting to have its memory back
    PRIORITY_FIRST_PIPE = 2     # one peer's traffic waits for it
    PRIORITY_BACKGROUND = 3     # no traffic waits for it
    # Resolver threads run items of these priorities.
    PRIORITY_FIRST_AH = 4       # packets wait for it
    PRIORITY_FIRST_CONNECT = 5  # one peer's chunks wait for it
    PRIORITY_MORE_AHS = 6
    PRIORITY_MORE_CONNECTS = 7
    PRIORITY_RETRY_AH = 8       # it is likely to fail
    WORK_PRIORITIES = 9

cdef enum:
    RESOLVERS_MAX = 32          # threads; so many dead addresses can be waited for at once

cdef enum:
    OUTAGE_PORT = 1             # the port is down
    OUTAGE_GID = 2              # the port has lost its address

cdef struct WorkItem:
    # An object that holds one has it as its first member, so that the functions can cast.
    ListNode node
    void* context               # for the functions below
    # Called on the control thread, just before the item runs. May be NULL.
    void (*prepare)(WorkItem* item) noexcept nogil
    # Does the work. On the control thread, it may end the wire by setting ControlThread.fault.
    void (*run)(WorkItem* item) noexcept nogil
    # Takes the result, on the data path. Returns OK, or a fault that ends the wire.
    int (*complete)(WorkItem* item, Core* core, Fault* fault) noexcept nogil
    bint pending                # submitted and not yet completed; only the data path uses this
    int64_t not_before_ns       # `run` may set this to delay the completion

cdef struct Resolver:
    pthread_t thread
    ControlThread* control
    WorkItem* item              # NULL while there is no thread
    int64_t done                # atomic

cdef struct ControlThread:
    # The owner sets these before the start. Afterwards only the control thread uses a GID's index.
    const Port* port
    Gid sources[PATHS_MAX]      # the GIDs that packets leave from; the first is the wire's address
    int source_count
    # Unless it is NULL, this is called on the control thread for each event that is not fatal.
    void (*on_async_event)(void* context, const ibv_async_event* event) noexcept nogil
    void* event_context

    # Atomics that the data path reads
    int64_t has_news            # `finished` may not be empty
    int64_t gid_epoch           # starts at 1, and grows whenever a source GID changes its index
    int64_t address_moves       # how often the first source GID has changed its index
    int64_t outage              # OUTAGE_ bits
    int64_t dead                # the thread has ended because of `fault`
    Fault fault

    pthread_t thread
    bint started
    int64_t stopping            # atomic
    int work_fd                 # the eventfd that wakes the control thread
    int news_fd                 # the eventfd that wakes the data path
    List delayed                # items that have run, and wait for their not_before_ns
    Resolver resolvers[RESOLVERS_MAX]

    pthread_mutex_t lock        # guards only these lists, so it is never held for long
    List submitted[WORK_PRIORITIES]
    List finished

# Prepares a zeroed `control`, so that it can be stopped whether or not it is ever started.
cdef extern void control_thread_init(ControlThread* control, const Port* port) noexcept nogil
cdef extern int control_thread_start(ControlThread* control, Fault* fault) noexcept nogil
# Waits for the items that are running, and drops the rest. Stopping twice is harmless.
cdef extern void control_thread_stop(ControlThread* control) noexcept nogil
cdef extern void control_thread_submit(
    ControlThread* control, WorkItem* item, int priority) noexcept nogil
# Calls `complete` for each item that has finished. Returns how many, or -1 if one of them failed.
cdef extern int control_thread_poll(ControlThread* control, Core* core, Fault* fault) noexcept nogil
# Makes `news_fd` unreadable until there is more news. The caller must poll again before it sleeps.
cdef extern void control_thread_arm(ControlThread* control) noexcept nogil


cdef inline bint in_outage(const ControlThread* control) noexcept nogil:
    return atomic_get(&control.outage) != 0
