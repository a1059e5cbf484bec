# How a call's arrays are reached, if they are on a GPU or registered with the NIC.

from libc.stdint cimport uint8_t, uint32_t, uint64_t

from cext.collective.program cimport AREAS
from cext.core.api cimport Core

cdef struct GpuHooks:
    # How the executor hands over the steps of a call whose memory the CPU must not touch. Both run
    # with the engine locked, so they only queue the work. The GPU's progress thread does it later,
    # and reports with call_post_gpu_step and call_finish_step.

    # The step may start. The messages of one queue must be posted in the order of these calls.
    void (*on_step_ready)(Core* core, GpuHooks* hooks, uint32_t index) noexcept nogil
    # The step's request is done and released. `size` is the bytes that were delivered.
    void (*on_message_done)(
        Core* core, GpuHooks* hooks, uint32_t index, uint64_t size) noexcept nogil

cdef struct AreaKeys:
    # The fields of Buffer that describe an area's MR. They are all 0 if it is not registered.
    uint8_t memory
    uint32_t lkey
    uint32_t rkey

cdef struct CallMemory:
    GpuHooks* hooks         # NULL for host memory
    AreaKeys areas[AREAS]   # used only for host memory
