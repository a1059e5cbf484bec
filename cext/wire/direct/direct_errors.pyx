from libc.stdio cimport snprintf
from libc.string cimport strerror

from cext.base.fault cimport FAULT_TEXT_BYTES
from cext.base.log cimport LOG_WARN, log_write
from cext.core.packet cimport MEMORY_DEVICE
from cext.core.pipe_api cimport core_pipe_broke, core_pipe_refused
from cext.wire.direct.direct_state cimport chunks_before
from cext.wire.interface cimport ADDRESS_TEXT_BYTES, address_format
from cext.wire.verbs.control_thread cimport in_outage
from cext.wire.verbs.verbs cimport (
    IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_QP_OP_ERR, IBV_WC_REM_ACCESS_ERR,
    IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_OP_ERR, STATUS_TEXT_BYTES, may_warn, verbs_access_remedy,
    verbs_describe_wc, verbs_wr_remedy)


cdef public void direct_break_pipe(
    Direct* direct, Core* core, RcQp* rc, const char* cause,
) noexcept nogil:
    cdef char text[ADDRESS_TEXT_BYTES]
    if rc.broken:
        return
    rc.broken = True
    direct.ud.wire.send_errors += rc.is_sender
    core_pipe_broke(core, rc.pipe)
    if may_warn(&direct.ud.next_warning_ns):
        address_format(&rc.address, text)
        log_write(
            LOG_WARN, "%s:%d: replacing a queue pair to %s after an error (%s); its chunks will be "
            "resent", direct.ud.port.name, direct.ud.port.number, text, cause)


cdef void report_refusal(
    Direct* direct, Core* core, const ChunkSlot* slot, const char* what, const char* cause,
    const char* remedy,
) noexcept nogil:
    cdef char why[FAULT_TEXT_BYTES]
    if slot.rc.broken or in_outage(&direct.ud.control):
        return
    snprintf(why, sizeof(why), "cannot be sent data, because %s (%s). %s", what, cause, remedy)
    core_pipe_refused(core, slot.rc.pipe, chunks_before(slot), why)


cdef void report_if_refusal(
    Direct* direct, Core* core, const ChunkSlot* slot, int status, const char* cause,
) noexcept nogil:
    cdef bint local = status == IBV_WC_LOC_PROT_ERR
    cdef bint on_gpu = (slot.memory if local else slot.remote_memory) == MEMORY_DEVICE
    cdef char what[64]
    if local or status in (IBV_WC_REM_ACCESS_ERR, IBV_WC_REM_OP_ERR):
        snprintf(
            what, sizeof(what), "the %s %s memory",
            <const char*>"sender's NIC cannot read" if local
            else <const char*>"receiver's NIC cannot write",
            <const char*>"GPU" if on_gpu else <const char*>"host")
        report_refusal(direct, core, slot, what, cause, verbs_access_remedy(on_gpu))
    # Soft-RoCE gives an operation error for any packet that its host drops, which is no refusal.
    elif status in (IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR) or (
            status == IBV_WC_LOC_QP_OP_ERR and not direct.ud.port.is_software):
        report_refusal(direct, core, slot, "a NIC refuses the requests", cause, verbs_wr_remedy())


cdef public void direct_on_wc_error(
    Direct* direct, Core* core, RcQp* rc, const ChunkSlot* slot, const ibv_wc* wc,
) noexcept nogil:
    cdef char cause[STATUS_TEXT_BYTES]
    verbs_describe_wc(direct.ud.port.verbs, wc, cause)
    if slot != NULL:
        report_if_refusal(direct, core, slot, wc.status, cause)
    direct_break_pipe(direct, core, rc, cause)


cdef public void direct_on_post_error(
    Direct* direct, Core* core, const ChunkSlot* slot, int error,
) noexcept nogil:
    report_if_refusal(direct, core, slot, IBV_WC_LOC_QP_OP_ERR, strerror(error))
    direct_break_pipe(direct, core, slot.rc, strerror(error))
