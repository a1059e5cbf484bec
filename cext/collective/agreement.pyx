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

from cext.collective.run cimport run_collect, run_count_finished, run_post
from cext.collective.signature cimport (
    CALL_REDUCE, Element, Signature, signature_bytes, signature_compare)
from cext.collective.team cimport TAG_SIGNATURE, Run, Team, team_abort, team_ahead
from cext.core.fault cimport OK, Fault
from cext.core.state cimport Buffer, Core, Request
from cext.core.turns cimport PRIORITY_DEFAULT


cdef void sent(Core* core, Request* request) noexcept nogil:
    cdef Run* run = <Run*>request.context
    if run_collect(core, run, <intptr_t>request.buffer.context, request):
        run_count_finished(core, run)


cdef void received(Core* core, Request* request) noexcept nogil:
    cdef Run* run = <Run*>request.context
    cdef Team* team = run.team
    cdef int peer = <intptr_t>request.buffer.context
    cdef Fault fault
    if not run_collect(core, run, peer, request):
        return
    if signature_compare(&run.ours, team.rank, &run.theirs, peer, &fault) != OK:
        fault.detail = peer
        team_abort(core, team, &fault)
        return
    if run.ours.element.digest == 0:
        run.ours.element = run.theirs.element
    run.distance *= 2
    if run.ours.call < CALL_REDUCE or run.distance >= team.size or start_round(core, run):
        run_count_finished(core, run)


cdef bint post_signature(Core* core, Run* run, bint sending) noexcept nogil:
    cdef int peer = team_ahead(run.team, run.distance if sending else -run.distance)
    cdef Buffer buffer
    memset(&buffer, 0, sizeof(buffer))
    buffer.data = <char*>(&run.ours if sending else &run.theirs)
    buffer.length = signature_bytes(&run.ours) if sending else sizeof(Signature)
    # Calls start their first rounds in order, but may reach later ones in any.
    buffer.tag = TAG_SIGNATURE if run.distance == 1 else run.tag - 2
    buffer.priority = PRIORITY_DEFAULT - 1
    buffer.context = <void*><intptr_t>peer
    run.unfinished += 1
    return run_post(core, run, peer, sending, &buffer, sent if sending else received, run) != NULL


cdef bint start_round(Core* core, Run* run) noexcept nogil:
    memset(&run.theirs.element, 0, sizeof(Element))
    return post_signature(core, run, False) and post_signature(core, run, True)


cdef public bint agreement_start(Core* core, Run* run) noexcept nogil:
    run.distance = 1
    return run.team.size == 1 or start_round(core, run)
