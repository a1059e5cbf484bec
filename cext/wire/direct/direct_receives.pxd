# The shared receive queue, in whose slots every pipe's sends land.
#
# Some drivers never return the slot of a send that was cut off by its pipe's closing. Slots are
# taken in the order of posting, so those that later ones have passed are in use or lost. When too
# many may be lost, the incoming pipes are closed and the queue is made afresh.

from libc.stdint cimport uint64_t

from cext.base.fault cimport Fault
from cext.core.api cimport Core
from cext.core.packet cimport DATA_HEADER_BYTES
from cext.wire.direct.direct_state cimport HEADROOM, SLOTS_MAX, WORK_BITS, Direct, slot_bytes

# Makes the queue, in place of any former one. May block.
cdef extern int receives_create(Direct* direct, Fault* fault) noexcept nogil
# Posts every slot to a new queue.
cdef extern int receives_fill(Direct* direct, Fault* fault) noexcept nogil
# Posts the slots of these completed work requests again; there are at most POLL_BATCH.
cdef extern int receives_repost(
    Direct* direct, const uint64_t* works, int count, Fault* fault) noexcept nogil
# For each pass, once the ends that are back from the keeper have been settled.
cdef extern void receives_advance(Direct* direct, Core* core) noexcept nogil


cdef inline char* receive_buffer(const Direct* direct, uint64_t work) noexcept nogil:
    cdef uint64_t slot = direct.slots + (work >> WORK_BITS) % SLOTS_MAX
    return direct.memory + slot * slot_bytes(direct) + HEADROOM - DATA_HEADER_BYTES
