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


cdef int borrow(source, Py_buffer* view, bint writable, str role) except -1:
    # Pins the memory of `source`. The caller releases `view`, even after an error.
    source = adopt(source, role)
    if not PyObject_CheckBuffer(source):
        raise TypeError(
            f"{role} must have the buffer protocol or DLPack, like bytes, a NumPy array or a "
            f"tensor, but is a {type(source).__name__}")
    # Asking for no format is faster, and lets through types that have none, such as bfloat16.
    PyObject_GetBuffer(source, view, PyBUF_STRIDES)
    if not PyBuffer_IsContiguous(view, b"C"):
        raise _errors.UsageError(
            f"{role} is not C-contiguous; pass a copy made by numpy.ascontiguousarray()")
    if writable and view.readonly:
        raise _errors.UsageError(
            f"{role} is read-only, but must be written to; pass a writable one, such as a copy")
    return 0
