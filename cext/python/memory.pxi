# Which arrays the NIC reads and writes in place, and for how long they stay registered.
#
# Registering is slow, so a GPU allocation's registration is kept: CUDA numbers its allocations, and
# new memory at an old address cannot be missed. Nothing tells of a change to the host's pages, so
# those are registered for one call, unless the program has registered them itself.

cdef enum:
    # Below these sizes a copy costs less than a registration for one call, and than using one.
    REGISTER_ONCE_BYTES = 4 << 20
    REGISTER_HOST_BYTES = 256 << 10
    # Kept registrations checked at each call. It is more than the one that a call can add.
    SWEPT_PER_CALL = 4

# From verbs.pxd, which cannot be imported in a build without the verbs headers.
cdef extern uint64_t verbs_memlock_limit() noexcept nogil


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Kept:
    cdef MrEntry* pin           # NULL if registering failed, so that it is not tried again
    cdef Allocation memory
    cdef Gpu gpu

    def __dealloc__(self):
        mr_release(self.pin)

    cdef bint is_stale(self) except -1:
        cdef Allocation now
        with self.gpu:
            return not (
                allocation_find(self.memory.address, self.memory.length, &now)
                and now.identity == self.memory.identity)

    cdef int register(self, Engine* engine, Fault* fault) noexcept:
        with nogil:
            return allocation_pin(engine, &self.memory, &self.pin, fault)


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
    cdef uint64_t kept_bytes, kept_bytes_max
    cdef object kept        # the next to be checked first
    cdef Regions regions
    cdef dict workspaces    # by GPU
    cdef set warned

    cdef int open(self, Engine* engine, const Settings* settings) except -1:
        self.engine = engine
        self.kept, self.regions = collections.OrderedDict(), Regions()
        self.workspaces, self.warned = {}, set()
        self.gpu_direct = settings.use_gpu_direct and engine_reaches_memory(engine)
        self.kept_bytes_max = <uint64_t>settings.keep_registered_mib << 20
        return 0

    cdef void close(self) noexcept:
        self.regions = None
        self.empty_cache()

    cdef void empty_cache(self) noexcept:
        # Gives back all that it keeps for later calls.
        cdef Workspace workspace
        self.kept.clear()
        self.kept_bytes = 0
        for workspace in list(self.workspaces.values()):
            if engine_inherited(self.engine):
                break
            with nogil:
                # This fails only as the process exits, when nothing needs freeing.
                if cuda_enter(workspace.store.context) == 0:
                    store_trim(&workspace.store)
                    cuda_leave()

    cdef Store* store_of(self, Gpu gpu) except NULL:
        cdef Workspace workspace = self.workspaces.get(gpu)
        if workspace is None:
            workspace = self.workspaces[gpu] = Workspace.__new__(Workspace)
            workspace.store.engine = self.engine
            workspace.store.context = gpu.context
        return &workspace.store

    cdef MrEntry* pin_for(self, const Py_buffer* view) except? NULL:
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

    cdef MrEntry* pin_on_gpu(self, Foreign array) except? NULL:
        cdef Kept kept = Kept.__new__(Kept)
        cdef Allocation* memory = &kept.memory
        cdef Fault fault
        if not allocation_find(array.data, array.nbytes, memory):
            return self.warn(True, "an array is in managed memory, or not on the GPU")
        self.sweep(SWEPT_PER_CALL)
        key = (<uintptr_t>memory.address, memory.length, memory.identity)
        if (known := self.kept.get(key)) is not None:
            return shared((<Kept>known).pin)
        cdef bint keep = memory.identity != 0 and memory.length <= self.kept_bytes_max
        if not keep:
            if array.nbytes < REGISTER_ONCE_BYTES:
                return NULL
            memory.address, memory.length, memory.identity = array.data, array.nbytes, MR_UNSHARED
        kept.gpu = array.gpu
        # The GPU's window for other devices may be full of memory that has been freed.
        if kept.register(self.engine, &fault) != OK and (
                not self.sweep(len(self.kept)) or kept.register(self.engine, &fault) != OK):
            self.warn(True, text_of(fault.text))
        if keep:
            self.drop(key)      # another thread's
            self.kept_bytes += memory.length
            while self.kept_bytes > self.kept_bytes_max and self.kept:
                self.drop(next(iter(self.kept)))
            self.kept[key] = kept
        return shared(kept.pin)

    cdef MrEntry* pin_on_host(self, const Py_buffer* view) except? NULL:
        cdef Fault fault
        cdef MrEntry* pin = self.regions.find(view)
        # The wire needs locked memory too, and has no way to do without.
        if pin == NULL and REGISTER_ONCE_BYTES <= <uint64_t>view.len <= verbs_memlock_limit() // 4:
            if pin_host(self.engine, view, &pin, &fault) != OK:
                self.warn(False, text_of(fault.text))
        return pin

    cdef bint sweep(self, Py_ssize_t count) except -1:
        # A registration holds on to memory that its owner has freed. True if it dropped any such.
        cdef bint dropped = False
        for key, kept in list(itertools.islice(self.kept.items(), count)):
            if (<Kept>kept).is_stale():
                self.drop(key)
                dropped = True
            elif key in self.kept:
                self.kept.move_to_end(key)
        return dropped

    cdef int drop(self, key) except -1:
        cdef Kept kept = self.kept.pop(key, None)
        if kept is not None:
            self.kept_bytes -= kept.memory.length
        return 0

    cdef MrEntry* warn(self, bint on_gpu, str reason) except? NULL:
        if on_gpu not in self.warned:
            self.warned.add(on_gpu)
            text = (
                f"GPU arrays go through host memory, without GPUDirect RDMA, because: {reason}. "
                "UCCL_PY_GPU_DIRECT=off silences this" if on_gpu else
                f"large arrays are copied, instead of reached in place, because: {reason}").encode()
            log_write(LOG_WARN, "%s", <const char*>text)
        return NULL


cdef MrEntry* shared(MrEntry* pin) noexcept:
    if pin != NULL:
        mr_share(pin)
    return pin


cdef int pin_host(Engine* engine, const Py_buffer* view, MrEntry** pin, Fault* fault) except -1:
    cdef Span span
    memset(&span, 0, sizeof(span))
    span.address = <char*>view.buf
    span.length = view.len
    span.read_only = view.readonly
    span.dmabuf = -1
    with nogil:
        return mr_acquire(engine, &span, MR_UNSHARED, pin, fault)


def empty_cache(Endpoint endpoint not None):
    endpoint.enter()
    try:
        endpoint.memory.empty_cache()
    finally:
        endpoint.leave()


def gpu_allocation(array):
    """For tests on a GPU with no NIC: what would be registered, and why it has no DMA-BUF."""
    cdef Foreign foreign = adopt(array, "the array")
    cdef Allocation found
    cdef Fault fault
    cdef int dmabuf
    with foreign.gpu:
        if not allocation_find(foreign.data, foreign.nbytes, &found):
            return None
        error = text_of(fault.text) if allocation_export(&found, &dmabuf, &fault) else None
    if error is None:
        os.close(dmabuf)
    return {
        "address": <uintptr_t>found.address, "length": found.length, "identity": found.identity,
        "mappings": found.mappings, "rdma_capable": found.rdma_capable, "export_error": error}
