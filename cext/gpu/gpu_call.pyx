from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport free

from cext.base.fault cimport E_MEMORY, OK, Fault, fault_set
from cext.base.list cimport list_first, list_next
from cext.base.threads cimport atomic_get
from cext.collective.kernels cimport Weights
from cext.collective.program cimport (
    ACTION_COPY, ACTION_NARROW, ACTION_RECEIVE, ACTION_SEND, ACTION_WIDEN, AREA_SCRATCH)
from cext.engine.mr_cache cimport mr_describe
from cext.gpu.blocks cimport BLOCK_DEVICE, BLOCK_DEVICE_DIRECT, BLOCK_PINNED, block_give, block_take
from cext.gpu.cuda cimport cuda, cuda_check, cuda_enter, cuda_leave
from cext.gpu.slices cimport SLICE_BYTES, arrivals_watch, next_slice

cdef enum:
    # As in uccl_py/_ptx.py
    THREADS = 256
    BLOCK_ELEMENTS = 4 * THREADS


cdef inline char* source_of(const GpuCall* job, const Step* step) noexcept nogil:
    return job.run.areas[step.source] + step.source_offset


cdef inline char* target_of(const GpuCall* job, const Step* step) noexcept nogil:
    return job.run.areas[step.target] + step.offset


cdef int copy(
    GpuCall* job, char* target, const char* source, uint64_t size, Fault* fault,
) noexcept nogil:
    if size == 0 or target == source:
        return OK
    return cuda_check(cuda().copy(target, source, size, job.stream), "copy an array", fault)


cdef int launch(
    GpuCall* job, const Kernel* kernel, const Step* step, char* a, char* b, Fault* fault,
) noexcept nogil:
    # The parameters are those of uccl_py/_ptx.py.
    cdef char* target = target_of(job, step)
    cdef uint64_t count = step.length // kernel.itemsize
    cdef Weights weights = step.weights
    cdef void* parameters[7]
    if step.action == ACTION_NARROW:
        weights.divisor = job.run.comm.size
    parameters[0], parameters[1], parameters[2], parameters[3] = &target, &a, &b, &count
    parameters[4], parameters[5], parameters[6] = &weights.a, &weights.b, &weights.divisor
    cdef int result = cuda().launch(
        kernel.function, (count + BLOCK_ELEMENTS - 1) // BLOCK_ELEMENTS, 1, 1, THREADS, 1, 1, 0,
        job.stream, parameters, NULL)
    return cuda_check(result, "start a reduction", fault)


cdef int choose_memory(GpuCall* job, Item* item, Fault* fault) noexcept nogil:
    cdef const Step* step = item.step
    cdef bint sending = step.action == ACTION_SEND
    if sending or step.action == ACTION_RECEIVE:
        item.pin = job.pins[step.source if sending else step.target]
        item.buffer.data = source_of(job, step) if sending else target_of(job, step)
    elif job.gpu_direct:
        if block_take(job.store, step.length, BLOCK_DEVICE_DIRECT, &item.block, fault):
            return fault.code
        if item.block.pin == NULL:
            block_give(job.store, item.block)
            item.block = NULL
    if item.pin == NULL and item.block == NULL and block_take(
            job.store, step.length, BLOCK_PINNED, &item.block, fault):
        return fault.code
    if item.block != NULL:
        item.pin = item.block.pin
        item.buffer.data = item.block.data
    item.buffer.length = step.length
    mr_describe(item.pin, &item.buffer)
    if (item.block != NULL and step.action == ACTION_RECEIVE and step.length > SLICE_BYTES
            and not arrivals_watch(&item.arrivals, &item.buffer)):
        return fault_set(fault, E_MEMORY, "out of memory; raise this process's memory limit")
    return OK


cdef int stage_send(GpuCall* job, Item* item, Fault* fault) noexcept nogil:
    cdef uint64_t start = item.copied
    cdef uint64_t part = next_slice(start, item.step.length)
    item.copied += part
    item.buffer.unready_bytes = item.step.length - item.copied
    return copy(job, item.block.data + start, source_of(job, item.step) + start, part, fault)


