# Everything the `ud` wire remembers. `direct` sends its datagrams through one of these too.
#
# Two threads share it. The driver is whoever holds the engine's lock, and never blocks. The keeper
# is the wire's own thread, which makes the verbs calls that can: it restarts queue pairs and
# watches the device. An object passes between them with the chore that it holds. An address that
# does not answer takes a second to fail, so the keeper starts a short-lived thread for each route.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.base.clock cimport clock_ns
from cext.base.fault cimport Fault
from cext.base.list cimport List, ListNode
from cext.base.threads cimport pthread_mutex_t, pthread_t
from cext.core.packet cimport PACKET_BYTES_MIN, PATHS_MAX, Address
from cext.wire.interface cimport Device, Wire, WireOptions
from cext.wire.verbs.verbs cimport (
    ibv_ah, ibv_async_event, ibv_comp_channel, ibv_cq, ibv_mr, ibv_qp, ibv_recv_wr, ibv_send_wr,
    ibv_sge)
from cext.wire.verbs.verbs_gids cimport Gid
from cext.wire.verbs.verbs_port cimport Port

cdef enum:
    GRH_BYTES = 40              # the NIC puts the network header before each datagram
    SEND_SLOT_BYTES = 4096      # the largest verbs MTU
    RECEIVE_SLOT_BYTES = 4160   # that and the header, in whole cache lines
    SEND_SLOTS_MAX = 256
    RECEIVE_SLOTS_MAX = 2048
    BATCH = 32                  # receives posted at once
    ROUTE_BUCKETS = 1024
    SENDS_PER_PASS = 64
    RESOLVERS_MAX = 32
    WARNING_INTERVAL_S = 10

cdef enum:
    # The keeper takes chores in this order.
    RANK_CLOSING = 0            # somebody may be waiting to have memory back
    RANK_USUAL = 1
    RANK_GROWTH = 2             # no traffic waits for it
    # Resolvers take these.
    RANK_ADDRESS = 3            # packets wait for it
    RANK_PATHS = 4
    RANK_RETRY = 5              # likely to fail
    RANKS = 6

cdef enum:
    OUTAGE_PORT = 1             # the port is down
    OUTAGE_GID = 2              # its address is gone

cdef enum ChoreKind:
    CHORE_RESOLVE               # the link's owner is a Route
    CHORE_RETIRE                # a HandleSet
    CHORE_RESTART               # a Pair
    CHORE_PIPE                  # `direct`'s

cdef struct Chore:
    # The first member of its object.
    ListNode link                   # in one of the keeper's lists
    ChoreKind kind
    bint pending                # the driver's: asked for, and not yet collected
    int64_t until_ns            # the keeper's: once done, it is not handed back before this

cdef struct Held:
    # A control packet that waits for its route.
    ListNode link
    uint32_t queue_pair
    uint32_t path
    uint32_t length
    char bytes[PACKET_BYTES_MIN]

cdef struct HandleSet:
    # Address handles from one resolution of an address. A NIC may read one until the send that uses
    # it completes, so they are destroyed only when the last user has gone.
    Chore chore

    # The keeper's while a chore is making them, or retiring them
    int64_t epoch               # of the GID indexes in them
    int made
    ibv_ah* handles[2 * PATHS_MAX]  # by path: for control packets, then for chunks if they differ

    # The driver's
    ListNode member                 # in ud.handle_sets
    uint32_t paths              # whose handles are ready
    uint32_t users              # its route, and each send slot

cdef struct Route:
    # The address handles for one remote port, which all the peers behind it share.
    Chore chore
    Address address             # `port` is unused

    # The keeper's while the chore is pending
    HandleSet* making           # a new set, or `current` if that lacks paths
    int error                   # errno of the last attempt, or 0

    # The driver's
    HandleSet* current          # or NULL
    int64_t resolved_ns
    Route* same_bucket
    ListNode releasing              # in ud.releasing
    List held
    int held_count
    int failures
    int64_t retry_ns

cdef struct Pair:
    # A queue pair. While its chore is pending it is broken, and nothing is posted to it.
    Chore chore
    ibv_qp* queue_pair
    uint32_t generation         # in every work request's id; those from before a restart are void
    ibv_send_wr* first          # staged, and not yet posted
    ibv_send_wr* last

