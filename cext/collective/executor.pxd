# Starts a communicator's calls: collectives, which wait in the queue of their priority, and
# messages between two ranks, which wait for no collective. call_steps.pxd then runs their steps.
#
# Call everything here with the engine locked.

from libc.stdint cimport uint32_t, uint64_t

from cext.collective.comm_state cimport Call, CallMemory, Comm
from cext.collective.program cimport Program
from cext.collective.signature cimport Signature
from cext.core.api cimport Buffer, Core, Request

# Queues the next collective and gives it its number. The caller frees the call once it is done.
# Returns NULL if the communicator has failed. `program`, the arrays and `memory`, which may be
# NULL, must outlive the call.
cdef extern Call* comm_start(
    Core* core, Comm* comm, const Signature* signature, const Program* program,
    const char* input, char* output, const CallMemory* memory,
) noexcept nogil
# Starts a send or a receive, on the same terms as comm_start. Its program has one step, and `data`
# is the input of a send or the output of a receive. `tag` is below 2**62.
cdef extern Call* comm_message(
    Core* core, Comm* comm, int peer, bint sending, uint64_t tag, char* data, uint64_t length,
    const CallMemory* memory,
) noexcept nogil
# Counts a collective whose arguments this rank refused. The communicator fails unless every rank
# refused it too.
cdef extern void comm_refuse(Core* core, Comm* comm) noexcept nogil
# Starts the steps of collectives that waited for flows, or for the next pass.
cdef extern void comm_resume_collectives(Core* core, Comm* comm) noexcept nogil
# Starts the messages that waited for a flow with this peer, which has connected or left.
cdef extern void comm_resume_messages(Core* core, Comm* comm, int peer) noexcept nogil
# Posts a step's message for the GPU's progress thread, and starts any message that waited for this
# one. The call must not be done. Returns the request, which lasts until GpuHooks.on_message_done
# or the end of the call, or NULL if either has come already.
cdef extern Request* call_post_gpu_step(
    Core* core, Call* call, uint32_t index, Buffer* buffer) noexcept nogil
