# The `ud` wire: everything through one unreliable-datagram queue pair per NIC.

from cext.base.fault cimport Fault
from cext.wire.interface cimport Device, Wire, WireOptions

cdef extern int ud_devices(
    const WireOptions* options, Device* devices, int* count, Fault* fault) noexcept nogil
cdef extern int ud_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault) noexcept nogil
