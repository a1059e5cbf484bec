from libc.stdint cimport uint32_t
from libc.stdlib cimport free

from cext.base.fault cimport E_MEMORY, OK, Fault, fault_set
from cext.base.list cimport list_first, list_next
from cext.base.threads cimport atomic_get
from cext.collective.kernels cimport Weights
from cext.collective.program cimport (
    ACTION_COPY, ACTION_NARROW, ACTION_RECEIVE, ACTION_SEND, ACTION_WIDEN, AREA_SCRATCH)
from cext.engine.mr_cache cimport mr_describe
from cext.gpu.buffer_pool cimport (
    POOL_DEVICE, POOL_DEVICE_DIRECT, POOL_PINNED, buffer_pool_alloc, buffer_pool_free)
from cext.gpu.cuda cimport cuda, cuda_check, cuda_enter, cuda_leave
from cext.gpu.slices cimport SLICE_BYTES, next_slice_bytes, slices_track

cdef enum:
    # The shape of a thread block, for which uccl_py/_ptx.py writes the kernels.
    BLOCK_THREADS = 256
    BLOCK_ELEMENTS = 4 * BLOCK_THREADS


cdef inline char* source_of(const GpuCall* gpu_call, const Step* step) noexcept nogil:
    return gpu_call.call.areas[step.source] + step.source_offset


cdef inline char* target_of(const GpuCall* gpu_call, const Step* step) noexcept nogil:
    return gpu_call.call.areas[step.target] + step.offset


cdef int copy(
    GpuCall* gpu_call, char* target, const char* source, uint64_t size, Fault* fault,
) noexcept nogil:
    if size == 0 or target == source:
        return OK
    return cuda_check(cuda().copy(target, source, size, gpu_call.stream), "copy an array", fault)


cdef int launch(
    GpuCall* gpu_call, const Kernel* kernel, const Step* step, char* a, char* b, Fault* fault,
) noexcept nogil:
    # The parameters are those of uccl_py/_ptx.py.
    cdef char* target = target_of(gpu_call, step)
    cdef uint64_t count = step.length // kernel.itemsize
    cdef Weights weights = step.weights
    cdef void* parameters[7]
    if step.action == ACTION_NARROW:
        weights.divisor = gpu_call.call.comm.size
    parameters[0], parameters[1], parameters[2], parameters[3] = &target, &a, &b, &count
    parameters[4], parameters[5], parameters[6] = &weights.a, &weights.b, &weights.divisor
    cdef uint64_t blocks = (count + BLOCK_ELEMENTS - 1) // BLOCK_ELEMENTS
    cdef int result = cuda().launch(
        kernel.function, blocks, 1, 1, BLOCK_THREADS, 1, 1, 0, gpu_call.stream, parameters, NULL)
    return cuda_check(result, "start a reduction", fault)


cdef int choose_memory(GpuCall* gpu_call, GpuStep* gpu_step, Fault* fault) noexcept nogil:
    cdef const Step* step = gpu_step.step
    cdef bint sending = step.action == ACTION_SEND
    if sending or step.action == ACTION_RECEIVE:
        gpu_step.mr = gpu_call.mrs[step.source if sending else step.target]
        gpu_step.buffer.data = source_of(gpu_call, step) if sending else target_of(gpu_call, step)
    elif gpu_call.gpu_direct:
        if buffer_pool_alloc(
                gpu_call.pool, step.length, POOL_DEVICE_DIRECT, &gpu_step.staging, fault):
            return fault.code
        if gpu_step.staging.mr == NULL:
            buffer_pool_free(gpu_call.pool, gpu_step.staging)
            gpu_step.staging = NULL
    if gpu_step.mr == NULL and gpu_step.staging == NULL and buffer_pool_alloc(
            gpu_call.pool, step.length, POOL_PINNED, &gpu_step.staging, fault):
        return fault.code
    if gpu_step.staging != NULL:
        gpu_step.mr = gpu_step.staging.mr
        gpu_step.buffer.data = gpu_step.staging.data
    gpu_step.buffer.length = step.length
    mr_describe(gpu_step.mr, &gpu_step.buffer)
    if (gpu_step.staging != NULL and step.action == ACTION_RECEIVE and step.length > SLICE_BYTES
            and not slices_track(&gpu_step.slices, &gpu_step.buffer)):
        return fault_set(fault, E_MEMORY, "out of memory; raise this process's memory limit")
    return OK


cdef int stage_send(GpuCall* gpu_call, GpuStep* gpu_step, Fault* fault) noexcept nogil:
    cdef uint64_t start = gpu_step.staged_bytes
    cdef uint64_t part = next_slice_bytes(start, gpu_step.step.length)
    gpu_step.staged_bytes += part
    gpu_step.buffer.unready_bytes = gpu_step.step.length - gpu_step.staged_bytes
    cdef const char* source = source_of(gpu_call, gpu_step.step)
    return copy(gpu_call, gpu_step.staging.data + start, source + start, part, fault)


