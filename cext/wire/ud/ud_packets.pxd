# The data path of the `ud` wire. Packets are copied through registered slots, so the caller's
# memory needs no registration, and the NIC never touches it.

from cext.base.fault cimport Fault
from cext.core.api cimport Core, Packet
from cext.wire.interface cimport Wire
from cext.wire.ud.ud_state cimport Ud
from cext.wire.verbs.completion_queue cimport Completions

# Prepares the send slots and the AH cache, and posts every receive slot. The QPs must exist.
cdef extern int ud_init_data_path(Ud* ud, Fault* fault) noexcept nogil
# Waits briefly for posted sends to leave, since the last packets tell peers that we are closing.
# The wires of a bundle must close in the order of their ports.
cdef extern void ud_begin_close(Ud* ud) noexcept nogil

# Wire.receive, Wire.transmit and Wire.arm
cdef extern int ud_receive(Wire* wire, Core* core, Fault* fault) noexcept nogil
cdef extern int ud_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil
cdef extern void ud_arm(Wire* wire) noexcept nogil

# The two steps of ud_receive follow. Nothing may be transmitted between them.

# Takes the control thread's results, and fills `found` from the CQ. Returns how many there were of
# both, or -1 with `fault` set.
cdef extern int ud_poll(Ud* ud, Core* core, Completions* found, Fault* fault) noexcept nogil
# Whether packet_may_end_flows is true of any arrival in `found`.
cdef extern bint ud_may_end_flows(Ud* ud, const Completions* found) noexcept nogil
# Gives the core the arrivals and departures in `found`.
cdef extern void ud_deliver(Ud* ud, Core* core, const Completions* found) noexcept nogil

# The three steps of ud_transmit follow. To stage a packet is to copy it into a slot and chain the
# slot's WR to its QP's others, so that one call can post them all.

# Stages packets that were waiting for an AH, and returns how many.
cdef extern int ud_stage_backlog(Ud* ud) noexcept nogil
# Stages, queues or drops a packet. There must be a free slot.
cdef extern void ud_stage(Ud* ud, Core* core, const Packet* packet) noexcept nogil
cdef extern void ud_post_staged(Ud* ud) noexcept nogil
