# Working memory, pinned on the host or on the GPU. Any thread may call, with the store's context
# current.
#
# Blocks are cut from slabs, which are slow to allocate and to register. Freeing a slab waits for
# every kernel on the GPU, and one of those may be waiting for us, as NCCL's wait for their peers.
# So slabs are freed only on request, when memory has run out, or when a huge one is outgrown.

from libc.stdint cimport uint64_t

from cext.base.fault cimport Fault
from cext.base.list cimport List, ListNode
from cext.base.threads cimport pthread_mutex_t
from cext.engine.engine cimport Engine
from cext.engine.mr_cache cimport MrEntry

cdef enum:
    BLOCK_PINNED            # on the host
    BLOCK_DEVICE
    BLOCK_DEVICE_DIRECT     # on the GPU, for GPUDirect RDMA
    BLOCK_KINDS

cdef struct Block:
    char* data
    uint64_t size
    int kind
    MrEntry* pin                # its slab's; NULL if the NIC cannot reach that

    # Under the store's lock
    Block* before           # its neighbours in the slab, which are not idle if it is
    Block* after
    ListNode idle

cdef struct Store:
    # The blocks of one GPU and engine. All zeros but the first two is an empty one.
    Engine* engine
    void* context
    pthread_mutex_t lock
    List idle[BLOCK_KINDS]

cdef extern int block_take(
    Store* store, uint64_t size, int kind, Block** block, Fault* fault) noexcept nogil
# Once neither a stream nor a request uses it. Ignores NULL, and needs no context.
cdef extern void block_give(Store* store, Block* block) noexcept nogil
# Frees the slabs of which no block is in use.
cdef extern void store_trim(Store* store) noexcept nogil
