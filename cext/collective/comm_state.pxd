# The state of one rank's communicator, and of the calls in progress on it. Each of the modules that
# work on it imports only those that follow it here:
#
#     comm          joins the other ranks, accepts their flows, and leaves
#     executor      starts collectives and messages
#     agreement     checks that all ranks made the same call
#     call_steps    starts and finishes the steps of a call's program
#     comm_connect  opens flows on demand
#     call          creates and ends calls, posts their requests, and fails the communicator
#     call_names    says which call a communicator is in
#
# All of it is guarded by the engine's lock. A function of these modules that returns False or NULL
# has failed the communicator, unless it says otherwise, and its call may then have been freed.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.base.fault cimport E_CLOSED, E_REFUSED, Fault
from cext.base.index cimport Entry, Index
from cext.base.list cimport List, ListNode
from cext.collective.kernels cimport Kernels
from cext.collective.program cimport AREAS, Program
from cext.collective.signature cimport CALL_PRIORITIES, Signature
from cext.core.api cimport Callback, Core, Flow, Listener
from cext.core.packet cimport Handle
from cext.engine.mr_cache cimport MrEntry
from cext.monitor.group cimport CallName, Group

cdef enum:
    # Collectives have the odd tags and the rest the even, so tags of one kind are this far apart.
    TAG_STRIDE = 2
    TAG_SIGNATURE = 0
    TAG_PING = 2
    TAG_MESSAGES = 4        # of a message whose caller gave the tag 0

cdef enum:
    # Each priority has a queue of collectives, which run one at a time. Messages have one more
    # queue, and do not wait for each other there.
    MESSAGE_QUEUE = CALL_PRIORITIES
    CALL_QUEUES = CALL_PRIORITIES + 1

cdef struct CallQueue:
    List calls              # those that are not done, oldest first
    char* workspace         # the step states, cursors and scratch memory of the first collective
    uint64_t local_bytes    # how much local steps have processed in the pass at `local_ns`
    int64_t local_ns

cdef struct Comm:
    int rank
    int size
    bint ignores_priorities     # every request is posted with the default priority
    bint on_hosts           # no rank posts GPU memory, so small sends need not wait for a CTS
    Flow** outgoing         # by rank, or NULL; `incoming` follows it in one allocation
    Flow** incoming
    bint* departed          # by rank: whether that rank has announced that it is leaving
    List* waiting           # by rank: the messages that wait for a flow with that rank
    const Handle* handles   # by rank, of its listener; NULL if the caller opens the flows itself
    Listener* listener
    Callback on_flow_event  # runs when a flow arrives or ends
    Callback on_next_pass   # continues the work that was too much for one pass
    # Runs when a peer leaves before it has connected back.
    void (*on_peer_left)(Core* core, Comm* comm, int peer) noexcept nogil
    uint64_t started        # how many collectives have been started
    CallQueue call_queues[CALL_QUEUES]
    Index unposted          # messages that are not yet posted, by peer, direction and tag
    List ended              # done calls that have an owner, which takes them from here
    bint callback_due       # a call with a callback has ended; the binding clears this
    Fault fault             # the first failure, whose `detail` is the rank that caused it
    int64_t failed_ns
    CallName failed_call    # the oldest that it ended
    Group group             # how reports name the communicator

cdef struct GpuHooks:
    # How the executor hands over the steps of a call whose memory the CPU must not touch. Both run
    # with the engine locked, so they only queue the work. The GPU's progress thread does it later,
    # and reports with call_post_gpu_step and call_finish_step.

    # The step may start. The messages of one queue must be posted in the order of these calls.
    void (*on_step_ready)(Core* core, GpuHooks* hooks, uint32_t index) noexcept nogil
    # The step's request is done and released. `size` is the bytes that were delivered.
    void (*on_message_done)(
        Core* core, GpuHooks* hooks, uint32_t index, uint64_t size) noexcept nogil

cdef struct CallMemory:
    # How a call's arrays are reached, if they are on a GPU or registered with the NIC.
    GpuHooks* hooks         # NULL for host memory
    MrEntry* mrs[AREAS]     # NULL for an area that is not registered

cdef struct StepState:
    # One step of one call. It is the context of the step's request.
    Call* call
    bint finished

cdef struct Cursor:
    # How far a call has got in one queue of its program.
    uint32_t step           # the next one to start
    uint32_t inflight       # steps that have started and not finished
    uint64_t done_bytes     # of `step`, if that is local and partly done

cdef struct Call:
    # A collective or a message in progress.
    bint done               # the caller's memory is no longer used
    bint failed             # it ended with the communicator's fault
    bint peer_closed        # it is a message whose peer left first, which fails no other call
    bint detached           # nobody waits for it, so it is freed when done
    bint has_callback       # its end sets Comm.callback_due
    void* owner             # the binding's object for it, or NULL
    Comm* comm
    int queue               # its index in Comm.call_queues
    ListNode node           # in that queue, and then in Comm.ended
    Entry unposted
    ListNode waiting
    const Program* program  # NULL if there are only signatures to exchange
    const Kernels* kernels
    const CallMemory* memory    # NULL for unregistered host memory
    char* areas[AREAS]
    Signature ours
    Signature theirs
    int distance            # in ranks, to the peers with which it is comparing signatures
    uint32_t note           # stands for the first element type that it knows of; 0 for none
    # Set while notes stand in for the later rounds of agreement.pxd. It runs if two of them differ.
    bint (*on_notes_differ)(Core* core, Call* call) noexcept nogil
    uint64_t tag
    uint64_t size           # bytes of its latest message
    uint64_t capacity       # bytes of the buffer for that message, which is not delivered if longer
    uint32_t unfinished     # its steps and signature requests, and one more until it has started
    StepState* step_states  # NULL until it is first in its queue
    Cursor* cursors
    uint32_t first_queue    # the queues before this one have no steps left to start


cdef inline bint call_is_message(const Call* call) noexcept nogil:
    return call.queue == MESSAGE_QUEUE


cdef inline GpuHooks* call_gpu_hooks(const Call* call) noexcept nogil:
    return call.memory.hooks if call.memory != NULL else NULL


cdef inline int comm_rank_ahead(const Comm* comm, int distance) noexcept nogil:
    return (comm.rank + comm.size + distance) % comm.size


cdef inline Flow* comm_flow(const Comm* comm, int peer, bint sending) noexcept nogil:
    return comm.outgoing[peer] if sending else comm.incoming[peer]


cdef inline bint flow_was_closed(const Flow* flow) noexcept nogil:
    return flow != NULL and (flow.fault.code == E_CLOSED or flow.fault.code == E_REFUSED)


cdef inline bint comm_peer_left(const Comm* comm, int peer) noexcept nogil:
    # Whether the peer has closed its communicator, as opposed to failing.
    return (
        comm.departed[peer] or flow_was_closed(comm.outgoing[peer])
        or flow_was_closed(comm.incoming[peer]))


cdef inline bint call_note_peer_closed(Call* call, int peer) noexcept nogil:
    # Sets Call.peer_closed, and returns it.
    call.peer_closed = call_is_message(call) and comm_peer_left(call.comm, peer)
    return call.peer_closed
