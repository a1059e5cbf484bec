from libc.stdlib cimport free
from libc.string cimport memset

from cext.base.index cimport index_add, index_first, index_remove
from cext.base.list cimport list_append, list_first, list_pop
from cext.base.rng cimport scramble
from cext.collective.agreement cimport agreement_start
from cext.collective.call cimport call_create
from cext.collective.call_steps cimport (
    call_advance, call_begin, call_count_finished, call_post_step)
from cext.collective.comm_connect cimport comm_connect
from cext.collective.comm_state cimport (
    MESSAGE_QUEUE, TAG_MESSAGES, TAG_STRIDE, Cursor, StepState, call_gpu_hooks, call_is_message,
    call_note_peer_closed, comm_flow)
from cext.collective.kernels cimport kernels_for
from cext.collective.program cimport (
    ACTION_RECEIVE, ACTION_SEND, AREA_INPUT, AREA_OUTPUT, Step, step_is_local)
from cext.collective.signature cimport CALL_PRIORITIES, COLLECTIVE_REFUSED, signature_tag
from cext.core.packet cimport PRIORITY_DEFAULT

cdef struct Message:
    # The program of a message and its working memory, which follow the call in one allocation.
    Program program
    Step step
    StepState state
    Cursor cursor


# ---- Collectives

cdef void connect_ahead(Core* core, Comm* comm, const Program* program) noexcept nogil:
    # Opens the flows of a call that must wait its turn, so that their pipes are ready by then.
    cdef const Step* step
    cdef uint32_t queue
    for queue in range(program.queue_count if program != NULL else 0):
        step = &program.steps[program.heads[queue]]
        if step_is_local(step) or comm_flow(comm, step.peer, step.action == ACTION_SEND) != NULL:
            continue
        if not comm_connect(core, comm, step.peer):
            return


cdef public Call* comm_start(
    Core* core, Comm* comm, const Signature* signature, const Program* program,
    const char* input, char* output, const CallMemory* memory,
) noexcept nogil:
    cdef Call* call = call_create(core, comm, program, signature.priority, 0)
    if call == NULL:
        return NULL
    call.memory = memory
    call.ours = signature[0]
    call.ours.number = comm.started
    call.ours.element.rank = comm.rank
    comm.started += 1
    call.tag = signature_tag(&call.ours)
    call.kernels = kernels_for(signature.type, False)
    call.areas[AREA_INPUT] = <char*>input
    call.areas[AREA_OUTPUT] = output
    if not agreement_start(core, call):
        return call
    if call.node.previous != NULL:
        connect_ahead(core, comm, program)
    elif call_begin(core, call):
        call_count_finished(core, call)
    return call


cdef public void comm_refuse(Core* core, Comm* comm) noexcept nogil:
    cdef Signature signature
    memset(&signature, 0, sizeof(signature))
    signature.collective = COLLECTIVE_REFUSED
    cdef Call* call = comm_start(core, comm, &signature, NULL, NULL, NULL, NULL)
    if call == NULL or call.done:
        free(call)
    else:
        call.detached = True


cdef public void comm_resume_collectives(Core* core, Comm* comm) noexcept nogil:
    cdef Call* call
    cdef int priority
    for priority in range(CALL_PRIORITIES):
        call = <Call*>list_first(&comm.call_queues[priority].calls)
        if call != NULL:
            # Its last steps may be local, and only call_count_finished ends a call.
            call.unfinished += 1
            if call_advance(core, call):
                call_count_finished(core, call)


# ---- Messages. Those with one peer, direction and tag must be posted in order. Each stays in
# Comm.unposted under a key made of the three until it is posted, and only the first may start.

cdef void start_messages(Core* core, Comm* comm, uint64_t key) noexcept nogil:
    cdef Call* call = <Call*>index_first(&comm.unposted, key)
    while call != NULL and call.cursors.step == 0 and call.waiting.owner == NULL:
        if not call_advance(core, call):
            return
        if call.cursors.step == 0:
            list_append(&comm.waiting[call.program.steps.peer], &call.waiting, call)
            return
        if call_gpu_hooks(call) == NULL:
            index_remove(&comm.unposted, &call.unposted)
        call_count_finished(core, call)
        call = <Call*>index_first(&comm.unposted, key)


cdef public void comm_resume_messages(Core* core, Comm* comm, int peer) noexcept nogil:
    while comm.waiting[peer].first != NULL:
        start_messages(core, comm, (<Call*>list_pop(&comm.waiting[peer])).unposted.key)


cdef public Call* comm_message(
    Core* core, Comm* comm, int peer, bint sending, uint64_t tag, char* data, uint64_t length,
    const CallMemory* memory,
) noexcept nogil:
    cdef Call* call = call_create(core, comm, NULL, MESSAGE_QUEUE, sizeof(Message))
    if call == NULL:
        return NULL
    cdef Message* message = <Message*>(call + 1)
    cdef int area = AREA_INPUT if sending else AREA_OUTPUT
    message.step.action = ACTION_SEND if sending else ACTION_RECEIVE
    message.step.peer = peer
    message.step.source = message.step.target = area
    message.step.priority = PRIORITY_DEFAULT
    message.step.length = message.program.sizes[area] = length
    message.step.next = message.program.step_count = 1
    message.program.queue_count = message.program.queue_depth = 1
    message.program.steps = &message.step
    call.program = &message.program
    call.step_states = &message.state
    call.cursors = &message.cursor
    call.unfinished += 1
    call.memory = memory
    call.tag = TAG_MESSAGES + TAG_STRIDE * tag
    call.areas[area] = data
    # If two keys ever collide, their messages are merely posted in one order.
    index_add(&comm.unposted, &call.unposted, scramble(tag) + 2 * peer + sending, call)
    start_messages(core, comm, call.unposted.key)
    return call


cdef public Request* call_post_gpu_step(
    Core* core, Call* call, uint32_t index, Buffer* buffer,
) noexcept nogil:
    cdef Request* request = NULL
    if call_note_peer_closed(call, call.program.steps[index].peer):
        call.memory.hooks.on_message_done(core, call.memory.hooks, index, 0)
    else:
        request = call_post_step(core, call, index, buffer)
    if call_is_message(call):
        index_remove(&call.comm.unposted, &call.unposted)
        start_messages(core, call.comm, call.unposted.key)
    return request if not call.done else NULL
