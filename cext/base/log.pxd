# One log for the process: standard error, unless a sink such as NCCL's logger is set.
#
# Either can block for ever, as when it leads to a pipe that nobody reads. So lines are queued, and
# written by a thread that lives only while there are some. If the queue is full, the oldest line is
# dropped, and the log says how many were. Exit waits up to two seconds for the rest.

cdef enum:
    LOG_NONE = 0
    LOG_WARN = 1
    LOG_INFO = 2

# Called for every level, one line at a time, and usually from the log's thread.
ctypedef public void (*LogSink)(int level, const char* text) noexcept nogil

cdef extern void log_set_sink(LogSink sink) noexcept nogil
# The most detailed level written to standard error; LOG_WARN until set.
cdef extern void log_set_level(int level) noexcept nogil
# Never waits, so it is safe with an engine locked.
cdef extern void log_write(int level, const char* form, ...) noexcept nogil
# Waits until the lines so far are out, but only until the oldest is half a second old. Call it,
# with no engine locked, before a call returns an error, which may be the last thing that happens.
cdef extern void log_flush() noexcept nogil
