# A copy of an engine's counters, and of what its requests wait for. Reports are written from this
# copy, so that the engine's lock is not held meanwhile.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.base.fault cimport FAULT_TEXT_BYTES
from cext.core.api cimport OUTAGE_BYTES
from cext.core.packet cimport PORTS_MAX
from cext.core.stats cimport FORMER_PEERS_MAX, WAIT_CREDIT, CoreStats, PeerStats
from cext.engine.engine cimport Engine
from cext.monitor.group cimport GROUP_NAME_BYTES, CallName
from cext.monitor.slow_paths cimport SlowPaths
from cext.monitor.waits cimport Waits, WaitTimes

cdef enum:
    SILENT_NS = 2000000000      # a peer is silent once it has left two keep-alive probes unanswered
    GROUPS_MAX = 64             # that a report lists, from the oldest on

cdef struct GroupView:
    # A rank in a group (group.pxd). The name is empty if there is no group.
    char name[GROUP_NAME_BYTES]
    int rank
    int size
    CallName call

cdef struct Wait:
    int kind                    # a WAIT_ of core/stats.pxd
    int64_t waited_ns           # leaves out any time for which this process was stopped
    uint64_t tag
    uint64_t length
    bint early                  # see Group.early_from_ns
    GroupView group             # with our own rank, and the call that waits
    int peer_rank               # in that group, or -1

cdef struct PeerView:
    # The core's view of a peer, and what follows from comparing it with the previous sample.
    PeerStats stats             # its `session` is 0 for an empty slot
    uint64_t send_rate          # bytes a second
    uint64_t receive_rate
    bint is_receiving           # chunks have arrived since the previous sample
    int64_t first_seen_ns       # for a former peer, this is about when it ended
    Wait wait                   # the one with the greatest wait_weight
    WaitTimes times
    SlowPaths slow_paths
    GroupView group             # the largest that it has shared with us, and its rank there

cdef struct RequestProgress:
    # How long the request in one slot of the core's pool has made no progress.
    uint64_t request
    uint64_t progress
    int64_t waited_ns

cdef struct Snapshot:
    CoreStats stats
    uint64_t send_errors
    uint32_t queue_pairs
    uint32_t pending            # unfinished requests and connecting flows, of all peers
    uint64_t bytes_moved        # to and from the present peers
    uint64_t activity           # see core_activity
    uint64_t events             # requests and flows that have finished, among other things
    char device_error[FAULT_TEXT_BYTES]     # why none of the engine's ports works, or empty
    char outages[PORTS_MAX][OUTAGE_BYTES]   # why each does not, or empty
    PeerView* peers             # by the core's slot
    uint32_t peer_slots
    PeerView former[FORMER_PEERS_MAX]       # a ring of `stats.former_slots` peers that have gone
    RequestProgress* requests   # by the core's slot
    uint32_t request_slots
    GroupView groups[GROUPS_MAX]
    int group_count
    Waits waits                 # the monitor's glances keep this up to date
    uint32_t next_glanced       # the slot of the peer whose paths are looked at next

# Brings the snapshot up to date, locking the engine as needed. `elapsed_ns` is the time since the
# previous sample; with 0, rates and waits stay as they were. Peers for which there is no memory are
# left out.
cdef extern void snapshot_take(
    Snapshot* snapshot, Engine* engine, int64_t elapsed_ns) noexcept nogil
# Counts `weight_ns` for what the flows wait for just now, and looks at the paths of a few peers.
cdef extern void snapshot_glance(
    Snapshot* snapshot, Engine* engine, int64_t weight_ns) noexcept nogil
cdef extern void snapshot_free(Snapshot* snapshot) noexcept nogil


cdef inline bint is_silent(const PeerView* peer) noexcept nogil:
    return peer.stats.pending != 0 and peer.stats.silence_ns >= SILENT_NS


cdef inline int64_t wait_weight(const Wait* wait) noexcept nogil:
    # Orders waits by how much they explain. A lasting fault of the transport outweighs any wait for
    # an application. Otherwise the longer wait weighs more, and an early receive half as much.
    cdef bint blames_transport = wait.kind >= WAIT_CREDIT and wait.waited_ns >= SILENT_NS
    return (wait.waited_ns >> wait.early) + (<int64_t>blames_transport << 60)
