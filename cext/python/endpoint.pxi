# Endpoints and listeners, an endpoint's counters, and the eventfds that wake event loops.
#
# This part uses load_settings and the devices of settings.pxi, Memory of memory.pxi, Flow and
# Request of flow.pxi, and advance_due_queues of cancel.pxi.

from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno
from libc.stdint cimport uint16_t
from posix cimport unistd

from cext.base.threads cimport atomic_set
from cext.core.packet cimport FIRST_PIPE_PATH, PORTS_MAX
from cext.core.stats cimport CoreStats, PeerStats, core_former_peer, core_peer_stats, core_stats
from cext.engine.engine cimport (
    Condition, EventFd as RawEventFd, engine_arm_eventfd, engine_poll, engine_signal_eventfds)
from cext.engine.registry cimport engine_acquire, engine_release
from cext.python.waiters cimport Waiter, move_waiter, wake_waiters
from cext.wire.interface cimport DeviceSet
from cext.wire.sockets cimport (
    EFD_CLOEXEC, EFD_NONBLOCK, eventfd, eventfd_read, eventfd_write)
from cext.wire.spares cimport devices_stripe

cdef enum:
    # A wait wakes this often, to run the handlers of signals that another thread received.
    SIGNAL_CHECK_NS = 50_000_000
    # A handle in Python is the core's, followed by the TCP port at which its endpoint accepts
    # lifelines (uccl_py/_lifelines), or by 0.
    LIFELINE_PORT_BYTES = 2


@cython.no_gc
cdef class Resource:
    # The base of everything that is opened on an endpoint, and that closing the endpoint closes.
    cdef readonly Endpoint endpoint

    cdef int attach(self, Endpoint endpoint) except -1:
        self.endpoint = endpoint
        endpoint.resources.add(<uintptr_t><void*>self)
        return 0

    cdef bint detach(self) except -1:
        # Returns True if the caller must now free what it has in the engine. That happens only
        # once, and never in a forked child.
        key = <uintptr_t><void*>self
        if self.endpoint is None or key not in self.endpoint.resources:
            return False
        self.endpoint.resources.remove(key)
        return not engine_inherited(self.endpoint.engine)

    cdef int tear_down(self) except -1:
        # Each subclass overrides this. It also calls its own version by name from __dealloc__,
        # because methods no longer dispatch to the subclass there.
        return 0

    def close(self):
        self.tear_down()


