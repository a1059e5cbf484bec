# Telling CUDA's allocations apart, and registering them. Their context must be current.

from libc.stdint cimport uint64_t

from cext.base.fault cimport Fault
from cext.engine.engine cimport Engine
from cext.engine.mr_cache cimport MrEntry

cdef struct Allocation:
    char* address
    uint64_t length
    uint64_t identity       # differs from that of earlier memory at this address; 0 if unknown
    int mappings            # how many it spans; PyTorch's expandable segments have several
    bint rdma_capable

# Finds the whole mappings that hold a range. Returns False unless all of it is mapped GPU memory
# that is not managed.
cdef extern bint allocation_find(
    const char* address, uint64_t length, Allocation* allocation) noexcept nogil
# Exports its pages as a DMA-BUF, whose descriptor the caller closes.
cdef extern int allocation_export(
    const Allocation* allocation, int* dmabuf, Fault* fault) noexcept nogil
# Registers it as a DMA-BUF if both CUDA and the NIC can, and otherwise by its address.
cdef extern int allocation_register(
    Engine* engine, const Allocation* allocation, MrEntry** mr, Fault* fault) noexcept nogil
