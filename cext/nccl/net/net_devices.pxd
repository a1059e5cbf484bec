# The devices that NCCL sees, by their index `dev`. NCCL keeps pointers to their names, so the list
# is in static memory.

from cext.base.fault cimport Fault
from cext.engine.engine cimport Engine
from cext.settings.settings cimport Settings
from cext.wire.interface cimport Device

# Every module that defines an entry point imports this one, and so is held to these prototypes.
cdef extern from "cext/nccl/net/tables.h":
    pass

cdef struct Nic:
    Device device
    char name[80]       # for messages
    char nccl_name[96]  # for NCCL, which would merge it with a device of its own of the same name
    char pci_path[256]  # of the whole card, whereas device.pci_path is of one of its functions
    int rail, plane     # as NCCL_IB_HCA or UCCL_PY_HCA gives them, or NCCL_NET_ID_UNDEF
    int port            # unique on the card, since NCCL takes devices of one port to share its rate

# Lists the devices afresh. Call it only while no engine is in use.
cdef extern int nics_discover(const Settings* settings, Fault* fault) noexcept nogil
# Logs a warning and returns NULL if there is no such device.
cdef extern const Nic* nic_at(int dev) noexcept nogil
# Gives the engine of one device, for which the others are spares.
cdef extern int nic_acquire_engine(
    const Nic* nic, const Settings* settings, Engine** engine, Fault* fault) noexcept nogil
