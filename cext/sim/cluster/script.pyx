from cext.sim.cluster.process cimport process_defer
from cext.sim.events cimport events_add


cdef void on_local(void* script, void* step) noexcept nogil:
    script_done(<Script*>script, <ScriptStep*>step)


cdef void on_resumed(void* script, void* end) noexcept nogil:
    advance(<Script*>script, <End*>end)


cdef void advance(Script* script, End* end) noexcept nogil:
    cdef ScriptStep* step
    while end.next != script.step_count and end.inflight < end.depth:
        step = &script.steps[end.next]
        if step.waiting != 0 or process_defer(&script.processes[end.rank], on_resumed, script, end):
            return
        end.next = step.next
        end.inflight += 1
        if script_is_local(script, step.end):
            events_add(script.events, 0, on_local, script, step)
        else:
            script.start_step(script.transport, step)


cdef void count_down(void* owner, void* subject) noexcept nogil:
    cdef Script* script = <Script*>owner
    cdef ScriptStep* step = <ScriptStep*>subject
    step.waiting -= 1
    if step.waiting == 0:
        advance(script, &script.ends[step.end])
    elif step.waiting == 1 and step.delay_ns != 0:
        events_add(script.events, script.events.now_ns + step.delay_ns, count_down, script, step)


cdef inline bint waits_for_start(const ScriptStep* step) noexcept nogil:
    return step.waits == 0 and (step.end % 2 == 0 or step.delay_ns != 0)


cdef public void script_prepare(Script* script) noexcept nogil:
    cdef uint32_t i
    cdef ScriptStep* step
    script.unfinished += script.step_count
    for i in range(script.step_count):
        step = &script.steps[i]
        step.waiting = step.waits + (step.delay_ns != 0) + waits_for_start(step)
    for i in range(script.end_count):
        script.ends[i].next = script.ends[i].first
        advance(script, &script.ends[i])


cdef public void script_start(Script* script) noexcept nogil:
    cdef uint32_t i
    for i in range(script.step_count):
        if waits_for_start(&script.steps[i]):
            count_down(script, &script.steps[i])


cdef public void script_done(Script* script, ScriptStep* step) noexcept nogil:
    cdef End* end = &script.ends[step.end]
    cdef uint32_t i
    end.inflight -= 1
    end.finished_ns = script.events.now_ns
    for i in range(step.first_dependent, (step + 1).first_dependent):
        count_down(script, &script.steps[script.dependents[i]])
    advance(script, end)
    script_count_finished(script, end.rank)
