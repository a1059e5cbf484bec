from libc.stdint cimport uint64_t

from cext.core.bits cimport lowest_bit
from cext.core.packet cimport FIRST_PIPE_PATH

cdef enum:
    WHOLE = 256             # the share that takes every turn
    USUAL = 154
    LEAST = 4               # enough to learn that a pipe has recovered
    GOLDEN = 158            # steps of this size spread evenly round the whole
    LATE_ROUND_TRIPS = 3    # a pipe this far behind the average loses its share at once


cdef public void shares_start(Peer* peer, uint32_t path) noexcept nogil:
    peer.paths[path].share = USUAL
    peer.paths[path].owed = path * GOLDEN % WHOLE
    peer.paths[path].lean = 0


cdef public uint32_t shares_next(Peer* peer) noexcept nogil:
    cdef uint32_t usable = peer.pipes.usable
    cdef uint32_t later = usable & <uint32_t>(<uint64_t>-2 << peer.turn_path >> FIRST_PIPE_PATH)
    cdef uint32_t path = 0
    cdef int owed = 0
    while owed < WHOLE:
        later = later if later != 0 else usable
        path = FIRST_PIPE_PATH + lowest_bit(later)
        later &= later - 1
        owed = peer.paths[path].owed + peer.paths[path].share
        peer.paths[path].owed = owed & (WHOLE - 1)
    peer.turn_path = path
    return path


cdef inline double lateness(const Peer* peer, const Path* path) noexcept nogil:
    return <double>(path.delay_ns - peer.delay_ns) / (LATE_ROUND_TRIPS * peer.base_rtt_ns + 1)


cdef public void shares_reweigh(const Peer* peer, Path* path) noexcept nogil:
    cdef double share = USUAL * (1 - lateness(peer, path) - path.lean)
    path.share = <int>min(max(share, <double>LEAST), <double>WHOLE)


cdef public void shares_delivered(Peer* peer, Path* path, int64_t delay_ns) noexcept nogil:
    path.delay_ns = delay_ns
    shares_reweigh(peer, path)
    path.lean = min(max(path.lean + 0.08 * lateness(peer, path), -1.0), 0.75)
