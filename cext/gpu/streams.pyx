from posix.time cimport nanosleep, timespec

from cext.base.clock cimport clock_ns, ns_timespec
from cext.gpu.cuda cimport CUDA_NOT_READY, EVENT_DISABLE_TIMING, cuda, cuda_check


cdef public int stream_order_after(void* stream, void* earlier, Fault* fault) noexcept nogil:
    cdef void* event
    cdef int result = cuda().event_create(&event, EVENT_DISABLE_TIMING)
    if result == 0:
        result = cuda().event_record(event, earlier) or cuda().stream_wait(stream, event, 0)
        cuda().event_destroy(event)
    return cuda_check(result, "order one stream after another", fault)


cdef public int stream_await(
    void* stream, int64_t deadline_ns, bint* idle, Fault* fault,
) noexcept nogil:
    # It polls, because cuStreamSynchronize can be neither timed out nor interrupted.
    cdef timespec pause = ns_timespec(STREAM_POLL_NS)
    cdef int64_t started_ns = clock_ns()
    cdef int result = cuda().stream_query(stream)
    while result == CUDA_NOT_READY and clock_ns() < deadline_ns:
        if clock_ns() - started_ns > STREAM_SPIN_NS:
            nanosleep(&pause, NULL)
        result = cuda().stream_query(stream)
    idle[0] = result == 0
    return cuda_check(0 if result == CUDA_NOT_READY else result, "finish a stream's work", fault)