cdef struct Slot:
    # A send buffer's work request, and what is owed when it completes.
    ibv_send_wr request
    ibv_sge piece
    Pair* pair                  # NULL while the slot is free
    HandleSet* handles
    bint is_data
    uint32_t ticket

cdef struct Resolver:
    pthread_t thread
    Ud* ud
    Route* route                # NULL while there is no thread
    int gid_indexes[PATHS_MAX]  # of ud.sources, when it started
    int64_t done                # atomic

cdef struct Keeper:
    pthread_t thread
    bint started
    int work_fd                 # eventfd that wakes the keeper
    int news_fd                 # eventfd that wakes the driver
    int64_t news                # atomic: `finished` may have something
    int64_t stopping            # atomic
    int64_t epoch               # atomic: starts at 1, and grows when a source GID moves
    int64_t moves               # atomic: of the first source GID alone
    int64_t outage              # atomic: OUTAGE_ bits
    int64_t dead                # atomic: `fault` is final
    Fault fault
    List waiting                # chores, for their until_ns
    Resolver resolvers[RESOLVERS_MAX]

    pthread_mutex_t lock        # for these lists only, so that it is never held for long
    List asked[RANKS]
    List finished

cdef struct Ud:
    Wire wire

    # Fixed once open. Path p uses pairs[first_sender + p % senders] and handle p % handles.
    Port port
    bint only_control           # on `direct`, whose pipes take the chunks and the higher paths
    int pair_count
    int first_sender            # 1 if there are send-only queue pairs; else 0, the shared one
    int senders
    int handles
    int classes                 # handles for each path: 2 if chunks and control packets differ
    int data_class
    int control_class
    int service_level
    bint has_ipv4_header
    ibv_comp_channel* channel
    ibv_cq* completions
    ibv_mr* region
    char* memory                # send slots, then receive slots
    uint32_t send_slots
    uint32_t receive_slots
    uint32_t datagram_bytes
    uint32_t inline_bytes
    const char* entropy         # what tells the paths apart, for the log
    # On `direct`, what the keeper does with a CHORE_PIPE, and with each of the device's events.
    void (*do_pipe_chore)(Ud* ud, Chore* chore) noexcept nogil
    void (*hear)(Ud* ud, const ibv_async_event* event) noexcept nogil

    # The keeper's. Handle h leaves from sources[h % source_count].
    Keeper keeper
    Gid sources[PATHS_MAX]
    int source_count

    # The driver's
    Pair pairs[PATHS_MAX + 1]
    Pair* staged[PATHS_MAX + 1]
    int staged_count
    Slot slots[SEND_SLOTS_MAX]
    uint32_t free_slots[SEND_SLOTS_MAX]     # a stack, so that few buffers are warm
    uint32_t free_count
    ibv_recv_wr reposts[BATCH]
    ibv_sge repost_pieces[BATCH]
    int repost_count
    Route* buckets[ROUTE_BUCKETS]
    List handle_sets
    List releasing              # routes that are ready, and still hold packets
    List pipe_chores            # finished
    int64_t outage              # as last told to the core
    int64_t next_warning_ns
    int refusals                # recent errors that a restart is unlikely to mend
    int64_t refused_ns
    Fault fault                 # set once there have been too many

# Opens the port and starts the keeper, in a zeroed `ud` from calloc, with buffers of at most
# `bytes_max` if that can work. It leaves the Wire's functions unset.
cdef extern int ud_start(
    Ud* ud, const Device* device, const WireOptions* options, uint64_t bytes_max, Fault* fault,
) noexcept nogil
# Ends the Wire's description with the link's speed, if the core has been told it.
cdef extern void ud_describe_link(Ud* ud) noexcept nogil
# Frees it, even if it failed to start.
cdef extern void ud_destroy(Ud* ud) noexcept nogil


cdef inline bint may_warn(int64_t* next_warning_ns) noexcept nogil:
    # Whether a fault that may repeat quickly is due a line in the log.
    cdef int64_t now_ns = clock_ns()
    if now_ns < next_warning_ns[0]:
        return False
    next_warning_ns[0] = now_ns + WARNING_INTERVAL_S * <int64_t>1000000000
    return True


cdef inline size_t buffer_bytes(const Ud* ud) noexcept nogil:
    return <size_t>ud.send_slots * SEND_SLOT_BYTES + <size_t>ud.receive_slots * RECEIVE_SLOT_BYTES
