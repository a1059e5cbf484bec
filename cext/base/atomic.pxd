# Atomic operations, which Cython does not declare.

from libc.stdint cimport int64_t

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
    int64_t atomic_get(const int64_t* pointer)
    void atomic_set(int64_t* pointer, int64_t value)
    int64_t atomic_add(int64_t* pointer, int64_t value)
    int64_t atomic_swap(int64_t* pointer, int64_t value)
    # Keeps even a store before it from being overtaken by a load after it.
    void atomic_fence()
    # For each turn of a loop that waits for another CPU.
    void cpu_relax()
