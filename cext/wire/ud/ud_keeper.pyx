from libc.errno cimport EAGAIN, EINTR, errno
from libc.stdint cimport int64_t, uint64_t
from posix.fcntl cimport F_SETFL, O_NONBLOCK, fcntl
from posix.unistd cimport close

from cext.base.clock cimport clock_ns
from cext.base.fault cimport E_DEVICE, OK, Fault, fault_set
from cext.base.list cimport list_append, list_first, list_next, list_pop, list_remove
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport (
    atomic_add, atomic_get, atomic_set, pthread_join, pthread_mutex_init, pthread_mutex_lock,
    pthread_mutex_unlock, thread_start)
from cext.wire.ud.ud_handles cimport handles_destroy, handles_make
from cext.wire.ud.ud_state cimport (
    CHORE_PIPE, CHORE_RETIRE, OUTAGE_GID, OUTAGE_PORT, RANK_ADDRESS, RANK_CLOSING, RANK_GROWTH,
    RANK_RETRY, RESOLVERS_MAX, Chore, HandleSet, Keeper, Pair, Resolver, Route, Ud)
from cext.wire.verbs.verbs cimport (
    IBV_EVENT_CQ_ERR, IBV_EVENT_DEVICE_FATAL, IBV_EVENT_GID_CHANGE, IBV_EVENT_PORT_ACTIVE,
    IBV_EVENT_PORT_ERR, IBV_EVENT_SRQ_ERR, ibv_async_event, verbs_fault)
from cext.wire.verbs.verbs_gids cimport gid_relocate
from cext.wire.verbs.verbs_port cimport port_restart_datagram_pair

cdef extern from "<poll.h>" nogil:
    enum:
        POLLIN
    struct pollfd:
        int fd
        short events
    int poll(pollfd*, int, int)

cdef extern from "<sys/eventfd.h>" nogil:
    enum:
        EFD_CLOEXEC
        EFD_NONBLOCK
    int eventfd(unsigned int, int)
    int eventfd_read(int, uint64_t*)
    int eventfd_write(int, uint64_t)


cdef void announce(Keeper* keeper) noexcept nogil:
    atomic_set(&keeper.news, 1)
    eventfd_write(keeper.news_fd, 1)


cdef Chore* next_chore(Keeper* keeper, int first_rank, int last_rank) noexcept nogil:
    cdef void* chore = NULL
    cdef int rank
    pthread_mutex_lock(&keeper.lock)
    for rank in range(first_rank, last_rank + 1):
        if chore == NULL:
            chore = list_pop(&keeper.asked[rank])
    pthread_mutex_unlock(&keeper.lock)
    return <Chore*>chore


cdef void hand_back(Keeper* keeper, Chore* chore) noexcept nogil:
    pthread_mutex_lock(&keeper.lock)
    list_append(&keeper.finished, &chore.link, chore)
    pthread_mutex_unlock(&keeper.lock)
    announce(keeper)


cdef void do_chore(Ud* ud, Chore* chore) noexcept nogil:
    cdef Keeper* keeper = &ud.keeper
    chore.until_ns = 0
    if chore.kind == CHORE_RETIRE:
        handles_destroy(ud, <HandleSet*>chore)
    elif chore.kind == CHORE_PIPE:
        ud.do_pipe_chore(ud, chore)
    else:
        port_restart_datagram_pair(&ud.port, (<Pair*>chore).queue_pair, &keeper.fault)
    # A chore that ended the wire is never handed back, so that it cannot count as done.
    if keeper.fault.code == OK:
        list_append(&keeper.waiting, &chore.link, chore)


cdef int hand_back_due(Keeper* keeper) noexcept nogil:
    # Returns the milliseconds until another is due, or -1.
    cdef Chore* following = <Chore*>list_first(&keeper.waiting)
    cdef Chore* chore
    cdef int64_t now_ns = clock_ns()
    cdef int64_t least_ns = 0
    while following != NULL:
        chore = following
        following = <Chore*>list_next(&chore.link)
        if chore.until_ns > now_ns:
            least_ns = min(least_ns or chore.until_ns, chore.until_ns)
        else:
            list_remove(&keeper.waiting, &chore.link)
            hand_back(keeper, chore)
    return (least_ns - now_ns) // 1000000 + 1 if least_ns != 0 else -1


