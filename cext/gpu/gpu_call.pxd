# A run whose memory is on a GPU. The executor still orders its steps and owns its failures; a job
# does the steps' copying and reducing, and says which memory their messages use.
#
# CUDA may not be called with the engine locked, so steps go round in batches: gathered under the
# lock, queued on the stream without it, and handed back under it once the stream is idle.

from libc.stdint cimport uint64_t

from cext.base.fault cimport Fault
from cext.base.list cimport List, ListNode
from cext.collective.comm cimport Call
from cext.collective.placement cimport GpuHooks
from cext.collective.program cimport AREAS, Step
from cext.core.api cimport Buffer, Request
from cext.engine.mr_cache cimport MrEntry
from cext.gpu.blocks cimport Block, Store
from cext.gpu.slices cimport Arrivals

cdef enum:
    JOB_BUSY                # its stream has work; at first, that of the arrays' producers
    JOB_READY               # its batch can be handed back
    JOB_IDLE
    JOB_FLUSHING
    JOB_GATHERED

cdef struct Item:
    # One step.
    const Step* step
    Buffer buffer           # of its message
    Block* block            # that the message uses, if not the array itself
    MrEntry* pin                # of the message's memory
    Request* request        # while that is posted
    Arrivals arrivals
    uint64_t copied         # of a send, to its block
    uint64_t size           # of the message, once it has moved
    bint posted
    bint moved
    bint closing            # it had moved when its batch was gathered
    bint batched
    ListNode link

cdef struct Kernel:
    void* function
    uint64_t itemsize       # of the elements that a step's length counts

cdef struct GpuCall:
    GpuHooks delegate       # first, so that the executor's pointer is the job's

    # Its maker's
    Store* store
    void* stream
    Kernel combine, widen, narrow       # those that its steps use
    bint gpu_direct
    MrEntry* pins[AREAS]        # NULL where messages go through the host

    # Under the engine's lock, or the pump's while it is `current`
    Call* run                # NULL until the pump has it, and the job's to free from then
    void* pump
    int state
    Item* items             # by step
    List inbox              # started or moved since the last batch
    List streaming          # posted, with slices still to copy
    List batch
    Block* scratch
    Block* landing          # on the GPU, for what is to be reduced from the host
    uint64_t flush_ticket
    uint64_t finished       # steps
    uint64_t posted         # its share of the pump's
    ListNode link

# With the engine unlocked.

# Queues the batch's work on the stream, and prepares its messages. The context must be current.
cdef extern int gpu_call_enqueue(GpuCall* job, Fault* fault) noexcept nogil
# Gives back the blocks that its steps share. It may be repeated, and with the engine locked.
cdef extern void gpu_call_give_scratch(GpuCall* job) noexcept nogil
# Gives back all its blocks, once the run is done and the pump has let go.
cdef extern void gpu_call_clear(GpuCall* job) noexcept nogil
