# What an application holds on a simulated host: listeners, flows and requests. Each request tells
# the delivery audit what its buffers must hold, and when they stop being the core's.

@cython.final
cdef class Listener:
    cdef CoreListener* listener
    cdef readonly Host host
    cdef readonly bytes handle

    cdef CoreListener* live(self) except NULL:
        if self.listener == NULL:
            raise RuntimeError("the listener is closed")
        return self.listener

    def accept(self):
        cdef CoreListener* listener = self.live()
        cdef CoreFlow* flow = api.core_accept(self.host.enter(), listener)
        if flow == NULL:
            return None
        self.host.leave()
        return wrap_flow(self.host, flow)

    def close(self):
        cdef CoreListener* listener = self.live()
        api.core_unlisten(self.host.enter(), listener)
        self.listener = NULL
        self.host.leave()


cdef Flow wrap_flow(Host host, CoreFlow* flow):
    cdef Flow wrapper = Flow.__new__(Flow)
    wrapper.host = host
    wrapper.flow = flow
    wrapper.label = flow.label
    wrapper.tag_counts = {}
    wrapper.requests = []
    return wrapper


@cython.final
cdef class Flow:
    cdef CoreFlow* flow
    cdef bint aborted       # by this end
    cdef dict tag_counts    # tag to the number of its messages so far
    cdef readonly Host host
    cdef readonly uint64_t label
    cdef readonly list requests

    cdef CoreFlow* live(self) except NULL:
        if self.flow == NULL:
            raise RuntimeError("the flow is closed")
        return self.flow

    @property
    def closed(self):
        return self.flow == NULL

    @property
    def open(self):
        return self.flow != NULL and self.flow.state == FLOW_OPEN

    @property
    def error(self):
        return error_from(&self.flow.fault) if self.live().state == FLOW_ENDED else None

    cdef audit.Message* describe(
        self, Buffer* buffer, length, tag, int priority, size_t region, int memory
    ) except NULL:
        memset(buffer, 0, sizeof(Buffer))
        buffer.length = length
        buffer.tag = tag
        buffer.priority = priority
        buffer.region = <void*>region
        buffer.memory = memory
        position = self.tag_counts.get(tag, 0)
        self.tag_counts[tag] = position + 1
        return self.host.network.message((self.label, tag, position))

    def send(
        self, length, *, tag=0, priority=PRIORITY_DEFAULT, region=0, memory=0, unready_bytes=0,
        to_host=False,
    ):
        cdef CoreFlow* flow = self.live()
        cdef Core* core = self.host.enter()
        cdef Request request = new_request(self, True, 1)
        cdef Buffer buffer
        cdef Fault fault
        request.messages[0] = self.describe(&buffer, length, tag, priority, region, memory)
        buffer.unready_bytes = unready_bytes
        buffer.to_host = to_host
        if not audit.delivery_send(request.messages[0], &buffer):
            raise MemoryError
        return request.begin(
            api.core_send(core, flow, &buffer, &request.core_request, &fault), &fault)

    def recv(
        self, *buffers, priority=PRIORITY_DEFAULT, region=0, memory=0, note=0, bint plain=False,
    ):
        if len(buffers) > GROUP_MAX:
            raise ValueError(f"a receive has at most {GROUP_MAX} buffers")
        cdef CoreFlow* flow = self.live()
        cdef Core* core = self.host.enter()
        cdef Request request = new_request(self, False, len(buffers))
        cdef Buffer group[GROUP_MAX]
        cdef Fault fault
        cdef int i
        for i in range(request.count):
            length, tag = buffers[i] if isinstance(buffers[i], tuple) else (buffers[i], 0)
            request.messages[i] = self.describe(&group[i], length, tag, priority, region, memory)
            group[i].note = note
            if not audit.delivery_post(request.messages[i], &group[i], plain and not memory):
                raise MemoryError
        return request.begin(
            api.core_recv(core, flow, group, request.count, &request.core_request, &fault), &fault)

    def abort(self, int64_t detail, str text not None):
        cdef CoreFlow* flow = self.live()
        cdef bytes encoded = text.encode()
        self.aborted |= flow.state != FLOW_ENDED
        api.core_abort(self.host.enter(), flow, detail, encoded)
        self.host.leave(OK, NULL, (), flow.dma_ticket)

    def close(self, *, bint release=False):
        cdef CoreFlow* flow = self.live()
        cdef Core* core = self.host.enter()
        cdef Request request
        released = [request for request in self.requests if release and request.detach()]
        self.flow = NULL
        self.host.leave(OK, NULL, released, api.core_close(core, flow, release))


