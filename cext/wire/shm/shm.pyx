from libc.errno cimport (
    EAGAIN, ECONNABORTED, ECONNREFUSED, ECONNRESET, EINTR, EMFILE, EPIPE, errno)
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset, strcspn, strerror, strncmp
from posix.resource cimport RLIMIT_NOFILE, getrlimit, rlimit
from posix.uio cimport iovec
from posix.unistd cimport close, geteuid

from cext.base.affinity cimport CPU_WORDS, CpuSet
from cext.base.bits cimport count_bits
from cext.base.list cimport ListNode, list_append, list_first, list_next, list_remove
from cext.base.log cimport LOG_INFO, LOG_WARN, log_write
from cext.base.threads cimport atomic_fence, atomic_get, atomic_set, atomic_swap
from cext.core.mailbox_api cimport (
    MailboxEnds, Newcomer, core_has_mail, core_mailbox_hung_up, core_next_newcomer,
    core_open_mailbox)
from cext.core.packet cimport NAME_BYTES
from cext.core.stats cimport CoreStats, core_stats
from cext.wire.shm.shm_region cimport (
    Region, region_close, region_create, region_join, region_loop_back, region_open, region_pull)
from cext.wire.sockets cimport (
    AF_UNIX, CMSG_DATA, CMSG_FIRSTHDR, CMSG_LEN, EPOLL_CLOEXEC, EPOLL_CTL_ADD,
    EPOLL_CTL_DEL, EPOLLIN, MSG_CMSG_CLOEXEC, MSG_CTRUNC, MSG_NOSIGNAL, SCM_RIGHTS, SO_PEERCRED,
    SOCK_CLOEXEC, SOCK_NONBLOCK, SOCK_SEQPACKET, SOL_SOCKET, accept4, bind, cmsghdr, connect,
    epoll_create1, epoll_ctl, epoll_event, epoll_wait, getsockopt, listen, msghdr, recv, recvmsg,
    send, sendmsg, sockaddr, sockaddr_un, socket, socklen_t, ucred)

cdef enum:
    LOCALS_MAX = 256            # each is looked at in every pass
    FILES_SHARE = 4             # and they take at most one in this many of the process's files
    # Writing to a line that the reader still has in its own cache is slow, so a smaller FIFO takes
    # up to twice as long. But a host with many ranks must not need gigabytes.
    FIFO_BYTES = 1 << 20
    SMALL_FIFO_BYTES = 128 << 10
    LARGE_FIFOS_MAX = 16
    LOOK_NS = 1000000           # between looks at the sockets, unless a sleep ended for them
    EXPECTING_LOOK_NS = 20000
    EXPECTING_NS = 10000000
    EVENTS_MAX = 32
    SOCKET_TYPE = SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC

cdef enum:
    OFFERED = 1     # we have offered a region, and wait for a byte that accepts it
    ACCEPTED = 2    # we wait for the offer
    OPEN = 3        # the core has the mailbox
    LOOPED = 4      # the accepting end of an engine's connection to itself

cdef struct Local:
    ListNode node
    Shm* shm
    int fd                  # -1 once the peer has hung up
    int state
    uint64_t session
    Region region
    char name[NAME_BYTES]

cdef struct Offer:
    uint64_t session        # the id that the accepting engine gave it, which only its peer knows
    uint64_t engine
    char name[NAME_BYTES]

cdef struct OfferMessage:
    Offer offer
    iovec part
    msghdr header
    uint64_t ancillary[4]   # holds one descriptor


cdef void warn(Shm* shm, const char* peer, const char* why, int error) noexcept nogil:
    if not shm.warned and not shm.core.closing.code:
        shm.warned = True
        log_write(
            LOG_WARN, "%s shares no memory with %s, and uses the network, because %s%s%s",
            shm.core.config.name, peer, why, <const char*>": " if error else <const char*>"",
            <const char*>strerror(error) if error else <const char*>"")


