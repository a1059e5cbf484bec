# A Clos fabric of store-and-forward switches, each of which hashes with a salt of its own.
#
# Every NIC of a host is attached to one leaf, and leaf l is in pod l % pods. A leaf has a link to
# each of its pod's spines. With several pods, core c has a link to spine c % spines of each. NICs
# are numbered over the whole fabric: a host's port p is NIC p * hosts + host.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.core.packet cimport PORTS_MAX
from cext.sim.cluster.sim_packet cimport (
    PacketPool, PacketQueue, SimPacket, packet_pool_give, packet_pool_take)
from cext.sim.events cimport EventQueue, Handler
from cext.sim.rng cimport Rng
from cext.sim.violation cimport report_out_of_memory

cdef enum:
    # Clos.tiers[t][i] is one direction of a link. Each tier down is indexed like the one before it.
    HOST_UP = 0             # i is the NIC
    LEAF_DOWN = 1
    LEAF_UP = 2             # i is leaf * spines + spine
    SPINE_DOWN = 3
    SPINE_UP = 4            # i is (pod * spines + spine) * (cores / spines) + core / spines
    CORE_DOWN = 5
    TIERS = 6

cdef struct ClosConfig:
    uint32_t hosts
    uint32_t leaves
    uint32_t spines         # in each pod
    uint32_t pods
    uint32_t cores          # 0 with one pod; else a multiple of `spines`
    uint32_t ports          # NICs of each host
    bint isolated           # a NIC reaches only the same port of other hosts
    double port_bits_per_second[PORTS_MAX]
    double bits_per_second  # of the links between switches
    int64_t delay_ns        # of each hop
    int64_t frame_bytes     # the largest
    int64_t burst_bytes     # an idle port lets this much through at once, as a token bucket does
    int64_t buffer_bytes    # of each port, without PFC
    int64_t ecn_min_bytes   # the queue at which the probability of a mark starts to rise from 0
    int64_t ecn_max_bytes   # where it reaches ecn_probability; beyond, it is 1. 0: no ECN
    double ecn_probability
    int64_t shared_bytes    # each switch's shared buffer; 0: no PFC
    double pause_share      # a link is paused once what came by it fills this share of what is free

cdef struct LinkCounters:
    uint64_t bytes          # sent
    uint64_t packets
    uint64_t queued_sum     # over those packets, of the bytes that each left waiting behind it
    int64_t queued_max
    uint64_t drops          # for want of buffer
    uint64_t losses         # to faults
    uint64_t marks
    uint64_t pauses
    int64_t paused_ns

cdef struct HostPosition:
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
    PacketQueue data
    int64_t queued_bytes
    uint8_t busy            # an event will look for the next packet
    uint8_t paused          # a bit for each reason: the far end, or a fault
    uint8_t pausing         # the far end has sent a pause, which may still be on its way
    uint8_t impaired        # `loss` is not 0
    uint32_t held_bytes     # that came by it, and are still in the far switch
    PacketQueue control
    LinkCounters counters
    void* nic               # of the host at one end, if there is one
    double loss
    double bits_per_second  # without faults
    int64_t paused_since_ns

# Takes a NIC's next packet, or NULL, once its last has left. While `paused`, only the control class
# may send.
ctypedef SimPacket* (*Pull)(void* nic, bint paused) noexcept nogil

cdef struct Clos:
    # Set before clos_build
    ClosConfig config
    EventQueue* events
    Rng rng
    Pull pull
    Handler accept          # gives a NIC a packet that has reached it

    PacketPool pool
    double burst_ns
    Egress* tiers[TIERS]
    uint32_t tier_sizes[TIERS]
    HostPosition* positions  # by NIC
    Switch* switches        # leaves, spines, cores

# Makes the switches and links, given the leaf of each host. False when memory is short.
cdef extern bint clos_build(Clos* clos, const uint32_t* host_leaves) noexcept nogil
cdef extern void clos_destroy(Clos* clos) noexcept nogil
# Tells a port that it, or its host's NIC, has something to send.
cdef extern void clos_wake_port(Clos* clos, Egress* egress) noexcept nogil
# Sets a link's share of its normal speed, where 0 pauses it as PFC would, and its share of losses.
cdef extern void clos_impair(Clos* clos, Egress* egress, double speed, double loss) noexcept nogil
# Counts the pauses in progress up to now.
cdef extern void clos_update_counters(Clos* clos) noexcept nogil


cdef inline uint32_t clos_nic(const Clos* clos, uint32_t host, uint32_t port) noexcept nogil:
    return port * clos.config.hosts + host


cdef inline uint32_t clos_port(const Clos* clos, uint32_t nic) noexcept nogil:
    return nic // clos.config.hosts


cdef inline SimPacket* clos_packet(Clos* clos, uint8_t kind, uint32_t header_bytes) noexcept nogil:
    # When memory is short, this ends the run and returns NULL.
    cdef SimPacket* packet = packet_pool_take(&clos.pool, kind, header_bytes)
    if packet == NULL:
        report_out_of_memory(&clos.events.violations)
    return packet


cdef inline void clos_discard(Clos* clos, SimPacket* packet) noexcept nogil:
    packet_pool_give(&clos.pool, packet)
