from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset

from cext.base.fault cimport E_CLOSED, E_MEMORY, E_MISMATCH, E_TOO_LARGE, OK, Fault, fault_set
from cext.base.index cimport index_remove
from cext.base.list cimport list_append, list_first
from cext.collective.call cimport agreement_start, messages_start
from cext.collective.comm cimport (
    LANE_MESSAGES, Cursor, Lane, Task, call_end, comm_abort, comm_blame, comm_link, comm_lost)
from cext.collective.kernels cimport OP_AVG, OP_SUM, Kernels, kernels_for
from cext.collective.placement cimport GpuHooks, Reach
from cext.collective.program cimport (
    ACTION_COPY, ACTION_NARROW, ACTION_RECEIVE, ACTION_SEND, ACTION_WIDEN, AREA_INPUT, AREA_OUTPUT,
    AREA_SCRATCH, Step)
from cext.collective.signature cimport (
    CALL_REFUSED, URGENCIES, URGENCY_HIGH, URGENCY_LOW, call_name, signature_tag)
from cext.core.api cimport Flow, core_defer, core_explain, core_recv, core_release, core_send
from cext.core.packet cimport PRIORITIES, PRIORITY_DEFAULT

cdef enum:
    # Steps of one queue in flight: enough to cover a long, fast link, and few to match against.
    FLYING_MAX = 16
    # Plans use the default priority and the two beside it, so this puts an urgency past them all.
    URGENCY_LEVELS = 3
    # How much a lane's local steps do in one pass: some tens of microseconds of copying.
    LOCAL_SLICE_BYTES = 512 << 10
    CACHE_LINE_BYTES = 64


# ---- Requests. A function that returns False or NULL has failed the comm; the run may be gone.

cdef inline Flow* flow_with(const Comm* comm, int peer, bint sending) noexcept nogil:
    return comm.outgoing[peer] if sending else comm.incoming[peer]


cdef int grant_priority(const Call* run, int planned) noexcept nogil:
    if run.comm.equal_shares:
        return PRIORITY_DEFAULT
    if run.lane == URGENCY_HIGH:
        return max(planned - URGENCY_LEVELS, 0)
    if run.lane == URGENCY_LOW:
        return min(planned + URGENCY_LEVELS, PRIORITIES - 1)
    return planned


cdef public Request* call_post(
    Core* core, Call* run, int peer, bint sending, Buffer* buffer,
    void (*notify)(Core*, Request*) noexcept nogil, void* context,
) noexcept nogil:
    cdef Flow* flow = flow_with(run.comm, peer, sending)
    cdef Request* request
    cdef Fault fault
    buffer.priority = grant_priority(run, buffer.priority)
    if flow == NULL:
        fault_set(&fault, E_CLOSED, "")     # The peer left before it was linked.
    elif (core_send(core, flow, buffer, &request, &fault) if sending
          else core_recv(core, flow, buffer, 1, &request, &fault)) == OK:
        request.notify = notify
        request.context = context
        return request
    comm_blame(core, run.comm, peer, &fault)
    return NULL


cdef public bint call_collect(Core* core, Call* run, int peer, Request* request) noexcept nogil:
    cdef bint failed = request.status != OK and request.status != E_TOO_LARGE
    cdef Fault fault
    run.deserted = failed and run.lane == LANE_MESSAGES and comm_lost(run.comm, peer)
    if failed and not run.deserted:
        core_explain(request, &fault)
        comm_blame(core, run.comm, peer, &fault)
        return False
    run.size = run.capacity = request.size
    if not request.flow.sending:
        run.capacity = request.buffer.length
    elif request.status != OK:
        run.capacity = request.cts.capacity
    core_release(core, request)
    return True


cdef void blame_sizes(Core* core, Call* run, const Step* step) noexcept nogil:
    cdef Comm* comm = run.comm
    cdef bint sending = step.action == ACTION_SEND
    cdef Fault fault
    fault_set(
        &fault, E_MISMATCH,
        "ranks disagree about collective %llu: in %s, rank %d sends %llu bytes to rank %d, which "
        "expects %llu; what one rank sends must be what the other receives",
        <unsigned long long>run.ours.number, call_name(run.ours.call),
        comm.rank if sending else step.peer, <unsigned long long>run.size,
        step.peer if sending else comm.rank, <unsigned long long>run.capacity)
    fault.detail = step.peer
    comm_abort(core, comm, &fault)


# ---- Steps