cdef socklen_t address_of(uint64_t engine, sockaddr_un* address) noexcept nogil:
    # Anybody can list these names, and the whole id admits packets, so it is folded as in reports.
    memset(address, 0, sizeof(sockaddr_un))
    address.sun_family = AF_UNIX
    return 1 + sizeof(address.sun_family) + snprintf(
        &address.sun_path[1], sizeof(address.sun_path) - 1, "uccl-py-%08x",
        <uint32_t>(engine ^ engine >> 32))


cdef bint watch(Shm* shm, int fd, Local* local) noexcept nogil:
    cdef epoll_event event
    event.events = EPOLLIN
    event.data.ptr = local
    return epoll_ctl(shm.fd, EPOLL_CTL_ADD, fd, &event) == 0


cdef void close_socket(Shm* shm, int* fd) noexcept nogil:
    # Closing alone would leave it watched if a forked child has it too.
    if fd[0] >= 0:
        epoll_ctl(shm.fd, EPOLL_CTL_DEL, fd[0], NULL)
        close(fd[0])
        fd[0] = -1


# ---- Connections

cdef void count_cpus(Shm* shm) noexcept nogil:
    cdef const Local* local = <const Local*>list_first(&shm.locals)
    cdef CpuSet cpus
    cdef int i, spare = -1
    memset(&cpus, 0, sizeof(cpus))
    while local != NULL:
        if local.state == OPEN and local.region.own != local.region.peer:
            spare -= 1
            for i in range(CPU_WORDS):
                cpus.words[i] |= local.region.own.cpus.words[i] | local.region.peer.cpus.words[i]
        local = <const Local*>list_next(&local.node)
    shm.crowded = spare < -1
    for i in range(CPU_WORDS):
        spare += count_bits(cpus.words[i])
    shm.crowded &= spare < 0


cdef Local* add_local(Shm* shm, int fd, int state, const char* name) noexcept nogil:
    # Takes over the socket, even if it fails.
    cdef ucred peer
    cdef socklen_t size = sizeof(peer)
    cdef Local* local = NULL
    if getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 or peer.uid != geteuid():
        warn(shm, name, "that process is another user's", 0)
    elif shm.count == shm.limit:
        warn(shm, name, "it has as many such peers as it may; see `ulimit -n`", 0)
    else:
        local = <Local*>calloc(1, sizeof(Local))
        if local != NULL and watch(shm, fd, local):
            local.shm, local.fd, local.state, local.region.peer_pid = shm, fd, state, peer.pid
            snprintf(local.name, NAME_BYTES, "%s", name)
            list_append(&shm.locals, &local.node, local)
            shm.count += 1
            return local
        warn(shm, name, "it cannot watch a socket", errno)
    free(local)
    close(fd)
    return NULL


cdef void remove_local(void* owner) noexcept nogil:
    cdef Local* local = <Local*>owner
    cdef Shm* shm = local.shm
    list_remove(&shm.locals, &local.node)
    shm.count -= 1
    close_socket(shm, &local.fd)
    region_close(&local.region)
    free(local)
    count_cpus(shm)


cdef bint ring(const Local* local) noexcept nogil:
    return send(local.fd, <const char*>"", 1, MSG_NOSIGNAL) == 1


cdef void wake(void* owner) noexcept nogil:
    cdef Local* local = <Local*>owner
    atomic_fence()
    if atomic_get(&local.region.peer.asleep) and atomic_swap(&local.region.peer.asleep, False):
        ring(local)


cdef bint pull(void* owner, char* target, uint64_t address, size_t length) noexcept nogil:
    return region_pull(&(<Local*>owner).region, target, address, length)


cdef bint open_mailbox(Shm* shm, Local* local) noexcept nogil:
    cdef MailboxEnds ends
    cdef bint can_pull = region_open(&local.region, &ends)
    ends.owner, ends.pull, ends.wake, ends.close = local, pull, wake, remove_local
    if not core_open_mailbox(shm.core, local.session, &ends):
        return False
    local.state = OPEN
    count_cpus(shm)
    if not can_pull and not shm.told_of_copies:
        shm.told_of_copies = True
        log_write(
            LOG_INFO, "%s may not read the memory of %s, so large messages take a second copy",
            shm.core.config.name, local.name)
    return True


