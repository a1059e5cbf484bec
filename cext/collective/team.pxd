# One rank's end of a communicator: its flows, and how it fails.
#
# Flows open on demand, in pairs. A rank that needs a peer connects to it, and the peer's engine
# connects back by itself, so neither waits for the other's program to reach any call. A team that
# fails aborts all its flows, which fails the teams at their other ends, busy or idle.
#
# Call everything here but team_init and team_free with the engine locked.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.collective.kernels cimport Kernels
from cext.collective.placement cimport Placement
from cext.collective.program cimport AREAS, Program
from cext.collective.signature cimport URGENCIES, Signature
from cext.core.fault cimport Fault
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

cdef struct Team:
    int rank
    int size
    bint equal_shares       # priorities do not reach the grant order
    Flow** outgoing         # by rank; NULL where there is none yet
    Flow** incoming
    const Handle* handles   # by rank, of each team's listener; NULL if the caller opens the flows
    Listener* listener
    Request bell
    uint64_t started        # collectives
    uint64_t ended          # runs
    List lanes[LANES]       # runs not yet done, in order; those of an urgency run one at a time
    uint32_t unposted       # messages that a delegate has yet to post
    bint holding            # a later message may be waiting for one of those
    Fault fault             # the first failure; `detail` is the rank to blame
    int64_t failed_ns

cdef struct Task:
    # The context of a step's request.
    Run* run
    bint finished

cdef struct Cursor:
    uint32_t step           # the next of its queue to start
    uint32_t flying         # started and not finished

cdef struct Run:
    # A collective or a message in progress; one allocation, with its tasks, cursors and scratch.
    bint done               # no memory of the caller's is used any more
    bint failed             # with the team's fault
    bint deserted           # a message whose peer closed first; the team carries on
    bint detached           # frees itself when done
    bint unposted
    Team* team
    int lane
    Link link
    const Program* program  # NULL if there are only signatures to exchange
    const Kernels* kernels
    const Placement* placement  # NULL for plain memory
    char* areas[AREAS]
    Signature ours
    Signature theirs
    uint64_t tag
    uint64_t size           # of a message
    uint64_t capacity       # of the buffer that it met; if that is less, it was not delivered
    uint32_t unfinished     # steps, signatures and its wait for a turn
    Task* tasks
    Cursor* cursors

# False if there is no memory. Call team_free even then.
cdef extern bint team_init(Team* team, int rank, int size) noexcept nogil
cdef extern void team_free(Team* team) noexcept nogil
# Makes the listener whose handle the other ranks need.
cdef extern int team_listen(Core* core, Team* team, Handle* handle, Fault* fault) noexcept nogil
# Starts to take flows, and to open those of the ring of signatures. `handles` outlives the team.
cdef extern void team_join(Core* core, Team* team, const Handle* handles) noexcept nogil
# Whether collectives may start: the ring's flows are there, or the team has failed.
cdef extern bint team_joined(Core* core, void* team) noexcept nogil
# Starts to open the flows with a peer, if need be. False if that failed the team.
cdef extern bint team_link(Core* core, Team* team, int peer) noexcept nogil
# Fails the team because of what happened on a flow with `peer`.
cdef extern void team_blame(Core* core, Team* team, int peer, const Fault* cause) noexcept nogil
# Fails the team here and at every other rank, with this fault. Only the first failure counts.
cdef extern void team_abort(Core* core, Team* team, const Fault* fault) noexcept nogil
# Ends every run and flow, as a rank that leaves in good order does.
cdef extern void team_close(Core* core, Team* team) noexcept nogil
cdef extern void run_end(Core* core, Run* run) noexcept nogil


cdef inline int team_neighbour(const Team* team, bint following) noexcept nogil:
    return (team.rank + (1 if following else team.size - 1)) % team.size
