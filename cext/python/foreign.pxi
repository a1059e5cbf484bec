# Other libraries' arrays, seen through DLPack or __cuda_array_interface__.

cdef dict DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Foreign:
    # A C-contiguous array. It offers the buffer protocol, so the rest of the binding borrows it as
    # it does any other, and asks `gpu_array` before using the address.
    cdef object capsule     # never marked as used, so its own destructor releases the memory
    cdef char* data
    cdef bint read_only
    cdef Gpu gpu            # None on the host
    cdef void* stream       # follows the work that the producer had queued when it was adopted
    cdef readonly object origin
    cdef readonly str dtype
    cdef readonly tuple shape
    cdef readonly Py_ssize_t ndim, size, itemsize, nbytes

    def __dealloc__(self):
        if self.stream != NULL:
            self.gpu.idle_streams.append(<uintptr_t>self.stream)

    def __getbuffer__(self, Py_buffer* view, int flags):
        view.obj = self
        view.buf = self.data
        view.len = self.nbytes
        view.readonly = self.read_only
        view.itemsize = self.itemsize
        view.format = NULL
        view.suboffsets = NULL
        view.ndim = 1
        view.shape = &self.size
        view.strides = &self.itemsize

    cdef int lay_out(self, tuple shape, strides, Py_ssize_t itemsize, str role) except -1:
        # `strides` is in bytes, or None.
        cdef Py_ssize_t axis
        cdef bint gaps = False
        self.shape, self.ndim, self.itemsize, self.size = shape, len(shape), itemsize, 1
        for axis in reversed(range(self.ndim)):
            if strides is not None and shape[axis] != 1 and strides[axis] != self.size * itemsize:
                gaps = True
            self.size *= shape[axis]
        self.nbytes = self.size * itemsize
        if gaps and self.size != 0:
            raise _errors.UsageError(
                f"{role} is not C-contiguous; pass a copy made by .contiguous() or "
                "ascontiguousarray()")
        return 0

    cdef int take_capsule(self, capsule, str role) except -1:
        cdef const dlpack.Versioned* versioned
        cdef const dlpack.Tensor* tensor
        self.capsule = capsule
        if PyCapsule_IsValid(capsule, "dltensor_versioned"):
            versioned = <dlpack.Versioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
            if versioned.major != 1:
                raise _errors.UsageError(
                    f"{role} uses DLPack {versioned.major}, though it was asked for version 1")
            # Whatever was written to a copy would be lost.
            self.read_only = versioned.flags & (dlpack.FLAG_READ_ONLY | dlpack.FLAG_COPIED) != 0
            tensor = &versioned.tensor
        else:
            tensor = <dlpack.Tensor*>PyCapsule_GetPointer(capsule, "dltensor")
        if tensor.bits * tensor.lanes % 8:
            raise _errors.UsageError(
                f"{role} has elements of {tensor.bits} bits; pass a view of it as uint8")
        kind = DLPACK_KINDS.get(tensor.code) if tensor.lanes == 1 else None
        self.dtype = f"{kind}{tensor.bits}" if kind else f"number {tensor.code} of DLPack"
        self.data = tensor.data + tensor.byte_offset
        cdef Py_ssize_t axis, itemsize = tensor.bits * tensor.lanes // 8
        strides = None
        if tensor.strides != NULL:
            strides = [tensor.strides[axis] * itemsize for axis in range(tensor.ndim)]
        shape = tuple([tensor.shape[axis] for axis in range(tensor.ndim)])
        return self.lay_out(shape, strides, itemsize, role)

    cdef int take_dlpack(self, str role) except -1:
        cdef int place, ordinal
        place, ordinal = self.origin.__dlpack_device__()
        if place in (dlpack.DEVICE_CPU, dlpack.DEVICE_PINNED):
            return self.take_capsule(export(self.origin, None, role), role)
        if place not in (dlpack.DEVICE_CUDA, dlpack.DEVICE_MANAGED):
            raise _errors.UsageError(
                f"{role} is on a device of DLPack's type {place}; copy it to the host or to an "
                "NVIDIA GPU")
        self.gpu = gpu_numbered(ordinal)
        # The context also selects the device whose current stream the producer looks at.
        with self.gpu:
            self.stream = self.gpu.take_stream()
            return self.take_capsule(export(self.origin, <uintptr_t>self.stream, role), role)

    cdef int take_interface(self, interface, str role) except -1:
        cdef Fault fault
        cdef int result
        dtype = numpy.dtype(interface["typestr"])
        if dtype.hasobject or interface.get("mask") is not None:
            raise _errors.UsageError(f"{role} is masked or holds objects; pass plain data")
        self.dtype = str(dtype)
        self.data = <char*><uintptr_t>(interface["data"][0] or 0)
        self.read_only = interface["data"][1]
        self.lay_out(tuple(interface["shape"]), interface.get("strides"), dtype.itemsize, role)
        if self.nbytes == 0:
            return 0
        self.gpu = gpu_holding(self.data)
        with self.gpu:
            self.stream = self.gpu.take_stream()
            if interface.get("stream") is not None:
                leader = <void*><uintptr_t>interface["stream"]
                check(stream_follow(self.stream, leader, &fault), &fault)
            elif interface["version"] < 3:
                # It cannot say which stream is writing it.
                with nogil:
                    result = cuda().context_synchronize()
                check_cuda(result, "finish the GPU's work")
        return 0


cdef object export(array, stream, str role):
    if getattr(array, "requires_grad", False):
        array = array.detach()
    try:
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:
            return array.__dlpack__(stream=stream)
    except BufferError as error:
        raise _errors.UsageError(f"{role} cannot be shared through DLPack: {error}") from None


cdef object adopt(array, str role):
    # A Foreign for an array with either protocol; anything else as it is.
    cdef Foreign foreign
    if isinstance(array, (ndarray, Foreign, bytes, bytearray, memoryview)):
        return array
    foreign = Foreign.__new__(Foreign)
    foreign.origin = array
    if hasattr(array, "__dlpack__"):
        foreign.take_dlpack(role)
    elif (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
        foreign.take_interface(interface, role)
    else:
        return array
    return foreign


cdef Foreign gpu_array(const Py_buffer* view):
    # The array behind a borrowed buffer, if it has memory on a GPU.
    if view.len == 0 or <void*>view.obj == NULL or type(<object>view.obj) is not Foreign:
        return None
    return <Foreign>view.obj if (<Foreign>view.obj).gpu is not None else None


def empty_like(array, shape):
    """A new array of this shape, with the library, type and device of `array`."""
    if isinstance(array, Foreign):
        device = (<Foreign>array).gpu or contextlib.nullcontext()
        with device:    # CuPy allocates on the current one
            return empty_like(array.origin, shape)
    if hasattr(array, "new_empty"):
        return array.new_empty(shape)
    if not hasattr(array, "__array_function__"):
        raise _errors.UsageError(f"cannot make a {type(array).__name__} for the result; pass `out`")
    return numpy.empty_like(array, shape=shape, order="C")
