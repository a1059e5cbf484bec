# One rank's end of a communicator: its flows, and how it fails.
#
# Flows open on demand, in pairs. A rank that needs a peer connects to it, and the peer's engine
# connects back by itself, so neither waits for the other's program to reach any call. A team that
# fails aborts all its flows, which fails the teams at their other ends, busy or idle. A
# rank that leaves in good order fails only the collectives and messages that need it.
#
# Call everything here but team_init and team_free with the engine locked.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.collective.kernels cimport Kernels
from cext.collective.placement cimport Placement
from cext.collective.program cimport AREAS, Program
from cext.collective.signature cimport URGENCIES, Signature
from cext.core.fault cimport E_CLOSED, E_REFUSED, Fault
from cext.core.index cimport Entry, Index
from cext.core.links cimport Link, List
from cext.core.packet cimport Handle
from cext.core.state cimport Core, Flow, Listener, Request

cdef enum:
    # Collectives' tags are odd, and these are the even ones.
    TAG_SIGNATURE = 0
    TAG_GREETING = 2
    TAG_MESSAGES = 4        # plus twice the caller's tag

cdef enum:
    LANE_MESSAGES = URGENCIES
    LANES = URGENCIES + 1

cdef struct Lane:
    List runs               # not yet done, in order; those of an urgency run one at a time
    char* workspace         # the tasks, cursors and scratch of the collective whose turn it is
    uint64_t local_bytes    # that its local steps have gone through at `local_ns`
    int64_t local_ns

cdef struct Team:
    int rank
    int size
    bint equal_shares       # priorities do not reach the grant order
    Flow** outgoing         # by rank; NULL where there is none yet
    Flow** incoming
    bint* departed          # by rank: it said that it leaves
    List* waiting           # by rank: messages that wait for its flow
    const Handle* handles   # by rank, of each team's listener; NULL if the caller opens the flows
    Listener* listener
    Request bell
    Request next_slice      # in core.deferred while a local step has more to do
    uint64_t started        # collectives
    Lane lanes[LANES]
    Index unposted          # messages
    List ended              # runs with an owner, which takes them from here
    bint alerted            # a watched run has ended; whoever watches clears it
    Fault fault             # the first failure; `detail` is the rank to blame
    int64_t failed_ns

cdef struct Task:
    # The context of a step's request.
    Run* run
    bint finished

cdef struct Cursor:
    uint32_t step           # the next of its queue to start
    uint32_t flying         # started and not finished
    uint64_t progress       # bytes of that step, if it is local and partly done

cdef struct Run:
    # A collective or a message in progress, in one allocation.
    bint done               # no memory of the caller's is used any more
    bint failed             # with the team's fault
    bint deserted           # a message whose peer closed first; the team carries on
    bint detached           # frees itself when done
    bint watched
    void* owner
    Team* team
    int lane
    Link link               # in its lane, and then in Team.ended
    Entry unposted
    Link waiting
    const Program* program  # NULL if there are only signatures to exchange
    const Kernels* kernels
    const Placement* placement  # NULL for plain memory
    char* areas[AREAS]
    Signature ours
    Signature theirs
    int distance            # to the ranks with which it is comparing those
    uint64_t tag
    uint64_t size           # of a message
    uint64_t capacity       # of the buffer that it met; if that is less, it was not delivered
    uint32_t unfinished     # steps, signatures and its wait for a turn
    Task* tasks             # NULL until its turn
    Cursor* cursors

# False if there is no memory. Call team_free even then.
cdef extern bint team_init(Team* team, int rank, int size) noexcept nogil
cdef extern void team_free(Team* team) noexcept nogil
# Makes the listener whose handle the other ranks need.
cdef extern int team_listen(Core* core, Team* team, Handle* handle, Fault* fault) noexcept nogil
# Starts to take flows, and to open those that signatures need. `handles` outlives the team.
cdef extern void team_join(Core* core, Team* team, const Handle* handles) noexcept nogil
# Whether collectives may start: those flows are there, or the team has failed.
cdef extern bint team_joined(Core* core, void* team) noexcept nogil
# Starts to open the flows with a peer, if need be. False if that failed the team.
cdef extern bint team_link(Core* core, Team* team, int peer) noexcept nogil
# Fails the team because of what happened on a flow with `peer`.
cdef extern void team_blame(Core* core, Team* team, int peer, const Fault* cause) noexcept nogil
# Fails the team here and at every other rank, with this fault. Only the first failure counts.
cdef extern void team_abort(Core* core, Team* team, const Fault* fault) noexcept nogil
# Ends every run and flow, and starts to tell the ranks that had none that this one leaves.
cdef extern void team_leave(Core* core, Team* team) noexcept nogil
# Whether they have all heard.
cdef extern bint team_has_left(Core* core, void* team) noexcept nogil
# Stops telling them.
cdef extern void team_close(Core* core, Team* team) noexcept nogil
cdef extern void run_end(Core* core, Run* run) noexcept nogil


cdef inline int team_ahead(const Team* team, int distance) noexcept nogil:
    return (team.rank + team.size + distance) % team.size


cdef inline bint flow_was_closed(const Flow* flow) noexcept nogil:
    return flow != NULL and (flow.fault.code == E_CLOSED or flow.fault.code == E_REFUSED)


cdef inline bint team_lost(const Team* team, int peer) noexcept nogil:
    # Whether the peer has left in good order.
    return (
        team.departed[peer] or flow_was_closed(team.outgoing[peer])
        or flow_was_closed(team.incoming[peer]))
