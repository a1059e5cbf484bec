# The data path of the `udp` wire.

from cext.base.fault cimport Fault
from cext.core.api cimport Core
from cext.wire.interface cimport Wire

# Equal chunks for one peer and path go in one call, which the kernel or the NIC splits again (GSO).
# Payload is read straight from the caller's memory.
cdef extern int udp_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil
# Takes several datagrams a call, each perhaps many packets joined by GRO.
cdef extern int udp_receive(Wire* wire, Core* core, Fault* fault) noexcept nogil
