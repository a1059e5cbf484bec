# The thread that drives a communicator's jobs, so that they finish whether or not anybody waits.

from libc.stdint cimport uint32_t, uint64_t

from cext.base.fault cimport Fault
from cext.base.list cimport List
from cext.base.threads cimport pthread_cond_t, pthread_t
from cext.collective.comm cimport Call
from cext.engine.engine cimport Engine
from cext.gpu.blocks cimport Store
from cext.gpu.gpu_call cimport GpuCall

cdef struct GpuProgress:
    Engine* engine          # NULL unless it is running
    pthread_t thread

    # Under the engine's lock
    pthread_cond_t changed
    List jobs               # those that need it; a job whose steps all wait for others is left out
    uint64_t posted         # the messages of all its jobs that have not yet moved
    GpuCall* current            # that it is working on with the engine unlocked
    bint napping            # a busy stream does not count as work
    bint stopping

cdef extern int gpu_progress_start(GpuProgress* pump, Engine* engine, Fault* fault) noexcept nogil
# With the engine unlocked. Does nothing unless it is running.
cdef extern void gpu_progress_stop(GpuProgress* pump) noexcept nogil

# A job with room for this many steps, or NULL. Its maker fills in the rest.
cdef extern GpuCall* gpu_call_create(Store* store, uint32_t steps) noexcept nogil
# With the engine locked, as soon as the run has been started with `job.delegate`.
cdef extern void gpu_progress_add(GpuProgress* pump, GpuCall* job, Call* run) noexcept nogil
# With the engine unlocked, once the run is done, which it frees too. The GPU has then finished with
# the caller's memory. It ignores NULL.
cdef extern void gpu_call_free(GpuCall* job) noexcept nogil
