# The reliable, ordered stream of frames between two engines.
#
# Frames are packed into blocks. A block is acknowledged and resent like a chunk, but needs no
# credit or window: at most CONTROL_SPAN are unconfirmed, and those that come early wait at the
# receiver.

from libc.stdint cimport uint32_t, uint64_t

from cext.core.packet cimport CONTROL_SPAN, ahead
from cext.core.state cimport Block, Core, Peer

# Adds a frame and returns its `length` bytes to fill. If memory is short, dooms the peer and
# returns NULL.
cdef extern char* frames_append(
    Core* core, Peer* peer, int kind, uint64_t flow, uint32_t length, int priority) noexcept nogil
cdef extern void frames_append_id(
    Core* core, Peer* peer, int kind, uint64_t flow, uint64_t value) noexcept nogil
# The next block for a first transmission, if one may go. It stays in peer.blocks.
cdef extern Block* frames_next_block(const Peer* peer) noexcept nogil
# Takes a block that has not arrived before. False if it cannot, and must not be acknowledged.
cdef extern bint frames_receive(
    Core* core, Peer* peer, const char* block, uint32_t length) noexcept nogil
cdef extern void frames_forget(Core* core, Peer* peer) noexcept nogil


cdef inline bint frames_have(const Peer* peer, uint32_t index) noexcept nogil:
    cdef int place = ahead(index, peer.blocks_applied)
    return place < 0 or (place < CONTROL_SPAN and (peer.blocks_early >> place) & 1)
