# The caller's arrays: which GPU they are on, how their memory is borrowed, and the types of their
# elements. `borrow` is the way in for every buffer. Everywhere, `role` is what an error calls the
# argument, such as "out". This part uses none of the others.

from cpython.buffer cimport (
    PyBUF_STRIDES, PyBuffer_IsContiguous, PyObject_CheckBuffer, PyObject_GetBuffer)
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid

from cext.collective cimport kernels, signature
from cext.gpu.cuda cimport (
    CUDA_CAPTURE_IMPLICIT, POINTER_DEVICE_ORDINAL, STREAM_LEGACY, STREAM_NON_BLOCKING,
    STREAM_PRIORITY_HIGHEST, cuda, cuda_check, cuda_enter, cuda_leave, cuda_load)
from cext.gpu.streams cimport stream_order_after
from cext.python cimport dlpack

import contextlib
import hashlib
import re
import sys

import numpy

cdef enum:
    # These bound the caches of a program that keeps making new arrays or types.
    IDLE_STREAMS_MAX = 256
    CACHED_ELEMENTS_MAX = 1024

cdef object ndarray = numpy.ndarray

# ---- GPUs. What is made here is small, and lasts until the process ends.

cdef dict gpus = {}     # by ordinal
cdef object make_ptx


def set_ptx_source(function):
    """Takes the function that returns the GPU kernels as PTX. It is called when they are needed."""
    global make_ptx
    make_ptx = function


@cython.final
cdef class Gpu:
    # In a `with` block the GPU's primary context is current, which is what PyTorch and CuPy use.
    cdef void* context
    cdef list idle_streams
    cdef dict functions         # the kernels, by name; empty until they are loaded

    def __enter__(self):
        check_cuda(cuda_enter(self.context), "use the GPU's context")

    def __exit__(self, *exception):
        cuda_leave()

    cdef void* take_stream(self) except NULL:
        # Every array has a stream of its own, so that none waits for another's producer.
        cdef void* stream
        while self.idle_streams:
            stream = <void*><uintptr_t>self.idle_streams.pop()
            # A stream whose array was never used may still be waiting for that array's producer.
            if len(self.idle_streams) < IDLE_STREAMS_MAX and cuda().stream_query(stream) == 0:
                return stream
            cuda().stream_destroy(stream)
        # At a lower priority, each step of a collective would wait for a large kernel to end.
        check_cuda(
            cuda().stream_create(&stream, STREAM_NON_BLOCKING, STREAM_PRIORITY_HIGHEST),
            "make a stream")
        return stream

    cdef int load_kernels(self) except -1:
        # They are all loaded at once, because each load waits for the kernels that are running.
        cdef const char* text
        cdef void* module
        cdef void* function
        cdef int result
        if self.functions:
            return 0
        ptx, functions = make_ptx(), {}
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
    return raise_if_failed(cuda_check(result, action, &fault), &fault)


cdef int load_cuda() except -1:
    cdef Fault fault
    if gpus:
        return 0
    raise_if_failed(cuda_load(&fault), &fault)
    return check_cuda(cuda().init(0), "start")


def has_gpu():
    """Whether this process may use a GPU. It does not start CUDA, which would spoil a fork."""
    cdef Fault fault
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and cuda_load(&fault) == OK


cdef Gpu gpu_by_ordinal(int ordinal):
    cdef Gpu gpu = gpus.get(ordinal)
    cdef int device
    if gpu is not None:
        return gpu
    load_cuda()
    gpu = Gpu.__new__(Gpu)
    gpu.idle_streams, gpu.functions = [], {}
    check_cuda(
        cuda().device_get(&device, ordinal) or cuda().context_retain(&gpu.context, device),
        "open the array's GPU")
    return gpus.setdefault(ordinal, gpu)


cdef Gpu gpu_by_address(const char* address):
    cdef int ordinal
    load_cuda()
    check_cuda(
        cuda().pointer_attribute(&ordinal, POINTER_DEVICE_ORDINAL, address),
        "find the array's memory on any GPU")
    return gpu_by_ordinal(ordinal)


cdef int preload_kernels() except -1:
    # Loads the kernels on the thread's current GPU, if it has one. Later, the load could wait for a
    # running kernel that is itself waiting for the collective.
    cdef Fault fault
    cdef Gpu gpu
    cdef int device
    if cuda_load(&fault) == OK and cuda().context_device(&device) == 0:
        # An error is left to the first reduction on the GPU, since there may never be one.
        with contextlib.suppress(errors.DeviceError, MemoryError):
            gpu = gpu_by_ordinal(device)
            with gpu:
                gpu.load_kernels()
    return 0


