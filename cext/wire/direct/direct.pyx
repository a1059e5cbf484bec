# Opens and closes the `direct` wire, and sizes it for this NIC and this process's memlock limit.

from libc.stdint cimport uint32_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free

from cext.base.fault cimport E_MEMORY, E_SETTING, OK, fault_set
from cext.base.log cimport LOG_INFO, LOG_WARN, log_write
from cext.base.threads cimport pthread_mutex_destroy, pthread_mutex_init
from cext.core.api cimport Config
from cext.core.packet cimport (
    CHUNK_ALIGN, DATA_HEADER_BYTES, PACKET_BYTES_MIN, PIPES_MAX, WIRE_DIRECT)
from cext.wire.direct.direct_commands cimport direct_destroy_all_qps
from cext.wire.direct.direct_data_path cimport (
    direct_arm, direct_init_data_path, direct_receive, direct_transmit)
from cext.wire.direct.direct_flush cimport flusher_add, flusher_free
from cext.wire.direct.direct_mr cimport direct_deregister, direct_deregister_all, direct_register
from cext.wire.direct.direct_rc_qp cimport rc_qp_init, rc_qp_on_async_event
from cext.wire.direct.direct_srq cimport srq_start
from cext.wire.direct.direct_state cimport HEADROOM, Direct, all_slots_bytes, cq_depth
from cext.wire.interface cimport (
    ADDRESS_TEXT_BYTES, address_format, memlock_budget, verbs_memlock_limit)
from cext.wire.profiles cimport (
    DIRECT_CAPACITY_PER_SLOT, DIRECT_CHUNK_BYTES, DIRECT_COPY_BYTES,
    DIRECT_PIPE_DEPTH, DIRECT_PIPE_DEPTH_MAX, DIRECT_PIPES_INFINIBAND, DIRECT_PIPES_PER_PEER,
    DIRECT_RECV_SLOTS, DIRECT_SEND_SLOTS, DIRECT_STALL_NS)
from cext.wire.ud.ud cimport ud_destroy, ud_start
from cext.wire.ud.ud_packets cimport ud_begin_close
from cext.wire.ud.ud_state cimport Ud
from cext.wire.verbs.completion_queue cimport cq_create, cq_describe, cq_destroy
from cext.wire.verbs.verbs cimport ACCESS_RELAXED_ORDERING
from cext.wire.verbs.verbs_port cimport Port, port_allocate, port_free

cdef enum:
    # Where memory is short, the send slots are first cut to SLOTS_COMFORTABLE, and the receive
    # slots in proportion. Then every slot is halved, down to one packet of the largest MTU, and
    # only then are they cut further.
    SLOTS_COMFORTABLE = 64
    COPY_BYTES_MIN = 4096
    SLOTS_MIN = 16
    UD_MEMORY_SHARE = 4         # control packets get 1/4 of the memlock budget, and chunks the rest
    PIPE_SLOT_SHARE = 4         # a pipe holds 1/4 of the send slots at most, to save locked memory
    PIPE_PLACES_MIN = 8         # chunks; a send queue for fewer would still lock a whole page
    NIC_QP_SHARE = 8            # each direction takes 1/8 of the NIC's QPs, as other engines use it
    # Soft-RoCE is too slow to have a use for more slots each way, or for more bytes in flight.
    SOFTWARE_SLOTS = 1024
    SOFTWARE_FLIGHT_BYTES = 16 << 20
    SOFTWARE_STALL_NS = 500000000   # Soft-RoCE's kernel threads can wait long for a CPU


cdef uint32_t choose_chunk_bytes(const Ud* ud, const WireOptions* options) noexcept nogil:
    # Soft-RoCE loses a receive slot whenever a QP is destroyed in the middle of a send, so there a
    # chunk is one packet.
    cdef uint32_t chunk_bytes = options.chunk_bytes or (
        ud.mtu - DATA_HEADER_BYTES if ud.port.is_software else DIRECT_CHUNK_BYTES)
    return chunk_bytes - chunk_bytes % CHUNK_ALIGN


cdef size_t buffer_bytes(const Direct* direct) noexcept nogil:
    return all_slots_bytes(direct) + HEADROOM