# ---- Offers

cdef cmsghdr* prepare(OfferMessage* message) noexcept nogil:
    memset(message, 0, sizeof(OfferMessage))
    message.part.iov_base, message.part.iov_len = &message.offer, sizeof(Offer)
    message.header.msg_iov, message.header.msg_iovlen = &message.part, 1
    message.header.msg_control = message.ancillary
    message.header.msg_controllen = CMSG_LEN(sizeof(int))
    return CMSG_FIRSTHDR(&message.header)


cdef bint send_offer(Shm* shm, Local* local, uint64_t remote_session) noexcept nogil:
    cdef OfferMessage message
    cdef cmsghdr* rights = prepare(&message)
    cdef int fd = region_create(
        &local.region, FIFO_BYTES if shm.count <= LARGE_FIFOS_MAX else SMALL_FIFO_BYTES)
    if fd < 0:
        warn(shm, local.name, "the memory cannot be made", errno)
        return False
    message.offer.session, message.offer.engine = remote_session, shm.engine
    memcpy(message.offer.name, shm.core.config.name, NAME_BYTES)
    rights.cmsg_len = CMSG_LEN(sizeof(fd))
    rights.cmsg_level, rights.cmsg_type = SOL_SOCKET, SCM_RIGHTS
    memcpy(CMSG_DATA(rights), &fd, sizeof(fd))
    cdef bint sent = sendmsg(local.fd, &message.header, MSG_NOSIGNAL) >= 0
    if not sent and errno not in (EPIPE, ECONNRESET):   # then it has gone, or logs why
        warn(shm, local.name, "the memory cannot be passed to it", errno)
    close(fd)
    return sent


cdef void offer(Shm* shm, const Newcomer* peer) noexcept nogil:
    cdef sockaddr_un address
    cdef socklen_t size = address_of(peer.engine, &address)
    cdef const char* own = shm.core.config.name
    cdef int fd = socket(AF_UNIX, SOCKET_TYPE, 0)
    cdef Local* local
    if fd >= 0 and connect(fd, <sockaddr*>&address, size) == 0:
        local = add_local(shm, fd, OFFERED, peer.name)
        if local == NULL:
            return
        local.session = peer.session
        if not send_offer(shm, local, peer.remote_session):
            remove_local(local)
        elif peer.engine == shm.engine:
            region_loop_back(&local.region)
        return
    # Most peers are on other hosts, which is worth no word.
    if errno != ECONNREFUSED:
        warn(shm, peer.name, "it cannot connect a Unix socket", errno)
    elif strncmp(own, peer.name, strcspn(own, "/") + 1) == 0:
        warn(shm, peer.name, "it is in another network namespace, or has that turned off", 0)
    if fd >= 0:
        close(fd)


cdef bint take_offer(Shm* shm, Local* local) noexcept nogil:
    # False if the connection is of no use.
    cdef OfferMessage message
    cdef cmsghdr* rights = prepare(&message)
    cdef ssize_t length = recvmsg(local.fd, &message.header, MSG_CMSG_CLOEXEC)
    cdef int fd = -1
    if length <= 0:
        return length < 0 and errno in (EAGAIN, EINTR)
    if rights.cmsg_type == SCM_RIGHTS and rights.cmsg_len == CMSG_LEN(sizeof(fd)):
        memcpy(&fd, CMSG_DATA(rights), sizeof(fd))
    snprintf(local.name, NAME_BYTES, "%.*s", NAME_BYTES - 1, message.offer.name)
    local.session = message.offer.session
    if fd < 0:
        if message.header.msg_flags & MSG_CTRUNC:
            warn(shm, local.name, "it cannot take the memory", EMFILE)
        return False
    if message.offer.engine == shm.engine:
        local.state = LOOPED
    elif region_join(&local.region, fd) != 0:
        warn(shm, local.name, "it cannot map the memory", errno)
    else:
        open_mailbox(shm, local)
    close(fd)
    if local.state != ACCEPTED:
        ring(local)
    return local.state != ACCEPTED


