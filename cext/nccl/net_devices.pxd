# The devices that NCCL sees, by index. NCCL keeps pointers to their names, so the list is static.

from cext.core.fault cimport Fault
from cext.runtime.settings cimport Settings
from cext.wire.interface cimport Device

cdef struct Nic:
    Device device
    char name[80]       # unique: NCCL merges devices that have the same name
    int port            # unique among devices with this GUID: NCCL splits one port's bandwidth

# Lists the devices afresh. Call it only while no engine is in use.
cdef extern int nics_discover(const Settings* settings, Fault* fault) noexcept nogil
# NULL, after a warning, if there is no such device.
cdef extern const Nic* nic_at(int index) noexcept nogil
