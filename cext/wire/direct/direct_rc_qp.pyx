# A step that fails calls record_error, and so returns False.

from libc.errno cimport EADDRNOTAVAIL, EINVAL, errno
from libc.stdint cimport uint32_t
from libc.string cimport memset

from cext.base.clock cimport clock_ns
from cext.base.fault cimport OK
from cext.base.log cimport LOG_WARN, log_write
from cext.core.pipe_api cimport QP_ACCEPT, QP_CONNECT, QP_CREATE, QP_DESTROY
from cext.wire.direct.direct_state cimport (
    FLUSH_DEPTH, QP_DISCARD, QP_DRAIN, QP_LOOPBACK, defer_until_cq_drained)
from cext.wire.interface cimport ADDRESS_TEXT_BYTES, address_format
from cext.wire.profiles cimport DIRECT_RNR_TIMER
from cext.wire.ud.ud_state cimport Ud
from cext.wire.verbs.control_thread cimport WorkItem
from cext.wire.verbs.verbs cimport (
    IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE, IBV_EVENT_QP_ACCESS_ERR, IBV_EVENT_QP_FATAL,
    IBV_EVENT_QP_LAST_WQE_REACHED, IBV_EVENT_QP_REQ_ERR, IBV_QP_ACCESS_FLAGS, IBV_QP_AV,
    IBV_QP_DEST_QPN, IBV_QP_MAX_DEST_RD_ATOMIC, IBV_QP_MAX_QP_RD_ATOMIC, IBV_QP_MIN_RNR_TIMER,
    IBV_QP_PATH_MTU, IBV_QP_PKEY_INDEX, IBV_QP_PORT, IBV_QP_RETRY_CNT, IBV_QP_RNR_RETRY,
    IBV_QP_RQ_PSN, IBV_QP_SQ_PSN, IBV_QP_STATE, IBV_QP_TIMEOUT, IBV_QPS_ERR, IBV_QPS_INIT,
    IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPT_RC, Ece, ibv_device_attr, ibv_qp_attr, ibv_qp_init_attr,
    may_warn, verbs_fault)
from cext.wire.verbs.verbs_port cimport port_create_qp, port_fill_ah_attr

cdef enum:
    INLINE_BYTES = 60           # holds a chunk's header; more would double mlx5's send queue
    PSN_MASK = 0xffffff         # packet sequence numbers have 24 bits
    QPN_MASK = 0xffffff         # QP numbers have 24 bits
    RNR_RETRY_FOR_EVER = 7      # a send that finds the SRQ full must never break its pipe
    RD_ATOMIC_MAX = 16          # the flusher's reads that the NIC works on at once, if it can
    LAST_WQE_WAIT_NS = 200000000        # the longest that a drain waits for its event
    LAST_WQE_SHORT_WAIT_NS = 1000000    # the wait where the event is unlikely to come


cdef bint record_error(RcQp* rc, const char* action, int error) noexcept nogil:
    rc.failed_action = action
    rc.error = error or EINVAL      # some providers fail without setting errno
    return False


cdef bint modify_qp(
    Direct* direct, RcQp* rc, ibv_qp_attr* attr, int state, int attr_mask, const char* action,
) noexcept nogil:
    attr.qp_state = state
    cdef int error = direct.ud.port.verbs.modify_qp(rc.qp, attr, IBV_QP_STATE | attr_mask)
    return error == 0 or record_error(rc, action, error)


cdef bint create_in_init(Direct* direct, RcQp* rc, uint32_t max_send_wr, int access) noexcept nogil:
    cdef Ud* ud = &direct.ud
    cdef ibv_qp_init_attr init_attr
    cdef ibv_qp_attr attr
    memset(&init_attr, 0, sizeof(init_attr))
    init_attr.qp_type = IBV_QPT_RC
    init_attr.qp_context = rc
    init_attr.send_cq = init_attr.recv_cq = direct.cq.cq
    init_attr.cap.max_send_wr = max_send_wr
    init_attr.cap.max_send_sge = 2 if rc.is_sender else 1
    init_attr.cap.max_inline_data = INLINE_BYTES if rc.is_sender else 0
    if rc.command == QP_ACCEPT:
        init_attr.srq = direct.srq.srq
    else:
        init_attr.cap.max_recv_wr = init_attr.cap.max_recv_sge = 1
    rc.qp = port_create_qp(&ud.port, &init_attr)
    if rc.qp == NULL:
        return record_error(rc, "create an RC queue pair", errno)
    rc.inline_bytes = init_attr.cap.max_inline_data
    rc.local.number = rc.qp.qp_num
    rc.local.mtu = ud.mtu
    # QP numbers are reused, and a late packet for a number's last holder must not fit this QP's
    # sequence. So the first PSN is a multiplicative hash of the time.
    rc.local.sequence = (<uint32_t>clock_ns() * 2654435761u >> 8) & PSN_MASK
    memset(&attr, 0, sizeof(attr))
    attr.port_num = ud.port.number
    attr.pkey_index = ud.port.pkey_index
    attr.qp_access_flags = access
    return modify_qp(
        direct, rc, &attr, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        "start an RC queue pair")


