from libc.errno cimport EADDRNOTAVAIL, EINVAL, errno
from libc.stdint cimport uint32_t
from libc.string cimport memset

from cext.base.clock cimport clock_ns
from cext.base.fault cimport OK
from cext.base.log cimport LOG_WARN, log_write
from cext.wire.direct.direct_receives cimport receives_create
from cext.wire.direct.direct_state cimport (
    FLUSH_DEPTH, STEP_CONNECT, STEP_DESTROY, STEP_JOIN, STEP_LOOP, STEP_OPEN, STEP_RENEW, STEP_STOP,
    Direct, End)
from cext.wire.interface cimport address_format
from cext.wire.ud.ud_handles cimport handles_describe
from cext.wire.ud.ud_state cimport Chore, Ud, may_warn
from cext.wire.verbs.verbs cimport (
    IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE, IBV_EVENT_QP_ACCESS_ERR, IBV_EVENT_QP_FATAL,
    IBV_EVENT_QP_LAST_WQE_REACHED, IBV_EVENT_QP_REQ_ERR, IBV_QP_ACCESS_FLAGS, IBV_QP_AV,
    IBV_QP_DEST_QPN, IBV_QP_MAX_DEST_RD_ATOMIC, IBV_QP_MAX_QP_RD_ATOMIC, IBV_QP_MIN_RNR_TIMER,
    IBV_QP_PATH_MTU, IBV_QP_PKEY_INDEX, IBV_QP_PORT, IBV_QP_RETRY_CNT, IBV_QP_RNR_RETRY,
    IBV_QP_RQ_PSN, IBV_QP_SQ_PSN, IBV_QP_STATE, IBV_QP_TIMEOUT, IBV_QPS_ERR, IBV_QPS_INIT,
    IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPT_RC, Ece, ibv_async_event, ibv_qp_attr, ibv_qp_init_attr,
    verbs_fault)
from cext.wire.verbs.verbs_port cimport port_create_pair

cdef enum:
    INLINE_BYTES = 64       # enough for a chunk's header
    SEQUENCE_MASK = 0xffffff
    RNR_TIMER = 12          # 0.64 ms before a send that found no slot is tried again
    RNR_FOR_EVER = 7
    READS_MAX = 16
    STOP_WAIT_NS = 200000000
    SILENT_STOP_WAIT_NS = 1000000


cdef bint fail(End* end, const char* action, int error) noexcept nogil:
    end.action = action
    end.error = error or EINVAL     # some providers fail without setting errno
    return False


cdef bint modify(
    Direct* direct, End* end, ibv_qp_attr* attributes, int state, int fields, const char* action,
) noexcept nogil:
    attributes.qp_state = state
    cdef int error = direct.ud.port.verbs.modify_qp(
        end.queue_pair, attributes, IBV_QP_STATE | fields)
    return error == 0 or fail(end, action, error)


cdef bint create(Direct* direct, End* end, uint32_t sends, int access) noexcept nogil:
    cdef Ud* ud = &direct.ud
    cdef ibv_qp_init_attr wanted
    cdef ibv_qp_attr attributes
    memset(&wanted, 0, sizeof(wanted))
    wanted.qp_type = IBV_QPT_RC
    wanted.qp_context = end
    wanted.send_cq = wanted.recv_cq = direct.completions
    wanted.cap.max_send_wr = sends
    wanted.cap.max_send_sge = 2 if end.outgoing else 1
    wanted.cap.max_inline_data = INLINE_BYTES if end.outgoing else 0
    if end.step == STEP_JOIN:
        wanted.srq = direct.receives.queue
    else:
        wanted.cap.max_recv_wr = wanted.cap.max_recv_sge = 1
    end.queue_pair = port_create_pair(&ud.port, &wanted)
    if end.queue_pair == NULL:
        return fail(end, "create an RC queue pair", errno)
    end.inline_bytes = wanted.cap.max_inline_data
    end.local.number = end.queue_pair.qp_num
    end.local.mtu = ud.datagram_bytes
    # Numbers are reused, and a late packet for the last holder must not fit this one's sequence.
    end.local.sequence = (<uint32_t>clock_ns() * 2654435761u >> 8) & SEQUENCE_MASK
    memset(&attributes, 0, sizeof(attributes))
    attributes.port_num = ud.port.number
    attributes.pkey_index = ud.port.pkey_index
    attributes.qp_access_flags = access
    return modify(
        direct, end, &attributes, IBV_QPS_INIT,
        IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, "start an RC queue pair")


