# Receiving on the `udp` wire: several datagrams a call, each perhaps many packets joined by GRO.

from cext.base.fault cimport Fault
from cext.core.api cimport Core
from cext.wire.interface cimport Wire

cdef extern int udp_receive(Wire* wire, Core* core, Fault* fault) noexcept nogil
