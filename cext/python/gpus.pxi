# The process's GPUs. What is made here is small, and lasts until the process ends.

cdef dict GPUS = {}


@cython.final
@cython.auto_pickle(False)
cdef class Gpu:
    # In a `with` block its primary context is current, which is the one that PyTorch and CuPy use.
    cdef void* context
    cdef list idle_streams
    cdef dict reductions        # by type and operation

    def __enter__(self):
        check_cuda(cuda_enter(self.context), "use the GPU's context")

    def __exit__(self, *exception):
        cuda_leave()

    cdef void* take_stream(self) except NULL:
        # Every array has a stream of its own, so that none waits for another's producer.
        cdef void* stream
        if self.idle_streams:
            return <void*><uintptr_t>self.idle_streams.pop()
        # At a lower priority, each step of a collective would wait for a large kernel to end.
        check_cuda(
            cuda().stream_create(&stream, STREAM_NON_BLOCKING, STREAM_PRIORITY_HIGHEST),
            "make a stream")
        return stream

    cdef void* reduction(self, int code, int op) except NULL:
        cdef const kernels.Kernels* host = kernels.kernels_for(code, True)
        cdef const char* text
        cdef void* module
        cdef void* function
        cdef int result
        if (code, op) not in self.reductions:
            ptx = _ptx.reduction(text_of(host.name), host.itemsize, text_of(kernels.op_name(op)))
            text = ptx
            with nogil:
                result = (
                    cuda().module_load(&module, text)
                    or cuda().module_function(&function, module, "reduce"))
            check_cuda(result, "compile a reduction, which needs libnvidia-ptxjitcompiler.so.1")
            self.reductions[code, op] = <uintptr_t>function
        return <void*><uintptr_t>self.reductions[code, op]


cdef int check_cuda(int result, const char* action) except -1:
    cdef Fault fault
    return check(cuda_check(result, action, &fault), &fault)


cdef int load_cuda() except -1:
    cdef Fault fault
    if GPUS:
        return 0
    check(cuda_load(&fault), &fault)
    return check_cuda(cuda().init(0), "start")


def has_gpu():
    """Whether this process may use a GPU. It does not start CUDA, which would spoil a fork."""
    cdef Fault fault
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and cuda_load(&fault) == OK


cdef Gpu gpu_numbered(int ordinal):
    cdef Gpu gpu = GPUS.get(ordinal)
    cdef int device
    if gpu is not None:
        return gpu
    load_cuda()
    gpu = Gpu.__new__(Gpu)
    gpu.idle_streams, gpu.reductions = [], {}
    check_cuda(
        cuda().device_get(&device, ordinal) or cuda().context_retain(&gpu.context, device),
        "open the array's GPU")
    return GPUS.setdefault(ordinal, gpu)


cdef Gpu gpu_holding(const char* address):
    cdef int ordinal
    load_cuda()
    check_cuda(
        cuda().pointer_attribute(&ordinal, POINTER_DEVICE_ORDINAL, address),
        "find the array's memory on any GPU")
    return gpu_numbered(ordinal)


cdef int await_stream(void* stream) except -1:
    cdef bint idle = False
    cdef Fault fault
    cdef int code
    while not idle:
        with nogil:
            code = stream_await(stream, clock_ns() + WAIT_SLICE_NS, &idle, &fault)
        check(code, &fault)
        PyErr_CheckSignals()
    return 0
