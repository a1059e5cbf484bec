# One rank's end of a communicator: its flows, and how it fails.
#
# Flows open on demand, in pairs. A rank that needs a peer connects to it, and the peer's engine
# connects back by itself, so neither waits for the other's program to reach any call. A comm that
# fails aborts all its flows, which fails the teams at their other ends, busy or idle. A
# rank that leaves in good order fails only the collectives and messages that need it.
#
# Call everything here but comm_init and comm_free with the engine locked.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.base.fault cimport E_CLOSED, E_REFUSED, Fault
from cext.base.index cimport Entry, Index
from cext.base.list cimport List, ListNode
from cext.collective.kernels cimport Kernels
from cext.collective.placement cimport Placement
from cext.collective.program cimport AREAS, Program
from cext.collective.signature cimport URGENCIES, Signature
from cext.core.api cimport Callback, Core, Flow, Listener, Request
from cext.core.packet cimport Handle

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

cdef struct Comm:
    int rank
    int size
    bint equal_shares       # priorities do not reach the grant order
    Flow** outgoing         # by rank; NULL where there is none yet
    Flow** incoming
    bint* departed          # by rank: it said that it leaves
    List* waiting           # by rank: messages that wait for its flow
    const Handle* handles   # by rank, of each comm's listener; NULL if the caller opens the flows
    Listener* listener
    Callback bell
    Callback next_slice     # deferred while a local step has more to do
    uint64_t started        # collectives
    Lane lanes[LANES]
    Index unposted          # messages
    List ended              # runs with an owner, which takes them from here
    bint alerted            # a watched run has ended; whoever watches clears it
    Fault fault             # the first failure; `detail` is the rank to blame
    int64_t failed_ns

cdef struct Task:
    # The context of a step's request.
    Call* run
    bint finished

cdef struct Cursor:
    uint32_t step           # the next of its queue to start
    uint32_t flying         # started and not finished
    uint64_t progress       # bytes of that step, if it is local and partly done

cdef struct Call:
    # A collective or a message in progress, in one allocation.
    bint done               # no memory of the caller's is used any more
    bint failed             # with the comm's fault
    bint deserted           # a message whose peer closed first; the comm carries on
    bint detached           # frees itself when done
    bint watched
    void* owner
    Comm* comm
    int lane
    ListNode link               # in its lane, and then in Comm.ended
    Entry unposted
    ListNode waiting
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

# False if there is no memory. Call comm_free even then.
cdef extern bint comm_init(Comm* comm, int rank, int size) noexcept nogil
cdef extern void comm_free(Comm* comm) noexcept nogil
# Makes the listener whose handle the other ranks need.
cdef extern int comm_listen(Core* core, Comm* comm, Handle* handle, Fault* fault) noexcept nogil
# Starts to take flows, and to open those that signatures need. `handles` outlives the comm.
cdef extern void comm_join(Core* core, Comm* comm, const Handle* handles) noexcept nogil
# Whether collectives may start: those flows are there, or the comm has failed.
cdef extern bint comm_joined(Core* core, void* comm) noexcept nogil
# Starts to open the flows with a peer, if need be. False if that failed the comm.
cdef extern bint comm_link(Core* core, Comm* comm, int peer) noexcept nogil
# Fails the comm because of what happened on a flow with `peer`.
cdef extern void comm_blame(Core* core, Comm* comm, int peer, const Fault* cause) noexcept nogil
# Fails the comm here and at every other rank, with this fault. Only the first failure counts.
cdef extern void comm_abort(Core* core, Comm* comm, const Fault* fault) noexcept nogil
# Ends every run and flow, and starts to tell the ranks that had none that this one leaves.
cdef extern void comm_leave(Core* core, Comm* comm) noexcept nogil
# Whether they have all heard.
cdef extern bint comm_has_left(Core* core, void* comm) noexcept nogil
# Stops telling them.
cdef extern void comm_close(Core* core, Comm* comm) noexcept nogil
cdef extern void call_end(Core* core, Call* run) noexcept nogil


cdef inline int comm_ahead(const Comm* comm, int distance) noexcept nogil:
    return (comm.rank + comm.size + distance) % comm.size


cdef inline bint flow_was_closed(const Flow* flow) noexcept nogil:
    return flow != NULL and (flow.fault.code == E_CLOSED or flow.fault.code == E_REFUSED)


cdef inline bint comm_lost(const Comm* comm, int peer) noexcept nogil:
    # Whether the peer has left in good order.
    return (
        comm.departed[peer] or flow_was_closed(comm.outgoing[peer])
        or flow_was_closed(comm.incoming[peer]))
