from libc.errno cimport EAGAIN, EINTR, errno
from libc.stdint cimport uint64_t
from posix.fcntl cimport F_SETFL, O_NONBLOCK, fcntl
from posix.unistd cimport close

from cext.base.check cimport check
from cext.base.clock cimport clock_ns
from cext.base.fault cimport E_DEVICE, OK, fault_set
from cext.base.list cimport list_append, list_first, list_next, list_pop, list_remove
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport (
    atomic_add, atomic_set, pthread_join, pthread_mutex_init, pthread_mutex_lock,
    pthread_mutex_unlock, thread_start)
from cext.wire.sockets cimport (
    EFD_CLOEXEC, EFD_NONBLOCK, POLLIN, eventfd, eventfd_read, eventfd_write, poll, pollfd)
from cext.wire.verbs.verbs cimport (
    IBV_EVENT_CQ_ERR, IBV_EVENT_DEVICE_FATAL, IBV_EVENT_GID_CHANGE, IBV_EVENT_PORT_ACTIVE,
    IBV_EVENT_PORT_ERR, IBV_EVENT_SRQ_ERR, verbs_fault)
from cext.wire.verbs.verbs_gids cimport gid_update_indexes

cdef enum:
    # Only so many resolver threads take work that is likely to fail, and so many take work that no
    # traffic waits for. So neither kind can hold up what is more urgent.
    RETRY_RESOLVERS = RESOLVERS_MAX // 4
    GENERAL_RESOLVERS = RESOLVERS_MAX // 2


cdef void signal_data_path(ControlThread* control) noexcept nogil:
    atomic_set(&control.has_news, 1)
    eventfd_write(control.news_fd, 1)


cdef WorkItem* take_item(
    ControlThread* control, int first_priority, int last_priority,
) noexcept nogil:
    cdef void* item = NULL
    cdef int priority
    pthread_mutex_lock(&control.lock)
    for priority in range(first_priority, last_priority + 1):
        if item == NULL:
            item = list_pop(&control.submitted[priority])
    pthread_mutex_unlock(&control.lock)
    return <WorkItem*>item


cdef void finish_item(ControlThread* control, WorkItem* item) noexcept nogil:
    pthread_mutex_lock(&control.lock)
    list_append(&control.finished, &item.node, item)
    pthread_mutex_unlock(&control.lock)
    signal_data_path(control)


cdef void prepare_item(WorkItem* item) noexcept nogil:
    item.not_before_ns = 0
    if item.prepare != NULL:
        item.prepare(item)


cdef void run_item(ControlThread* control, WorkItem* item) noexcept nogil:
    prepare_item(item)
    item.run(item)
    # An item that ended the wire never completes, so that its work cannot count as done.
    if control.fault.code == OK:
        list_append(&control.delayed, &item.node, item)


cdef int finish_due_items(ControlThread* control) noexcept nogil:
    # Returns the milliseconds until the next delayed item is due, or -1 if there is none.
    cdef WorkItem* following = <WorkItem*>list_first(&control.delayed)
    cdef WorkItem* item
    cdef int64_t now_ns = clock_ns()
    cdef int64_t next_ns = 0
    while following != NULL:
        item = following
        following = <WorkItem*>list_next(&item.node)
        if item.not_before_ns > now_ns:
            next_ns = min(next_ns or item.not_before_ns, item.not_before_ns)
        else:
            list_remove(&control.delayed, &item.node)
            finish_item(control, item)
    return (next_ns - now_ns) // 1000000 + 1 if next_ns != 0 else -1


# ---- Resolver threads

cdef void* resolver_main(void* argument) noexcept nogil:
    cdef Resolver* resolver = <Resolver*>argument
    resolver.item.run(resolver.item)
    finish_item(resolver.control, resolver.item)
    atomic_set(&resolver.done, 1)
    eventfd_write(resolver.control.work_fd, 1)
    return NULL


cdef void start_resolver(ControlThread* control, Resolver* resolver) noexcept nogil:
    resolver.control = control
    resolver.done = 0
    prepare_item(resolver.item)
    if thread_start(&resolver.thread, "uccl-py-resolve", resolver_main, resolver) != 0:
        resolver_main(resolver)
        resolver.item = NULL


cdef void join_resolver(Resolver* resolver) noexcept nogil:
    if resolver.item != NULL:
        pthread_join(resolver.thread, NULL)
        resolver.item = NULL


cdef void schedule_resolvers(ControlThread* control) noexcept nogil:
    # Joins the threads that are done, and starts one for each waiting item while there is room.
    cdef Resolver* resolver
    cdef bint more = True
    cdef int i
    for i in range(RESOLVERS_MAX):
        resolver = &control.resolvers[i]
        if atomic_get(&resolver.done):
            join_resolver(resolver)
        if resolver.item != NULL or not more:
            continue
        resolver.item = take_item(
            control, PRIORITY_FIRST_AH,
            PRIORITY_RETRY_AH if i < RETRY_RESOLVERS
            else PRIORITY_MORE_CONNECTS if i < GENERAL_RESOLVERS else PRIORITY_FIRST_CONNECT)
        more = resolver.item != NULL
        if more:
            start_resolver(control, resolver)


# ---- Asynchronous events

cdef void set_outage(ControlThread* control, int kind, bint begins) noexcept nogil:
    atomic_set(&control.outage, control.outage | kind if begins else control.outage & ~kind)
    signal_data_path(control)


