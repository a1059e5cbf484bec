# The GPU's side of a call whose arrays are on a GPU. The executor still orders the steps and
# handles failures. A GpuCall does their copies and reductions, and finds memory for their messages.
#
# CUDA may not be called with the engine locked, so steps are handled in batches. The progress
# thread (gpu_progress.pxd) collects a batch under the lock, enqueues its work on the stream without
# the lock, and reports it to the executor under the lock again once the stream is idle.

from libc.stdint cimport uint64_t

from cext.base.fault cimport Fault
from cext.base.list cimport List, ListNode
from cext.collective.comm_state cimport Call, GpuHooks
from cext.collective.program cimport AREAS, Step
from cext.core.api cimport Buffer, Request
from cext.engine.mr_cache cimport MrEntry
from cext.gpu.buffer_pool cimport BufferPool, PoolBuffer
from cext.gpu.slices cimport SliceTracker

cdef enum:
    BATCH_ON_STREAM         # the stream has work; a call starts here, behind its arrays' producers
    BATCH_COMPLETE          # the stream is idle, so the batch can be reported
    BATCH_NONE
    BATCH_FLUSHING          # it waits until what the NIC wrote is visible to the GPU
    BATCH_COLLECTED         # it can be enqueued

cdef struct GpuStep:
    const Step* step
    Buffer buffer           # of its message
    PoolBuffer* staging     # holds the message; NULL if the message uses the array itself
    MrEntry* mr             # of the message's memory
    Request* request        # NULL unless the message is posted and not done
    SliceTracker slices     # of a staged receive
    uint64_t staged_bytes   # how much of a send has been copied to `staging`
    uint64_t size           # bytes delivered, once the message is done
    bint posted
    bint message_done
    bint finishing          # the message was done when this batch was collected, so it is the last
    bint in_batch
    ListNode node           # in one of its call's lists

cdef struct Kernel:
    void* function
    uint64_t itemsize       # of the elements that a step's length counts

cdef struct GpuCall:
    GpuHooks hooks          # first, so that a pointer to it is also one to the GpuCall

    # Set by the creator
    BufferPool* pool
    void* stream
    Kernel combine, widen, narrow       # only those that its steps use
    bint gpu_direct
    MrEntry* mrs[AREAS]     # NULL for an area whose messages are staged on the host

    # Under the engine's lock, or the progress thread's alone while this is GpuProgress.current
    Call* call              # NULL until gpu_progress_add; gpu_call_free frees it
    void* progress          # a GpuProgress
    int state               # of the batch
    GpuStep* steps          # one for each step of the program
    List pending            # steps that became ready, or whose message ended, and await a batch
    List streaming          # posted steps with slices still to copy
    List batch
    PoolBuffer* scratch
    PoolBuffer* operand     # on the GPU, for a message that arrives on the host and is reduced
    uint64_t flush_ticket
    uint64_t finished_steps
    uint64_t posted         # its messages that are posted and not done
    ListNode node           # in GpuProgress.calls

# Enqueues the batch's work on the stream, and prepares its messages. Call it with the engine
# unlocked and the context current.
cdef extern int gpu_call_enqueue(GpuCall* gpu_call, Fault* fault) noexcept nogil
# Frees the buffers that the steps share. It may be repeated, and the engine may be locked.
cdef extern void gpu_call_free_scratch(GpuCall* gpu_call) noexcept nogil
# Frees all its buffers. Call it with the engine unlocked, once the call is done and the progress
# thread no longer has it.
cdef extern void gpu_call_free_buffers(GpuCall* gpu_call) noexcept nogil
