from libc.stdint cimport int64_t
from libc.stdlib cimport atexit

from cext.base.fault cimport OK
from cext.base.list cimport List, list_append, list_pop, list_remove
from cext.collective.comm cimport comm_close, comm_has_left, comm_leave
from cext.core.api cimport Core
from cext.engine.engine cimport engine_lock, engine_transmit, engine_unlock, engine_wait
from cext.engine.registry cimport engine_inherited

cdef enum:
    # After a failure a rank stays this long, so that the others learn the cause before they notice
    # that it has gone.
    FAILURE_LINGER_NS = 200_000_000
    # Up to this many ranks are all neighbours, so each learns the cause directly and none lingers.
    ALL_NEIGHBOURS_RANKS = 3
    # A rank waits at most this long for the others to confirm that it leaves. Only dead ones take
    # so long.
    CONFIRM_TIMEOUT_NS = 500_000_000

cdef List departures
cdef bint has_exit_handler


cdef bint never(Core* core, void* context) noexcept nogil:
    return False


cdef public void depart(Engine* engine, Comm* comm) noexcept nogil:
    cdef Core* core = engine_lock(engine)
    if comm.fault.code != OK and comm.size > ALL_NEIGHBOURS_RANKS:
        engine_wait(engine, never, NULL, comm.failed_ns + FAILURE_LINGER_NS - core.now_ns)
    comm_leave(core, comm)
    cdef int64_t until_ns = core.now_ns + CONFIRM_TIMEOUT_NS
    while core.now_ns < until_ns and not comm_has_left(core, comm):
        engine_wait(engine, comm_has_left, comm, until_ns - core.now_ns)
    comm_close(core, comm)
    engine_transmit(engine)
    engine_unlock(engine)


cdef void depart_from_all() noexcept nogil:
    cdef Departure* departure
    while departures.first != NULL:
        departure = <Departure*>list_pop(&departures)
        if not engine_inherited(departure.engine):
            depart(departure.engine, departure.comm)


cdef public void depart_at_exit(Departure* departure, Engine* engine, Comm* comm) noexcept nogil:
    global has_exit_handler
    departure.engine, departure.comm = engine, comm
    list_append(&departures, &departure.node, departure)
    # This handler is registered after the one that stops the engines, so it runs before that one.
    has_exit_handler = has_exit_handler or atexit(depart_from_all) == 0


cdef public void departure_cancel(Departure* departure) noexcept nogil:
    list_remove(&departures, &departure.node)
