from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from cext.core.fault cimport E_MEMORY, OK, Fault, fault_set
from cext.gpu.allocations cimport Allocation, allocation_find, allocation_pin
from cext.gpu.cuda cimport cuda, cuda_check
from cext.runtime.pins cimport engine_reaches_memory, pin_acquire, pin_release
from cext.system.log cimport LOG_WARN, log_write
from cext.system.threads cimport pthread_mutex_lock, pthread_mutex_unlock
from cext.wire.interface cimport Span

cdef enum:
    SMALLEST_BYTES = 1 << 16
    COARSEST_BYTES = 1 << 26
    # Idle blocks are freed only to make a new one, since freeing waits for the whole GPU.
    IDLE_BYTES = 1 << 28


cdef uint64_t round_size(uint64_t size) noexcept nogil:
    cdef uint64_t unit = SMALLEST_BYTES
    while unit < size and unit < COARSEST_BYTES:
        unit *= 2
    return (max(size, <uint64_t>1) + unit - 1) // unit * unit


cdef Block* take_idle(Store* store, uint64_t size, int kind) noexcept nogil:
    cdef Block** place = &store.idle
    pthread_mutex_lock(&store.lock)
    while place[0] != NULL and (place[0].size != size or place[0].kind != kind):
        place = &place[0].next
    cdef Block* block = place[0]
    if block != NULL:
        place[0] = block.next
    pthread_mutex_unlock(&store.lock)
    return block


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
        code = pin_acquire(store.engine, &span, 0, &block.pin, &fault)
    elif block.kind == BLOCK_DEVICE_DIRECT and allocation_find(block.data, block.size, &allocation):
        code = allocation_pin(store.engine, &allocation, &block.pin, &fault)
    if code != OK:
        log_write(LOG_WARN, "data for the GPU takes an extra copy, because: %s", fault.text)


cdef public int block_take(
    Store* store, uint64_t size, int kind, Block** out, Fault* fault,
) noexcept nogil:
    size = round_size(size)
    out[0] = take_idle(store, size, kind)
    if out[0] != NULL:
        return OK
    store_trim(store, IDLE_BYTES)
    cdef Block* block = <Block*>calloc(1, sizeof(Block))
    if block == NULL:
        return fault_set(fault, E_MEMORY, "out of memory; raise this process's memory limit")
    if (cuda_check(cuda().allocate(&block.data, size), "allocate working memory", fault)
            if kind != BLOCK_PINNED
            else cuda_check(cuda().allocate_pinned(&block.data, size, 0), "pin memory", fault)):
        free(block)
        return fault.code
    block.size = size
    block.kind = kind
    offer_to_nic(store, block)
    out[0] = block
    return OK


cdef public void block_give(Store* store, Block* block) noexcept nogil:
    if block != NULL:
        pthread_mutex_lock(&store.lock)
        block.next = store.idle
        store.idle = block
        pthread_mutex_unlock(&store.lock)


cdef public void store_trim(Store* store, uint64_t keep_bytes) noexcept nogil:
    cdef Block** place = &store.idle
    cdef Block* block
    pthread_mutex_lock(&store.lock)
    while place[0] != NULL and place[0].size <= keep_bytes:
        keep_bytes -= place[0].size
        place = &place[0].next
    cdef Block* rest = place[0]
    place[0] = NULL
    pthread_mutex_unlock(&store.lock)
    while rest != NULL:
        block = rest
        rest = block.next
        pin_release(block.pin)
        if block.kind != BLOCK_PINNED:
            cuda().free(block.data)
        else:
            cuda().free_pinned(block.data)
        free(block)
