# Working memory, pinned on the host or on the GPU. It is slow to allocate and to register, so it
# is kept for the next user. Any thread may call, with the store's context current.

from libc.stdint cimport uint64_t

from cext.core.fault cimport Fault
from cext.runtime.engine cimport Engine
from cext.runtime.pins cimport Pin
from cext.system.threads cimport pthread_mutex_t

cdef enum:
    BLOCK_PINNED            # on the host
    BLOCK_DEVICE
    BLOCK_DEVICE_DIRECT     # on the GPU, for GPUDirect RDMA

cdef struct Block:
    char* data
    uint64_t size
    int kind
    Pin* pin                # NULL if the NIC cannot reach it
    Block* next

cdef struct Store:
    # The blocks of one GPU and engine. All zeros but the first two is an empty one.
    Engine* engine
    void* context
    pthread_mutex_t lock
    Block* idle             # the latest used first

cdef extern int block_take(
    Store* store, uint64_t size, int kind, Block** block, Fault* fault) noexcept nogil
# Once neither a stream nor a request uses it. Ignores NULL, and needs no context.
cdef extern void block_give(Store* store, Block* block) noexcept nogil
# Frees idle blocks, but for the latest used that fit in `keep_bytes`.
cdef extern void store_trim(Store* store, uint64_t keep_bytes) noexcept nogil