# ---- Other libraries' arrays

# The names of DLPack's type codes. The number of bits goes in the braces.
cdef dict DLPACK_TYPES = {
    0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool",
    7: "float8_e3m4", 8: "float8_e4m3", 9: "float8_e4m3b11fnuz", 10: "float8_e4m3fn",
    11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz", 14: "float8_e8m0fnu"}


@cython.no_gc
@cython.final
cdef class ArrayView:
    # A C-contiguous array, seen through DLPack or __cuda_array_interface__. It offers the buffer
    # protocol, so the rest of the binding borrows it like any other buffer. Its address may be on a
    # GPU, so ask `gpu_array` before using that.
    cdef object capsule     # never marked as used, so its own destructor releases the memory
    cdef object tensor      # for a PyTorch tensor, an alias of it that keeps its storage alive
    cdef char* data
    cdef bint read_only
    cdef Gpu gpu            # None on the host
    cdef void* stream       # runs after the work that the array's producer had already queued
    cdef object origin      # the array that it wraps
    cdef readonly str dtype
    cdef readonly tuple shape
    cdef Py_ssize_t size, itemsize, nbytes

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

    cdef int set_shape(self, tuple shape, strides, Py_ssize_t itemsize, str role) except -1:
        # `strides` is in bytes, or None.
        cdef Py_ssize_t axis
        cdef bint gaps = False
        self.shape, self.itemsize, self.size = shape, itemsize, 1
        for axis in reversed(range(len(shape))):
            if strides is not None and shape[axis] != 1 and strides[axis] != self.size * itemsize:
                gaps = True
            self.size *= shape[axis]
        self.nbytes = self.size * itemsize
        if gaps and self.size != 0:
            raise errors.UsageError(
                f"{role} is not C-contiguous; pass a copy made by .contiguous() or "
                "ascontiguousarray()")
        return 0

    cdef int read_capsule(self, capsule, str role) except -1:
        cdef const dlpack.Versioned* versioned
        cdef const dlpack.Tensor* tensor
        self.capsule = capsule
        if PyCapsule_IsValid(capsule, "dltensor_versioned"):
            versioned = <dlpack.Versioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
            if versioned.major != 1:
                raise errors.UsageError(
                    f"{role} uses DLPack {versioned.major}, though it was asked for version 1")
            # Whatever was written to a copy would be lost.
            self.read_only = versioned.flags & (dlpack.FLAG_READ_ONLY | dlpack.FLAG_COPIED) != 0
            tensor = &versioned.tensor
        else:
            tensor = <dlpack.Tensor*>PyCapsule_GetPointer(capsule, "dltensor")
        if tensor.bits * tensor.lanes % 8:
            raise errors.UsageError(
                f"{role} has elements of {tensor.bits} bits; pass a view of it as uint8")
        name = DLPACK_TYPES.get(tensor.code, f"number {tensor.code} of DLPack").format(tensor.bits)
        self.dtype = name if tensor.lanes == 1 else f"{name} x {tensor.lanes}"
        self.data = tensor.data + tensor.byte_offset
        cdef Py_ssize_t axis, itemsize = tensor.bits * tensor.lanes // 8
        strides = None
        if tensor.strides != NULL:
            strides = [tensor.strides[axis] * itemsize for axis in range(tensor.ndim)]
        shape = tuple([tensor.shape[axis] for axis in range(tensor.ndim)])
        return self.set_shape(shape, strides, itemsize, role)

    cdef int read_dlpack(self, str role) except -1:
        cdef int device_type, ordinal
        torch = library_of(self.origin, "torch", "Tensor")
        array = self.origin
        if torch is not None:
            require_plain_tensor(array, role)
            # The capsule holds only the tensor, and `tensor.data = other` would free its memory.
            array = self.tensor = array.detach()
        elif getattr(array, "requires_grad", False):
            array = array.detach()
        device_type, ordinal = array.__dlpack_device__()
        if device_type in (dlpack.DEVICE_CPU, dlpack.DEVICE_PINNED):
            return self.read_capsule(export_capsule(array, None, role), role)
        if device_type not in (dlpack.DEVICE_CUDA, dlpack.DEVICE_MANAGED):
            raise errors.UsageError(
                f"{role} is on a device of DLPack's type {device_type}; copy it to the host or to "
                "an NVIDIA GPU")
        self.gpu = gpu_by_ordinal(ordinal)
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
            capsule = export_capsule(array, <uintptr_t>self.stream, role)
        with self.gpu:
            if is_capturing(<uintptr_t>self.stream):
                self.stream = NULL      # It is part of the capture now, so it cannot be used again.
                refuse_capture(True, role)
        return self.read_capsule(capsule, role)

    cdef int read_cuda_interface(self, interface, str role) except -1:
        cdef Fault fault
        cdef int result
        dtype = numpy.dtype(interface["typestr"])
        if dtype.kind == "V" and interface.get("descr"):
            dtype = numpy.lib.format.descr_to_dtype(interface["descr"])
        if dtype.hasobject or interface.get("mask") is not None:
            raise errors.UsageError(f"{role} is masked or holds objects; pass plain data")
        # Records whose fields are not described count as plain bytes.
        self.dtype = dtype_name(dtype) if dtype.kind != "V" or dtype.names else None
        self.data = <char*><uintptr_t>(interface["data"][0] or 0)
        self.read_only = interface["data"][1]
        self.set_shape(tuple(interface["shape"]), interface.get("strides"), dtype.itemsize, role)
        if self.nbytes == 0:
            return 0
        self.gpu = gpu_by_address(self.data)
        with self.gpu:
            self.stream = self.gpu.take_stream()
            # Numba names no stream for the arrays on the default one.
            producer = interface.get("stream") or STREAM_LEGACY
            refuse_capture(is_capturing(producer), role)
            if interface["version"] >= 3:
                result = stream_order_after(self.stream, <void*><uintptr_t>producer, &fault)
                raise_if_failed(result, &fault)
            else:
                # Older versions cannot say which stream writes the array, so wait for them all.
                with nogil:
                    result = cuda().context_synchronize()
                check_cuda(result, "finish the GPU's work")
        return 0


cdef object library_of(array, str module, str kind):
    # Returns the module if the array is an instance of `module.kind`, and otherwise None.
    library = sys.modules.get(module)
    return library if isinstance(array, getattr(library, kind, ())) else None


cdef int require_plain_tensor(tensor, str role) except -1:
    # Refuses the tensors that PyTorch exports although their memory does not hold their values.
    if tensor.is_neg() or tensor.is_conj():
        raise errors.UsageError(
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
        raise errors.UsageError(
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
        raise errors.UsageError(
            f"the stream of {role} is being captured in a CUDA graph, which cannot hold this "
            "call; make it outside the capture")
    return 0


cdef object export_capsule(array, stream, str role):
    try:
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:
            return array.__dlpack__(stream=stream)
    except BufferError as error:
        raise errors.UsageError(f"{role} cannot be shared through DLPack: {error}") from None


cdef object wrap_array(array, str role):
    # Returns an ArrayView of another library's array, and anything else unchanged.
    cdef ArrayView wrapper
    if type(array) is ndarray or isinstance(
            array, (ndarray, ArrayView, bytes, bytearray, memoryview)):
        return array
    wrapper = ArrayView.__new__(ArrayView)
    wrapper.origin = array
    if hasattr(array, "__dlpack__"):
        wrapper.read_dlpack(role)
    elif (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
        wrapper.read_cuda_interface(interface, role)
    else:
        return array
    return wrapper


cdef ArrayView gpu_array(const Py_buffer* view):
    # Returns the array behind a borrowed buffer if it has memory on a GPU, and otherwise None.
    if view.len == 0 or <void*>view.obj == NULL or type(<object>view.obj) is not ArrayView:
        return None
    return <ArrayView>view.obj if (<ArrayView>view.obj).gpu is not None else None


def empty_like(array, shape):
    """A new array of this shape, with the library, type and device of `array`."""
    device = contextlib.nullcontext()
    if isinstance(array, ArrayView):
        array, device = (<ArrayView>array).origin, (<ArrayView>array).gpu or device
    if hasattr(array, "new_empty"):
        return array.new_empty(shape)
    if not hasattr(array, "__array_function__"):
        raise errors.UsageError(f"cannot make a {type(array).__name__} for the result; pass `out`")
    with device:    # CuPy allocates on the current GPU.
        return numpy.empty_like(array, shape=shape, order="C")


# ---- Borrowing a buffer

cdef int require_values(source, str role) except -1:
    # Refuses a buffer whose bytes are not its values.
    kind = type(source)
    if (kind is ArrayView or kind is bytes or kind is bytearray
            or (kind is ndarray and not element_type(source.dtype).holds_objects)):
        return 0
    if not isinstance(source, (ndarray, numpy.generic)):
        # A memoryview and the like offer the buffer of another object.
        exporter = memoryview(source).obj
        if exporter is not source and exporter is not None:
            return require_values(exporter, role)
        # Look for the format codes of objects and pointers, but not in :field names:.
        objects = re.search("[OPXz&]|Z(?![fdg])", re.sub(":.*?:", "", memoryview(source).format))
    elif b"\1" in numpy.ma.getmask(source).tobytes():
        raise errors.UsageError(
            f"{role} has masked elements, and the mask cannot travel with it; pass its .filled() "
            "or its .data, and send the mask apart")
    else:
        objects = source.dtype.hasobject
    if objects:
        raise errors.UsageError(
            f"{role} holds Python objects or pointers, which mean nothing to another process; "
            "serialise them")
    return 0


cdef int borrow(source, Py_buffer* view, bint writable, str role) except -1:
    # Keeps the memory of `source` in place until the caller releases `view`, which it must do even
    # after an error.
    source = wrap_array(source, role)
    if not PyObject_CheckBuffer(source):
        raise TypeError(
            f"{role} must have the buffer protocol or DLPack, like bytes, a NumPy array or a "
            f"tensor, but is a {type(source).__name__}")
    # Asking for no format is faster, and lets through types that have none, such as bfloat16.
    PyObject_GetBuffer(source, view, PyBUF_STRIDES)
    require_values(source, role)
    if not PyBuffer_IsContiguous(view, b"C"):
        raise errors.UsageError(
            f"{role} is not C-contiguous; pass a copy made by numpy.ascontiguousarray()")
    if writable and view.readonly:
        raise errors.UsageError(
            f"{role} is read-only, but must be written to; pass a writable one, such as a copy")
    return 0


# ---- The types of elements, and the operations of reductions

cdef dict KERNEL_TYPES = {
    text_of(kernels.kernels_for(i, True).name): i for i in range(kernels.TYPES)}
cdef dict OPS = {text_of(kernels.op_name(i)): i for i in range(kernels.OPS)}
# This is filled as dtypes are met, because a dtype's name is slow to get, and some dtypes exist
# only once the program has imported ml_dtypes.
cdef dict element_types = {}
cdef ElementType latest_element_type = None     # hashing a dtype is slow too


@cython.final
cdef class TypedView:
    """An array, with the name of the type that ranks are to compare instead of its dtype."""
    cdef object array
    cdef str dtype

    def __cinit__(self, array, str dtype not None):
        self.array, self.dtype = array, dtype


cdef str dtype_name(dtype):
    # Two dtypes get the same name if they read the same bytes alike, however each was made.
    if dtype.subdtype is not None:
        return f"{dtype_name(dtype.base)}{list(dtype.shape)}"
    if dtype.names is None:
        return str(dtype)
    fields = [
        f"{name!r}: {dtype_name(dtype.fields[name][0])} at {dtype.fields[name][1]}"
        for name in dtype.names]
    return f"{{{', '.join(fields)}}} in {dtype.itemsize} bytes"


cdef object dtype_of(array):
    # Returns a buffer's NumPy dtype or the name of its type, or None if it is plain bytes.
    if isinstance(array, (ndarray, ArrayView)):
        return array.dtype
    if isinstance(array, (bytes, bytearray)):
        return None
    if isinstance(array, numpy.generic):
        return array.dtype
    with memoryview(array) as view:
        code = view.format.lstrip("@=<>!")
        if code in ("B", "c") or (code == "b" and isinstance(array, memoryview)):
            return None
        try:
            return numpy.asarray(view).dtype
        except (ValueError, NotImplementedError):
            return view.format


@cython.no_gc
@cython.final
cdef class ElementType:
    cdef object dtype               # a NumPy dtype, or the name of a type
    cdef signature.Element element  # by which ranks compare it
    cdef int kernel_type            # -1 if it cannot be reduced
    cdef bint holds_objects

    def __cinit__(self, dtype):
        cdef str text = dtype if isinstance(dtype, str) else dtype_name(dtype)
        cdef bytes name = text.encode("ascii", "backslashreplace")
        digest = hashlib.sha256(name).hexdigest()
        if len(name) > signature.ELEMENT_NAME_BYTES:
            ending = f"... #{digest[:6]}".encode()
            name = name[:signature.ELEMENT_NAME_BYTES - len(ending)] + ending
        self.element.digest = int(digest[:16], 16) | 1      # never 0, which means plain bytes
        memcpy(self.element.name, <const char*>name, len(name))
        self.dtype, self.kernel_type = dtype, KERNEL_TYPES.get(text, -1)
        self.holds_objects = getattr(dtype, "hasobject", False)


cdef ElementType element_type(dtype):
    global latest_element_type
    cdef ElementType found = latest_element_type
    if found is None or found.dtype is not dtype:
        found = element_types.get(dtype)
        if found is None:
            if len(element_types) == CACHED_ELEMENTS_MAX:
                element_types.clear()
            found = element_types[dtype] = ElementType(dtype)
        latest_element_type = found
    return found


cdef int kernel_type_of(array, str role) except -1:
    array = wrap_array(array, role)
    if not isinstance(array, (ndarray, ArrayView)):
        raise TypeError(
            f"{role} must be a NumPy array, not a {type(array).__name__}, or else a tensor or "
            "other DLPack array; numpy.asarray(buffer) makes one that shares the memory")
    dtype = array.dtype
    cdef int code = element_type(dtype).kernel_type if dtype is not None else -1
    if code < 0:
        raise errors.UsageError(
            f"{role} has dtype {dtype}, which cannot be reduced; convert it to one of "
            f"{', '.join(KERNEL_TYPES)}, in native byte order")
    return code


cdef int op_of(op) except -1:
    code = OPS.get(op) if isinstance(op, str) else None
    if code is None:
        raise errors.UsageError(f"op must be one of {', '.join(map(repr, OPS))}, not {op!r}")
    return code


# ---- Single reduction kernels. Tests call these, and can choose the portable kernels too.

def reduce(target, operand, incoming, op, bint portable, tuple ranks=(1, 1), bint last=True):
    """Combines two arrays into `target`. `ranks` says how many ranks' data each of them holds."""
    cdef Py_buffer[3] views
    cdef int i, op_code = op_of(op)
    cdef const kernels.Kernels* chosen = kernels.kernels_for(
        kernel_type_of(target, "target"), portable)
    cdef size_t count = target.size
    memset(views, 0, sizeof(views))
    try:
        for i, array in enumerate((target, operand, incoming)):
            if array.dtype != target.dtype or array.size != target.size:
                raise ValueError("the three arrays must have one type and size")
            borrow(array, &views[i], i == 0, "the array")
        if op_code != kernels.OP_AVG:
            chosen.combine[op_code](
                <char*>views[0].buf, <char*>views[1].buf, <char*>views[2].buf, count)
        elif chosen.average != NULL:
            chosen.average(
                <char*>views[0].buf, <char*>views[1].buf, <char*>views[2].buf, count,
                kernels.weights_for(ranks[0], ranks[1], last))
        else:
            raise ValueError(f"an average of {target.dtype} is widened")
    finally:
        for i in range(3):
            PyBuffer_Release(&views[i])


cdef const kernels.Kernels* widening_kernels(array, bint portable) except NULL:
    cdef const kernels.Kernels* chosen = kernels.kernels_for(
        kernel_type_of(array, "the array"), portable)
    if chosen.widen == NULL:
        raise ValueError(f"an average of {array.dtype} is not widened")
    return chosen


def widen(array, bint portable):
    """Converts the elements to the wider type in which an average sums them."""
    cdef const kernels.Kernels* chosen = widening_kernels(array, portable)
    cdef bytes elements = array.tobytes()
    cdef bytearray wide = bytearray(array.size * chosen.wide_itemsize)
    chosen.widen(wide, elements, array.size)
    return bytes(wide)


def narrow(target, bytes sums not None, int ranks, bint portable):
    """Divides sums of widened elements by `ranks`, and stores the means in `target`."""
    cdef const kernels.Kernels* chosen = widening_kernels(target, portable)
    if len(sums) != target.size * chosen.wide_itemsize or ranks < 1:
        raise ValueError("there must be one sum for each element, of one rank or more")
    cdef bytearray means = bytearray(target.nbytes)
    chosen.narrow(means, sums, target.size, ranks)
    target[...] = numpy.frombuffer(means, target.dtype).reshape(target.shape)
