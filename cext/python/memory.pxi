# How the NIC gets at the caller's memory: in place through an MR, or by way of a copy.
#
# Registering is slow, so the MR of a GPU allocation is cached. That is safe because CUDA numbers
# its allocations, so new memory at an old address cannot be mistaken for the old. Nothing reports a
# change to the host's pages, so those are registered for one call, unless the program has
# registered them itself. Memory that is neither registered nor on a GPU is called plain.
#
# `Memory` makes these choices. `Staging` applies them to a buffer of a flow's request, and
# `CallBuffers` to the arrays of a communicator's call. This part uses Gpu, ArrayView and borrow of
# arrays.pxi, Endpoint of endpoint.pxi, and Request of flow.pxi.

from cext.base.threads cimport atomic_get, atomic_set, sched_yield
from cext.collective cimport program
from cext.collective.comm_state cimport CallMemory
from cext.engine.mr_cache cimport (
    MR_UNSHARED, MrEntry, engine_reaches_memory, mr_acquire, mr_describe, mr_flush, mr_release,
    mr_share)
from cext.gpu.allocations cimport (
    Allocation, allocation_export, allocation_find, allocation_register)
from cext.gpu.buffer_pool cimport (
    POOL_PINNED, BufferPool, PoolBuffer, buffer_pool_alloc, buffer_pool_free, buffer_pool_trim)
from cext.gpu.gpu_call cimport GpuCall, Kernel
from cext.gpu.gpu_progress cimport gpu_call_create, gpu_call_free
from cext.gpu.slices cimport SliceTracker, next_slice_bytes, slices_pending, slices_track
from cext.gpu.streams cimport stream_await
from cext.wire.interface cimport MemoryRange, memlock_budget

import bisect
import collections
import itertools

cdef enum:
    # Below this size, a copy costs less than registering the array for one call.
    REGISTER_ONCE_BYTES = 4 << 20
    # Below this size, a copy of host memory costs less than using even an MR that exists.
    ZERO_COPY_HOST_BYTES = 256 << 10
    # Each call checks this many cached MRs for freed memory. A call adds at most one, so the checks
    # keep ahead.
    STALE_CHECKS_PER_CALL = 4


cdef MrEntry* shared(MrEntry* mr) noexcept:
    # Returns a new reference to the MR, which may be NULL.
    if mr != NULL:
        mr_share(mr)
    return mr


cdef int register_host(Engine* engine, const Py_buffer* view, MrEntry** mr, Fault* fault) except -1:
    cdef MemoryRange memory = MemoryRange(
        address=<char*>view.buf, length=view.len, on_gpu=False, read_only=view.readonly, dmabuf=-1,
        dmabuf_offset=0)
    with nogil:
        return mr_acquire(engine, &memory, MR_UNSHARED, mr, fault)


# ---- Memory that the program registers itself

@cython.no_gc
@cython.final
cdef class Region:
    # One registered array. A call in progress has its own references to the MR and to the array, so
    # the region can be dropped at any time.
    cdef Py_buffer view
    cdef MrEntry* mr        # NULL if the wire always copies

    def __dealloc__(self):
        with nogil:
            mr_release(self.mr)
        PyBuffer_Release(&self.view)

    cdef bint has_moved(self) except -1:
        # A tensor's memory can be replaced while it is held, as share_memory_() does.
        array = <object>self.view.obj
        if type(array) is not ArrayView or (<ArrayView>array).tensor is None:
            return False
        return (<ArrayView>array).tensor.data_ptr() != <uintptr_t>self.view.buf


@cython.no_gc
@cython.final
cdef class Regions:
    # An endpoint's regions, which can be found by any address within them.
    cdef list keys          # sorted pairs of a region's address and its serial number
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
        # Returns a new reference to an MR that covers the whole buffer, or NULL.
        cdef Region found
        cdef char* end = <char*>view.buf + view.len
        cdef Py_ssize_t index = bisect.bisect_left(self.keys, (<uintptr_t>view.buf + 1,))
        while 0 < index <= len(self.keys):      # Another thread may remove regions meanwhile.
            index -= 1
            found = self.by_key[self.keys[index]]
            if end - <char*>found.view.buf > self.longest:
                break
            if (found.view.buf <= view.buf and end - <char*>found.view.buf <= found.view.len
                    and found.view.readonly <= view.readonly and not found.has_moved()):
                return shared(found.mr)
        return NULL


