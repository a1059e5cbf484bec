# Every setting: its name, NCCL's variable for it, its default, its meaning, and what it accepts.
# The variables, keyword arguments, config files and the table in docs/settings.md follow from this.
# After a change, run `python -m uccl_bench.reference docs/settings.md`.

from libc.stdint cimport int64_t

from cext.base.log cimport LOG_INFO, LOG_NONE, LOG_WARN
from cext.core.packet cimport PACKET_BYTES_MIN, PATHS_MAX, PIPES_MAX
from cext.settings.nccl_numbers cimport (
    nccl_gid_index, nccl_pkey_index, nccl_relaxed_ordering, nccl_retry_count, nccl_roce_version,
    nccl_service_level, nccl_timeout, nccl_traffic_class)
from cext.settings.setting_rows cimport (
    Reader, as_address_range, as_choice, as_family, as_filter, as_integer, as_mebibytes, as_mtu,
    as_nccl_integer, as_port_range, as_rate, as_seconds, as_size, as_switch, as_text, setting)
from cext.settings.settings cimport Settings, WatchOptions
from cext.wire.interface cimport WireOptions
from cext.wire.profiles cimport DIRECT_PIPES_TOTAL, DIRECT_RETRIES, DIRECT_RETRY_EXPONENT

cdef enum:
    SECOND_NS = 1000000000


cdef inline int choose(int index, int first, int second, int third) noexcept nogil:
    return first if index == 0 else second if index == 1 else third


cdef inline bint by_own_name(const Reader* reader) noexcept nogil:
    return reader.found.value != NULL and not reader.found.by_nccl_name


cdef void read_gid(Reader* reader, Settings* settings) noexcept nogil:
    cdef WireOptions* options = &settings.options
    setting(reader, "GID_INDEX", "NCCL_IB_GID_INDEX", "-1", "The GID to use; -1 chooses")
    options.gid_index = as_nccl_integer(reader, -1, -1, 255, nccl_gid_index)

    setting(reader, "ROCE_VERSION", "NCCL_IB_ROCE_VERSION_NUM", "2", "Of the GID to choose")
    options.roce_version = as_nccl_integer(reader, 2, 1, 2, nccl_roce_version)
    cdef bint required = by_own_name(reader)

    setting(reader, "ADDR_FAMILY", "NCCL_IB_ADDR_FAMILY", "IPv4 first", "Of the GID to choose")
    options.rdma_family = as_family(reader)
    required |= by_own_name(reader)

    setting(
        reader, "ADDR_RANGE", "NCCL_IB_ADDR_RANGE", "any",
        "Only addresses in this range. NCCL's variable applies to RDMA alone.")
    as_address_range(reader, options)
    required |= by_own_name(reader)
    settings.gid_rules_are_hints = not required and (
        options.roce_version != 2 or options.rdma_family != 0 or options.range_bits != 0)


cdef void read_devices(Reader* reader, Settings* settings) noexcept nogil:
    cdef WireOptions* options = &settings.options
    setting(
        reader, "WIRE", NULL, "`auto`",
        "See [wires](wires.md). `auto` is `direct` on an RDMA NIC and `ud` on Soft-RoCE or a NIC "
        "without shared receive queues. With no RDMA device, Python uses `udp` and says so, "
        "unless `HCA` is set; the NCCL plugin refuses to start.")
    settings.wire = as_choice(reader, "auto, udp, ud, direct")      # in the order of WIRE_

    setting(reader, "HCA", "NCCL_IB_HCA", "all", "RDMA devices, as a [filter](#filters)")
    as_filter(reader, options.hca, 1)

    setting(
        reader, "MERGE_VFS", "NCCL_IB_MERGE_VFS", "`on`",
        "Show NCCL a card's virtual functions as [one PCI device](nccl.md#devices)")
    settings.merge_vfs = as_switch(reader, True)

    read_gid(reader, settings)

    setting(
        reader, "IFNAME", "NCCL_SOCKET_IFNAME", "see below",
        "Interfaces for `udp`, as a [filter](#filters)")
    as_filter(reader, options.ifname, 2)

    setting(
        reader, "SOCKET_FAMILY", "NCCL_SOCKET_FAMILY", "IPv4 first",
        "For `udp`. ListNode-local addresses are not used.")
    options.socket_family = as_family(reader)

    setting(
        reader, "PORT_RANGE", NULL, "any",
        "The TCP and UDP ports that may be used, for [firewalls](cluster.md#firewalls)")
    as_port_range(reader, options)