cdef int stage_receive(GpuCall* gpu_call, GpuStep* gpu_step, Fault* fault) noexcept nogil:
    cdef uint64_t start = gpu_step.slices.forwarded
    cdef uint64_t stop = gpu_step.size if gpu_step.finishing else atomic_get(&gpu_step.slices.whole)
    if stop <= start:
        return OK
    gpu_step.slices.forwarded = stop
    cdef char* target = target_of(gpu_call, gpu_step.step)
    return copy(gpu_call, target + start, gpu_step.staging.data + start, stop - start, fault)


cdef int reduce_message(GpuCall* gpu_call, GpuStep* gpu_step, Fault* fault) noexcept nogil:
    cdef const Step* step = gpu_step.step
    cdef char* source = source_of(gpu_call, step)
    if gpu_step.staging.kind != POOL_PINNED:
        return launch(gpu_call, &gpu_call.combine, step, source, gpu_step.staging.data, fault)
    # The stream runs in order, so one buffer serves every step. To replace it with a larger one,
    # wait until the stream has finished with it.
    if gpu_call.operand != NULL and gpu_call.operand.size < step.length:
        if cuda_check(cuda().stream_synchronize(gpu_call.stream), "finish a reduction", fault):
            return fault.code
        buffer_pool_free(gpu_call.pool, gpu_call.operand)
        gpu_call.operand = NULL
    if gpu_call.operand == NULL and buffer_pool_alloc(
            gpu_call.pool, step.length, POOL_DEVICE, &gpu_call.operand, fault):
        return fault.code
    return (
        copy(gpu_call, gpu_call.operand.data, gpu_step.staging.data, step.length, fault)
        or launch(gpu_call, &gpu_call.combine, step, source, gpu_call.operand.data, fault))


cdef int enqueue_step(GpuCall* gpu_call, GpuStep* gpu_step, Fault* fault) noexcept nogil:
    cdef const Step* step = gpu_step.step
    cdef char* source = source_of(gpu_call, step)
    if step.action == ACTION_COPY:
        return copy(gpu_call, target_of(gpu_call, step), source, step.length, fault)
    if step.action == ACTION_WIDEN:
        return launch(gpu_call, &gpu_call.widen, step, source, NULL, fault)
    if step.action == ACTION_NARROW:
        return launch(gpu_call, &gpu_call.narrow, step, source, NULL, fault)
    if step.action > ACTION_COPY:
        return launch(gpu_call, &gpu_call.combine, step, target_of(gpu_call, step), source, fault)
    if not gpu_step.posted and choose_memory(gpu_call, gpu_step, fault):
        return fault.code
    if gpu_step.staging == NULL:
        return OK
    if step.action == ACTION_SEND:
        return OK if gpu_step.finishing else stage_send(gpu_call, gpu_step, fault)
    if step.action == ACTION_RECEIVE:
        return stage_receive(gpu_call, gpu_step, fault)
    return reduce_message(gpu_call, gpu_step, fault) if gpu_step.finishing else OK


cdef public int gpu_call_enqueue(GpuCall* gpu_call, Fault* fault) noexcept nogil:
    cdef uint64_t scratch_bytes = gpu_call.call.program.sizes[AREA_SCRATCH]
    cdef int kind = POOL_DEVICE_DIRECT if gpu_call.gpu_direct else POOL_DEVICE
    cdef GpuStep* gpu_step = <GpuStep*>list_first(&gpu_call.batch)
    if scratch_bytes != 0 and gpu_call.scratch == NULL:
        if buffer_pool_alloc(gpu_call.pool, scratch_bytes, kind, &gpu_call.scratch, fault):
            return fault.code
        gpu_call.call.areas[AREA_SCRATCH] = gpu_call.scratch.data
        gpu_call.mrs[AREA_SCRATCH] = gpu_call.scratch.mr
    while gpu_step != NULL:
        if gpu_step.step.length != 0 and enqueue_step(gpu_call, gpu_step, fault):
            return fault.code
        gpu_step = <GpuStep*>list_next(&gpu_step.node)
    return OK


cdef public void gpu_call_free_scratch(GpuCall* gpu_call) noexcept nogil:
    buffer_pool_free(gpu_call.pool, gpu_call.scratch)
    buffer_pool_free(gpu_call.pool, gpu_call.operand)
    gpu_call.scratch = gpu_call.operand = NULL


cdef public void gpu_call_free_buffers(GpuCall* gpu_call) noexcept nogil:
    cdef uint32_t index
    # Only a failure leaves work behind. If the stream has failed too, none of it will run.
    if gpu_call.batch.first != NULL and cuda_enter(gpu_call.pool.context) == 0:
        cuda().stream_synchronize(gpu_call.stream)
        cuda_leave()
    for index in range(gpu_call.call.program.step_count):
        buffer_pool_free(gpu_call.pool, gpu_call.steps[index].staging)
        free(gpu_call.steps[index].slices.filled)
    gpu_call_free_scratch(gpu_call)
