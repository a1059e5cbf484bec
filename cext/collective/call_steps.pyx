from libc.stdint cimport uint64_t
from libc.stdlib cimport malloc
from libc.string cimport memcpy, memset

from cext.base.check cimport check
from cext.base.fault cimport E_MISMATCH, OK, Fault, fault_set
from cext.base.list cimport list_first
from cext.collective.call cimport (
    call_collect, call_end, call_post, comm_abort, comm_fail_out_of_memory)
from cext.collective.comm_connect cimport comm_connect
from cext.collective.comm_state cimport (
    TAG_STRIDE, CallQueue, Comm, Cursor, GpuHooks, StepState, call_gpu_hooks, call_is_message,
    call_note_peer_closed, comm_flow)
from cext.collective.kernels cimport OP_AVG, OP_SUM, Kernels, kernels_for
from cext.collective.program cimport (
    ACTION_COPY, ACTION_NARROW, ACTION_RECEIVE, ACTION_SEND, ACTION_WIDEN, AREA_SCRATCH, Program,
    Step, step_is_local)
from cext.collective.signature cimport COLLECTIVE_BARRIER, collective_name
from cext.core.api cimport core_defer
from cext.engine.mr_cache cimport mr_describe

cdef enum:
    # How much the local steps of a call queue process in one pass: tens of microseconds of copying.
    LOCAL_BYTES_PER_PASS = 512 << 10
    # How many messages a queue posts before it lets a pass send them: about one packet of CTS
    # frames. Filling a deep queue at once would hold up its first message.
    POSTS_PER_PASS = 16
    CACHE_LINE_BYTES = 64


