# The types of elements, and the operations of reductions.

import hashlib

cdef enum:
    ELEMENTS_MAX = 1024

cdef object ndarray = numpy.ndarray
cdef dict TYPE_NAMES = {
    text_of(kernels.kernels_for(i, True).name): i for i in range(kernels.TYPES)}
cdef dict OPS = {text_of(kernels.op_name(i)): i for i in range(kernels.OPS)}
# Filled as they are met: the name of a dtype is slow to get, and some come from ml_dtypes.
cdef dict DTYPES = {}
cdef dict ELEMENTS = {}


@cython.final
@cython.auto_pickle(False)
cdef class Labelled:
    """A view of an array whose elements are really of the type with this name."""
    cdef object array
    cdef str dtype

    def __cinit__(self, array, str dtype not None):
        self.array, self.dtype = array, dtype


cdef str dtype_name(dtype):
    # Equal for types that mean the same by the same bytes, however each was made.
    if dtype.subdtype is not None:
        return f"{dtype_name(dtype.base)}{list(dtype.shape)}"
    if dtype.names is None:
        return str(dtype)
    fields = [
        f"{name!r}: {dtype_name(dtype.fields[name][0])} at {dtype.fields[name][1]}"
        for name in dtype.names]
    return f"{{{', '.join(fields)}}} in {dtype.itemsize} bytes"


cdef object dtype_of(array):
    # A NumPy dtype or the name of a type, for a buffer; None if it is plain bytes.
    if isinstance(array, (ndarray, Foreign)):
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


cdef bytes element_of(dtype):
    # A signature.Element.
    cdef signature.Element element
    cdef bytes known = ELEMENTS.get(dtype)
    if known is not None:
        return known
    cdef bytes name = (dtype if isinstance(dtype, str) else dtype_name(dtype)).encode(
        "ascii", "backslashreplace")
    digest = hashlib.sha256(name).hexdigest()
    if len(name) > signature.ELEMENT_NAME_BYTES:
        name = name[:signature.ELEMENT_NAME_BYTES - 11] + f"... #{digest[:6]}".encode()
    memset(&element, 0, sizeof(element))
    element.digest = int(digest[:16], 16) | 1
    memcpy(element.name, <const char*>name, len(name))
    if len(ELEMENTS) == ELEMENTS_MAX:
        ELEMENTS.clear()
    known = ELEMENTS[dtype] = (<char*>&element)[:sizeof(element)]
    return known


cdef int type_of(array, str role) except -1:
    array = adopt(array, role)
    if not isinstance(array, (ndarray, Foreign)):
        raise TypeError(
            f"{role} must be a NumPy array, not a {type(array).__name__}, or else a tensor or "
            "other DLPack array; numpy.asarray(buffer) makes one that shares the memory")
    dtype = array.dtype
    code = DTYPES.get(dtype)
    if code is None:
        if str(dtype) not in TYPE_NAMES:
            raise _errors.UsageError(
                f"{role} has dtype {dtype}, which cannot be reduced; convert it to one of "
                f"{', '.join(TYPE_NAMES)}, in native byte order")
        code = DTYPES[dtype] = TYPE_NAMES[str(dtype)]
    return code


cdef int op_of(op) except -1:
    code = OPS.get(op) if isinstance(op, str) else None
    if code is None:
        raise _errors.UsageError(f"op must be one of {', '.join(map(repr, OPS))}, not {op!r}")
    return code


cdef int borrow_pair(array, out, Py_buffer* source, Py_buffer* target) except -1:
    # Pins the input and output of a reduction, and returns their type. The caller releases both
    # views, even after an error.
    cdef bint in_place = out is array
    array = adopt(array, "the array")
    out = array if in_place else adopt(out, "out")
    cdef int code = type_of(array, "the array")
    borrow(array, source, out is array, "the array")
    if out is array:
        target.buf = source.buf
        return code
    if type_of(out, "out") != code or out.size != array.size:
        raise _errors.UsageError(
            f"out must match the array's {array.size} elements of {array.dtype}, but has "
            f"{out.size} of {out.dtype}")
    borrow(out, target, True, "out")
    if 0 < abs(<char*>target.buf - <char*>source.buf) < source.len:
        raise _errors.UsageError(
            "out overlaps part of the array; pass separate memory, or leave out `out`")
    return code


# ---- Single kernels, so that tests can reach the portable ones too

def reduce(target, operand, incoming, op, bint portable, tuple ranks=(1, 1), bint last=True):
    """Combines operands that hold this many ranks each."""
    cdef Py_buffer[4] views
    cdef const kernels.Kernels* chosen
    cdef int i, operation = op_of(op)
    cdef size_t count = target.size
    memset(views, 0, sizeof(views))
    try:
        borrow_pair(incoming, target, &views[2], &views[3])
        chosen = kernels.kernels_for(borrow_pair(operand, target, &views[0], &views[1]), portable)
        if operation != kernels.OP_AVG:
            chosen.combine[operation](
                <char*>views[1].buf, <char*>views[0].buf, <char*>views[2].buf, count)
        elif chosen.average != NULL:
            chosen.average(
                <char*>views[1].buf, <char*>views[0].buf, <char*>views[2].buf, count,
                kernels.weights_for(ranks[0], ranks[1], last))
        else:
            raise ValueError(f"an average of {target.dtype} is widened")
    finally:
        for i in range(4):
            PyBuffer_Release(&views[i])


cdef const kernels.Kernels* widening_kernels(array, bint portable) except NULL:
    cdef const kernels.Kernels* chosen = kernels.kernels_for(type_of(array, "the array"), portable)
    if chosen.widen == NULL:
        raise ValueError(f"an average of {array.dtype} is not widened")
    return chosen


def widen(array, bint portable):
    """The elements in the form in which an average sums them."""
    cdef const kernels.Kernels* chosen = widening_kernels(array, portable)
    cdef bytes elements = array.tobytes()
    cdef bytearray wide = bytearray(array.size * chosen.wide_itemsize)
    chosen.widen(wide, elements, array.size)
    return bytes(wide)


def narrow(target, bytes sums not None, int ranks, bint portable):
    """Stores the means of sums of what `widen` gave."""
    cdef const kernels.Kernels* chosen = widening_kernels(target, portable)
    if len(sums) != target.size * chosen.wide_itemsize or ranks < 1:
        raise ValueError("there must be one sum for each element, of one rank or more")
    cdef bytearray means = bytearray(target.nbytes)
    chosen.narrow(means, sums, target.size, ranks)
    target[...] = numpy.frombuffer(means, target.dtype).reshape(target.shape)
