# Telling CUDA's allocations apart, and registering them. Their context must be current.

from libc.stdint cimport uint64_t

from cext.core.fault cimport Fault
from cext.runtime.engine cimport Engine
from cext.runtime.pins cimport Pin

cdef struct Allocation:
    char* address
    uint64_t length
    uint64_t identity       # never that of earlier memory at this address; 0 if CUDA cannot tell

# The whole mappings that hold a range. False unless it is all mapped, and stays on the GPU.
cdef extern bint allocation_find(
    const char* address, uint64_t length, Allocation* allocation) noexcept nogil
# Registers it as a DMA-BUF if both CUDA and the NIC can, and otherwise by its address.
cdef extern int allocation_pin(
    Engine* engine, const Allocation* allocation, Pin** pin, Fault* fault) noexcept nogil
