# Runs the steps of a call's program. Each finished request starts the steps that it unblocks, from
# within the engine's pass, so a collective needs no thread of its own. A long local step, or the
# filling of a deep queue, is spread over several passes, so that it does not keep the engine from
# the network.

from libc.stdint cimport uint32_t

from cext.collective.comm_state cimport Call
from cext.core.api cimport Buffer, Core, Request

# Gives the first collective of a queue its working memory, and starts its first steps.
cdef extern bint call_begin(Core* core, Call* call) noexcept nogil
# Starts every step that may start.
cdef extern bint call_advance(Core* core, Call* call) noexcept nogil
# Takes one from Call.unfinished. At 0 the call ends, and the next collective of its queue begins.
cdef extern void call_count_finished(Core* core, Call* call) noexcept nogil
# Posts the message of a started step from or to `buffer`, and sets its tag and priority.
cdef extern Request* call_post_step(
    Core* core, Call* call, uint32_t index, Buffer* buffer) noexcept nogil
# Reports that a step's message, if it has one, is done and that its result is in place.
cdef extern void call_finish_step(Core* core, Call* call, uint32_t index) noexcept nogil
