# Every setting: its name, NCCL's variable for it, its default, its meaning, and what it accepts.
# The variables, keyword arguments, config files and the table in docs/settings.md follow from this.
# After a change, run `python -m uccl_bench.reference docs/settings.md`.

from cext.base.log cimport LOG_INFO, LOG_NONE, LOG_WARN
from cext.core.packet cimport PACKET_BYTES_MIN, PATHS_MAX, PIPES_MAX
from cext.settings.nccl_numbers cimport (
    nccl_gid_index, nccl_pkey_index, nccl_relaxed_ordering, nccl_retry_count, nccl_roce_version,
    nccl_service_level, nccl_timeout, nccl_traffic_class)
from cext.settings.setting_rows cimport (
    as_address_range, as_choice, as_family, as_filter, as_integer, as_mebibytes, as_mtu,
    as_nccl_integer, as_port_range, as_rate_mbps, as_size, as_switch, as_text, as_time_ns, setting)
from cext.wire.profiles cimport DIRECT_PIPES_TOTAL, DIRECT_RETRIES, DIRECT_RETRY_EXPONENT

cdef enum:
    SECOND_NS = 1000000000
    PEER_TIMEOUT_S = 30             # far longer than any pause of a healthy host or network
    PLUGIN_PEER_TIMEOUT_S = 600     # NCCL jobs are expected to survive debuggers and checkpoints
    CONNECT_TIMEOUT_S = 30          # a peer that gave out a handle is running, so it answers soon
    STALL_TIME_S = 20               # so that a stall is logged before PEER_TIMEOUT_S ends it
    RETRY_COUNT_MAX = 7             # a QP has three bits for it
    UNLIMITED_MIB = 1 << 30


cdef inline bint by_own_name(const Reader* reader) noexcept nogil:
    return reader.found.value != NULL and not reader.found.by_nccl_name


cdef void read_gid(Reader* reader, Settings* settings) noexcept nogil:
    cdef WireOptions* options = &settings.options
    setting(
        reader, "GID_INDEX", "NCCL_IB_GID_INDEX", "-1",
        "The index of the GID to use. With -1 the engine chooses.")
    options.gid_index = as_nccl_integer(reader, -1, -1, 255, nccl_gid_index)

    setting(
        reader, "ROCE_VERSION", "NCCL_IB_ROCE_VERSION_NUM", "2",
        "The RoCE version of the GID to choose")
    options.roce_version = as_nccl_integer(reader, 2, 1, 2, nccl_roce_version)
    cdef bint is_required = by_own_name(reader)

    setting(
        reader, "ADDR_FAMILY", "NCCL_IB_ADDR_FAMILY", "IPv4 first",
        "The address family of the GID to choose")
    options.rdma_family = as_family(reader)
    is_required |= by_own_name(reader)

    setting(
        reader, "ADDR_RANGE", "NCCL_IB_ADDR_RANGE", "any",
        "Only addresses in this range are used. NCCL's variable applies to RDMA alone.")
    as_address_range(reader, options)
    is_required |= by_own_name(reader)
    settings.gid_rules_are_hints = not is_required and (
        options.roce_version != 2 or options.rdma_family != 0 or options.range_bits != 0)


