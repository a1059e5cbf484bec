from libc.stdlib cimport calloc, free

from cext.base.check cimport check
from cext.base.fault cimport E_MEMORY, OK, Fault, fault_set
from cext.base.list cimport List, list_append, list_first, list_next, list_pop, list_remove
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport pthread_mutex_lock, pthread_mutex_unlock
from cext.engine.mr_cache cimport engine_reaches_memory, mr_acquire, mr_release
from cext.gpu.allocations cimport Allocation, allocation_find, allocation_register
from cext.gpu.cuda cimport cuda, cuda_check
from cext.wire.interface cimport MemoryRange

cdef enum:
    # Buffers are aligned as cuMemAlloc aligns its own.
    ALIGNMENT_BYTES = 256
    # A slab is a multiple of this, so that one allocation and one MR serve many buffers.
    SLAB_BYTES = 32 << 20
    # An idle slab beyond this size is freed when a larger one is needed: both would be too much.
    KEPT_SLAB_BYTES_MAX = 512 << 20


cdef inline uint64_t round_up(uint64_t size, uint64_t unit) noexcept nogil:
    return (max(size, <uint64_t>1) + unit - 1) // unit * unit


cdef void register_slab(BufferPool* pool, PoolBuffer* slab) noexcept nogil:
    cdef Allocation allocation
    cdef MemoryRange memory
    cdef Fault fault
    cdef int code = OK
    if slab.kind == POOL_PINNED and engine_reaches_memory(pool.engine):
        memory = MemoryRange(
            address=slab.data, length=slab.size, on_gpu=False, read_only=False, dmabuf=-1,
            dmabuf_offset=0)
        code = mr_acquire(pool.engine, &memory, 0, &slab.mr, &fault)
    elif slab.kind == POOL_DEVICE_DIRECT and allocation_find(slab.data, slab.size, &allocation):
        code = allocation_register(pool.engine, &allocation, &slab.mr, &fault)
    if code != OK:
        log_write(LOG_WARN, "data for the GPU takes an extra copy, because: %s", fault.text)


cdef int allocate(PoolBuffer* slab, uint64_t size, Fault* fault) noexcept nogil:
    slab.size = round_up(size, SLAB_BYTES)
    if slab.kind == POOL_PINNED:
        return cuda_check(cuda().allocate_pinned(&slab.data, slab.size, 0), "pin memory", fault)
    return cuda_check(cuda().allocate(&slab.data, slab.size), "allocate working memory", fault)


cdef PoolBuffer* take_idle(
    BufferPool* pool, uint64_t size, int kind, uint64_t* largest,
) noexcept nogil:
    # Takes the smallest idle buffer that is large enough. If there is none, it returns NULL and
    # sets `largest` to the size of the largest.
    cdef PoolBuffer* best = NULL
    cdef PoolBuffer* buffer = <PoolBuffer*>list_first(&pool.idle[kind])
    largest[0] = 0
    while buffer != NULL and (best == NULL or best.size != size):
        if buffer.size >= size and (best == NULL or buffer.size < best.size):
            best = buffer
        largest[0] = max(largest[0], buffer.size)
        buffer = <PoolBuffer*>list_next(&buffer.idle)
    if best != NULL:
        list_remove(&pool.idle[kind], &best.idle)
    return best


cdef void split(BufferPool* pool, PoolBuffer* buffer, uint64_t size) noexcept nogil:
    # Makes what lies beyond `size` idle. If memory is short, the buffer stays whole.
    cdef PoolBuffer* rest = (
        <PoolBuffer*>calloc(1, sizeof(PoolBuffer)) if buffer.size > size else NULL)
    if rest == NULL:
        return
    rest[0] = buffer[0]
    rest.data += size
    rest.size -= size
    rest.before = buffer
    if rest.after != NULL:
        rest.after.before = rest
    buffer.size = size
    buffer.after = rest
    list_append(&pool.idle[rest.kind], &rest.idle, rest)


cdef void merge_with_next(PoolBuffer* buffer) noexcept nogil:
    cdef PoolBuffer* following = buffer.after
    check(buffer.data + buffer.size == following.data, "neighbours in a slab are contiguous")
    buffer.size += following.size
    buffer.after = following.after
    if buffer.after != NULL:
        buffer.after.before = buffer
    free(following)


cdef public int buffer_pool_alloc(
    BufferPool* pool, uint64_t size, int kind, PoolBuffer** out, Fault* fault,
) noexcept nogil:
    cdef uint64_t largest
    cdef int code
    size = round_up(size, ALIGNMENT_BYTES)
    pthread_mutex_lock(&pool.lock)
    cdef PoolBuffer* buffer = take_idle(pool, size, kind, &largest)
    if buffer == NULL:
        pthread_mutex_unlock(&pool.lock)
        buffer = <PoolBuffer*>calloc(1, sizeof(PoolBuffer))
        if buffer == NULL:
            return fault_set(fault, E_MEMORY, "out of memory; raise this process's memory limit")
        buffer.kind = kind
        if largest > KEPT_SLAB_BYTES_MAX:
            buffer_pool_trim(pool)
        # Doubling bounds the number of slabs that ever larger requests leave behind.
        code = allocate(buffer, max(size, min(2 * largest, <uint64_t>KEPT_SLAB_BYTES_MAX)), fault)
        if code == E_MEMORY:
            buffer_pool_trim(pool)
            code = allocate(buffer, size, fault)
        if code != OK:
            free(buffer)
            return code
        register_slab(pool, buffer)
        pthread_mutex_lock(&pool.lock)
    split(pool, buffer, size)
    pthread_mutex_unlock(&pool.lock)
    out[0] = buffer
    return OK


cdef public void buffer_pool_free(BufferPool* pool, PoolBuffer* buffer) noexcept nogil:
    if buffer == NULL:
        return
    cdef List* idle = &pool.idle[buffer.kind]
    pthread_mutex_lock(&pool.lock)
    check(buffer.idle.owner == NULL, "a buffer is freed once")
    if buffer.after != NULL and buffer.after.idle.owner != NULL:
        list_remove(idle, &buffer.after.idle)
        merge_with_next(buffer)
    if buffer.before != NULL and buffer.before.idle.owner != NULL:
        merge_with_next(buffer.before)
    else:
        list_append(idle, &buffer.idle, buffer)
    pthread_mutex_unlock(&pool.lock)


cdef public void buffer_pool_trim(BufferPool* pool) noexcept nogil:
    cdef List slabs = List(NULL, NULL)
    cdef PoolBuffer* buffer
    cdef PoolBuffer* following
    cdef int kind
    pthread_mutex_lock(&pool.lock)
    for kind in range(POOL_KINDS):
        buffer = <PoolBuffer*>list_first(&pool.idle[kind])
        while buffer != NULL:
            following = <PoolBuffer*>list_next(&buffer.idle)
            if buffer.before == NULL and buffer.after == NULL:
                list_remove(&pool.idle[kind], &buffer.idle)
                list_append(&slabs, &buffer.idle, buffer)
            buffer = following
    pthread_mutex_unlock(&pool.lock)
    while slabs.first != NULL:
        buffer = <PoolBuffer*>list_pop(&slabs)
        mr_release(buffer.mr)
        if buffer.kind == POOL_PINNED:
            cuda().free_pinned(buffer.data)
        else:
            cuda().free(buffer.data)
        free(buffer)
