from libc.errno cimport EIO, ENOENT, errno
from libc.stdint cimport uint64_t
from libc.string cimport memset

from cext.base.check cimport check
from cext.base.clock cimport clock_ns
from cext.base.fault cimport OK
from cext.base.log cimport LOG_WARN, log_write
from cext.core.api cimport core_advance
from cext.wire.interface cimport wire_doubt_ns
from cext.wire.verbs.nic_clock cimport nic_clock_convert, nic_clock_follow
from cext.wire.verbs.verbs cimport (
    IBV_WC_EX_WITH_BYTE_LEN, IBV_WC_EX_WITH_COMPLETION_TIMESTAMP, IBV_WC_EX_WITH_IMM,
    IBV_WC_EX_WITH_QP_NUM, IBV_WC_EX_WITH_SLID, IBV_WC_SUCCESS, IBV_WC_WITH_IMM, ibv_cq_ex_to_cq,
    ibv_cq_init_attr_ex, ibv_create_cq_ex, ibv_end_poll, ibv_next_poll, ibv_poll_cq,
    ibv_poll_cq_attr, ibv_start_poll, ibv_wc_read_byte_len, ibv_wc_read_completion_ts,
    ibv_wc_read_imm_data, ibv_wc_read_qp_num, ibv_wc_read_slid, ibv_wc_read_vendor_err,
    ibv_wc_read_wc_flags, verbs_fault)

cdef enum:
    # A timestamp may lie so far outside its bounds, which allows for the completion's way through
    # PCIe and for the error of the conversion.
    SLACK_NS = 5000
    # The log is told once so many timestamps in a row, over so long, have been disbelieved. A clock
    # that has just started or been reset is steady again well before that.
    DISBELIEVED_MIN = 100
    DISBELIEVED_NS = 200000000


cdef public int cq_create(
    CompletionQueue* queue, const Port* port, NicClock* clock, ibv_comp_channel* channel, int depth,
    Fault* fault,
) noexcept nogil:
    cdef ibv_cq_init_attr_ex attr
    queue.port = port
    queue.clock = clock
    queue.depth = depth
    queue.empty_ns = queue.lap_ns = clock_ns()
    if clock.port != NULL:
        memset(&attr, 0, sizeof(attr))
        attr.cqe = depth
        attr.channel = channel
        attr.wc_flags = (
            IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM | IBV_WC_EX_WITH_QP_NUM
            | IBV_WC_EX_WITH_SLID | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP)
        queue.timed = ibv_create_cq_ex(port.context, &attr)
    if queue.timed != NULL:
        queue.cq = ibv_cq_ex_to_cq(queue.timed)
    else:
        queue.cq = port.verbs.create_cq(port.context, depth, NULL, channel, 0)
    if queue.cq == NULL:
        return verbs_fault(fault, port.name, "create a completion queue", errno)
    return OK


cdef public void cq_destroy(CompletionQueue* queue) noexcept nogil:
    if queue.cq != NULL:
        queue.port.verbs.destroy_cq(queue.cq)
    memset(queue, 0, sizeof(CompletionQueue))


cdef inline void read_completion(ibv_cq_ex* cq, ibv_wc* wc, uint64_t* ticks) noexcept nogil:
    # Fills in the fields that the wires use. As with ibv_poll_cq, a failure has only a few.
    wc.wr_id = cq.wr_id
    wc.status = cq.status
    wc.qp_num = ibv_wc_read_qp_num(cq)
    if wc.status != IBV_WC_SUCCESS:
        wc.vendor_err = ibv_wc_read_vendor_err(cq)
        return
    wc.byte_len = ibv_wc_read_byte_len(cq)
    wc.wc_flags = ibv_wc_read_wc_flags(cq)
    wc.slid = ibv_wc_read_slid(cq)
    if wc.wc_flags & IBV_WC_WITH_IMM:
        wc.imm_data = ibv_wc_read_imm_data(cq)
    ticks[0] = ibv_wc_read_completion_ts(cq)


cdef int poll_timed(ibv_cq_ex* cq, int count_max, ibv_wc* wcs, uint64_t* ticks) noexcept nogil:
    # Like ibv_poll_cq, but it also gives the timestamps.
    cdef ibv_poll_cq_attr attr
    cdef int count = 0
    attr.comp_mask = 0
    cdef int error = ibv_start_poll(cq, &attr)
    while error == 0:
        read_completion(cq, &wcs[count], &ticks[count])
        count += 1
        if count == count_max:
            break
        error = ibv_next_poll(cq)
    if count > 0:       # a start that failed must not be ended
        ibv_end_poll(cq)
    return count if error == 0 or error == ENOENT else -1


cdef void disbelieve(CompletionQueue* queue, int64_t now_ns) noexcept nogil:
    if queue.disbelieved == 0:
        queue.disbelieved_ns = now_ns
    queue.disbelieved += 1
    if (queue.disbelieved >= DISBELIEVED_MIN and now_ns - queue.disbelieved_ns >= DISBELIEVED_NS
            and not queue.warned):
        queue.warned = True
        log_write(
            LOG_WARN, "%s: the NIC's timestamps disagree with this host's clock, so arrivals are "
            "timed when they are read; UCCL_PY_TIMESTAMPS=off silences this", queue.port.name)


cdef void set_times(
    CompletionQueue* queue, const Wire* wire, int64_t now_ns, const uint64_t* ticks,
    Completions* found,
) noexcept nogil:
    cdef int64_t doubt_ns = wire_doubt_ns(wire, queue.empty_ns, now_ns)
    cdef int64_t time_ns = 0
    cdef int i
    for i in range(found.count):
        found.times_ns[i] = now_ns
        found.doubts_ns[i] = doubt_ns
        if queue.timed == NULL or found.wcs[i].status != IBV_WC_SUCCESS:
            continue
        if nic_clock_convert(
                queue.clock, ticks[i], queue.empty_ns - SLACK_NS, now_ns + SLACK_NS, &time_ns):
            found.times_ns[i] = min(time_ns, now_ns)
            found.doubts_ns[i] = queue.disbelieved = 0
        else:
            disbelieve(queue, now_ns)


cdef public int cq_poll(
    CompletionQueue* queue, const Wire* wire, Core* core, int count_max, Completions* found,
    Fault* fault,
) noexcept nogil:
    check(0 < count_max <= COMPLETIONS_MAX, "a poll's completions fit in its batch")
    cdef uint64_t ticks[COMPLETIONS_MAX]
    cdef int64_t before_ns = core.now_ns
    if queue.timed != NULL:
        found.count = poll_timed(queue.timed, count_max, found.wcs, ticks)
    else:
        found.count = ibv_poll_cq(queue.cq, count_max, found.wcs)
    if found.count < 0:
        verbs_fault(fault, queue.port.name, "poll for completions", EIO)
        return -1
    if found.count > 0:
        core_advance(core, clock_ns())
    # An empty poll takes the reading too, so that it seldom delays a completion.
    if queue.timed != NULL and core.now_ns >= queue.clock.next_reading_ns:
        nic_clock_follow(queue.clock)
    if found.count > 0:
        set_times(queue, wire, core.now_ns, ticks, found)
        queue.lap_taken += found.count
    if found.count < count_max:
        queue.empty_ns = before_ns
    elif queue.lap_taken >= queue.depth:
        queue.empty_ns = max(queue.empty_ns, queue.lap_ns)
    else:
        return found.count
    queue.lap_ns = core.now_ns
    queue.lap_taken = 0
    return found.count
