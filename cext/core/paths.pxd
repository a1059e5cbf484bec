# Spraying: which path each packet takes.
#
# Paths hash unevenly onto links, so taking them in turn overloads some. Instead a path that
# delivered promptly leaves a token, and the next chunk spends the oldest token: each link then gets
# new chunks as fast as it clears old ones. A path that loses a packet is quarantined until a probe
# gets through. Where there are pipes, they are the paths of chunks; see also shares.pxd.

from libc.stdint cimport int64_t, uint32_t

from cext.core.state cimport Core, Peer, Sent

cdef enum:
    NO_PATH = 255

# For a chunk's first transmission.
cdef extern uint32_t paths_for_chunk(Core* core, Peer* peer, Sent* sent) noexcept nogil
# Any healthy path for a chunk but `avoid`, if there is one.
cdef extern uint32_t paths_other(Core* core, Peer* peer, uint32_t avoid) noexcept nogil
# With `fresh`, not the one used last.
cdef extern uint32_t paths_for_control(Core* core, Peer* peer, bint fresh) noexcept nogil
cdef extern void paths_delivered(
    Core* core, Peer* peer, uint32_t path, int64_t delay_ns, bint marked) noexcept nogil
# For a chunk that is still on its way, although one that left this much later has arrived.
cdef extern void paths_overtaken(Peer* peer, Sent* sent, int64_t by_ns) noexcept nogil
cdef extern void paths_answered(Peer* peer, uint32_t path) noexcept nogil
cdef extern void paths_lost(Core* core, Peer* peer, uint32_t path) noexcept nogil
# Queues a probe on each quarantined path whose time has come.
cdef extern void paths_probe(Core* core, Peer* peer) noexcept nogil


cdef inline void paths_leave(Peer* peer, Sent* sent) noexcept nogil:
    # For a chunk that has arrived, or is lost.
    peer.lagging -= sent.lagging
    sent.lagging = False
