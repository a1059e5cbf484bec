# Choosing network interfaces for the `udp` wire, by NCCL's rules.

from cext.base.fault cimport Fault
from cext.core.packet cimport Address
from cext.wire.interface cimport Device, WireOptions

cdef struct InterfaceAddress:
    char name[16]
    Address address
    int prefix_bits
    int preference          # how much its interface is preferred; the lowest is the best
    bint allowed            # the options do not rule it out

# Lists every address but the link-local ones, of the interfaces that are up. The caller frees it.
cdef extern int udp_addresses(
    const WireOptions* options, InterfaceAddress** addresses, int* count, Fault* fault,
) noexcept nogil
cdef extern int udp_devices(
    const WireOptions* options, Device* devices, int* count, Fault* fault) noexcept nogil
cdef extern bint udp_is_loopback(const Address* address) noexcept nogil
# Returns False for `lo` and dummy interfaces, which on routed hosts hold the address of all NICs.
cdef extern bint udp_interface_is_nic(const Device* device) noexcept nogil
