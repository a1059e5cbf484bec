# The part of a core that every mechanism shares, and that callers see: the configuration, the time
# and the callbacks. The mechanisms' own state follows it in memory; see state.pxd.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.base.fault cimport Fault
from cext.base.list cimport List, ListNode, list_append, list_pop, list_remove
from cext.core.packet cimport (
    CHUNK_ALIGN, CREDIT_BYTES, DATA_HEADER_BYTES, NAME_BYTES, PORTS_MAX, Address, PortList)
from cext.core.tuning cimport Tuning

cdef extern from *:
    const int64_t NEVER "INT64_MAX"

cdef enum:
    OUTAGE_BYTES = 128

cdef struct Move:
    # Tells that traffic to a peer has left a pair of ports, or gone back to one.
    const char* peer
    bint back
    uint32_t from_port, to_port
    Address from_address, to_address    # at the peer's end
    int64_t silence_ns          # for how long the pair that it left had not answered

cdef struct Config:
    # The address and the rate are the first port's. Each limit holds for each port.
    int wire
    Address address
    char name[NAME_BYTES]
    uint32_t packet_bytes       # the largest packet the wire carries, without the wire's headers
    uint32_t paths              # 1 to PATHS_MAX
    uint32_t copy_bytes         # the largest payload with plain memory at either end; 0: any
    uint32_t capacity           # datagrams the wire can hold while nobody receives; at least 4
    uint32_t burst_max          # chunks that the wire sends more cheaply together, on one path
    double link_bits_per_ns     # the first estimate of the port's rate; 0 if there is none
    int64_t refill_ns           # how long the wire may take to notice that its queue has drained
    int64_t jitter_ns           # delays below this can be scheduling noise; no timer is shorter
    int64_t noise_ns            # false queueing delay, on a wire that timestamps arrivals late
    int64_t peer_timeout_ns     # 0: never
    int64_t connect_timeout_ns  # 0: never
    uint32_t pipes_per_peer     # up to PIPES_MAX; 0 on a wire without pipes. See pipe_api.pxd
    uint32_t pipes_total        # in each direction
    uint32_t pipe_depth         # chunks that the wire can hold for one pipe
    uint32_t pipe_chunks        # chunks that the wire can hold for all pipes together
    uint32_t pipe_capacity      # full chunks that may be on their way here by pipes; at least 4
    int64_t stall_ns            # well beyond both a PFC pause and the time to rebuild a pipe
    bint has_mailboxes          # a wire takes each newcomer; see mailbox_api.pxd
    bint use_fence              # off only for tests to show the corruption that follows
    bint use_credit             # off only to measure what credit is worth
    bint use_window             # off only to measure what the window is worth
    uint32_t origin             # first value of every wrapping counter; any value works
    uint64_t seed[4]            # all randomness, ids included, comes from this
    const Tuning* tuning        # copied by core_create; NULL takes the defaults
    void (*on_move)(void* owner, const Move* move) noexcept nogil   # may be NULL
    # Tells that a striped port reaches none of a peer's. May be NULL.
    void (*on_stranded)(void* owner, uint32_t port, const char* peer) noexcept nogil
    void* owner

cdef struct Callback:
    ListNode node
    void (*function)(Core* core, void* context) noexcept nogil  # may call anything in the core
    void* context

cdef struct Core:
    Config config
    Tuning tuning
    PortList ports
    uint32_t credit_bytes       # what one credit pays for, unless a peer's packets are smaller
    uint32_t chunk_credits      # what a full chunk costs, likewise
    uint32_t queue_credits      # what a queue's length is tuned in: one chunk, or two small ones
    int64_t now_ns
    uint64_t events             # grows whenever something happens that a waiter may care about
    Fault closing               # why no flow can be opened any more; its code is OK until then
    uint64_t rng[4]
    uint64_t secret_rng[4]      # for ids, which an observer of path choices must not predict
    List callbacks              # core_dispatch runs all of these
    List deferred               # core_run_deferred runs one of these
    List mailboxes
    char outages[PORTS_MAX][OUTAGE_BYTES]   # each port's wire writes why it cannot send now, or ""


cdef inline void core_advance(Core* core, int64_t now_ns) noexcept nogil:
    # Tells the core the time, which is positive. An earlier time than the last is ignored.
    core.now_ns = max(core.now_ns, now_ns)


cdef inline void core_note_event(Core* core) noexcept nogil:
    # Makes whoever waits on the engine test its condition again.
    core.events += 1


cdef inline void core_call_soon(Core* core, Callback* callback) noexcept nogil:
    # Has the next core_dispatch run the callback, unless it is NULL or queued already.
    if callback != NULL and callback.node.owner == NULL:
        list_append(&core.callbacks, &callback.node, callback)


cdef inline void core_cancel_call(Core* core, Callback* callback) noexcept nogil:
    list_remove(&core.callbacks, &callback.node)


cdef inline void core_defer(Core* core, Callback* callback) noexcept nogil:
    # Has a later pass run the callback. Long work is cut up in this way, so that packets move.
    if callback.node.owner == NULL:
        list_append(&core.deferred, &callback.node, callback)


cdef inline void core_cancel_deferred(Core* core, Callback* callback) noexcept nogil:
    list_remove(&core.deferred, &callback.node)


cdef inline bint run_first_callback(Core* core, List* callbacks) noexcept nogil:
    cdef Callback* callback = <Callback*>list_pop(callbacks)
    if callback != NULL:
        callback.function(core, callback.context)
    return callback != NULL


cdef inline void core_dispatch(Core* core) noexcept nogil:
    # Runs every queued callback, and with them the `notify` of each request that has become done.
    while run_first_callback(core, &core.callbacks):
        pass


cdef inline bint core_run_deferred(Core* core) noexcept nogil:
    # Runs the oldest deferred callback, and says whether there was one.
    return run_first_callback(core, &core.deferred)


cdef inline bint wire_has_pipes(const Core* core) noexcept nogil:
    return core.config.pipes_per_peer != 0


cdef inline uint32_t credit_size(
    const Core* core, uint32_t packet_bytes, uint32_t copy_bytes,
) noexcept nogil:
    # A credit pays for one packet on the link. That is a whole chunk, unless the NIC cuts it up.
    cdef uint32_t size = min(packet_bytes - DATA_HEADER_BYTES, copy_bytes)
    return (min(size, <uint32_t>CREDIT_BYTES) if wire_has_pipes(core) else size) & -CHUNK_ALIGN


cdef inline int64_t scaled(int64_t value, double factor) noexcept nogil:
    return <int64_t>(value * factor)
