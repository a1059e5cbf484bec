# Which RDMA ports to use, and with which GID.

from cext.base.fault cimport Fault
from cext.wire.interface cimport Device, WireOptions

# Lists the ports that can run `wire`, as interface.pxd describes for NAME_devices. If `wire` is 0,
# each port gets the best that it can run. A port that the filter selects but that cannot be used is
# skipped. The reason goes in a warning if other ports remain, and in the fault if none do.
cdef extern int verbs_devices(
    int wire, const WireOptions* options, Device* devices, int* count, Fault* fault) noexcept nogil
