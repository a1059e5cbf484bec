from libc.errno cimport errno
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memset
from posix.fcntl cimport F_SETFL, O_NONBLOCK, fcntl
from posix.unistd cimport close

from cext.base.fault cimport E_DEVICE, E_MEMORY, OK, fault_set
from cext.base.log cimport LOG_WARN, log_write
from cext.core.api cimport Config
from cext.core.packet cimport FIRST_PIPE_PATH, PATHS_MAX, WIRE_UD, address_is_ipv4
from cext.wire.interface cimport (
    ADDRESS_TEXT_BYTES, ECN_CAPABLE, ECN_MASK, address_format, memlock_budget)
from cext.wire.profiles cimport UD_JITTER_NS, UD_PATHS, UD_REFILL_NS
from cext.wire.sockets cimport (
    EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLLIN, epoll_create1, epoll_ctl, epoll_event)
from cext.wire.ud.ud_packets cimport (
    ud_arm, ud_begin_close, ud_init_data_path, ud_receive, ud_transmit)
from cext.wire.ud.ud_state cimport (
    RECV_BATCH, RECV_SLOT_BYTES, RECV_SLOTS_MAX, SEND_SLOT_BYTES, SEND_SLOTS_MAX)
from cext.wire.verbs.ah_cache cimport AhCache, ah_cache_destroy
from cext.wire.verbs.completion_queue cimport cq_create, cq_describe, cq_destroy
from cext.wire.verbs.control_thread cimport (
    control_thread_init, control_thread_start, control_thread_stop)
from cext.wire.verbs.nic_clock cimport nic_clock_start
from cext.wire.verbs.verbs cimport verbs_fault
from cext.wire.verbs.verbs_gids cimport Gid, gid_add_siblings, gid_is_bonded, gid_read
from cext.wire.verbs.verbs_port cimport (
    port_allocate, port_check_threads, port_close, port_create_ud_qp, port_free,
    port_has_one_udp_port, port_open, port_select, port_uses_flow_labels)

cdef enum:
    COSTLY_PATHS = 32           # where each takes a QP or a GID; 8 often miss one of 4 spines
    GIDS_ENOUGH = 16            # source GIDs that spray well enough without send-only QPs
    SEND_QP_BURST = 8           # chunks in a row on one send-only QP, which then share a doorbell
    INLINE_BYTES = 188          # holds most control packets, in 256 bytes of mlx5's send queue
    RECV_SLOTS_MIN = 2 * RECV_BATCH     # one batch is posted while the next fills
    RECV_SLOTS_PER_SEND_SLOT = 4        # at least, when memory is short: they bound the credit

    # Soft-RoCE sends and receives in kernel threads, which wait for a CPU like any other.
    SOFTWARE_REFILL_NS = 1000000
    SOFTWARE_JITTER_NS = 2000000
    SOFTWARE_NOISE_NS = 8000000         # a scheduler's time slice at each end


cdef const char* choose_paths(Ud* ud, const WireOptions* options, int paths_max) noexcept nogil:
    # Decides how many paths there are, and what makes switches hash them differently. Returns the
    # latter in words, for the log. docs/wires.md has these rules as a table.
    cdef Gid* sources = ud.control.sources
    cdef bint by_label = port_uses_flow_labels(&ud.port)
    cdef int wanted = options.paths or (options.send_qps if options.send_qps > 1 else 0)
    cdef int paths = min(wanted or (<int>UD_PATHS if by_label else <int>COSTLY_PATHS), paths_max)
    if sources[0].roce_version != 2:
        paths = 1           # without a UDP header, switches have nothing of ours to hash
    cdef int gids = gid_add_siblings(&ud.port, options, sources, paths)
    ud.control.source_count = gids
    ud.send_qps = ud.ah_cache.paths = 1
    ud.wire.config.paths = paths
    # A bonded NIC may tie each QP to one of its ports, whatever the packets' headers say.
    cdef bint one_qp_will_do = port_has_one_udp_port(&ud.port) or (
        not gid_is_bonded(sources) and (by_label or gids >= min(paths, GIDS_ENOUGH)))
    if paths > 1 and (options.send_qps > 1 or (options.send_qps == 0 and not one_qp_will_do)):
        ud.first_send_qp = ud.control.source_count = 1
        ud.send_qps = min(paths, options.send_qps or wanted or COSTLY_PATHS)
        if by_label:
            ud.ah_cache.paths = paths
        else:
            ud.wire.config.paths = ud.send_qps
        return "send-only QPs"
    if by_label:
        ud.ah_cache.paths = paths
        return "flow labels"
    ud.wire.config.paths = ud.ah_cache.paths = gids
    if gids == 1 < paths and port_has_one_udp_port(&ud.port):
        return "this NIC's datagrams differ only by source address, so give it more"
    return "source GIDs"


