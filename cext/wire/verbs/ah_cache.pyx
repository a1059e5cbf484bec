from libc.errno cimport EADDRNOTAVAIL, EINVAL, errno
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcmp, strerror

from cext.base.fault cimport OK, Fault
from cext.base.list cimport list_append, list_first, list_pop, list_remove
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport atomic_get
from cext.core.api cimport Core, PeerHealth, core_peer_health, packet_is_trial
from cext.core.pipe_api cimport FLOW_LABEL_MAX
from cext.wire.interface cimport ADDRESS_TEXT_BYTES, address_format
from cext.wire.verbs.control_thread cimport PRIORITY_FIRST_AH, PRIORITY_MORE_AHS, PRIORITY_RETRY_AH
from cext.wire.verbs.verbs cimport ibv_ah_attr
from cext.wire.verbs.verbs_port cimport Port, port_fill_ah_attr

cdef enum:
    BACKLOG_MAX = 32            # packets; enough for a hello to every rank of a host
    RETRY_NS = 50000000         # the wait after a first failure, which each further one doubles
    RETRY_DOUBLINGS_MAX = 5     # so the longest wait is 1.6 s
    REFRESH_NS = 1000000000     # the least time between resolutions of an address that has AHs
    REFRESH_SILENCE_SHARE = 4   # that time grows by 1/4 of the peer's silence, as it may be paused
    SLOW_PROBES_NS = 20000000   # a peer that is only waking replies before probes back off to this
    # Engines that share a NIC have different QP numbers. Their flow labels start this far apart,
    # which is more than PATHS_MAX, so that they do not share paths too.
    FLOW_LABEL_STRIDE = 67


# ---- Work items

cdef void copy_gid_indexes(WorkItem* item) noexcept nogil:
    # The control thread may change the indexes while a resolver thread runs.
    cdef const ControlThread* control = (<AhCache*>item.context).control
    cdef AhEntry* entry = <AhEntry*>item
    cdef int i
    for i in range(control.source_count):
        entry.gid_indexes[i] = control.sources[i].index
    if entry.resolving.count == 0:
        entry.resolving.gid_epoch = control.gid_epoch


cdef ibv_ah* create_ah(const AhCache* cache, const AhEntry* entry, int index) noexcept nogil:
    cdef const Port* port = cache.control.port
    cdef int path = index // cache.classes
    cdef int gid_index = entry.gid_indexes[path % cache.control.source_count]
    cdef ibv_ah_attr attr
    port_fill_ah_attr(
        port, &entry.address, gid_index if gid_index >= 0 else entry.gid_indexes[0],
        cache.data_class if index % cache.classes else cache.control_class,
        1 + (cache.local_qpn * FLOW_LABEL_STRIDE + path) % FLOW_LABEL_MAX, &attr)
    return port.verbs.create_ah(port.pd, &attr)


cdef void create_ahs(WorkItem* item) noexcept nogil:
    # A new set gets only its first path, so that packets wait for no more. A second run adds the
    # other paths.
    cdef const AhCache* cache = <AhCache*>item.context
    cdef AhEntry* entry = <AhEntry*>item
    cdef AhSet* ah_set = entry.resolving
    cdef int wanted = cache.classes * (cache.paths if ah_set.count != 0 else 1)
    entry.error = EADDRNOTAVAIL if entry.gid_indexes[0] < 0 else 0
    while entry.error == 0 and ah_set.count < wanted:
        ah_set.ahs[ah_set.count] = create_ah(cache, entry, ah_set.count)
        if ah_set.ahs[ah_set.count] == NULL:
            entry.error = errno or EINVAL       # some providers fail without setting errno
        else:
            ah_set.count += 1


cdef int on_ahs_created(WorkItem* item, Core* core, Fault* fault) noexcept nogil:
    cdef AhCache* cache = <AhCache*>item.context
    cdef AhEntry* entry = <AhEntry*>item
    entry.resolving.paths = entry.resolving.count // cache.classes
    list_remove(&cache.sendable, &entry.sendable)
    if entry.error != 0:
        back_off(cache, entry, core.now_ns)
        return OK
    if entry.current != NULL and entry.current != entry.resolving:
        ah_release(cache, entry.current)
    entry.current = entry.resolving
    entry.resolved_ns = core.now_ns
    entry.failures = entry.has_warned = 0
    if entry.backlog_length > 0:
        list_append(&cache.sendable, &entry.sendable, entry)
    add_missing_paths(cache, entry)
    return OK


