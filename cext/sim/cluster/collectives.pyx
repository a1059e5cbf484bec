from libc.stdint cimport uint32_t
from libc.stdlib cimport free

from cext.collective.comm_state cimport CallMemory
from cext.collective.executor cimport comm_start
from cext.collective.kernels cimport Kernels
from cext.collective.program cimport (
    ACTION_COPY, ACTION_RECEIVE, ACTION_REDUCE, ACTION_SEND, AREA_INPUT, AREAS, Step)
from cext.core.api cimport core_advance
from cext.engine.mr_cache cimport MrEntry
from cext.sim.cluster.process cimport process_defer, process_wake
from cext.sim.cluster.script cimport script_count_finished
from cext.sim.events cimport EventQueue, events_add

cdef Kernels idle_kernels
cdef MrEntry gpu_mr
cdef CallMemory gpu_memory


cdef void combine_nothing(char* target, const char* a, const char* b, size_t count) noexcept nogil:
    pass


cdef public void sim_call_prepare(SimCall* call) noexcept nogil:
    # With pipes the arrays pass for a GPU's, which the NIC writes. Otherwise a receive becomes a
    # reduction whose kernel does nothing. Local steps become empty.
    cdef bint piped = call.core.config.pipes_per_peer != 0
    cdef Step* step
    cdef uint32_t i
    idle_kernels.itemsize = 1
    idle_kernels.combine[call.signature.op] = combine_nothing
    for i in range(call.program.step_count):
        step = &call.program.steps[i]
        if step.action >= ACTION_COPY:
            step.length = 0
        elif step.action != ACTION_SEND and piped:
            step.action = ACTION_RECEIVE
        elif step.action == ACTION_RECEIVE:
            step.action = ACTION_REDUCE
            step.source = AREA_INPUT
    gpu_mr.memory.on_gpu = True
    for i in range(AREAS):
        gpu_memory.mrs[i] = &gpu_mr


cdef void on_start(void* owner, void* subject) noexcept nogil:
    cdef SimCall* call = <SimCall*>owner
    if process_defer(call.process, on_start, call, NULL):
        return
    core_advance(call.core, call.script.events.now_ns)
    process_wake(call.process, 0)
    call.running = comm_start(
        call.core, &call.comm, &call.signature, call.program, call.memory, call.memory,
        &gpu_memory if call.core.config.pipes_per_peer != 0 else NULL)
    if call.running != NULL:
        call.running.kernels = &idle_kernels


cdef public void sim_call_start(SimCall* call) noexcept nogil:
    cdef EventQueue* events = call.script.events
    call.script.unfinished += 1
    events_add(events, events.now_ns + call.delay_ns, on_start, call, NULL)


cdef public void sim_calls_collect(SimCall* call) noexcept nogil:
    while call != NULL:
        if call.comm.fault.code != 0:
            call.script.events.violations.first = call.comm.fault
        elif call.running != NULL and call.running.done:
            free(call.running)
            call.running = NULL
            call.finished_ns = call.script.events.now_ns
            script_count_finished(call.script, call.process.rank)
        call = call.next
