# Creating and ending calls, posting their requests, and failing them all with their communicator.
#
# A communicator that fails aborts all its flows. That fails the communicators at their other ends,
# whether they are busy or idle, so the first cause reaches every rank.

from cext.base.fault cimport Fault
from cext.collective.comm_state cimport Call, Comm
from cext.collective.program cimport Program
from cext.core.api cimport Buffer, Core, Flow, Request

# Appends a new call to one of Comm.call_queues. `extra` bytes follow it in its allocation.
cdef extern Call* call_create(
    Core* core, Comm* comm, const Program* program, int queue, size_t extra) noexcept nogil
# Marks a call done, and hands it to its owner or frees it.
cdef extern void call_end(Core* core, Call* call) noexcept nogil
# Posts a send or a receive. `buffer.priority` is the plan's, and is shifted by the call's priority.
cdef extern Request* call_post(
    Core* core, Call* call, int peer, bint sending, Buffer* buffer,
    void (*notify)(Core*, Request*) noexcept nogil, void* context,
) noexcept nogil
# Releases a done request, and records its size and capacity in the call.
cdef extern bint call_collect(Core* core, Call* call, int peer, Request* request) noexcept nogil

# Fails the communicator here and at every other rank, with this fault. Only the first one counts.
cdef extern void comm_abort(Core* core, Comm* comm, const Fault* fault) noexcept nogil
# Aborts the communicator because of a fault on a flow with `peer`, which may be this rank. The
# communicator's fault then names the rank that caused it.
cdef extern void comm_fail(Core* core, Comm* comm, int peer, const Fault* cause) noexcept nogil
cdef extern void comm_fail_out_of_memory(Core* core, Comm* comm) noexcept nogil
# Ends every call as failed.
cdef extern void comm_fail_calls(Core* core, Comm* comm) noexcept nogil
# Passes the communicator's fault on through a flow, and releases the flow's requests.
cdef extern void comm_abort_flow(Core* core, const Comm* comm, Flow* flow) noexcept nogil
