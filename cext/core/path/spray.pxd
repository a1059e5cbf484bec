# Spraying: choosing the path of each packet.
#
# Paths hash unevenly onto links, so taking them in turn overloads some. As in REPS, a path that
# delivers a chunk promptly is recycled, and the next chunk takes the oldest recycled path. Each
# link then gets new chunks as fast as it clears old ones. Unlike REPS, this judges a path by its
# delay against the average and not only by ECN marks, and moves chunks off it in proportion.
# A chunk's pipe is chosen by weight instead (weights.pxd).

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.core.cc.window cimport Window
from cext.core.context cimport Core
from cext.core.path.paths cimport Paths, paths_set_delay

cdef enum:
    RECYCLED_MAX = 64

cdef struct Spray:
    Core* core
    Paths* paths
    const Window* window
    uint8_t recycled[RECYCLED_MAX]  # a ring of paths that lately delivered promptly
    uint32_t recycled_first
    uint32_t recycled_count
    uint32_t lagging        # entries of that ring that are there although their path is very late
    uint32_t since_explored  # choices since one that was not recycled
    uint8_t early_path      # one more than a path that was lately ahead of the average; or 0
    uint8_t turn_path       # the last path to be taken in turn
    uint8_t burst_path
    uint32_t burst_left     # chunks that will still take burst_path

    # Nothing acknowledges an ACK, so each end names a path on which it has heard the other.
    uint8_t heard_path      # to be named in our next header, plus one; or 0
    uint8_t confirmed_path  # the latest that the peer has named, plus one; or 0
    uint8_t good_path       # the same, but never forgotten
    bint confirmation_is_fresh  # no control packet has been sent since one was named
    uint8_t search_path     # the next that a search will try
    uint8_t control_path    # of the last control packet
    int64_t control_path_ns  # when that was chosen

cdef extern void spray_init(
    Spray* spray, Core* core, Paths* paths, const Window* window) noexcept nogil
# Chooses the path of a chunk's first transmission. `queue_limit` is that of the TX queue, and
# `inflight` counts the peer's unacknowledged chunks. Sets `lagging` if the chunk is one of the few
# that are kept on very late paths.
cdef extern uint32_t spray_choose_path(
    Spray* spray, double queue_limit, uint32_t inflight, bint* lagging) noexcept nogil
# Chooses the path of a resend, other than `avoid` if possible.
cdef extern uint32_t spray_choose_resend_path(Spray* spray, uint32_t avoid) noexcept nogil
# Chooses the path of a control packet. With `fresh`, it is not the last one. `streaming` says that
# more chunks from the peer, and so more ACKs, are about to follow.
cdef extern uint32_t spray_choose_control_path(
    Spray* spray, bint fresh, bint streaming) noexcept nogil
# Returns a bit for each of the next `count` paths in turn, whether healthy or not. Now and then it
# adds the last path that worked, since the silence may be only that of the way back.
cdef extern uint64_t spray_search(Spray* spray, uint32_t count) noexcept nogil
# Recycles a path that has delivered a chunk, or another in its place. `lagging_chunks` are in
# flight on very late paths. `alone` says that no other peer has chunks waiting.
cdef extern void spray_on_delivery(
    Spray* spray, uint32_t path, int64_t delay_ns, uint32_t lagging_chunks, bint alone,
) noexcept nogil


cdef inline void spray_on_overtaken(Spray* spray, uint32_t path, int64_t by_ns) noexcept nogil:
    # A chunk is still on its way, although one that left `by_ns` later has arrived. So this path is
    # at least that much later than the average.
    paths_set_delay(
        spray.paths, path, max(spray.paths.each[path].delay_ns, spray.window.delay_ns + by_ns))


cdef inline void spray_on_control_heard(Spray* spray, uint8_t path) noexcept nogil:
    spray.heard_path = path + 1


cdef inline void spray_forget_heard_path(Spray* spray) noexcept nogil:
    spray.heard_path = 0


cdef inline void spray_on_path_confirmed(Spray* spray, uint8_t heard_path) noexcept nogil:
    if 0 < heard_path <= spray.core.config.paths:
        spray.confirmed_path = spray.good_path = heard_path
        spray.confirmation_is_fresh = True


cdef inline void spray_forget_confirmed_path(Spray* spray) noexcept nogil:
    spray.confirmed_path = 0