cdef void read_devices(Reader* reader, Settings* settings) noexcept nogil:
    cdef WireOptions* options = &settings.options
    setting(
        reader, "WIRE", NULL, "`auto`",
        "The [wire](wires.md). `auto` is `direct` on an RDMA NIC, and `ud` on Soft-RoCE or a NIC "
        "without shared receive queues. With no RDMA device, the NCCL plugin refuses to start; "
        "Python warns and uses `udp`, unless `HCA` is set.")
    settings.wire = as_choice(reader, "auto, udp, ud, direct")      # in the order of WIRE_

    setting(
        reader, "SHARED_MEMORY", NULL, "`auto`",
        "Whether peers on one host use [shared memory](wires.md#shared-memory). With `auto` they "
        "do unless `WIRE` names a wire. The NCCL plugin never does.")
    cdef int sharing = as_choice(reader, "auto, on, off")
    settings.use_shared_memory = not settings.for_plugin and (
        sharing == 1 or sharing == 0 == settings.wire)

    setting(reader, "HCA", "NCCL_IB_HCA", "all", "The RDMA devices to use, as a [filter](#filters)")
    as_filter(reader, options.hca, 1)

    setting(
        reader, "MERGE_VFS", "NCCL_IB_MERGE_VFS", "`on`",
        "NCCL sees a card's virtual functions as [one PCI device](nccl.md#devices).")
    settings.merge_vfs = as_switch(reader, True)

    setting(
        reader, "MERGE_NICS", "NCCL_IB_MERGE_NICS", "`on`",
        "NCCL may [fuse ports](nccl.md#fused-ports).")
    settings.merge_nics = as_switch(reader, True)

    read_gid(reader, settings)

    setting(
        reader, "IFNAME", "NCCL_SOCKET_IFNAME", "see [filters](#filters)",
        "The interfaces for `udp`, as a [filter](#filters)")
    as_filter(reader, options.ifname, 2)

    setting(
        reader, "SOCKET_FAMILY", "NCCL_SOCKET_FAMILY", "IPv4 first",
        "The address family for `udp`. Link-local addresses are not used.")
    options.socket_family = as_family(reader)

    setting(
        reader, "PORT_RANGE", NULL, "any",
        "The TCP and UDP ports that may be used, for [firewalls](cluster.md#firewalls)")
    as_port_range(reader, options)


cdef void read_packets(Reader* reader, WireOptions* options) noexcept nogil:
    setting(
        reader, "TC", "NCCL_IB_TC", "0",
        "The traffic class, as a whole byte with DSCP in the upper six bits")
    options.traffic_class = as_nccl_integer(reader, -1, -1, 255, nccl_traffic_class)

    setting(
        reader, "CONTROL_TC", "NCCL_IB_FIFO_TC", "as `TC`",
        "The traffic class of control packets, such as ACKs and grants")
    options.control_traffic_class = as_nccl_integer(reader, -1, -1, 255, nccl_traffic_class)

    setting(reader, "SL", "NCCL_IB_SL", "0", "The InfiniBand service level")
    options.service_level = as_nccl_integer(reader, -1, -1, 15, nccl_service_level)

    setting(
        reader, "PKEY", "NCCL_IB_PKEY", "0",
        "The index of the InfiniBand partition key in the port's table. RoCE ignores it.")
    options.pkey_index = as_nccl_integer(reader, 0, 0, 65535, nccl_pkey_index)

    setting(
        reader, "MTU", NULL, "the link's",
        "A lower MTU than the link's, if a switch on the path needs it")
    options.mtu = as_mtu(reader, PACKET_BYTES_MIN, 65536)

    setting(
        reader, "LINK_RATE", NULL, "the port's",
        "The [link's speed](wires.md#link-speed), such as `400G`, for NCCL, the planner and the "
        "engine's first estimate. With 0 the engine starts without one, as it does by default on "
        "`udp` and Soft-RoCE.")
    options.link_mbps = as_rate_mbps(reader)

    setting(
        reader, "PATHS", NULL, "the wire's",
        "The number of paths to each peer. 1 turns spraying off.")
    options.paths = as_integer(reader, 0, 1, PATHS_MAX)

    setting(
        reader, "SEND_QPS", NULL, "the wire's",
        "How many QPs may send datagrams. 1 allows only the shared QP.")
    options.send_qps = as_integer(reader, 0, 1, PATHS_MAX)

    setting(
        reader, "INLINE", NULL, "`on`",
        "`off` never puts a packet inside its work request, for a driver that refuses that.")
    options.use_inline = as_switch(reader, True)

    setting(
        reader, "CHAIN_REQUESTS", NULL, "`on`",
        "`off` posts work requests one at a time, for a driver that fails on chains.")
    options.use_chains = as_switch(reader, True)

    setting(
        reader, "TIMESTAMPS", NULL, "`on`",
        "`off` never asks an RDMA NIC for [timestamps](wires.md#timestamps).")
    options.use_timestamps = as_switch(reader, True)


