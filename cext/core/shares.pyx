from libc.stdint cimport uint64_t

from cext.base.bits cimport lowest_bit
from cext.core.packet cimport FIRST_PIPE_PATH
from cext.core.state cimport Path, PeerPipes

cdef enum:
    WHOLE = 256             # the share that takes every turn
    USUAL = 154
    LEAST = 4               # enough to learn that a pipe has recovered
    GOLDEN = 158            # steps of this size spread evenly round the whole
    LATE_ROUND_TRIPS = 3    # a pipe this far behind the average loses its share at once
    SAMPLES_MAX = 8


cdef inline uint32_t bit(uint32_t path) noexcept nogil:
    return 1u << (path - FIRST_PIPE_PATH)


cdef public void shares_start(Peer* peer, uint32_t path) noexcept nogil:
    peer.paths[path].owed = path * GOLDEN % WHOLE
    peer.paths[path].lean = 0
    peer.pipes.measured &= ~bit(path)


cdef inline double lateness(const Peer* peer, uint32_t path) noexcept nogil:
    if not peer.pipes.measured & bit(path):
        return 0
    return (peer.paths[path].delay_ns - peer.pipes.mean_delay_ns) * peer.pipes.lateness_per_ns


cdef inline int share(const Peer* peer, uint32_t path) noexcept nogil:
    cdef double wanted = USUAL * (1 - lateness(peer, path) - peer.paths[path].lean)
    return <int>min(max(wanted, <double>LEAST), <double>WHOLE)


cdef public uint32_t shares_next(Peer* peer) noexcept nogil:
    cdef uint32_t usable = peer.pipes.usable
    cdef uint32_t later = usable & <uint32_t>(<uint64_t>-2 << peer.turn_path >> FIRST_PIPE_PATH)
    cdef uint32_t path = 0
    cdef int owed = 0
    while owed < WHOLE:
        later = later if later != 0 else usable
        path = FIRST_PIPE_PATH + lowest_bit(later)
        later &= later - 1
        owed = peer.paths[path].owed + share(peer, path)
        peer.paths[path].owed = owed & (WHOLE - 1)
    peer.turn_path = path
    return path


cdef public void shares_delivered(Peer* peer, uint32_t path, int64_t delay_ns) noexcept nogil:
    # A message may be over in a dozen chunks, so the first few count in full.
    cdef PeerPipes* pipes = peer.pipes
    pipes.samples = min(pipes.samples + 1, <uint32_t>SAMPLES_MAX)
    pipes.mean_delay_ns += (delay_ns - pipes.mean_delay_ns) // pipes.samples
    pipes.lateness_per_ns = 1.0 / (LATE_ROUND_TRIPS * peer.base_rtt_ns + 1)
    pipes.measured |= bit(path)
    cdef Path* delivered = &peer.paths[path]
    delivered.delay_ns = delay_ns
    delivered.lean = min(max(delivered.lean + 0.08 * lateness(peer, path), -1.0), 0.75)


cdef public void shares_overtaken(Peer* peer, uint32_t path, int64_t by_ns) noexcept nogil:
    if peer.pipes.measured & bit(path):
        peer.paths[path].delay_ns = max(peer.paths[path].delay_ns, by_ns)
    elif peer.pipes.samples != 0:
        peer.paths[path].delay_ns = peer.pipes.mean_delay_ns + by_ns
        peer.pipes.measured |= bit(path)
