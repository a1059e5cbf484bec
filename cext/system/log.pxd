# One log for the process: standard error, unless a sink such as NCCL's logger is set.

cdef enum:
    LOG_NONE = 0
    LOG_WARN = 1
    LOG_INFO = 2

# Called from any thread, perhaps with an engine locked, for every level.
ctypedef public void (*LogSink)(int level, const char* text) noexcept nogil

cdef extern void log_set_sink(LogSink sink) noexcept nogil
# The most detailed level written to standard error; LOG_WARN until set.
cdef extern void log_set_level(int level) noexcept nogil
cdef extern void log_write(int level, const char* form, ...) noexcept nogil