cdef void read_direct_wire(Reader* reader, WireOptions* options) noexcept nogil:
    setting(
        reader, "CHUNK_BYTES", NULL, "65536; one packet on Soft-RoCE",
        "The largest chunk on `direct`, rounded down to whole packets. One with unregistered "
        "memory at either end has at most 16 KiB.")
    options.chunk_bytes = as_size(reader, PACKET_BYTES_MIN, 1 << 20)

    setting(
        reader, "QPS_PER_PEER", NULL, "`PATHS`, at most 32; 8 on InfiniBand",
        "How many RC QPs may send to one peer on `direct`")
    options.pipes_per_peer = as_integer(reader, 0, 1, PIPES_MAX)

    setting(
        reader, "QPS_TOTAL", NULL, "16384",
        "The most RC QPs that an engine may send on, up to an eighth of the NIC's. It may receive "
        "on as many more.")
    options.pipes_total = as_integer(reader, DIRECT_PIPES_TOTAL, 1, 65536)

    setting(
        reader, "QP_TIMEOUT", NULL, "20 ms; 500 ms on Soft-RoCE",
        "How long an RC QP may deliver nothing before it is replaced. 0 means the default.")
    options.stall_ns = as_time_ns(reader, 0)

    setting(
        reader, "ACK_TIMEOUT", "NCCL_IB_TIMEOUT", "20",
        "The NIC itself resends after 4.096 microseconds times 2 to this power. 0 means never.")
    options.ack_timeout = as_nccl_integer(reader, DIRECT_RETRY_EXPONENT, 0, 31, nccl_timeout)

    setting(
        reader, "RETRY_COUNT", "NCCL_IB_RETRY_CNT", "7",
        "How many times the NIC itself resends, at most 7")
    options.retry_count = min(
        as_nccl_integer(reader, DIRECT_RETRIES, 0, 255, nccl_retry_count), <int>RETRY_COUNT_MAX)

    setting(
        reader, "ECE", "NCCL_IB_ECE_ENABLE", "`on`",
        "Enhanced connection establishment lets two NICs agree on options such as selective "
        "repeat.")
    options.use_ece = as_switch(reader, True)

    setting(
        reader, "PCI_RELAXED_ORDERING", "NCCL_IB_PCI_RELAXED_ORDERING", "2",
        "Relaxed ordering for MRs is off with 0, on with 1, and with 2 on if libibverbs has it.")
    options.relaxed_ordering = as_nccl_integer(reader, 2, 0, 2, nccl_relaxed_ordering)


cdef void read_protocol(Reader* reader, Settings* settings) noexcept nogil:
    cdef int64_t default_s = PLUGIN_PEER_TIMEOUT_S if settings.for_plugin else PEER_TIMEOUT_S
    setting(
        reader, "PEER_TIMEOUT", NULL, "30 s; 600 s under NCCL",
        "A peer that is silent this long has failed. 0 means never. NCCL jobs are expected to "
        "survive debuggers and checkpoints.")
    settings.peer_timeout_ns = as_time_ns(reader, default_s * SECOND_NS)

    cdef int64_t default_ns = CONNECT_TIMEOUT_S * <int64_t>SECOND_NS
    if settings.peer_timeout_ns != 0:
        default_ns = min(default_ns, settings.peer_timeout_ns)
    setting(
        reader, "CONNECT_TIMEOUT", NULL, "`PEER_TIMEOUT`, at most 30 s",
        "How long to wait for a peer that has never answered")
    settings.connect_timeout_ns = as_time_ns(reader, default_ns)

    setting(
        reader, "FAILOVER", NULL, "`on`",
        "`off` opens no [spare NIC](ports.md), so a dead port fails the job.")
    settings.use_failover = as_switch(reader, True)

    setting(reader, "CREDIT", NULL, "`on`", "`off` disables credit, to measure what it is worth.")
    settings.use_credit = as_switch(reader, True)

    setting(
        reader, "WINDOW", NULL, "`on`",
        "`off` disables the congestion window, to measure what it is worth.")
    settings.use_window = as_switch(reader, True)

    setting(
        reader, "STAGGER", NULL, "`on`; `off` [under NCCL](nccl.md#staggering)",
        "`off` gives a collective's messages equal shares, instead of an order.")
    settings.use_stagger = as_switch(reader, not settings.for_plugin)


