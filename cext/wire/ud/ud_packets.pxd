# The data path of the `ud` wire. Packets are copied through registered slots, so the caller's
# memory needs no registration, and the NIC never touches it.

from libc.errno cimport EIO

from cext.base.clock cimport clock_ns
from cext.base.fault cimport Fault
from cext.core.api cimport Core, Packet, core_advance
from cext.wire.interface cimport Wire
from cext.wire.ud.ud_state cimport Ud
from cext.wire.verbs.verbs cimport ibv_cq, ibv_poll_cq, ibv_wc, verbs_fault

# Prepares the send slots and the AH cache, and posts every receive slot. The QPs must exist.
cdef extern int ud_init_data_path(Ud* ud, Fault* fault) noexcept nogil
# Waits briefly for posted sends to leave, since the last packets tell peers that we are closing.
cdef extern void ud_drain_sends(Ud* ud) noexcept nogil

# Wire.receive, Wire.transmit and Wire.arm
cdef extern int ud_receive(Wire* wire, Core* core, Fault* fault) noexcept nogil
cdef extern int ud_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil
cdef extern void ud_arm(Wire* wire) noexcept nogil

# The three steps of ud_transmit follow. To stage a packet is to copy it into a slot and chain the
# slot's WR to its QP's others, so that one call can post them all.

# Stages packets that were waiting for an AH, and returns how many.
cdef extern int ud_stage_backlog(Ud* ud) noexcept nogil
# Stages, queues or drops a packet. There must be a free slot.
cdef extern void ud_stage(Ud* ud, Core* core, const Packet* packet) noexcept nogil
cdef extern void ud_post_staged(Ud* ud) noexcept nogil


cdef inline int ud_poll_cq(
    const Ud* ud, ibv_cq* cq, int count_max, ibv_wc* wcs, Core* core, Fault* fault,
) noexcept nogil:
    # Like ibv_poll_cq, but it tells the core the time of any completions, and explains a failure.
    cdef int count = ibv_poll_cq(cq, count_max, wcs)
    if count < 0:
        verbs_fault(fault, ud.port.name, "poll for completions", EIO)
        return -1
    if count > 0:
        core_advance(core, clock_ns())
    return count
