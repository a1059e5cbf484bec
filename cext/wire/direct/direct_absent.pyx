# Stands in for the `direct` wire in a build without the libibverbs headers. It fails as `ud` does.

from cext.base.fault cimport Fault
from cext.wire.interface cimport Device, Wire, WireOptions
from cext.wire.ud.ud cimport ud_devices, ud_open


cdef public int direct_devices(
    const WireOptions* options, bint or_ud, Device* devices, int* count, Fault* fault,
) noexcept nogil:
    return ud_devices(options, devices, count, fault)


cdef public int direct_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault,
) noexcept nogil:
    return ud_open(device, options, wire, fault)
