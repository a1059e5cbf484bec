# One call of a communicator: its arguments, checked, and the memory that it pins.

cdef dict CALLS = {text_of(signature.call_name(i)): i for i in range(1, signature.CALLS)}
cdef dict URGENCIES = {text_of(signature.urgency_name(i)): i for i in range(signature.URGENCIES)}


cdef int64_t index_of(value, str role, int64_t limit) except -1:
    try:
        if 0 <= operator.index(value) < limit:
            return value
    except TypeError:
        pass
    raise _errors.UsageError(f"{role} must be an integer from 0 to {limit - 1}, not {value!r}")


cdef tuple counts_in_bytes(counts, str role, int size, const Py_buffer* view):
    cdef Py_ssize_t elements = view.len // view.itemsize
    if counts is None:
        if elements % size:
            raise _errors.UsageError(
                f"{elements} elements cannot be shared equally among {size} ranks; pad the array, "
                f"or pass {role}")
        return (view.len // size,) * size
    cdef list checked = [index_of(count, f"each of {role}", NEVER) for count in counts]
    if len(checked) != size or sum(checked) != elements:
        raise _errors.UsageError(
            f"{role} must be {size} numbers that add up to its array's {elements} elements, but "
            f"is {len(checked)} that add up to {sum(checked)}")
    return tuple([count * view.itemsize for count in checked])


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Operation:
    # The caller makes it, so that no interruption can lose it once it has started. Its group then
    # keeps it until it has been settled.
    cdef comms.Call* run         # NULL once settled
    cdef bint started
    cdef bint reported          # the caller has been told that it failed
    cdef list callbacks
    cdef object dtype
    cdef Compiled compiled
    cdef signature.Signature call
    cdef Py_buffer source, target
    cdef Placed placed          # None for plain memory
    cdef tuple send_counts, recv_counts
    cdef object result
    cdef bint failed, deserted
    cdef int peer               # of a message, with the run's `size` and `capacity`
    cdef uint64_t size, capacity

    def __dealloc__(self):
        self.unpin()

    cdef const Placement* placement(self) noexcept:
        return &self.placed.placement if self.placed is not None else NULL

    cdef GpuCall* job(self) noexcept:
        return self.placed.job if self.placed is not None else NULL

    cdef void unpin(self) noexcept:
        if self.placed is not None:
            self.placed.close()
        PyBuffer_Release(&self.source)
        PyBuffer_Release(&self.target)

    cdef void settle(self) noexcept:
        # With the engine locked and the run done: takes its results and frees it.
        self.failed, self.deserted = self.run.failed, self.run.deserted
        self.size, self.capacity = self.run.size, self.run.capacity
        if self.job() == NULL:
            free(self.run)
        self.run = NULL

    cdef int pin(self, array, Py_buffer* view, bint writable, str role) except -1:
        # An array of a collective.
        array = adopt(array, role)
        if signature.call_reduces(self.call.call):
            self.call.type = type_of(array, role)
        borrow(array, view, writable, role)
        return self.note_type(dtype_of(array))

    cdef int note_type(self, dtype) except -1:
        if dtype is None:
            return 0
        cdef bytes known = element_of(dtype)
        cdef const signature.Element* element = <const signature.Element*><const char*>known
        if self.dtype is not None and element.digest != self.call.element.digest:
            raise _errors.UsageError(
                f"out must match the array, with elements of {self.dtype}, but has {dtype}")
        self.dtype, self.call.element = dtype, element[0]
        return 0

    cdef int pin_out(self, array, out, Py_ssize_t length, Py_ssize_t in_place) except -1:
        # `out` must have `length` bytes, if that is not negative, and may share memory with the
        # array only by starting `in_place` bytes into it, if that is not NEVER.
        self.result = out
        out = adopt(out, "out")
        self.pin(out, &self.target, True, "out")
        if 0 <= length != self.target.len:
            raise _errors.UsageError(
                f"out must match the array, with {length // self.source.itemsize} elements of "
                f"{dtype_of(array) or 'bytes'}, but has {self.target.len // self.target.itemsize} "
                f"of {dtype_of(out) or 'bytes'}")
        cdef Foreign input = gpu_array(&self.source), output = gpu_array(&self.target)
        if self.source.len and self.target.len and input is not output and (
                input is None or output is None or input.gpu is not output.gpu):
            raise _errors.UsageError(
                "the array and out are on different devices; pass both on the host, or on one GPU")
        cdef Py_ssize_t offset = <char*>self.target.buf - <char*>self.source.buf
        if (-self.target.len < offset < self.source.len and offset != in_place
                and self.source.len and self.target.len):
            raise _errors.UsageError(
                "out overlaps part of the array; pass separate memory, or leave out `out`")
        return 0

    cdef int take_arrays(self, given, out, int rank, int size) except -1:
        # Pins the input and the output, and sets the call's count and type.
        cdef int call = self.call.call
        cdef bint is_root = rank == <int>self.call.root
        if call == signature.CALL_SCATTER and not is_root:
            self.result = out
            self.pin(out, &self.target, True, "out")
            self.call.count = self.target.len
            return 0
        array = adopt(given, "the array")
        cdef bint reduces_here = call == signature.CALL_ALL_REDUCE or (
            call == signature.CALL_REDUCE and is_root)
        cdef bint in_place = (
            not is_root if call == signature.CALL_BROADCAST
            else reduces_here and (out is None or out is given))
        self.pin(array, &self.source, in_place, "the array")
        cdef Py_ssize_t length = self.source.len, itemsize = self.source.itemsize
        if in_place:
            self.target.buf, self.target.len, self.result = self.source.buf, length, given
        elif call == signature.CALL_BROADCAST:
            self.result = given
        elif reduces_here:
            self.pin_out(array, out, length, 0)
        elif call == signature.CALL_ALL_GATHER or (call == signature.CALL_GATHER and is_root):
            if out is None:
                out = empty_like(array, (size, *getattr(array, "shape", ())))
            self.pin_out(array, out, length * size, -rank * length)
        elif call == signature.CALL_REDUCE_SCATTER or call == signature.CALL_SCATTER:
            if length // itemsize % size:
                raise _errors.UsageError(
                    f"{length // itemsize} elements cannot be shared equally among {size} ranks; "
                    "pad the array")
            length //= size
            self.pin_out(array, self.new_part(array, length) if out is None else out, length,
                         rank * length)
        self.call.count = length // itemsize if signature.call_reduces(call) else length
        return 0

    cdef int take_blocks(self, given, out, send_counts, recv_counts, int size) except -1:
        # The same for all_to_all.
        array = adopt(given, "the array")
        self.pin(array, &self.source, False, "the array")
        self.send_counts = counts_in_bytes(send_counts, "send_counts", size, &self.source)
        if out is None and recv_counts is None:
            out = self.new_part(array, self.source.len)
        elif out is None:
            recv_counts = [index_of(count, "each of recv_counts", NEVER) for count in recv_counts]
            out = self.new_part(array, sum(recv_counts) * self.source.itemsize)
        self.pin_out(array, out, -1, NEVER)
        self.recv_counts = counts_in_bytes(recv_counts, "recv_counts", size, &self.target)
        return 0

    cdef object new_part(self, array, Py_ssize_t length):
        # An array like this one, which keeps its later axes if they divide the length.
        cdef tuple later = tuple(getattr(array, "shape", ()))[1:]
        cdef Py_ssize_t elements = length // self.source.itemsize, row = math.prod(later)
        return empty_like(
            array, (elements // row, *later) if row and elements % row == 0 else (elements,))