cdef void query_ece(Direct* direct, RcQp* rc) noexcept nogil:
    # In enhanced connection establishment (ECE), the sender offers all the options that its NIC
    # has, and the receiver replies with those that its own accepted. If either has none, both go
    # without.
    cdef Ece ece = Ece(0, 0, 0)
    if direct.use_ece and direct.ud.port.verbs.query_ece(rc.qp, &ece) == 0:
        rc.local.ece_vendor = ece.vendor_id
        rc.local.ece_options = ece.options


cdef bint set_ece(Direct* direct, RcQp* rc) noexcept nogil:
    # Returns whether the NIC took the peer's options. It is no error if it did not.
    cdef Ece ece = Ece(rc.remote.ece_vendor, rc.remote.ece_options, 0)
    return direct.use_ece and ece.vendor_id != 0 and direct.ud.port.verbs.set_ece(rc.qp, &ece) == 0


cdef int rd_atomic(const Direct* direct, const RcQp* rc) noexcept nogil:
    cdef const ibv_device_attr* device = &direct.ud.port.device_attr
    if rc.command != QP_LOOPBACK:
        return 1
    return min(device.max_qp_rd_atom, device.max_qp_init_rd_atom, <int>RD_ATOMIC_MAX)


cdef bint modify_to_rtr(Direct* direct, RcQp* rc) noexcept nogil:
    cdef const char* action = "connect an RC queue pair"
    cdef ibv_qp_attr attr
    if rc.gid_index < 0:
        return record_error(rc, action, EADDRNOTAVAIL)
    memset(&attr, 0, sizeof(attr))
    attr.path_mtu = 1       # enum ibv_mtu, in which n stands for 128 << n bytes
    while <uint32_t>256 << attr.path_mtu <= min(rc.local.mtu, rc.remote.mtu):
        attr.path_mtu += 1
    attr.dest_qp_num = rc.remote.number & QPN_MASK
    attr.rq_psn = rc.remote.sequence & PSN_MASK
    attr.max_dest_rd_atomic = rd_atomic(direct, rc)
    attr.min_rnr_timer = DIRECT_RNR_TIMER
    port_fill_ah_attr(
        &direct.ud.port, &rc.address, rc.gid_index, direct.ud.ah_cache.data_class, rc.flow_label,
        &attr.ah_attr)
    return modify_qp(
        direct, rc, &attr, IBV_QPS_RTR,
        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC
        | IBV_QP_MIN_RNR_TIMER, action)


cdef bint modify_to_rts(Direct* direct, RcQp* rc) noexcept nogil:
    cdef ibv_qp_attr attr
    memset(&attr, 0, sizeof(attr))
    attr.sq_psn = rc.local.sequence
    attr.timeout = direct.ack_timeout
    attr.retry_cnt = direct.retry_count
    attr.rnr_retry = RNR_RETRY_FOR_EVER
    attr.max_rd_atomic = rd_atomic(direct, rc)
    return modify_qp(
        direct, rc, &attr, IBV_QPS_RTS,
        IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY
        | IBV_QP_MAX_QP_RD_ATOMIC, "start an RC queue pair")


cdef void create_sender(Direct* direct, RcQp* rc) noexcept nogil:
    # The send queue holds two WRs for each chunk, and one empty write.
    if create_in_init(direct, rc, 2 * direct.ud.wire.config.pipe_depth + 1, 0):
        query_ece(direct, rc)


cdef void create_receiver(Direct* direct, RcQp* rc) noexcept nogil:
    # A receiving QP posts no sends, so it stays in RTR.
    if not create_in_init(direct, rc, 1, IBV_ACCESS_REMOTE_WRITE):
        return
    cdef bint took_options = set_ece(direct, rc)
    if modify_to_rtr(direct, rc) and took_options:
        query_ece(direct, rc)


cdef void create_loopback(Direct* direct, RcQp* rc) noexcept nogil:
    if not create_in_init(direct, rc, FLUSH_DEPTH, IBV_ACCESS_REMOTE_READ):
        return
    rc.address = direct.ud.wire.config.address
    rc.remote = rc.local
    if modify_to_rtr(direct, rc):
        modify_to_rts(direct, rc)