cdef void accept_all(Shm* shm) noexcept nogil:
    cdef Local* local
    cdef int fd, _
    for _ in range(EVENTS_MAX):
        fd = accept4(shm.listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)
        if fd < 0:
            if errno not in (EAGAIN, EINTR, ECONNABORTED):      # it would stay readable
                warn(shm, "new peers", "it cannot accept a Unix socket", errno)
                close_socket(shm, &shm.listener)
            return
        local = add_local(shm, fd, ACCEPTED, "a new peer")
        if local != NULL and not take_offer(shm, local):
            remove_local(local)


cdef bint serve(Shm* shm, Local* local) noexcept nogil:
    # False if the connection is of no use.
    cdef char byte
    if local.state == ACCEPTED:
        return take_offer(shm, local)
    cdef ssize_t length = recv(local.fd, &byte, 1, 0)
    if length > 0:
        return local.state != OFFERED or open_mailbox(shm, local)
    if length < 0 and errno in (EAGAIN, EINTR):
        return True
    if local.state == OPEN:     # what it wrote is still to be read
        close_socket(shm, &local.fd)
        core_mailbox_hung_up(shm.core, local.session)
    return local.state == OPEN


# ---- The interface

cdef public Shm* shm_start(Core* core) noexcept nogil:
    cdef Shm* shm = <Shm*>calloc(1, sizeof(Shm))
    cdef CoreStats stats
    cdef sockaddr_un address
    cdef rlimit files
    if shm == NULL:
        return NULL
    core_stats(core, &stats)
    getrlimit(RLIMIT_NOFILE, &files)
    shm.core, shm.engine = core, stats.engine
    shm.limit = min(files.rlim_cur // FILES_SHARE, LOCALS_MAX)
    cdef socklen_t size = address_of(shm.engine, &address)
    shm.fd = epoll_create1(EPOLL_CLOEXEC)
    shm.listener = socket(AF_UNIX, SOCKET_TYPE, 0) if shm.fd >= 0 else -1
    if (shm.listener < 0 or bind(shm.listener, <sockaddr*>&address, size) != 0
            or listen(shm.listener, LOCALS_MAX) != 0 or not watch(shm, shm.listener, NULL)):
        warn(shm, "peers on its host", "it cannot listen on a Unix socket", errno)
        close_socket(shm, &shm.listener)
    return shm


cdef public bint shm_poll(Shm* shm) noexcept nogil:
    cdef int64_t now_ns = shm.core.now_ns
    cdef epoll_event events[EVENTS_MAX]
    cdef Newcomer peer
    cdef Local* local
    cdef int i
    while core_next_newcomer(shm.core, &peer):
        shm.next_look_ns, shm.expecting_until_ns = 0, now_ns + EXPECTING_NS
        if shm.engine <= peer.engine and shm.fd >= 0:
            offer(shm, &peer)
    if now_ns < shm.next_look_ns:
        return False
    shm.next_look_ns = now_ns + (EXPECTING_LOOK_NS if now_ns < shm.expecting_until_ns else LOOK_NS)
    cdef int count = epoll_wait(shm.fd, events, EVENTS_MAX, 0)
    for i in range(count):
        local = <Local*>events[i].data.ptr
        if local == NULL:
            accept_all(shm)
        elif not serve(shm, local):
            remove_local(local)
    return count > 0


cdef public bint shm_arm(Shm* shm) noexcept nogil:
    cdef Local* local = <Local*>list_first(&shm.locals)
    while local != NULL:
        if local.state == OPEN:
            atomic_set(&local.region.own.asleep, True)
        local = <Local*>list_next(&local.node)
    atomic_fence()
    return not core_has_mail(shm.core)


cdef public void shm_close(Shm* shm) noexcept nogil:
    while shm.locals.first != NULL:
        remove_local(list_first(&shm.locals))
    close_socket(shm, &shm.listener)
    if shm.fd >= 0:
        close(shm.fd)
    free(shm)
