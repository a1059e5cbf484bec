# Taking a request's memory back without ending its flow, and without the peer's help.

from libc.string cimport memcpy

from cext.core.fault cimport E_CANCELLED
from cext.core.packet cimport MEMORY_PLAIN
from cext.core.requests cimport request_finish
from cext.core.state cimport STAGE_UNMATCHED, Core, Request


cdef inline bint core_withdraw(Core* core, Request* request) noexcept nogil:
    # Ends a send of which the peer knows nothing yet. core_explain has no text for it.
    if not request.flow.sending or request.stage != STAGE_UNMATCHED or request.eager:
        return False
    request_finish(core, request, E_CANCELLED)
    return True


cdef inline bint core_move(Request* request, char* data) noexcept nogil:
    # Lets an unfinished request carry on in other memory of the same length. That is impossible
    # for a group, and once a NIC has been told the address.
    if request.buffer.memory != MEMORY_PLAIN or request.next_in_group != NULL:
        return False
    if request.buffer.length != 0 and (request.flow.sending or request.progress != 0):
        memcpy(data, request.buffer.data, request.buffer.length)
    request.buffer.data = data
    return True
