# POSIX threads and atomics, which Cython does not declare.

from libc.stdint cimport int64_t
from posix.time cimport timespec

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

cdef extern from * nogil:
    """
    #define atomic_get(pointer) __atomic_load_n(pointer, __ATOMIC_ACQUIRE)
    #define atomic_set(pointer, value) __atomic_store_n(pointer, value, __ATOMIC_RELEASE)
    #define atomic_add(pointer, value) __atomic_add_fetch(pointer, value, __ATOMIC_ACQ_REL)
    #define atomic_swap(pointer, value) __atomic_exchange_n(pointer, value, __ATOMIC_SEQ_CST)
    #define atomic_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
    #if defined(__x86_64__)
    #define cpu_relax() __builtin_ia32_pause()
    #else
    #define cpu_relax() __asm__ volatile("" ::: "memory")
    #endif
    """
    int64_t atomic_swap(int64_t* pointer, int64_t value)
    void atomic_fence()
    void cpu_relax()
    int64_t atomic_get(const int64_t* pointer)
    void atomic_set(int64_t* pointer, int64_t value)
    int64_t atomic_add(int64_t* pointer, int64_t value)

ctypedef public void* (*ThreadMain)(void* argument) noexcept nogil

# Starts a named thread that takes no signals. Returns 0 or an errno.
cdef extern int thread_start(
    pthread_t* thread, const char* name, ThreadMain main, void* argument) noexcept nogil
# A condition whose timed waits use clock_ns().
cdef extern void condition_init(pthread_cond_t* condition) noexcept nogil
