# Stands in for the RDMA wires in a build without the libibverbs headers.

from libc.stdint cimport uint64_t

from cext.base.fault cimport E_DEVICE, Fault, fault_set
from cext.wire.interface cimport Device, Wire, WireOptions


cdef int refuse(Fault* fault) noexcept nogil:
    return fault_set(
        fault, E_DEVICE,
        "this uccl-py was built without RDMA support; install the libibverbs headers "
        "(libibverbs-dev or rdma-core-devel), then reinstall it with pip's --no-cache-dir "
        "--force-reinstall")


cdef public uint64_t verbs_memlock_limit() noexcept nogil:
    return 0


cdef public int ud_devices(
    const WireOptions* options, Device* devices, int* count, Fault* fault,
) noexcept nogil:
    count[0] = 0
    return refuse(fault)


cdef public int ud_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault,
) noexcept nogil:
    return refuse(fault)


cdef public int direct_devices(
    const WireOptions* options, bint or_ud, Device* devices, int* count, Fault* fault,
) noexcept nogil:
    return ud_devices(options, devices, count, fault)


cdef public int direct_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault,
) noexcept nogil:
    return refuse(fault)
