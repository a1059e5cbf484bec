# Other libraries' arrays, seen through DLPack or __cuda_array_interface__.

# By DLPack's code. A name with a field is completed by the number of bits.
cdef dict DLPACK_TYPES = {
    0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool",
    7: "float8_e3m4", 8: "float8_e4m3", 9: "float8_e4m3b11fnuz", 10: "float8_e4m3fn",
    11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz", 14: "float8_e8m0fnu"}


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Foreign:
    # A C-contiguous array. It offers the buffer protocol, so the rest of the binding borrows it as
    # it does any other, and asks `gpu_array` before using the address.
    cdef object capsule     # never marked as used, so its own destructor releases the memory
    cdef object tensor      # if it is PyTorch's: an alias, which holds the storage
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
        name = DLPACK_TYPES.get(tensor.code, f"number {tensor.code} of DLPack").format(tensor.bits)
        self.dtype = name if tensor.lanes == 1 else f"{name} x {tensor.lanes}"
        self.data = tensor.data + tensor.byte_offset
        cdef Py_ssize_t axis, itemsize = tensor.bits * tensor.lanes // 8
        strides = None
        if tensor.strides != NULL:
            strides = [tensor.strides[axis] * itemsize for axis in range(tensor.ndim)]
        shape = tuple([tensor.shape[axis] for axis in range(tensor.ndim)])
        return self.lay_out(shape, strides, itemsize, role)

    cdef int take_dlpack(self, str role) except -1:
        cdef int place, ordinal
        torch = library_of(self.origin, "torch", "Tensor")
        array = self.origin
        if torch is not None:
            require_plain_tensor(array, role)
            # The capsule holds only the tensor, and `tensor.data = other` would free its memory.
            array = self.tensor = array.detach()
        elif getattr(array, "requires_grad", False):
            array = array.detach()
        place, ordinal = array.__dlpack_device__()
        if place in (dlpack.DEVICE_CPU, dlpack.DEVICE_PINNED):
            return self.take_capsule(export(array, None, role), role)
        if place not in (dlpack.DEVICE_CUDA, dlpack.DEVICE_MANAGED):
            raise _errors.UsageError(
                f"{role} is on a device of DLPack's type {place}; copy it to the host or to an "
                "NVIDIA GPU")
        self.gpu = gpu_numbered(ordinal)
        with self.gpu:
            self.stream = self.gpu.take_stream()
        # The producer looks at the current stream of its current device. For most libraries the
        # current context decides which that is, but PyTorch keeps a record of its own.
        with torch.cuda.device(ordinal) if torch is not None else self.gpu:
            if torch is not None:
                refuse_capture(torch.cuda.is_current_stream_capturing(), role)
            elif (cupy := library_of(self.origin, "cupy", "ndarray")) is not None:
                refuse_capture(
                    is_capturing(cupy.cuda.get_current_stream().ptr or STREAM_LEGACY), role)
            capsule = export(array, <uintptr_t>self.stream, role)
        with self.gpu:
            if is_capturing(<uintptr_t>self.stream):
                self.stream = NULL      # It is part of the capture now, so it cannot be used again.
                refuse_capture(True, role)
        return self.take_capsule(capsule, role)

    cdef int take_interface(self, interface, str role) except -1:
        cdef Fault fault
        cdef int result
        dtype = numpy.dtype(interface["typestr"])
        if dtype.kind == "V" and interface.get("descr"):
            dtype = numpy.lib.format.descr_to_dtype(interface["descr"])
        if dtype.hasobject or interface.get("mask") is not None:
            raise _errors.UsageError(f"{role} is masked or holds objects; pass plain data")
        # Without their fields, its elements are plain bytes.
        self.dtype = dtype_name(dtype) if dtype.kind != "V" or dtype.names else None
        self.data = <char*><uintptr_t>(interface["data"][0] or 0)
        self.read_only = interface["data"][1]
        self.lay_out(tuple(interface["shape"]), interface.get("strides"), dtype.itemsize, role)
        if self.nbytes == 0:
            return 0
        self.gpu = gpu_holding(self.data)
        with self.gpu:
            self.stream = self.gpu.take_stream()
            # Numba names no stream for the arrays on the default one.
            leader = interface.get("stream") or STREAM_LEGACY
            refuse_capture(is_capturing(leader), role)
            if interface["version"] >= 3:
                check(stream_follow(self.stream, <void*><uintptr_t>leader, &fault), &fault)
            else:
                # It cannot say which stream is writing it.
                with nogil:
                    result = cuda().context_synchronize()
                check_cuda(result, "finish the GPU's work")
        return 0


cdef object library_of(array, str module, str kind):
    # The module, if the array is of its class of this name. Else None.
    library = sys.modules.get(module)
    return library if isinstance(array, getattr(library, kind, ())) else None


cdef int require_plain_tensor(tensor, str role) except -1:
    # PyTorch exports these tensors, though their memory does not hold their values.
    if tensor.is_neg() or tensor.is_conj():
        raise _errors.UsageError(
            f"{role} is negated or conjugated lazily, so its bytes are not its values; pass "
            "tensor.resolve_neg().resolve_conj()")
    try:
        storage = tensor.untyped_storage()
        end = (tensor.storage_offset() + tensor.numel()) * tensor.element_size()
        plain = not tensor.is_nested and (
            tensor.numel() == 0 or not tensor.is_contiguous()
            or (storage.data_ptr() != 0 and end <= storage.nbytes()))
    except RuntimeError:
        plain = False
    if not plain:
        raise _errors.UsageError(
            f"{role} is a {type(tensor).__name__} with no plain memory of its own, as sparse, "
            "masked, distributed, meta and freed tensors are; pass a dense one, such as "
            "to_dense(), to_local() or clone() gives")
    return 0


cdef bint is_capturing(uintptr_t stream) except -1:
    cdef int status = 0
    cdef int result = cuda().stream_is_capturing(<void*>stream, &status)
    # The default stream gives an error while one that waits for it is being captured.
    if result == CUDA_CAPTURE_IMPLICIT:
        return True
    check_cuda(result, "look at the array's stream")
    return status != 0


cdef int refuse_capture(bint capturing, str role) except -1:
    if capturing:
        raise _errors.UsageError(
            f"the stream of {role} is being captured in a CUDA graph, which cannot hold this "
            "call; make it outside the capture")
    return 0


cdef object export(array, stream, str role):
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
    device = contextlib.nullcontext()
    if isinstance(array, Foreign):
        array, device = array.origin, (<Foreign>array).gpu or device
    if hasattr(array, "new_empty"):
        return array.new_empty(shape)
    if not hasattr(array, "__array_function__"):
        raise _errors.UsageError(f"cannot make a {type(array).__name__} for the result; pass `out`")
    with device:    # CuPy allocates on the current one
        return numpy.empty_like(array, shape=shape, order="C")
