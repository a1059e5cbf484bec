# Choosing the pipe for each chunk, on a link of known rate: deficit round-robin, weighted by delay.
#
# Recycling paths (spray.pxd) moves chunks at random, and with large chunks the luck of one round
# trip is megabytes of queue. Here the pipes take turns, and each uses a steady share of its turns.
# That weight falls with the pipe's latest delay and with its bias, which is its lasting lateness.

from libc.stdint cimport int64_t, uint8_t, uint32_t

from cext.core.cc.window cimport Window
from cext.core.packet cimport PIPES_MAX
from cext.core.path.paths cimport Paths

cdef struct Weights:
    Paths* paths
    const Window* window
    uint32_t measured       # bit i: the delay of pipe i is from after the last long pause
    uint32_t samples        # behind mean_delay_ns, up to a few
    int64_t mean_delay_ns   # an integer, because a double would decay into slow denormals
    double lateness_per_ns
    double usual, least     # weights, out of FULL_WEIGHT
    uint8_t turn_path       # the last to have its turn
    uint8_t deficit[PIPES_MAX]  # weight that has not yet added up to a turn
    float bias[PIPES_MAX]

cdef extern void weights_init(Weights* weights, Paths* paths, const Window* window) noexcept nogil
# Gives a new pipe the usual weight.
cdef extern void weights_add_pipe(Weights* weights, uint32_t index) noexcept nogil
# Chooses the path of the next chunk. `usable` has a bit for each pipe with room, and is not 0.
cdef extern uint32_t weights_choose_path(Weights* weights, uint32_t usable) noexcept nogil
cdef extern void weights_on_delivery(
    Weights* weights, uint32_t path, int64_t delay_ns) noexcept nogil
# A chunk is still on its way by this path, although one that left `by_ns` later has arrived.
cdef extern void weights_on_overtaken(Weights* weights, uint32_t path, int64_t by_ns) noexcept nogil


cdef inline void weights_forget_delays(Weights* weights) noexcept nogil:
    # After a long pause the queues have drained, so the delays are stale. The biases still hold,
    # since a pipe keeps its route.
    weights.measured = weights.samples = 0
