# NCCL's own RDMA transport, as its proxy thread uses it.
#
# A message is shared among channels, each with its own QPs, and cut into slices. The receiver posts
# a buffer for each slice while it has a free slot, and writes a CTS with its address to the sender.
# The sender then writes the slice: on the next QP or, with `split`, a part on each. Slots are freed
# in order. The GPU takes no time to fill or empty one.
#
# Over several ports it acts as a fused device: a channel's QPs take the ports in turn, and a slice
# is cut into an equal part for each port. Every CTS takes the first port. It never fails over.

from libc.stdint cimport uint32_t, uint64_t

from cext.sim.cluster.nic cimport Connection, Nics
from cext.sim.cluster.script cimport Script, ScriptStep

cdef enum:
    SLOTS_MAX = 8           # NCCL_STEPS

cdef struct Side:
    # The sending or the receiving side of a channel.
    uint32_t step           # the one being cut into slices
    uint32_t steps          # how many the script has started, from that one on
    uint64_t offset         # in this channel's share of that step
    uint64_t started        # slices
    uint64_t finished
    uint32_t parts[SLOTS_MAX]  # for each slot, the completions still to come
    ScriptStep* ending[SLOTS_MAX]  # the step whose last slice is in the slot, or NULL

cdef struct Channel:
    uint32_t number
    uint64_t cts_received   # by the sender
    uint64_t received_bytes
    Side sides[2]           # sender, receiver
    Connection** connections
    Connection* cts         # from the receiver

cdef struct Baseline:
    # Set before baseline_start
    Nics* nics
    Script* script
    uint32_t channels
    uint32_t ports
    uint32_t queue_pairs    # of each channel, on all ports together
    bint split
    bint control_class      # for each CTS, as with NCCL_IB_FIFO_TC
    uint32_t slice_bytes
    uint32_t slots

    Channel* all_channels
    Connection** all_connections
    uint64_t cts_inflight

# Connects the script's ends at once. False when memory is short.
cdef extern bint baseline_start(Baseline* baseline, uint32_t ranks) noexcept nogil
cdef extern void baseline_destroy(Baseline* baseline) noexcept nogil
# Starts a send or a receive, for Script.start_step.
cdef extern void baseline_start_step(void* baseline, ScriptStep* step) noexcept nogil
