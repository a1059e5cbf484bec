# The `udp` wire: one kernel socket that receives, and one that sends for each path.
# interface.pxd describes udp_devices and udp_open.

from cext.base.fault cimport Fault
from cext.wire.interface cimport Device, Wire, WireOptions
from cext.wire.udp.udp_interfaces cimport (  # no-cython-lint: part of this interface
    InterfaceAddress, udp_addresses, udp_devices)

cdef extern int udp_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault) noexcept nogil
