# The life of a request, common to sends and receives.

from cext.base.fault cimport Fault
from cext.core.state cimport STAGE_FINISHED, Buffer, Core, Flow, Request

# Checks the buffers and makes a group of unmatched requests, not yet in any stage's list.
cdef extern int request_create(
    Core* core, Flow* flow, const Buffer* buffers, int count, Request** leader, Fault* fault,
) noexcept nogil
# Lists a new request as unmatched.
cdef extern void request_await_match(Request* request) noexcept nogil
# Moves a request to the list for a later stage.
cdef extern void request_move(Request* request, int stage) noexcept nogil
# For a matched send that has no more chunks to cut, for now or for good, or has some again.
cdef extern void request_set_starving(Request* request, bint starving) noexcept nogil
cdef extern void request_finish(Core* core, Request* request, int outcome) noexcept nogil
# After an exposure (piping.pxd) may have ended: makes the requests done that only waited for it.
cdef extern void requests_end_exposure(Core* core) noexcept nogil


cdef inline bint request_is_live(const Request* request) noexcept nogil:
    return request.stage != STAGE_FINISHED
