# Turns a uccl_scheduler.Plan into a program, refusing any step that would leave its memory.

@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Compiled:
    cdef program.Program code

    def __cinit__(self, plan, int world_size, uint64_t count, uint64_t itemsize):
        cdef tuple steps = tuple(plan.steps)
        cdef uint32_t index, waits = sum([len(step.after) for step in steps])
        self.code.step_count = len(steps)
        self.code.scratch_bytes = plan.scratch * itemsize
        self.code.steps = <program.Step*>calloc(len(steps) + 1, sizeof(program.Step))
        self.code.after = <uint32_t*>calloc(waits + 1, sizeof(uint32_t))
        self.code.heads = <uint32_t*>calloc(2 * world_size + 1, sizeof(uint32_t))
        if not (self.code.steps and self.code.after and self.code.heads):
            raise MemoryError()
        for index in range(self.code.step_count):
            self.translate(index, steps[index], itemsize)
            if not self.is_sound(index, world_size, count * itemsize):
                raise ValueError(f"step {index} of the plan is impossible: {steps[index]}")
        self.form_queues()

    def __dealloc__(self):
        free(self.code.steps)
        free(self.code.after)
        free(self.code.heads)

    cdef int translate(self, uint32_t index, planned, uint64_t itemsize) except -1:
        cdef program.Step* step = &self.code.steps[index]
        (step.action, step.peer, start, stop, step.source, step.target, after,
         step.priority) = planned
        step.offset = start * itemsize
        step.length = (stop - start) * itemsize
        step.after_first = step.after_stop = (step - 1).after_stop if index else 0
        for earlier in after:
            self.code.after[step.after_stop] = earlier
            step.after_stop += 1
        return 0

    cdef bint is_sound(self, uint32_t index, int world_size, uint64_t size) noexcept:
        cdef const program.Step* step = &self.code.steps[index]
        cdef uint32_t i
        for i in range(step.after_first, step.after_stop):
            if self.code.after[i] >= index:
                return False
        return (
            program.ACTION_SEND <= step.action <= program.ACTION_COPY
            and 0 <= step.peer < world_size
            and 0 <= step.priority < PRIORITIES
            and (step.action == program.ACTION_RECEIVE or self.fits(step, step.source, size))
            and (step.action == program.ACTION_SEND
                 or (step.target != program.AREA_INPUT and self.fits(step, step.target, size))))

    cdef bint fits(self, const program.Step* step, int area, uint64_t size) noexcept:
        if area == program.AREA_SCRATCH:
            size = self.code.scratch_bytes
        return 0 <= area < program.AREAS and step.length <= size >= step.offset + step.length

    cdef int form_queues(self) except -1:
        cdef program.Step* step
        cdef uint32_t index, queue
        cdef list keys = []
        for index in range(self.code.step_count):
            step = &self.code.steps[index]
            if step.action == program.ACTION_COPY:
                keys.append((0, 0))
            else:
                keys.append((2 if step.action == program.ACTION_SEND else 1, step.peer))
        queues = {key: position for position, key in enumerate(sorted(set(keys)))}
        self.code.queue_count = len(queues)
        for queue in range(self.code.queue_count):
            self.code.heads[queue] = self.code.step_count
        for index in reversed(range(self.code.step_count)):
            step = &self.code.steps[index]
            step.queue = queues[keys[index]]
            step.next = self.code.heads[step.queue]
            self.code.heads[step.queue] = index
        return 0