cdef inline void combine(
    const Call* call, const Step* step, char* target, const char* a, const char* b, size_t length,
) noexcept nogil:
    cdef const Kernels* kernels = call.kernels
    if call.ours.op != OP_AVG:
        kernels.combine[call.ours.op](target, a, b, length // kernels.itemsize)
    elif kernels.average != NULL:
        kernels.average(target, a, b, length // kernels.itemsize, step.weights)
    else:
        kernels = kernels_for(kernels.wide_type, False)
        kernels.combine[OP_SUM](target, a, b, length // kernels.itemsize)


# ---- Local steps

cdef uint64_t run_local_part(const Call* call, const Step* step, uint64_t first) noexcept nogil:
    # Does the part of a step that starts at byte `first`, and returns the length of that part.
    cdef const Kernels* kernels = call.kernels
    cdef char* target = call.areas[step.target] + step.offset
    cdef const char* source = call.areas[step.source] + step.source_offset
    cdef uint64_t length = min(step.length - first, <uint64_t>LOCAL_BYTES_PER_PASS)
    cdef uint64_t wide = first // kernels.itemsize * kernels.wide_itemsize
    if step.action == ACTION_COPY:
        memcpy(target + first, source + first, length)
    elif step.action == ACTION_WIDEN:
        kernels.widen(target + wide, source + first, length // kernels.itemsize)
    elif step.action == ACTION_NARROW:
        kernels.narrow(target + first, source + wide, length // kernels.itemsize, call.comm.size)
    else:
        combine(call, step, target + first, target + first, source + first, length)
    return length


cdef bint run_local_step(Core* core, Call* call, Cursor* cursor) noexcept nogil:
    # Returns whether the step has finished. If not, it continues in the next pass.
    cdef const Step* step = &call.program.steps[cursor.step]
    cdef CallQueue* queue = &call.comm.call_queues[call.queue]
    cdef uint64_t length
    cdef bint in_place = step.action == ACTION_COPY and (
        call.areas[step.target] + step.offset == call.areas[step.source] + step.source_offset)
    if queue.local_ns != core.now_ns:
        queue.local_ns, queue.local_bytes = core.now_ns, 0
    while cursor.done_bytes != step.length and not in_place:
        if queue.local_bytes >= LOCAL_BYTES_PER_PASS:
            core_defer(core, &call.comm.on_next_pass)
            return False
        length = run_local_part(call, step, cursor.done_bytes)
        cursor.done_bytes += length
        queue.local_bytes += length
    call.step_states[cursor.step].finished = True
    call.unfinished -= 1
    cursor.step, cursor.done_bytes = step.next, 0
    return True


# ---- Steps that send or receive

cdef void reduce_on_arrival(
    const Buffer* buffer, uint64_t offset, const char* source, size_t length,
) noexcept nogil:
    # Reduces straight from the packet, so the incoming data is never stored.
    cdef StepState* state = <StepState*>buffer.context
    cdef Call* call = state.call
    cdef const Step* step = &call.program.steps[state - call.step_states]
    combine(
        call, step, buffer.data + offset, call.areas[step.source] + step.source_offset + offset,
        source, length)


cdef public Request* call_post_step(
    Core* core, Call* call, uint32_t index, Buffer* buffer,
) noexcept nogil:
    cdef const Step* step = &call.program.steps[index]
    cdef StepState* state = &call.step_states[index]
    buffer.tag = call.tag + TAG_STRIDE * step.channel
    buffer.priority = step.priority
    buffer.note = call.note
    buffer.to_host = call.comm.on_hosts or call.ours.collective == COLLECTIVE_BARRIER
    state.call = call
    return call_post(core, call, step.peer, step.action == ACTION_SEND, buffer, on_step_done, state)


cdef bint post_host_step(Core* core, Call* call, uint32_t index) noexcept nogil:
    cdef const Step* step = &call.program.steps[index]
    cdef bint sending = step.action == ACTION_SEND
    cdef int area = step.source if sending else step.target
    cdef Buffer buffer
    if call_note_peer_closed(call, step.peer):
        call.unfinished -= 1
        return True
    memset(&buffer, 0, sizeof(buffer))
    buffer.length = step.length
    buffer.just_made = step.after_first != step.after_stop
    if step.length:
        buffer.data = call.areas[area] + (step.source_offset if sending else step.offset)
        if step.action > ACTION_RECEIVE:
            buffer.place = reduce_on_arrival
            buffer.context = &call.step_states[index]
        elif call.memory != NULL:
            mr_describe(call.memory.mrs[area], &buffer)
    call.cursors[step.queue].inflight += 1
    return call_post_step(core, call, index, &buffer) != NULL


cdef void abort_for_size_mismatch(Core* core, Call* call, const Step* step) noexcept nogil:
    cdef Comm* comm = call.comm
    cdef bint sending = step.action == ACTION_SEND
    cdef Fault fault
    fault_set(
        &fault, E_MISMATCH,
        "ranks disagree about collective %llu: in %s, rank %d sends %llu bytes to rank %d, which "
        "expects %llu; what one rank sends must be what the other receives",
        <unsigned long long>call.ours.number, collective_name(call.ours.collective),
        comm.rank if sending else step.peer, <unsigned long long>call.size,
        step.peer if sending else comm.rank, <unsigned long long>call.capacity)
    fault.detail = step.peer
    comm_abort(core, comm, &fault)


cdef inline bint compare_note(Core* core, Call* call, uint32_t note) noexcept nogil:
    if call.note == 0:
        call.note = note
    return (
        note == 0 or note == call.note or call.on_notes_differ == NULL
        or call.on_notes_differ(core, call))


cdef void on_step_done(Core* core, Request* request) noexcept nogil:
    cdef StepState* state = <StepState*>request.context
    cdef Call* call = state.call
    cdef uint32_t index = state - call.step_states
    cdef GpuHooks* hooks = call_gpu_hooks(call)
    cdef bint delivered = request.status == OK
    cdef uint32_t note = request.cts.note if request.flow.sending else 0
    if not (call_collect(core, call, call.program.steps[index].peer, request)
            and compare_note(core, call, note)):
        return
    if call.size != call.capacity and not call_is_message(call):
        abort_for_size_mismatch(core, call, &call.program.steps[index])
    elif hooks != NULL:
        hooks.on_message_done(core, hooks, index, call.size if delivered else 0)
    else:
        call_finish_step(core, call, index)


# ---- The order of steps, and of calls

cdef bint dependencies_finished(const Call* call, const Step* step) noexcept nogil:
    cdef uint32_t i
    for i in range(step.after_first, step.after_stop):
        if not call.step_states[call.program.after[i]].finished:
            return False
    return True


cdef int advance_queue(Core* core, Call* call, Cursor* cursor) noexcept nogil:
    # Starts the steps of one queue that may start. Returns how many local ones finished, or -1 if
    # the communicator has failed.
    cdef const Program* program = call.program
    cdef GpuHooks* hooks = call_gpu_hooks(call)
    cdef const Step* step
    cdef uint32_t index
    cdef int finished = 0, posted = 0
    check(cursor.inflight <= program.queue_depth, "a queue keeps within its plan's depth")
    while cursor.step != program.step_count and cursor.inflight < program.queue_depth:
        index = cursor.step
        step = &program.steps[index]
        if (not step_is_local(step)
                and comm_flow(call.comm, step.peer, step.action == ACTION_SEND) == NULL
                and not call_note_peer_closed(call, step.peer)):
            if not comm_connect(core, call.comm, step.peer):
                return -1
            # A send can use the new flow at once, but a receive waits for the peer to connect back.
            if step.action != ACTION_SEND:
                break
        if not dependencies_finished(call, step):
            break
        if posted == POSTS_PER_PASS:
            core_defer(core, &call.comm.on_next_pass)
            break
        if hooks == NULL and step_is_local(step):
            if not run_local_step(core, call, cursor):
                break
            finished += 1
            continue
        cursor.step = step.next
        posted += 1
        if hooks != NULL:
            cursor.inflight += 1
            hooks.on_step_ready(core, hooks, index)
        elif not post_host_step(core, call, index):
            return -1
    return finished


cdef public bint call_advance(Core* core, Call* call) noexcept nogil:
    cdef uint32_t queue = call.first_queue
    cdef int finished
    check(not call.done, "a call that is done starts no steps")
    while call.program != NULL and queue < call.program.queue_count:
        finished = advance_queue(core, call, &call.cursors[queue])
        if finished < 0:
            return False
        if queue == call.first_queue and call.cursors[queue].step == call.program.step_count:
            call.first_queue += 1
        # A finished step may have unblocked the queues before this one.
        queue = call.first_queue if finished else queue + 1
    return True


cdef public void call_finish_step(Core* core, Call* call, uint32_t index) noexcept nogil:
    cdef Cursor* cursor = &call.cursors[call.program.steps[index].queue]
    check(cursor.inflight > 0 and not call.step_states[index].finished, "a step finishes once")
    call.step_states[index].finished = True
    cursor.inflight -= 1
    if call_advance(core, call):
        call_count_finished(core, call)


cdef public bint call_begin(Core* core, Call* call) noexcept nogil:
    # Only the first call of a queue has working memory, so a long queue needs no more than one.
    cdef const Program* program = call.program
    cdef uint32_t queue
    check(call.comm.call_queues[call.queue].workspace == NULL, "one collective runs at a time")
    if program == NULL:
        return True
    cdef size_t size = program.step_count * sizeof(StepState) + program.queue_count * sizeof(Cursor)
    size += CACHE_LINE_BYTES - size % CACHE_LINE_BYTES
    cdef char* workspace = <char*>malloc(
        size + (program.sizes[AREA_SCRATCH] if call_gpu_hooks(call) == NULL else 0))
    if workspace == NULL:
        comm_fail_out_of_memory(core, call.comm)
        return False
    memset(workspace, 0, size)
    call.comm.call_queues[call.queue].workspace = workspace
    call.step_states = <StepState*>workspace
    call.cursors = <Cursor*>(call.step_states + program.step_count)
    call.areas[AREA_SCRATCH] = workspace + size
    for queue in range(program.queue_count):
        call.cursors[queue].step = program.heads[queue]
    return call_advance(core, call)


cdef public void call_count_finished(Core* core, Call* call) noexcept nogil:
    cdef CallQueue* queue = &call.comm.call_queues[call.queue]
    cdef bint is_message = call_is_message(call)
    while True:
        check(call.unfinished > 0, "a call counts each of its parts once")
        call.unfinished -= 1
        if call.unfinished != 0:
            return
        call_end(core, call)
        call = <Call*>list_first(&queue.calls)
        if call == NULL or is_message or not call_begin(core, call):
            return
