# Logging through NCCL's logger, and turning faults into NCCL's results.

from cext.base.fault cimport Fault
from cext.nccl.abi cimport ncclResult_t

# Sends the process's log to this ncclDebugLogger_t; NULL sends it back to standard error.
cdef extern void report_set_logger(void* logger) noexcept nogil
# Warns that `action` failed, on `device` unless that is NULL, and returns NCCL's result for it.
cdef extern ncclResult_t report_fault(
    const char* action, const char* device, const Fault* fault) noexcept nogil
# Warns of a call that breaks NCCL's own rules, and returns ncclInvalidArgument.
cdef extern ncclResult_t report_misuse(const char* form, ...) noexcept nogil
# Warns that `action` failed for want of memory, and returns ncclSystemError.
cdef extern ncclResult_t report_no_memory(const char* action) noexcept nogil
