# A message's way into or out of a buffer that is on a GPU, or that the NIC reaches in place.
#
# Without GPUDirect RDMA it goes through a pinned block, as slices.pxd describes. A send's slices
# are copied by the call that posts it, and a receive's by whoever waits for it.

cdef struct Flushing:
    Engine* engine
    uint64_t ticket


cdef bint has_flushed(Core* core, void* context) noexcept nogil:
    cdef Flushing* flushing = <Flushing*>context
    return flushing.engine.wire.flushed >= flushing.ticket or flushing.engine.fault.code != OK


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Passage:
    cdef Endpoint endpoint      # entered for as long as this lives
    cdef int index              # of its buffer in the group
    cdef Foreign array          # None on the host
    cdef MrEntry* pin
    cdef Store* store
    cdef Block* block
    cdef Arrivals arrivals
    cdef bint copying           # the array's stream may be using the block

    def __dealloc__(self):
        if self.endpoint is None:
            return
        if not engine_inherited(self.endpoint.engine):
            with nogil:
                if self.copying and cuda_enter(self.store.context) == 0:
                    cuda().stream_synchronize(self.array.stream)
                    cuda_leave()
                block_give(self.store, self.block)
                mr_release(self.pin)
        free(self.arrivals.filled)
        self.endpoint.leave()

    cdef int open(
        self, Endpoint endpoint, const Py_buffer* view, bint sending, core_api.Buffer* buffer,
    ) except -1:
        # Points `buffer` at what the core is to use, once the GPU has no earlier use for the array.
        endpoint.enter()
        self.endpoint = endpoint
        self.array = gpu_array(view)
        self.pin = endpoint.memory.pin_for(view)
        buffer.memory = packet.MEMORY_PLAIN
        mr_describe(self.pin, buffer)
        if self.array is None:
            return 0
        with self.array.gpu:
            await_stream(self.array.stream)
            if self.pin == NULL:
                self.stage(sending, buffer)
        return 0

    cdef int stage(self, bint sending, core_api.Buffer* buffer) except -1:
        cdef Fault fault
        cdef int code
        self.store = self.endpoint.memory.store_of(self.array.gpu)
        with nogil:
            code = block_take(self.store, buffer.length, BLOCK_PINNED, &self.block, &fault)
        check(code, &fault)
        buffer.data = self.block.data
        mr_describe(self.block.pin, buffer)
        if sending:
            buffer.unready_bytes = buffer.length - next_slice(0, buffer.length)
            self.copy(buffer.data, self.array.data, buffer.length - buffer.unready_bytes)
            return self.await_copies()
        if not arrivals_watch(&self.arrivals, buffer):
            raise MemoryError()
        return 0

    cdef int copy(self, char* target, const char* source, uint64_t size) except -1:
        self.copying = True
        return check_cuda(cuda().copy(target, source, size, self.array.stream), "copy a message")

    cdef int await_copies(self) except -1:
        cdef int result
        with nogil:
            result = cuda().stream_synchronize(self.array.stream)
        self.copying = False
        return check_cuda(result, "copy a message")

    cdef int supply(self, Transfer transfer) except -1:
        # Copies the rest of a posted send, and offers the core each slice while the next is copied.
        cdef Engine* engine = self.endpoint.engine
        cdef Core* core
        cdef uint64_t part, size = self.array.nbytes, start = next_slice(0, size)
        cdef bint wanted = True
        with self.array.gpu:
            while wanted:
                part = next_slice(start, size)
                if part != 0:
                    self.copy(self.block.data + start, self.array.data + start, part)
                with nogil:
                    core = engine_lock(engine)
                    wanted = part != 0
                    if is_done(core, &transfer.request):
                        wanted = False
                    else:
                        core_api.core_send_ready(core, transfer.request, size - start)
                    engine_transmit(engine)
                    engine_unlock(engine)
                self.await_copies()
                start += part
        return 0

    cdef int forward(self, uint64_t stop) except -1:
        cdef uint64_t start = self.arrivals.forwarded
        if stop > start:
            atomic_set(&self.arrivals.forwarded, stop)
            with self.array.gpu:
                self.copy(self.array.data + start, self.block.data + start, stop - start)
        return 0

    cdef int land(self, uint64_t size) except -1:
        # After a receive: returns once every stream would see the message. It can be repeated.
        if self.array is None or size == 0:
            return 0
        if self.pin != NULL:
            return self.flush()
        self.forward(size)
        with self.array.gpu:
            return self.await_copies()

    cdef int flush(self) except -1:
        cdef Flushing flushing
        cdef Fault fault
        cdef int code
        cdef Engine* engine = self.endpoint.engine
        flushing.engine = engine
        with nogil:
            engine_lock(engine)
            code = mr_flush(self.pin, self.array.data, &flushing.ticket, &fault)
            while code == OK and not engine_wait(engine, has_flushed, &flushing, WAIT_SLICE_NS):
                pass
            if code == OK and engine.wire.flushed < flushing.ticket:
                fault = engine.fault
                code = fault.code
            engine_unlock(engine)
        return check(code, &fault)


cdef int open_passages(
    Transfer transfer, Endpoint endpoint, bint sending, core_api.Buffer* buffers,
) except -1:
    cdef Passage passage
    cdef int i
    for i in range(transfer.count):
        if buffers[i].memory == packet.MEMORY_PLAIN and buffers[i].length < REGISTER_HOST_BYTES:
            continue
        passage = Passage.__new__(Passage)
        passage.index = i
        passage.open(endpoint, &transfer.views[i], sending, &buffers[i])
        if passage.pin != NULL or passage.block != NULL:
            transfer.passages = (transfer.passages or ()) + (passage,)
    return 0


cdef struct Awaited:
    core_api.Request** request
    int count
    Arrivals* arrivals[GROUP_MAX]


cdef bint has_news(Core* core, void* context) noexcept nogil:
    cdef Awaited* awaited = <Awaited*>context
    cdef int i
    for i in range(awaited.count):
        if arrivals_waiting(awaited.arrivals[i]):
            return True
    return is_done(core, awaited.request)


cdef int forward_slices(Transfer transfer, Endpoint endpoint, int64_t deadline_ns) except -1:
    # Waits for a transfer with passages, for as long as there are slices to send on.
    cdef Awaited awaited
    cdef Passage passage
    cdef bint forwarded = True
    cdef tuple passages = transfer.passages
    awaited.request = &transfer.request
    awaited.count = 0
    for passage in passages:
        awaited.arrivals[awaited.count] = &passage.arrivals
        awaited.count += 1
    while forwarded and endpoint.wait(has_news, &awaited, deadline_ns):
        forwarded = False
        for passage in passages:
            # Another thread may have given the buffers back.
            if transfer.passages is not None and arrivals_waiting(&passage.arrivals):
                passage.forward(atomic_get(&passage.arrivals.whole))
                forwarded = True
        forwarded = forwarded and clock_ns() < deadline_ns
    return 0


cdef int land_passages(Transfer transfer) except -1:
    # For a settled receive. A failure becomes the transfer's.
    cdef Passage passage
    cdef tuple passages = transfer.passages
    if passages is None or transfer.fault.code not in (OK, faults.E_TOO_LARGE):
        return 0
    try:
        for passage in passages:
            # A message that did not fit was not delivered, but the rest of its group was.
            if transfer.sizes[passage.index] <= <uint64_t>transfer.views[passage.index].len:
                passage.land(transfer.sizes[passage.index])
    except (_errors.Error, MemoryError) as error:
        text = str(error).encode()
        fault_set(&transfer.fault, faults.E_DEVICE, "%s", <const char*>text)
    return 0
