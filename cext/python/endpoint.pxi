# An endpoint is one use of an engine, and the owner of what was opened through it.

from cext.base.list cimport (
    List, ListNode, list_append, list_first, list_insert, list_next, list_remove)
from cext.engine.engine cimport engine_quiesce

cdef enum:
    # How often a wait looks for signals that another thread received, and for being closed.
    WAIT_SLICE_NS = 50_000_000


@cython.no_gc
@cython.auto_pickle(False)
cdef class Child:
    # Something that holds objects of the core, and lets go of them before its endpoint does.
    cdef readonly Endpoint endpoint

    cdef int attach(self, Endpoint endpoint) except -1:
        self.endpoint = endpoint
        endpoint.children.add(<uintptr_t><void*>self)
        return 0

    cdef bint detach(self) except -1:
        # True if the caller must now free what it holds: only once, and never in a forked child.
        key = <uintptr_t><void*>self
        if self.endpoint is None or key not in self.endpoint.children:
            return False
        self.endpoint.children.remove(key)
        return not engine_inherited(self.endpoint.engine)

    cdef int shut(self) except -1:
        # Each kind also calls its own from __dealloc__, where methods no longer dispatch to it.
        return 0

    def close(self):
        self.shut()


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Endpoint:
    cdef Engine* engine     # NULL once closed and no longer used
    cdef bint closed
    cdef int users          # calls that are using the engine and may have let other threads run
    cdef set children
    cdef Memory memory
    cdef readonly dict device
    cdef List queues_due    # waiters of the tag queues (cancel.pxi) that can advance

    def __cinit__(self, overrides, int index):
        cdef Settings loaded
        cdef Device[DEVICES_MAX] found
        cdef Engine* engine = NULL
        cdef Fault fault
        cdef int code
        self.children = set()
        load_settings(overrides, &loaded)
        if not 0 <= index < find_devices(&loaded, found):
            raise _errors.DeviceError(f"device {index} has disappeared")
        self.device = describe_device(&found[index])
        with nogil:
            code = engine_acquire(&loaded, &found[index], &engine, &fault)
        check(code, &fault)
        self.engine = engine
        self.memory = Memory.__new__(Memory)
        self.memory.open(engine, &loaded)

    def __dealloc__(self):
        self.release()

    cdef void release(self) noexcept:
        cdef Engine* engine = self.engine
        self.engine = NULL
        if engine != NULL:
            self.memory.close()
            with nogil:
                engine_release(engine)

    cdef int enter(self) except -1:
        # Keeps the engine until `leave`, whoever closes the endpoint meanwhile.
        if self.closed:
            raise _errors.ClosedError("the endpoint is closed")
        if engine_inherited(self.engine):
            raise _errors.UsageError(
                "this endpoint or communicator belongs to the process that forked this one; "
                "make a new one here")
        self.users += 1
        return 0

    cdef bint try_enter(self) noexcept:
        # For cleaning up, which goes on while the endpoint closes. False if the engine has gone.
        if self.engine == NULL or engine_inherited(self.engine):
            return False
        self.users += 1
        return True

    cdef void leave(self) noexcept:
        self.users -= 1
        if self.closed and self.users == 0:
            self.release()

    cdef bint wait(self, Condition condition, void* context, int64_t deadline_ns) except -1:
        # Between `enter` and `leave`. False if the deadline came first.
        cdef int64_t left_ns
        cdef bint holds
        while True:
            with nogil:
                left_ns = max(0, deadline_ns - clock_ns())
                engine_lock(self.engine)
                if left_ns == 0:
                    engine_poll(self.engine)
                    holds = condition(self.engine.core, context)
                else:
                    holds = engine_wait(
                        self.engine, condition, context, min(left_ns, <int64_t>WAIT_SLICE_NS))
                if left_ns == 0:
                    engine_transmit(self.engine)
                engine_unlock(self.engine)
            if holds or left_ns == 0:
                return holds
            PyErr_CheckSignals()

    cdef void quiesce(self, uint64_t dma_ticket) noexcept:
        # Between `enter` and `leave`.
        if dma_ticket != 0:
            with nogil:
                engine_lock(self.engine)
                engine_quiesce(self.engine, dma_ticket)
                engine_unlock(self.engine)

    def listen(self):
        cdef Listener listener = Listener.__new__(Listener)
        cdef packet.Handle handle
        cdef Fault fault
        self.enter()
        try:
            listener.attach(self)
            code = core_api.core_listen(engine_lock(self.engine), &listener.listener, &handle, &fault)
            engine_unlock(self.engine)
            check(code, &fault)
        finally:
            self.leave()
        listener.handle = (<char*>&handle)[:sizeof(handle)]
        return listener

    def connect(self, handle, uint64_t label):
        cdef bytes checked = handle_bytes(handle)
        cdef const char* raw = checked
        cdef Flow flow = Flow.__new__(Flow)
        cdef Fault fault
        self.enter()
        try:
            flow.attach(self)
            code = core_api.core_connect(engine_lock(self.engine), raw, label, &flow.flow, &fault)
            if code == OK:
                flow.describe()
            engine_transmit(self.engine)
            engine_unlock(self.engine)
            check(code, &fault)
        finally:
            self.leave()
        return flow

    def stats(self):
        self.enter()
        try:
            return {"wire": self.device["wire"], "device": self.device["name"],
                    **engine_stats(self.engine)}
        finally:
            self.leave()

    def close(self):
        cdef uintptr_t address
        self.closed = True
        self.users += 1
        try:
            # Closing one child can free others, so no list of them stays valid.
            while self.children:
                address = self.children.pop()
                self.children.add(address)
                child = <Child><void*>address
                child.shut()
        finally:
            self.leave()


