# The `direct` wire's pipes at one port, on the model of a NIC. Like that wire's control thread, it
# carries out the core's QP commands one at a time, and each takes effect when its time is up.

from libc.stdint cimport int64_t, uint32_t

from cext.core.api cimport Arrival, Core, Packet
from cext.core.pipe_api cimport QP_ACCEPT, QP_CREATE, QP_DESTROY, QpCommand
from cext.sim.cluster.nic cimport Nics
from cext.sim.cluster.process cimport Process
from cext.sim.cluster.sim_packet cimport SimPacket

cdef struct RcModel:
    # Set by its engine
    Core* core
    Nics* nics
    Process* process
    uint32_t port

    QpCommand command           # in progress; its kind is 0 if there is none
    int64_t command_done_ns

# Reports the command in progress if it is done, and starts the next.
cdef extern void rc_run_commands(RcModel* rc) noexcept nogil
cdef extern bint rc_is_idle(const RcModel* rc) noexcept nogil
cdef extern void rc_send(RcModel* rc, const Packet* packet) noexcept nogil
# Tells the core of a chunk that has arrived or been acknowledged, or of a QP that has failed.
# `arrival` is empty but for its times.
cdef extern void rc_on_completion(
    RcModel* rc, const SimPacket* completion, Arrival* arrival) noexcept nogil


# Assumed times to create a pipe's sending QP, create and connect its receiving QP, connect the
# sending QP, and destroy either. Each is several commands to the NIC's firmware.
cdef inline int64_t rc_command_ns(int kind) noexcept nogil:
    if kind == QP_CREATE:
        return 600000
    if kind == QP_ACCEPT:
        return 1200000
    return 500000 if kind == QP_DESTROY else 900000
