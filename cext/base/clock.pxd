from libc.stdint cimport int64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec


cdef inline int64_t timespec_ns(const timespec* time) noexcept nogil:
    return time.tv_sec * <int64_t>1000000000 + time.tv_nsec


cdef inline timespec ns_timespec(int64_t ns) noexcept nogil:
    cdef timespec time
    time.tv_sec = ns // 1000000000
    time.tv_nsec = ns % 1000000000
    return time


cdef inline int64_t clock_ns() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return timespec_ns(&time)
