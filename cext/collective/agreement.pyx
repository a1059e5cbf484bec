# How ranks find out that they made different calls.
#
# Each sends its signature to the next. If any two differ then two neighbours do, and the failure
# spreads from there. That is enough where every result needs data from every rank, since the data
# of ranks that disagree never meets.
#
# The other calls go on in rounds, beside their data: in round k a rank tells the one 2**k ahead,
# once it has heard from the one 2**(k - 1) behind. So none finishes unless all agree. A rank with
# plain bytes takes on the first element type that it hears of, and passes that on.

from libc.stdint cimport intptr_t
from libc.string cimport memset

from cext.base.fault cimport OK, Fault
from cext.collective.call cimport call_collect, call_count_finished, call_post
from cext.collective.comm cimport TAG_SIGNATURE, Call, Comm, comm_abort, comm_ahead
from cext.collective.signature cimport (
    CALL_REDUCE, Element, Signature, signature_bytes, signature_compare)
from cext.core.api cimport Buffer, Core, Request
from cext.core.packet cimport PRIORITY_DEFAULT


cdef void sent(Core* core, Request* request) noexcept nogil:
    cdef Call* run = <Call*>request.context
    if call_collect(core, run, <intptr_t>request.buffer.context, request):
        call_count_finished(core, run)


cdef void received(Core* core, Request* request) noexcept nogil:
    cdef Call* run = <Call*>request.context
    cdef Comm* comm = run.comm
    cdef int peer = <intptr_t>request.buffer.context
    cdef Fault fault
    if not call_collect(core, run, peer, request):
        return
    if signature_compare(&run.ours, comm.rank, &run.theirs, peer, &fault) != OK:
        fault.detail = peer
        comm_abort(core, comm, &fault)
        return
    if run.ours.element.digest == 0:
        run.ours.element = run.theirs.element
    run.distance *= 2
    if run.ours.call < CALL_REDUCE or run.distance >= comm.size or start_round(core, run):
        call_count_finished(core, run)


cdef bint post_signature(Core* core, Call* run, bint sending) noexcept nogil:
    cdef int peer = comm_ahead(run.comm, run.distance if sending else -run.distance)
    cdef Buffer buffer
    memset(&buffer, 0, sizeof(buffer))
    buffer.data = <char*>(&run.ours if sending else &run.theirs)
    buffer.length = signature_bytes(&run.ours) if sending else sizeof(Signature)
    # Calls start their first rounds in order, but may reach later ones in any.
    buffer.tag = TAG_SIGNATURE if run.distance == 1 else run.tag - 2
    buffer.priority = PRIORITY_DEFAULT - 1
    buffer.context = <void*><intptr_t>peer
    run.unfinished += 1
    return call_post(core, run, peer, sending, &buffer, sent if sending else received, run) != NULL


cdef bint start_round(Core* core, Call* run) noexcept nogil:
    memset(&run.theirs.element, 0, sizeof(Element))
    return post_signature(core, run, False) and post_signature(core, run, True)


cdef public bint agreement_start(Core* core, Call* run) noexcept nogil:
    run.distance = 1
    return run.comm.size == 1 or start_round(core, run)