@cython.no_gc
@cython.final
cdef class Registration:
    # The program's handle of a region. The endpoint keeps the region until the handle or the
    # endpoint is closed, even if the handle is dropped.
    cdef Endpoint endpoint
    cdef tuple key

    def __cinit__(self, Endpoint endpoint not None, array):
        cdef Region region = Region.__new__(Region)
        cdef Fault fault
        borrow(array, &region.view, False, "the array")
        endpoint.retain()
        try:
            if gpu_array(&region.view) is not None:
                region.mr = endpoint.memory.mr_for(&region.view)
            elif region.view.len != 0 and engine_reaches_memory(endpoint.engine):
                code = register_host(endpoint.engine, &region.view, &region.mr, &fault)
                raise_if_failed(code, &fault)
            self.endpoint, self.key = endpoint, endpoint.memory.regions.add(region)
        finally:
            region = None       # Its MR must not outlast the engine.
            endpoint.release()

    def close(self):
        if self.endpoint.try_retain():
            try:
                self.endpoint.memory.regions.remove(self.key)
            finally:
                self.endpoint.release()


# ---- Choosing what to register

@cython.no_gc
@cython.final
cdef class GpuMr:
    # The MR of a GPU allocation.
    cdef MrEntry* mr        # NULL if registering failed; that is cached too, to try only once
    cdef Allocation allocation
    cdef Gpu gpu

    def __dealloc__(self):
        mr_release(self.mr)

    cdef bint is_stale(self) except -1:
        # Whether the allocation has been freed since it was registered.
        cdef Allocation now
        with self.gpu:
            return not (
                allocation_find(self.allocation.address, self.allocation.length, &now)
                and now.identity == self.allocation.identity)

    cdef int register(self, Engine* engine, Fault* fault) noexcept:
        with nogil:
            return allocation_register(engine, &self.allocation, &self.mr, fault)


@cython.no_gc
@cython.final
cdef class Workspace:
    # The working memory of one endpoint for one GPU.
    cdef BufferPool pool