cdef bytes handle_bytes(handle):
    if not isinstance(handle, (bytes, bytearray, memoryview)):
        raise TypeError(f"a handle is the bytes of Listener.handle, not a {type(handle).__name__}")
    cdef bytes checked = bytes(handle)
    if len(checked) != sizeof(packet.Handle):
        raise _errors.UsageError(
            f"a handle has {sizeof(packet.Handle)} bytes, but this has {len(checked)}; pass "
            "Listener.handle unchanged")
    return checked


def handle_engine(handle):
    """The id of the engine that made a handle, as it appears in `stats`."""
    cdef bytes checked = handle_bytes(handle)
    return (<const packet.Handle*><const char*>checked).engine


cdef bint can_accept(Core* core, void* context) noexcept nogil:
    cdef core_api.Listener* listener = (<core_api.Listener**>context)[0]
    return listener == NULL or listener.flows.first != NULL or core.closing.code != 0


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Listener(Child):
    cdef core_api.Listener* listener   # NULL once closed
    cdef readonly bytes handle
    cdef core_api.Callback bell         # wakes `waiters`
    cdef List waiters

    def __dealloc__(self):
        Listener.shut(self)

    cdef int shut(self) except -1:
        cdef Core* core
        if self.detach() and self.listener != NULL:
            core = engine_lock(self.endpoint.engine)
            core_api.core_unlisten(core, self.listener)
            self.listener = NULL
            core_api.core_cancel_call(core, &self.bell)
            wake_waiters(core, &self.waiters)
            engine_transmit(self.endpoint.engine)
            engine_unlock(self.endpoint.engine)
        return 0

    def accept(self, Flow flow not None, timeout):
        """Makes a new, empty `Flow` the next that connects."""
        cdef int64_t deadline_ns = deadline_after(timeout)
        cdef Core* core
        cdef Fault closing
        self.endpoint.enter()
        try:
            # Another thread may take the flow between the wait and the GIL.
            while flow.flow == NULL:
                if not self.endpoint.wait(can_accept, &self.listener, deadline_ns):
                    raise _errors.WaitTimeoutError(f"nobody connected within {timeout} s")
                if self.listener == NULL:
                    raise _errors.ClosedError("the listener is closed")
                flow.attach(self.endpoint)
                core = engine_lock(self.endpoint.engine)
                closing = core.closing
                flow.flow = core_api.core_accept(core, self.listener)
                if flow.flow != NULL:
                    flow.describe()
                engine_unlock(self.endpoint.engine)
                check(closing.code, &closing)
        finally:
            self.endpoint.leave()

    def put_back(self, Flow flow not None):
        """Leaves whatever `accept` took to the next call."""
        if flow.flow != NULL and self.listener != NULL and flow.detach():
            core_api.core_put_back(engine_lock(self.endpoint.engine), self.listener, flow.flow)
            flow.flow = NULL
            engine_transmit(self.endpoint.engine)
            engine_unlock(self.endpoint.engine)
