# Ordering and awaiting the work on CUDA streams. Their context must be current.

from libc.stdint cimport int64_t

from cext.base.fault cimport Fault

cdef enum:
    # A stream is polled without a pause for this long, which covers our own copies and kernels.
    STREAM_SPIN_NS = 200_000
    # After that it is probably behind a long kernel of the application's, and is polled this often.
    STREAM_POLL_NS = 20_000

# Makes later work on `stream` wait for what is now queued on `earlier`.
cdef extern int stream_order_after(void* stream, void* earlier, Fault* fault) noexcept nogil
# Waits for the stream's work until the deadline, and says in `idle` whether it is over. It polls at
# least once.
cdef extern int stream_await(
    void* stream, int64_t deadline_ns, bint* idle, Fault* fault) noexcept nogil
