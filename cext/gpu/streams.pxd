# Ordering and awaiting the work on CUDA streams. Their context must be current.

from libc.stdint cimport int64_t

from cext.base.fault cimport Fault

# Makes later work on `stream` wait for what is now queued on `leader`.
cdef extern int stream_follow(void* stream, void* leader, Fault* fault) noexcept nogil
# Sets `idle` once the stream's work is over, or returns at the deadline. It looks at least once.
cdef extern int stream_await(
    void* stream, int64_t deadline_ns, bint* idle, Fault* fault) noexcept nogil
