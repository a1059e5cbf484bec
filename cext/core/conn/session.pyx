from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from cext.base.fault cimport copy_printable
from cext.base.pool cimport pool_at, pool_destroy, pool_give, pool_init, pool_take_stamped
from cext.base.rng cimport random_next
from cext.core.conn.timers cimport timer_clear, timer_set, timers_reserve
from cext.core.context cimport Config, credit_size
from cext.core.packet cimport DATA_HEADER_BYTES, hello_bytes, port_list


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


cdef public void sessions_on_death(Sessions* table, uint64_t engine) noexcept nogil:
    table.deaths[table.death_count % DEATHS_KEPT] = engine
    table.death_count += 1


cdef bint has_died(const Sessions* table, uint64_t engine) noexcept nogil:
    cdef uint32_t i
    for i in range(min(table.death_count, <uint32_t>DEATHS_KEPT)):
        if table.deaths[i] == engine:
            return True
    return False


cdef public void resets_add(
    Resets* resets, const Address* address, uint64_t session, uint8_t flags,
) noexcept nogil:
    if resets.count < RESETS_MAX:
        resets.each[resets.count] = Reset(address[0], session, flags)
        resets.count += 1


cdef public void session_set_died(Session* session, bint died) noexcept nogil:
    cdef const Core* core = session.core
    session.died_ns = core.now_ns if died else 0
    session.timeout_ns = (
        core.tuning.liveness.dead_peer_ns if died
        else core.config.peer_timeout_ns if session.established else core.config.connect_timeout_ns)


cdef public Session* session_create(
    Sessions* table, uint64_t engine, const PortList* ports, const char* name,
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
    session.ports = ports[0]
    copy_printable(session.name, NAME_BYTES, name, NAME_BYTES)
    insert(table, session)
    table.incarnations += 1
    session.incarnation = table.incarnations
    session_set_died(session, has_died(table, engine))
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
    session.remote_origin = hello.origin
    if hello.ports >= session.ports.count:      # a handle may list only the first few
        session.ports = port_list(hello.ports, hello.striped, &session.ports.each[0], hello.others)
    session_set_died(session, session.died_ns != 0)


cdef public uint32_t session_write_hello(const Session* session, Hello* hello) noexcept nogil:
    cdef const Config* config = &session.core.config
    cdef const PortList* ports = &session.core.ports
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
    hello.ports = ports.count
    hello.striped = ports.striped
    memcpy(hello.others, &ports.each[1], sizeof(hello.others))
    return hello_bytes(ports.count)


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
