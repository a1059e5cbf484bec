# Which paths to a peer keep delaying their packets.
#
# The core knows only each path's latest delay, and spraying evens the delays out by leaving a late
# path. So neither one look nor a mean tells a slow link from a passing queue. But the longest
# delays keep falling on the same paths, and this counts them over many looks. A queue that all
# paths share, as in an incast, makes none of them slow. Nor is a path slow if spraying favours it,
# since it is then late only because it carries the bursts.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.core.packet cimport PATHS_MAX
from cext.core.stats cimport PeerStats

cdef struct PathRecord:
    uint32_t chunks             # the path's count at the last look
    float looks                 # at which it had carried a chunk since, or was quarantined
    float late_looks            # of those, how many found it over the limit
    float delay_sum_ns
    float carried               # chunks

cdef struct SlowPaths:
    PathRecord each[PATHS_MAX]
    float limit_ns              # a delay that is a round trip longer is late; 0 at first
    uint64_t slow               # a bit for each path
    int64_t slow_delay_ns       # the mean of those
    int64_t usual_delay_ns      # and of the others

cdef extern void slow_paths_look(SlowPaths* paths, const PeerStats* peer) noexcept nogil
# Decides which paths are slow, and lets the records fade for `elapsed_ns`.
cdef extern void slow_paths_judge(SlowPaths* paths, int64_t elapsed_ns) noexcept nogil