@cython.no_gc
@cython.final
cdef class Endpoint:
    # One use of an engine. Any thread may close it at any time, so code that uses the engine while
    # other threads can run first calls `retain`. The engine then stays until the last `release`.
    # A `with` block makes both calls. The data path makes them itself, which is faster.
    cdef Engine* engine     # NULL once the endpoint is closed and nobody retains it
    cdef bint closed
    cdef int retained       # how many calls of `release` are still to come
    cdef set resources      # the address of each open Resource
    cdef Memory memory
    cdef readonly list devices  # those that it stripes over
    cdef readonly dict device   # the first
    cdef List due_queues    # the waiters of the tag queues (cancel.pxi) that can advance
    cdef readonly uint64_t engine_id
    cdef readonly bint shares_memory    # with peers on this host, where it can
    cdef object __weakref__

    def __cinit__(self, overrides, indexes, spare_overrides):
        # The devices at `indexes` are striped. Spares are those that `spare_overrides` allow.
        cdef Settings loaded, for_spares
        cdef Device[DEVICES_MAX] found
        cdef DeviceSet striped
        cdef Engine* engine = NULL
        cdef Fault fault
        cdef CoreStats stats
        cdef int code, index
        self.resources = set()
        load_settings(overrides, &loaded)
        cdef int count = find_devices(&loaded, found)
        striped.count = striped.striped = 0
        for index in indexes:
            if not 0 <= index < count:
                raise errors.DeviceError(f"device {index} has disappeared")
            raise_if_failed(devices_stripe(&striped, &found[index], &fault), &fault)
        if spare_overrides != overrides:
            load_settings(spare_overrides, &for_spares)
            count = find_devices(&for_spares, found)
        with nogil:
            code = engine_acquire(&loaded, &striped, found, count, &engine, &fault)
        raise_if_failed(code, &fault)
        self.engine = engine
        core_stats(engine_lock(engine), &stats)
        engine_unlock(engine)
        self.engine_id = stats.engine
        self.shares_memory = engine.shm != NULL
        self.devices = [describe_device(&striped.each[i]) for i in range(striped.count)]
        self.device = self.devices[0]
        self.memory = Memory.__new__(Memory)
        self.memory.open(engine, &loaded)

    def __dealloc__(self):
        self.drop_engine()

    def __enter__(self):
        self.retain()

    def __exit__(self, *exception):
        self.release()

    cdef void drop_engine(self) noexcept:
        cdef Engine* engine = self.engine
        self.engine = NULL
        if engine != NULL:
            self.memory.close()
            with nogil:
                engine_release(engine)

    cdef int retain(self) except -1:
        if self.closed:
            raise errors.ClosedError("the endpoint is closed")
        if engine_inherited(self.engine):
            raise errors.UsageError(
                "this endpoint or communicator belongs to the process that forked this one; "
                "make a new one here")
        self.retained += 1
        return 0

    cdef bint try_retain(self) noexcept:
        # Retains even an endpoint that is closing, so that cleaning up can go on. Returns False if
        # the engine has gone, or belongs to the parent process.
        if self.engine == NULL or engine_inherited(self.engine):
            return False
        self.retained += 1
        return True

    cdef void release(self) noexcept:
        check(self.retained > 0, "an endpoint is released only after it was retained")
        self.retained -= 1
        if self.closed and self.retained == 0:
            self.drop_engine()

    cdef bint wait(self, Condition condition, void* context, int64_t deadline_ns) except -1:
        # Makes progress until the condition holds, or returns False at the deadline. It makes one
        # pass even if the deadline has gone by. The endpoint must be retained.
        cdef int64_t left_ns
        cdef bint holds
        while True:
            with nogil:
                left_ns = max(0, deadline_ns - clock_ns())
                engine_lock(self.engine)
                if left_ns == 0:
                    engine_poll(self.engine)
                    holds = condition(self.engine.core, context)
                    engine_transmit(self.engine)
                else:
                    holds = engine_wait(
                        self.engine, condition, context, min(left_ns, <int64_t>SIGNAL_CHECK_NS))
                engine_unlock(self.engine)
            if holds or left_ns == 0:
                return holds
            PyErr_CheckSignals()

    cdef void quiesce(self, uint64_t dma_ticket) noexcept:
        # Waits until the NIC has finished with the ticket's memory. The endpoint must be retained.
        if dma_ticket != 0:
            with nogil:
                engine_lock(self.engine)
                engine_quiesce(self.engine, dma_ticket)
                engine_unlock(self.engine)

    def listen(self, uint16_t lifeline_port):
        cdef Listener listener = Listener.__new__(Listener)
        cdef packet.Handle handle
        cdef Fault fault
        with self:
            listener.attach(self)
            code = core_api.core_listen(engine_lock(self.engine), &listener.raw, &handle, &fault)
            engine_unlock(self.engine)
            raise_if_failed(code, &fault)
        listener.handle = handle_to_bytes(&handle, lifeline_port)
        return listener

    def connect(self, handle, uint64_t label):
        cdef bytes checked = whole_handle(handle)
        cdef const char* data = checked
        cdef Flow flow = Flow.__new__(Flow)
        cdef Fault fault
        with self:
            flow.attach(self)
            code = core_api.core_connect(engine_lock(self.engine), data, label, &flow.raw, &fault)
            if code == OK:
                flow.copy_properties()
            transmit_and_unlock(self.engine)
            raise_if_failed(code, &fault)
        return flow

    def stats(self):
        with self:
            return {"wire": self.device["wire"], "device": self.device["name"],
                    **engine_stats(self.engine)}

    def end_port(self, int port):
        """Has the engine give up one of its several ports, as if that NIC had been removed."""
        with self:
            if self.engine.devices.count == 1 or not 0 <= port < self.engine.devices.count:
                raise errors.UsageError(f"the engine has no port {port} that it could do without")
            atomic_set(&self.engine.wires[port].condemned, True)
            with nogil:
                engine_lock(self.engine)
                engine_poll(self.engine)
                engine_unlock(self.engine)

    def peer_died(self, uint64_t engine):
        """Tells the engine that another's process has died."""
        with self:
            core_api.core_peer_died(engine_lock(self.engine), engine)
            engine_unlock(self.engine)

    def empty_cache(self):
        with self:
            self.memory.empty_cache()

    def close(self):
        cdef uintptr_t address
        self.closed = True
        self.retained += 1
        try:
            # Closing one resource can free others, so no list of them would stay valid.
            while self.resources:
                address = self.resources.pop()
                self.resources.add(address)
                resource = <Resource><void*>address
                resource.tear_down()
        finally:
            self.release()


# ---- Listeners

