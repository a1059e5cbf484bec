from libc.errno cimport EADDRNOTAVAIL, EINVAL, errno
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memset

from cext.core.fault cimport OK
from cext.system.clock cimport clock_ns
from cext.wire.direct_state cimport (
    FLUSH_DEPTH, STEP_CONNECT, STEP_JOIN, STEP_LOOP, STEP_OPEN, STEP_STOP, Direct, End)
from cext.wire.ud_keeper cimport keeper_address, keeper_await_event
from cext.wire.ud_state cimport Chore, Ud
from cext.wire.verbs cimport (
    IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE, IBV_EVENT_QP_LAST_WQE_REACHED,
    IBV_QP_ACCESS_FLAGS, IBV_QP_AV, IBV_QP_DEST_QPN, IBV_QP_MAX_DEST_RD_ATOMIC,
    IBV_QP_MAX_QP_RD_ATOMIC, IBV_QP_MIN_RNR_TIMER, IBV_QP_PATH_MTU, IBV_QP_PKEY_INDEX, IBV_QP_PORT,
    IBV_QP_RETRY_CNT, IBV_QP_RNR_RETRY, IBV_QP_RQ_PSN, IBV_QP_SQ_PSN, IBV_QP_STATE, IBV_QP_TIMEOUT,
    IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPT_RC, ibv_async_event, ibv_qp_attr,
    ibv_qp_init_attr)

cdef enum:
    INLINE_BYTES = 64       # enough for a chunk's header
    SEQUENCE_MASK = 0xffffff
    RNR_TIMER = 12          # 0.64 ms before a send that found no slot is tried again
    RNR_FOR_EVER = 7
    READS_MAX = 16
    STOP_WAIT_MS = 200
    SILENT_STOP_WAIT_MS = 1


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
        wanted.srq = direct.receives
    else:
        wanted.cap.max_recv_wr = wanted.cap.max_recv_sge = 1
    end.queue_pair = ud.port.verbs.create_qp(ud.port.domain, &wanted)
    if end.queue_pair == NULL and errno == EINVAL and end.outgoing:
        wanted.cap.max_inline_data = 0
        end.queue_pair = ud.port.verbs.create_qp(ud.port.domain, &wanted)
    if end.queue_pair == NULL:
        return fail(end, "create an RC queue pair", errno)
    end.inline_bytes = min(wanted.cap.max_inline_data, <uint32_t>INLINE_BYTES)
    end.local.number = end.queue_pair.qp_num
    end.local.mtu = ud.datagram_bytes
    # Numbers are reused, and a late packet for the last holder must not fit this one's sequence.
    end.local.sequence = (<uint32_t>clock_ns() * 2654435761u >> 8) & SEQUENCE_MASK
    memset(&attributes, 0, sizeof(attributes))
    attributes.port_num = ud.port.number
    attributes.qp_access_flags = access
    return modify(
        direct, end, &attributes, IBV_QPS_INIT,
        IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, "start an RC queue pair")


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
    keeper_address(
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


cdef void stop(Direct* direct, End* end) noexcept nogil:
    # Destroying a queue pair discards its completions, and with them the shared slots that it had
    # taken. So it is first stopped, and the driver collects those.
    cdef int wait_ms = SILENT_STOP_WAIT_MS if direct.stops_are_silent else STOP_WAIT_MS
    cdef int64_t until_ns = clock_ns() + wait_ms * <int64_t>1000000
    cdef ibv_qp_attr attributes
    memset(&attributes, 0, sizeof(attributes))
    if not modify(direct, end, &attributes, IBV_QPS_ERR, 0, "stop an RC queue pair"):
        return
    while not end.stopped and direct.ud.keeper.fault.code == OK:
        if clock_ns() >= until_ns:
            direct.stops_are_silent = True
            return
        keeper_await_event(&direct.ud, wait_ms)


cdef bint loop(Direct* direct, End* end) noexcept nogil:
    end_destroy(direct, end)
    if not create(direct, end, FLUSH_DEPTH, IBV_ACCESS_REMOTE_READ):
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
        keep = create(direct, end, 2 * ud.wire.config.pipe_depth, 0)
    elif end.step == STEP_JOIN:
        keep = create(direct, end, 1, IBV_ACCESS_REMOTE_WRITE) and start_receiving(direct, end)
    elif end.step == STEP_CONNECT:
        start_sending(direct, end)
    elif end.step == STEP_STOP:
        stop(direct, end)
    else:
        keep = end.step == STEP_LOOP and loop(direct, end)
    if not keep:
        end_destroy(direct, end)


cdef public void end_hear(Ud* ud, const ibv_async_event* event) noexcept nogil:
    # An end that fails needs no event: its sender gets an error, or sees it stall.
    if event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED and event.element.qp.qp_context != NULL:
        (<End*>event.element.qp.qp_context).stopped = True
        (<Direct*>ud).stops_are_silent = False


cdef public void end_destroy(Direct* direct, End* end) noexcept nogil:
    if end.queue_pair != NULL:
        direct.ud.port.verbs.destroy_qp(end.queue_pair)
        end.queue_pair = NULL
