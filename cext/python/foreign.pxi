# Other libraries' arrays, seen through DLPack.

cdef dict DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}


@cython.final
@cython.auto_pickle(False)
cdef class Foreign:
    # A C-contiguous array. It offers the buffer protocol, so the rest of the binding borrows it as
    # it does any other.
    cdef object capsule     # never marked as used, so its own destructor releases the memory
    cdef char* data
    cdef bint read_only
    cdef readonly object origin
    cdef readonly str dtype
    cdef readonly tuple shape
    cdef readonly Py_ssize_t ndim, size, itemsize, nbytes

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
    # A Foreign for a DLPack array; anything else as it is.
    cdef Foreign foreign
    if isinstance(array, (ndarray, Foreign)) or not hasattr(array, "__dlpack__"):
        return array
    cdef int place = array.__dlpack_device__()[0]
    if place not in (dlpack.DEVICE_CPU, dlpack.DEVICE_PINNED):
        raise _errors.UsageError(
            f"{role} is on a device of DLPack's type {place}; copy it to the host")
    foreign = Foreign.__new__(Foreign)
    foreign.origin = array
    foreign.take_capsule(export(array, None, role), role)
    return foreign


def empty_like(array, shape):
    """A new array of this shape, with the library, type and device of `array`."""
    if isinstance(array, Foreign):
        array = array.origin
    if hasattr(array, "new_empty"):
        return array.new_empty(shape)
    if not hasattr(array, "__array_function__"):
        raise _errors.UsageError(f"cannot make a {type(array).__name__} for the result; pass `out`")
    return numpy.empty_like(array, shape=shape, order="C")
