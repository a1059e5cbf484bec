# A copy of an engine's state, and what its requests wait for. It holds no payload, address of
# memory, key or session id.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.base.fault cimport FAULT_TEXT_BYTES
from cext.core.packet cimport NAME_BYTES, Address
from cext.core.stats cimport FORMER_PEERS_MAX, WAIT_CREDIT, Counters, PeerCounters
from cext.engine.engine cimport Engine

cdef enum:
    SILENT_NS = 2000000000      # two keep-alive probes

cdef struct Wait:
    int kind
    int64_t waited_ns           # while this process ran
    uint64_t tag
    uint64_t length

cdef struct PeerView:
    uint64_t session            # 0 for an empty slot; never written out
    uint32_t identity
    char name[NAME_BYTES]
    Address address
    PeerCounters counters
    uint64_t send_rate          # bytes a second
    uint64_t receive_rate
    bint receiving              # chunks came since the last sample
    bint established
    int ending                  # a former peer's fault code
    int64_t seen_ns             # when this view was made
    uint32_t pending
    int64_t silence_ns
    int64_t stuck_ns
    int64_t rtt_ns
    int64_t delay_ns
    uint32_t window
    uint32_t pipes
    uint32_t paths_used
    uint64_t quarantined        # bit i: path i
    uint64_t losses
    uint32_t slowest_path
    int64_t slowest_delay_ns
    Wait wait                   # the one that matters most

cdef struct Sighting:
    # Of the request in one slot of the pool.
    uint64_t request
    uint64_t progress
    int64_t waited_ns

cdef struct Snapshot:
    uint32_t identity
    Counters counters
    uint64_t send_errors
    uint32_t queue_pairs
    uint32_t flows
    uint32_t budget
    uint32_t pending
    uint64_t bytes_moved        # with the present peers
    uint64_t activity
    char trouble[FAULT_TEXT_BYTES]  # why its own port does not work, or empty
    PeerView* peers             # by slot
    uint32_t peer_slots
    PeerView former[FORMER_PEERS_MAX]
    uint32_t former_slots
    uint32_t former_count
    Sighting* sightings
    uint32_t sighting_slots

# Locks the engine. With `elapsed_ns` 0, rates and waits stay as they were. Peers for which
# there is no memory are left out.
cdef extern void snapshot_take(
    Snapshot* snapshot, Engine* engine, int64_t elapsed_ns) noexcept nogil
cdef extern void snapshot_free(Snapshot* snapshot) noexcept nogil


cdef inline bint is_silent(const PeerView* peer) noexcept nogil:
    return peer.pending != 0 and peer.silence_ns >= SILENT_NS


cdef inline int64_t weight_of(const Wait* wait) noexcept nogil:
    # A lasting fault of the transport explains more than a longer wait for an application.
    cdef bint grave = wait.kind >= WAIT_CREDIT and wait.waited_ns >= SILENT_NS
    return wait.waited_ns + (<int64_t>grave << 60)
