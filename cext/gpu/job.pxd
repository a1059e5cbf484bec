# A run whose memory is on a GPU. The executor still orders its steps and owns its failures; a job
# does the steps' copying and reducing, and says which memory their messages use.
#
# CUDA may not be called with the engine locked, so steps go round in batches: gathered under the
# lock, queued on the stream without it, and handed back under it once the stream is idle.

from libc.stdint cimport uint64_t

from cext.collective.placement cimport Delegate
from cext.collective.program cimport AREAS, Step
from cext.collective.team cimport Run
from cext.core.fault cimport Fault
from cext.core.links cimport Link, List
from cext.core.state cimport Buffer, Request
from cext.gpu.blocks cimport Block, Store
from cext.gpu.slices cimport Arrivals
from cext.runtime.pins cimport Pin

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
    Pin* pin                # of the message's memory
    Request* request        # while that is posted
    Arrivals arrivals
    uint64_t copied         # of a send, to its block
    uint64_t size           # of the message, once it has moved
    bint posted
    bint moved
    bint closing            # it had moved when its batch was gathered
    bint batched
    Link link

cdef struct Kernel:
    void* function
    uint64_t itemsize       # of the elements that a step's length counts

cdef struct Job:
    Delegate delegate       # first, so that the executor's pointer is the job's

    # Its maker's
    Store* store
    void* stream
    Kernel combine, widen, narrow       # those that its steps use
    bint gpu_direct
    Pin* pins[AREAS]        # NULL where messages go through the host

    # Under the engine's lock, or the pump's while it is `current`
    Run* run                # NULL until the pump has it, and the job's to free from then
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
    Link link

# With the engine unlocked.

# Queues the batch's work on the stream, and prepares its messages. The context must be current.
cdef extern int job_enqueue(Job* job, Fault* fault) noexcept nogil
# Gives back the blocks that its steps share. It may be repeated, and with the engine locked.
cdef extern void job_give_scratch(Job* job) noexcept nogil
# Gives back all its blocks, once the run is done and the pump has let go.
cdef extern void job_clear(Job* job) noexcept nogil
