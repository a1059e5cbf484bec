# Flows and their requests: posting sends and receives, and waiting for them.
#
# A request goes through these steps. It borrows the caller's buffers, and is posted to the core.
# Once the core is done with it, it is collected: its result is copied out, and its buffers are
# released. Last, the caller sees that result. Until then a receive is "unseen", and cancelling it
# can still pass its message on to the next receive.
#
# This part uses borrow of arrays.pxi, Endpoint of endpoint.pxi, the staging of memory.pxi, and the
# tag queues of cancel.pxi. A flow has no tag queue unless one of its receives has been cancelled.

from cext.base.index cimport Entry, Index, index_add, index_flatten, index_last, index_remove
from cext.python.bounce cimport BounceBuffer
from cext.python.waiters cimport wake_request_waiters

import operator

cdef enum:
    # A flow looks through all its requests for finished ones when it has this many, or twice as
    # many as were left the last time. That keeps the cost for each request constant.
    COLLECT_AT_MIN = 64


cdef uint64_t tag_of(tag) except? 0:
    try:
        return operator.index(tag) if type(tag) is not int else tag
    except (TypeError, OverflowError):
        raise errors.UsageError(
            f"a tag is an integer from 0 to 2**64 - 1, not {tag!r}") from None


cdef bint request_is_done(Core* core, void* context) noexcept nogil:
    # `context` is the address of Request.raw, which another thread may clear during a wait.
    cdef core_api.Request* request = (<core_api.Request**>context)[0]
    return request == NULL or request.done


@cython.no_gc
@cython.final
cdef class Request:
    # A send, or a receive of one or more buffers. The caller makes it before it is posted, so that
    # Ctrl-C cannot leave a request that nobody holds. Its flow keeps it until it is collected.
    cdef core_api.Request* raw      # NULL until it is posted, and once its result is taken
    cdef bint posted
    cdef bint grouped               # its result is a list of sizes
    cdef int count                  # of its buffers
    cdef Py_buffer views[GROUP_MAX]
    cdef uint64_t sizes[GROUP_MAX]
    cdef Fault fault
    cdef tuple stagings             # None if all its buffers are plain
    cdef List waiters

    # What cancelling needs; cancel.pxi explains the terms.
    cdef BounceBuffer bounce
    cdef Entry tags[GROUP_MAX]      # each buffer's tag, and its entry in `unseen`
    cdef Index* unseen              # the flow's index of unseen receives if it is in that, or NULL
    cdef uint64_t serial            # its place in the order of the flow's receives
    cdef uint64_t highest_serial    # among the entries of `unseen` with its tag, up to its own
    cdef bint movable               # it receives into one host buffer, so it can be given a copy
    cdef bint queued                # it is in a tag queue, as a receive, as a post or as both
    cdef ListNode as_receive, as_post
    cdef Request claimed            # the placeholder that serves as this receive's post, or None

    # Only for a placeholder.
    cdef bint is_placeholder
    cdef bint cancel_confirmed      # the sender has agreed that no message will come to it
    cdef uint64_t capacity          # the length of the buffer that was posted
    cdef ListNode idle_in_queue, idle_in_flow

    def __dealloc__(self):
        self.mark_seen()
        free(self.bounce.data)

    @property
    def buffer(self):
        """The buffer of a receive whose message could still be left to another, or else None."""
        return <object>self.views[0].obj if self.movable and self.unseen != NULL else None

    cdef int add_buffer(self, source, tag, bint writable, core_api.Buffer* buffer) except -1:
        # Borrows `source`, and describes it for the core in `buffer`.
        cdef Py_buffer* view = &self.views[self.count]
        self.count += 1
        borrow(source, view, writable, "the buffer")
        memset(buffer, 0, sizeof(core_api.Buffer))
        buffer.data = <char*>view.buf
        buffer.length = view.len
        buffer.priority = packet.PRIORITY_DEFAULT
        buffer.tag = self.tags[self.count - 1].key = tag_of(tag)
        if gpu_array(view) is not None:
            buffer.memory = packet.MEMORY_DEVICE
        return 0

    cdef void release_buffers(self) noexcept:
        cdef int i
        self.stagings = None
        for i in range(self.count):
            PyBuffer_Release(&self.views[i])

    cdef void enter_index(self, Index* unseen) noexcept:
        cdef int i
        self.unseen = unseen
        for i in range(self.count):
            index_add(unseen, &self.tags[i], self.tags[i].key, <void*>self)

    cdef void return_to_index(self, Index* unseen) noexcept:
        # Later receives with its tag may be there already, so its serial need not be the highest.
        cdef void* last = index_last(unseen, self.tags[0].key)
        self.highest_serial = max(
            self.serial, (<Request>last).highest_serial if last != NULL else 0)
        self.enter_index(unseen)

    cdef void leave_index(self) noexcept:
        cdef int i
        for i in range(self.count):
            index_remove(self.unseen, &self.tags[i])
        self.unseen = NULL

    cdef void mark_seen(self) noexcept:
        # Makes the result final, so that no cancel can change it.
        self.leave_index()
        self.release_buffers()

    cdef bint has_message(self) noexcept:
        # Whether a receive has matched a message, even one that was too large, or still may.
        return self.fault.code == OK or self.fault.code == faults.E_TOO_LARGE

    cdef object result(self):
        if self.grouped:
            return [self.sizes[i] for i in range(self.count)]
        return self.sizes[0]

    # Call the next three with the engine locked.

    cdef bint is_finished(self, Core* core) noexcept:
        return not self.queued and request_is_done(core, &self.raw)

    cdef void take_result(self, Core* core) noexcept:
        # If the core's request is done, copies its result and frees it.
        cdef core_api.Request* member = self.raw
        cdef int i
        if member == NULL or not member.done:
            return
        if member.status != OK:
            core_api.core_explain(member, &self.fault)
            self.cancel_confirmed = member.cancelling and member.status == faults.E_CANCELLED
        for i in range(self.count):
            self.sizes[i] = member.size
            member = member.next_in_group
        check(member == NULL, "the core's request has one member for each borrowed buffer")
        core_api.core_release(core, self.raw)
        self.raw = NULL
        if self.waiters.first != NULL:
            wake_waiters(core, &self.waiters)

    cdef List* arm_waiters(self) noexcept:
        # Returns the list of waiters, and tells the core to wake them when the request is done.
        if self.raw != NULL:
            self.raw.notify = wake_request_waiters
            self.raw.context = &self.waiters
        return &self.waiters


