# How a rank leaves its comm, when it closes a communicator or exits with one open.

from libc.stdlib cimport atexit

from cext.base.list cimport List, ListNode

cdef enum:
    # After a failure, how long a rank stays so that others hear the cause before they miss it.
    FAILURE_LINGER_NS = 200_000_000
    # How long a rank that leaves waits for the others to hear of it. Only dead ones take so long.
    FAREWELL_NS = 500_000_000

cdef struct Membership:
    # What it takes to leave a comm, which a process that exits must do without Python.
    Engine* engine
    comms.Comm* comm
    ListNode link

cdef List memberships       # of the groups that are open; guarded by the GIL
cdef bint has_exit_handler


cdef bint never(Core* core, void* context) noexcept nogil:
    return False


cdef void leave_team(Engine* engine, comms.Comm* comm) noexcept nogil:
    cdef Core* core = engine_lock(engine)
    # With up to three ranks, all are neighbours.
    if comm.fault.code != OK and comm.size > 3:
        engine_wait(engine, never, NULL, comm.failed_ns + FAILURE_LINGER_NS - core.now_ns)
    comms.comm_leave(core, comm)
    cdef int64_t until_ns = core.now_ns + FAREWELL_NS
    while core.now_ns < until_ns and not comms.comm_has_left(core, comm):
        engine_wait(engine, comms.comm_has_left, comm, until_ns - core.now_ns)
    comms.comm_close(core, comm)
    engine_transmit(engine)
    engine_unlock(engine)


cdef void leave_every_team() noexcept nogil:
    cdef Membership* membership
    while memberships.first != NULL:
        membership = <Membership*>list_pop(&memberships)
        if not engine_inherited(membership.engine):
            leave_team(membership.engine, membership.comm)


cdef void leave_at_exit(Membership* membership, Engine* engine, comms.Comm* comm) noexcept:
    global has_exit_handler
    membership.engine, membership.comm = engine, comm
    list_append(&memberships, &membership.link, membership)
    # It is registered after the engines' own handler, so it runs before that.
    has_exit_handler = has_exit_handler or atexit(leave_every_team) == 0
