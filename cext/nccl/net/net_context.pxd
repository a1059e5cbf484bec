# The objects behind the opaque pointers that NCCL holds (ctx, comms, mhandles and requests), and
# how long each lives.
#
# A context is one communicator's use of the plugin, from init to finalize. Tables before v11 have
# no contexts, and NULL stands in for one. A comm, as in NCCL's net interface, is a listener or one
# end of a one-way connection.
#
# One mutex guards the contexts, the EngineRefs and the pool of comms. It is taken before an
# engine's lock, and never on the data path.

from libc.stdint cimport int64_t, uint64_t

from cext.base.list cimport List, ListNode
from cext.core.api cimport GROUP_MAX, Flow, Listener, Request
from cext.core.packet cimport Handle
from cext.engine.engine cimport Engine
from cext.engine.mr_cache cimport MrEntry
from cext.monitor.group cimport Group
from cext.nccl.abi cimport ncclResult_t
from cext.nccl.net.net_devices cimport Nic
from cext.nccl.net.posting_order cimport PostingOrder

cdef struct Context:
    uint64_t comm_id        # NCCL's, which is the same on all ranks
    int traffic_class       # the communicator's, or NCCL_NET_TRAFFIC_CLASS_UNDEF
    int64_t forks           # the process's count of forks when this was made
    int64_t staggered       # atomic; UCCL_PY_STAGGER is on, and NCCL last announced a tree
    List comms
    List engine_refs

cdef struct EngineRef:
    # A context's reference to the engine of one device and traffic class. It lasts as long as the
    # context, or without one as long as its comms, so that no thread outlives its last user.
    Context* context
    const Nic* nic
    int traffic_class
    Engine* engine
    int comms
    ListNode in_context
    ListNode in_plugin

    # Under the engine's lock
    PostingOrder posted
    Group group
    uint64_t bursts         # how often a request was posted while no other was unfinished

cdef enum:
    CLOSED_COMM
    LISTEN_COMM
    CONNECTING_COMM         # a sendComm that connect has not returned yet
    SEND_COMM
    RECV_COMM
    ANY_COMM                # only for comm_validate

cdef enum:
    REQUEST_FREE
    REQUEST_PENDING
    REQUEST_FLUSHING
    REQUEST_DONE
    REQUEST_FAILED

cdef struct NetRequest:
    # What isend, irecv and iflush return. It outlives the core's request and keeps a copy of the
    # sizes, so that `test` can report a finished request without taking a lock.
    int64_t state           # atomic; while it is REQUEST_PENDING, the engine writes the rest
    Comm* comm
    NetRequest* next        # in Comm.requests
    Request* core_request   # while pending or failed; NULL if the flow had ended before the call
    uint64_t flush_ticket   # from mr_flush
    ncclResult_t result     # why it failed, in case NCCL tests it again
    int n                   # the number of buffers
    int sizes[GROUP_MAX]

cdef struct Mhandle:
    # What regMr returns. Requests are tagged with it, so that deregMr can stop those that remain.
    Comm* comm
    MrEntry* mr             # NULL if the memory is empty, or the wire needs no registration
    bint on_gpu
    ListNode in_comm

cdef struct Comm:
    uint64_t id             # in the pool
    int64_t forks           # the process's count of forks when this was made
    int kind                # is read after a close, so it lies past the 16 bytes that the pool uses
    EngineRef* ref
    ListNode in_context
    Handle handle           # the listener's, while connecting

    # Under the engine's lock
    Listener* listener
    Flow* flow
    NetRequest* requests    # a circular list, entered at the last one used; it never shrinks
    int request_count
    uint64_t burst          # EngineRef.bursts when it last posted a receive
    List mhandles

# Makes a comm on a device, and starts its engine if need be. Logs any failure. `config` is an
# ncclNetCommConfig_t or NULL, and counts only without a context.
cdef extern ncclResult_t comm_open(
    Context* context, int dev, const void* config, int kind, Comm** comm) noexcept nogil
# Makes a recvComm on a listener's engine. Returns NULL if memory is short.
cdef extern Comm* comm_open_accepted(const Comm* listen_comm) noexcept nogil
# The comm with this id, if it is still connecting to this handle for this context. Any id is safe.
cdef extern Comm* comm_find_connecting(
    uint64_t comm_id, const Context* context, const void* handle) noexcept nogil
# Makes a flow the comm's own. The engine must be locked.
cdef extern void comm_adopt_flow(Comm* comm, Flow* flow) noexcept nogil
# Frees a comm with its requests and mhandles. If that stops an engine, it can take a second.
cdef extern void comm_close(Comm* comm) noexcept nogil
# Whether the comm was made before a fork, in the parent. The child has no engine behind it.
cdef extern bint comm_inherited(const Comm* comm) noexcept nogil
# Logs and returns an error unless the comm is open, of this kind, and this process's own. `call`
# names NCCL's call for the log.
cdef extern ncclResult_t comm_validate(const Comm* comm, int kind, const char* call) noexcept nogil
# Frees an mhandle that no request uses any more. The engine must be unlocked.
cdef extern void mhandle_free(Mhandle* mhandle) noexcept nogil