cdef void back_off(AhCache* cache, AhEntry* entry, int64_t now_ns) noexcept nogil:
    cdef char text[ADDRESS_TEXT_BYTES]
    if entry.resolving != entry.current:
        ah_release(cache, entry.resolving)
    if entry.is_needed and not entry.has_warned:
        entry.has_warned = True
        address_format(&entry.address, text)
        log_write(
            LOG_WARN, "%s:%d cannot reach %s (%s), and will keep trying; check that the two NICs "
            "can ping each other or, if they are on separate rails, set NCCL_CROSS_NIC=0",
            cache.control.port.name, cache.control.port.number, text, strerror(entry.error))
    entry.retry_ns = now_ns + (<int64_t>RETRY_NS << min(entry.failures, <int>RETRY_DOUBLINGS_MAX))
    entry.failures += 1
    while entry.backlog_length > 0:
        drop_oldest(cache, entry)


cdef void destroy_ahs(WorkItem* item) noexcept nogil:
    cdef AhSet* ah_set = <AhSet*>item
    while ah_set.count > 0:
        ah_set.count -= 1
        (<AhCache*>item.context).control.port.verbs.destroy_ah(ah_set.ahs[ah_set.count])


cdef int on_ahs_destroyed(WorkItem* item, Core* core, Fault* fault) noexcept nogil:
    list_remove(&(<AhCache*>item.context).sets, &(<AhSet*>item).node)
    free(item)
    return OK


cdef void resolve_afresh(AhCache* cache, AhEntry* entry, int priority) noexcept nogil:
    cdef AhSet* ah_set = <AhSet*>calloc(1, sizeof(AhSet))
    if ah_set == NULL:
        return
    ah_set.work.context = cache
    ah_set.work.run = destroy_ahs
    ah_set.work.complete = on_ahs_destroyed
    ah_set.references = 1
    list_append(&cache.sets, &ah_set.node, ah_set)
    entry.resolving = ah_set
    control_thread_submit(cache.control, &entry.work, priority)


cdef void add_missing_paths(AhCache* cache, AhEntry* entry) noexcept nogil:
    if entry.current.paths < <uint32_t>cache.paths:
        entry.resolving = entry.current
        control_thread_submit(
            cache.control, &entry.work, PRIORITY_RETRY_AH if entry.failures else PRIORITY_MORE_AHS)


# ---- The backlog

cdef void drop_oldest(AhCache* cache, AhEntry* entry) noexcept nogil:
    free(list_pop(&entry.backlog))
    entry.backlog_length -= 1
    cache.send_errors[0] += entry.is_needed


cdef bint enqueue(AhCache* cache, AhEntry* entry, const Packet* packet) noexcept nogil:
    cdef QueuedPacket* queued
    if packet.is_data or packet.header_bytes + packet.payload_bytes > sizeof(queued.bytes):
        return False
    queued = <QueuedPacket*>malloc(sizeof(QueuedPacket))
    if queued == NULL:
        return False
    if entry.backlog_length == BACKLOG_MAX:
        drop_oldest(cache, entry)
    queued.remote_qpn = packet.to.port
    queued.path = packet.path
    queued.length = packet_copy(packet, queued.bytes)
    list_append(&entry.backlog, &queued.node, queued)
    entry.backlog_length += 1
    return True


cdef public QueuedPacket* ah_cache_dequeue(AhCache* cache, AhSet** ah_set) noexcept nogil:
    cdef AhEntry* entry = <AhEntry*>list_first(&cache.sendable)
    check(entry.backlog_length > 0, "a sendable entry has a packet")
    entry.backlog_length -= 1
    if entry.backlog_length == 0:
        list_remove(&cache.sendable, &entry.sendable)
    ah_set[0] = entry.current
    return <QueuedPacket*>list_pop(&entry.backlog)


# ---- Looking up

