# Sends and receives between two ranks. Each is a run of one step, which waits for no collective.
#
# Those with one peer, direction and tag must be posted in order. A message stays in the comm's
# `unposted` under that key until it is, and only the first of a key is ever started.

from libc.stdint cimport uint64_t

from cext.base.index cimport index_add, index_first, index_remove
from cext.base.list cimport list_append, list_pop
from cext.collective.call cimport call_advance, call_count_finished, call_create
from cext.collective.comm cimport LANE_MESSAGES, TAG_MESSAGES, Call, Comm, Cursor, Task
from cext.collective.placement cimport Placement
from cext.collective.program cimport (
    ACTION_RECEIVE, ACTION_SEND, AREA_INPUT, AREA_OUTPUT, Program, Step)
from cext.collective.signature cimport scramble
from cext.core.api cimport Core
from cext.core.packet cimport PRIORITY_DEFAULT

cdef struct Message:
    # What follows a message's run in its allocation.
    Program program
    Step step
    Task task
    Cursor cursor


cdef public void messages_start(Core* core, Comm* comm, uint64_t key) noexcept nogil:
    cdef Call* run = <Call*>index_first(&comm.unposted, key)
    while run != NULL and run.cursors.step == 0 and run.waiting.owner == NULL:
        if not call_advance(core, run):
            return
        if run.cursors.step == 0:
            list_append(&comm.waiting[run.program.steps.peer], &run.waiting, run)
            return
        if run.placement == NULL or run.placement.delegate == NULL:
            index_remove(&comm.unposted, &run.unposted)
        call_count_finished(core, run)
        run = <Call*>index_first(&comm.unposted, key)


cdef public void messages_resume(Core* core, Comm* comm, int peer) noexcept nogil:
    while comm.waiting[peer].first != NULL:
        messages_start(core, comm, (<Call*>list_pop(&comm.waiting[peer])).unposted.key)


cdef public Call* comm_message(
    Core* core, Comm* comm, int peer, bint sending, uint64_t tag, char* data, uint64_t length,
    const Placement* placement,
) noexcept nogil:
    cdef Call* run = call_create(core, comm, NULL, LANE_MESSAGES, sizeof(Message))
    if run == NULL:
        return NULL
    cdef Message* message = <Message*>(run + 1)
    cdef int area = AREA_INPUT if sending else AREA_OUTPUT
    message.step.action = ACTION_SEND if sending else ACTION_RECEIVE
    message.step.peer = peer
    message.step.source = message.step.target = area
    message.step.priority = PRIORITY_DEFAULT
    message.step.length = message.program.sizes[area] = length
    message.step.next = message.program.step_count = message.program.queue_count = 1
    message.program.steps = &message.step
    run.program = &message.program
    run.tasks = &message.task
    run.cursors = &message.cursor
    run.unfinished += 1
    run.placement = placement
    run.tag = TAG_MESSAGES + 2 * tag
    run.areas[area] = data
    # If two keys ever collide, their messages are merely posted in one order.
    index_add(&comm.unposted, &run.unposted, scramble(tag) + 2 * peer + sending, run)
    messages_start(core, comm, run.unposted.key)
    return run
