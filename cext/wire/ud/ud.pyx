# Opens and closes the `ud` wire, and decides what a path is on this NIC.

from libc.errno cimport errno
from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memset, strlen
from posix.fcntl cimport F_SETFL, O_NONBLOCK, fcntl
from posix.unistd cimport close

from cext.base.fault cimport E_DEVICE, E_MEMORY, OK, Fault, fault_set
from cext.base.log cimport LOG_WARN, log_write
from cext.core.api cimport Config
from cext.core.packet cimport FIRST_PIPE_PATH, PATHS_MAX, WIRE_UD, address_is_ipv4
from cext.wire.interface cimport Device, Wire, WireOptions, address_format, memlock_budget
from cext.wire.profiles cimport UD_JITTER_NS, UD_PATHS, UD_REFILL_NS
from cext.wire.sockets cimport (
    EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLLIN, epoll_create1, epoll_ctl, epoll_event)
from cext.wire.ud.ud_keeper cimport keeper_start, keeper_stop
from cext.wire.ud.ud_packets cimport (
    packets_arm, packets_drain, packets_receive, packets_start, packets_transmit)
from cext.wire.ud.ud_routes cimport routes_destroy
from cext.wire.ud.ud_state cimport (
    BATCH, CHORE_RESTART, RECEIVE_SLOTS_MAX, SEND_SLOTS_MAX, Ud, buffer_bytes)
from cext.wire.verbs.verbs cimport verbs_fault
from cext.wire.verbs.verbs_devices cimport verbs_devices
from cext.wire.verbs.verbs_gids cimport gid_is_bonded, gid_read, gid_siblings
from cext.wire.verbs.verbs_port cimport (
    DATAGRAM_INLINE_BYTES, port_allocate, port_check_threads, port_close, port_create_datagram_pair,
    port_free, port_has_one_udp_port, port_labels_datagrams, port_open, port_select)

cdef enum:
    COSTLY_PATHS = 32       # where each takes a queue pair or a GID; 8 often miss one of 4 spines
    GIDS_ENOUGH = 16        # to spray without more queue pairs
    RECEIVE_SLOTS_MIN = 2 * BATCH
    ECN_CAPABLE = 2


cdef public int ud_devices(
    const WireOptions* options, Device* devices, int* count, Fault* fault,
) noexcept nogil:
    return verbs_devices(WIRE_UD, options, devices, count, fault)


cdef const char* plan_paths(Ud* ud, const WireOptions* options) noexcept nogil:
    # Returns what tells the paths apart.
    cdef bint labelled = port_labels_datagrams(&ud.port)
    cdef int wanted = options.paths or (options.send_qps if options.send_qps > 1 else 0)
    cdef int paths = min(
        wanted or (<int>UD_PATHS if labelled else <int>COSTLY_PATHS),
        <int>FIRST_PIPE_PATH if ud.only_control else <int>PATHS_MAX)
    if ud.sources[0].roce_version != 2:
        paths = 1           # without a UDP header, switches have nothing of ours to hash
    ud.source_count = gid_siblings(&ud.port, options, ud.sources, paths)
    ud.senders = ud.handles = 1
    ud.wire.config.paths = paths
    # A bonded NIC may tie each queue pair to one of its ports, whatever the packets' headers say.
    cdef bint one_will_do = port_has_one_udp_port(&ud.port) or (
        not gid_is_bonded(ud.sources) and (labelled or ud.source_count >= min(paths, GIDS_ENOUGH)))
    if paths > 1 and (options.send_qps > 1 or (options.send_qps == 0 and not one_will_do)):
        ud.first_sender = ud.source_count = 1
        ud.senders = min(paths, options.send_qps or wanted or COSTLY_PATHS)
        if labelled:
            ud.handles = paths
        else:
            ud.wire.config.paths = ud.senders
        return "send-only QPs"
    if labelled:
        ud.handles = paths
        return "flow labels"
    ud.wire.config.paths = ud.handles = ud.source_count
    if ud.source_count == 1 < paths and port_has_one_udp_port(&ud.port):
        return "this NIC's datagrams differ only by source address, so give it more"
    return "source GIDs"


cdef int traffic_class(const Ud* ud, int setting) noexcept nogil:
    # Switches mark only packets that say they understand marks, and for UD the NIC does not say so.
    setting = max(setting, 0)
    return setting & ~3 | ECN_CAPABLE if ud.sources[0].roce_version == 2 else setting