cdef int stage_receive(GpuCall* job, Item* item, Fault* fault) noexcept nogil:
    cdef uint64_t start = item.arrivals.forwarded
    cdef uint64_t stop = item.size if item.closing else atomic_get(&item.arrivals.whole)
    if stop <= start:
        return OK
    item.arrivals.forwarded = stop
    return copy(
        job, target_of(job, item.step) + start, item.block.data + start, stop - start, fault)


cdef int reduce_message(GpuCall* job, Item* item, Fault* fault) noexcept nogil:
    cdef const Step* step = item.step
    if item.block.kind != BLOCK_PINNED:
        return launch(job, &job.combine, step, source_of(job, step), item.block.data, fault)
    # The stream runs in order, so one landing serves them all, and a larger can wait for it.
    if job.landing != NULL and job.landing.size < step.length:
        if cuda_check(cuda().stream_synchronize(job.stream), "finish a reduction", fault):
            return fault.code
        block_give(job.store, job.landing)
        job.landing = NULL
    if job.landing == NULL and block_take(
            job.store, step.length, BLOCK_DEVICE, &job.landing, fault):
        return fault.code
    return (
        copy(job, job.landing.data, item.block.data, step.length, fault)
        or launch(job, &job.combine, step, source_of(job, step), job.landing.data, fault))


cdef int enqueue(GpuCall* job, Item* item, Fault* fault) noexcept nogil:
    cdef const Step* step = item.step
    if step.action == ACTION_COPY:
        return copy(job, target_of(job, step), source_of(job, step), step.length, fault)
    if step.action == ACTION_WIDEN:
        return launch(job, &job.widen, step, source_of(job, step), NULL, fault)
    if step.action == ACTION_NARROW:
        return launch(job, &job.narrow, step, source_of(job, step), NULL, fault)
    if step.action > ACTION_COPY:
        return launch(job, &job.combine, step, target_of(job, step), source_of(job, step), fault)
    if not item.posted and choose_memory(job, item, fault):
        return fault.code
    if item.block == NULL:
        return OK
    if step.action == ACTION_SEND:
        return OK if item.closing else stage_send(job, item, fault)
    if step.action == ACTION_RECEIVE:
        return stage_receive(job, item, fault)
    return reduce_message(job, item, fault) if item.closing else OK


cdef public int gpu_call_enqueue(GpuCall* job, Fault* fault) noexcept nogil:
    cdef uint64_t scratch_bytes = job.run.program.sizes[AREA_SCRATCH]
    cdef int kind = BLOCK_DEVICE_DIRECT if job.gpu_direct else BLOCK_DEVICE
    cdef Item* item = <Item*>list_first(&job.batch)
    if scratch_bytes != 0 and job.scratch == NULL:
        if block_take(job.store, scratch_bytes, kind, &job.scratch, fault):
            return fault.code
        job.run.areas[AREA_SCRATCH] = job.scratch.data
        job.pins[AREA_SCRATCH] = job.scratch.pin
    while item != NULL:
        if item.step.length != 0 and enqueue(job, item, fault):
            return fault.code
        item = <Item*>list_next(&item.link)
    return OK


cdef public void gpu_call_give_scratch(GpuCall* job) noexcept nogil:
    block_give(job.store, job.scratch)
    block_give(job.store, job.landing)
    job.scratch = job.landing = NULL


cdef public void gpu_call_clear(GpuCall* job) noexcept nogil:
    cdef uint32_t index
    # Only a failure leaves work behind. If the stream has failed too, none of it will run.
    if job.batch.first != NULL and cuda_enter(job.store.context) == 0:
        cuda().stream_synchronize(job.stream)
        cuda_leave()
    for index in range(job.run.program.step_count):
        block_give(job.store, job.items[index].block)
        free(job.items[index].arrivals.filled)
    gpu_call_give_scratch(job)
