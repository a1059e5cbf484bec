# NCCL's own RDMA transport, as its proxy thread uses it.
#
# A message is shared among channels, each a connection with its own queue pairs, and cut into
# slices. The receiver posts a buffer for each slice while it has a free slot, and writes its
# address to the sender. The sender then writes the slice: on the next queue pair or, with `split`,
# a part on each. Slots are freed in order. The GPU takes no time to fill or empty one.

from libc.stdint cimport uint32_t, uint64_t

from cext.sim.cluster.nic cimport Nics, Pair
from cext.sim.cluster.script cimport Move, Script

cdef enum:
    SLOTS_MAX = 8
    QUEUE_PAIRS_MAX = 128

cdef struct Side:
    uint32_t move           # being cut
    uint32_t moves          # that the script has started, from that one on
    uint64_t offset         # in this channel's share of it
    uint64_t started        # slices
    uint64_t finished
    uint32_t parts[SLOTS_MAX]   # completions still to come
    Move* ending[SLOTS_MAX]     # the move whose last slice it is, or NULL

cdef struct Channel:
    uint32_t number
    uint64_t cleared        # slices whose address the sender has
    uint64_t received_bytes
    Side sides[2]           # sender, receiver
    Pair** pairs
    Pair* addresses         # from the receiver

cdef struct Baseline:
    # Set before baseline_start
    Nics* nics
    Script* script
    uint32_t channels
    uint32_t queue_pairs    # of each
    bint split
    bint urgent_addresses   # as with NCCL_IB_FIFO_TC
    uint32_t slice_bytes
    uint32_t slots

    Channel* all_channels
    Pair** all_pairs
    uint64_t addresses_flying

# Connects the script's ends at once. False when memory is short.
cdef extern bint baseline_start(Baseline* baseline, uint32_t ranks) noexcept nogil
cdef extern void baseline_destroy(Baseline* baseline) noexcept nogil
# The script's Carry.
cdef extern void baseline_carry(void* baseline, Move* move) noexcept nogil
