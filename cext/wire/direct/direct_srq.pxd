# The shared receive queue (SRQ), in whose slots every pipe's sends land.
#
# Some drivers never return the slot of a send that was cut off when its QP was destroyed. The NIC
# takes slots in the order of posting, so a slot that later ones have overtaken is in use or lost.
# When too many may be lost, the incoming pipes are closed and the SRQ is replaced.

from libc.stdint cimport uint64_t

from cext.base.fault cimport Fault
from cext.core.api cimport Core
from cext.core.packet cimport DATA_HEADER_BYTES
from cext.wire.direct.direct_state cimport HEADROOM, WR_KIND_BITS, Direct, slot_bytes
from cext.wire.profiles cimport DIRECT_RECV_SLOTS

# Creates the first SRQ and fills it. May block.
cdef extern int srq_start(Direct* direct, Fault* fault) noexcept nogil
# Posts every slot to a new SRQ.
cdef extern int srq_fill(Direct* direct, Fault* fault) noexcept nogil
# Posts the slots of up to POLL_BATCH completed WRs again.
cdef extern int srq_repost(
    Direct* direct, const uint64_t* wr_ids, int count, Fault* fault) noexcept nogil
# Breaks the incoming pipes if too many slots may be lost, and has the SRQ replaced once their QPs
# are gone. Each pass calls this after it has taken the results of finished work.
cdef extern void srq_renew_if_depleted(Direct* direct, Core* core) noexcept nogil


cdef inline char* srq_buffer(const Direct* direct, uint64_t wr_id) noexcept nogil:
    # Where the header lands that this WR receives.
    cdef uint64_t slot = direct.send_slots + (wr_id >> WR_KIND_BITS) % DIRECT_RECV_SLOTS
    return direct.memory + slot * slot_bytes(direct) + HEADROOM - DATA_HEADER_BYTES