@cython.no_gc
@cython.final
cdef class Memory:
    # An endpoint's MRs and working memory. The endpoint must be retained while they are used.
    cdef Engine* engine
    cdef bint gpu_direct
    cdef object cache       # GpuMr by allocation, in the order of checking and eviction
    cdef uint64_t cached_bytes, cached_bytes_max
    cdef Regions regions
    cdef dict workspaces    # by GPU
    cdef set warned

    cdef int open(self, Engine* engine, const Settings* settings) except -1:
        self.engine = engine
        self.cache, self.regions = collections.OrderedDict(), Regions()
        self.workspaces, self.warned = {}, set()
        self.gpu_direct = settings.use_gpu_direct and engine_reaches_memory(engine)
        self.cached_bytes_max = <uint64_t>settings.keep_registered_mib << 20
        return 0

    cdef void close(self) noexcept:
        self.regions = None
        self.empty_cache()

    cdef void empty_cache(self) noexcept:
        cdef Workspace workspace
        self.cache.clear()
        self.cached_bytes = 0
        for workspace in list(self.workspaces.values()):
            if engine_inherited(self.engine):
                break
            with nogil:
                # This fails only as the process exits, when nothing needs freeing.
                if cuda_enter(workspace.pool.context) == 0:
                    buffer_pool_trim(&workspace.pool)
                    cuda_leave()

    cdef BufferPool* pool_for(self, Gpu gpu) except NULL:
        cdef Workspace workspace = self.workspaces.get(gpu)
        if workspace is None:
            workspace = self.workspaces[gpu] = Workspace.__new__(Workspace)
            workspace.pool.engine = self.engine
            workspace.pool.context = gpu.context
        return &workspace.pool

    cdef MrEntry* mr_for(self, const Py_buffer* view) except? NULL:
        # Returns a new reference to an MR for the buffer, or NULL if it is to be copied instead.
        cdef ArrayView array = gpu_array(view)
        if array is not None:
            if not self.gpu_direct:
                return NULL
            with array.gpu:
                return self.mr_on_gpu(array)
        if view.len < ZERO_COPY_HOST_BYTES or not engine_reaches_memory(self.engine):
            return NULL
        return self.mr_on_host(view)

    cdef MrEntry* mr_on_gpu(self, ArrayView array) except? NULL:
        cdef GpuMr entry = GpuMr.__new__(GpuMr)
        cdef Allocation* memory = &entry.allocation
        cdef Fault fault
        if not allocation_find(array.data, array.nbytes, memory):
            self.warn_of_copying(True, "an array is in managed memory, or not on the GPU")
            return NULL
        self.evict_stale(STALE_CHECKS_PER_CALL)
        key = (<uintptr_t>memory.address, memory.length, memory.identity)
        if (known := self.cache.get(key)) is not None:
            return shared((<GpuMr>known).mr)
        cdef bint cacheable = memory.identity != 0 and memory.length <= self.cached_bytes_max
        if not cacheable:
            if array.nbytes < REGISTER_ONCE_BYTES:
                return NULL
            memory.address, memory.length, memory.identity = array.data, array.nbytes, MR_UNSHARED
        entry.gpu = array.gpu
        # Stale MRs may have filled the GPU's BAR, so a failure is tried again without them.
        if entry.register(self.engine, &fault) != OK and (
                not self.evict_stale(len(self.cache)) or entry.register(self.engine, &fault) != OK):
            self.warn_of_copying(True, text_of(fault.text))
        if cacheable:
            self.evict(key)     # Another thread may have added the same allocation meanwhile.
            self.cached_bytes += memory.length
            while self.cached_bytes > self.cached_bytes_max and self.cache:
                self.evict(next(iter(self.cache)))
            self.cache[key] = entry
        return shared(entry.mr)

    cdef MrEntry* mr_on_host(self, const Py_buffer* view) except? NULL:
        cdef Fault fault
        cdef MrEntry* mr = self.regions.find(view)
        # One array gets only a share of the memlock limit, since the wire needs locked memory too.
        if mr == NULL and REGISTER_ONCE_BYTES <= <uint64_t>view.len <= memlock_budget():
            if register_host(self.engine, view, &mr, &fault) != OK:
                self.warn_of_copying(False, text_of(fault.text))
        return mr

    cdef bint evict_stale(self, Py_ssize_t count) except -1:
        # An MR keeps its memory allocated even after the owner frees it. This checks the next
        # `count` cached MRs for that, and returns whether it evicted any.
        cdef bint evicted = False
        for key, entry in list(itertools.islice(self.cache.items(), count)):
            if (<GpuMr>entry).is_stale():
                self.evict(key)
                evicted = True
            elif key in self.cache:
                self.cache.move_to_end(key)
        return evicted

    cdef int evict(self, key) except -1:
        cdef GpuMr entry = self.cache.pop(key, None)
        if entry is not None:
            self.cached_bytes -= entry.allocation.length
        return 0

    cdef int warn_of_copying(self, bint on_gpu, str reason) except -1:
        # Warns once about GPU arrays, and once about host arrays.
        if on_gpu not in self.warned:
            self.warned.add(on_gpu)
            text = (
                f"GPU arrays go through host memory, without GPUDirect RDMA, because: {reason}. "
                "UCCL_PY_GPU_DIRECT=off silences this" if on_gpu else
                f"large arrays are copied, instead of reached in place, because: {reason}").encode()
            log_write(LOG_WARN, "%s", <const char*>text)
        return 0


def gpu_allocation(array):
    """Describes what would be registered for a GPU array, and any failure to get its DMA-BUF.

    Tests use this on a machine that has a GPU but no NIC.
    """
    cdef ArrayView wrapper = wrap_array(array, "the array")
    cdef Allocation found
    cdef Fault fault
    cdef int dmabuf
    with wrapper.gpu:
        if not allocation_find(wrapper.data, wrapper.nbytes, &found):
            return None
        error = text_of(fault.text) if allocation_export(&found, &dmabuf, &fault) else None
    if error is None:
        os.close(dmabuf)
    return {
        "address": <uintptr_t>found.address, "length": found.length, "identity": found.identity,
        "mappings": found.mappings, "rdma_capable": found.rdma_capable, "export_error": error}


# ---- The buffers of a flow's request

cdef struct FlushWait:
    Engine* engine
    uint64_t ticket


cdef bint has_flushed(Core* core, void* context) noexcept nogil:
    cdef FlushWait* flush = <FlushWait*>context
    return flush.engine.wire.flushed >= flush.ticket or flush.engine.fault.code != OK


