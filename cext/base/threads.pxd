# POSIX threads and atomics, which Cython does not declare.

from posix.time cimport timespec

from cext.base.atomic cimport (  # no-cython-lint: part of this interface
    atomic_add, atomic_fence, atomic_get, atomic_set, atomic_swap, cpu_relax)

cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass
    int pthread_mutex_init(pthread_mutex_t*, const void*)
    int pthread_mutex_destroy(pthread_mutex_t*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_trylock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_cond_destroy(pthread_cond_t*)
    int pthread_cond_signal(pthread_cond_t*)
    int pthread_cond_broadcast(pthread_cond_t*)
    int pthread_cond_wait(pthread_cond_t*, pthread_mutex_t*)
    int pthread_cond_timedwait(pthread_cond_t*, pthread_mutex_t*, const timespec*)
    int pthread_join(pthread_t, void**)
    int pthread_detach(pthread_t)
    int pthread_atfork(void* prepare, void* parent, void (*child)() noexcept nogil)

cdef extern from "<sched.h>" nogil:
    int sched_yield()

ctypedef public void* (*ThreadMain)(void* argument) noexcept nogil

# Starts a thread that takes no signals. Its name is a literal. Returns 0 or an errno.
cdef extern int thread_start(
    pthread_t* thread, const char* name, ThreadMain main, void* argument) noexcept nogil
# A condition whose timed waits use clock_ns().
cdef extern void condition_init(pthread_cond_t* condition) noexcept nogil
