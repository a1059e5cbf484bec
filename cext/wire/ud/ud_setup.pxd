# Setting up and tearing down the UD QPs of a port. Another wire can build on them, by putting a Ud
# at the start of its own struct.

from libc.stdint cimport uint64_t

from cext.base.fault cimport Fault
from cext.wire.interface cimport Device, WireOptions
from cext.wire.ud.ud_state cimport Ud

cdef struct UdNeeds:
    uint64_t bytes_max          # of registered buffers; exceeded only if no less can work
    int paths_max
    bint sends_data             # false if the datagrams will all be control packets

# Opens the port, creates the queues and starts the control thread. `ud` comes from calloc, and the
# caller sets the Wire's functions.
cdef extern int ud_start(
    Ud* ud, const Device* device, const WireOptions* options, const UdNeeds* needs, Fault* fault,
) noexcept nogil
# Appends the link's speed to the Wire's description, if the core has been told the speed.
cdef extern void ud_describe_speed(Ud* ud) noexcept nogil
# Frees `ud`, even if it failed to start.
cdef extern void ud_destroy(Ud* ud) noexcept nogil
