from libc.stdint cimport int64_t

from cext.base.fault cimport (
    E_ABORTED, E_CANCELLED, E_CLOSED, E_DEVICE, E_HANDLE, E_MEMORY, E_PEER_FAILED, E_PROTOCOL,
    E_REFUSED, E_SETTING, E_TOO_LARGE, E_UNREACHABLE, E_USAGE, FAULT_TEXT_BYTES, Fault)
from cext.base.log cimport LOG_WARN, log_flush, log_set_sink, log_write
from cext.base.threads cimport atomic_get, atomic_set
from cext.base.varargs cimport va_end, va_list, va_start, vsnprintf
from cext.engine.registry cimport engine_note_error
from cext.nccl.abi cimport (
    NCCL_NET, call_logger, ncclDebugLogger_t, ncclInternalError, ncclInvalidArgument,
    ncclInvalidUsage, ncclRemoteError, ncclResult_t, ncclSystemError)

cdef int64_t logger_address


cdef void log_to_nccl(int level, const char* text) noexcept nogil:
    call_logger(
        <ncclDebugLogger_t><void*>atomic_get(&logger_address), level == LOG_WARN, NCCL_NET,
        "NET/UCCLpy: %s", text)


cdef public void report_set_logger(void* logger) noexcept nogil:
    atomic_set(&logger_address, <int64_t>logger)
    if logger != NULL:
        log_set_sink(log_to_nccl)
    else:
        log_set_sink(NULL)


cdef ncclResult_t result_of(int code) noexcept nogil:
    if code in (E_SETTING, E_HANDLE, E_TOO_LARGE, E_CANCELLED):
        return ncclInvalidUsage
    if code == E_USAGE:
        return ncclInvalidArgument
    if code in (E_DEVICE, E_MEMORY):
        return ncclSystemError
    if code in (E_UNREACHABLE, E_REFUSED, E_PEER_FAILED, E_CLOSED, E_ABORTED, E_PROTOCOL):
        return ncclRemoteError
    return ncclInternalError


cdef const char* remedy_of(int code) noexcept nogil:
    # Advice that applies only under NCCL, to follow the fault's own text.
    if code == E_REFUSED:
        return ". That rank probably failed or aborted first; see its log"
    if code == E_TOO_LARGE:
        return ". Check that all ranks make the same calls, with the same counts and NCCL settings"
    return ""


cdef public ncclResult_t report_fault(
    const char* action, const char* device, const Fault* fault,
) noexcept nogil:
    if device == NULL:
        log_write(LOG_WARN, "%s failed: %s%s", action, fault.text, remedy_of(fault.code))
    else:
        log_write(
            LOG_WARN, "%s on %s failed: %s%s", action, device, fault.text, remedy_of(fault.code))
    engine_note_error(fault)
    return result_of(fault.code)


cdef public ncclResult_t report_misuse(const char* form, ...) noexcept nogil:
    cdef char text[FAULT_TEXT_BYTES]
    cdef va_list arguments
    va_start(arguments, form)
    vsnprintf(text, sizeof(text), form, arguments)
    va_end(arguments)
    log_write(LOG_WARN, "%s", text)
    log_flush()
    return ncclInvalidArgument


cdef public ncclResult_t report_no_memory(const char* action) noexcept nogil:
    log_write(LOG_WARN, "%s failed: out of memory; raise this process's memory limit", action)
    log_flush()
    return ncclSystemError
