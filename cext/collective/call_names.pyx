from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf
from libc.string cimport strlen

from cext.base.fault cimport FAULT_TEXT_BYTES, OK
from cext.base.list cimport list_first, list_next
from cext.collective.comm_state cimport (
    MESSAGE_QUEUE, TAG_MESSAGES, TAG_STRIDE, StepState, call_is_message)
from cext.collective.program cimport ACTION_SEND
from cext.collective.signature cimport CALL_PRIORITIES, COLLECTIVE_REFUSED, collective_name
from cext.monitor.group cimport CALL_TEXT_BYTES, call_name_format


cdef CallName message_name(bint sending, uint64_t tag) noexcept nogil:
    cdef const char* call = <const char*>"send" if sending else <const char*>"recv"
    return CallName(call, True, (tag - TAG_MESSAGES) // TAG_STRIDE)


cdef public CallName call_name(const Call* call) noexcept nogil:
    if call_is_message(call):
        return message_name(call.program.steps.action == ACTION_SEND, call.tag)
    if call.ours.collective == COLLECTIVE_REFUSED:
        return CallName("refused call", False, call.ours.number)
    return CallName(collective_name(call.ours.collective), False, call.ours.number)


cdef bint is_context_of(const Call* call, const void* context) noexcept nogil:
    # The context of a request is its call, or one of that call's steps.
    return context == call or (
        call.step_states != NULL
        and call.step_states <= <const StepState*>context
        < call.step_states + call.program.step_count)


cdef const Call* find_collective(const Comm* comm, const void* context) noexcept nogil:
    cdef const Call* call
    cdef int queue
    for queue in range(CALL_PRIORITIES):
        call = <const Call*>list_first(&comm.call_queues[queue].calls)
        while call != NULL:
            if is_context_of(call, context):
                return call
            call = <const Call*>list_next(&call.node)
    return NULL


cdef const Call* oldest_call(const Comm* comm) noexcept nogil:
    # A collective comes before any message, since a receive may be left posted on purpose.
    cdef const Call* oldest = NULL
    cdef const Call* call
    cdef int queue
    for queue in range(CALL_PRIORITIES):
        call = <const Call*>list_first(&comm.call_queues[queue].calls)
        if call != NULL and (oldest == NULL or call.ours.number < oldest.ours.number):
            oldest = call
    if oldest == NULL:
        return <const Call*>list_first(&comm.call_queues[MESSAGE_QUEUE].calls)
    return oldest


cdef public CallName comm_name_call(const Group* group, const RequestStats* request) noexcept nogil:
    cdef const Comm* comm = <const Comm*>group.owner
    cdef const Call* call = NULL
    if comm.fault.code != OK:
        return comm.failed_call
    if request != NULL and request.tag >= TAG_MESSAGES and request.tag % TAG_STRIDE == 0:
        return message_name(request.flow.sending, request.tag)
    if request != NULL:
        call = find_collective(comm, request.context)
    if call == NULL:
        call = oldest_call(comm)
    return call_name(call) if call != NULL else CallName(NULL, False, 0)


cdef public void comm_add_call_to_fault(const Comm* comm, Fault* fault) noexcept nogil:
    cdef CallName name = comm_name_call(&comm.group, NULL)
    cdef char call[CALL_TEXT_BYTES]
    cdef size_t length = strlen(fault.text)
    if name.call != NULL:
        call_name_format(&name, comm.group.name, call)
        snprintf(
            fault.text + length, FAULT_TEXT_BYTES - length, "; rank %d was in %s", comm.rank, call)
