from libc.errno cimport ENOMEM
from libc.stdlib cimport free, malloc
from posix.signal cimport SIG_SETMASK, sigfillset, sigset_t
from posix.time cimport CLOCK_MONOTONIC

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_condattr_t:
        pass
    int pthread_create(pthread_t*, const void*, ThreadMain, void*)
    pthread_t pthread_self()
    int pthread_setname_np(pthread_t, const char*)
    int pthread_sigmask(int, const sigset_t*, sigset_t*)
    int pthread_condattr_init(pthread_condattr_t*)
    int pthread_condattr_setclock(pthread_condattr_t*, int)
    int pthread_condattr_destroy(pthread_condattr_t*)
    int pthread_cond_init(pthread_cond_t*, const pthread_condattr_t*)

cdef struct Start:
    const char* name
    ThreadMain main
    void* argument


cdef void* run_named(void* allocated) noexcept nogil:
    # A thread names itself, so that it does no work under its parent's name.
    cdef Start start = (<Start*>allocated)[0]
    free(allocated)
    pthread_setname_np(pthread_self(), start.name)
    return start.main(start.argument)


cdef public int thread_start(
    pthread_t* thread, const char* name, ThreadMain main, void* argument,
) noexcept nogil:
    cdef sigset_t everything, previous
    cdef Start* start = <Start*>malloc(sizeof(Start))
    if start == NULL:
        return ENOMEM
    start.name, start.main, start.argument = name, main, argument
    sigfillset(&everything)
    pthread_sigmask(SIG_SETMASK, &everything, &previous)
    cdef int error = pthread_create(thread, NULL, run_named, start)
    pthread_sigmask(SIG_SETMASK, &previous, NULL)
    if error != 0:
        free(start)
    return error


cdef public void condition_init(pthread_cond_t* condition) noexcept nogil:
    cdef pthread_condattr_t attributes
    pthread_condattr_init(&attributes)
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC)
    pthread_cond_init(condition, &attributes)
    pthread_condattr_destroy(&attributes)
