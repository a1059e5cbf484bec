# A caching allocator of working memory, pinned on the host or on the GPU. Any thread may call it,
# with the pool's CUDA context current.
#
# Buffers are cut from slabs, which are slow to allocate and to register. Freeing a slab waits for
# every kernel on the GPU, and one of those may be waiting for us, as NCCL's wait for their peers.
# So slabs are freed only on request, when memory has run out, or when a huge one is outgrown.

from libc.stdint cimport uint64_t

from cext.base.fault cimport Fault
from cext.base.list cimport List, ListNode
from cext.base.threads cimport pthread_mutex_t
from cext.engine.engine cimport Engine
from cext.engine.mr_cache cimport MrEntry

cdef enum:
    POOL_PINNED             # page-locked host memory
    POOL_DEVICE
    POOL_DEVICE_DIRECT      # on the GPU, and registered for GPUDirect RDMA if that is possible
    POOL_KINDS

cdef struct PoolBuffer:
    char* data
    uint64_t size
    int kind
    MrEntry* mr             # of its slab; NULL if the slab is not registered

    # Under the pool's lock
    PoolBuffer* before      # its neighbours in the slab; idle neighbours are always merged
    PoolBuffer* after
    ListNode idle

cdef struct BufferPool:
    # The buffers of one GPU and engine. To make one, zero it and set `engine` and `context`.
    Engine* engine
    void* context
    pthread_mutex_t lock
    List idle[POOL_KINDS]

cdef extern int buffer_pool_alloc(
    BufferPool* pool, uint64_t size, int kind, PoolBuffer** buffer, Fault* fault) noexcept nogil
# Takes back a buffer that no stream or request uses any more, or NULL. It needs no context.
cdef extern void buffer_pool_free(BufferPool* pool, PoolBuffer* buffer) noexcept nogil
# Frees the slabs of which no buffer is in use.
cdef extern void buffer_pool_trim(BufferPool* pool) noexcept nogil
