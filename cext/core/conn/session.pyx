from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from cext.base.fault cimport copy_printable
from cext.base.pool cimport pool_at, pool_destroy, pool_give, pool_init, pool_take_stamped
from cext.base.rng cimport random_next
from cext.core.conn.timers cimport timer_clear, timer_set, timers_reserve
from cext.core.context cimport Config, credit_size
from cext.core.packet cimport DATA_HEADER_BYTES


cdef public void sessions_init(Sessions* table, Core* core, size_t record_bytes) noexcept nogil:
    table.core = core
    table.engine = random_next(core.secret_rng)
    pool_init(&table.records, record_bytes, 0)


cdef public void sessions_destroy(Sessions* table) noexcept nogil:
    pool_destroy(&table.records)
    free(table.buckets)
    free(table.timers.heap)


cdef inline Session** bucket(const Sessions* table, uint64_t engine) noexcept nogil:
    return &table.buckets[engine & (table.size - 1)]


cdef public Session* sessions_find(const Sessions* table, uint64_t engine) noexcept nogil:
    cdef Session* session = bucket(table, engine)[0] if table.size != 0 else NULL
    while session != NULL and session.engine != engine:
        session = session.same_bucket
    return session


cdef void insert(Sessions* table, Session* session) noexcept nogil:
    session.same_bucket = bucket(table, session.engine)[0]
    bucket(table, session.engine)[0] = session


cdef public bint sessions_grow(Sessions* table) noexcept nogil:
    cdef uint32_t size = max(2 * table.size, 1u)
    cdef uint32_t slot
    if not timers_reserve(&table.timers, size):
        return False
    cdef Session** buckets = <Session**>calloc(size, sizeof(Session*))
    if buckets == NULL:
        return False
    free(table.buckets)
    table.buckets = buckets
    table.size = size
    for slot in range(table.records.slots):
        if pool_at(&table.records, slot) != NULL:
            insert(table, <Session*>pool_at(&table.records, slot))
    return True


cdef public void sessions_queue_reset(
    Sessions* table, const Address* address, uint64_t session, uint8_t flags,
) noexcept nogil:
    if table.reset_count < RESETS_MAX:
        table.resets[table.reset_count] = Reset(address[0], session, flags)
        table.reset_count += 1


cdef public Session* session_create(
    Sessions* table, uint64_t engine, const Address* address, const char* name,
) noexcept nogil:
    check(table.records.used < table.size, "the table and the heap have room for every session")
    cdef Session* session = <Session*>pool_take_stamped(
        &table.records, random_next(table.core.secret_rng))
    if session == NULL:
        return NULL
    session.core = table.core
    session.table = table
    session.credit_bytes = table.core.credit_bytes      # until the peer's hello
    session.chunk_credits = table.core.chunk_credits
    session.engine = engine
    session.address = address[0]
    copy_printable(session.name, NAME_BYTES, name, NAME_BYTES)
    insert(table, session)
    table.incarnations += 1
    session.incarnation = table.incarnations
    session.number = (<uint64_t>1 << 32) + table.core.config.origin
    return session


cdef public void session_establish(Session* session, const Hello* hello) noexcept nogil:
    cdef const Core* core = session.core
    cdef uint32_t packet_bytes = min(hello.packet_bytes, core.config.packet_bytes)
    cdef uint32_t copy_bytes = min(hello.copy_bytes, core.config.copy_bytes)
    session.established = True
    session.remote_id = hello.session
    session.remote_incarnation = hello.incarnation
    session.credit_bytes = credit_size(core, packet_bytes, copy_bytes)
    session.chunk_credits = (packet_bytes - DATA_HEADER_BYTES) // session.credit_bytes
    session.copy_credits = min(copy_bytes // session.credit_bytes, session.chunk_credits)
    session.chunk_bytes = session.chunk_credits * session.credit_bytes
    session.newest_header = session.newest_grant = hello.origin - 1


cdef public void session_write_hello(const Session* session, Hello* hello) noexcept nogil:
    cdef const Config* config = &session.core.config
    memset(hello, 0, sizeof(Hello))
    hello.engine = session.table.engine
    hello.session = session.id
    hello.incarnation = session.incarnation
    hello.origin = config.origin
    hello.packet_bytes = config.packet_bytes
    hello.copy_bytes = config.copy_bytes
    hello.address = config.address
    memcpy(hello.name, config.name, NAME_BYTES)
    hello.wire = config.wire


cdef public void session_fail_later(Session* session, int code) noexcept nogil:
    if not session.failure:
        session.failure = code
    timer_set(&session.table.timers, &session.timer, session, session.core.now_ns)


cdef public void session_free(Session* session) noexcept nogil:
    check(session.flows.first == NULL, "a session outlives its flows")
    cdef Sessions* table = session.table
    cdef Session** place = bucket(table, session.engine)
    timer_clear(&table.timers, &session.timer)
    while place[0] != session:
        place = &place[0].same_bucket
    place[0] = session.same_bucket
    pool_give(&table.records, session)
