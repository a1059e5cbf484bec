# The data path of the `direct` wire. The CPU reads a payload only if its memory is not registered.

from cext.base.fault cimport Fault
from cext.core.api cimport Core
from cext.wire.direct.direct_state cimport Direct
from cext.wire.interface cimport Wire

# Prepares the send slots.
cdef extern int direct_init_data_path(Direct* direct, Fault* fault) noexcept nogil

# Wire.receive, Wire.transmit and Wire.arm. If `receive` fails, it first destroys every RC QP.
cdef extern int direct_receive(Wire* wire, Core* core, Fault* fault) noexcept nogil
cdef extern int direct_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil
cdef extern void direct_arm(Wire* wire) noexcept nogil
