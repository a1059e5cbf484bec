# The `ud` wire: one unreliable-datagram (UD) QP serves all peers. interface.pxd describes these two
# functions.

from cext.base.fault cimport Fault
from cext.wire.interface cimport Device, Wire, WireOptions

cdef extern int ud_devices(
    const WireOptions* options, Device* devices, int* count, Fault* fault) noexcept nogil
cdef extern int ud_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault) noexcept nogil
