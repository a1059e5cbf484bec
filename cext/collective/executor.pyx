from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from cext.collective.kernels cimport OP_AVG, kernels_for
from cext.collective.program cimport (
    ACTION_COPY, ACTION_RECEIVE, ACTION_REDUCE_LAST, ACTION_SEND, AREA_INPUT, AREA_OUTPUT,
    AREA_SCRATCH, Program, Step)
from cext.collective.signature cimport (
    CALL_REFUSED, SIGNATURE_TAG, Signature, signature_compare, signature_tag)
from cext.core.api cimport (
    core_abort, core_close, core_explain, core_recv, core_release, core_send)
from cext.core.fault cimport (
    E_ABORTED, E_CANCELLED, E_CLOSED, E_MEMORY, E_MISMATCH, E_PEER_FAILED, E_PROTOCOL, E_USAGE, OK,
    Fault, fault_set)
from cext.core.state cimport Buffer, Core, Flow, Notify, Request
from cext.core.turns cimport PRIORITY_DEFAULT

cdef enum:
    # Steps of one queue in flight: enough to cover a long, fast link, and few to match against.
    FLYING_MAX = 16
    # An abort's detail is the rank to blame, with this bit if ranks disagreed.
    DETAIL_MISMATCH = 1 << 30


# ---- Ending

cdef void run_end(Run* run) noexcept nogil:
    cdef Run** place = &run.team.runs
    while place[0] != run:
        place = &place[0].next
    place[0] = run.next
    run.done = True
    if run.detached:
        free(run)


cdef void drop_flow(Core* core, Flow** flow, const Fault* abort) noexcept nogil:
    cdef int64_t detail
    if flow[0] == NULL:
        return
    if abort != NULL:
        detail = abort.detail | (DETAIL_MISMATCH if abort.code == E_MISMATCH else 0)
        core_abort(core, flow[0], detail, abort.text)
    core_close(core, flow[0], True)
    flow[0] = NULL


cdef void team_end(Core* core, Team* team, const Fault* abort) noexcept nogil:
    cdef int peer
    for peer in range(team.size):
        drop_flow(core, &team.outgoing[peer], abort)
        drop_flow(core, &team.incoming[peer], abort)
    while team.runs != NULL:
        team.runs.failed = True
        run_end(team.runs)


cdef public void team_abort(Core* core, Team* team, const Fault* fault) noexcept nogil:
    if team.fault.code == OK:
        team.fault = fault[0]
        team_end(core, team, fault)


cdef public void team_close(Core* core, Team* team) noexcept nogil:
    if team.fault.code == OK:
        fault_set(&team.fault, E_CANCELLED, "the communicator is closed")
        team_end(core, team, NULL)


cdef void team_blame(Core* core, Team* team, int peer, const Fault* cause) noexcept nogil:
    # Fails the team because of what happened on a flow with `peer`.
    cdef Fault fault
    if cause.code == E_ABORTED:
        fault = cause[0]
        fault.detail = cause.detail & (DETAIL_MISMATCH - 1)
        if cause.detail & DETAIL_MISMATCH:
            fault.code = E_MISMATCH
    elif cause.code == E_CLOSED:
        fault_set(
            &fault, E_CLOSED, "rank %d closed its communicator or exited while rank %d needed it",
            peer, team.rank)
        fault.detail = peer
    elif cause.code == E_PEER_FAILED or cause.code == E_PROTOCOL:
        fault_set(
            &fault, cause.code, "rank %d failed, as seen from rank %d: %s",
            peer, team.rank, cause.text)
        fault.detail = peer
    else:
        fault_set(&fault, cause.code, "rank %d failed: %s", team.rank, cause.text)
        fault.detail = team.rank
    team_abort(core, team, &fault)


# ---- Requests. A function that returns False has failed the team, and the run may be gone.

cdef bint post(
    Core* core, Team* team, int peer, bint sending, const Buffer* buffer, Notify notify,
) noexcept nogil:
    cdef Flow* flow = team.outgoing[peer] if sending else team.incoming[peer]
    cdef Request* request
    cdef Fault fault
    cdef int code
    if flow == NULL:
        code = fault_set(&fault, E_USAGE, "its plan needs a flow with rank %d that it lacks", peer)
    elif sending:
        code = core_send(core, flow, buffer, &request, &fault)
    else:
        code = core_recv(core, flow, buffer, 1, &request, &fault)
    if code != OK:
        team_blame(core, team, peer, &fault)
        return False
    request.notify = notify
    request.context = buffer.context
    return True


cdef bint collect(Core* core, Team* team, int peer, Request* request) noexcept nogil:
    cdef Fault fault
    cdef int code = OK
    if request.status != OK:
        code = core_explain(request, &fault)
    elif request.size != request.buffer.length:
        code = fault_set(&fault, E_PROTOCOL, "it sent a message that is not in the plan")
    core_release(core, request)
    if code != OK:
        team_blame(core, team, peer, &fault)
    return code == OK


# ---- Steps

cdef void reduce_in_place(
    const Buffer* buffer, uint64_t offset, const char* source, size_t length,
) noexcept nogil:
    # Reduces straight from the packet, so the incoming data is never stored.
    cdef Task* task = <Task*>buffer.context
    cdef Run* run = task.run
    cdef const Step* step = &run.program.steps[task - run.tasks]
    cdef size_t count = length // run.kernels.itemsize
    cdef char* target = buffer.data + offset
    run.kernels.combine[run.ours.op](
        target, run.areas[step.source] + step.offset + offset, source, count)
    if step.action == ACTION_REDUCE_LAST and run.ours.op == OP_AVG:
        run.kernels.divide(target, count, run.team.size)


cdef bint is_ready(const Run* run, const Step* step) noexcept nogil:
    cdef uint32_t i
    for i in range(step.after_first, step.after_stop):
        if not run.tasks[run.program.after[i]].finished:
            return False
    return True


cdef void copy_step(Run* run, uint32_t index) noexcept nogil:
    cdef const Step* step = &run.program.steps[index]
    if step.length and run.areas[step.target] != run.areas[step.source]:
        memcpy(
            run.areas[step.target] + step.offset, run.areas[step.source] + step.offset, step.length)
    run.tasks[index].finished = True
    run.unfinished -= 1


cdef bint post_step(Core* core, Run* run, uint32_t index) noexcept nogil:
    cdef const Step* step = &run.program.steps[index]
    cdef bint sending = step.action == ACTION_SEND
    cdef Buffer buffer
    memset(&buffer, 0, sizeof(buffer))
    if step.length:
        buffer.data = run.areas[step.source if sending else step.target] + step.offset
        if not sending and step.action != ACTION_RECEIVE:
            buffer.place = reduce_in_place
    buffer.length = step.length
    buffer.tag = run.tag
    buffer.priority = step.priority
    buffer.context = &run.tasks[index]
    run.tasks[index].run = run
    run.cursors[step.queue].flying += 1
    return post(core, run.team, step.peer, sending, &buffer, step_done)


cdef bint start_ready_steps(Core* core, Run* run) noexcept nogil:
    cdef const Program* program = run.program
    cdef Cursor* cursor
    cdef uint32_t index
    cdef uint32_t queue = 0
    while queue < program.queue_count:
        cursor = &run.cursors[queue]
        index = cursor.step
        if (index == program.step_count or cursor.flying == FLYING_MAX
                or not is_ready(run, &program.steps[index])):
            queue += 1
            continue
        cursor.step = program.steps[index].next
        if program.steps[index].action == ACTION_COPY:
            copy_step(run, index)
            queue = 0
        elif not post_step(core, run, index):
            return False
    return True


