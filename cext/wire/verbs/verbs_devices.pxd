# Which RDMA ports to use, and with which GID.

from cext.base.fault cimport Fault
from cext.wire.interface cimport Device, WireOptions

# As NAME_devices in interface.pxd, with `wire` in each device; 0 chooses the best for each. A port
# that the filter selects but that cannot be used is skipped, with a warning if others remain and in
# the fault if none do.
cdef extern int verbs_devices(
    int wire, const WireOptions* options, Device* devices, int* count, Fault* fault) noexcept nogil