cdef void read_monitoring(Reader* reader, MonitorOptions* options) noexcept nogil:
    setting(
        reader, "WATCH", NULL, "`on`",
        "Each engine keeps a live report for [`uccl-bench top` and `metrics`](monitoring.md).")
    options.keeps_live_report = as_switch(reader, True)

    setting(reader, "WATCH_DIR", NULL, "`/dev/shm`", "The folder for live reports")
    as_text(reader, options.live_folder)

    setting(
        reader, "WATCH_GROUP", NULL, "none",
        "The name or number of a group that may also read reports and dumps")
    as_text(reader, options.group)

    setting(
        reader, "STALL_TIME", NULL, "20 s",
        "A request that makes no progress this long is logged and dumped. 0 means never.")
    options.stall_ns = as_time_ns(reader, STALL_TIME_S * <int64_t>SECOND_NS)

    setting(
        reader, "DUMP_DIR", NULL, "none",
        "The folder into which engines dump their state on an error or stall")
    as_text(reader, options.dump_folder)


cdef void read_memory(Reader* reader, Settings* settings) noexcept nogil:
    setting(
        reader, "GPU_DIRECT", NULL, "`on`",
        "`off` sends Python's [GPU arrays](gpu.md) through host memory even on `direct`.")
    settings.use_gpu_direct = as_switch(reader, True)

    setting(
        reader, "KEEP_REGISTERED", NULL, "no limit",
        "How much of Python's GPU memory [stays registered](gpu.md#registrations) between calls. A "
        "bare number is MiB.")
    settings.keep_registered_mib = as_mebibytes(reader, UNLIMITED_MIB, UNLIMITED_MIB)


cdef void read_job(Reader* reader, Settings* settings) noexcept nogil:
    setting(
        reader, "JOB_ID", NULL, "the launcher's",
        "The job's name. Ranks [join each other](cluster.md#which-job-a-rank-belongs-to) only if "
        "it is the same.")
    as_text(reader, settings.job_id)

    setting(
        reader, "TOPOLOGY", NULL, "none",
        "The [topology file](collectives.md#topology-files) that a `Communicator` plans by")
    as_text(reader, settings.topology)

    setting(
        reader, "TUNER_POLICY", NULL, "none",
        "The policy file of the [NCCL tuner](nccl.md#the-tuner)")
    as_text(reader, settings.tuner_policy)

    setting(
        reader, "LOG", NULL, "`warn`",
        "What goes to standard error. Under NCCL, `NCCL_DEBUG` decides.")
    cdef int level = as_choice(reader, "warn, none, info")
    settings.log_level = LOG_WARN if level == 0 else LOG_NONE if level == 1 else LOG_INFO


cdef public void settings_read_table(Reader* reader, Settings* settings) noexcept nogil:
    read_devices(reader, settings)
    read_packets(reader, &settings.options)
    read_direct_wire(reader, &settings.options)
    read_protocol(reader, settings)
    read_monitoring(reader, &settings.monitor)
    read_memory(reader, settings)
    read_job(reader, settings)
