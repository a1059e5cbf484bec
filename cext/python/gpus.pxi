# The process's GPUs. What is made here is small, and lasts until the process ends.

cdef enum:
    IDLE_STREAMS_MAX = 256

cdef dict GPUS = {}


@cython.final
@cython.auto_pickle(False)
cdef class Gpu:
    # In a `with` block its primary context is current, which is the one that PyTorch and CuPy use.
    cdef void* context
    cdef list idle_streams
    cdef dict functions         # of its kernels, by name; empty until they are loaded

    def __enter__(self):
        check_cuda(cuda_enter(self.context), "use the GPU's context")

    def __exit__(self, *exception):
        cuda_leave()

    cdef void* take_stream(self) except NULL:
        # Every array has a stream of its own, so that none waits for another's producer.
        cdef void* stream
        while self.idle_streams:
            stream = <void*><uintptr_t>self.idle_streams.pop()
            # One whose array was never used may still be waiting for that array's producer.
            if len(self.idle_streams) < IDLE_STREAMS_MAX and cuda().stream_query(stream) == 0:
                return stream
            cuda().stream_destroy(stream)
        # At a lower priority, each step of a collective would wait for a large kernel to end.
        check_cuda(
            cuda().stream_create(&stream, STREAM_NON_BLOCKING, STREAM_PRIORITY_HIGHEST),
            "make a stream")
        return stream

    cdef int load_kernels(self) except -1:
        # All at once, since loading any waits for the kernels that are running.
        cdef const char* text
        cdef void* module
        cdef void* function
        cdef int result
        if self.functions:
            return 0
        ptx, functions = _ptx.module(), {}
        text = ptx
        with nogil:
            result = cuda().module_load(&module, text)
        check_cuda(result, "compile the reductions, which needs libnvidia-ptxjitcompiler.so.1")
        for name in re.findall(rb"\.entry (\w+)", ptx):
            text = name
            with nogil:
                result = cuda().module_function(&function, module, text)
            check_cuda(result, "load a reduction")
            functions[name] = <uintptr_t>function
        self.functions = functions
        return 0

    cdef void* kernel(self, const char* action, const kernels.Kernels* of_type) except NULL:
        self.load_kernels()
        return <void*><uintptr_t>self.functions[<bytes>action + b"_" + <bytes>of_type.name]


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
    gpu.idle_streams, gpu.functions = [], {}
    check_cuda(
        cuda().device_get(&device, ordinal) or cuda().context_retain(&gpu.context, device),
        "open the array's GPU")
    return GPUS.setdefault(ordinal, gpu)


cdef int load_kernels_early() except -1:
    # On the thread's current GPU, if it has one, before any kernel can be waiting for a collective.
    cdef Fault fault
    cdef Gpu gpu
    cdef int device
    if cuda_load(&fault) == OK and cuda().context_device(&device) == 0:
        # The first reduction on the GPU raises the error again. There may never be one.
        with contextlib.suppress(_errors.DeviceError, MemoryError):
            gpu = gpu_numbered(device)
            with gpu:
                gpu.load_kernels()
    return 0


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
