# Checks of the arguments that several calls share.

cdef int64_t deadline_after(timeout) except -1:
    if timeout is None:
        return NEVER
    if not (isinstance(timeout, (float, int, numbers.Real)) and timeout >= 0):
        raise _errors.UsageError(
            f"timeout must be None or a number of seconds from 0 up, not {timeout!r}")
    return NEVER if timeout > 1e9 else clock_ns() + <int64_t>(<double>timeout * 1e9)


cdef uint64_t tag_of(tag) except? 0:
    try:
        return operator.index(tag) if type(tag) is not int else tag
    except (TypeError, OverflowError):
        raise _errors.UsageError(
            f"a tag is an integer from 0 to 2**64 - 1, not {tag!r}") from None


cdef int require_values(source, str role) except -1:
    # Refuses a buffer whose bytes are not its values.
    kind = type(source)
    if (kind is Foreign or kind is bytes or kind is bytearray
            or (kind is ndarray and not source.dtype.hasobject)):
        return 0
    if not isinstance(source, (ndarray, numpy.generic)):
        # A memoryview and the like offer the buffer of another object.
        exporter = memoryview(source).obj
        if exporter is not source and exporter is not None:
            return require_values(exporter, role)
        # These are the codes of objects and pointers. Between colons are the names of fields.
        objects = re.search("[OPXz&]|Z(?![fdg])", re.sub(":.*?:", "", memoryview(source).format))
    elif b"\1" in numpy.ma.getmask(source).tobytes():
        raise _errors.UsageError(
            f"{role} has masked elements, and the mask cannot travel with it; pass its .filled() "
            "or its .data, and send the mask apart")
    else:
        objects = source.dtype.hasobject
    if objects:
        raise _errors.UsageError(
            f"{role} holds Python objects or pointers, which mean nothing to another process; "
            "serialise them")
    return 0


cdef int borrow(source, Py_buffer* view, bint writable, str role) except -1:
    # Pins the memory of `source`. The caller releases `view`, even after an error.
    source = adopt(source, role)
    if not PyObject_CheckBuffer(source):
        raise TypeError(
            f"{role} must have the buffer protocol or DLPack, like bytes, a NumPy array or a "
            f"tensor, but is a {type(source).__name__}")
    # Asking for no format is faster, and lets through types that have none, such as bfloat16.
    PyObject_GetBuffer(source, view, PyBUF_STRIDES)
    require_values(source, role)
    if not PyBuffer_IsContiguous(view, b"C"):
        raise _errors.UsageError(
            f"{role} is not C-contiguous; pass a copy made by numpy.ascontiguousarray()")
    if writable and view.readonly:
        raise _errors.UsageError(
            f"{role} is read-only, but must be written to; pass a writable one, such as a copy")
    return 0
