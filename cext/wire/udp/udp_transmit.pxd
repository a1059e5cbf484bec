# Sending on the `udp` wire. Equal chunks for one peer and path go in one call, which the kernel or
# the NIC splits again (GSO). Payload is read straight from the caller's memory.

from cext.base.fault cimport Fault
from cext.core.api cimport Core
from cext.wire.interface cimport Wire

cdef extern int udp_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil
