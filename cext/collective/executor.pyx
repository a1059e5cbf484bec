from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from cext.collective.kernels cimport OP_AVG, OP_SUM, Kernels, kernels_for
from cext.collective.placement cimport Delegate, Reach
from cext.collective.program cimport (
    ACTION_COPY, ACTION_NARROW, ACTION_RECEIVE, ACTION_SEND, ACTION_WIDEN, AREA_INPUT, AREA_OUTPUT,
    AREA_SCRATCH, Step)
from cext.collective.signature cimport (
    CALL_REFUSED, URGENCY_HIGH, URGENCY_LOW, call_name, signature_compare, signature_tag)
from cext.collective.team cimport (
    LANE_MESSAGES, LANES, TAG_MESSAGES, TAG_SIGNATURE, Cursor, Task, run_end, team_abort,
    team_blame, team_link, team_neighbour)
from cext.core.api cimport core_explain, core_recv, core_release, core_send
from cext.core.fault cimport E_CLOSED, E_MEMORY, E_MISMATCH, E_TOO_LARGE, OK, Fault, fault_set
from cext.core.links cimport list_append, list_first, list_next
from cext.core.state cimport Flow, Notify
from cext.core.turns cimport PRIORITIES, PRIORITY_DEFAULT

cdef enum:
    # Steps of one queue in flight: enough to cover a long, fast link, and few to match against.
    FLYING_MAX = 16
    # Plans use the default priority and the two beside it, so this puts an urgency past them all.
    URGENCY_LEVELS = 3

cdef struct Message:
    # The program of one send or receive, which lives in its run.
    Program program
    Step step
    uint32_t head


# ---- Requests. A function that returns False or NULL has failed the team; the run may be gone.

cdef inline Flow* flow_with(const Team* team, int peer, bint sending) noexcept nogil:
    return team.outgoing[peer] if sending else team.incoming[peer]


cdef int grant_priority(const Run* run, int planned) noexcept nogil:
    if run.team.equal_shares:
        return PRIORITY_DEFAULT
    if run.lane == URGENCY_HIGH:
        return max(planned - URGENCY_LEVELS, 0)
    if run.lane == URGENCY_LOW:
        return min(planned + URGENCY_LEVELS, PRIORITIES - 1)
    return planned


cdef Request* post(
    Core* core, Team* team, int peer, bint sending, const Buffer* buffer, Notify notify,
    void* context,
) noexcept nogil:
    cdef Flow* flow = flow_with(team, peer, sending)
    cdef Request* request
    cdef Fault fault
    if (core_send(core, flow, buffer, &request, &fault) if sending
            else core_recv(core, flow, buffer, 1, &request, &fault)):
        team_blame(core, team, peer, &fault)
        return NULL
    request.notify = notify
    request.context = context
    return request


cdef bint collect(Core* core, Run* run, int peer, Request* request) noexcept nogil:
    cdef Team* team = run.team
    cdef bint sending = request.flow.sending
    cdef Fault fault
    run.deserted = run.lane == LANE_MESSAGES and request.status == E_CLOSED
    if request.status != OK and request.status != E_TOO_LARGE and not run.deserted:
        core_explain(request, &fault)
        team_blame(core, team, peer, &fault)
        return False
    run.size = run.capacity = request.size
    if not sending:
        run.capacity = request.buffer.length
    elif request.status != OK:
        run.capacity = request.remote_capacity
    core_release(core, request)
    if run.size == run.capacity or run.lane == LANE_MESSAGES:
        return True
    fault_set(
        &fault, E_MISMATCH,
        "ranks disagree about collective %llu: in %s, rank %d sends %llu bytes to rank %d, which "
        "expects %llu; what one rank sends must be what the other receives",
        <unsigned long long>run.ours.number, call_name(run.ours.call),
        team.rank if sending else peer, <unsigned long long>run.size,
        peer if sending else team.rank, <unsigned long long>run.capacity)
    fault.detail = peer
    team_abort(core, team, &fault)
    return False


# ---- Steps