cdef void read_packets(Reader* reader, WireOptions* options) noexcept nogil:
    setting(
        reader, "TC", "NCCL_IB_TC", "0",
        "Traffic class: the whole byte, with DSCP in the upper six bits")
    options.traffic_class = as_nccl_integer(reader, -1, -1, 255, nccl_traffic_class)

    setting(
        reader, "CONTROL_TC", "NCCL_IB_FIFO_TC", "as `TC`",
        "The class of control packets, such as acknowledgements and grants")
    options.control_traffic_class = as_nccl_integer(reader, -1, -1, 255, nccl_traffic_class)

    setting(reader, "SL", "NCCL_IB_SL", "0", "InfiniBand service level")
    options.service_level = as_nccl_integer(reader, -1, -1, 15, nccl_service_level)

    setting(
        reader, "PKEY", "NCCL_IB_PKEY", "0",
        "The index of the InfiniBand partition key in the port's table. RoCE ignores it.")
    options.pkey_index = as_nccl_integer(reader, 0, 0, 65535, nccl_pkey_index)

    setting(reader, "MTU", NULL, "the link's", "A lower MTU, for when a switch on the way has one")
    options.mtu = as_mtu(reader, PACKET_BYTES_MIN, 65536)

    setting(
        reader, "LINK_RATE", NULL, "the port's",
        "The link's speed, such as `400G`, if the device reports a wrong one. NCCL and the planner "
        "are told it on every wire. An RDMA NIC is also paced by it, or with 0 by what the engine "
        "measures, as `udp` and Soft-RoCE always are.")
    options.link_mbps = as_rate(reader)

    setting(reader, "PATHS", NULL, "the wire's", "Paths to each peer. 1 turns spraying off.")
    options.paths = as_integer(reader, 0, 1, PATHS_MAX)

    setting(
        reader, "SEND_QPS", NULL, "the wire's",
        "Queue pairs that datagrams may be sent from. 1 allows only the shared one.")
    options.send_qps = as_integer(reader, 0, 1, PATHS_MAX)

    setting(
        reader, "INLINE", NULL, "`on`",
        "`off` never puts a packet inside its work request, for a driver that refuses that")
    options.use_inline = as_switch(reader, True)

    setting(
        reader, "CHAIN_REQUESTS", NULL, "`on`",
        "`off` posts one work request to a call, for a driver that fails on several")
    options.use_chains = as_switch(reader, True)


cdef void read_pipes(Reader* reader, WireOptions* options) noexcept nogil:
    setting(
        reader, "CHUNK_BYTES", NULL, "65536; one packet on Soft-RoCE",
        "The size of a chunk on `direct`, rounded down to a multiple of 128")
    options.chunk_bytes = as_size(reader, PACKET_BYTES_MIN, 1 << 20)

    setting(
        reader, "QPS_PER_PEER", NULL, "`PATHS`, at most 32; 8 on InfiniBand",
        "RC queue pairs that `direct` may send to one peer by")
    options.pipes_per_peer = as_integer(reader, 0, 1, PIPES_MAX)

    setting(
        reader, "QPS_TOTAL", NULL, "1024",
        "RC queue pairs that an engine may send by, and as many again that it may receive by")
    options.pipes_total = as_integer(reader, DIRECT_PIPES_TOTAL, 1, 65536)

    setting(
        reader, "QP_TIMEOUT", NULL, "20 ms; 500 ms on Soft-RoCE",
        "How long an RC queue pair may deliver nothing before it is replaced; 0 is the default")
    options.stall_ns = as_seconds(reader, 0)

    setting(
        reader, "ACK_TIMEOUT", "NCCL_IB_TIMEOUT", "20",
        "The NIC itself resends after 4.096 microseconds times 2 to this power; 0 is never")
    options.ack_timeout = as_nccl_integer(reader, DIRECT_RETRY_EXPONENT, 0, 31, nccl_timeout)

    setting(reader, "RETRY_COUNT", "NCCL_IB_RETRY_CNT", "7", "How many times it does so, at most 7")
    options.retry_count = min(as_nccl_integer(reader, DIRECT_RETRIES, 0, 255, nccl_retry_count), 7)

    setting(
        reader, "ECE", "NCCL_IB_ECE_ENABLE", "`on`",
        "Let the two ends of an RC queue pair agree on their NICs' options, such as selective "
        "repeat (enhanced connection establishment)")
    options.use_ece = as_switch(reader, True)

    setting(
        reader, "PCI_RELAXED_ORDERING", "NCCL_IB_PCI_RELAXED_ORDERING", "2",
        "For registered memory: 0 is off, 1 is on, and 2 is on if libibverbs has it")
    options.relaxed_ordering = as_nccl_integer(reader, 2, 0, 2, nccl_relaxed_ordering)


