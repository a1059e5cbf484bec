# Sessions: what two engines agree on in their handshake, and the table that finds a peer.
#
# Each end picks a random id that the other puts in every packet. A session is never resumed: once
# either end has dropped it, a reset tells the other, and a later connection starts a new one.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.base.check cimport check
from cext.base.list cimport List, ListNode, list_append, list_remove
from cext.base.pool cimport Pool
from cext.core.conn.timers cimport Timer, Timers
from cext.core.context cimport Core
from cext.core.packet cimport NAME_BYTES, Address, Hello, PortList

cdef enum:
    RESETS_MAX = 8
    DEATHS_KEPT = 64

cdef struct Session:
    uint64_t id             # our session id, which the peer puts in its packets
    Core* core
    Sessions* table
    Session* same_bucket
    uint64_t engine         # the peer's engine id
    bint established
    uint32_t chunk_bytes    # from the smaller packet size of the two ends
    uint32_t credit_bytes   # what one credit pays for
    uint32_t chunk_credits  # what a full chunk costs
    uint32_t copy_credits   # the most that a chunk costs with plain memory at either end
    uint64_t incarnation    # orders the sessions that this engine has made
    uint64_t remote_id      # the peer's session id, which we put in our packets
    uint64_t remote_incarnation
    uint32_t remote_origin  # the first value of the peer's counters
    int64_t timeout_ns      # for how long the peer may be silent; 0 is for ever
    int64_t died_ns         # when its process was said to have died; 0 if it was not
    List flows
    uint32_t pending        # unfinished requests, and flows that wait to be accepted
    int failure             # a fault code, if the peer is to be dropped when its timer next fires
    Timer timer
    char name[NAME_BYTES]
    PortList ports          # the peer's

cdef struct Reset:
    Address address
    uint64_t session
    uint8_t flags

cdef struct Resets:
    # Those that one port has yet to send.
    uint32_t count
    Reset each[RESETS_MAX]

cdef struct Sessions:
    Core* core
    uint64_t engine         # this engine's random id
    uint64_t incarnations
    Pool records            # each starts with a Session
    Session** buckets       # a hash table by engine id
    uint32_t size           # of that table; a power of two, at least the number of sessions
    Timers timers
    uint64_t deaths[DEATHS_KEPT]    # a ring of the engines that were last said to have died
    uint32_t death_count

cdef extern void sessions_init(Sessions* table, Core* core, size_t record_bytes) noexcept nogil
cdef extern void sessions_destroy(Sessions* table) noexcept nogil
cdef extern Session* sessions_find(const Sessions* table, uint64_t engine) noexcept nogil
# Doubles the table. False if memory is short.
cdef extern bint sessions_grow(Sessions* table) noexcept nogil
# Remembers that an engine's process has died, for its present session or a later one.
cdef extern void sessions_on_death(Sessions* table, uint64_t engine) noexcept nogil
# Queues a reset, unless too many are waiting.
cdef extern void resets_add(
    Resets* resets, const Address* address, uint64_t session, uint8_t flags) noexcept nogil

# The table must have room. NULL if memory is short.
cdef extern Session* session_create(
    Sessions* table, uint64_t engine, const PortList* ports, const char* name) noexcept nogil
cdef extern void session_establish(Session* session, const Hello* hello) noexcept nogil
# Returns the bytes of it that travel.
cdef extern uint32_t session_write_hello(const Session* session, Hello* hello) noexcept nogil
# A peer that is said to have died gets only a short timeout. One that answers after all gets its
# usual timeout back.
cdef extern void session_set_died(Session* session, bint died) noexcept nogil
# Has the peer dropped by its next timer, because the caller is still using its record.
cdef extern void session_fail_later(Session* session, int code) noexcept nogil
cdef extern void session_free(Session* session) noexcept nogil


cdef inline const Reset* resets_take(Resets* resets) noexcept nogil:
    resets.count -= 1
    return &resets.each[resets.count]


cdef inline void session_add_flow(Session* session, ListNode* node, void* flow) noexcept nogil:
    list_append(&session.flows, node, flow)


cdef inline void session_remove_flow(Session* session, ListNode* node) noexcept nogil:
    list_remove(&session.flows, node)


cdef inline void session_add_pending(Session* session, int change) noexcept nogil:
    check(<int64_t>session.pending + change >= 0, "only what is pending can finish")
    session.pending += change


cdef inline uint64_t cost_of(const Session* session, uint64_t length) noexcept nogil:
    # The credits for a message or a chunk. Chunks are cut at whole credits, so their costs add up.
    return (length + session.credit_bytes - 1) // session.credit_bytes if length != 0 else 1