cdef inline void combine(
    const Run* run, const Step* step, char* target, const char* a, const char* b, size_t length,
) noexcept nogil:
    cdef const Kernels* kernels = run.kernels
    if run.ours.op != OP_AVG:
        kernels.combine[run.ours.op](target, a, b, length // kernels.itemsize)
    elif kernels.average != NULL:
        kernels.average(target, a, b, length // kernels.itemsize, step.weights)
    else:
        kernels = kernels_for(kernels.wide_type, False)
        kernels.combine[OP_SUM](target, a, b, length // kernels.itemsize)


cdef void reduce_in_place(
    const Buffer* buffer, uint64_t offset, const char* source, size_t length,
) noexcept nogil:
    # Reduces straight from the packet, so the incoming data is never stored.
    cdef Task* task = <Task*>buffer.context
    cdef Run* run = task.run
    cdef const Step* step = &run.program.steps[task - run.tasks]
    combine(
        run, step, buffer.data + offset, run.areas[step.source] + step.source_offset + offset,
        source, length)


cdef bint is_ready(const Run* run, const Step* step) noexcept nogil:
    cdef uint32_t i
    for i in range(step.after_first, step.after_stop):
        if not run.tasks[run.program.after[i]].finished:
            return False
    return True


cdef void local_step(Run* run, uint32_t index) noexcept nogil:
    cdef const Step* step = &run.program.steps[index]
    cdef char* target = run.areas[step.target] + step.offset
    cdef const char* source = run.areas[step.source] + step.source_offset
    if step.action == ACTION_WIDEN:
        run.kernels.widen(target, source, step.length // run.kernels.itemsize)
    elif step.action == ACTION_NARROW:
        run.kernels.narrow(target, source, step.length // run.kernels.itemsize, run.team.size)
    elif step.action != ACTION_COPY:
        combine(run, step, target, target, source, step.length)
    elif step.length and target != source:
        memcpy(target, source, step.length)
    run.tasks[index].finished = True
    run.unfinished -= 1


cdef inline Delegate* delegate_of(const Run* run) noexcept nogil:
    return run.placement.delegate if run.placement != NULL else NULL


cdef inline bint is_deserted(Run* run, const Step* step) noexcept nogil:
    run.deserted = run.lane == LANE_MESSAGES and (
        flow_with(run.team, step.peer, step.action == ACTION_SEND).fault.code == E_CLOSED)
    return run.deserted


cdef bint is_held(const Run* run) noexcept nogil:
    # A message must not overtake one with its tag that a delegate has yet to post.
    if run.lane != LANE_MESSAGES or run.team.unposted == 0:
        return False
    cdef const Step* step = run.program.steps
    cdef const Run* earlier = <const Run*>list_first(&run.team.lanes[LANE_MESSAGES])
    while earlier != run:
        if (earlier.unposted and earlier.tag == run.tag and earlier.program.steps.peer == step.peer
                and earlier.program.steps.action == step.action):
            run.team.holding = True
            return True
        earlier = <const Run*>list_next(&earlier.link)
    return False


cdef Request* post_buffer(Core* core, Run* run, uint32_t index, Buffer* buffer) noexcept nogil:
    cdef const Step* step = &run.program.steps[index]
    buffer.tag = run.tag + 2 * step.channel
    buffer.priority = grant_priority(run, step.priority)
    run.tasks[index].run = run
    return post(
        core, run.team, step.peer, step.action == ACTION_SEND, buffer, step_done, &run.tasks[index])


cdef bint post_step(Core* core, Run* run, uint32_t index) noexcept nogil:
    cdef const Step* step = &run.program.steps[index]
    cdef bint sending = step.action == ACTION_SEND
    cdef int area = step.source if sending else step.target
    cdef const Reach* reach
    cdef Buffer buffer
    if is_deserted(run, step):
        run.unfinished -= 1
        return True
    memset(&buffer, 0, sizeof(buffer))
    buffer.length = step.length
    if step.length:
        buffer.data = run.areas[area] + (step.source_offset if sending else step.offset)
        if step.action > ACTION_RECEIVE:
            buffer.place = reduce_in_place
            buffer.context = &run.tasks[index]
        elif run.placement != NULL:
            reach = &run.placement.areas[area]
            buffer.memory, buffer.key, buffer.remote_key = reach.memory, reach.key, reach.remote_key
    run.cursors[step.queue].flying += 1
    return post_buffer(core, run, index, &buffer) != NULL


cdef void delegate_step(Core* core, Run* run, uint32_t index) noexcept nogil:
    run.cursors[run.program.steps[index].queue].flying += 1
    run.unposted = run.lane == LANE_MESSAGES
    run.team.unposted += run.unposted
    run.placement.delegate.start(core, run.placement.delegate, index)


cdef public Request* run_post_step(
    Core* core, Run* run, uint32_t index, Buffer* buffer,
) noexcept nogil:
    cdef Team* team = run.team
    cdef Request* request = NULL
    if is_deserted(run, &run.program.steps[index]):
        run.placement.delegate.moved(core, run.placement.delegate, index, 0)
    else:
        request = post_buffer(core, run, index, buffer)
    if run.unposted:
        run.unposted = False
        team.unposted -= 1
        if team.holding:
            team.holding = False
            team_resume(core, team)
    return request if not run.done else NULL


cdef bint start_ready_steps(Core* core, Run* run) noexcept nogil:
    cdef const Program* program = run.program
    cdef const Step* step
    cdef Cursor* cursor
    cdef uint32_t index
    cdef uint32_t queue = 0
    while program != NULL and queue < program.queue_count:
        cursor = &run.cursors[queue]
        index = cursor.step
        step = &program.steps[index]
        if index == program.step_count or cursor.flying == FLYING_MAX:
            queue += 1
        elif step.action < ACTION_COPY and (
                flow_with(run.team, step.peer, step.action == ACTION_SEND) == NULL):
            if not team_link(core, run.team, step.peer):
                return False
            queue += step.action != ACTION_SEND
        elif not is_ready(run, step) or is_held(run):
            queue += 1
        else:
            cursor.step = step.next
            if delegate_of(run) != NULL:
                delegate_step(core, run, index)
            elif step.action >= ACTION_COPY:
                local_step(run, index)
                queue = 0
            elif not post_step(core, run, index):
                return False
    return True


cdef void step_done(Core* core, Request* request) noexcept nogil:
    cdef Task* task = <Task*>request.context
    cdef Run* run = task.run
    cdef uint32_t index = task - run.tasks
    cdef Delegate* delegate = delegate_of(run)
    cdef bint delivered = request.status == OK
    if not collect(core, run, run.program.steps[index].peer, request):
        return
    if delegate != NULL:
        delegate.moved(core, delegate, index, run.size if delivered else 0)
    else:
        run_finish_step(core, run, index)


cdef public void run_finish_step(Core* core, Run* run, uint32_t index) noexcept nogil:
    run.tasks[index].finished = True
    run.cursors[run.program.steps[index].queue].flying -= 1
    if start_ready_steps(core, run):
        count_finished(core, run)


cdef void count_finished(Core* core, Run* run) noexcept nogil:
    # The end of a run gives the next of its lane its turn.
    cdef Team* team = run.team
    cdef int lane = run.lane
    while True:
        run.unfinished -= 1
        if run.unfinished != 0:
            return
        run_end(core, run)
        run = <Run*>list_first(&team.lanes[lane])
        if run == NULL or lane == LANE_MESSAGES or not start_ready_steps(core, run):
            return


cdef public void team_resume(Core* core, Team* team) noexcept nogil:
    cdef Run* run
    cdef Run* following
    cdef int lane
    for lane in range(LANES):
        run = <Run*>list_first(&team.lanes[lane])
        while run != NULL:
            following = <Run*>list_next(&run.link) if lane == LANE_MESSAGES else NULL
            run.unfinished += 1
            if not start_ready_steps(core, run):
                return
            count_finished(core, run)
            run = following


# ---- Signatures

cdef void signature_sent(Core* core, Request* request) noexcept nogil:
    cdef Run* run = <Run*>request.context
    if collect(core, run, team_neighbour(run.team, True), request):
        count_finished(core, run)


cdef void signature_received(Core* core, Request* request) noexcept nogil:
    cdef Run* run = <Run*>request.context
    cdef Team* team = run.team
    cdef int peer = team_neighbour(team, False)
    cdef Fault fault
    if not collect(core, run, peer, request):
        return
    if signature_compare(&run.ours, team.rank, &run.theirs, peer, &fault) == OK:
        count_finished(core, run)
    else:
        fault.detail = peer
        team_abort(core, team, &fault)


cdef bint post_signature(Core* core, Run* run, bint sending) noexcept nogil:
    cdef Buffer buffer
    memset(&buffer, 0, sizeof(buffer))
    buffer.data = <char*>(&run.ours if sending else &run.theirs)
    buffer.length = sizeof(Signature)
    buffer.tag = TAG_SIGNATURE
    buffer.priority = grant_priority(run, PRIORITY_DEFAULT - 1)
    run.unfinished += 1
    return post(
        core, run.team, team_neighbour(run.team, sending), sending, &buffer,
        signature_sent if sending else signature_received, run) != NULL


# ---- Starting

cdef Run* run_create(
    Core* core, Team* team, const Program* program, int lane, uint64_t scratch_bytes,
) noexcept nogil:
    cdef uint32_t steps = program.step_count if program != NULL else 0
    cdef uint32_t queues = program.queue_count if program != NULL else 0
    cdef size_t size = sizeof(Run) + steps * sizeof(Task) + queues * sizeof(Cursor)
    cdef uint32_t queue
    cdef Fault fault
    if team.fault.code != OK:
        return NULL
    cdef Run* run = <Run*>malloc(size + scratch_bytes)
    if run == NULL:
        fault_set(&fault, E_MEMORY, "no memory to start a collective")
        team_blame(core, team, team.rank, &fault)
        return NULL
    memset(run, 0, size)
    run.team = team
    run.lane = lane
    run.program = program
    run.unfinished = steps + 1
    run.tasks = <Task*>(run + 1)
    run.cursors = <Cursor*>(run.tasks + steps)
    run.areas[AREA_SCRATCH] = <char*>run + size
    for queue in range(queues):
        run.cursors[queue].step = program.heads[queue]
    list_append(&team.lanes[lane], &run.link, run)
    return run


cdef public Run* team_start(
    Core* core, Team* team, const Signature* signature, const Program* program,
    const char* input, char* output, const Placement* placement,
) noexcept nogil:
    cdef bint on_host = program != NULL and (placement == NULL or placement.delegate == NULL)
    cdef Run* run = run_create(
        core, team, program, signature.priority, program.sizes[AREA_SCRATCH] if on_host else 0)
    if run == NULL:
        return NULL
    run.placement = placement
    run.ours = signature[0]
    run.ours.number = team.started
    team.started += 1
    run.tag = signature_tag(&run.ours)
    run.kernels = kernels_for(signature.type, False)
    run.areas[AREA_INPUT] = <char*>input
    run.areas[AREA_OUTPUT] = output
    if team.size > 1 and not (post_signature(core, run, False) and post_signature(core, run, True)):
        return run
    if run.link.previous == NULL and start_ready_steps(core, run):
        count_finished(core, run)
    return run


cdef public Run* team_message(
    Core* core, Team* team, int peer, bint sending, uint64_t tag, char* data, uint64_t length,
    const Placement* placement,
) noexcept nogil:
    cdef Message message
    memset(&message, 0, sizeof(message))
    message.step.action = ACTION_SEND if sending else ACTION_RECEIVE
    message.step.peer = peer
    message.step.source = AREA_INPUT
    message.step.target = AREA_OUTPUT
    message.step.priority = PRIORITY_DEFAULT
    message.step.length = length
    message.step.next = message.program.step_count = message.program.queue_count = 1
    message.program.heads = &message.head
    cdef Run* run = run_create(core, team, &message.program, LANE_MESSAGES, sizeof(Message))
    if run == NULL:
        return NULL
    cdef Message* kept = <Message*>run.areas[AREA_SCRATCH]
    kept[0] = message
    kept.program.steps = &kept.step
    kept.program.heads = &kept.head
    kept.program.sizes[AREA_INPUT if sending else AREA_OUTPUT] = length
    run.program = &kept.program
    run.placement = placement
    run.tag = TAG_MESSAGES + 2 * tag
    run.areas[AREA_INPUT if sending else AREA_OUTPUT] = data
    if start_ready_steps(core, run):
        count_finished(core, run)
    return run


cdef public void team_refuse(Core* core, Team* team) noexcept nogil:
    cdef Signature signature
    memset(&signature, 0, sizeof(signature))
    signature.call = CALL_REFUSED
    cdef Run* run = team_start(core, team, &signature, NULL, NULL, NULL, NULL)
    if run == NULL or run.done:
        free(run)
    else:
        run.detached = True
