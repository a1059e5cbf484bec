# The `udp` wire: one kernel socket that receives, and one that sends for each path.

from cext.base.fault cimport Fault
from cext.core.packet cimport Address
from cext.wire.interface cimport Device, Wire, WireOptions

cdef struct InterfaceAddress:
    char name[16]
    Address address
    int prefix_bits
    int rank                # of its interface; a lower one is preferred
    bint allowed            # by the options

# Every address but the link-local ones, of the interfaces that are up. Free the result.
cdef extern int udp_addresses(
    const WireOptions* options, InterfaceAddress** addresses, int* count, Fault* fault,
) noexcept nogil
cdef extern int udp_devices(
    const WireOptions* options, Device* devices, int* count, Fault* fault) noexcept nogil
cdef extern int udp_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault) noexcept nogil
