# Taking a request back without ending its flow. Its memory comes back without the peer's help.

from libc.string cimport memcpy

from cext.base.fault cimport E_CANCELLED
from cext.core.frames cimport frames_append_id
from cext.core.packet cimport FRAME_WITHDRAW
from cext.core.requests cimport request_finish
from cext.core.state cimport STAGE_UNMATCHED, Core, Place, Request


cdef inline bint core_withdraw_send(Core* core, Request* request) noexcept nogil:
    # Ends a send with E_CANCELLED, if the peer knows nothing of it yet.
    if request.stage != STAGE_UNMATCHED or request.eager:
        return False
    request_finish(core, request, E_CANCELLED)
    return True


cdef inline void core_withdraw_post(Core* core, Request* request) noexcept nogil:
    # Asks the sender to forget a receive of one buffer, which then ends with E_CANCELLED. If the
    # sender has already matched it, it gets its message as usual.
    if request.stage == STAGE_UNMATCHED and not request.withdrawing:
        request.withdrawing = True
        frames_append_id(
            core, request.flow.peer, FRAME_WITHDRAW, request.flow.remote_id, request.id)


# These two let an unfinished request of one plain buffer carry on without that buffer.

cdef inline void core_move_send(Request* request, char* data) noexcept nogil:
    if request.buffer.length != 0:
        memcpy(data, request.buffer.data, request.buffer.length)
    request.buffer.data = data


cdef inline void core_move_receive(Request* request, Place place, void* context) noexcept nogil:
    # `place` first gets whatever has arrived, with the gaps between.
    request.buffer.place = place
    request.buffer.context = context
    if request.progress != 0:
        place(
            &request.buffer, 0, request.buffer.data,
            request.size if request.has_end else request.buffer.length)
    request.buffer.data = NULL
