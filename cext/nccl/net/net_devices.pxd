# The devices that NCCL sees, by their index `dev`. NCCL keeps pointers to their names, so the list
# is in static memory. The ports come first. Then come the virtual devices that NCCL has asked for,
# each of which is an engine that stripes over some of the ports.
#
# When NCCL initialises the plugin again, it does one of two things, and does not say which. It may
# go on using the virtual devices that it knows. Or it may count the devices, take them all for
# ports, and fuse them anew. So old virtual devices stay usable, but are not counted until they are
# asked for again.

from cext.base.fault cimport Fault
from cext.engine.engine cimport Engine
from cext.nccl.abi cimport NCCL_NET_MAX_DEVS_PER_NIC, ncclResult_t
from cext.settings.settings cimport Settings
from cext.wire.interface cimport Device

# Every module that defines an entry point imports this one, and so is held to these prototypes.
cdef extern from "cext/nccl/net/tables.h":
    pass

cdef struct Nic:
    Device device       # if it is virtual: its first port, with the speed and GPU access of all
    int member_count
    int members[NCCL_NET_MAX_DEVS_PER_NIC]      # its ports, by index; a port has only itself
    char name[240]      # for messages
    char nccl_name[256]     # for NCCL, which would merge it with its own device of the same name
    char pci_path[256]  # of the whole card, whereas device.pci_path is of one of its functions
    int rail, plane     # as NCCL_IB_HCA or UCCL_PY_HCA gives them, or NCCL_NET_ID_UNDEF
    int port            # unique on the card, since NCCL takes devices of one port to share its rate

# Lists the devices afresh. Call it only while no engine is in use.
cdef extern int nics_discover(const Settings* settings, Fault* fault) noexcept nogil
# Adds a virtual device over these ports, and sets `dev` to its index. If they cannot be fused it
# logs why, and either refuses, or adds a device for each. NCCL then uses them apart. Calls of this
# and of nics_discover must not overlap.
cdef extern ncclResult_t nics_fuse(
    const Settings* settings, const int* members, int count, bint may_refuse, int* dev,
) noexcept nogil
# Logs a warning and returns NULL if there is no such device.
cdef extern const Nic* nic_at(int dev) noexcept nogil
# Gives the engine of one device, for which the other ports are spares.
cdef extern int nic_acquire_engine(
    const Nic* nic, const Settings* settings, Engine** engine, Fault* fault) noexcept nogil