cdef void step_done(Core* core, Request* request) noexcept nogil:
    cdef Task* task = <Task*>request.context
    cdef Run* run = task.run
    cdef const Step* step = &run.program.steps[task - run.tasks]
    if collect(core, run.team, step.peer, request):
        task.finished = True
        run.cursors[step.queue].flying -= 1
        if start_ready_steps(core, run):
            count_finished(run)


cdef void count_finished(Run* run) noexcept nogil:
    run.unfinished -= 1
    if run.unfinished == 0:
        run_end(run)


# ---- Signatures

cdef inline int neighbour(const Team* team, bint following) noexcept nogil:
    return (team.rank + (1 if following else team.size - 1)) % team.size


cdef void signature_sent(Core* core, Request* request) noexcept nogil:
    cdef Run* run = <Run*>request.context
    if collect(core, run.team, neighbour(run.team, True), request):
        count_finished(run)


cdef void signature_received(Core* core, Request* request) noexcept nogil:
    cdef Run* run = <Run*>request.context
    cdef Team* team = run.team
    cdef int peer = neighbour(team, False)
    cdef Fault fault
    if not collect(core, team, peer, request):
        return
    if signature_compare(&run.ours, team.rank, &run.theirs, peer, &fault) == OK:
        count_finished(run)
    else:
        fault.detail = peer
        team_abort(core, team, &fault)


cdef bint post_signature(Core* core, Run* run, bint sending) noexcept nogil:
    cdef Buffer buffer
    memset(&buffer, 0, sizeof(buffer))
    buffer.data = <char*>(&run.ours if sending else &run.theirs)
    buffer.length = sizeof(Signature)
    buffer.tag = SIGNATURE_TAG
    buffer.priority = PRIORITY_DEFAULT
    buffer.context = run
    run.unfinished += 1
    return post(
        core, run.team, neighbour(run.team, sending), sending, &buffer,
        signature_sent if sending else signature_received)


# ---- Starting

cdef Run* run_create(const Program* program) noexcept nogil:
    cdef uint32_t steps = program.step_count if program != NULL else 0
    cdef uint32_t queues = program.queue_count if program != NULL else 0
    cdef size_t size = sizeof(Run) + steps * sizeof(Task) + queues * sizeof(Cursor)
    cdef Run* run = <Run*>malloc(size + (program.scratch_bytes if program != NULL else 0))
    cdef uint32_t queue
    if run == NULL:
        return NULL
    memset(run, 0, size)
    run.program = program
    run.unfinished = steps
    run.tasks = <Task*>(run + 1)
    run.cursors = <Cursor*>(run.tasks + steps)
    run.areas[AREA_SCRATCH] = <char*>run + size
    for queue in range(queues):
        run.cursors[queue].step = program.heads[queue]
    return run


cdef public Run* team_start(
    Core* core, Team* team, const Signature* signature, const Program* program,
    const char* input, char* output,
) noexcept nogil:
    cdef Fault fault
    if team.fault.code != OK:
        return NULL
    cdef Run* run = run_create(program)
    if run == NULL:
        fault_set(&fault, E_MEMORY, "no memory to start a collective")
        team_blame(core, team, team.rank, &fault)
        return NULL
    run.team = team
    run.next = team.runs
    team.runs = run
    run.ours = signature[0]
    run.ours.number = team.started
    team.started += 1
    run.tag = signature_tag(&run.ours)
    run.kernels = kernels_for(signature.type, False)
    run.areas[AREA_INPUT] = <char*>input
    run.areas[AREA_OUTPUT] = output

    if team.size > 1 and not (post_signature(core, run, False) and post_signature(core, run, True)):
        return run
    if (program == NULL or start_ready_steps(core, run)) and run.unfinished == 0:
        run_end(run)
    return run


cdef public void team_refuse(Core* core, Team* team) noexcept nogil:
    cdef Signature signature
    memset(&signature, 0, sizeof(signature))
    signature.call = CALL_REFUSED
    cdef Run* run = team_start(core, team, &signature, NULL, NULL, NULL)
    if run == NULL or run.done:
        free(run)
    else:
        run.detached = True