cdef Request new_request(Flow flow, bint sending, int count):
    cdef Request request = Request.__new__(Request)
    request.flow = flow
    request.sending = sending
    request.count = count
    return request


cdef void on_done(Core* core, CoreRequest* done) noexcept with gil:
    cdef Request request = <Request>done.context
    cdef Fault fault
    if done.status != OK:
        api.core_explain(done, &fault)
        request.error = error_from(&fault)
    request.status = done.status
    request.finish()
    api.core_release(core, done)


@cython.final
cdef class Request:
    cdef CoreRequest* core_request      # NULL once done
    cdef audit.Message* messages[GROUP_MAX]
    cdef bint succeeded[GROUP_MAX]
    cdef int count
    cdef readonly Flow flow
    cdef readonly bint sending, done
    cdef readonly int64_t done_ns
    cdef readonly object status, error
    cdef readonly list sizes
    cdef readonly uint32_t note

    cdef Request begin(self, int code, const Fault* fault):
        if code == OK:
            self.core_request.notify = on_done
            self.core_request.context = <void*>self
            self.flow.host.network.pending.add(self)
            self.flow.requests.append(self)
        else:
            self.core_request = NULL
            self.finish()
        self.flow.host.leave(code, fault)
        return self

    cdef bint is_given_up(self, const CoreRequest* part) noexcept:
        # Whether it was ended by this host or by the loss of its peer, and not by that peer's word.
        if part.outcome == E_ABORTED:
            return self.flow.aborted
        return request_is_live(part) or part.outcome in (E_CANCELLED, E_PEER_FAILED, E_DEVICE)

    cdef read_outcome(self):
        cdef CoreRequest* part = self.core_request
        self.sizes = []
        self.note = part.cts.note if part != NULL else 0
        for i in range(self.count):
            self.succeeded[i] = self.status == OK or (
                part != NULL and not request_is_live(part) and part.outcome == OK)
            self.sizes.append(part.size if part != NULL else 0)
            if part != NULL:
                if not self.sending:
                    self.messages[i].given_up = self.is_given_up(part)
                part = part.next_in_group
        self.core_request = NULL

    cdef report_to_audit(self):
        # Tells the audit how each buffer fared; from here on the memory is not the core's.
        for i in range(self.count):
            if self.sending:
                audit.delivery_send_done(self.messages[i], self.succeeded[i])
            else:
                audit.delivery_receive_done(self.messages[i], self.succeeded[i], self.sizes[i])
        self.done = True
        self.done_ns = self.flow.host.network.events.now_ns
        self.flow.host.network.pending.discard(self)

    cdef finish(self):
        self.read_outcome()
        self.report_to_audit()

    cdef bint detach(self) except -1:
        # Stops following the core's request. False if it was done already.
        if self.core_request == NULL:
            return False
        self.core_request.notify = NULL
        self.read_outcome()
        return True

    @property
    def placed(self):
        return sum([self.messages[i].placed for i in range(self.count)])

    def release(self):
        cdef Core* core = self.flow.host.enter()
        cdef CoreRequest* request = self.core_request
        if self.detach():
            api.core_release(core, request)
            self.flow.host.leave(OK, NULL, [self], core_dma_ticket(core))

    def send_ready(self, uint64_t unready_bytes):
        cdef Core* core = self.flow.host.enter()
        if self.core_request != NULL:
            self.messages[0].unready_bytes = unready_bytes
            api.core_send_ready(core, self.core_request, unready_bytes)
        self.flow.host.leave()

    def cancel(self):
        cdef Core* core = self.flow.host.enter()
        if self.core_request != NULL and not self.sending:
            core_cancel_recv(core, self.core_request)
        self.flow.host.leave()

    def fake_failure(self):
        if self.detach():
            self.report_to_audit()

    def place(self, uint64_t offset, bytes content not None):
        cdef Buffer buffer
        if self.sending or self.messages[0].lines == NULL:
            raise ValueError("only a watched receive takes bytes")
        buffer.context = self.messages[0]
        audit.delivery_place(&buffer, offset, content, len(content))
        self.flow.host.network.raise_violation()
