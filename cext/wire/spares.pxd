# Which devices can share an engine, and which of a host's others would take over from them.

from cext.base.fault cimport Fault
from cext.wire.interface cimport Device, DeviceSet

# Adds a device to stripe over, before any spare. Fails if it cannot work beside the others.
cdef extern int devices_stripe(
    DeviceSet* devices, const Device* device, Fault* fault,
) noexcept nogil
# Adds, nearest first, the candidates that could take over. The engine opens the first that it can.
cdef extern void devices_add_spares(
    DeviceSet* devices, const Device* candidates, int count) noexcept nogil