cdef AhEntry** find_place(AhCache* cache, const Address* address) noexcept nogil:
    # Returns the pointer to the address's entry, or the NULL pointer at the end of its chain. On
    # InfiniBand a packet need not carry a GID, unless virtual functions share their port's LID.
    cdef bint by_gid = cache.control.port.needs_grh
    cdef uint32_t digest = address.lid
    cdef int i
    if by_gid:
        for i in range(16):
            digest = digest * 257 + address.ip[i]
    cdef AhEntry** place = &cache.buckets[digest % AH_BUCKETS]
    while place[0] != NULL:
        if place[0].address.lid == address.lid and (
                not by_gid or memcmp(place[0].address.ip, address.ip, 16) == 0):
            break
        place = &place[0].next_in_bucket
    return place


cdef AhEntry* find_or_add(AhCache* cache, const Packet* packet) noexcept nogil:
    cdef AhEntry** place = find_place(cache, &packet.to)
    if packet.route == NULL:
        return place[0]
    if place[0] == NULL:
        place[0] = <AhEntry*>calloc(1, sizeof(AhEntry))
        if place[0] == NULL:
            return NULL
        place[0].work.context = cache
        place[0].work.prepare = copy_gid_indexes
        place[0].work.run = create_ahs
        place[0].work.complete = on_ahs_created
        place[0].address = packet.to
    packet.route.wire_state = place[0]
    place[0].is_needed |= not packet_is_trial(packet)
    return place[0]


cdef inline bint mac_may_be_stale(
    const AhCache* cache, const AhEntry* entry, const Packet* packet, int64_t now_ns,
) noexcept nogil:
    # Whether nothing that we send to a RoCE peer has arrived for a long time.
    cdef PeerHealth peer = core_peer_health(packet)
    return (
        peer.backed_off_ns >= SLOW_PROBES_NS and cache.control.port.is_ethernet
        and now_ns - max(peer.delivered_ns, entry.resolved_ns)
        > REFRESH_NS + peer.silence_ns // REFRESH_SILENCE_SHARE)


cdef inline bint may_fail(const AhCache* cache, const AhEntry* entry) noexcept nogil:
    # Where rails are isolated, every trial of another rail waits in vain for its address.
    return entry.failures != 0 or (not entry.is_needed and entry.address.rail != cache.address.rail)


cdef public AhSet* ah_cache_lookup(
    AhCache* cache, const Packet* packet, int64_t now_ns,
) noexcept nogil:
    cdef AhEntry* entry = <AhEntry*>packet.route.wire_state if packet.route != NULL else NULL
    if entry == NULL:
        entry = find_or_add(cache, packet)
    cdef bint usable = (
        entry != NULL and entry.current != NULL
        and entry.current.gid_epoch == atomic_get(&cache.control.gid_epoch))
    if entry != NULL and packet.route != NULL:
        if entry.work.pending or now_ns < entry.retry_ns:
            pass
        elif not usable:
            list_remove(&cache.sendable, &entry.sendable)
            resolve_afresh(
                cache, entry, PRIORITY_RETRY_AH if may_fail(cache, entry) else PRIORITY_FIRST_AH)
        elif mac_may_be_stale(cache, entry, packet, now_ns):
            entry.resolved_ns = now_ns
            resolve_afresh(cache, entry, PRIORITY_RETRY_AH)
        else:
            add_missing_paths(cache, entry)
        if not usable and entry.work.pending and enqueue(cache, entry, packet):
            return NULL
    cache.send_errors[0] += not usable and not packet_is_trial(packet)
    return entry.current if usable else NULL


cdef public void ah_cache_destroy(AhCache* cache) noexcept nogil:
    cdef WorkItem* item
    cdef AhEntry* entry
    cdef int i
    while cache.sets.first != NULL:
        item = <WorkItem*>list_pop(&cache.sets)
        destroy_ahs(item)
        free(item)
    for i in range(AH_BUCKETS):
        while cache.buckets[i] != NULL:
            entry = cache.buckets[i]
            cache.buckets[i] = entry.next_in_bucket
            while entry.backlog_length > 0:
                drop_oldest(cache, entry)
            free(entry)