cdef void offer_options(Direct* direct, End* end) noexcept nogil:
    # Enhanced connection establishment: the sender offers all the options that its NIC has, and the
    # receiver answers with those that its own took. Where either NIC has none, both go without.
    cdef Ece ece = Ece(0, 0, 0)
    if direct.use_ece and direct.ud.port.verbs.query_ece(end.queue_pair, &ece) == 0:
        end.local.ece_vendor = ece.vendor_id
        end.local.ece_options = ece.options


cdef bint take_options(Direct* direct, End* end) noexcept nogil:
    cdef Ece ece = Ece(end.remote.ece_vendor, end.remote.ece_options, 0)
    return (
        direct.use_ece and ece.vendor_id != 0
        and direct.ud.port.verbs.set_ece(end.queue_pair, &ece) == 0)


cdef int reads_at_once(const Direct* direct, const End* end) noexcept nogil:
    if end.step != STEP_LOOP:
        return 1
    return min(
        direct.ud.port.limits.max_qp_rd_atom, direct.ud.port.limits.max_qp_init_rd_atom,
        <int>READS_MAX)


cdef bint start_receiving(Direct* direct, End* end) noexcept nogil:
    cdef Ud* ud = &direct.ud
    cdef const char* action = "connect an RC queue pair"
    cdef ibv_qp_attr attributes
    if ud.sources[0].index < 0:
        return fail(end, action, EADDRNOTAVAIL)
    memset(&attributes, 0, sizeof(attributes))
    attributes.path_mtu = 1
    while <uint32_t>256 << attributes.path_mtu <= min(end.local.mtu, end.remote.mtu):
        attributes.path_mtu += 1
    attributes.dest_qp_num = end.remote.number & SEQUENCE_MASK
    attributes.rq_psn = end.remote.sequence & SEQUENCE_MASK
    attributes.max_dest_rd_atomic = reads_at_once(direct, end)
    attributes.min_rnr_timer = RNR_TIMER
    handles_describe(
        ud, &end.address, ud.sources[0].index, ud.data_class, end.label, &attributes.ah_attr)
    return modify(
        direct, end, &attributes, IBV_QPS_RTR,
        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC
        | IBV_QP_MIN_RNR_TIMER, action)


cdef bint start_sending(Direct* direct, End* end) noexcept nogil:
    cdef ibv_qp_attr attributes
    memset(&attributes, 0, sizeof(attributes))
    attributes.sq_psn = end.local.sequence
    attributes.timeout = direct.ack_timeout
    attributes.retry_cnt = direct.retry_count
    attributes.rnr_retry = RNR_FOR_EVER
    attributes.max_rd_atomic = reads_at_once(direct, end)
    return start_receiving(direct, end) and modify(
        direct, end, &attributes, IBV_QPS_RTS,
        IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY
        | IBV_QP_MAX_QP_RD_ATOMIC, "start an RC queue pair")


cdef bint open_end(Direct* direct, End* end) noexcept nogil:
    # There is room for two work requests a chunk, and one probe.
    if not create(direct, end, 2 * direct.ud.wire.config.pipe_depth + 1, 0):
        return False
    offer_options(direct, end)
    return True


cdef bint join(Direct* direct, End* end) noexcept nogil:
    if not create(direct, end, 1, IBV_ACCESS_REMOTE_WRITE):
        return False
    cdef bint took_options = take_options(direct, end)
    if not start_receiving(direct, end):
        return False
    if took_options:
        offer_options(direct, end)
    return True


