# The `udp` wire: one kernel socket that receives, and one that sends for each path.

from cext.core.fault cimport Fault
from cext.wire.interface cimport Device, Wire, WireOptions

cdef extern int udp_devices(
    const WireOptions* options, Device* devices, int* count, Fault* fault) noexcept nogil
cdef extern int udp_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault) noexcept nogil
