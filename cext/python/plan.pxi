# Compiles a uccl_scheduler.Plan into the program that the executor runs, and refuses any step that
# would reach outside its memory. The cluster simulator includes this file too, so it uses none of
# the binding's other parts.

cimport cython
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport calloc, free

from cext.collective cimport program
from cext.collective.kernels cimport weights_for
from cext.core.packet cimport PRIORITIES

cdef enum:
    # The kinds of a program's queues, in the order in which the executor serves them.
    QUEUE_LOCAL
    QUEUE_RECEIVE
    QUEUE_SEND


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Program:
    cdef program.Program raw
    cdef bytes algorithm
    cdef uint64_t itemsizes[program.AREAS]

    def __cinit__(self, plan):
        cdef uint32_t index, count = len(plan.steps)
        cdef list waits = []
        cdef int world_size = plan.world_size
        self.algorithm = plan.call.algorithm.encode()
        self.raw.step_count = count
        if plan.queue_depth < 1:
            raise ValueError(f"a plan's queue_depth must be at least 1, not {plan.queue_depth}")
        self.raw.queue_depth = plan.queue_depth
        self.itemsizes = plan.itemsizes
        self.raw.sizes = [size * itemsize for size, itemsize in zip(plan.sizes, plan.itemsizes)]
        self.raw.steps = <program.Step*>calloc(count + 1, sizeof(program.Step))
        self.raw.heads = <uint32_t*>calloc(count + 1, sizeof(uint32_t))
        if not (self.raw.steps and self.raw.heads):
            raise MemoryError()
        for index, step in enumerate(plan.steps):
            if not (self.translate(index, step, waits) and self.is_valid(index, world_size)):
                raise ValueError(f"step {index} of the plan is impossible: {step}")
        self.raw.after = <uint32_t*>calloc(len(waits) + 1, sizeof(uint32_t))
        if not self.raw.after:
            raise MemoryError()
        for index in range(len(waits)):
            self.raw.after[index] = waits[index]
        self.build_queues(world_size)

    def __dealloc__(self):
        free(self.raw.steps)
        free(self.raw.after)
        free(self.raw.heads)

    cdef bint translate(self, uint32_t index, planned, list waits) except -1:
        # Fills in one step, and appends the steps that it waits for to `waits`. Returns False if it
        # would reach outside its memory, or wait for a later step.
        cdef program.Step* step = &self.raw.steps[index]
        cdef uint64_t start, stop, first
        cdef uint32_t a_ranks, b_ranks
        (step.action, step.peer, start, stop, step.source, step.target, after, step.priority,
         step.channel, origin, (a_ranks, b_ranks)) = planned[:]
        first = start if origin is None else origin
        step.after_first = len(waits)
        for earlier in after:
            if <uint32_t>earlier >= index:
                return False
            waits.append(earlier)
        step.after_stop = len(waits)
        if step.action == program.ACTION_SEND:
            step.target = step.source
        elif step.action == program.ACTION_RECEIVE:
            step.source = step.target
        if not (self.fits(step.source, first, stop - start) and (
                step.action == program.ACTION_SEND or self.fits(step.target, start, stop - start))):
            return False
        step.offset = start * self.itemsizes[step.target]
        step.source_offset = first * self.itemsizes[step.source]
        step.length = (stop - start) * min(self.itemsizes[step.source], self.itemsizes[step.target])
        step.weights = weights_for(
            a_ranks, b_ranks,
            step.action == program.ACTION_REDUCE_LAST or step.action == program.ACTION_COMBINE_LAST)
        return True

    cdef bint is_valid(self, uint32_t index, int world_size) noexcept:
        cdef const program.Step* step = &self.raw.steps[index]
        cdef uint64_t source = self.itemsizes[step.source], target = self.itemsizes[step.target]
        return (
            program.ACTION_SEND <= step.action <= program.ACTION_NARROW
            and 0 <= step.peer < world_size
            and 0 <= step.priority < PRIORITIES
            and (step.action == program.ACTION_SEND or step.target != program.AREA_INPUT)
            and (step.action == program.ACTION_WIDEN) == (source < target)
            and (step.action == program.ACTION_NARROW) == (source > target))

    cdef bint fits(self, int area, uint64_t first, uint64_t count) except -1:
        if not 0 <= area < program.AREAS:
            return False
        cdef uint64_t size = self.raw.sizes[area] // self.itemsizes[area]
        return count <= size and first <= size - count

    cdef int build_queues(self, int world_size) except -1:
        # Links the steps with one kind, peer and channel into a queue.
        cdef program.Step* step
        cdef uint32_t index, queue
        cdef int kind
        cdef list keys = []
        for index in range(self.raw.step_count):
            step = &self.raw.steps[index]
            kind = QUEUE_LOCAL if step.action >= program.ACTION_COPY else (
                QUEUE_SEND if step.action == program.ACTION_SEND else QUEUE_RECEIVE)
            keys.append((kind, step.peer, step.channel))
        # Queues of one kind are served in the order in which the plan first uses them.
        ordered = sorted(dict.fromkeys(keys), key=lambda key: key[0])
        queues = {key: position for position, key in enumerate(ordered)}
        self.raw.queue_count = len(queues)
        destinations = {key[1] for key in ordered if key[0] == QUEUE_SEND}
        self.raw.sends_to_all = len(destinations) == world_size - 1
        for queue in range(self.raw.queue_count):
            self.raw.heads[queue] = self.raw.step_count
        for index in reversed(range(self.raw.step_count)):
            step = &self.raw.steps[index]
            step.queue = queues[keys[index]]
            step.next = self.raw.heads[step.queue]
            self.raw.heads[step.queue] = index
        return 0