cdef void on_gid_change(ControlThread* control) noexcept nogil:
    cdef int former = control.sources[0].index
    if not gid_update_indexes(control.port, control.sources, control.source_count):
        return
    atomic_add(&control.gid_epoch, 1)
    if control.sources[0].index != former:
        atomic_add(&control.address_moves, 1)
        set_outage(control, OUTAGE_GID, control.sources[0].index < 0)


cdef int read_async_events(ControlThread* control, Fault* fault) noexcept nogil:
    cdef const Port* port = control.port
    cdef ibv_async_event event
    cdef bint gids_changed = False
    cdef int kind
    while port.verbs.get_async_event(port.context, &event) == 0:
        port.verbs.ack_async_event(&event)
        kind = event.event_type
        if kind == IBV_EVENT_DEVICE_FATAL or kind == IBV_EVENT_CQ_ERR or kind == IBV_EVENT_SRQ_ERR:
            return fault_set(
                fault, E_DEVICE, "%s has failed or been removed; see the kernel's log", port.name)
        if control.on_async_event != NULL:
            control.on_async_event(control.event_context, &event)
        if event.element.port_num != port.number:
            continue
        if kind == IBV_EVENT_GID_CHANGE:
            gids_changed = True
        elif kind == IBV_EVENT_PORT_ERR:
            log_write(LOG_WARN, "%s:%d went down; waiting for it", port.name, port.number)
            set_outage(control, OUTAGE_PORT, True)
        elif kind == IBV_EVENT_PORT_ACTIVE:
            log_write(LOG_WARN, "%s:%d is up again", port.name, port.number)
            set_outage(control, OUTAGE_PORT, False)
    if errno != EAGAIN and errno != EINTR:
        return verbs_fault(fault, port.name, "read the device's events", errno)
    if gids_changed:
        on_gid_change(control)
    return OK


# ---- The control thread

cdef void wait_for_work(ControlThread* control, int timeout_ms) noexcept nogil:
    cdef pollfd fds[2]
    cdef uint64_t count
    fds[0].fd = control.work_fd
    fds[1].fd = control.port.context.async_fd
    fds[0].events = fds[1].events = POLLIN
    poll(fds, 2, timeout_ms)
    eventfd_read(control.work_fd, &count)


cdef void* control_main(void* argument) noexcept nogil:
    cdef ControlThread* control = <ControlThread*>argument
    cdef WorkItem* item
    cdef int timeout_ms
    while control.fault.code == OK and read_async_events(control, &control.fault) == OK:
        if atomic_get(&control.stopping):
            return NULL
        schedule_resolvers(control)
        timeout_ms = finish_due_items(control)
        item = take_item(control, PRIORITY_SHARED, PRIORITY_BACKGROUND)
        if item == NULL:
            wait_for_work(control, timeout_ms)
        else:
            run_item(control, item)
    atomic_set(&control.dead, 1)
    signal_data_path(control)
    return NULL


cdef public void control_thread_init(ControlThread* control, const Port* port) noexcept nogil:
    control.port = port
    control.gid_epoch = 1
    control.work_fd = control.news_fd = -1
    pthread_mutex_init(&control.lock, NULL)


cdef public int control_thread_start(ControlThread* control, Fault* fault) noexcept nogil:
    control.work_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
    control.news_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
    if (control.work_fd < 0 or control.news_fd < 0
            or fcntl(control.port.context.async_fd, F_SETFL, O_NONBLOCK) != 0):
        return verbs_fault(fault, control.port.name, "open an event descriptor", errno)
    cdef int error = thread_start(&control.thread, "uccl-py-verbs", control_main, control)
    if error != 0:
        return verbs_fault(fault, control.port.name, "start a thread", error)
    control.started = True
    return OK


cdef public void control_thread_stop(ControlThread* control) noexcept nogil:
    cdef int i
    if control.started:
        atomic_set(&control.stopping, 1)
        eventfd_write(control.work_fd, 1)
        pthread_join(control.thread, NULL)
        control.started = False
    for i in range(RESOLVERS_MAX):
        join_resolver(&control.resolvers[i])
    if control.work_fd >= 0:
        close(control.work_fd)
    if control.news_fd >= 0:
        close(control.news_fd)
    control.work_fd = control.news_fd = -1


cdef public void control_thread_submit(
    ControlThread* control, WorkItem* item, int priority,
) noexcept nogil:
    check(not item.pending, "a work item completes before it is submitted again")
    item.pending = True
    pthread_mutex_lock(&control.lock)
    list_append(&control.submitted[priority], &item.node, item)
    pthread_mutex_unlock(&control.lock)
    eventfd_write(control.work_fd, 1)


cdef public int control_thread_poll(
    ControlThread* control, Core* core, Fault* fault,
) noexcept nogil:
    cdef WorkItem* item
    cdef int count = 0
    while atomic_get(&control.has_news):
        pthread_mutex_lock(&control.lock)
        item = <WorkItem*>list_pop(&control.finished)
        if item == NULL:
            atomic_set(&control.has_news, 0)
        pthread_mutex_unlock(&control.lock)
        if item == NULL:
            break
        item.pending = False
        if item.complete(item, core, fault) != OK:
            return -1
        count += 1
    return count


cdef public void control_thread_arm(ControlThread* control) noexcept nogil:
    cdef uint64_t count
    eventfd_read(control.news_fd, &count)