cdef int wait_for_stream(void* stream) except -1:
    cdef bint idle = False
    cdef Fault fault
    cdef int code
    while not idle:
        with nogil:
            code = stream_await(stream, clock_ns() + SIGNAL_CHECK_NS, &idle, &fault)
        raise_if_failed(code, &fault)
        PyErr_CheckSignals()
    return 0


@cython.no_gc
@cython.final
cdef class Staging:
    # What one buffer of a request needs if it is not plain: an MR, or else, for GPU memory, a
    # pinned host buffer. The message goes through that in slices, as slices.pxd describes. The call
    # that posts a send copies its slices, and whoever waits for a receive copies that one's.
    cdef Endpoint endpoint      # retained for as long as this object lives
    cdef int index              # of the buffer within its request
    cdef ArrayView array        # None on the host
    cdef MrEntry* mr
    cdef BufferPool* pool
    cdef PoolBuffer* pinned     # from `pool`
    cdef SliceTracker slices
    cdef bint copying           # the array's stream may be using `pinned`

    def __dealloc__(self):
        if self.endpoint is None:
            return
        if not engine_inherited(self.endpoint.engine):
            with nogil:
                if self.copying and cuda_enter(self.pool.context) == 0:
                    cuda().stream_synchronize(self.array.stream)
                    cuda_leave()
                buffer_pool_free(self.pool, self.pinned)
                mr_release(self.mr)
        free(self.slices.filled)
        self.endpoint.release()

    cdef int open(
        self, Endpoint endpoint, const Py_buffer* view, bint sending, core_api.Buffer* buffer,
    ) except -1:
        # Waits for the GPU's earlier work on the array, and points `buffer` at the memory that the
        # core is to use.
        endpoint.retain()
        self.endpoint = endpoint
        self.array = gpu_array(view)
        self.mr = endpoint.memory.mr_for(view)
        buffer.memory = packet.MEMORY_PLAIN
        mr_describe(self.mr, buffer)
        if self.array is None:
            return 0
        with self.array.gpu:
            wait_for_stream(self.array.stream)
            if self.mr == NULL:
                self.use_pinned(sending, buffer)
        return 0

    cdef int use_pinned(self, bint sending, core_api.Buffer* buffer) except -1:
        # Points `buffer` at pinned host memory. For a send, it also copies the first slice there.
        cdef Fault fault
        cdef int code
        self.pool = self.endpoint.memory.pool_for(self.array.gpu)
        with nogil:
            code = buffer_pool_alloc(self.pool, buffer.length, POOL_PINNED, &self.pinned, &fault)
        raise_if_failed(code, &fault)
        buffer.data = self.pinned.data
        mr_describe(self.pinned.mr, buffer)
        if sending:
            buffer.unready_bytes = buffer.length - next_slice_bytes(0, buffer.length)
            self.start_copy(buffer.data, self.array.data, buffer.length - buffer.unready_bytes)
            return self.wait_for_copies()
        if not slices_track(&self.slices, buffer):
            raise MemoryError()
        return 0

    cdef int start_copy(self, char* target, const char* source, uint64_t size) except -1:
        self.copying = True
        return check_cuda(cuda().copy(target, source, size, self.array.stream), "copy a message")

    cdef int wait_for_copies(self) except -1:
        cdef int result
        with nogil:
            result = cuda().stream_synchronize(self.array.stream)
        self.copying = False
        return check_cuda(result, "copy a message")

    cdef int copy_rest_of_send(self, Request send) except -1:
        # The core is told that one slice is ready while the next is being copied.
        cdef Engine* engine = self.endpoint.engine
        cdef Core* core
        cdef uint64_t part, size = self.array.nbytes, start = next_slice_bytes(0, size)
        cdef bint more = True
        with self.array.gpu:
            while more:
                part = next_slice_bytes(start, size)
                if part != 0:
                    self.start_copy(self.pinned.data + start, self.array.data + start, part)
                with nogil:
                    core = engine_lock(engine)
                    more = part != 0
                    if request_is_done(core, &send.raw):
                        more = False
                    else:
                        core_api.core_send_ready(core, send.raw, size - start)
                    transmit_and_unlock(engine)
                self.wait_for_copies()
                start += part
        return 0

    cdef int forward_to_gpu(self, uint64_t stop) except -1:
        # Starts to copy a receive's bytes up to offset `stop`, except those copied before.
        cdef uint64_t start = self.slices.forwarded
        if stop > start:
            atomic_set(&self.slices.forwarded, stop)
            with self.array.gpu:
                self.start_copy(self.array.data + start, self.pinned.data + start, stop - start)
        return 0

    cdef int finish_receive(self, uint64_t size) except -1:
        # Returns once every stream of the GPU would see the message. It can be repeated.
        if self.array is None or size == 0:
            return 0
        if self.mr != NULL:
            return self.flush()
        self.forward_to_gpu(size)
        with self.array.gpu:
            return self.wait_for_copies()

    cdef int flush(self) except -1:
        # Waits until what the NIC wrote by GPUDirect RDMA is visible to the GPU.
        cdef FlushWait flush
        cdef Fault fault
        cdef int code
        cdef Engine* engine = self.endpoint.engine
        flush.engine = engine
        with nogil:
            engine_lock(engine)
            code = mr_flush(self.mr, self.array.data, &flush.ticket, &fault)
            while code == OK and not engine_wait(engine, has_flushed, &flush, SIGNAL_CHECK_NS):
                pass
            if code == OK and engine.wire.flushed < flush.ticket:
                fault = engine.fault
                code = fault.code
            engine_unlock(engine)
        return raise_if_failed(code, &fault)


