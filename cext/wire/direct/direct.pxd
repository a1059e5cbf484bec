# The `direct` wire. Control packets go as on `ud`. Chunks go by pipes, which are pairs of
# reliable-connected (RC) QPs, and are written straight into the posted buffer if it is registered.
# interface.pxd describes these two functions.

from cext.base.fault cimport Fault
from cext.wire.interface cimport Device, Wire, WireOptions

# With `or_ud`, Soft-RoCE devices and NICs that cannot run this wire are listed as `ud` instead.
cdef extern int direct_devices(
    const WireOptions* options, bint or_ud, Device* devices, int* count, Fault* fault,
) noexcept nogil
cdef extern int direct_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault) noexcept nogil
