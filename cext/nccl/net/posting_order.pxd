# UCCL_PY_STAGGER's rule for NCCL's trees, which the plugin and the simulator share. A ring has one
# sender to each rank, and so no fan-in to order.
#
# NCCL does not tell a plugin which step of a collective a message belongs to, so the order of
# posting stands in for it: a message's priority is the number of unfinished ones posted before it
# in its direction. Priority 0 is the highest, and a message takes the higher of its two ends.
#
# A collective's first receives are given priority over every send, so that a tree's children start
# one after another. Later receives are posted long before their data exists, so they get the lowest
# priority, which leaves the order to the senders.

from libc.stdint cimport uint32_t

from cext.base.check cimport check
from cext.core.packet cimport PRIORITIES

cdef enum:
    FIRST_RECEIVES = 3      # a node of a tree receives from two children and a parent

cdef struct PostingOrder:
    # The unfinished requests of one communicator on one engine.
    uint32_t sends
    uint32_t receives


cdef inline int posting_order_add(PostingOrder* order, bint sending) noexcept nogil:
    # Counts a request that is being posted, and returns its priority.
    cdef uint32_t* unfinished = &order.sends if sending else &order.receives
    cdef uint32_t earlier = unfinished[0]
    unfinished[0] += 1
    if sending:
        return min(FIRST_RECEIVES + earlier, <uint32_t>PRIORITIES - 1)
    return earlier if earlier < <uint32_t>FIRST_RECEIVES else <uint32_t>PRIORITIES - 1


cdef inline void posting_order_remove(PostingOrder* order, bint sending) noexcept nogil:
    cdef uint32_t* unfinished = &order.sends if sending else &order.receives
    check(unfinished[0] > 0, "only a request that was counted is removed")
    unfinished[0] -= 1
