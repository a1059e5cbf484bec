# Flows and their requests.

cdef enum:
    REAP_MIN = 64


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Transfer:
    # A request and the memory that it pins. Its flow keeps it until it has been settled.
    cdef state.Request* request     # NULL once settled
    cdef int count
    cdef Py_buffer views[GROUP_MAX]
    cdef uint64_t sizes[GROUP_MAX]
    cdef Fault fault
    cdef tuple passages             # None if its buffers are plain
    # For cancel.pxi
    cdef object target              # of a lone receive, until its result has been seen
    cdef uint64_t tag, serial
    cdef object spare               # the memory that it uses since it was cancelled

    def __dealloc__(self):
        self.unpin()

    cdef int pin(self, source, tag, bint writable, state.Buffer* buffer) except -1:
        cdef Py_buffer* view = &self.views[self.count]
        self.count += 1
        borrow(source, view, writable, "the buffer")
        if holds_objects(source):
            raise _errors.UsageError(
                "the buffer holds Python objects, which mean nothing to another process; "
                "serialise them")
        memset(buffer, 0, sizeof(state.Buffer))
        buffer.data = <char*>view.buf
        buffer.length = view.len
        buffer.priority = PRIORITY_DEFAULT
        buffer.tag = tag_of(tag)
        if gpu_array(view) is not None:
            buffer.memory = packet.MEMORY_DEVICE
        return 0

    cdef void unpin(self) noexcept:
        cdef int i
        self.passages = None
        for i in range(self.count):
            PyBuffer_Release(&self.views[i])

    cdef void settle(self, Core* core) noexcept:
        # With the engine locked: if the request is done, takes its results and frees it.
        cdef state.Request* member = self.request
        cdef int i
        if member == NULL or not member.done:
            return
        if member.status != OK:
            api.core_explain(member, &self.fault)
        for i in range(self.count):
            self.sizes[i] = member.size
            member = member.next_in_group
        api.core_release(core, self.request)
        self.request = NULL


cdef bint holds_objects(source) except -1:
    if isinstance(source, memoryview):
        source = source.obj
    return isinstance(source, ndarray) and source.dtype.hasobject


cdef bint is_done(Core* core, void* context) noexcept nogil:
    cdef state.Request* request = (<state.Request**>context)[0]
    return request == NULL or request.done


