# Stands in for the wire of a port that has died, while the engine's other ports carry on. The core
# sees only that nothing comes back, and leaves the port as it would any that is silent.

from libc.stdint cimport uint32_t

from cext.core.api cimport Core, Packet, core_departed, core_transmit
from cext.core.pipe_api cimport QP_DESTROY, QpCommand, core_next_qp_command, core_qp_command_done


cdef inline int dead_port_transmit(Core* core, uint32_t port) noexcept nogil:
    # Drops the port's packets, and fails its commands. Returns how many there were.
    cdef Packet packet
    cdef QpCommand command
    cdef int count = 0
    while core_transmit(core, port, &packet):
        count += 1
        if packet.is_data and packet.qp == NULL:
            core_departed(core, port, packet.ticket, core.now_ns, 0)
    while core_next_qp_command(core, port, &command):
        count += 1
        core_qp_command_done(
            core, command.pipe, NULL, NULL,
            <const char*>"its NIC has failed" if command.kind != QP_DESTROY else <const char*>NULL)
    return count
