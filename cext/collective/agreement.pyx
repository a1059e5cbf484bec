from libc.stdint cimport intptr_t, uint32_t, uint64_t
from libc.string cimport memset

from cext.base.fault cimport OK, Fault
from cext.collective.call cimport call_collect, call_post, comm_abort
from cext.collective.call_steps cimport call_count_finished
from cext.collective.comm_state cimport TAG_SIGNATURE, TAG_STRIDE, Comm, comm_rank_ahead
from cext.collective.signature cimport (
    COLLECTIVE_ALL_GATHER, COLLECTIVE_REDUCE, Element, Signature, signature_bytes,
    signature_compare)
from cext.core.api cimport Buffer, Request
from cext.core.packet cimport PRIORITY_DEFAULT


cdef void on_sent(Core* core, Request* request) noexcept nogil:
    cdef Call* call = <Call*>request.context
    if call_collect(core, call, <intptr_t>request.buffer.context, request):
        call_count_finished(core, call)


cdef void on_received(Core* core, Request* request) noexcept nogil:
    cdef Call* call = <Call*>request.context
    cdef Comm* comm = call.comm
    cdef int peer = <intptr_t>request.buffer.context
    cdef Fault fault
    if not call_collect(core, call, peer, request):
        return
    if signature_compare(&call.ours, comm.rank, &call.theirs, peer, &fault) != OK:
        fault.detail = peer
        comm_abort(core, comm, &fault)
        return
    if call.ours.element.digest == 0:
        call.ours.element = call.theirs.element
    call.distance *= 2
    if continue_rounds(core, call):
        call_count_finished(core, call)


cdef bint post_signature(Core* core, Call* call, bint sending) noexcept nogil:
    cdef int peer = comm_rank_ahead(call.comm, call.distance if sending else -call.distance)
    cdef Buffer buffer
    memset(&buffer, 0, sizeof(buffer))
    buffer.data = <char*>(&call.ours if sending else &call.theirs)
    buffer.length = signature_bytes(&call.ours) if sending else sizeof(Signature)
    # Calls start their first rounds in order, so those share a tag. They may reach later rounds in
    # any order, so each uses the tag below that of its own data.
    buffer.tag = TAG_SIGNATURE if call.distance == 1 else call.tag - TAG_STRIDE
    buffer.priority = PRIORITY_DEFAULT - 1      # ahead of the call's data
    buffer.to_host = True
    buffer.context = <void*><intptr_t>peer
    call.unfinished += 1
    return call_post(
        core, call, peer, sending, &buffer, on_sent if sending else on_received, call) != NULL


cdef bint start_round(Core* core, Call* call) noexcept nogil:
    memset(&call.theirs.element, 0, sizeof(Element))
    return post_signature(core, call, False) and post_signature(core, call, True)


cdef bint continue_rounds(Core* core, Call* call) noexcept nogil:
    return (
        call.ours.collective < COLLECTIVE_REDUCE or call.on_notes_differ != NULL
        or call.distance >= call.comm.size or start_round(core, call))


cdef bint on_notes_differ(Core* core, Call* call) noexcept nogil:
    # If the first round is not over yet, it leads to the next by itself.
    call.on_notes_differ = NULL
    return call.distance == 1 or continue_rounds(core, call)


cdef public bint agreement_start(Core* core, Call* call) noexcept nogil:
    cdef uint64_t digest = call.ours.element.digest
    if call.ours.collective >= COLLECTIVE_ALL_GATHER and call.program.sends_to_all:
        call.note = <uint32_t>digest | (digest != 0)
        call.on_notes_differ = on_notes_differ
    call.distance = 1
    return call.comm.size == 1 or start_round(core, call)