cdef int stage_buffers(
    Request request, Endpoint endpoint, bint sending, core_api.Buffer* buffers,
) except -1:
    # Gives a Staging to each buffer that needs one, before the request is posted.
    cdef Staging staging
    cdef int i
    for i in range(request.count):
        if buffers[i].memory == packet.MEMORY_PLAIN and buffers[i].length < ZERO_COPY_HOST_BYTES:
            continue
        staging = Staging.__new__(Staging)
        staging.index = i
        staging.open(endpoint, &request.views[i], sending, &buffers[i])
        if staging.mr != NULL or staging.pinned != NULL:
            request.stagings = (request.stagings or ()) + (staging,)
    return 0


cdef struct SliceWait:
    core_api.Request** request
    int count
    SliceTracker* slices[GROUP_MAX]


cdef bint has_slice_or_is_done(Core* core, void* context) noexcept nogil:
    cdef SliceWait* wait = <SliceWait*>context
    cdef int i
    for i in range(wait.count):
        if slices_pending(wait.slices[i]):
            return True
    return request_is_done(core, wait.request)


cdef int forward_slices(Request request, Endpoint endpoint, int64_t deadline_ns) except -1:
    # Copies a staged request's slices to the GPU as they arrive, until it is done or time is up.
    cdef SliceWait wait
    cdef Staging staging
    cdef bint forwarded = True
    cdef tuple stagings = request.stagings
    wait.request = &request.raw
    wait.count = 0
    for staging in stagings:
        wait.slices[wait.count] = &staging.slices
        wait.count += 1
    while forwarded and endpoint.wait(has_slice_or_is_done, &wait, deadline_ns):
        forwarded = False
        for staging in stagings:
            # Another thread may have given the buffers back.
            if request.stagings is not None and slices_pending(&staging.slices):
                staging.forward_to_gpu(atomic_get(&staging.slices.whole))
                forwarded = True
        forwarded = forwarded and clock_ns() < deadline_ns
    return 0


cdef int finish_staged_receive(Request receive) except -1:
    # Makes a done receive's messages visible on the GPU. If that fails, so does the receive.
    cdef Staging staging
    cdef tuple stagings = receive.stagings
    if stagings is None or not receive.has_message():
        return 0
    try:
        for staging in stagings:
            # A message that did not fit was not delivered, but the rest of its group was.
            if receive.sizes[staging.index] <= <uint64_t>receive.views[staging.index].len:
                staging.finish_receive(receive.sizes[staging.index])
    except (errors.Error, MemoryError) as error:
        text = str(error).encode()
        fault_set(&receive.fault, faults.E_DEVICE, "%s", <const char*>text)
    return 0


# ---- The arrays of a communicator's call

