# The host memory that the program has registered, found by any address within it.

@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Region:
    # Calls in progress have shares of the pin, and their own hold on the array.
    cdef Py_buffer view
    cdef MrEntry* pin           # NULL where the wire copies

    def __dealloc__(self):
        with nogil:
            mr_release(self.pin)
        PyBuffer_Release(&self.view)

    cdef bint has_moved(self) except -1:
        # A tensor's memory can be replaced while it is held, as share_memory_() does.
        array = <object>self.view.obj
        if type(array) is not Foreign or (<Foreign>array).tensor is None:
            return False
        return (<Foreign>array).tensor.data_ptr() != <uintptr_t>self.view.buf


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Regions:
    cdef list keys          # sorted, so by address
    cdef dict by_key
    cdef Py_ssize_t longest
    cdef uint64_t added

    def __cinit__(self):
        self.keys, self.by_key = [], {}

    cdef tuple add(self, Region region):
        self.added += 1
        cdef tuple key = (<uintptr_t>region.view.buf, self.added)
        self.by_key[key] = region
        self.longest = max(self.longest, region.view.len)
        bisect.insort(self.keys, key)
        return key

    cdef int remove(self, tuple key) except -1:
        if key in self.by_key:
            del self.keys[bisect.bisect_left(self.keys, key)], self.by_key[key]
        return 0

    cdef MrEntry* find(self, const Py_buffer* view) except? NULL:
        # The caller releases it.
        cdef Region found
        cdef char* end = <char*>view.buf + view.len
        cdef Py_ssize_t index = bisect.bisect_left(self.keys, (<uintptr_t>view.buf + 1,))
        while 0 < index <= len(self.keys):      # Another thread may remove some.
            index -= 1
            found = self.by_key[self.keys[index]]
            if end - <char*>found.view.buf > self.longest:
                break
            if (found.view.buf <= view.buf and end - <char*>found.view.buf <= found.view.len
                    and found.view.readonly <= view.readonly and not found.has_moved()):
                return shared(found.pin)
        return NULL


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Registration:
    # Only a handle: the endpoint keeps the region until either is closed.
    cdef Endpoint endpoint
    cdef tuple key

    def __cinit__(self, Endpoint endpoint not None, array):
        cdef Region region = Region.__new__(Region)
        cdef Fault fault
        borrow(array, &region.view, False, "the array")
        endpoint.enter()
        try:
            if gpu_array(&region.view) is not None:
                region.pin = endpoint.memory.pin_for(&region.view)
            elif region.view.len != 0 and engine_reaches_memory(endpoint.engine):
                check(pin_host(endpoint.engine, &region.view, &region.pin, &fault), &fault)
            self.endpoint, self.key = endpoint, endpoint.memory.regions.add(region)
        finally:
            region = None       # Its pin must not outlast the engine.
            endpoint.leave()

    def close(self):
        if self.endpoint.try_enter():
            try:
                self.endpoint.memory.regions.remove(self.key)
            finally:
                self.endpoint.leave()
