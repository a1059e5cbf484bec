# The thread that makes progress on a communicator's GPU calls, whether or not anybody waits.

from libc.stdint cimport uint32_t, uint64_t

from cext.base.fault cimport Fault
from cext.base.list cimport List
from cext.base.threads cimport pthread_cond_t, pthread_t
from cext.collective.comm_state cimport Call
from cext.engine.engine cimport Engine
from cext.gpu.buffer_pool cimport BufferPool
from cext.gpu.gpu_call cimport GpuCall

cdef struct GpuProgress:
    Engine* engine          # NULL unless the thread is running
    pthread_t thread

    # Under the engine's lock
    pthread_cond_t changed
    List calls              # those with work for it, and not those whose steps are all waiting
    uint64_t posted         # the sum of GpuCall.posted
    GpuCall* current        # the call that it is working on with the engine unlocked, or NULL
    bint backing_off        # a stream has been busy for long, so it is polled only now and then
    bint stopping

cdef extern int gpu_progress_start(
    GpuProgress* progress, Engine* engine, Fault* fault) noexcept nogil
# Stops the thread, if it is running. Call it with the engine unlocked.
cdef extern void gpu_progress_stop(GpuProgress* progress) noexcept nogil

# Returns a GpuCall with room for this many steps, or NULL. The creator fills in the rest.
cdef extern GpuCall* gpu_call_create(BufferPool* pool, uint32_t steps) noexcept nogil
# Gives the thread a call that was started with `gpu_call.hooks`, before the engine is unlocked.
cdef extern void gpu_progress_add(
    GpuProgress* progress, GpuCall* gpu_call, Call* call) noexcept nogil
# Frees a GpuCall and its call, which must be done, and returns once the GPU has finished with the
# caller's memory. Call it with the engine unlocked. It ignores NULL.
cdef extern void gpu_call_free(GpuCall* gpu_call) noexcept nogil