cdef void read_protocol(Reader* reader, Settings* settings) noexcept nogil:
    cdef int64_t patience_ns = (600 if settings.for_plugin else 30) * <int64_t>SECOND_NS
    setting(
        reader, "PEER_TIMEOUT", NULL, "30 s; 600 s under NCCL",
        "The silence after which a peer has failed; 0 is never. NCCL jobs are expected to survive "
        "debuggers and checkpoints.")
    settings.peer_timeout_ns = as_seconds(reader, patience_ns)

    patience_ns = 30 * <int64_t>SECOND_NS
    if settings.peer_timeout_ns != 0:
        patience_ns = min(patience_ns, settings.peer_timeout_ns)
    setting(
        reader, "CONNECT_TIMEOUT", NULL, "`PEER_TIMEOUT`, at most 30 s",
        "The same, for a peer that has never answered")
    settings.connect_timeout_ns = as_seconds(reader, patience_ns)

    setting(reader, "CREDIT", NULL, "`on`", "`off` disables credit, to measure what it is worth")
    settings.use_credit = as_switch(reader, True)

    setting(reader, "WINDOW", NULL, "`on`", "The same, for the window")
    settings.use_window = as_switch(reader, True)

    setting(
        reader, "STAGGER", NULL, "`on`; `off` [under NCCL](nccl.md#staggering)",
        "`off` gives a collective's transfers equal shares, instead of an order")
    settings.use_stagger = as_switch(reader, not settings.for_plugin)


cdef void read_watch(Reader* reader, WatchOptions* watch) noexcept nogil:
    setting(
        reader, "WATCH", NULL, "`on`",
        "Keep a live report for [`uccl-bench top` and `metrics`](monitoring.md)")
    watch.enabled = as_switch(reader, True)

    setting(reader, "WATCH_DIR", NULL, "`/dev/shm`", "The folder for live reports")
    as_text(reader, watch.folder)

    setting(
        reader, "WATCH_GROUP", NULL, "none",
        "The name or number of a group that may also read reports and dumps")
    as_text(reader, watch.group)

    setting(
        reader, "STALL_TIME", NULL, "20 s",
        "How long a request may make no progress before it is logged and dumped; 0 is for ever")
    watch.stall_ns = as_seconds(reader, 20 * <int64_t>SECOND_NS)

    setting(
        reader, "DUMP_DIR", NULL, "none", "The folder for each engine's state on an error or stall")
    as_text(reader, watch.dump_folder)


cdef void read_memory(Reader* reader, Settings* settings) noexcept nogil:
    setting(
        reader, "GPU_DIRECT", NULL, "`on`",
        "`off` sends Python's [GPU arrays](gpu.md) through host memory on `direct` too")
    settings.use_gpu_direct = as_switch(reader, True)

    setting(
        reader, "KEEP_REGISTERED", NULL, "no limit",
        "How much of Python's GPU memory [stays registered](gpu.md#registrations) between calls. "
        "A bare number is MiB.")
    settings.keep_registered_mib = as_mebibytes(reader, 1 << 30, 1 << 30)


cdef void read_tools(Reader* reader, Settings* settings) noexcept nogil:
    setting(
        reader, "JOB_ID", NULL, "the launcher's",
        "Names the job. Ranks [join each other](cluster.md#which-job-a-rank-belongs-to) only if "
        "it is the same.")
    as_text(reader, settings.job_id)

    setting(
        reader, "TOPOLOGY", NULL, "none",
        "The [topology file](collectives.md#topology-files) that a `Communicator` plans by")
    as_text(reader, settings.topology)

    setting(reader, "TUNER_POLICY", NULL, "none", "The policy file of the [NCCL tuner](tuner.md)")
    as_text(reader, settings.tuner_policy)

    setting(
        reader, "LOG", NULL, "`warn`",
        "What goes to standard error. Under NCCL, `NCCL_DEBUG` decides.")
    settings.log_level = choose(as_choice(reader, "warn, none, info"), LOG_WARN, LOG_NONE, LOG_INFO)


cdef public void settings_read_table(Reader* reader, Settings* settings) noexcept nogil:
    read_devices(reader, settings)
    read_packets(reader, &settings.options)
    read_pipes(reader, &settings.options)
    read_protocol(reader, settings)
    read_watch(reader, &settings.watch)
    read_memory(reader, settings)
    read_tools(reader, settings)
