# The data path of the `direct` wire. The CPU reads a payload only if its memory is plain.

from cext.base.fault cimport Fault
from cext.core.api cimport Core
from cext.wire.direct.direct_state cimport Direct
from cext.wire.interface cimport Wire

# Prepares the send slots.
cdef extern int chunks_start(Direct* direct, Fault* fault) noexcept nogil

# The functions of a Wire. Once `receive` has failed, no pipe is left.
cdef extern int chunks_receive(Wire* wire, Core* core, Fault* fault) noexcept nogil
cdef extern int chunks_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil
cdef extern void chunks_arm(Wire* wire) noexcept nogil
