# The data path of the `ud` wire. Packets are copied through registered slots, so the caller's
# memory needs no registration, and the NIC never touches it.

from cext.base.fault cimport Fault
from cext.core.api cimport Core, Packet
from cext.wire.interface cimport Wire
from cext.wire.ud.ud_state cimport Ud

# Prepares the send slots and posts every receive slot. Returns 0 or an errno.
cdef extern int packets_start(Ud* ud) noexcept nogil
# Waits briefly for what has been posted to leave, since the last packets say goodbye.
cdef extern void packets_drain(Ud* ud) noexcept nogil

# The steps of packets_transmit. The first returns how many packets it took from those that waited
# for a route, and the second needs a free slot.
cdef extern int packets_stage_held(Ud* ud) noexcept nogil
cdef extern void packets_stage(Ud* ud, Core* core, const Packet* packet) noexcept nogil
cdef extern void packets_post(Ud* ud) noexcept nogil

# The functions of a Wire.
cdef extern int packets_receive(Wire* wire, Core* core, Fault* fault) noexcept nogil
cdef extern int packets_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil
cdef extern void packets_arm(Wire* wire) noexcept nogil
