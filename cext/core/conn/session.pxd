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
from cext.core.packet cimport NAME_BYTES, Address, Hello, ahead

cdef enum:
    RESETS_MAX = 8

cdef struct Session:
    uint64_t id             # our session id, which the peer puts in its packets
    Core* core
    Sessions* table
    Session* same_bucket
    uint64_t engine         # the peer's engine id
    Address address
    char name[NAME_BYTES]
    void* wire_state        # the wire keeps here what it needs for this address; starts as NULL
    bint established
    uint32_t chunk_bytes    # from the smaller packet size of the two ends
    uint32_t credit_bytes   # what one credit pays for
    uint32_t chunk_credits  # what a full chunk costs
    uint32_t copy_credits   # the most that a chunk costs with plain memory at either end
    uint64_t incarnation    # orders the sessions that this engine has made
    uint64_t remote_id      # the peer's session id, which we put in our packets
    uint64_t remote_incarnation
    uint64_t number         # of the next packet; only the low half travels, and 0 means "none"
    uint32_t newest_header  # number of the newest packet to arrive; older ones' demand is stale
    uint32_t newest_grant   # number of the newest control packet; older ones' grants are stale
    List flows
    uint32_t pending        # unfinished requests, and flows that wait to be accepted
    int failure             # a fault code, if the peer is to be dropped when its timer next fires
    Timer timer

cdef struct Reset:
    Address address
    uint64_t session
    uint8_t flags

cdef struct Sessions:
    Core* core
    uint64_t engine         # this engine's random id
    uint64_t incarnations
    Pool records            # each starts with a Session
    Session** buckets       # a hash table by engine id
    uint32_t size           # of that table; a power of two, at least the number of sessions
    Timers timers
    Reset resets[RESETS_MAX]    # waiting to be sent
    uint32_t reset_count

cdef extern void sessions_init(Sessions* table, Core* core, size_t record_bytes) noexcept nogil
cdef extern void sessions_destroy(Sessions* table) noexcept nogil
cdef extern Session* sessions_find(const Sessions* table, uint64_t engine) noexcept nogil
# Doubles the table. False if memory is short.
cdef extern bint sessions_grow(Sessions* table) noexcept nogil
# Queues a reset, unless too many are waiting.
cdef extern void sessions_queue_reset(
    Sessions* table, const Address* address, uint64_t session, uint8_t flags) noexcept nogil

# The table must have room. NULL if memory is short.
cdef extern Session* session_create(
    Sessions* table, uint64_t engine, const Address* address, const char* name) noexcept nogil
cdef extern void session_establish(Session* session, const Hello* hello) noexcept nogil
cdef extern void session_write_hello(const Session* session, Hello* hello) noexcept nogil
# Has the peer dropped by its next timer, because the caller is still using its record.
cdef extern void session_fail_later(Session* session, int code) noexcept nogil
cdef extern void session_free(Session* session) noexcept nogil


cdef inline const Reset* sessions_take_reset(Sessions* table) noexcept nogil:
    table.reset_count -= 1
    return &table.resets[table.reset_count]


cdef inline uint32_t session_take_number(Session* session) noexcept nogil:
    session.number += 1
    return <uint32_t>(session.number - 1)


cdef inline bint session_on_header(Session* session, uint32_t number) noexcept nogil:
    # Notes an arrival, and says whether it is the newest so far.
    if ahead(number, session.newest_header) <= 0:
        return False
    session.newest_header = number
    if ahead(number, session.newest_grant) > 1 << 30:
        session.newest_grant += 1 << 29     # keeps the two close enough for `ahead` to compare
    return True


cdef inline bint session_on_grant(Session* session, uint32_t number) noexcept nogil:
    # Notes the arrival of a control packet, and says whether it is the newest of those.
    if ahead(number, session.newest_grant) <= 0:
        return False
    session.newest_grant = number
    return True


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
