# A read-only view of a core, for counters, monitoring and tests. api_stats.pyx implements it.
#
# Peers, flows and requests are found by slot. Slots are never taken away, so a number stays good
# while the engine is unlocked.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.core.context cimport Config, Core
from cext.core.packet cimport NAME_BYTES, PATHS_MAX, PORTS_MAX, Address

cdef enum:
    FORMER_PEERS_MAX = 256

cdef struct Counters:
    uint64_t packets_sent
    uint64_t packets_received
    uint64_t packets_malformed
    uint64_t packets_unknown    # without a live peer's id
    uint64_t resets_sent
    uint64_t peers_failed
    uint64_t failovers          # times that traffic to a peer left a pair of ports that had failed
    uint64_t failbacks          # and went back to one

cdef struct PortCounters:
    uint64_t packets_sent
    uint64_t bytes_sent         # of chunks' payload, resends included
    uint64_t bytes_received     # of chunks' payload, duplicates included

cdef struct PeerCounters:
    uint64_t bytes_sent     # payload, first transmissions
    uint64_t bytes_received
    uint64_t chunks_sent
    uint64_t chunks_received
    uint64_t chunks_resent
    uint64_t duplicates
    uint64_t eager_sent
    uint64_t control_sent
    uint64_t control_resent
    uint64_t probes_sent
    uint64_t credit_waits   # times the backlog ran out of credit
    uint64_t credit_reclaims
    uint64_t pipes_opened
    uint64_t pipes_fenced   # because they stalled or broke
    uint64_t pipes_evicted

cdef struct PathStats:
    uint64_t chunks
    uint64_t losses
    int64_t delay_ns
    bint quarantined

cdef struct PeerStats:
    uint64_t session        # this and `engine` admit packets, so never write them out whole
    uint64_t engine
    Address address
    char name[NAME_BYTES]
    PeerCounters counters
    bint established
    bint died               # its process is said to have died
    bint by_mailbox         # its messages go through shared memory
    int failure             # the fault code with which it was, or is about to be, dropped
    uint32_t chunk_bytes
    uint32_t pending        # unfinished requests and connecting flows
    int64_t silence_ns, stuck_ns    # see conn/liveness.pxd
    int64_t base_rtt_ns, delay_ns
    double window           # in full chunks
    uint32_t pipes          # outgoing
    uint64_t pairs          # a bit for each pair of ports that it is sent to by; see pair_of
    uint64_t pairs_left     # those that failed, and that traffic has not gone back to
    bint on_spare           # it is sent to by a spare port, at either end
    Address ports[PORTS_MAX]
    PathStats paths[PATHS_MAX]      # each summed over the routes

cdef struct Records:
    # How many of each kind are in use.
    uint32_t peers, flows, listeners, requests, posted_buffers, unexpected_messages, segments, sents
    uint32_t pipes, timers, routes

cdef struct CoreStats:
    uint64_t engine
    Counters counters
    PortCounters ports[PORTS_MAX]
    double budget           # in full chunks, of the striped ports together
    uint32_t outstanding, speculative   # in credits
    uint32_t piped_chunks   # that the NIC has not finished with
    Records records
    uint32_t peer_slots, flow_slots, request_slots, former_slots
    uint32_t former_count   # peers that have ever gone

cdef enum:
    WAIT_NONE = 0
    WAIT_MESSAGE = 1    # the peer's application has not sent
    WAIT_BUFFER = 2     # the peer's application has not posted a buffer
    WAIT_CREDIT = 3     # from here on, both ends are ready and the transport is at fault
    WAIT_PIPE = 4
    WAIT_DELIVERY = 5
    WAIT_ARRIVAL = 6
    WAIT_HELLO = 7

cdef struct FlowStats:
    uint64_t session        # of its peer
    const void* group       # this and `peer_rank` are the flow's own fields
    int peer_rank
    bint sending
    int wait                # what its oldest request waits for just now

cdef struct RequestStats:
    uint64_t id
    FlowStats flow
    const void* context     # the request's own field
    uint64_t progress       # changes whenever the request advances
    uint64_t tag, length
    int wait                # what it waits for
    bint peer_has_demand    # the peer has declared chunks, for this request or another

cdef extern void core_stats(const Core* core, CoreStats* stats) noexcept nogil
# A number that grows whenever a packet moves or an event happens.
cdef extern uint64_t core_activity(const Core* core) noexcept nogil
# False if the slot is empty.
cdef extern bint core_peer_stats(const Core* core, uint32_t slot, PeerStats* stats) noexcept nogil
# The last view of one of the latest peers to go.
cdef extern const PeerStats* core_former_peer(const Core* core, uint32_t slot) noexcept nogil
# False if the slot is empty, or its flow has ended.
cdef extern bint core_flow_stats(const Core* core, uint32_t slot, FlowStats* stats) noexcept nogil
# False if the slot is empty, or its request waits only for this process or for its turn.
cdef extern bint core_request_stats(
    const Core* core, uint32_t slot, RequestStats* stats) noexcept nogil
# Whether the idle round trip to every peer has been measured.
cdef extern bint core_has_baselines(const Core* core) noexcept nogil
# The size of each kind of record, in the field of Records that counts it; for estimating memory.
cdef extern void core_record_bytes(const Config* config, Records* sizes) noexcept nogil
# The size of a core with one port.
cdef extern size_t core_own_bytes() noexcept nogil
