# The `ud` wire: one unreliable-datagram (UD) QP serves all peers. Another wire can build on it, by
# putting a Ud at the start of its own struct.

from libc.stdint cimport uint64_t

from cext.base.fault cimport Fault
from cext.wire.interface cimport Device, Wire, WireOptions
from cext.wire.ud.ud_state cimport Ud

cdef extern int ud_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault) noexcept nogil

# Opens the port, creates the queues and starts the control thread. `ud` comes from calloc, and the
# caller sets the Wire's functions. The registered buffers exceed `bytes_max` only if no less can
# work. Without `sends_data`, the datagrams are all control packets, and chunks go by pipes.
cdef extern int ud_start(
    Ud* ud, const Device* device, const WireOptions* options, uint64_t bytes_max, bint sends_data,
    Fault* fault) noexcept nogil
# Frees `ud`, even if it failed to start.
cdef extern void ud_destroy(Ud* ud) noexcept nogil
