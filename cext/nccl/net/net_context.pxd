# What the plugin holds for NCCL, and for how long.
#
# A context is one communicator's use of the plugin, from init to finalize. Tables before v11 have
# neither, and pass NULL. A port is a context's hold on one engine. It lasts as long as the context,
# or without one as long as its comms, so that no thread or descriptor outlives its last user.
#
# One mutex guards contexts, ports and the pool of comms. It is taken before an engine's lock, and
# never on the data path.

from libc.stdint cimport int64_t, uint64_t

from cext.base.list cimport List, ListNode
from cext.core.api cimport GROUP_MAX, Flow, Listener, Request
from cext.core.packet cimport Handle
from cext.engine.engine cimport Engine
from cext.engine.mr_cache cimport MrEntry
from cext.nccl.net.net_devices cimport Nic
from cext.nccl.net.posting_order cimport Lineup

cdef struct Context:
    int traffic_class       # the communicator's, or NCCL_UNDEFINED
    int64_t forks           # as in Comm
    int64_t staggered       # atomic; the setting is on, and NCCL last announced a ring or a tree
    List comms
    List ports

cdef struct Port:
    Context* context
    const Nic* nic
    int traffic_class
    Engine* engine
    Lineup lineup           # under the engine's lock
    int comms
    ListNode link               # in its context's list
    ListNode everywhere         # in the list of all ports

cdef enum:
    ROLE_CLOSED
    ROLE_LISTENING
    ROLE_CONNECTING         # NCCL has not been given it yet
    ROLE_SENDING
    ROLE_RECEIVING

cdef enum:
    SLOT_FREE
    SLOT_PENDING
    SLOT_FLUSHING
    SLOT_DONE
    SLOT_FAILED

cdef struct Slot:
    # A request as NCCL sees it. It outlives the core's, so that `test` can finish without a lock.
    int64_t state           # atomic; the engine writes the rest while it is SLOT_PENDING
    Comm* comm
    Slot* next              # in the comm's ring
    Request* request        # while pending or failed; NULL if the flow had already ended
    uint64_t ticket         # the wire's, while flushing
    int result              # of its last failure, in case it is tested again
    int count
    int sizes[GROUP_MAX]

cdef struct Region:
    # One regMr. It names the requests that its deregMr stops.
    Comm* comm
    MrEntry* pin                # NULL if it is empty, or the wire needs no registration
    bint on_gpu
    ListNode link

cdef struct Comm:
    uint64_t id
    int64_t forks           # that had led to the process which made it
    int role                # outlives a close, so it lies past what the pool overwrites
    Port* port
    ListNode link               # in its context's list
    Handle handle           # while connecting

    # Under the engine's lock
    Listener* listener
    Flow* flow
    Slot* slots             # the latest used of a ring, which grows to the most ever outstanding
    int slot_count
    List regions

# Makes a comm on a device, starting its engine if need be. Returns NCCL's result, having warned.
cdef extern int comm_open(
    Context* context, int device, int traffic_class, int role, Comm** comm) noexcept nogil
# Another comm on the same port; NULL if memory is short.
cdef extern Comm* comm_beside(const Comm* sibling, int role) noexcept nogil
# The comm with this id, if it is still connecting to this handle for this context. Any id is safe.
cdef extern Comm* comm_connecting(
    uint64_t comm_id, const Context* context, const void* handle) noexcept nogil
# Drops its requests and registrations. Letting go of an engine can linger for a second.
cdef extern void comm_close(Comm* comm) noexcept nogil
# True in a forked child, where a parent's comm has no engine behind it.
cdef extern bint comm_inherited(const Comm* comm) noexcept nogil
# NCCL_SUCCESS if `call` may use the comm in this role, or with ROLE_CLOSED in any. Otherwise warns.
cdef extern int comm_check(const Comm* comm, int role, const char* call) noexcept nogil
