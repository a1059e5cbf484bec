# Round-robin with priorities: who is served next, among senders at a receiver or flows at a sender.
# The most urgent level is served first, except that a few turns go round all the levels, so that
# nobody starves.

from libc.stdint cimport uint8_t, uint32_t

from cext.base.bits cimport lowest_bit
from cext.base.check cimport check
from cext.base.list cimport List, ListNode, list_append, list_remove
from cext.core.context cimport Core
from cext.core.packet cimport PRIORITIES, PRIORITY_DEFAULT

cdef struct RrNode:
    ListNode node
    uint8_t priority

cdef struct PriorityRr:
    List levels[PRIORITIES]
    uint8_t occupied        # bit i is set while levels[i] is not empty
    uint8_t shared_level    # the level that had the last shared turn
    uint32_t served         # turns since that one


cdef inline void rr_remove(PriorityRr* queue, RrNode* member) noexcept nogil:
    if member.node.owner == NULL:
        return
    list_remove(&queue.levels[member.priority], &member.node)
    if queue.levels[member.priority].first == NULL:
        queue.occupied &= ~(1 << member.priority)


cdef inline void rr_add(
    PriorityRr* queue, RrNode* member, void* owner, int priority,
) noexcept nogil:
    # A member that is already waiting at this priority keeps its place.
    if member.node.owner != NULL and member.priority == priority:
        return
    rr_remove(queue, member)
    member.priority = priority
    list_append(&queue.levels[priority], &member.node, owner)
    queue.occupied |= 1 << priority


cdef inline int rr_most_urgent(const PriorityRr* queue) noexcept nogil:
    return lowest_bit(queue.occupied) if queue.occupied != 0 else PRIORITY_DEFAULT


cdef inline void* rr_next(PriorityRr* queue, const Core* core) noexcept nogil:
    # Returns whoever has the next turn. The caller then calls rr_move_back or rr_remove for it.
    check(queue.occupied != 0, "somebody waits for the turn that is taken")
    cdef int level = lowest_bit(queue.occupied)
    queue.served += 1
    if queue.served >= core.tuning.credit.turns_per_shared:
        queue.served = 0
        level = (queue.shared_level + 1) % PRIORITIES
        while not queue.occupied & (1 << level):
            level = (level + 1) % PRIORITIES
        queue.shared_level = level
    return queue.levels[level].first.owner


cdef inline void rr_move_back(PriorityRr* queue, RrNode* member, int priority) noexcept nogil:
    cdef void* owner = member.node.owner
    if member.node.next != NULL or member.priority != priority:
        rr_remove(queue, member)
        rr_add(queue, member, owner, priority)
