# Staggering NCCL's rings and trees. NCCL tells a plugin no steps, so a message is as urgent as it
# is early among those posted and unfinished. The plugin and the simulator share this rule.
#
# A message takes the more urgent of its two ends. An operation's first receives outrank every
# send, so a tree's children start one after another. Later ones are posted long before their data
# exists, and leave the order to the senders.

from libc.stdint cimport uint32_t

from cext.core.packet cimport PRIORITIES

cdef enum:
    FIRST_RECEIVES = 3      # two children and a parent

cdef struct Lineup:
    uint32_t unfinished[2]  # receives and sends, of one communicator on one engine


cdef inline int lineup_join(Lineup* lineup, bint sending) noexcept nogil:
    # The priority of a message being posted.
    cdef uint32_t earlier = lineup.unfinished[sending]
    lineup.unfinished[sending] += 1
    if sending:
        return min(FIRST_RECEIVES + earlier, <uint32_t>PRIORITIES - 1)
    return earlier if earlier < <uint32_t>FIRST_RECEIVES else <uint32_t>PRIORITIES - 1


cdef inline void lineup_leave(Lineup* lineup, bint sending) noexcept nogil:
    lineup.unfinished[sending] -= 1