cdef void choose_traffic_classes(
    Ud* ud, const WireOptions* options, bint sends_data,
) noexcept nogil:
    cdef AhCache* cache = &ud.ah_cache
    cache.control_class = cache.data_class = max(options.traffic_class, 0)
    if options.control_traffic_class >= 0:
        cache.control_class = options.control_traffic_class
    if ud.control.sources[0].roce_version == 2:
        # Switches mark only packets that say they are ECN-capable, and for UD the NIC does not say
        # so itself. The core ignores marks on control packets, but a NIC might slow their QP for
        # all peers, so a QP that sends nothing else does not invite them.
        cache.data_class = cache.data_class & ~ECN_MASK | ECN_CAPABLE
        cache.control_class = cache.control_class & ~ECN_MASK | (ECN_CAPABLE if sends_data else 0)
    cache.classes = 2 if sends_data and cache.control_class != cache.data_class else 1


cdef size_t buffer_bytes(const Ud* ud) noexcept nogil:
    return <size_t>ud.send_slots * SEND_SLOT_BYTES + <size_t>ud.recv_slots * RECV_SLOT_BYTES


cdef int cq_depth(const Ud* ud) noexcept nogil:
    # A restarted QP's slots are posted again while its stale completions may still be queued.
    return 2 * (ud.send_slots + ud.recv_slots)


