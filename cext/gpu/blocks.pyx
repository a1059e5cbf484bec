from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from cext.base.fault cimport E_MEMORY, OK, Fault, fault_set
from cext.base.list cimport List, list_append, list_first, list_next, list_pop, list_remove
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport pthread_mutex_lock, pthread_mutex_unlock
from cext.engine.mr_cache cimport engine_reaches_memory, mr_acquire, mr_release
from cext.gpu.allocations cimport Allocation, allocation_find, allocation_pin
from cext.gpu.cuda cimport cuda, cuda_check
from cext.wire.interface cimport Span

cdef enum:
    ALIGNMENT_BYTES = 256
    SLAB_BYTES = 32 << 20   # a slab is a multiple of this
    OUTGROWN_BYTES = 512 << 20      # a larger one is too much to keep beside its successor


cdef inline uint64_t round_up(uint64_t size, uint64_t unit) noexcept nogil:
    return (max(size, <uint64_t>1) + unit - 1) // unit * unit


cdef void offer_to_nic(Store* store, Block* block) noexcept nogil:
    cdef Allocation allocation
    cdef Span span
    cdef Fault fault
    cdef int code = OK
    if block.kind == BLOCK_PINNED and engine_reaches_memory(store.engine):
        memset(&span, 0, sizeof(span))
        span.address = block.data
        span.length = block.size
        span.dmabuf = -1
        code = mr_acquire(store.engine, &span, 0, &block.pin, &fault)
    elif block.kind == BLOCK_DEVICE_DIRECT and allocation_find(block.data, block.size, &allocation):
        code = allocation_pin(store.engine, &allocation, &block.pin, &fault)
    if code != OK:
        log_write(LOG_WARN, "data for the GPU takes an extra copy, because: %s", fault.text)


cdef int allocate(Block* slab, uint64_t size, Fault* fault) noexcept nogil:
    slab.size = round_up(size, SLAB_BYTES)
    if slab.kind == BLOCK_PINNED:
        return cuda_check(cuda().allocate_pinned(&slab.data, slab.size, 0), "pin memory", fault)
    return cuda_check(cuda().allocate(&slab.data, slab.size), "allocate working memory", fault)


cdef Block* take_idle(Store* store, uint64_t size, int kind, uint64_t* largest) noexcept nogil:
    # The smallest that is large enough. If there is none, it sets `largest` to the best there is.
    cdef Block* best = NULL
    cdef Block* block = <Block*>list_first(&store.idle[kind])
    largest[0] = 0
    while block != NULL and (best == NULL or best.size != size):
        if block.size >= size and (best == NULL or block.size < best.size):
            best = block
        largest[0] = max(largest[0], block.size)
        block = <Block*>list_next(&block.idle)
    if best != NULL:
        list_remove(&store.idle[kind], &best.idle)
    return best


cdef void split(Store* store, Block* block, uint64_t size) noexcept nogil:
    # Makes what lies beyond `size` idle. If memory is short, the block stays whole.
    cdef Block* rest = <Block*>calloc(1, sizeof(Block)) if block.size > size else NULL
    if rest == NULL:
        return
    rest[0] = block[0]
    rest.data += size
    rest.size -= size
    rest.before = block
    if rest.after != NULL:
        rest.after.before = rest
    block.size = size
    block.after = rest
    list_append(&store.idle[rest.kind], &rest.idle, rest)


cdef void merge_with_next(Block* block) noexcept nogil:
    cdef Block* gone = block.after
    block.size += gone.size
    block.after = gone.after
    if block.after != NULL:
        block.after.before = block
    free(gone)


cdef public int block_take(
    Store* store, uint64_t size, int kind, Block** out, Fault* fault,
) noexcept nogil:
    cdef uint64_t largest
    cdef int code
    size = round_up(size, ALIGNMENT_BYTES)
    pthread_mutex_lock(&store.lock)
    cdef Block* block = take_idle(store, size, kind, &largest)
    if block == NULL:
        pthread_mutex_unlock(&store.lock)
        block = <Block*>calloc(1, sizeof(Block))
        if block == NULL:
            return fault_set(fault, E_MEMORY, "out of memory; raise this process's memory limit")
        block.kind = kind
        if largest > OUTGROWN_BYTES:
            store_trim(store)
        # Doubling bounds the number of slabs that ever larger requests leave behind.
        code = allocate(block, max(size, min(2 * largest, <uint64_t>OUTGROWN_BYTES)), fault)
        if code == E_MEMORY:
            store_trim(store)
            code = allocate(block, size, fault)
        if code != OK:
            free(block)
            return code
        offer_to_nic(store, block)
        pthread_mutex_lock(&store.lock)
    split(store, block, size)
    pthread_mutex_unlock(&store.lock)
    out[0] = block
    return OK


cdef public void block_give(Store* store, Block* block) noexcept nogil:
    if block == NULL:
        return
    cdef List* idle = &store.idle[block.kind]
    pthread_mutex_lock(&store.lock)
    if block.after != NULL and block.after.idle.owner != NULL:
        list_remove(idle, &block.after.idle)
        merge_with_next(block)
    if block.before != NULL and block.before.idle.owner != NULL:
        merge_with_next(block.before)
    else:
        list_append(idle, &block.idle, block)
    pthread_mutex_unlock(&store.lock)


cdef public void store_trim(Store* store) noexcept nogil:
    cdef List slabs = List(NULL, NULL)
    cdef Block* block
    cdef Block* following
    cdef int kind
    pthread_mutex_lock(&store.lock)
    for kind in range(BLOCK_KINDS):
        block = <Block*>list_first(&store.idle[kind])
        while block != NULL:
            following = <Block*>list_next(&block.idle)
            if block.before == NULL and block.after == NULL:
                list_remove(&store.idle[kind], &block.idle)
                list_append(&slabs, &block.idle, block)
            block = following
    pthread_mutex_unlock(&store.lock)
    while slabs.first != NULL:
        block = <Block*>list_pop(&slabs)
        mr_release(block.pin)
        if block.kind == BLOCK_PINNED:
            cuda().free_pinned(block.data)
        else:
            cuda().free(block.data)
        free(block)
