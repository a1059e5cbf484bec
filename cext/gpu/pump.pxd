# The thread that drives a communicator's jobs, so that they finish whether or not anybody waits.

from libc.stdint cimport uint32_t, uint64_t

from cext.collective.team cimport Run
from cext.core.fault cimport Fault
from cext.core.links cimport List
from cext.gpu.blocks cimport Store
from cext.gpu.job cimport Job
from cext.runtime.engine cimport Engine
from cext.system.threads cimport pthread_cond_t, pthread_t

cdef struct Pump:
    Engine* engine          # NULL unless it is running
    pthread_t thread

    # Under the engine's lock
    pthread_cond_t changed
    List jobs               # those that need it; a job whose steps all wait for others is left out
    uint64_t posted         # the messages of all its jobs that have not yet moved
    Job* current            # that it is working on with the engine unlocked
    bint napping            # a busy stream does not count as work
    bint stopping

cdef extern int pump_start(Pump* pump, Engine* engine, Fault* fault) noexcept nogil
# With the engine unlocked. Does nothing unless it is running.
cdef extern void pump_stop(Pump* pump) noexcept nogil

# A job with room for this many steps, or NULL. Its maker fills in the rest.
cdef extern Job* job_create(Store* store, uint32_t steps) noexcept nogil
# With the engine locked, as soon as the run has been started with `job.delegate`.
cdef extern void pump_add(Pump* pump, Job* job, Run* run) noexcept nogil
# With the engine unlocked, once the run is done, which it frees too. The GPU has then finished with
# the caller's memory. It ignores NULL.
cdef extern void job_free(Job* job) noexcept nogil