cdef struct PostWait:
    core_api.Request** request
    const uint64_t* reorders
    uint64_t reorders_before


cdef bint is_done_or_reordered(Core* core, void* context) noexcept nogil:
    cdef PostWait* wait = <PostWait*>context
    return request_is_done(core, wait.request) or wait.reorders[0] != wait.reorders_before


cdef bint is_connected(Core* core, void* context) noexcept nogil:
    # A flow that has failed or been closed counts too, since there is nothing more to wait for.
    cdef core_api.Flow* flow = (<core_api.Flow**>context)[0]
    return flow == NULL or flow.state != core_api.FLOW_CONNECTING


@cython.no_gc
@cython.final
cdef class Flow(Resource):
    cdef core_api.Flow* raw         # NULL once closed
    cdef uint64_t dma_ticket        # from closing it
    cdef set requests               # those that are posted and not yet collected
    cdef Py_ssize_t collect_at
    cdef readonly bint sending
    cdef readonly uint64_t label
    cdef char peer_name[packet.NAME_BYTES + 1]
    cdef core_api.Callback on_open  # wakes `waiters` once the flow has connected
    cdef List waiters

    # What cancelling needs; cancel.pxi explains the terms.
    cdef Index unseen               # by tag, the unseen receives that are in no tag queue
    cdef dict queues                # the tag queues, by tag
    cdef List idle                  # the idle placeholders of all tags, oldest first
    cdef int idle_count
    cdef uint64_t last_serial
    cdef uint64_t reorders          # grows whenever a receive may have to wait for another post

    def __cinit__(self):
        self.requests = set()
        self.queues = {}
        self.collect_at = COLLECT_AT_MIN

    def __dealloc__(self):
        Flow.tear_down(self)

    @property
    def peer(self):
        return text_of(self.peer_name)

    cdef void copy_properties(self) noexcept:
        # The copies can be read without the lock, and after closing. The engine must be locked.
        self.sending = self.raw.sending
        self.label = self.raw.label
        memcpy(self.peer_name, self.raw.peer_name, packet.NAME_BYTES)

    cdef int require_open(self) except -1:
        if self.raw == NULL:
            raise errors.ClosedError("the flow is closed")
        return 0

    cdef int require_receiving(self) except -1:
        if self.sending:
            raise errors.UsageError(
                "this flow only sends; to receive, accept a flow from the other end")
        return 0

    # ---- Posting

    def send(self, Request request not None, source, tag):
        cdef core_api.Buffer buffer
        if not self.sending:
            raise errors.UsageError(
                "this flow only receives; to send back, connect to a listener at the other end")
        request.add_buffer(source, tag, False, &buffer)
        self.post(request, &buffer)
        if buffer.unready_bytes != 0 and request.stagings is not None:
            staging = request.stagings[0]
            try:
                (<Staging>staging).copy_rest_of_send(request)
            except BaseException:
                self.abort(request, "a message could not be copied from its GPU")
                raise

    def receive(self, Request request not None, target, tag):
        cdef core_api.Buffer buffer
        self.require_receiving()
        request.add_buffer(target, tag, True, &buffer)
        request.movable = buffer.memory == packet.MEMORY_PLAIN
        self.post(request, &buffer)

    def receive_group(self, Request request not None, targets, tags):
        cdef core_api.Buffer[GROUP_MAX] buffers
        cdef Py_ssize_t i, count = len(targets)
        self.require_receiving()
        if not 1 <= count <= GROUP_MAX or len(tags) != count:
            raise errors.UsageError(
                f"a group has 1 to {GROUP_MAX} buffers and as many tags, not {count} buffers and "
                f"{len(tags)} tags")
        for i in range(count):
            request.add_buffer(targets[i], tags[i], True, &buffers[i])
        request.grouped = True
        request.movable = count == 1 and buffers[0].memory == packet.MEMORY_PLAIN
        self.post(request, buffers)

    cdef int post(self, Request request, core_api.Buffer* buffers) except -1:
        cdef Engine* engine = self.endpoint.engine
        cdef Core* core
        cdef Fault fault
        cdef int code
        cdef bint joins_queue = False
        self.endpoint.retain()
        try:
            if len(self.requests) >= self.collect_at:
                self.collect_all()
            if self.queues:
                joins_queue = prepare_receive(self, request)
                if request.posted:
                    return 0
            if not joins_queue:
                stage_buffers(request, self.endpoint, self.sending, buffers)
            self.require_open()
            self.requests.add(request)
            core = engine_lock(engine)
            if self.sending:
                code = core_api.core_send(core, self.raw, buffers, &request.raw, &fault)
            else:
                code = core_api.core_recv(
                    core, self.raw, buffers, request.count, &request.raw, &fault)
            request.posted = code == OK
            if request.posted and not self.sending:
                self.add_unseen(request)
            if self.queues:
                # Keep the GIL, so that no other thread runs before the receive joins its queue.
                transmit_and_unlock(engine)
            else:
                with nogil:
                    transmit_and_unlock(engine)
            if code != OK:
                self.requests.discard(request)
            elif self.queues:
                queue_behind_placeholders(self, request)
            return raise_if_failed(code, &fault)
        finally:
            self.endpoint.release()

    cdef void add_unseen(self, Request receive) noexcept:
        self.last_serial += 1
        receive.serial = receive.highest_serial = self.last_serial
        receive.enter_index(&self.unseen)

    # ---- Waiting

    def wait_open(self, timeout, double spent=0):
        """`spent` is how many seconds of the timeout have gone already."""
        cdef int64_t deadline_ns = deadline_after(timeout)
        if deadline_ns != NEVER:
            deadline_ns -= <int64_t>(spent * 1e9)
        cdef Fault fault
        with self.endpoint:
            if not self.endpoint.wait(is_connected, &self.raw, deadline_ns):
                raise errors.WaitTimeoutError(f"{self.peer} did not answer within {timeout} s")
            self.require_open()
            engine_lock(self.endpoint.engine)
            fault = self.raw.fault
            engine_unlock(self.endpoint.engine)
            raise_if_failed(fault.code, &fault)

    def test(self, Request request not None):
        return self.wait_until(request, 0)

    def wait(self, Request request not None, timeout):
        if not self.wait_until(request, deadline_after(timeout)):
            raise self.timeout_error(timeout)
        return request.result()

    def wait_or_abort(self, Request request not None, timeout):
        if not self.wait_until(request, deadline_after(timeout)):
            if self.abort(request, ABANDONED, unless_finished=True):
                raise self.timeout_error(timeout)
            self.wait_until(request, NEVER)     # It finished just as the time ran out.
        return request.result()

    cdef object timeout_error(self, timeout):
        return errors.WaitTimeoutError(
            f"the {'send to' if self.sending else 'receive from'} {self.peer} did not finish "
            f"within {timeout} s")

    cdef bint wait_until(self, Request request, int64_t deadline_ns) except -1:
        # Returns True if the request succeeded and False at the deadline. Raises if it failed.
        if request.raw == NULL and request in self.requests:
            self.release_finished([request])
        while request.raw != NULL or request.queued:
            self.endpoint.retain()
            try:
                if not self.wait_for_blocking_request(request, deadline_ns):
                    return False
            finally:
                self.endpoint.release()
        request.mark_seen()
        if request.fault.code == faults.E_CLOSED and self.endpoint.closed:
            # On a flow to itself, closing the endpoint may reach the other end first.
            raise errors.ClosedError("the endpoint is closed")
        raise_if_failed(request.fault.code, &request.fault)
        return True

    cdef bint wait_for_blocking_request(self, Request request, int64_t deadline_ns) except -1:
        # Waits for the request that holds this one up. That is the request itself, unless it is in
        # a tag queue. Returns False if the deadline came first. The endpoint must be retained.
        cdef PostWait wait = PostWait(NULL, &self.reorders, self.reorders)
        cdef Request blocker = request
        if request.queued:
            blocker = queue_of(self, request).advance(self, request)
            if blocker is None:
                return True
        if blocker.stagings is not None:
            forward_slices(blocker, self.endpoint, deadline_ns)
        wait.request = &blocker.raw
        if not self.endpoint.wait(is_done_or_reordered, &wait, deadline_ns):
            return False
        self.collect([blocker])
        return True

    # ---- Collecting and closing

    cdef int collect(self, list requests) except -1:
        # Collects those of the requests that are done. The endpoint must be retained.
        cdef Core* core = engine_lock(self.endpoint.engine)
        for request in requests:
            (<Request>request).take_result(core)
        engine_unlock(self.endpoint.engine)
        return self.release_finished(requests)

    cdef int release_finished(self, list requests) except -1:
        # The half of collecting that can run Python code, and so needs the engine unlocked.
        cdef Request request
        for request in requests:
            if request.raw != NULL:
                continue
            if not self.sending:
                finish_staged_receive(request)
            self.requests.discard(request)
            if request.is_placeholder:
                if request.queued and request.cancel_confirmed:
                    queue_of(self, request).drop(self, request)
            elif request.movable and (request.queued or request.unseen != NULL):
                # It keeps its buffer, because it may yet be given a copy of an earlier message.
                request.stagings = None
            else:
                free(request.bounce.data)
                request.bounce.data = NULL
                request.release_buffers()
        return 0

    cdef int collect_all(self) except -1:
        # Without this, requests that nobody waits for would keep their buffers for ever.
        self.collect(list(self.requests))
        advance_due_queues(self.endpoint)
        self.requests = set(self.requests)      # A set stays as slow to list as at its largest.
        self.collect_at = max(COLLECT_AT_MIN, 2 * len(self.requests))
        return 0

    cdef bint abort(
        self, Request request, const char* reason, bint unless_finished=False,
    ) except -1:
        # Ends the flow, and waits until the request's memory is free. Returns False if it left the
        # flow alone.
        cdef Core* core
        cdef uint64_t dma_ticket = self.dma_ticket
        if not self.endpoint.try_retain():
            return False
        try:
            core = engine_lock(self.endpoint.engine)
            aborts = not (unless_finished and request.is_finished(core))
            if aborts and self.raw != NULL:
                core_api.core_abort(core, self.raw, 0, reason)
                dma_ticket = self.raw.dma_ticket
            transmit_and_unlock(self.endpoint.engine)
            self.endpoint.quiesce(dma_ticket)
            self.collect([request])
        finally:
            self.endpoint.release()
        return aborts

    cdef int tear_down(self) except -1:
        cdef Core* core
        if self.detach() and self.raw != NULL:
            core = engine_lock(self.endpoint.engine)
            self.dma_ticket = core_api.core_close(core, self.raw, False)
            self.raw = NULL
            core_api.core_cancel_call(core, &self.on_open)
            wake_waiters(core, &self.waiters)
            for queue in self.queues.values():
                move_waiter(&(<TagQueue>queue).waiter, NULL)
            transmit_and_unlock(self.endpoint.engine)
        # Even if another thread closed the flow, this one returns only once the buffers are free.
        if (self.requests or self.queues) and self.endpoint.try_retain():
            try:
                self.endpoint.quiesce(self.dma_ticket)
                self.collect(list(self.requests))
                for queue in list(self.queues.values()):
                    (<TagQueue>queue).advance(self, None)
                self.queues.clear()
            finally:
                self.endpoint.release()
        while self.unseen.count != 0:
            index_flatten(&self.unseen)
            request = <Request>list_first(&self.unseen.all)
            request.mark_seen()
        index_flatten(&self.unseen)
        return 0