cdef uint32_t choose_send_slots(const Direct* direct) noexcept nogil:
    if not direct.ud.port.is_software:
        return DIRECT_SEND_SLOTS
    return min(
        max(SOFTWARE_FLIGHT_BYTES // direct.chunk_bytes, <uint32_t>SLOTS_COMFORTABLE),
        <uint32_t>SOFTWARE_SLOTS)


cdef void set_slots(Direct* direct, uint32_t send_slots) noexcept nogil:
    direct.send_slots = direct.recv_slots = send_slots
    if not direct.ud.port.is_software:
        direct.recv_slots = send_slots * DIRECT_RECV_SLOTS // DIRECT_SEND_SLOTS


cdef bint shrink_buffers(Direct* direct) noexcept nogil:
    # Halves the slots' size, or gives up a quarter of them. Returns False if nothing can be spared.
    if direct.send_slots <= SLOTS_COMFORTABLE and direct.copy_bytes > COPY_BYTES_MIN:
        direct.copy_bytes = max(direct.copy_bytes // 2, <uint32_t>COPY_BYTES_MIN)
        direct.copy_bytes -= direct.copy_bytes % CHUNK_ALIGN
    elif direct.send_slots > SLOTS_MIN:
        set_slots(direct, max(direct.send_slots * 3 // 4, <uint32_t>SLOTS_MIN))
    else:
        return False
    return True


cdef int allocate_buffers(
    Direct* direct, const WireOptions* options, uint64_t bytes_max, Fault* fault,
) noexcept nogil:
    cdef const Port* port = &direct.ud.port
    direct.chunk_bytes = choose_chunk_bytes(&direct.ud, options)
    cdef uint32_t wanted = min(direct.chunk_bytes, <uint32_t>DIRECT_COPY_BYTES)
    direct.copy_bytes = wanted
    set_slots(direct, choose_send_slots(direct))
    while (buffer_bytes(direct) > bytes_max or <int>direct.recv_slots > port.device_attr.max_srq_wr
           or cq_depth(direct) > port.device_attr.max_cqe):
        if not shrink_buffers(direct):
            break
    while port_allocate(port, buffer_bytes(direct), &direct.memory, &direct.mr, fault) != OK:
        if not shrink_buffers(direct):
            return fault.code
    if direct.copy_bytes < wanted:
        log_write(
            LOG_WARN, "%s: only %u chunks can be in flight, and those of unregistered memory have "
            "%u bytes instead of %u. That is slower, and is because the memlock limit is %lu KiB; "
            "raise it with `ulimit -l unlimited`", port.name, direct.send_slots, direct.copy_bytes,
            wanted, <unsigned long>(verbs_memlock_limit() >> 10))
    return OK


cdef int create_queues(Direct* direct, Fault* fault) noexcept nogil:
    cdef Ud* ud = &direct.ud
    if (cq_create(&direct.cq, &ud.port, &ud.clock, ud.channel, cq_depth(direct), fault) != OK
            or srq_start(direct, fault) != OK):
        return fault.code
    return direct_init_data_path(direct, fault)


cdef int choose_pipes_per_peer(const Ud* ud, const WireOptions* options) noexcept nogil:
    # Without a UDP header, a flow label changes nothing that switches hash. But under InfiniBand's
    # adaptive routing, a chunk's send may wait in the NIC until its write has been acknowledged,
    # and only other QPs can use the link meanwhile.
    if not ud.port.is_ethernet:
        return options.paths or DIRECT_PIPES_INFINIBAND
    return 1 if ud.control.sources[0].roce_version != 2 else options.paths or DIRECT_PIPES_PER_PEER


cdef uint32_t choose_pipe_depth(const Direct* direct, uint32_t pipes_per_peer) noexcept nogil:
    # A send queue holds two WRs for each chunk, and one empty write. Drivers round its size up to a
    # power of two, so the empty write takes the place of a chunk, or it would double the memory.
    cdef uint32_t places = min(
        max(direct.send_slots // pipes_per_peer, <uint32_t>DIRECT_PIPE_DEPTH),
        <uint32_t>DIRECT_PIPE_DEPTH_MAX,
        max(direct.send_slots // PIPE_SLOT_SHARE, <uint32_t>PIPE_PLACES_MIN))
    return min(
        places - 1, direct.send_slots, <uint32_t>(direct.ud.port.device_attr.max_qp_wr - 1) // 2)


cdef void fill_config(
    Direct* direct, const Device* device, const WireOptions* options,
) noexcept nogil:
    cdef Ud* ud = &direct.ud
    cdef Config* config = &ud.wire.config
    cdef bint software = ud.port.is_software
    cdef char text[ADDRESS_TEXT_BYTES]
    config.wire = WIRE_DIRECT
    # Peers refuse packets below the minimum. They round a chunk down to CHUNK_ALIGN, as
    # choose_chunk_bytes does, so claiming the minimum does not make chunks larger.
    config.packet_bytes = max(DATA_HEADER_BYTES + direct.chunk_bytes, <uint32_t>PACKET_BYTES_MIN)
    config.copy_bytes = direct.copy_bytes
    config.pipe_chunks = direct.send_slots
    config.pipe_capacity = direct.recv_slots * (1 if software else <int>DIRECT_CAPACITY_PER_SLOT)
    config.pipes_total = min(
        options.pipes_total, max(ud.port.device_attr.max_qp // NIC_QP_SHARE, 1))
    config.pipes_per_peer = min(
        options.pipes_per_peer or choose_pipes_per_peer(ud, options), <int>PIPES_MAX,
        <int>config.pipes_total)
    config.pipe_depth = choose_pipe_depth(direct, config.pipes_per_peer)
    config.burst_max = 1
    config.stall_ns = options.stall_ns or (SOFTWARE_STALL_NS if software else DIRECT_STALL_NS)
    config.use_fence = True
    address_format(&config.address, text)
    snprintf(
        ud.wire.description, sizeof(ud.wire.description),
        "GID %d (%s), QP %u, MTU %u, %u-byte chunks, %u + %u slots of %u bytes, up to %u path%s "
        "(RC QPs) to a peer and %u in all, %s", device.gid_index, text, config.address.port, ud.mtu,
        direct.chunk_bytes, direct.send_slots, direct.recv_slots, direct.copy_bytes,
        config.pipes_per_peer, <const char*>"s" + (config.pipes_per_peer == 1), config.pipes_total,
        cq_describe(&direct.cq))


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
    cdef uint64_t ud_bytes = bytes_max // UD_MEMORY_SHARE
    direct.ud.control.on_async_event = rc_qp_on_async_event
    direct.ud.control.event_context = direct
    rc_qp_init(direct, &direct.flusher.rc)
    if ud_start(&direct.ud, device, options, ud_bytes, False, fault) != OK:
        return fault.code
    direct.use_ece = options.use_ece and direct.ud.port.verbs.set_ece != NULL
    direct.ack_timeout = options.ack_timeout
    direct.retry_count = options.retry_count
    if (choose_ordering(direct, options, fault) != OK
            or allocate_buffers(direct, options, bytes_max - ud_bytes, fault) != OK
            or create_queues(direct, fault) != OK):
        return fault.code
    fill_config(direct, device, options)
    return OK


cdef void destroy(Direct* direct) noexcept nogil:
    cdef const Port* port = &direct.ud.port
    direct_destroy_all_qps(direct)
    if direct.srq.srq != NULL:
        port.verbs.destroy_srq(direct.srq.srq)
    cq_destroy(&direct.cq)
    if direct.mr != NULL:
        port_free(port, buffer_bytes(direct), direct.memory, direct.mr)
    direct_deregister_all(direct)
    pthread_mutex_destroy(&direct.mrs_lock)
    flusher_free(direct)
    free(direct.slots)
    ud_destroy(&direct.ud)


cdef void close_wire(Wire* wire) noexcept nogil:
    ud_begin_close(<Ud*>wire)
    destroy(<Direct*>wire)


cdef public int direct_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault,
) noexcept nogil:
    cdef Direct* direct = <Direct*>calloc(1, sizeof(Direct))
    if direct == NULL:
        return fault_set(fault, E_MEMORY, "no memory for the direct wire")
    cdef Wire* base = &direct.ud.wire
    base.receive = direct_receive
    base.transmit = direct_transmit
    base.arm = direct_arm
    base.close = close_wire
    base.register_memory = direct_register
    base.deregister_memory = direct_deregister
    base.flush = flusher_add
    pthread_mutex_init(&direct.mrs_lock, NULL)
    if start(direct, device, options, fault) != OK:
        destroy(direct)
        return fault.code
    wire[0] = base
    return OK
