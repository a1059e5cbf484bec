# Where a run's memory is, if it is not plain memory of the host's.

from libc.stdint cimport uint8_t, uint32_t, uint64_t

from cext.collective.program cimport AREAS
from cext.core.api cimport Core

cdef struct GpuHooks:
    # Does the steps of a run whose memory the CPU must not touch. Both calls come with the engine
    # locked, and only take note: the work is done later, and reported as executor.pxd describes.

    # The step may start. The messages of one queue must be posted in the order of these calls.
    void (*start)(Core* core, GpuHooks* delegate, uint32_t index) noexcept nogil
    # Its message is over, and its request gone. `size` is the bytes that were delivered.
    void (*moved)(Core* core, GpuHooks* delegate, uint32_t index, uint64_t size) noexcept nogil

cdef struct Reach:
    # As in Buffer; all zeros is plain memory.
    uint8_t memory
    uint32_t lkey
    uint32_t rkey

cdef struct Placement:
    GpuHooks* delegate      # NULL on the host
    Reach areas[AREAS]      # without a delegate: how the NIC reaches each in place
