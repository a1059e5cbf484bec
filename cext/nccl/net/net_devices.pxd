# The devices that NCCL sees, by index. NCCL keeps pointers to their names, so the list is static.

from cext.base.fault cimport Fault
from cext.settings.settings cimport Settings
from cext.wire.interface cimport Device

cdef struct Nic:
    Device device
    char name[80]       # for messages
    char nccl_name[96]  # NCCL takes devices of one name for one device, even its own and ours
    char pci_path[256]  # of the card, where device.pci_path is of one of its functions
    int rail            # these two come from the filter; NCCL_UNDEFINED if it gives none
    int plane
    int port            # unique among a card's devices: NCCL splits one port's bandwidth

# Lists the devices afresh. Call it only while no engine is in use.
cdef extern int nics_discover(const Settings* settings, Fault* fault) noexcept nogil
# NULL, after a warning, if there is no such device.
cdef extern const Nic* nic_at(int index) noexcept nogil
