# Sharing a route's chunks among its pipes.
#
# A pipe carries only about one chunk in each round trip, which is too coarse for recycling
# (spray.pxd) to balance the links. So pipes take turns by weight, and each delivery moves its
# pipe's weight by how much earlier or later it was than the average. The shares settle where all
# links are equally loaded, and last from one message to the next. That takes several round trips.
# Meanwhile a pipe also misses turns while it is late, or the NIC is still busy with its last chunk.

from libc.stdint cimport int64_t, uint32_t

from cext.core.cc.window cimport Window
from cext.core.packet cimport PIPES_MAX
from cext.core.path.paths cimport Paths

cdef struct Weights:
    Paths* paths
    const Window* window
    float weight[PIPES_MAX]     # the share of its turns at which each pipe takes a chunk
    float due[PIPES_MAX]        # grows by that at each turn; at 1 the pipe takes a chunk
    uint32_t turn               # the pipe whose turn it last was

cdef extern void weights_init(Weights* weights, Paths* paths, const Window* window) noexcept nogil
# Starts afresh for the new pipe at this index.
cdef extern void weights_on_new_pipe(Weights* weights, uint32_t index) noexcept nogil
# Returns the path of a chunk. The masks have a bit for each pipe that has room, of which there must
# be one, and for each that has no chunk.
cdef extern uint32_t weights_choose_path(
    Weights* weights, uint32_t usable, uint32_t idle) noexcept nogil
# Takes the queueing delay of a chunk that a pipe has delivered.
cdef extern void weights_on_delivery(
    Weights* weights, uint32_t path, int64_t delay_ns) noexcept nogil
