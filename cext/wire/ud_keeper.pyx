from libc.errno cimport EADDRNOTAVAIL, EAGAIN, EINTR, EINVAL, errno
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy, memset
from posix.fcntl cimport F_SETFL, O_NONBLOCK, fcntl
from posix.unistd cimport close

from cext.core.fault cimport E_DEVICE, OK, Fault, fault_set
from cext.core.links cimport list_append, list_pop
from cext.core.packet cimport Address
from cext.core.piping cimport LABEL_MAX
from cext.system.log cimport LOG_WARN, log_write
from cext.system.threads cimport (
    atomic_add, atomic_get, atomic_set, pthread_join, pthread_mutex_init, pthread_mutex_lock,
    pthread_mutex_unlock, thread_start)
from cext.wire.ud_state cimport (
    CHORE_PIPE, CHORE_RESOLVE, OUTAGE_GID, OUTAGE_PORT, RANKS, Chore, Keeper, Pair, Route, Ud)
from cext.wire.verbs cimport (
    IBV_EVENT_CQ_ERR, IBV_EVENT_DEVICE_FATAL, IBV_EVENT_GID_CHANGE, IBV_EVENT_PORT_ACTIVE,
    IBV_EVENT_PORT_ERR, IBV_EVENT_SRQ_ERR, IBV_QPF_GRH_REQUIRED, ibv_ah, ibv_ah_attr,
    ibv_async_event, verbs_fault)
from cext.wire.verbs_gids cimport gid_relocate
from cext.wire.verbs_port cimport port_restart_datagram_pair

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


cdef public void keeper_address(
    const Ud* ud, const Address* address, int gid_index, int traffic_class, uint32_t label,
    ibv_ah_attr* attributes,
) noexcept nogil:
    memset(attributes, 0, sizeof(ibv_ah_attr))
    attributes.port_num = ud.port.number
    attributes.sl = ud.service_level
    attributes.dlid = address.lid
    attributes.is_global = (
        ud.port.is_ethernet or ud.port.attributes.flags & IBV_QPF_GRH_REQUIRED != 0)
    memcpy(attributes.grh.dgid.raw, address.ip, 16)
    attributes.grh.sgid_index = gid_index
    attributes.grh.hop_limit = 255
    attributes.grh.traffic_class = traffic_class
    attributes.grh.flow_label = label


cdef ibv_ah* create_handle(Ud* ud, const Route* route, int index) noexcept nogil:
    cdef int handle = index % ud.handles
    cdef int source = ud.sources[handle % ud.source_count].index
    cdef ibv_ah_attr attributes
    # Engines that share a NIC start from different labels, so that they do not share paths too.
    keeper_address(
        ud, &route.address, source if source >= 0 else ud.sources[0].index,
        ud.data_class if index < ud.control_handles else ud.control_class,
        1 + (ud.wire.config.address.port * 67 + handle) % LABEL_MAX, &attributes)
    return ud.port.verbs.create_ah(ud.port.domain, &attributes)


cdef public void route_destroy_handles(Ud* ud, Route* route) noexcept nogil:
    cdef int index
    route.epoch = 0
    for index in range(ud.control_handles + ud.handles):
        if route.handles[index] != NULL:
            ud.port.verbs.destroy_ah(route.handles[index])
            route.handles[index] = NULL


cdef int resolve(Ud* ud, Route* route) noexcept nogil:
    cdef int index, error
    route_destroy_handles(ud, route)
    if ud.sources[0].index < 0:
        return EADDRNOTAVAIL
    for index in range(ud.control_handles + ud.handles):
        route.handles[index] = create_handle(ud, route, index)
        if route.handles[index] == NULL:
            error = errno or EINVAL     # some providers fail without setting it
            route_destroy_handles(ud, route)
            return error
    route.epoch = atomic_get(&ud.keeper.epoch)
    return 0


cdef void announce(Keeper* keeper) noexcept nogil:
    atomic_set(&keeper.news, 1)
    eventfd_write(keeper.news_fd, 1)


cdef int do_chore(Ud* ud, Chore* chore, Fault* fault) noexcept nogil:
    cdef Keeper* keeper = &ud.keeper
    if chore.kind == CHORE_RESOLVE:
        (<Route*>chore).error = resolve(ud, <Route*>chore)
    elif chore.kind == CHORE_PIPE:
        ud.do_pipe_chore(ud, chore)
    elif port_restart_datagram_pair(&ud.port, (<Pair*>chore).queue_pair, fault) != OK:
        return fault.code
    pthread_mutex_lock(&keeper.lock)
    list_append(&keeper.finished, &chore.link, chore)
    pthread_mutex_unlock(&keeper.lock)
    announce(keeper)
    return OK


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


cdef public void keeper_await_event(Ud* ud, int milliseconds) noexcept nogil:
    cdef pollfd watched
    watched.fd = ud.port.context.async_fd
    watched.events = POLLIN
    poll(&watched, 1, milliseconds)
    read_events(ud, &ud.keeper.fault)


cdef Chore* next_chore(Keeper* keeper) noexcept nogil:
    cdef void* chore = NULL
    cdef int rank
    pthread_mutex_lock(&keeper.lock)
    for rank in range(RANKS):
        if chore == NULL:
            chore = list_pop(&keeper.asked[rank])
    pthread_mutex_unlock(&keeper.lock)
    return <Chore*>chore


cdef void sleep(Ud* ud) noexcept nogil:
    cdef pollfd watched[2]
    cdef uint64_t count
    watched[0].fd = ud.keeper.work_fd
    watched[1].fd = ud.port.context.async_fd
    watched[0].events = watched[1].events = POLLIN
    poll(watched, 2, -1)
    eventfd_read(ud.keeper.work_fd, &count)


cdef void* keep(void* argument) noexcept nogil:
    cdef Ud* ud = <Ud*>argument
    cdef Keeper* keeper = &ud.keeper
    cdef Chore* chore
    while keeper.fault.code == OK and read_events(ud, &keeper.fault) == OK:
        if atomic_get(&keeper.stopping):
            return NULL
        chore = next_chore(keeper)
        if chore == NULL:
            sleep(ud)
        elif do_chore(ud, chore, &keeper.fault) != OK:
            break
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
    if keeper.started:
        atomic_set(&keeper.stopping, 1)
        eventfd_write(keeper.work_fd, 1)
        pthread_join(keeper.thread, NULL)
        keeper.started = False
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