@cython.no_gc
@cython.final
cdef class CallBuffers:
    # What a call needs if its arrays are not plain: their MRs, and on a GPU the state of its steps.
    cdef Endpoint endpoint      # retained until `close`, and None afterwards
    cdef CallMemory raw
    cdef GpuCall* gpu_call      # NULL on the host
    cdef tuple arrays           # keeps the streams that `gpu_call` uses
    cdef bint closing

    def __dealloc__(self):
        self.close()

    cdef void close(self) noexcept:
        # The call must be done. Neither the GPU nor the NIC uses the arrays after this returns.
        if self.endpoint is None or engine_inherited(self.endpoint.engine):
            return
        if self.closing:
            while self.endpoint is not None:    # Wait for the thread that is closing it.
                with nogil:
                    sched_yield()
            return
        self.closing = True
        with nogil:
            gpu_call_free(self.gpu_call)
            mr_release(self.raw.mrs[program.AREA_INPUT])
            mr_release(self.raw.mrs[program.AREA_OUTPUT])
        cdef Endpoint endpoint = self.endpoint
        self.endpoint = self.arrays = None
        endpoint.release()

    cdef int register(
        self, Endpoint endpoint, const Py_buffer* source, const Py_buffer* target,
    ) except -1:
        endpoint.retain()
        self.endpoint = endpoint
        self.raw.mrs[program.AREA_INPUT] = endpoint.memory.mr_for(source)
        if is_in_place(target):
            self.raw.mrs[program.AREA_OUTPUT] = shared(self.raw.mrs[program.AREA_INPUT])
        else:
            self.raw.mrs[program.AREA_OUTPUT] = endpoint.memory.mr_for(target)
        return 0

    cdef int create_gpu_call(
        self, tuple arrays, const signature.Signature* ours, uint32_t steps,
    ) except -1:
        # The steps run on the first array's stream, which is ordered after the other array's.
        cdef ArrayView first = arrays[0], last = arrays[len(arrays) - 1]
        cdef Fault fault
        cdef GpuCall* gpu_call = gpu_call_create(self.endpoint.memory.pool_for(first.gpu), steps)
        if gpu_call == NULL:
            raise MemoryError()
        self.gpu_call, self.arrays, self.raw.hooks = gpu_call, arrays, &gpu_call.hooks
        gpu_call.stream = first.stream
        gpu_call.mrs[0], gpu_call.mrs[1] = self.raw.mrs[0], self.raw.mrs[1]
        gpu_call.gpu_direct = self.raw.mrs[0] != NULL or self.raw.mrs[1] != NULL
        with first.gpu:
            if last is not first:
                raise_if_failed(stream_order_after(first.stream, last.stream, &fault), &fault)
            if signature.collective_reduces(ours.collective):
                choose_kernels(gpu_call, first.gpu, ours)
        return 0


cdef int choose_kernels(GpuCall* gpu_call, Gpu gpu, const signature.Signature* ours) except -1:
    cdef const kernels.Kernels* of_type = kernels.kernels_for(ours.type, True)
    cdef int op = ours.op
    if op == kernels.OP_AVG and of_type.average == NULL:
        gpu_call.widen = Kernel(gpu.kernel("widen", of_type), of_type.itemsize)
        gpu_call.narrow = Kernel(gpu.kernel("narrow", of_type), of_type.itemsize)
        op, of_type = kernels.OP_SUM, kernels.kernels_for(of_type.wide_type, True)
    gpu_call.combine = Kernel(gpu.kernel(kernels.op_name(op), of_type), of_type.itemsize)
    return 0


cdef inline bint is_in_place(const Py_buffer* target) noexcept:
    # A call in place borrows no output. Its target only repeats the input's address and length.
    return <void*>target.obj == NULL and target.len != 0


cdef CallBuffers call_buffers(
    Endpoint endpoint, const Py_buffer* source, const Py_buffer* target,
    const signature.Signature* ours, uint32_t steps,
):
    # Returns None if the memory is plain.
    cdef ArrayView input = gpu_array(source)
    cdef ArrayView output = input if is_in_place(target) else gpu_array(target)
    cdef bint on_gpu = input is not None or output is not None
    if not on_gpu and (
            max(source.len, target.len) < ZERO_COPY_HOST_BYTES
            or not engine_reaches_memory(endpoint.engine)):
        return None
    cdef CallBuffers buffers = CallBuffers.__new__(CallBuffers)
    buffers.register(endpoint, source, target)
    if on_gpu:
        buffers.create_gpu_call(tuple([x for x in (input, output) if x is not None]), ours, steps)
    return buffers