# ---- Resolvers

cdef void* resolve(void* argument) noexcept nogil:
    cdef Resolver* resolver = <Resolver*>argument
    resolver.route.error = handles_make(resolver)
    hand_back(&resolver.ud.keeper, &resolver.route.chore)
    atomic_set(&resolver.done, 1)
    eventfd_write(resolver.ud.keeper.work_fd, 1)
    return NULL


cdef void start_resolver(Ud* ud, Resolver* resolver) noexcept nogil:
    cdef int i
    resolver.ud = ud
    resolver.done = 0
    for i in range(ud.source_count):
        resolver.gid_indexes[i] = ud.sources[i].index
    if resolver.route.making.made == 0:
        resolver.route.making.epoch = ud.keeper.epoch
    if thread_start(&resolver.thread, "uccl-py-resolve", resolve, resolver) != 0:
        resolve(resolver)
        resolver.route = NULL


cdef void join_resolver(Resolver* resolver) noexcept nogil:
    if resolver.route != NULL:
        pthread_join(resolver.thread, NULL)
        resolver.route = NULL


cdef void tend_resolvers(Ud* ud) noexcept nogil:
    # Most are kept for first attempts, which addresses that have already failed must not hold up.
    cdef Resolver* resolver
    cdef bint more = True
    cdef int i
    for i in range(RESOLVERS_MAX):
        resolver = &ud.keeper.resolvers[i]
        if atomic_get(&resolver.done):
            join_resolver(resolver)
        if resolver.route != NULL or not more:
            continue
        resolver.route = <Route*>next_chore(
            &ud.keeper, RANK_ADDRESS, RANK_RETRY if i < RESOLVERS_MAX // 4 else RANK_ADDRESS)
        more = resolver.route != NULL
        if resolver.route != NULL:
            start_resolver(ud, resolver)


# ---- The device's events

cdef void note_outage(Keeper* keeper, int kind, bint begins) noexcept nogil:
    atomic_set(&keeper.outage, keeper.outage | kind if begins else keeper.outage & ~kind)
    announce(keeper)


cdef void follow_gids(Ud* ud) noexcept nogil:
    cdef int former = ud.sources[0].index
    if not gid_relocate(&ud.port, ud.sources, ud.source_count):
        return
    atomic_add(&ud.keeper.epoch, 1)
    if ud.sources[0].index != former:
        atomic_add(&ud.keeper.moves, 1)
        note_outage(&ud.keeper, OUTAGE_GID, ud.sources[0].index < 0)


cdef int read_events(Ud* ud, Fault* fault) noexcept nogil:
    cdef ibv_async_event event
    cdef bint gids_changed = False
    cdef int kind
    while ud.port.verbs.get_async_event(ud.port.context, &event) == 0:
        ud.port.verbs.ack_async_event(&event)
        kind = event.event_type
        if kind == IBV_EVENT_DEVICE_FATAL or kind == IBV_EVENT_CQ_ERR or kind == IBV_EVENT_SRQ_ERR:
            return fault_set(
                fault, E_DEVICE, "%s has failed or been removed; see the kernel's log",
                ud.port.name)
        if ud.hear != NULL:
            ud.hear(ud, &event)
        if event.element.port_num != ud.port.number:
            continue
        if kind == IBV_EVENT_GID_CHANGE:
            gids_changed = True
        elif kind == IBV_EVENT_PORT_ERR:
            log_write(LOG_WARN, "%s:%d went down; waiting for it", ud.port.name, ud.port.number)
            note_outage(&ud.keeper, OUTAGE_PORT, True)
        elif kind == IBV_EVENT_PORT_ACTIVE:
            log_write(LOG_WARN, "%s:%d is up again", ud.port.name, ud.port.number)
            note_outage(&ud.keeper, OUTAGE_PORT, False)
    if errno != EAGAIN and errno != EINTR:
        return verbs_fault(fault, ud.port.name, "read the device's events", errno)
    if gids_changed:
        follow_gids(ud)
    return OK


# ---- The keeper's thread

cdef void sleep(Ud* ud, int milliseconds) noexcept nogil:
    cdef pollfd watched[2]
    cdef uint64_t count
    watched[0].fd = ud.keeper.work_fd
    watched[1].fd = ud.port.context.async_fd
    watched[0].events = watched[1].events = POLLIN
    poll(watched, 2, milliseconds)
    eventfd_read(ud.keeper.work_fd, &count)


cdef void* keep(void* argument) noexcept nogil:
    cdef Ud* ud = <Ud*>argument
    cdef Keeper* keeper = &ud.keeper
    cdef Chore* chore
    cdef int milliseconds
    while keeper.fault.code == OK and read_events(ud, &keeper.fault) == OK:
        if atomic_get(&keeper.stopping):
            return NULL
        tend_resolvers(ud)
        milliseconds = hand_back_due(keeper)
        chore = next_chore(keeper, RANK_CLOSING, RANK_GROWTH)
        if chore == NULL:
            sleep(ud, milliseconds)
        else:
            do_chore(ud, chore)
    atomic_set(&keeper.dead, 1)
    announce(keeper)
    return NULL


cdef public int keeper_start(Ud* ud, Fault* fault) noexcept nogil:
    cdef Keeper* keeper = &ud.keeper
    cdef int error
    keeper.epoch = 1
    pthread_mutex_init(&keeper.lock, NULL)
    keeper.work_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
    keeper.news_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
    if (keeper.work_fd < 0 or keeper.news_fd < 0
            or fcntl(ud.port.context.async_fd, F_SETFL, O_NONBLOCK) != 0):
        return verbs_fault(fault, ud.port.name, "open an event descriptor", errno)
    error = thread_start(&keeper.thread, "uccl-py-verbs", keep, ud)
    if error != 0:
        return verbs_fault(fault, ud.port.name, "start a thread", error)
    keeper.started = True
    return OK


cdef public void keeper_stop(Ud* ud) noexcept nogil:
    cdef Keeper* keeper = &ud.keeper
    cdef int i
    if keeper.started:
        atomic_set(&keeper.stopping, 1)
        eventfd_write(keeper.work_fd, 1)
        pthread_join(keeper.thread, NULL)
        keeper.started = False
    for i in range(RESOLVERS_MAX):
        join_resolver(&keeper.resolvers[i])
    if keeper.work_fd >= 0:
        close(keeper.work_fd)
    if keeper.news_fd >= 0:
        close(keeper.news_fd)
    keeper.work_fd = keeper.news_fd = -1


cdef public void keeper_ask(Ud* ud, Chore* chore, int rank) noexcept nogil:
    cdef Keeper* keeper = &ud.keeper
    chore.pending = True
    pthread_mutex_lock(&keeper.lock)
    list_append(&keeper.asked[rank], &chore.link, chore)
    pthread_mutex_unlock(&keeper.lock)
    eventfd_write(keeper.work_fd, 1)


cdef public Chore* keeper_collect(Ud* ud) noexcept nogil:
    cdef Keeper* keeper = &ud.keeper
    cdef Chore* chore
    if not atomic_get(&keeper.news):
        return NULL
    pthread_mutex_lock(&keeper.lock)
    chore = <Chore*>list_pop(&keeper.finished)
    if chore == NULL:
        atomic_set(&keeper.news, 0)
    else:
        chore.pending = False
    pthread_mutex_unlock(&keeper.lock)
    return chore


cdef public void keeper_rearm(Ud* ud) noexcept nogil:
    cdef uint64_t count
    eventfd_read(ud.keeper.news_fd, &count)
