# Memory that NCCL has registered.

from cext.core.api cimport Buffer
from cext.nccl.net.net_context cimport Region

# Tells the core how to reach a buffer, whose `data` and `length` are set. `region` may be NULL.
# Returns NCCL's result, having warned.
cdef extern int region_describe(Region* region, Buffer* buffer, bint sending) noexcept nogil
# Once no request uses it, with the engine unlocked.
cdef extern void region_free(Region* region) noexcept nogil
