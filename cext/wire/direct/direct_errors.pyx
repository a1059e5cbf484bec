from libc.stdint cimport uint32_t
from libc.stdio cimport snprintf
from libc.string cimport strerror

from cext.base.fault cimport FAULT_TEXT_BYTES
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport atomic_get
from cext.core.api cimport Core
from cext.core.packet cimport MEMORY_DEVICE
from cext.core.pipe_api cimport core_pipe_broke, core_pipe_refused
from cext.wire.direct.direct_state cimport Direct, End, Send
from cext.wire.interface cimport address_format
from cext.wire.ud.ud_state cimport may_warn
from cext.wire.verbs.verbs cimport (
    IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_QP_OP_ERR, IBV_WC_REM_ACCESS_ERR,
    IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_OP_ERR, STATUS_TEXT_BYTES, ibv_wc, verbs_access_remedy,
    verbs_request_remedy, verbs_status)


cdef public void errors_break_end(
    Direct* direct, Core* core, End* end, const char* cause,
) noexcept nogil:
    cdef char text[46]
    if end.broken:
        return
    end.broken = True
    direct.ud.wire.send_errors += end.outgoing
    core_pipe_broke(core, end.pipe)
    if may_warn(&direct.ud.next_warning_ns):
        address_format(&end.address, text)
        log_write(
            LOG_WARN, "%s:%d: replacing a queue pair to %s after an error (%s); its chunks will be "
            "resent", direct.ud.port.name, direct.ud.port.number, text, cause)


cdef void refuse(
    Direct* direct, Core* core, const Send* send, const char* what, const char* cause,
    const char* remedy,
) noexcept nogil:
    cdef char why[FAULT_TEXT_BYTES]
    cdef const Send* earlier = send.end.oldest
    cdef uint32_t ahead = 0
    if send.end.broken or atomic_get(&direct.ud.keeper.outage) != 0:
        return
    while earlier != send:
        earlier = earlier.next
        ahead += 1
    snprintf(why, sizeof(why), "cannot be sent data, because %s (%s). %s", what, cause, remedy)
    core_pipe_refused(core, send.end.pipe, ahead, why)


cdef void judge(
    Direct* direct, Core* core, const Send* send, int status, const char* cause,
) noexcept nogil:
    cdef bint local = status == IBV_WC_LOC_PROT_ERR
    cdef bint on_gpu = (send.memory if local else send.remote_memory) == MEMORY_DEVICE
    cdef char what[64]
    if local or status in (IBV_WC_REM_ACCESS_ERR, IBV_WC_REM_OP_ERR):
        snprintf(
            what, sizeof(what), "the %s %s memory",
            <const char*>"sender's NIC cannot read" if local
            else <const char*>"receiver's NIC cannot write",
            <const char*>"GPU" if on_gpu else <const char*>"host")
        refuse(direct, core, send, what, cause, verbs_access_remedy(on_gpu))
    # Soft-RoCE gives an operation error for any packet that its host drops.
    elif status in (IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR) or (
            status == IBV_WC_LOC_QP_OP_ERR and not direct.ud.port.is_software):
        refuse(direct, core, send, "a NIC refuses the requests", cause, verbs_request_remedy())


cdef public void errors_on_completion(
    Direct* direct, Core* core, End* end, const Send* send, const ibv_wc* completion,
) noexcept nogil:
    cdef char cause[STATUS_TEXT_BYTES]
    verbs_status(direct.ud.port.verbs, completion, cause)
    if send != NULL:
        judge(direct, core, send, completion.status, cause)
    errors_break_end(direct, core, end, cause)


cdef public void errors_on_post(
    Direct* direct, Core* core, const Send* send, int error,
) noexcept nogil:
    judge(direct, core, send, IBV_WC_LOC_QP_OP_ERR, strerror(error))
    errors_break_end(direct, core, send.end, strerror(error))