cdef void stop(Direct* direct, End* end) noexcept nogil:
    # Destroying a queue pair discards its completions, and with them the shared slots that it had
    # taken. So it is first stopped, and the driver collects those once an event says that it has.
    cdef ibv_qp_attr attributes
    memset(&attributes, 0, sizeof(attributes))
    modify(direct, end, &attributes, IBV_QPS_ERR, 0, "stop an RC queue pair")
    if end.error == 0 and not end.stopped:
        end.chore.until_ns = clock_ns() + (
            SILENT_STOP_WAIT_NS if end.failed or direct.stops_are_silent else STOP_WAIT_NS)


cdef bint loop(Direct* direct, End* end) noexcept nogil:
    if not end_destroy(direct, end) or not create(direct, end, FLUSH_DEPTH, IBV_ACCESS_REMOTE_READ):
        return False
    end.address = direct.ud.wire.config.address
    end.remote = end.local
    return start_sending(direct, end)


cdef public void end_do_step(Ud* ud, Chore* chore) noexcept nogil:
    cdef Direct* direct = <Direct*>ud
    cdef End* end = <End*>chore
    cdef bint keep = True
    end.error = 0
    if end.step == STEP_OPEN:
        keep = open_end(direct, end)
    elif end.step == STEP_JOIN:
        keep = join(direct, end)
    elif end.step == STEP_CONNECT:
        take_options(direct, end)
        start_sending(direct, end)
    elif end.step == STEP_STOP:
        stop(direct, end)
    elif end.step == STEP_DESTROY:
        keep = False
        if not (end.outgoing or end.stopped or end.failed):
            direct.stops_are_silent = True
    elif end.step == STEP_RENEW:
        receives_create(direct, &ud.keeper.fault)
    else:
        keep = loop(direct, end)
    if not keep:
        end_destroy(direct, end)


cdef const char* describe_failure(int event_type) noexcept nogil:
    if event_type == IBV_EVENT_QP_ACCESS_ERR:
        return "its NIC could not reach the memory; PCIe ACS or an IOMMU may be blocking it"
    if event_type == IBV_EVENT_QP_REQ_ERR:
        return "its NIC found a request invalid"
    if event_type == IBV_EVENT_QP_FATAL:
        return "its NIC gave no reason; see the kernel's log"
    return NULL


cdef public void end_hear(Ud* ud, const ibv_async_event* event) noexcept nogil:
    # An end that fails is only logged: its sender gets an error, or sees it stall, and fences it.
    cdef Direct* direct = <Direct*>ud
    cdef const char* failure = describe_failure(event.event_type)
    cdef char text[46]
    if failure == NULL and event.event_type != IBV_EVENT_QP_LAST_WQE_REACHED:
        return
    cdef End* end = <End*>event.element.qp.qp_context
    if end == NULL:
        return
    if failure == NULL:
        end.stopped = True
        end.chore.until_ns = 0
        direct.stops_are_silent = False
        return
    end.failed = True
    end.chore.until_ns = min(end.chore.until_ns, clock_ns() + SILENT_STOP_WAIT_NS)
    if may_warn(&direct.next_warning_ns):
        address_format(&end.address, text)
        log_write(
            LOG_WARN, "%s:%d: a queue pair connected to %s has failed: %s", ud.port.name,
            ud.port.number, text, failure)


cdef public bint end_destroy(Direct* direct, End* end) noexcept nogil:
    cdef Ud* ud = &direct.ud
    cdef int error = ud.port.verbs.destroy_qp(end.queue_pair) if end.queue_pair != NULL else 0
    if error == 0:
        end.queue_pair = NULL
    elif ud.keeper.fault.code == OK:
        verbs_fault(&ud.keeper.fault, ud.port.name, "destroy an RC queue pair", error)
    return error == 0
