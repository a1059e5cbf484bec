from libc.stdint cimport uint32_t
from libc.stdlib cimport free

from cext.collective.executor cimport comm_start
from cext.collective.kernels cimport Kernels
from cext.collective.program cimport ACTION_COPY, ACTION_RECEIVE, ACTION_REDUCE, AREA_INPUT, Step
from cext.sim.cluster.fleet cimport member_enter
from cext.sim.cluster.script cimport script_count_finished
from cext.sim.events cimport EventQueue, events_add

cdef Kernels idle_kernels


cdef void combine_nothing(char* target, const char* a, const char* b, size_t count) noexcept nogil:
    pass


cdef public void part_enlist(Part* part) noexcept nogil:
    cdef Step* step
    cdef uint32_t i
    idle_kernels.itemsize = 1
    idle_kernels.combine[part.signature.op] = combine_nothing
    for i in range(part.program.step_count):
        step = &part.program.steps[i]
        if step.action == ACTION_RECEIVE:
            step.action = ACTION_REDUCE
            step.source = AREA_INPUT
        elif step.action >= ACTION_COPY:
            step.length = 0
    part.next = <Part*>part.member.parts
    part.member.parts = part


cdef void on_start(void* owner, void* subject) noexcept nogil:
    cdef Part* part = <Part*>owner
    part.run = comm_start(
        member_enter(part.member), &part.comm, &part.signature, part.program, part.memory,
        part.memory, NULL)
    if part.run != NULL:
        part.run.kernels = &idle_kernels


cdef public void part_start(Part* part) noexcept nogil:
    cdef EventQueue* agenda = part.member.fleet.script.agenda
    part.member.fleet.script.unfinished += 1
    events_add(agenda, agenda.now_ns + part.delay_ns, on_start, part, NULL)


cdef public void parts_review(Member* member) noexcept nogil:
    cdef EventQueue* agenda = member.fleet.script.agenda
    cdef Part* part = <Part*>member.parts
    while part != NULL:
        if part.comm.fault.code != 0:
            agenda.verdict.breach = part.comm.fault
        elif part.run != NULL and part.run.done:
            free(part.run)
            part.run = NULL
            part.finished_ns = agenda.now_ns
            script_count_finished(member.fleet.script, member.process.rank)
        part = part.next
