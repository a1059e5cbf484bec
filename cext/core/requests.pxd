# The life of a request, common to sends and receives.

from cext.core.fault cimport Fault
from cext.core.state cimport STAGE_FINISHED, Buffer, Core, Flow, Request

# Checks the buffers and makes a group of unmatched requests, not yet in any stage's list.
cdef extern int request_create(
    Core* core, Flow* flow, const Buffer* buffers, int count, Request** leader, Fault* fault,
) noexcept nogil
# Moves a request to the list for a stage. Set `has_end` through request_cut_whole instead.
cdef extern void request_move(Request* request, int stage) noexcept nogil
cdef extern void request_cut_whole(Request* request) noexcept nogil
cdef extern void request_finish(Core* core, Request* request, int outcome) noexcept nogil


cdef inline bint request_is_live(const Request* request) noexcept nogil:
    return request.stage != STAGE_FINISHED