cdef bint shrink_buffers(Ud* ud) noexcept nogil:
    # Gives up a quarter of the slots. Returns False if there are none to spare.
    if ud.recv_slots == RECV_SLOTS_MIN:
        return False
    ud.recv_slots = max(ud.recv_slots * 3 // 4 // RECV_BATCH * RECV_BATCH, RECV_SLOTS_MIN)
    ud.send_slots = min(ud.send_slots, ud.recv_slots // RECV_SLOTS_PER_SEND_SLOT)
    return True


cdef int allocate_buffers(Ud* ud, uint64_t bytes_max, Fault* fault) noexcept nogil:
    ud.send_slots = SEND_SLOTS_MAX
    ud.recv_slots = RECV_SLOTS_MAX
    while (buffer_bytes(ud) > bytes_max or <int>ud.recv_slots > ud.port.device_attr.max_qp_wr
           or cq_depth(ud) > ud.port.device_attr.max_cqe):
        if not shrink_buffers(ud):
            break
    while port_allocate(&ud.port, buffer_bytes(ud), &ud.memory, &ud.mr, fault) != OK:
        if not shrink_buffers(ud):
            return fault.code
    return OK


cdef int create_cq_and_qps(Ud* ud, Fault* fault) noexcept nogil:
    cdef int i
    if cq_create(&ud.cq, &ud.port, &ud.clock, ud.channel, cq_depth(ud), fault) != OK:
        return fault.code
    ud.wire.queue_pairs = ud.qp_count = ud.first_send_qp + ud.send_qps
    ud.inline_bytes = INLINE_BYTES
    for i in range(ud.qp_count):
        if port_create_ud_qp(
                &ud.port, ud.cq.cq, ud.send_slots, ud.recv_slots if i == 0 else 1, &ud.inline_bytes,
                &ud.qps[i].qp, fault) != OK:
            return fault.code
    return OK


cdef int create_queues(Ud* ud, const WireOptions* options, Fault* fault) noexcept nogil:
    ud.channel = ud.port.verbs.create_comp_channel(ud.port.context)
    if ud.channel == NULL or fcntl(ud.channel.fd, F_SETFL, O_NONBLOCK) != 0:
        return verbs_fault(fault, ud.port.name, "create a completion channel", errno)
    if options.use_timestamps:
        nic_clock_start(&ud.clock, &ud.port)
    cdef int status = create_cq_and_qps(ud, fault)
    # An mlx5 NIC whose timestamps are only in real time allows such a CQ, but no QP on it.
    if ud.cq.timed != NULL and ud.qps[0].qp == NULL:
        cq_destroy(&ud.cq)
        ud.clock.port = NULL
        status = create_cq_and_qps(ud, fault)
    return status or ud_init_data_path(ud, fault)


cdef int create_epoll(Ud* ud, Fault* fault) noexcept nogil:
    # The engine sleeps on one descriptor, which both completions and the control thread must wake.
    cdef epoll_event event
    memset(&event, 0, sizeof(event))
    event.events = EPOLLIN
    ud.wire.fd = epoll_create1(EPOLL_CLOEXEC)
    if (ud.wire.fd < 0 or epoll_ctl(ud.wire.fd, EPOLL_CTL_ADD, ud.channel.fd, &event) != 0
            or epoll_ctl(ud.wire.fd, EPOLL_CTL_ADD, ud.control.news_fd, &event) != 0):
        return verbs_fault(fault, ud.port.name, "watch its completion channel", errno)
    return OK


cdef void fill_config(Ud* ud, const Device* device, const char* entropy) noexcept nogil:
    cdef Config* config = &ud.wire.config
    cdef char text[ADDRESS_TEXT_BYTES]
    config.wire = WIRE_UD
    config.address = ud.control.sources[0].address
    config.address.port = ud.qps[0].qp.qp_num
    config.packet_bytes = ud.mtu = min(device.mtu, ud.port.mtu)
    config.capacity = ud.recv_slots - RECV_BATCH    # up to a batch is waiting to be posted again
    # With one QP, a pass rings one doorbell whatever its paths, so bursts would save nothing.
    config.burst_max = 1 if ud.send_qps == 1 else SEND_QP_BURST
    if ud.port.is_software:
        config.refill_ns = SOFTWARE_REFILL_NS
        config.jitter_ns = SOFTWARE_JITTER_NS
        config.noise_ns = SOFTWARE_NOISE_NS
    else:
        config.refill_ns = UD_REFILL_NS
        config.jitter_ns = UD_JITTER_NS
        config.link_bits_per_ns = device.speed_mbps / 1000.0
    address_format(&config.address, text)
    snprintf(
        ud.wire.description, sizeof(ud.wire.description),
        "GID %d (%s), QP %u, MTU %u, %u path%s (%s), %s", device.gid_index, text,
        config.address.port, config.packet_bytes, config.paths,
        <const char*>"s" + (config.paths == 1), entropy, cq_describe(&ud.cq))


cdef public int ud_start(
    Ud* ud, const Device* device, const WireOptions* options, uint64_t bytes_max, bint sends_data,
    Fault* fault,
) noexcept nogil:
    cdef Gid* gid = ud.control.sources
    ud.wire.fd = -1
    control_thread_init(&ud.control, &ud.port)
    if (port_open(&ud.port, device.name, fault) != OK
            or port_select(&ud.port, device.port, options, fault) != OK
            or port_check_threads(&ud.port, fault) != OK):
        return fault.code
    if (not gid_read(&ud.port, device.gid_index, gid)
            or memcmp(gid.address.ip, device.address.ip, 16) != 0):
        return fault_set(
            fault, E_DEVICE, "%s:%d: GID %d has changed since it was chosen; start again once the "
            "interface's addresses have settled", device.name, device.port, device.gid_index)
    if ud.port.is_limited_member:
        log_write(
            LOG_WARN, "%s:%d is a limited member of the partition at index %d, and cannot reach "
            "other such members; set UCCL_PY_PKEY or NCCL_IB_PKEY to the index of the job's "
            "partition", device.name, device.port, ud.port.pkey_index)
    ud.grh_is_ipv4 = gid.roce_version == 2 and address_is_ipv4(&device.address)
    cdef int paths_max = PATHS_MAX if sends_data else FIRST_PIPE_PATH
    cdef const char* entropy = choose_paths(ud, options, paths_max)
    choose_traffic_classes(ud, options, sends_data)
    if allocate_buffers(ud, bytes_max, fault) != OK or create_queues(ud, options, fault) != OK:
        return fault.code
    fill_config(ud, device, entropy)
    if control_thread_start(&ud.control, fault) != OK:
        return fault.code
    return create_epoll(ud, fault)


cdef public void ud_destroy(Ud* ud) noexcept nogil:
    cdef int i
    control_thread_stop(&ud.control)
    if ud.wire.fd >= 0:
        close(ud.wire.fd)
    for i in range(ud.qp_count):
        if ud.qps[i].qp != NULL:
            ud.port.verbs.destroy_qp(ud.qps[i].qp)
    ah_cache_destroy(&ud.ah_cache)
    cq_destroy(&ud.cq)
    if ud.channel != NULL:
        ud.port.verbs.destroy_comp_channel(ud.channel)
    if ud.mr != NULL:
        port_free(&ud.port, buffer_bytes(ud), ud.memory, ud.mr)
    port_close(&ud.port)
    free(ud)


cdef void close_wire(Wire* wire) noexcept nogil:
    ud_begin_close(<Ud*>wire)
    ud_destroy(<Ud*>wire)


cdef public int ud_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault,
) noexcept nogil:
    cdef Ud* ud = <Ud*>calloc(1, sizeof(Ud))
    if ud == NULL:
        return fault_set(fault, E_MEMORY, "no memory for the ud wire")
    ud.wire.receive = ud_receive
    ud.wire.transmit = ud_transmit
    ud.wire.arm = ud_arm
    ud.wire.close = close_wire
    if ud_start(ud, device, options, memlock_budget(), True, fault) != OK:
        ud_destroy(ud)
        return fault.code
    wire[0] = &ud.wire
    return OK
