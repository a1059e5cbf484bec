# A Clos fabric of store-and-forward switches, each of which hashes with a salt of its own.
#
# Host h hangs from leaf h % leaves, and leaf l is in pod l % pods. A leaf has a link to each of its
# pod's spines. With several pods, core c has a link to spine c % spines of each.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.sim.cluster.parcel cimport Depot, Parcel, Parcels, depot_give, depot_take
from cext.sim.dice cimport Dice
from cext.sim.events cimport Action, EventQueue
from cext.sim.faults.verdict cimport verdict_out_of_memory

cdef enum:
    # Clos.tiers[t][i] is one direction of a link.
    HOST_UP = 0             # i is the host
    LEAF_DOWN = 1
    LEAF_UP = 2             # leaf * spines + spine
    SPINE_DOWN = 3
    SPINE_UP = 4            # (pod * spines + spine) * (cores / spines) + core / spines
    CORE_DOWN = 5
    TIERS = 6

cdef struct Blueprint:
    uint32_t hosts
    uint32_t leaves
    uint32_t spines         # in each pod
    uint32_t pods
    uint32_t cores          # 0 with one pod; else a multiple of `spines`
    double bits_per_second
    int64_t delay_ns        # of each hop
    int64_t frame_bytes     # the largest
    int64_t burst_bytes     # an idle port lets this much through at once, as a token bucket does
    int64_t buffer_bytes    # of each port, without PFC
    int64_t ecn_min_bytes   # marking rises from 0 here
    int64_t ecn_max_bytes   # to ecn_probability here, and is certain beyond; 0: no ECN
    double ecn_probability
    int64_t shared_bytes    # of each switch; 0: no PFC
    double pause_share      # a link is paused once what came by it fills this share of what is free

cdef struct Tally:
    uint64_t bytes          # sent
    uint64_t packets
    uint64_t queued_sum     # the bytes that each of those left waiting behind it
    int64_t queued_max
    uint64_t drops          # for want of buffer
    uint64_t losses         # to faults
    uint64_t marks
    uint64_t pauses
    int64_t paused_ns

cdef struct Seat:
    uint32_t leaf
    uint32_t pod

cdef struct Switch:
    Clos* clos
    uint64_t salt
    int tier                # of its downlinks
    uint32_t number         # the leaf, the spine counted over all pods, or the core
    uint32_t pod
    uint32_t uplink_count
    Egress* uplinks
    Egress* downlinks       # to leaf or pod 0; those to the others follow at a fixed distance
    int64_t used_bytes      # of the shared buffer
    int64_t pool_bytes      # the shared buffer, less every port's headroom

cdef struct Egress:
    # One direction of a link: the queue at its near end, and what PFC knows at its far end.
    double free_ns          # when the packet in progress will have left
    double byte_ns
    Switch* near            # NULL at a host
    Switch* far
    Parcels ordinary
    int64_t queued_bytes
    uint8_t busy            # an event will look for the next packet
    uint8_t paused          # reasons: by the far end, and by a fault
    uint8_t pausing         # the far end has asked
    uint8_t impaired        # `loss` is not 0
    uint32_t held_bytes     # that came by it, and are still in the far switch
    Parcels urgent
    Tally tally
    void* nic               # at the end that is a host
    double loss
    int64_t paused_since_ns

# The next packet of a NIC, whose last one has left; or NULL. While `paused`, only an urgent one.
ctypedef Parcel* (*Pull)(void* nic, bint paused) noexcept nogil

cdef struct Clos:
    # Set before clos_build
    Blueprint plan
    EventQueue* agenda
    Dice dice
    Pull pull
    Action accept           # of a NIC and a parcel that has reached it

    Depot depot
    double burst_ns
    Egress* tiers[TIERS]
    uint32_t tier_sizes[TIERS]
    Seat* seats             # by host
    Switch* switches        # leaves, spines, cores

# False when memory is short.
cdef extern bint clos_build(Clos* clos) noexcept nogil
cdef extern void clos_destroy(Clos* clos) noexcept nogil
# Tells a host's uplink that its NIC has something to send.
cdef extern void clos_ring(Clos* clos, Egress* uplink) noexcept nogil
# Sets a link's share of its normal speed, where 0 pauses it as PFC would, and its share of losses.
cdef extern void clos_impair(Clos* clos, Egress* egress, double speed, double loss) noexcept nogil
# Counts the pauses in progress up to now.
cdef extern void clos_update_tallies(Clos* clos) noexcept nogil


cdef inline Parcel* clos_parcel(Clos* clos, uint8_t kind, uint32_t header_bytes) noexcept nogil:
    # NULL, which ends the run, when memory is short.
    cdef Parcel* parcel = depot_take(&clos.depot, kind, header_bytes)
    if parcel == NULL:
        verdict_out_of_memory(&clos.agenda.verdict)
    return parcel


cdef inline void clos_discard(Clos* clos, Parcel* parcel) noexcept nogil:
    depot_give(&clos.depot, parcel)
