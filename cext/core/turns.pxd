# Round-robin with priorities: who is served next, among senders at a receiver or flows at a sender.
# The most urgent level is served first, except that one turn in eight goes round all the levels,
# so that nobody starves.

from libc.stdint cimport uint8_t

from cext.base.bits cimport lowest_bit
from cext.base.list cimport List, ListNode, list_append, list_first, list_remove

cdef enum:
    PRIORITIES = 8          # 0 is the most urgent
    PRIORITY_DEFAULT = 4
    TURNS_PER_SHARED = 8

cdef struct Turn:
    ListNode link
    uint8_t priority

cdef struct Turns:
    List levels[PRIORITIES]
    uint8_t occupied        # bit i is set while levels[i] is not empty
    uint8_t served
    uint8_t shared_level    # the level that had the last shared turn


cdef inline void turns_leave(Turns* turns, Turn* turn) noexcept nogil:
    if turn.link.owner == NULL:
        return
    list_remove(&turns.levels[turn.priority], &turn.link)
    if turns.levels[turn.priority].first == NULL:
        turns.occupied &= ~(1 << turn.priority)


cdef inline void turns_join(Turns* turns, Turn* turn, void* owner, int priority) noexcept nogil:
    # Someone already waiting at this priority keeps their place.
    if turn.link.owner != NULL and turn.priority == priority:
        return
    turns_leave(turns, turn)
    turn.priority = priority
    list_append(&turns.levels[priority], &turn.link, owner)
    turns.occupied |= 1 << priority


cdef inline int turns_most_urgent(const Turns* turns) noexcept nogil:
    return lowest_bit(turns.occupied) if turns.occupied != 0 else PRIORITY_DEFAULT


cdef inline void* turns_take(Turns* turns) noexcept nogil:
    # Removes and returns whoever is next; they join again if they want more.
    cdef int level = turns_most_urgent(turns)
    if turns.occupied == 0:
        return NULL
    turns.served += 1
    if turns.served % TURNS_PER_SHARED == 0:
        level = (turns.shared_level + 1) % PRIORITIES
        while not turns.occupied & (1 << level):
            level = (level + 1) % PRIORITIES
        turns.shared_level = level
    cdef void* owner = list_first(&turns.levels[level])
    turns_leave(turns, <Turn*>turns.levels[level].first)
    return owner
