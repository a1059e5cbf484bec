# Turns a uccl_scheduler.Plan into a program, refusing any step that would leave its memory.

@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Compiled:
    cdef program.Program code
    cdef bytes algorithm

    def __cinit__(self, plan):
        cdef tuple steps = tuple(plan.steps)
        cdef uint32_t index, waits = sum([len(step.after) for step in steps])
        cdef uint64_t itemsize = plan.call.itemsize
        cdef int world_size = plan.world_size
        self.algorithm = plan.call.algorithm.encode()
        self.code.step_count = len(steps)
        self.code.sizes = [size * itemsize for size in plan.sizes]
        self.code.steps = <program.Step*>calloc(len(steps) + 1, sizeof(program.Step))
        self.code.after = <uint32_t*>calloc(waits + 1, sizeof(uint32_t))
        self.code.heads = <uint32_t*>calloc(len(steps) + 1, sizeof(uint32_t))
        if not (self.code.steps and self.code.after and self.code.heads):
            raise MemoryError()
        for index in range(self.code.step_count):
            self.translate(index, steps[index], itemsize)
            if not self.is_sound(index, world_size):
                raise ValueError(f"step {index} of the plan is impossible: {steps[index]}")
        self.form_queues()

    def __dealloc__(self):
        free(self.code.steps)
        free(self.code.after)
        free(self.code.heads)

    cdef int translate(self, uint32_t index, planned, uint64_t itemsize) except -1:
        cdef program.Step* step = &self.code.steps[index]
        (step.action, step.peer, start, stop, step.source, step.target, after, step.priority,
         step.channel, origin) = planned
        step.offset = start * itemsize
        step.source_offset = step.offset if origin is None else origin * itemsize
        step.length = (stop - start) * itemsize
        step.after_first = step.after_stop = (step - 1).after_stop if index else 0
        for earlier in after:
            self.code.after[step.after_stop] = earlier
            step.after_stop += 1
        return 0

    cdef bint is_sound(self, uint32_t index, int world_size) noexcept:
        cdef const program.Step* step = &self.code.steps[index]
        cdef uint32_t i
        for i in range(step.after_first, step.after_stop):
            if self.code.after[i] >= index:
                return False
        return (
            program.ACTION_SEND <= step.action <= program.ACTION_COMBINE_LAST
            and 0 <= step.peer < world_size
            and 0 <= step.priority < PRIORITIES
            and (step.action == program.ACTION_RECEIVE
                 or self.fits(step.source, step.source_offset, step.length))
            and (step.action == program.ACTION_SEND
                 or (step.target != program.AREA_INPUT
                     and self.fits(step.target, step.offset, step.length))))

    cdef bint fits(self, int area, uint64_t offset, uint64_t length) noexcept:
        return (
            0 <= area < program.AREAS and length <= self.code.sizes[area]
            and offset <= self.code.sizes[area] - length)

    cdef int form_queues(self) except -1:
        cdef program.Step* step
        cdef uint32_t index, queue
        cdef list keys = []
        for index in range(self.code.step_count):
            step = &self.code.steps[index]
            kind = 0 if step.action >= program.ACTION_COPY else (
                2 if step.action == program.ACTION_SEND else 1)
            keys.append((kind, step.peer, step.channel))
        # Queues of one kind are served in the order in which the plan first uses them.
        ordered = list(dict.fromkeys(keys))
        ordered = [key for kind in range(3) for key in ordered if key[0] == kind]
        queues = {key: position for position, key in enumerate(ordered)}
        self.code.queue_count = len(queues)
        for queue in range(self.code.queue_count):
            self.code.heads[queue] = self.code.step_count
        for index in reversed(range(self.code.step_count)):
            step = &self.code.steps[index]
            step.queue = queues[keys[index]]
            step.next = self.code.heads[step.queue]
            self.code.heads[step.queue] = index
        return 0
