# Telling CUDA's allocations apart, and registering them. Their context must be current.

from libc.stdint cimport uint64_t

from cext.base.fault cimport Fault
from cext.engine.engine cimport Engine
from cext.engine.mr_cache cimport MrEntry

cdef struct Allocation:
    char* address
    uint64_t length
    uint64_t identity       # never that of earlier memory at this address; 0 if CUDA cannot tell
    int mappings            # several in PyTorch's expandable segments
    bint rdma_capable

# The whole mappings that hold a range. False unless it is all mapped, and stays on the GPU.
cdef extern bint allocation_find(
    const char* address, uint64_t length, Allocation* allocation) noexcept nogil
# Its pages as a DMA-BUF, whose descriptor the caller closes.
cdef extern int allocation_export(
    const Allocation* allocation, int* dmabuf, Fault* fault) noexcept nogil
# Registers it as a DMA-BUF if both CUDA and the NIC can, and otherwise by its address.
cdef extern int allocation_pin(
    Engine* engine, const Allocation* allocation, MrEntry** pin, Fault* fault) noexcept nogil
