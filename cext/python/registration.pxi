# The host memory that the program has registered, found by any address within it.

@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Registration(Child):
    # Its endpoint keeps it, and so its array, until either is closed.
    cdef Py_buffer view
    cdef Pin* pin           # NULL where the wire copies

    def __cinit__(self, Endpoint endpoint not None, array):
        cdef Fault fault
        cdef int code = OK
        borrow(array, &self.view, False, "the array")
        endpoint.enter()
        try:
            if gpu_array(&self.view) is not None:
                self.pin = endpoint.memory.pin_for(&self.view)
            elif self.view.len != 0 and engine_reaches_memory(endpoint.engine):
                code = pin_host(endpoint.engine, &self.view, &self.pin, &fault)
            check(code, &fault)
            self.attach(endpoint)
            endpoint.memory.registered.add(self)
            if endpoint.closed:     # by another thread
                self.shut()
        finally:
            endpoint.leave()

    def __dealloc__(self):
        Registration.shut(self)

    cdef int shut(self) except -1:
        # Calls in progress have shares of the pin, and their own hold on the array.
        cdef Pin* pin = self.pin
        self.pin = NULL
        if self.detach():
            self.endpoint.users += 1
            self.endpoint.memory.registered.remove(self)
            with nogil:
                pin_release(pin)
            self.endpoint.leave()
        PyBuffer_Release(&self.view)
        return 0

    cdef tuple key(self):
        return <uintptr_t>self.view.buf, <uintptr_t><void*>self


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Registered:
    cdef list keys          # sorted, so by address
    cdef dict by_key
    cdef Py_ssize_t longest

    def __cinit__(self):
        self.keys, self.by_key = [], {}

    cdef int add(self, Registration registration) except -1:
        key = registration.key()
        self.by_key[key] = registration
        self.longest = max(self.longest, registration.view.len)
        bisect.insort(self.keys, key)
        return 0

    cdef int remove(self, Registration registration) except -1:
        key = registration.key()
        if key in self.by_key:
            del self.keys[bisect.bisect_left(self.keys, key)], self.by_key[key]
        return 0

    cdef Pin* find(self, const Py_buffer* view) except? NULL:
        # The caller releases it.
        cdef Registration found
        cdef char* end = <char*>view.buf + view.len
        cdef Py_ssize_t index = bisect.bisect_left(self.keys, (<uintptr_t>view.buf + 1,))
        while index > 0:
            index -= 1
            found = self.by_key[self.keys[index]]
            if end - <char*>found.view.buf > self.longest:
                break
            if (end - <char*>found.view.buf <= found.view.len
                    and found.view.readonly <= view.readonly):
                return shared(found.pin)
        return NULL