cdef void plan_classes(Ud* ud, const WireOptions* options) noexcept nogil:
    ud.service_level = max(options.service_level, 0)
    ud.control_class = ud.data_class = traffic_class(ud, options.traffic_class)
    if options.control_traffic_class >= 0:
        ud.control_class = traffic_class(ud, options.control_traffic_class)
    # We ignore marks on control packets, but a NIC might slow their queue pair, for all peers.
    if ud.only_control and ud.sources[0].roce_version == 2:
        ud.control_class &= ~3
    ud.classes = 1 if ud.only_control or ud.control_class == ud.data_class else 2


cdef bint shrink_buffers(Ud* ud) noexcept nogil:
    if ud.receive_slots == RECEIVE_SLOTS_MIN:
        return False
    ud.receive_slots = max(ud.receive_slots * 3 // 4 // BATCH * BATCH, RECEIVE_SLOTS_MIN)
    ud.send_slots = min(ud.send_slots, ud.receive_slots // 4)
    return True


cdef int allocate_buffers(Ud* ud, uint64_t bytes_max, Fault* fault) noexcept nogil:
    ud.send_slots = SEND_SLOTS_MAX
    ud.receive_slots = RECEIVE_SLOTS_MAX
    while (buffer_bytes(ud) > bytes_max
           or <int>ud.receive_slots > ud.port.limits.max_qp_wr
           or completion_count(ud) > ud.port.limits.max_cqe):
        if not shrink_buffers(ud):
            break
    while port_allocate(&ud.port, buffer_bytes(ud), &ud.memory, &ud.region, fault) != OK:
        if not shrink_buffers(ud):
            return fault.code
    return OK


cdef int completion_count(const Ud* ud) noexcept nogil:
    # A restarted pair's slots are posted again while its void completions may still be queued.
    return 2 * (ud.send_slots + ud.receive_slots)


cdef int create_queues(Ud* ud, Fault* fault) noexcept nogil:
    cdef int i
    ud.channel = ud.port.verbs.create_comp_channel(ud.port.context)
    if ud.channel == NULL or fcntl(ud.channel.fd, F_SETFL, O_NONBLOCK) != 0:
        return verbs_fault(fault, ud.port.name, "create a completion channel", errno)
    ud.completions = ud.port.verbs.create_cq(
        ud.port.context, completion_count(ud), NULL, ud.channel, 0)
    if ud.completions == NULL:
        return verbs_fault(fault, ud.port.name, "create a completion queue", errno)
    ud.wire.queue_pairs = ud.pair_count = ud.first_sender + ud.senders
    ud.inline_bytes = DATAGRAM_INLINE_BYTES
    for i in range(ud.pair_count):
        ud.pairs[i].chore.kind = CHORE_RESTART
        if port_create_datagram_pair(
                &ud.port, ud.completions, ud.send_slots, ud.receive_slots if i == 0 else 1,
                &ud.inline_bytes, &ud.pairs[i].queue_pair, fault) != OK:
            return fault.code
    i = packets_start(ud)
    return OK if i == 0 else verbs_fault(fault, ud.port.name, "post receives", i)


cdef int join_descriptors(Ud* ud, Fault* fault) noexcept nogil:
    cdef epoll_event event
    memset(&event, 0, sizeof(event))
    event.events = EPOLLIN
    ud.wire.fd = epoll_create1(EPOLL_CLOEXEC)
    if (ud.wire.fd < 0 or epoll_ctl(ud.wire.fd, EPOLL_CTL_ADD, ud.channel.fd, &event) != 0
            or epoll_ctl(ud.wire.fd, EPOLL_CTL_ADD, ud.keeper.news_fd, &event) != 0):
        return verbs_fault(fault, ud.port.name, "watch its completion channel", errno)
    return OK


cdef public void ud_describe_link(Ud* ud) noexcept nogil:
    cdef size_t used = strlen(ud.wire.description)
    if ud.wire.config.link_bits_per_ns != 0:
        snprintf(
            ud.wire.description + used, sizeof(ud.wire.description) - used, ", %g Gbit/s",
            ud.wire.config.link_bits_per_ns)


cdef void configure(Ud* ud, const Device* device, const WireOptions* options) noexcept nogil:
    cdef Config* config = &ud.wire.config
    cdef char text[46]
    config.wire = WIRE_UD
    config.address = ud.sources[0].address
    config.address.port = ud.pairs[0].queue_pair.qp_num
    config.packet_bytes = ud.datagram_bytes = min(device.mtu, ud.port.mtu)
    config.capacity = ud.receive_slots - BATCH
    # One doorbell serves a whole batch unless its paths are different queue pairs.
    config.burst_max = 1 if ud.senders == 1 else 8
    if ud.port.is_software:
        # Soft-RoCE sends and receives in kernel threads, which wait for a CPU like any other.
        config.refill_ns = 1000000
        config.jitter_ns = 2000000
        config.noise_ns = 8000000       # a scheduler's slice at each end
    else:
        config.refill_ns = UD_REFILL_NS
        config.jitter_ns = UD_JITTER_NS
        if options.link_mbps != 0:
            config.link_bits_per_ns = device.speed_mbps / 1000.0
    address_format(&config.address, text)
    snprintf(
        ud.wire.description, sizeof(ud.wire.description),
        "GID %d (%s), QP %u, MTU %u, %u path%s (%s)", device.gid_index, text, config.address.port,
        config.packet_bytes, config.paths, <const char*>"s" + (config.paths == 1), ud.entropy)
    ud_describe_link(ud)


cdef public int ud_start(
    Ud* ud, const Device* device, const WireOptions* options, uint64_t bytes_max, Fault* fault,
) noexcept nogil:
    ud.wire.fd = ud.keeper.work_fd = ud.keeper.news_fd = -1
    if (port_open(&ud.port, device.name, fault) != OK
            or port_select(&ud.port, device.port, options, fault) != OK
            or port_check_threads(&ud.port, fault) != OK):
        return fault.code
    if (not gid_read(&ud.port, device.gid_index, ud.sources)
            or memcmp(ud.sources[0].address.ip, device.address.ip, 16) != 0):
        return fault_set(
            fault, E_DEVICE, "%s:%d: GID %d has changed since it was chosen; start again once the "
            "interface's addresses have settled", device.name, device.port, device.gid_index)
    if ud.port.is_limited_member:
        log_write(
            LOG_WARN, "%s:%d is a limited member of the partition at index %d, and cannot reach "
            "other such members; set UCCL_PY_PKEY or NCCL_IB_PKEY to the index of the job's "
            "partition", device.name, device.port, ud.port.pkey_index)
    ud.has_ipv4_header = ud.sources[0].roce_version == 2 and address_is_ipv4(&device.address)
    ud.entropy = plan_paths(ud, options)
    plan_classes(ud, options)
    if allocate_buffers(ud, bytes_max, fault) != OK or create_queues(ud, fault) != OK:
        return fault.code
    configure(ud, device, options)
    if keeper_start(ud, fault) != OK:
        return fault.code
    return join_descriptors(ud, fault)


cdef public void ud_destroy(Ud* ud) noexcept nogil:
    cdef int i
    keeper_stop(ud)
    if ud.wire.fd >= 0:
        close(ud.wire.fd)
    for i in range(ud.pair_count):
        if ud.pairs[i].queue_pair != NULL:
            ud.port.verbs.destroy_qp(ud.pairs[i].queue_pair)
    routes_destroy(ud)
    if ud.completions != NULL:
        ud.port.verbs.destroy_cq(ud.completions)
    if ud.channel != NULL:
        ud.port.verbs.destroy_comp_channel(ud.channel)
    if ud.region != NULL:
        port_free(&ud.port, buffer_bytes(ud), ud.memory, ud.region)
    port_close(&ud.port)
    free(ud)


cdef void close_wire(Wire* wire) noexcept nogil:
    packets_drain(<Ud*>wire)
    ud_destroy(<Ud*>wire)


cdef public int ud_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault,
) noexcept nogil:
    cdef Ud* ud = <Ud*>calloc(1, sizeof(Ud))
    if ud == NULL:
        return fault_set(fault, E_MEMORY, "no memory for the ud wire")
    ud.wire.receive = packets_receive
    ud.wire.transmit = packets_transmit
    ud.wire.arm = packets_arm
    ud.wire.close = close_wire
    if ud_start(ud, device, options, memlock_budget(), fault) != OK:
        ud_destroy(ud)
        return fault.code
    wire[0] = &ud.wire
    return OK