cdef public bint rc_qp_stop(Direct* direct, RcQp* rc) noexcept nogil:
    cdef ibv_qp_attr attr
    memset(&attr, 0, sizeof(attr))
    return modify_qp(direct, rc, &attr, IBV_QPS_ERR, 0, "stop an RC queue pair")


cdef void drain(Direct* direct, RcQp* rc) noexcept nogil:
    # Destroying a QP discards its completions, and with them the SRQ slots that it had taken. So it
    # first goes to the error state, and its work item completes once the NIC has reported its last
    # WQE. The data path then polls those completions before it asks for the QP's destruction.
    if rc_qp_stop(direct, rc) and not rc.last_wqe_reached:
        rc.work.not_before_ns = clock_ns() + (
            LAST_WQE_SHORT_WAIT_NS if rc.failed or direct.last_wqe_is_missing else LAST_WQE_WAIT_NS)


cdef void prepare_command(WorkItem* item) noexcept nogil:
    cdef RcQp* rc = <RcQp*>item
    rc.gid_index = (<Direct*>item.context).ud.control.sources[0].index
    if rc.command != QP_DISCARD:        # which keeps the error that led to it
        rc.error = 0


cdef void run_command(WorkItem* item) noexcept nogil:
    cdef Direct* direct = <Direct*>item.context
    cdef RcQp* rc = <RcQp*>item
    if rc.command == QP_CREATE:
        create_sender(direct, rc)
    elif rc.command == QP_ACCEPT:
        create_receiver(direct, rc)
    elif rc.command == QP_CONNECT:
        set_ece(direct, rc)
        if modify_to_rtr(direct, rc):
            modify_to_rts(direct, rc)
    elif rc.command == QP_DRAIN:
        drain(direct, rc)
    elif rc.command == QP_DESTROY:
        if not (rc.is_sender or rc.last_wqe_reached or rc.failed):
            direct.last_wqe_is_missing = True
        # On a receiving QP, this is the fence.
        rc_qp_destroy(direct, rc)
    elif rc.command == QP_DISCARD:
        rc_qp_destroy(direct, rc)
    elif rc.command == QP_LOOPBACK and rc_qp_destroy(direct, rc):
        create_loopback(direct, rc)


cdef public void rc_qp_init(Direct* direct, RcQp* rc) noexcept nogil:
    rc.work.context = direct
    rc.work.prepare = prepare_command
    rc.work.run = run_command
    rc.work.complete = defer_until_cq_drained


cdef const char* describe_failure(int event_type) noexcept nogil:
    # Returns NULL unless the event says that a QP has failed.
    if event_type == IBV_EVENT_QP_ACCESS_ERR:
        return "its NIC could not reach the memory; PCIe ACS or an IOMMU may be blocking it"
    if event_type == IBV_EVENT_QP_REQ_ERR:
        return "its NIC found a request invalid"
    if event_type == IBV_EVENT_QP_FATAL:
        return "its NIC gave no reason; see the kernel's log"
    return NULL


cdef public void rc_qp_on_async_event(void* context, const ibv_async_event* event) noexcept nogil:
    # A failure is only logged: the pipe's sender gets an error, or sees it stall, and fences it.
    cdef Direct* direct = <Direct*>context
    cdef const char* failure = describe_failure(event.event_type)
    cdef char text[ADDRESS_TEXT_BYTES]
    if failure == NULL and event.event_type != IBV_EVENT_QP_LAST_WQE_REACHED:
        return
    cdef RcQp* rc = <RcQp*>event.element.qp.qp_context
    if rc == NULL:      # the event is a UD QP's
        return
    if failure == NULL:
        rc.last_wqe_reached = True
        rc.work.not_before_ns = 0
        direct.last_wqe_is_missing = False
        return
    rc.failed = True
    rc.work.not_before_ns = min(rc.work.not_before_ns, clock_ns() + LAST_WQE_SHORT_WAIT_NS)
    if may_warn(&direct.next_warning_ns):
        address_format(&rc.address, text)
        log_write(
            LOG_WARN, "%s:%d: a queue pair connected to %s has failed: %s", direct.ud.port.name,
            direct.ud.port.number, text, failure)


cdef public bint rc_qp_destroy(Direct* direct, RcQp* rc) noexcept nogil:
    cdef Ud* ud = &direct.ud
    cdef int error = ud.port.verbs.destroy_qp(rc.qp) if rc.qp != NULL else 0
    if error == 0:
        rc.qp = NULL
    elif ud.control.fault.code == OK:
        verbs_fault(&ud.control.fault, ud.port.name, "destroy an RC queue pair", error)
    return error == 0
