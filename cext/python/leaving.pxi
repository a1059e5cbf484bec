# How a rank leaves its team, when it closes a communicator or exits with one open.

from libc.stdlib cimport atexit

from cext.core.links cimport Link, List

cdef enum:
    # After a failure, how long a rank stays so that others hear the cause before they miss it.
    FAILURE_LINGER_NS = 200_000_000
    # How long a rank that leaves waits for the others to hear of it. Only dead ones take so long.
    FAREWELL_NS = 500_000_000

cdef struct Membership:
    # What it takes to leave a team, which a process that exits must do without Python.
    Engine* engine
    teams.Team* team
    Link link

cdef List memberships       # of the groups that are open; guarded by the GIL
cdef bint has_exit_handler


cdef bint never(Core* core, void* context) noexcept nogil:
    return False


cdef void leave_team(Engine* engine, teams.Team* team) noexcept nogil:
    cdef Core* core = engine_lock(engine)
    # With up to three ranks, all are neighbours.
    if team.fault.code != OK and team.size > 3:
        engine_wait(engine, never, NULL, team.failed_ns + FAILURE_LINGER_NS - core.now_ns)
    teams.team_leave(core, team)
    cdef int64_t until_ns = core.now_ns + FAREWELL_NS
    while core.now_ns < until_ns and not teams.team_has_left(core, team):
        engine_wait(engine, teams.team_has_left, team, until_ns - core.now_ns)
    teams.team_close(core, team)
    engine_unlock(engine, True)


cdef void leave_every_team() noexcept nogil:
    cdef Membership* membership
    while memberships.first != NULL:
        membership = <Membership*>list_pop(&memberships)
        if not engine_inherited(membership.engine):
            leave_team(membership.engine, membership.team)


cdef void leave_at_exit(Membership* membership, Engine* engine, teams.Team* team) noexcept:
    global has_exit_handler
    membership.engine, membership.team = engine, team
    list_append(&memberships, &membership.link, membership)
    # It is registered after the engines' own handler, so it runs before that.
    has_exit_handler = has_exit_handler or atexit(leave_every_team) == 0
