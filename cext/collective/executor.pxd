# Runs programs. Each finished request starts the steps that it unblocks, from within the engine's
# pass, so a collective needs no thread of its own and never returns to its caller half way.
# A long step within the rank is done a slice in each pass, so that the engine stays free.
#
# Call everything here with the engine locked.

from libc.stdint cimport uint32_t, uint64_t

from cext.collective.comm cimport Call, Comm
from cext.collective.placement cimport Placement
from cext.collective.program cimport Program
from cext.collective.signature cimport Signature
from cext.core.api cimport Buffer, Core, Request

# Queues the comm's next collective and sets its number. The caller frees the run once it is done.
# Returns NULL if the comm has failed. `program`, the memory and `placement`, which may be NULL,
# must outlive the run.
cdef extern Call* comm_start(
    Core* core, Comm* comm, const Signature* signature, const Program* program,
    const char* input, char* output, const Placement* placement,
) noexcept nogil
# The same for one message, which waits for no other run. Its program has one step, and the memory
# is the input of a send or the output of a receive. `tag` is below 2**62.
cdef extern Call* comm_message(
    Core* core, Comm* comm, int peer, bint sending, uint64_t tag, char* data, uint64_t length,
    const Placement* placement,
) noexcept nogil
# Counts a call that this rank refused. The comm carries on if every rank refused it, else it fails.
cdef extern void comm_refuse(Core* core, Comm* comm) noexcept nogil
# Starts the steps of collectives that waited for flows, or for the next pass.
cdef extern void comm_resume(Core* core, Comm* comm) noexcept nogil

# For a delegate, while the run is not done.

# Posts the message of a started step from or to `buffer`, and sets its tag and priority. The
# request lasts until `moved`, or the run's end; it is NULL if either has come already.
cdef extern Request* call_post_step(
    Core* core, Call* run, uint32_t index, Buffer* buffer) noexcept nogil
# Once the step's message has moved, if it has one, and its result is in place.
cdef extern void call_finish_step(Core* core, Call* run, uint32_t index) noexcept nogil
