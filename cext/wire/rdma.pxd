# The way in to the RDMA wires, `ud` and `direct`. interface.pxd describes these two functions.

from cext.base.fault cimport Fault
from cext.wire.interface cimport Device, Wire, WireOptions

# If `wire` is 0, devices are listed as `direct`, except that Soft-RoCE and NICs that cannot run
# that wire are listed as `ud`.
cdef extern int rdma_devices(
    int wire, const WireOptions* options, Device* devices, int* count, Fault* fault) noexcept nogil
cdef extern int rdma_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault) noexcept nogil
