# Which arrays the NIC reads and writes in place, and for how long they stay registered.
#
# Registering is slow, so a registration is kept for the next call wherever the end of its memory
# cannot be missed: CUDA numbers its allocations, and a weak reference tells of a NumPy array's end.

cdef enum:
    # Below these sizes a copy costs less than registering, for one call and for many.
    REGISTER_ONCE_BYTES = 4 << 20
    REGISTER_HOST_BYTES = 256 << 10
    KEPT_MAX = 1024

# Identities for registrations that are never to be shared.
cdef object SERIALS = itertools.count(1)


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Kept:
    cdef Pin* pin           # NULL if registering failed, so that it is not tried again
    cdef Allocation memory
    cdef Gpu gpu            # None on the host
    cdef object watch

    def __dealloc__(self):
        pin_release(self.pin)

    cdef bint is_stale(self) except -1:
        cdef Allocation now
        if self.gpu is None:
            return False
        with self.gpu:
            return not (
                allocation_find(self.memory.address, self.memory.length, &now)
                and now.identity == self.memory.identity)


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Workspace:
    cdef Store store


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Memory:
    # An endpoint's. Use it between `enter` and `leave`.
    cdef Engine* engine
    cdef bint gpu_direct
    cdef uint64_t kept_bytes, kept_bytes_max, host_bytes_max
    cdef dict kept          # the latest used last
    cdef dict workspaces    # by GPU
    cdef set warned

    cdef int open(self, Engine* engine, const Settings* settings) except -1:
        self.engine = engine
        self.kept, self.workspaces, self.warned = {}, {}, set()
        self.gpu_direct = settings.use_gpu_direct and engine_reaches_memory(engine)
        self.kept_bytes_max = <uint64_t>settings.keep_registered_mib << 20
        # The wire needs locked memory too, and has no way to do without.
        limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        self.host_bytes_max = NEVER if limit < 0 or os.geteuid() == 0 else limit // 4
        return 0

    cdef void close(self) noexcept:
        cdef Workspace workspace
        self.kept.clear()
        for workspace in self.workspaces.values():
            if engine_inherited(self.engine):
                break
            with nogil:
                # This fails only as the process exits, when nothing needs freeing.
                if cuda().context_push(workspace.store.context) == 0:
                    store_trim(&workspace.store, 0)
                    cuda_leave()

    cdef Store* store_of(self, Gpu gpu) except NULL:
        cdef Workspace workspace = self.workspaces.get(gpu)
        if workspace is None:
            workspace = self.workspaces[gpu] = Workspace.__new__(Workspace)
            workspace.store.engine = self.engine
            workspace.store.context = gpu.context
        return &workspace.store

    cdef Pin* pin_for(self, const Py_buffer* view) except? NULL:
        # The caller releases it. NULL if the array is to be copied instead.
        cdef Foreign array = gpu_array(view)
        if array is not None:
            if not self.gpu_direct:
                return NULL
            with array.gpu:
                return self.pin_on_gpu(array)
        if view.len < REGISTER_HOST_BYTES or not engine_reaches_memory(self.engine):
            return NULL
        return self.pin_on_host(view)

    cdef Pin* pin_on_gpu(self, Foreign array) except? NULL:
        cdef Kept kept = Kept.__new__(Kept)
        cdef Allocation* memory = &kept.memory
        cdef Fault fault
        cdef int code
        if not allocation_find(array.data, array.nbytes, memory):
            return self.warn(True, "an array is in managed memory, or not on the GPU")
        key = (<uintptr_t>memory.address, memory.length, memory.identity)
        if key in self.kept:
            return self.reuse(key)
        cdef bint keep = memory.identity != 0 and memory.length <= self.kept_bytes_max
        if not keep:
            if array.nbytes < REGISTER_ONCE_BYTES:
                return NULL
            memory.address, memory.length, memory.identity = array.data, array.nbytes, next(SERIALS)
        # A registration holds on to memory that its owner has freed.
        for other_key, other in list(self.kept.items()):
            if (<Kept>other).is_stale():
                self.drop(other_key)
        kept.gpu = array.gpu
        with nogil:
            code = allocation_pin(self.engine, memory, &kept.pin, &fault)
        if code != OK:
            self.warn(True, text_of(fault.text))
        return self.keep(key, kept) if keep else shared(kept)

    cdef Pin* pin_on_host(self, const Py_buffer* view) except? NULL:
        cdef Kept kept
        cdef Span span
        cdef Fault fault
        cdef int code
        key = (<uintptr_t>view.buf, view.len, view.readonly)
        if key in self.kept:
            return self.reuse(key)
        owner = owner_of(<object>view.obj)
        # What is kept counts against the limit on locked memory, so under a limit nothing is.
        cdef bint keep = (
            owner is not None and <uint64_t>view.len <= self.kept_bytes_max
            and self.host_bytes_max == <uint64_t>NEVER)
        if <uint64_t>view.len > self.host_bytes_max or not (
                keep or view.len >= REGISTER_ONCE_BYTES):
            return NULL
        kept = Kept.__new__(Kept)
        memset(&span, 0, sizeof(span))
        span.address = <char*>view.buf
        span.length = kept.memory.length = view.len
        span.read_only = view.readonly
        span.dmabuf = -1
        kept.memory.identity = next(SERIALS)
        if keep:
            # NumPy calls this before it frees the data, and will not resize a watched array.
            kept.watch = weakref.ref(owner, functools.partial(self.drop, key))
        with nogil:
            code = pin_acquire(self.engine, &span, kept.memory.identity, &kept.pin, &fault)
        if code != OK:
            self.warn(False, text_of(fault.text))
        return self.keep(key, kept) if keep else shared(kept)

    cdef Pin* reuse(self, key) except? NULL:
        kept = self.kept[key] = self.kept.pop(key)
        return shared(kept)

    cdef Pin* keep(self, key, Kept kept) except? NULL:
        self.drop(key)      # another thread's
        self.kept[key] = kept
        self.kept_bytes += kept.memory.length
        while self.kept_bytes > self.kept_bytes_max or len(self.kept) > KEPT_MAX:
            self.drop(next(iter(self.kept)))
        return shared(kept)

    def drop(self, key, reference=None):
        cdef Kept kept = self.kept.pop(key, None)
        if kept is not None:
            self.kept_bytes -= kept.memory.length

    cdef Pin* warn(self, bint on_gpu, str reason) except? NULL:
        if on_gpu not in self.warned:
            self.warned.add(on_gpu)
            text = (
                f"GPU arrays go through host memory, without GPUDirect RDMA, because: {reason}. "
                "UCCL_PY_GPU_DIRECT=off silences this" if on_gpu else
                f"large arrays are copied, instead of reached in place, because: {reason}").encode()
            log_write(LOG_WARN, "%s", <const char*>text)
        return NULL


cdef Pin* shared(Kept kept) noexcept:
    if kept.pin != NULL:
        pin_share(kept.pin)
    return kept.pin


cdef object owner_of(array):
    # The NumPy array whose end frees this memory, or None.
    while isinstance(array, ndarray) and array.base is not None:
        array = array.base
    return array if type(array) is ndarray and array.flags.owndata else None
