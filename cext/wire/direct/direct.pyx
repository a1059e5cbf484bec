# Opens and closes the `direct` wire, and sizes it for this NIC and this process's memlock limit.

from libc.errno cimport errno
from libc.stdint cimport uint32_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from cext.base.fault cimport E_MEMORY, E_SETTING, OK, Fault, fault_set
from cext.base.log cimport LOG_INFO, LOG_WARN, log_write
from cext.base.threads cimport pthread_mutex_destroy, pthread_mutex_init
from cext.core.api cimport Config
from cext.core.packet cimport (
    CHUNK_ALIGN, DATA_HEADER_BYTES, PACKET_BYTES_MIN, PIPES_MAX, WIRE_DIRECT)
from cext.wire.direct.direct_chunks cimport (
    chunks_arm, chunks_receive, chunks_start, chunks_transmit)
from cext.wire.direct.direct_ends cimport end_do_step, end_hear
from cext.wire.direct.direct_flush cimport flush_free, flush_start
from cext.wire.direct.direct_memory cimport (
    memory_deregister, memory_deregister_all, memory_probe, memory_register)
from cext.wire.direct.direct_orders cimport orders_destroy_ends
from cext.wire.direct.direct_receives cimport receives_create, receives_fill
from cext.wire.direct.direct_state cimport SLOTS_MAX, Direct, completions_max, slot_memory_bytes
from cext.wire.interface cimport (
    Device, Wire, WireOptions, address_format, memlock_budget, verbs_memlock_limit)
from cext.wire.profiles cimport (
    DIRECT_BURST, DIRECT_CHUNK_BYTES, DIRECT_PIPE_CHUNKS, DIRECT_PIPE_DEPTH,
    DIRECT_PIPES_INFINIBAND, DIRECT_PIPES_PER_PEER, DIRECT_STALL_NS)
from cext.wire.ud.ud_keeper cimport keeper_stop
from cext.wire.ud.ud_packets cimport packets_drain
from cext.wire.ud.ud_state cimport Ud, ud_describe_link, ud_destroy, ud_start
from cext.wire.verbs.verbs cimport ACCESS_RELAXED_ORDERING, verbs_fault
from cext.wire.verbs.verbs_devices cimport verbs_devices
from cext.wire.verbs.verbs_port cimport (
    Port, port_allocate, port_close, port_free, port_is_mlx5, port_open)

cdef enum:
    CHUNK_SHRUNK = 4096         # the least that a memlock limit makes it
    SLOT_BUDGET = DIRECT_PIPE_CHUNKS * DIRECT_CHUNK_BYTES   # for each kind of slot
    SLOTS_COMFORTABLE = 64
    SLOTS_MIN = 16
    NIC_SHARE = 8               # of its queue pairs, for each direction: other engines use it too
    SOFTWARE_STALL_NS = 500000000


cdef public int direct_devices(
    const WireOptions* options, bint or_ud, Device* devices, int* count, Fault* fault,
) noexcept nogil:
    cdef Port port
    cdef int i, status
    if verbs_devices(0 if or_ud else WIRE_DIRECT, options, devices, count, fault) != OK:
        return fault.code
    for i in range(count[0]):
        memset(&port, 0, sizeof(port))
        status = port_open(&port, devices[i].name, fault)
        if status == OK and devices[i].wire == WIRE_DIRECT:
            memory_probe(&port, &devices[i])
        port_close(&port)
        if status != OK:
            return status
    return OK


cdef uint32_t choose_chunk(const Ud* ud, const WireOptions* options) noexcept nogil:
    cdef uint32_t one_packet = ud.datagram_bytes - DATA_HEADER_BYTES
    # Soft-RoCE loses a receive slot whenever a queue pair is closed in the middle of a send.
    cdef uint32_t chunk = options.chunk_bytes or (
        one_packet if ud.port.is_software else DIRECT_CHUNK_BYTES)
    return chunk - chunk % CHUNK_ALIGN