cdef bint is_connected(Core* core, void* context) noexcept nogil:
    cdef state.Flow* flow = (<state.Flow**>context)[0]
    return flow == NULL or flow.state != state.FLOW_CONNECTING


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Flow(Child):
    cdef state.Flow* flow       # NULL once closed
    cdef set transfers          # not yet settled
    cdef Py_ssize_t reap_at
    cdef dict kept              # cancelled receives, by tag
    cdef uint64_t receives
    cdef readonly bint sending
    cdef readonly uint64_t label
    cdef char peer_name[packet.NAME_BYTES + 1]

    def __cinit__(self):
        self.transfers = set()
        self.reap_at = REAP_MIN

    def __dealloc__(self):
        Flow.shut(self)

    @property
    def peer(self):
        return text_of(self.peer_name)

    cdef void describe(self) noexcept:
        # With the engine locked.
        self.sending = self.flow.sending
        self.label = self.flow.label
        memcpy(self.peer_name, self.flow.peer_name, packet.NAME_BYTES)

    cdef int shut(self) except -1:
        # Whatever allocates may run a destructor that closes the endpoint, so it comes first.
        cdef list transfers = list(self.transfers) if self.transfers else None
        if not self.detach() or self.flow == NULL:
            return 0
        cdef Core* core = engine_lock(self.endpoint.engine)
        api.core_close(core, self.flow, False)
        self.flow = NULL
        if transfers is not None:
            for transfer in transfers:
                (<Transfer>transfer).settle(core)
        engine_unlock(self.endpoint.engine, True)
        if transfers is not None:
            self.forget(transfers)
        return 0

    cdef int reap(self, list transfers) except -1:
        # Between `enter` and `leave`.
        cdef Core* core = engine_lock(self.endpoint.engine)
        for transfer in transfers:
            (<Transfer>transfer).settle(core)
        engine_unlock(self.endpoint.engine, False)
        return self.forget(transfers)

    cdef int forget(self, list transfers) except -1:
        cdef Transfer transfer
        for transfer in transfers:
            if transfer.request == NULL:
                if not self.sending:
                    land_passages(transfer)
                self.transfers.discard(transfer)
                transfer.unpin()
        return 0

    cdef int require_open(self) except -1:
        if self.flow == NULL:
            raise _errors.ClosedError("the flow is closed")
        return 0

    cdef int post(self, Transfer transfer, state.Buffer* buffers) except -1:
        cdef Engine* engine = self.endpoint.engine
        cdef Core* core
        cdef Fault fault
        cdef int code
        self.endpoint.enter()
        try:
            # Requests that nobody waits for must not pin their memory for ever.
            if len(self.transfers) >= self.reap_at:
                self.reap(list(self.transfers))
                self.reap_at = max(REAP_MIN, 2 * len(self.transfers))
            open_passages(transfer, self.endpoint, self.sending, buffers)
            self.require_open()
            self.transfers.add(transfer)
            core = engine_lock(engine)
            if self.sending:
                code = api.core_send(core, self.flow, buffers, &transfer.request, &fault)
            else:
                code = api.core_recv(
                    core, self.flow, buffers, transfer.count, &transfer.request, &fault)
            with nogil:
                engine_unlock(engine, True)
            if code != OK:
                self.transfers.discard(transfer)
            return check(code, &fault)
        finally:
            self.endpoint.leave()

    cdef bint finish(self, Transfer transfer, int64_t deadline_ns) except -1:
        if transfer.request != NULL:
            self.endpoint.enter()
            try:
                if transfer.passages is not None:
                    forward_slices(transfer, self.endpoint, deadline_ns)
                if not self.endpoint.wait(is_done, &transfer.request, deadline_ns):
                    return False
                self.reap([transfer])
            finally:
                self.endpoint.leave()
        elif transfer in self.transfers:
            self.forget([transfer])
        if transfer.spare is not None:
            hand_over(self, transfer)
        transfer.target = None
        if transfer.fault.code == faults.E_CLOSED and self.endpoint.closed:
            # On a flow to itself, closing the endpoint may reach the other end first.
            raise _errors.ClosedError("the endpoint is closed")
        check(transfer.fault.code, &transfer.fault)
        return True

    def wait_open(self, timeout):
        cdef int64_t deadline_ns = deadline_after(timeout)
        cdef Fault fault
        self.endpoint.enter()
        try:
            if not self.endpoint.wait(is_connected, &self.flow, deadline_ns):
                raise _errors.WaitTimeoutError(f"{self.peer} did not answer within {timeout} s")
            self.require_open()
            engine_lock(self.endpoint.engine)
            fault = self.flow.fault
            engine_unlock(self.endpoint.engine, False)
            check(fault.code, &fault)
        finally:
            self.endpoint.leave()

    def send(self, source, tag):
        cdef Transfer transfer = Transfer.__new__(Transfer)
        cdef state.Buffer buffer
        if not self.sending:
            raise _errors.UsageError(
                "this flow only receives; to send back, connect to a listener at the other end")
        transfer.pin(source, tag, False, &buffer)
        self.post(transfer, &buffer)
        if buffer.withheld != 0 and transfer.passages is not None:
            passage = transfer.passages[0]
            try:
                (<Passage>passage).supply(transfer)
            except BaseException:
                self.abort(transfer, "a message could not be copied from its GPU", False)
                raise
        return transfer

    def receive(self, targets, tags):
        cdef Transfer transfer = Transfer.__new__(Transfer)
        cdef state.Buffer[GROUP_MAX] buffers
        cdef Py_ssize_t i, count = len(targets)
        if self.sending:
            raise _errors.UsageError(
                "this flow only sends; to receive, accept a flow from the other end")
        if not 1 <= count <= GROUP_MAX or len(tags) != count:
            raise _errors.UsageError(
                f"a group has 1 to {GROUP_MAX} buffers and as many tags, not {count} buffers and "
                f"{len(tags)} tags")
        if self.kept and (inherited := take_over(self, targets, tags)) is not None:
            return inherited
        for i in range(count):
            transfer.pin(targets[i], tags[i], True, &buffers[i])
        if count == 1:
            self.receives += 1
            transfer.target = targets[0]
            transfer.tag = buffers[0].tag
            transfer.serial = self.receives
        self.post(transfer, buffers)
        return transfer

    def test(self, Transfer transfer not None):
        return self.finish(transfer, 0)

    def wait(self, Transfer transfer not None, timeout):
        if not self.finish(transfer, deadline_after(timeout)):
            raise _errors.WaitTimeoutError(
                f"the {'send to' if self.sending else 'receive from'} {self.peer} did not finish "
                f"within {timeout} s")
        return [transfer.sizes[i] for i in range(transfer.count)]

    def abandon(self, Transfer transfer not None, bint unless_done):
        """Aborts the flow of an unsettled transfer. True if it was spared for being done."""
        return self.abort(
            transfer, "a blocking send or recv timed out or was interrupted", unless_done)

    cdef bint abort(self, Transfer transfer, const char* reason, bint unless_done) except -1:
        cdef Core* core
        cdef bint spared
        if transfer.request == NULL or self.endpoint.closed:
            return unless_done
        self.endpoint.enter()
        try:
            core = engine_lock(self.endpoint.engine)
            spared = unless_done and transfer.request.done
            if not spared:
                api.core_abort(core, self.flow, 0, reason)
            engine_unlock(self.endpoint.engine, True)
            self.reap([transfer])
        finally:
            self.endpoint.leave()
        return spared