cdef inline void combine(
    const Call* run, const Step* step, char* target, const char* a, const char* b, size_t length,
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
    cdef Call* run = task.run
    cdef const Step* step = &run.program.steps[task - run.tasks]
    combine(
        run, step, buffer.data + offset, run.areas[step.source] + step.source_offset + offset,
        source, length)


cdef bint is_ready(const Call* run, const Step* step) noexcept nogil:
    cdef uint32_t i
    for i in range(step.after_first, step.after_stop):
        if not run.tasks[run.program.after[i]].finished:
            return False
    return True


cdef uint64_t local_slice(const Call* run, const Step* step, uint64_t first) noexcept nogil:
    # Returns how many bytes it did, from `first` on.
    cdef const Kernels* kernels = run.kernels
    cdef char* target = run.areas[step.target] + step.offset
    cdef const char* source = run.areas[step.source] + step.source_offset
    cdef uint64_t length = min(step.length - first, <uint64_t>LOCAL_SLICE_BYTES)
    cdef uint64_t wide = first // kernels.itemsize * kernels.wide_itemsize
    if step.action == ACTION_COPY:
        memcpy(target + first, source + first, length)
    elif step.action == ACTION_WIDEN:
        kernels.widen(target + wide, source + first, length // kernels.itemsize)
    elif step.action == ACTION_NARROW:
        kernels.narrow(target + first, source + wide, length // kernels.itemsize, run.comm.size)
    else:
        combine(run, step, target + first, target + first, source + first, length)
    return length


cdef bint local_step(Core* core, Call* run, Cursor* cursor) noexcept nogil:
    # False if the rest of it waits for another pass.
    cdef const Step* step = &run.program.steps[cursor.step]
    cdef Lane* lane = &run.comm.lanes[run.lane]
    cdef uint64_t length
    cdef bint in_place = step.action == ACTION_COPY and (
        run.areas[step.target] + step.offset == run.areas[step.source] + step.source_offset)
    if lane.local_ns != core.now_ns:
        lane.local_ns, lane.local_bytes = core.now_ns, 0
    while cursor.progress != step.length and not in_place:
        if lane.local_bytes >= LOCAL_SLICE_BYTES:
            core_defer(core, &run.comm.next_slice)
            return False
        length = local_slice(run, step, cursor.progress)
        cursor.progress += length
        lane.local_bytes += length
    run.tasks[cursor.step].finished = True
    run.unfinished -= 1
    cursor.step, cursor.progress = step.next, 0
    return True


cdef inline GpuHooks* delegate_of(const Call* run) noexcept nogil:
    return run.placement.delegate if run.placement != NULL else NULL


cdef inline bint is_deserted(Call* run, const Step* step) noexcept nogil:
    run.deserted = run.lane == LANE_MESSAGES and comm_lost(run.comm, step.peer)
    return run.deserted


cdef Request* post_buffer(Core* core, Call* run, uint32_t index, Buffer* buffer) noexcept nogil:
    cdef const Step* step = &run.program.steps[index]
    buffer.tag = run.tag + 2 * step.channel
    buffer.priority = step.priority
    run.tasks[index].run = run
    return call_post(
        core, run, step.peer, step.action == ACTION_SEND, buffer, step_done, &run.tasks[index])


cdef bint post_step(Core* core, Call* run, uint32_t index) noexcept nogil:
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
            buffer.memory, buffer.lkey, buffer.rkey = reach.memory, reach.lkey, reach.rkey
    run.cursors[step.queue].flying += 1
    return post_buffer(core, run, index, &buffer) != NULL


cdef public Request* call_post_step(
    Core* core, Call* run, uint32_t index, Buffer* buffer,
) noexcept nogil:
    cdef Request* request = NULL
    if is_deserted(run, &run.program.steps[index]):
        run.placement.delegate.moved(core, run.placement.delegate, index, 0)
    else:
        request = post_buffer(core, run, index, buffer)
    if run.lane == LANE_MESSAGES:
        index_remove(&run.comm.unposted, &run.unposted)
        messages_start(core, run.comm, run.unposted.key)
    return request if not run.done else NULL


cdef public bint call_advance(Core* core, Call* run) noexcept nogil:
    cdef const Program* program = run.program
    cdef GpuHooks* delegate = delegate_of(run)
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
        elif (step.action < ACTION_COPY
              and flow_with(run.comm, step.peer, step.action == ACTION_SEND) == NULL
              and not is_deserted(run, step)):
            if not comm_link(core, run.comm, step.peer):
                return False
            queue += step.action != ACTION_SEND
        elif not is_ready(run, step):
            queue += 1
        elif delegate != NULL:
            cursor.step = step.next
            cursor.flying += 1
            delegate.start(core, delegate, index)
        elif step.action >= ACTION_COPY:
            queue = 0 if local_step(core, run, cursor) else queue + 1
        else:
            cursor.step = step.next
            if not post_step(core, run, index):
                return False
    return True


cdef void step_done(Core* core, Request* request) noexcept nogil:
    cdef Task* task = <Task*>request.context
    cdef Call* run = task.run
    cdef uint32_t index = task - run.tasks
    cdef GpuHooks* delegate = delegate_of(run)
    cdef bint delivered = request.status == OK
    if not call_collect(core, run, run.program.steps[index].peer, request):
        return
    if run.size != run.capacity and run.lane != LANE_MESSAGES:
        blame_sizes(core, run, &run.program.steps[index])
    elif delegate != NULL:
        delegate.moved(core, delegate, index, run.size if delivered else 0)
    else:
        call_finish_step(core, run, index)


cdef public void call_finish_step(Core* core, Call* run, uint32_t index) noexcept nogil:
    run.tasks[index].finished = True
    run.cursors[run.program.steps[index].queue].flying -= 1
    if call_advance(core, run):
        call_count_finished(core, run)


# ---- Turns

cdef void blame_memory(Core* core, Comm* comm) noexcept nogil:
    cdef Fault fault
    fault_set(&fault, E_MEMORY, "no memory to start a collective")
    comm_blame(core, comm, comm.rank, &fault)


cdef bint take_turn(Core* core, Call* run) noexcept nogil:
    # Only now does it get its working memory, so the calls in a queue need that of one.
    cdef const Program* program = run.program
    cdef uint32_t queue
    if program == NULL:
        return True
    cdef size_t size = program.step_count * sizeof(Task) + program.queue_count * sizeof(Cursor)
    size += CACHE_LINE_BYTES - size % CACHE_LINE_BYTES
    cdef char* workspace = <char*>malloc(
        size + (program.sizes[AREA_SCRATCH] if delegate_of(run) == NULL else 0))
    if workspace == NULL:
        blame_memory(core, run.comm)
        return False
    memset(workspace, 0, size)
    run.comm.lanes[run.lane].workspace = workspace
    run.tasks = <Task*>workspace
    run.cursors = <Cursor*>(run.tasks + program.step_count)
    run.areas[AREA_SCRATCH] = workspace + size
    for queue in range(program.queue_count):
        run.cursors[queue].step = program.heads[queue]
    return call_advance(core, run)


cdef public void call_count_finished(Core* core, Call* run) noexcept nogil:
    # The end of a run gives the next of its lane its turn.
    cdef Comm* comm = run.comm
    cdef int lane = run.lane
    while True:
        run.unfinished -= 1
        if run.unfinished != 0:
            return
        call_end(core, run)
        run = <Call*>list_first(&comm.lanes[lane].runs)
        if run == NULL or lane == LANE_MESSAGES or not take_turn(core, run):
            return


cdef public void comm_resume(Core* core, Comm* comm) noexcept nogil:
    cdef Call* run
    cdef int lane
    for lane in range(URGENCIES):
        run = <Call*>list_first(&comm.lanes[lane].runs)
        if run != NULL:
            run.unfinished += 1
            if call_advance(core, run):
                call_count_finished(core, run)


# ---- Starting

cdef public Call* call_create(
    Core* core, Comm* comm, const Program* program, int lane, size_t extra,
) noexcept nogil:
    if comm.fault.code != OK:
        return NULL
    cdef Call* run = <Call*>calloc(1, sizeof(Call) + extra)
    if run == NULL:
        blame_memory(core, comm)
        return NULL
    run.comm = comm
    run.lane = lane
    run.program = program
    run.unfinished = 1 + (program.step_count if program != NULL else 0)
    list_append(&comm.lanes[lane].runs, &run.link, run)
    return run


cdef public Call* comm_start(
    Core* core, Comm* comm, const Signature* signature, const Program* program,
    const char* input, char* output, const Placement* placement,
) noexcept nogil:
    cdef Call* run = call_create(core, comm, program, signature.priority, 0)
    if run == NULL:
        return NULL
    run.placement = placement
    run.ours = signature[0]
    run.ours.number = comm.started
    run.ours.element.rank = comm.rank
    comm.started += 1
    run.tag = signature_tag(&run.ours)
    run.kernels = kernels_for(signature.type, False)
    run.areas[AREA_INPUT] = <char*>input
    run.areas[AREA_OUTPUT] = output
    if agreement_start(core, run) and run.link.previous == NULL and take_turn(core, run):
        call_count_finished(core, run)
    return run


cdef public void comm_refuse(Core* core, Comm* comm) noexcept nogil:
    cdef Signature signature
    memset(&signature, 0, sizeof(signature))
    signature.call = CALL_REFUSED
    cdef Call* run = comm_start(core, comm, &signature, NULL, NULL, NULL, NULL)
    if run == NULL or run.done:
        free(run)
    else:
        run.detached = True