cdef bytes whole_handle(handle):
    # The core's part of the handle, with zeros for the places that did not travel.
    if not isinstance(handle, (bytes, bytearray, memoryview)):
        raise TypeError(f"a handle is the bytes of Listener.handle, not a {type(handle).__name__}")
    cdef bytes checked = bytes(handle)
    cdef uint32_t ports = 1
    if len(checked) >= packet.handle_bytes(1):
        ports = min(max((<const packet.Handle*><const char*>checked).ports, 1), PORTS_MAX)
    cdef Py_ssize_t size = packet.handle_bytes(ports), expected = size + LIFELINE_PORT_BYTES
    # The core explains a handle that has the least length, but is foreign or of another version.
    if len(checked) != expected and (
            len(checked) < packet.handle_bytes(1) or is_our_handle(checked)):
        raise errors.UsageError(
            f"a handle has {expected} bytes, but this has {len(checked)}; pass Listener.handle "
            "unchanged")
    return checked[:size].ljust(sizeof(packet.Handle), b"\0")


cdef bint is_our_handle(const char* data) noexcept:
    cdef const packet.Handle* handle = <const packet.Handle*>data
    return handle.magic == packet.HANDLE_MAGIC and handle.version == packet.PROTOCOL_VERSION


cdef bytes handle_to_bytes(const packet.Handle* handle, uint16_t lifeline_port):
    return (<const char*>handle)[:packet.handle_bytes(handle.ports)] + (
        <object>lifeline_port).to_bytes(LIFELINE_PORT_BYTES, "little")


def handle_engine(handle):
    """The id of the engine that made a handle, as it appears in `stats`."""
    cdef bytes checked = whole_handle(handle)
    return (<const packet.Handle*><const char*>checked).engine


def handle_contact(handle, str wire):
    """A handle's engine, address and lifeline port. The port is 0 unless it is for this wire."""
    cdef bytes checked = whole_handle(handle)
    cdef const packet.Handle* raw = <const packet.Handle*><const char*>checked
    if not is_our_handle(checked) or text_of(packet.wire_name(raw.wire)) != wire:
        return 0, "", 0
    port = int.from_bytes(bytes(handle)[-LIFELINE_PORT_BYTES:], "little")
    return raw.engine, address_text(&raw.address), port


cdef bint can_accept(Core* core, void* context) noexcept nogil:
    cdef core_api.Listener* listener = (<core_api.Listener**>context)[0]
    return listener == NULL or listener.flows.first != NULL or core.closing.code != OK


@cython.no_gc
@cython.final
cdef class Listener(Resource):
    cdef core_api.Listener* raw     # NULL once closed
    cdef readonly bytes handle
    cdef core_api.Callback on_flow  # wakes `waiters` when a flow arrives
    cdef List waiters

    def __dealloc__(self):
        Listener.tear_down(self)

    cdef int tear_down(self) except -1:
        cdef Core* core
        if self.detach() and self.raw != NULL:
            core = engine_lock(self.endpoint.engine)
            core_api.core_unlisten(core, self.raw)
            self.raw = NULL
            core_api.core_cancel_call(core, &self.on_flow)
            wake_waiters(core, &self.waiters)
            transmit_and_unlock(self.endpoint.engine)
        return 0

    def accept(self, Flow flow not None, timeout):
        """Waits for the next flow, and puts it in `flow`, which the caller has just made."""
        cdef int64_t deadline_ns = deadline_after(timeout)
        cdef Core* core
        cdef Fault closing
        with self.endpoint:
            # Another thread may take the flow before this one has the GIL back.
            while flow.raw == NULL:
                if not self.endpoint.wait(can_accept, &self.raw, deadline_ns):
                    raise errors.WaitTimeoutError(f"nobody connected within {timeout} s")
                if self.raw == NULL:
                    raise errors.ClosedError("the listener is closed")
                flow.attach(self.endpoint)
                core = engine_lock(self.endpoint.engine)
                closing = core.closing
                flow.raw = core_api.core_accept(core, self.raw)
                if flow.raw != NULL:
                    flow.copy_properties()
                engine_unlock(self.endpoint.engine)
                raise_if_failed(closing.code, &closing)

    def put_back(self, Flow flow not None):
        """Leaves whatever `accept` took to the next call."""
        if flow.raw != NULL and self.raw != NULL and flow.detach():
            core_api.core_put_back(engine_lock(self.endpoint.engine), self.raw, flow.raw)
            flow.raw = NULL
            transmit_and_unlock(self.endpoint.engine)


# ---- Waiting from an event loop. What it waits for, a subject, is a Request, Flow or Listener.

