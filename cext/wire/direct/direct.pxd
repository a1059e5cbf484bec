# The `direct` wire. Control packets go as on `ud`. Chunks go by pipes, which are pairs of
# reliable-connected (RC) QPs, and are written straight into the posted buffer if it is registered.

from cext.base.fault cimport Fault
from cext.wire.interface cimport Device, Wire, WireOptions

cdef extern int direct_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault) noexcept nogil
