# How the plugin speaks: text through NCCL's logger, and faults as NCCL's result codes.

from cext.base.fault cimport Fault

# Sends the process's log to this Logger; NULL sends it back to standard error.
cdef extern void report_through(void* logger) noexcept nogil
# Warns that `action` failed, on `device` unless that is NULL, and returns NCCL's code for it.
cdef extern int report_fault(
    const char* action, const char* device, const Fault* fault) noexcept nogil
# Warns of a call that breaks NCCL's own rules, and returns NCCL_INVALID_ARGUMENT.
cdef extern int report_misuse(const char* form, ...) noexcept nogil
# Warns that `action` failed for want of memory, and returns NCCL_SYSTEM_ERROR.
cdef extern int report_no_memory(const char* action) noexcept nogil