cdef bint is_ready(Core* core, subject) noexcept:
    # Whether a wait for the subject would return at once. The engine must be locked.
    if type(subject) is Request:
        (<Request>subject).take_result(core)
        return (<Request>subject).is_finished(core)
    if type(subject) is Flow:
        return is_connected(core, &(<Flow>subject).raw)
    return can_accept(core, &(<Listener>subject).raw)


cdef List* arm_waiters(subject) noexcept:
    # Returns the list of waiters of a subject that is not ready, and tells the core to wake them
    # when the subject changes. The engine must be locked.
    cdef core_api.Callback* callback
    cdef List* waiters
    if type(subject) is Request:
        return (<Request>subject).arm_waiters()
    if type(subject) is Flow:
        callback, waiters = &(<Flow>subject).on_open, &(<Flow>subject).waiters
        (<Flow>subject).raw.on_open = callback
    else:
        callback, waiters = &(<Listener>subject).on_flow, &(<Listener>subject).waiters
        (<Listener>subject).raw.on_flow = callback
    callback.function = wake_waiters
    callback.context = waiters
    return waiters


@cython.no_gc
@cython.final
cdef class Subscription:
    cdef Waiter waiter
    cdef object subject     # keeps the waiter's owner alive


@cython.no_gc
@cython.final
cdef class EventFd(Resource):
    # A descriptor that becomes readable when one of its subjects may be ready. Nothing here makes
    # progress, so the progress thread stays asleep on the wire and reacts to a packet at once.
    cdef RawEventFd raw
    cdef dict subscriptions     # by subject
    cdef List woken             # the waiters whose subjects have changed since the last look
    cdef List found_ready       # those whose subjects were ready then; the core does not move them
    cdef bint is_open

    def __cinit__(self, Endpoint endpoint not None):
        self.raw.fd = -1
        self.subscriptions = {}
        self.raw.fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.endpoint = endpoint
        if not endpoint.closed:
            endpoint.retain()
            try:
                self.attach(endpoint)
                self.is_open = True
            finally:
                endpoint.release()

    def __dealloc__(self):
        EventFd.tear_down(self)
        if self.raw.fd >= 0:
            unistd.close(self.raw.fd)

    cdef int tear_down(self) except -1:
        self.is_open = False
        if self.detach():
            engine_lock(self.endpoint.engine)
            for subscription in self.subscriptions.values():
                move_waiter(&(<Subscription>subscription).waiter, NULL)
            # Signalling also takes this eventfd off the engine's list.
            engine_signal_eventfds(self.endpoint.engine)
            engine_unlock(self.endpoint.engine)
        return 0

    def fileno(self):
        return self.raw.fd

    cdef bint poll(self, Core* core, Waiter* waiter) noexcept:
        # Returns whether the waiter's subject is ready, and puts the waiter in the matching list.
        cdef bint ready = is_ready(core, <object>waiter.owner)
        move_waiter(waiter, &self.found_ready if ready else arm_waiters(<object>waiter.owner))
        return ready

    cdef void arm_and_unlock(self) noexcept:
        engine_arm_eventfd(self.endpoint.engine, &self.raw)
        if self.woken.first != NULL or self.endpoint.due_queues.first != NULL:
            engine_signal_eventfds(self.endpoint.engine)
        engine_unlock(self.endpoint.engine)

    def subscribe(self, subject):
        """Returns whether a request is done, a flow is open or a listener can accept.

        Until `unsubscribe`, the descriptor becomes readable whenever that may have become true.
        """
        cdef Subscription subscription = Subscription.__new__(Subscription)
        subscription.subject = subject
        subscription.waiter.owner, subscription.waiter.woken = <void*>subject, &self.woken
        subscription = self.subscriptions.setdefault(subject, subscription)
        if not self.is_open:
            return True
        ready = self.poll(engine_lock(self.endpoint.engine), &subscription.waiter)
        self.arm_and_unlock()
        return ready

    def unsubscribe(self, subject):
        cdef Subscription subscription = self.subscriptions.pop(subject, None)
        if subscription is not None and self.is_open and self.endpoint.try_retain():
            engine_lock(self.endpoint.engine)
            move_waiter(&subscription.waiter, NULL)
            engine_unlock(self.endpoint.engine)
            self.endpoint.release()

    def ready(self):
        """The subjects that are ready. Once the endpoint or its engine closes, they all are."""
        cdef list subjects = []
        cdef Waiter* waiter
        if self.is_open and self.endpoint.try_retain():
            try:
                advance_due_queues(self.endpoint)
            finally:
                self.endpoint.release()
        if not self.is_open:
            return list(self.subscriptions)
        cdef Core* core = engine_lock(self.endpoint.engine)
        cdef bint closing = core.closing.code != OK
        while self.found_ready.first != NULL:
            move_waiter(<Waiter*>list_first(&self.found_ready), &self.woken)
        while self.woken.first != NULL:
            self.poll(core, <Waiter*>list_first(&self.woken))
        self.arm_and_unlock()
        if closing:
            return list(self.subscriptions)
        waiter = <Waiter*>list_first(&self.found_ready)
        while waiter != NULL:
            subjects.append(<object>waiter.owner)
            waiter = <Waiter*>list_next(&waiter.node)
        return subjects


