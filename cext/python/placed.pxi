# The memory of a communicator's call, when it is on a GPU or the NIC reaches it in place.

@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Placed:
    cdef Endpoint endpoint      # entered until `close`, and None afterwards
    cdef Placement placement
    cdef MrEntry* pins[2]           # of the input and the output
    cdef GpuCall* job               # NULL on the host
    cdef tuple arrays           # whose streams the job uses
    cdef bint closing

    def __dealloc__(self):
        self.close()

    cdef void close(self) noexcept:
        # Once the run is done. Neither the GPU nor the NIC uses the arrays after it returns.
        if self.endpoint is None or engine_inherited(self.endpoint.engine):
            return
        if self.closing:
            while self.endpoint is not None:    # another thread is at it
                with nogil:
                    sched_yield()
            return
        self.closing = True
        with nogil:
            gpu_call_free(self.job)
            mr_release(self.pins[0])
            mr_release(self.pins[1])
        cdef Endpoint endpoint = self.endpoint
        self.endpoint = self.arrays = None
        endpoint.leave()

    cdef int register(
        self, Endpoint endpoint, const Py_buffer* source, const Py_buffer* target,
    ) except -1:
        cdef int area
        cdef MrEntry* pin
        endpoint.enter()
        self.endpoint = endpoint
        self.pins[program.AREA_INPUT] = pin = endpoint.memory.pin_for(source)
        if not is_alias(target):
            self.pins[program.AREA_OUTPUT] = endpoint.memory.pin_for(target)
        else:
            self.pins[program.AREA_OUTPUT] = shared(pin)
        for area in range(2):
            pin = self.pins[area]
            if pin != NULL:
                self.placement.areas[area] = Reach(
                    packet.MEMORY_REGISTERED, pin.registration.lkey, pin.registration.rkey)
        return 0

    cdef int make_job(
        self, tuple arrays, const signature.Signature* call, uint32_t steps,
    ) except -1:
        # The job works on the first array's stream, which is made to follow the other's.
        cdef Foreign first = arrays[0], last = arrays[len(arrays) - 1]
        cdef Store* store = self.endpoint.memory.store_of(first.gpu)
        cdef Fault fault
        cdef GpuCall* job = gpu_call_create(store, steps)
        if job == NULL:
            raise MemoryError()
        self.job, self.arrays, self.placement.delegate = job, arrays, &job.delegate
        job.stream = first.stream
        job.pins[0], job.pins[1] = self.pins[0], self.pins[1]
        job.gpu_direct = self.pins[0] != NULL or self.pins[1] != NULL
        with first.gpu:
            if last is not first:
                check(stream_follow(first.stream, last.stream, &fault), &fault)
            if signature.call_reduces(call.call):
                choose_kernels(job, first.gpu, call)
        return 0


cdef int choose_kernels(GpuCall* job, Gpu gpu, const signature.Signature* call) except -1:
    cdef const kernels.Kernels* of_type = kernels.kernels_for(call.type, True)
    cdef int op = call.op
    if op == kernels.OP_AVG and of_type.average == NULL:
        job.widen = Kernel(gpu.kernel("widen", of_type), of_type.itemsize)
        job.narrow = Kernel(gpu.kernel("narrow", of_type), of_type.itemsize)
        op, of_type = kernels.OP_SUM, kernels.kernels_for(of_type.wide_type, True)
    job.combine = Kernel(gpu.kernel(kernels.op_name(op), of_type), of_type.itemsize)
    return 0


cdef inline bint is_alias(const Py_buffer* target) noexcept:
    # Whether it only repeats the input, as for a call in place.
    return <void*>target.obj == NULL and target.len != 0


cdef Placed place(
    Endpoint endpoint, const Py_buffer* source, const Py_buffer* target,
    const signature.Signature* call, uint32_t steps,
):
    # None if the memory is plain.
    cdef Foreign input = gpu_array(source)
    cdef Foreign output = input if is_alias(target) else gpu_array(target)
    cdef bint on_gpu = input is not None or output is not None
    if not on_gpu and (
            max(source.len, target.len) < REGISTER_HOST_BYTES
            or not engine_reaches_memory(endpoint.engine)):
        return None
    cdef Placed placed = Placed.__new__(Placed)
    placed.register(endpoint, source, target)
    if on_gpu:
        placed.make_job(tuple([x for x in (input, output) if x is not None]), call, steps)
    return placed
