# Stands in for rdma.pyx in a build without the libibverbs headers.

from cext.base.fault cimport E_DEVICE, Fault, fault_set
from cext.wire.interface cimport Device, Wire, WireOptions


cdef public int rdma_devices(
    int wire, const WireOptions* options, Device* devices, int* count, Fault* fault,
) noexcept nogil:
    count[0] = 0
    return rdma_open(NULL, options, NULL, fault)


cdef public int rdma_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault,
) noexcept nogil:
    return fault_set(
        fault, E_DEVICE,
        "this uccl-py was built without RDMA support; install the libibverbs headers "
        "(libibverbs-dev or rdma-core-devel), then reinstall it with pip's --no-cache-dir "
        "--force-reinstall")