@cython.final
cdef class Wakeup:
    # An eventfd by which any thread wakes another. Every method keeps the GIL, so a signal cannot
    # race with the close and reach a descriptor that has been reused.
    cdef int fd

    def __cinit__(self):
        self.fd = -1

    def open(self):
        self.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
        if self.fd < 0:
            PyErr_SetFromErrno(OSError)
        return self.fd

    def signal(self):
        """Makes the descriptor readable, if it is open."""
        if self.fd >= 0:
            eventfd_write(self.fd, 1)

    def clear(self):
        cdef uint64_t count
        eventfd_read(self.fd, &count)

    def close(self):
        if self.fd >= 0:
            unistd.close(self.fd)
        self.fd = -1


# ---- Counters

cdef list route_stats(const Engine* engine, const PeerStats* peer, uint64_t pairs):
    cdef int pair
    return [
        {
            "device": text_of(engine.devices.each[pair // PORTS_MAX].name),
            "address": address_text(&peer.ports[pair % PORTS_MAX]),
        }
        for pair in range(PORTS_MAX * PORTS_MAX) if pairs >> pair & 1
    ]


cdef dict port_stats(const Engine* engine, const CoreStats* stats, int port):
    cdef dict counters = stats.ports[port]
    return {
        "device": text_of(engine.devices.each[port].name),
        "port": engine.devices.each[port].port,
        "address": address_text(&engine.devices.each[port].address),
        "spare": port >= engine.devices.striped,
        **counters,
    }


cdef dict peer_stats(const Engine* engine, const PeerStats* peer, list paths, bint connected):
    cdef dict counters = peer.counters
    return {
        "name": text_of(peer.name),
        "address": address_text(&peer.address),
        "engine": peer.engine,
        "connected": connected,
        **counters,
        "chunk_bytes": peer.chunk_bytes,
        "window_chunks": peer.window,
        "base_rtt_ns": peer.base_rtt_ns,
        "delay_ns": peer.delay_ns,
        "routes": route_stats(engine, peer, peer.pairs),
        "failed_routes": route_stats(engine, peer, peer.pairs_left),
        "on_spare": peer.on_spare,
        "shared_memory": peer.by_mailbox,
        "paths": [dict({"path": i}, **peer.paths[<int>i]) for i in paths],
    }


cdef dict engine_stats(Engine* engine):
    # The counters are copied before any dictionary is made, because making a Python object with the
    # engine locked could run a destructor that locks it again.
    cdef Core* core = engine_lock(engine)
    cdef CoreStats stats
    core_stats(core, &stats)
    cdef uint64_t send_errors = engine.wire.send_errors
    cdef uint32_t queue_pairs = engine.wire.queue_pairs
    cdef uint32_t slot, count = stats.former_slots
    cdef PeerStats* peers = <PeerStats*>malloc(
        (count + stats.records.peers + 1) * sizeof(PeerStats))
    if peers != NULL:
        for slot in range(stats.former_slots):
            peers[slot] = core_former_peer(core, slot)[0]
        for slot in range(stats.peer_slots):
            count += core_peer_stats(core, slot, &peers[count])
    engine_unlock(engine)
    if peers == NULL:
        raise MemoryError()
    cdef dict totals
    try:
        totals = stats.counters
        # The paths of datagrams come first, and then one for each pipe.
        paths = [*range(core.config.paths)]
        paths += range(FIRST_PIPE_PATH, FIRST_PIPE_PATH + core.config.pipes_per_peer)
        return {
            "address": address_text(&engine.device.address),
            "engine": stats.engine,
            "queue_pairs": queue_pairs,
            "packet_bytes": core.config.packet_bytes,
            "budget_chunks": stats.budget,
            **totals,
            "send_errors": send_errors,
            "ports": [port_stats(engine, &stats, i) for i in range(engine.devices.count)],
            "peers": [
                peer_stats(engine, &peers[i], paths, i >= stats.former_slots) for i in range(count)
            ],
        }
    finally:
        free(peers)
