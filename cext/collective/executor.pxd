# Runs programs. Each finished request starts the steps that it unblocks, from within the engine's
# pass, so a collective needs no thread of its own and never returns to its caller half way.
#
# Each rank sends its signature to the next, and finishes only once it has checked the one from the
# rank before. If any two ranks differ then two neighbours do, and the failure spreads from there:
# a team that fails aborts all its flows, which fails the teams at their other ends.
#
# Call everything here with the engine locked.

from libc.stdint cimport uint32_t, uint64_t

from cext.collective.kernels cimport Kernels
from cext.collective.program cimport AREAS, Program
from cext.collective.signature cimport Signature
from cext.core.fault cimport Fault
from cext.core.state cimport Core, Flow

cdef struct Team:
    # One rank's end of a communicator. It owns its flows.
    int rank
    int size
    Flow** outgoing         # by rank; NULL where there is none, and everywhere after a failure
    Flow** incoming
    uint64_t started        # collectives
    Run* runs               # those not yet done
    Fault fault             # the first failure; `detail` is the rank to blame

cdef struct Task:
    # The context of a step's request.
    Run* run
    bint finished

cdef struct Cursor:
    uint32_t step           # the next of its queue to start
    uint32_t flying         # started and not finished

cdef struct Run:
    # One collective in progress; a single allocation, with its tasks, cursors and scratch.
    bint done               # no memory of the caller's is used any more
    bint failed             # with the team's fault
    bint detached           # frees itself when done
    Team* team
    Run* next
    const Program* program  # NULL if there are only signatures to exchange
    const Kernels* kernels
    char* areas[AREAS]
    Signature ours
    Signature theirs
    uint64_t tag
    uint32_t unfinished     # steps and signatures
    Task* tasks
    Cursor* cursors

# Starts the team's next collective and sets its number. The caller frees the run once it is done.
# Returns NULL if the team has failed. `program` and the memory must outlive the run.
cdef extern Run* team_start(
    Core* core, Team* team, const Signature* signature, const Program* program,
    const char* input, char* output,
) noexcept nogil
# Counts a call that this rank refused. The team carries on if every rank refused it, else it fails.
cdef extern void team_refuse(Core* core, Team* team) noexcept nogil
# Fails the team here and at every other rank, with this fault. Only the first failure counts.
cdef extern void team_abort(Core* core, Team* team, const Fault* fault) noexcept nogil
# Ends every run and flow, as a rank that leaves in good order does.
cdef extern void team_close(Core* core, Team* team) noexcept nogil
