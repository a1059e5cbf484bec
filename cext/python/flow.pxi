# Flows: posting requests, and waiting for them.

from cext.base.index cimport index_flatten

cdef enum:
    REAP_MIN = 64

cdef struct Progress:
    core_api.Request** request
    const uint64_t* reorders
    uint64_t reorders_seen


cdef bint has_progressed(Core* core, void* context) noexcept nogil:
    cdef Progress* progress = <Progress*>context
    return is_done(core, progress.request) or progress.reorders[0] != progress.reorders_seen


cdef bint is_connected(Core* core, void* context) noexcept nogil:
    cdef core_api.Flow* flow = (<core_api.Flow**>context)[0]
    return flow == NULL or flow.state != core_api.FLOW_CONNECTING


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Flow(Child):
    cdef core_api.Flow* flow       # NULL once closed
    cdef uint64_t dma_ticket      # the flow's, once closed
    cdef set transfers          # not yet settled
    cdef Py_ssize_t reap_at
    cdef readonly bint sending
    cdef readonly uint64_t label
    cdef char peer_name[packet.NAME_BYTES + 1]
    cdef core_api.Callback bell     # wakes `waiters` once it has connected
    cdef List waiters

    # For cancel.pxi
    cdef Index unseen           # by tag: receives in no tag queue whose results nobody has seen
    cdef dict queues            # by tag
    cdef List idle              # orphans, oldest first
    cdef int idle_count
    cdef uint64_t receives      # ever
    cdef uint64_t reorders      # grows when a receive may have to wait for another post

    def __cinit__(self):
        self.transfers = set()
        self.queues = {}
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
        cdef Core* core
        if self.detach() and self.flow != NULL:
            core = engine_lock(self.endpoint.engine)
            self.dma_ticket = core_api.core_close(core, self.flow, False)
            self.flow = NULL
            core_api.core_cancel_call(core, &self.bell)
            wake_waiters(core, &self.waiters)
            for queue in self.queues.values():
                move_waiter(&(<TagQueue>queue).waiter, NULL)
            engine_transmit(self.endpoint.engine)
            engine_unlock(self.endpoint.engine)
        # Whichever thread closed it, nobody returns before its buffers are free.
        if (self.transfers or self.queues) and self.endpoint.try_enter():
            try:
                self.endpoint.quiesce(self.dma_ticket)
                self.reap(list(self.transfers))
                for queue in list(self.queues.values()):
                    (<TagQueue>queue).advance(self, None)
                self.queues.clear()
            finally:
                self.endpoint.leave()
        while self.unseen.count != 0:
            index_flatten(&self.unseen)
            transfer = <Transfer>list_first(&self.unseen.all)
            transfer.mark_seen()
        index_flatten(&self.unseen)
        return 0

    cdef int reap(self, list transfers) except -1:
        # Between `enter` and `leave`.
        cdef Core* core = engine_lock(self.endpoint.engine)
        for transfer in transfers:
            (<Transfer>transfer).settle(core)
        engine_unlock(self.endpoint.engine)
        return self.forget(transfers)

    cdef int forget(self, list transfers) except -1:
        cdef Transfer transfer
        for transfer in transfers:
            if transfer.request != NULL:
                continue
            if not self.sending:
                land_passages(transfer)
            self.transfers.discard(transfer)
            if transfer.orphan:
                if transfer.queued and transfer.withdrawn:
                    queue_of(self, transfer).drop(self, transfer)
            elif transfer.movable and (transfer.queued or transfer.unseen != NULL):
                transfer.passages = None    # It may yet get a copy of an earlier message.
            else:
                free(transfer.spare.data)
                transfer.spare.data = NULL
                transfer.unpin()
        return 0

    cdef int reap_dropped(self) except -1:
        # Requests that nobody waits for must not pin their memory for ever.
        self.reap(list(self.transfers))
        advance_due_queues(self.endpoint)
        self.transfers = set(self.transfers)    # A set stays as slow to list as at its largest.
        self.reap_at = max(REAP_MIN, 2 * len(self.transfers))
        return 0

    cdef int require_open(self) except -1:
        if self.flow == NULL:
            raise _errors.ClosedError("the flow is closed")
        return 0

    cdef int post(self, Transfer transfer, core_api.Buffer* buffers) except -1:
        cdef Engine* engine = self.endpoint.engine
        cdef Core* core
        cdef Fault fault
        cdef int code
        cdef bint joins_queue = False
        self.endpoint.enter()
        try:
            if len(self.transfers) >= self.reap_at:
                self.reap_dropped()
            if self.queues:
                joins_queue = prepare_receive(self, transfer)
                if transfer.posted:
                    return 0
            if not joins_queue:
                open_passages(transfer, self.endpoint, self.sending, buffers)
            self.require_open()
            self.transfers.add(transfer)
            core = engine_lock(engine)
            if self.sending:
                code = core_api.core_send(core, self.flow, buffers, &transfer.request, &fault)
            else:
                code = core_api.core_recv(
                    core, self.flow, buffers, transfer.count, &transfer.request, &fault)
            transfer.posted = code == OK
            if transfer.posted and not self.sending:
                self.enrol(transfer)
            if self.queues:
                engine_transmit(engine)
                engine_unlock(engine)     # No other thread may come between it and its queue.
            else:
                with nogil:
                    engine_transmit(engine)
                    engine_unlock(engine)
            if code != OK:
                self.transfers.discard(transfer)
            elif self.queues:
                queue_behind_orphans(self, transfer)
            return check(code, &fault)
        finally:
            self.endpoint.leave()

    cdef void enrol(self, Transfer receive) noexcept:
        self.receives += 1
        receive.serial = receive.highest = self.receives
        receive.enter_index(&self.unseen)

    cdef bint await_post(self, Transfer transfer, int64_t deadline_ns) except -1:
        # Between `enter` and `leave`. False if the deadline came before any progress.
        cdef Progress progress = Progress(NULL, &self.reorders, self.reorders)
        cdef Transfer post = transfer
        if transfer.queued:
            post = queue_of(self, transfer).advance(self, transfer)
            if post is None:
                return True
        if post.passages is not None:
            forward_slices(post, self.endpoint, deadline_ns)
        progress.request = &post.request
        if not self.endpoint.wait(has_progressed, &progress, deadline_ns):
            return False
        self.reap([post])
        return True

    cdef bint finish(self, Transfer transfer, int64_t deadline_ns) except -1:
        if transfer.request == NULL and transfer in self.transfers:
            self.forget([transfer])
        while transfer.request != NULL or transfer.queued:
            self.endpoint.enter()
            try:
                if not self.await_post(transfer, deadline_ns):
                    return False
            finally:
                self.endpoint.leave()
        transfer.mark_seen()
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
            engine_unlock(self.endpoint.engine)
            check(fault.code, &fault)
        finally:
            self.endpoint.leave()

    def send(self, Transfer transfer not None, source, tag):
        cdef core_api.Buffer buffer
        if not self.sending:
            raise _errors.UsageError(
                "this flow only receives; to send back, connect to a listener at the other end")
        transfer.pin(source, tag, False, &buffer)
        self.post(transfer, &buffer)
        if buffer.unready_bytes != 0 and transfer.passages is not None:
            passage = transfer.passages[0]
            try:
                (<Passage>passage).supply(transfer)
            except BaseException:
                self.abort(transfer, "a message could not be copied from its GPU", False)
                raise

    cdef int require_receiving(self) except -1:
        if self.sending:
            raise _errors.UsageError(
                "this flow only sends; to receive, accept a flow from the other end")
        return 0

    def receive(self, Transfer transfer not None, target, tag):
        cdef core_api.Buffer buffer
        self.require_receiving()
        transfer.pin(target, tag, True, &buffer)
        transfer.movable = buffer.memory == packet.MEMORY_PLAIN
        self.post(transfer, &buffer)

    def receive_group(self, Transfer transfer not None, targets, tags):
        cdef core_api.Buffer[GROUP_MAX] buffers
        cdef Py_ssize_t i, count = len(targets)
        self.require_receiving()
        if not 1 <= count <= GROUP_MAX or len(tags) != count:
            raise _errors.UsageError(
                f"a group has 1 to {GROUP_MAX} buffers and as many tags, not {count} buffers and "
                f"{len(tags)} tags")
        for i in range(count):
            transfer.pin(targets[i], tags[i], True, &buffers[i])
        transfer.grouped = True
        transfer.movable = count == 1 and buffers[0].memory == packet.MEMORY_PLAIN
        self.post(transfer, buffers)

    def test(self, Transfer transfer not None):
        return self.finish(transfer, 0)

    def wait(self, Transfer transfer not None, timeout):
        if not self.finish(transfer, deadline_after(timeout)):
            raise self.timed_out(timeout)
        return transfer.result()

    def wait_or_abort(self, Transfer transfer not None, timeout):
        if not self.finish(transfer, deadline_after(timeout)):
            if self.abort(transfer, ABANDONED, True):
                raise self.timed_out(timeout)
            self.finish(transfer, NEVER)    # It finished just as the time ran out.
        return transfer.result()

    cdef object timed_out(self, timeout):
        return _errors.WaitTimeoutError(
            f"the {'send to' if self.sending else 'receive from'} {self.peer} did not finish "
            f"within {timeout} s")

    cdef bint abort(self, Transfer transfer, const char* reason, bint unless_finished) except -1:
        # Ends the flow, and waits until the transfer's memory is free. False if it spared the flow.
        cdef Core* core
        cdef uint64_t dma_ticket = self.dma_ticket
        if not self.endpoint.try_enter():
            return False
        try:
            core = engine_lock(self.endpoint.engine)
            aborts = not (unless_finished and transfer.is_finished(core))
            if aborts and self.flow != NULL:
                core_api.core_abort(core, self.flow, 0, reason)
                dma_ticket = self.flow.dma_ticket
            engine_transmit(self.endpoint.engine)
            engine_unlock(self.endpoint.engine)
            self.endpoint.quiesce(dma_ticket)
            self.reap([transfer])
        finally:
            self.endpoint.leave()
        return aborts