cdef bint shrink(Direct* direct, const WireOptions* options) noexcept nogil:
    # A chunk size that was asked for is kept.
    if (direct.slots <= SLOTS_COMFORTABLE and direct.chunk_bytes > CHUNK_SHRUNK
            and options.chunk_bytes == 0):
        direct.chunk_bytes //= 2
    elif direct.slots > SLOTS_MIN:
        direct.slots = max(direct.slots * 3 // 4, <uint32_t>SLOTS_MIN)
    else:
        return False
    return True


cdef int allocate_slots(
    Direct* direct, const WireOptions* options, uint64_t bytes_max, Fault* fault,
) noexcept nogil:
    cdef const Port* port = &direct.ud.port
    cdef uint32_t wanted = choose_chunk(&direct.ud, options)
    direct.chunk_bytes = wanted
    direct.slots = min(
        max(SLOT_BUDGET // direct.chunk_bytes, <uint32_t>SLOTS_COMFORTABLE), <uint32_t>SLOTS_MAX)
    while (slot_memory_bytes(direct) > bytes_max or <int>direct.slots > port.limits.max_srq_wr
           or completions_max(direct) > port.limits.max_cqe):
        if not shrink(direct, options):
            break
    while port_allocate(port, slot_memory_bytes(direct), &direct.memory, &direct.region, fault):
        if not shrink(direct, options):
            return fault.code
    if direct.chunk_bytes < wanted:
        log_write(
            LOG_WARN, "%s: chunks have %u bytes instead of %u, which is slower, because the "
            "memlock limit is %lu KiB; raise it with `ulimit -l unlimited`", port.name,
            direct.chunk_bytes, wanted, <unsigned long>(verbs_memlock_limit() >> 10))
    return OK


cdef int create_queues(Direct* direct, Fault* fault) noexcept nogil:
    cdef const Port* port = &direct.ud.port
    direct.completions = port.verbs.create_cq(
        port.context, completions_max(direct), NULL, direct.ud.channel, 0)
    if direct.completions == NULL:
        return verbs_fault(fault, port.name, "create a completion queue", errno)
    direct.receives.may_leak = not port_is_mlx5(port)
    if receives_create(direct, fault) != OK or receives_fill(direct, fault) != OK:
        return fault.code
    return chunks_start(direct, fault)


cdef int choose_pipes(const Ud* ud, const WireOptions* options) noexcept nogil:
    # Without a UDP header, a label changes nothing that switches hash. But under InfiniBand's
    # adaptive routing, a chunk's send may wait in the NIC until its write has been acknowledged,
    # and only other queue pairs can use the link meanwhile.
    if not ud.port.is_ethernet:
        return options.paths or DIRECT_PIPES_INFINIBAND
    return 1 if ud.sources[0].roce_version != 2 else options.paths or DIRECT_PIPES_PER_PEER


cdef void configure(
    Direct* direct, const Device* device, const WireOptions* options,
) noexcept nogil:
    cdef Ud* ud = &direct.ud
    cdef Config* config = &ud.wire.config
    cdef bint software = ud.port.is_software
    cdef char text[46]
    config.wire = WIRE_DIRECT
    # Peers refuse less. A chunk of the smallest packet is rounded down, by them as it was here.
    config.packet_bytes = max(DATA_HEADER_BYTES + direct.chunk_bytes, <uint32_t>PACKET_BYTES_MIN)
    config.capacity = config.pipe_chunks = direct.slots
    config.pipes_total = min(options.pipes_total, max(ud.port.limits.max_qp // NIC_SHARE, 1))
    config.pipes_per_peer = min(
        options.pipes_per_peer or choose_pipes(ud, options), <int>PIPES_MAX,
        <int>config.pipes_total)
    config.pipe_depth = min(
        max(direct.slots // config.pipes_per_peer, <uint32_t>DIRECT_PIPE_DEPTH), direct.slots,
        <uint32_t>(ud.port.limits.max_qp_wr - 1) // 2)
    config.burst_max = 1 if software else DIRECT_BURST
    config.stall_ns = options.stall_ns or (SOFTWARE_STALL_NS if software else DIRECT_STALL_NS)
    config.use_fence = True
    address_format(&config.address, text)
    snprintf(
        ud.wire.description, sizeof(ud.wire.description),
        "GID %d (%s), QP %u, MTU %u, %u-byte chunks, up to %u path%s (RC QPs) to a peer and %u in "
        "all", device.gid_index, text, config.address.port, ud.datagram_bytes, direct.chunk_bytes,
        config.pipes_per_peer, <const char*>"s" + (config.pipes_per_peer == 1), config.pipes_total)
    ud_describe_link(ud)


cdef int choose_ordering(Direct* direct, const WireOptions* options, Fault* fault) noexcept nogil:
    if options.relaxed_ordering == 0:
        return OK
    if direct.ud.port.verbs.reg_mr_iova2 != NULL:
        direct.relaxed_access = ACCESS_RELAXED_ORDERING
    elif options.relaxed_ordering == 1:
        return fault_set(
            fault, E_SETTING, "this libibverbs has no relaxed ordering; update rdma-core, or unset "
            "UCCL_PY_PCI_RELAXED_ORDERING and NCCL_IB_PCI_RELAXED_ORDERING")
    else:
        log_write(LOG_INFO, "this libibverbs has no relaxed ordering")
    return OK


cdef int start(
    Direct* direct, const Device* device, const WireOptions* options, Fault* fault,
) noexcept nogil:
    cdef uint64_t bytes_max = memlock_budget()
    direct.ud.only_control = True
    if ud_start(&direct.ud, device, options, bytes_max // 4, fault) != OK:
        return fault.code
    direct.use_ece = options.use_ece and direct.ud.port.verbs.set_ece != NULL
    direct.ack_timeout = options.ack_timeout
    direct.retry_count = options.retry_count
    if (choose_ordering(direct, options, fault) != OK
            or allocate_slots(direct, options, bytes_max - bytes_max // 4, fault) != OK
            or create_queues(direct, fault) != OK):
        return fault.code
    configure(direct, device, options)
    return OK


cdef void destroy(Direct* direct) noexcept nogil:
    cdef const Port* port = &direct.ud.port
    keeper_stop(&direct.ud)
    orders_destroy_ends(direct)
    if direct.receives.queue != NULL:
        port.verbs.destroy_srq(direct.receives.queue)
    if direct.completions != NULL:
        port.verbs.destroy_cq(direct.completions)
    if direct.region != NULL:
        port_free(port, slot_memory_bytes(direct), direct.memory, direct.region)
    memory_deregister_all(direct)
    pthread_mutex_destroy(&direct.registry_lock)
    flush_free(direct)
    free(direct.sends)
    ud_destroy(&direct.ud)


cdef void close_wire(Wire* wire) noexcept nogil:
    packets_drain(<Ud*>wire)
    destroy(<Direct*>wire)


cdef public int direct_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault,
) noexcept nogil:
    cdef Direct* direct = <Direct*>calloc(1, sizeof(Direct))
    if direct == NULL:
        return fault_set(fault, E_MEMORY, "no memory for the direct wire")
    cdef Wire* made = &direct.ud.wire
    made.receive = chunks_receive
    made.transmit = chunks_transmit
    made.arm = chunks_arm
    made.close = close_wire
    made.register_memory = memory_register
    made.deregister_memory = memory_deregister
    made.flush = flush_start
    direct.ud.do_pipe_chore = end_do_step
    direct.ud.hear = end_hear
    pthread_mutex_init(&direct.registry_lock, NULL)
    if start(direct, device, options, fault) != OK:
        destroy(direct)
        return fault.code
    wire[0] = made
    return OK
