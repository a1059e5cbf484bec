# A communicator's comm, its programs and its operations in progress.

from cext.base.list cimport list_append, list_pop, list_remove
from cext.core.pipe_api cimport core_dma_ticket
from cext.engine.engine cimport engine_quiesce

include "leaving.pxi"

cdef enum:
    # The steps of cached programs, about 90 bytes each, beyond which the cache starts afresh.
    CACHED_STEPS_MAX = 1 << 18


cdef bint has_run(Core* core, void* context) noexcept nogil:
    cdef const comms.Call* run = (<comms.Call**>context)[0]
    return run == NULL or run.done


cdef bint is_alerted(Core* core, void* context) noexcept nogil:
    cdef comms.Comm* comm = <comms.Comm*>context
    cdef bint alerted = comm.alerted
    comm.alerted = False
    return alerted


cdef bint has_drained(Core* core, void* context) noexcept nogil:
    cdef int lane
    for lane in range(signature.URGENCIES):
        if (<comms.Comm*>context).lanes[lane].runs.first != NULL:
            return False
    return True


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Group(Child):
    cdef comms.Comm comm
    cdef GpuProgress pump              # started by the first call on a GPU
    cdef readonly bytes handle
    cdef bytes handles
    cdef object planner
    cdef dict programs          # by the planner's arguments
    cdef size_t cached_steps
    cdef set operations         # not yet settled
    cdef list due               # callbacks of settled operations
    cdef readonly Py_ssize_t watched    # callbacks not yet handed out
    cdef Membership membership
    cdef bint closed

    def __cinit__(self, Endpoint endpoint not None, int rank, int world_size):
        cdef packet.Handle handle
        cdef Fault fault
        self.programs = {}
        self.operations = set()
        self.due = []
        if not comms.comm_init(&self.comm, rank, world_size):
            raise MemoryError()
        endpoint.enter()
        try:
            self.attach(endpoint)
            code = comms.comm_listen(engine_lock(endpoint.engine), &self.comm, &handle, &fault)
            engine_unlock(endpoint.engine)
            check(code, &fault)
        finally:
            endpoint.leave()
        self.handle = (<char*>&handle)[:sizeof(handle)]
        if not self.closed:
            leave_at_exit(&self.membership, endpoint.engine, &self.comm)

    def __dealloc__(self):
        Group.shut(self)
        comms.comm_free(&self.comm)

    cdef int shut(self) except -1:
        self.closed = True
        list_remove(&memberships, &self.membership.link)
        if not self.detach():
            return 0
        cdef Engine* engine = self.endpoint.engine
        self.endpoint.users += 1
        with nogil:
            leave_team(engine, &self.comm)
        try:
            self.reap()
            # Another thread may have settled one, and not yet be done with the GPU.
            for operation in list(self.operations):
                self.release(operation)
        finally:
            with nogil:
                gpu_progress_stop(&self.pump)
            self.endpoint.leave()
        return 0

    def join(self, handles, planner, bint stagger):
        """Takes every rank's handle, and waits for the flows that signatures need."""
        load_kernels_early()
        self.handles = b"".join([handle_bytes(handle) for handle in handles])
        self.planner = planner
        cdef const char* raw = self.handles
        self.enter()
        try:
            core = engine_lock(self.endpoint.engine)
            self.comm.equal_shares = not stagger
            comms.comm_join(core, &self.comm, <const packet.Handle*>raw)
            engine_transmit(self.endpoint.engine)
            engine_unlock(self.endpoint.engine)
            self.endpoint.wait(comms.comm_joined, &self.comm, NEVER)
        finally:
            self.endpoint.leave()

    def check(self, str collective, array, out, op, root):
        """Raises what `start` would for these arguments, but neither starts nor counts a call."""
        self.prepare(Operation(), collective, array, out, op, root, "normal", None, None)

    def start(
        self, Operation operation not None, str collective, array, out, op, root, algorithm,
        priority, send_counts=None, recv_counts=None,
    ):
        cdef Engine* engine = self.enter()
        try:
            try:
                self.prepare(
                    operation, collective, array, out, op, root, priority, send_counts, recv_counts)
                self.compile(operation, collective, algorithm)
                self.place(operation, operation.compiled.code.step_count)
            except Exception:
                executor.comm_refuse(engine_lock(engine), &self.comm)
                engine_transmit(engine)
                engine_unlock(engine)
                raise
            except BaseException:
                self.abort("was interrupted in a collective")
                raise
            self.keep(operation)
            operation.run = executor.comm_start(
                engine_lock(engine), &self.comm, &operation.call, &operation.compiled.code,
                <char*>operation.source.buf, <char*>operation.target.buf, operation.placement())
            self.launched(operation)
        finally:
            self.endpoint.leave()

    def message(self, Operation operation not None, array, peer, tag, bint sending):
        cdef Py_buffer* view = &operation.source if sending else &operation.target
        cdef uint64_t number = index_of(tag, "tag", 2**62 - 2)
        operation.peer = index_of(peer, "peer", self.comm.size)
        borrow(array, view, not sending, "the array")
        cdef Engine* engine = self.enter()
        try:
            self.place(operation, 1)
            self.keep(operation)
            operation.run = executor.comm_message(
                engine_lock(engine), &self.comm, operation.peer, sending, number, <char*>view.buf,
                view.len, operation.placement())
            self.launched(operation)
        finally:
            self.endpoint.leave()

    def is_done(self, Operation operation not None, bint drive):
        """Whether it has ended, well or badly."""
        return self.finish(operation, 0 if drive else -1)

    def wait(self, Operation operation not None, timeout):
        if not self.finish(operation, deadline_after(timeout)):
            name = text_of(signature.call_name(operation.call.call))
            raise _errors.WaitTimeoutError(
                f"{name or f'the message between it and rank {operation.peer}'} did not finish on "
                f"rank {self.comm.rank} within {timeout} s")
        return self.outcome(operation)

    def complete(self, Operation operation not None):
        """Waits for an operation that the caller has no handle of."""
        try:
            self.finish(operation, NEVER)
        except BaseException:
            self.abandon(operation)     # here too, where a second interruption cannot prevent it
            raise
        try:
            return self.outcome(operation)
        except Exception:
            operation.reported = True
            raise

    def abandon(self, Operation operation not None):
        """For a call that raises, and so gives the caller its memory back without a result.

        If the operation has started, the caller cannot know how far it got, so all must fail.
        """
        if not operation.started:
            operation.unpin()
        elif not operation.reported:
            operation.reported = True
            self.abort(
                "was interrupted in a collective" if operation.compiled is not None
                else "was interrupted in a send or receive")
            self.finish(operation, NEVER)

    def abort(self, str what):
        cdef bytes text = f"rank {self.comm.rank} {what}".encode(errors="replace")
        cdef Fault fault
        fault_set(&fault, faults.E_ABORTED, "%s", <const char*>text)
        fault.detail = self.comm.rank
        if not self.closed:
            engine = self.enter()
            comms.comm_abort(engine_lock(engine), &self.comm, &fault)
            engine_transmit(engine)
            engine_unlock(engine)
            self.endpoint.leave()

    def drain(self, timeout):
        """Waits until no collective is in progress, or the time is up."""
        cdef int64_t deadline_ns = deadline_after(timeout)
        if not (self.closed or self.endpoint.closed or engine_inherited(self.endpoint.engine)):
            self.enter()
            try:
                self.endpoint.wait(has_drained, &self.comm, deadline_ns)
            finally:
                self.endpoint.leave()

    def watch(self, Operation operation not None, callback):
        """Keeps the callback for `wait_for_ended`."""
        # Allocating may run a destructor that settles the operation, so it comes first.
        cdef list callbacks = [callback]
        if operation.run == NULL:
            self.due.append(callback)
        elif operation.callbacks is None:
            operation.callbacks = callbacks
        else:
            operation.callbacks.append(callback)
        self.watched += 1
        if self.endpoint.engine != NULL:
            core = engine_lock(self.endpoint.engine)
            if operation.run == NULL or operation.run.done:
                self.comm.alerted = True
                core_note_event(core)
            else:
                operation.run.watched = True
            engine_unlock(self.endpoint.engine)

    def wait_for_ended(self):
        """Waits until watched operations have ended, and hands out their callbacks in order."""
        cdef list due = []
        while self.watched and not self.due:
            self.endpoint.users += 1
            try:
                self.endpoint.wait(is_alerted, &self.comm, NEVER)
                self.reap()
            finally:
                self.endpoint.leave()
        due, self.due = self.due, due
        self.watched -= len(due)
        return due

    cdef Engine* enter(self) except NULL:
        if self.closed or self.endpoint.closed:
            raise _errors.ClosedError("the communicator is closed")
        self.endpoint.enter()
        return self.endpoint.engine

    cdef int prepare(
        self, Operation operation, str collective, array, out, op, root, priority, send_counts,
        recv_counts,
    ) except -1:
        cdef signature.Signature* call = &operation.call
        cdef Labelled label = array if type(array) is Labelled else None
        if label is not None:
            array = label.array
        urgency = URGENCIES.get(priority) if isinstance(priority, str) else None
        if urgency is None:
            raise _errors.UsageError(
                f"priority must be 'high', 'normal' or 'low', not {priority!r}")
        call.call, call.priority = CALLS[collective], urgency
        if signature.call_reduces(call.call):
            call.op = op_of(op)
        if signature.call_has_root(call.call):
            call.root = index_of(root, "root", self.comm.size)
        if call.call == signature.CALL_ALL_TO_ALL:
            operation.take_blocks(array, out, send_counts, recv_counts, self.comm.size)
        elif call.call != signature.CALL_BARRIER:
            operation.take_arrays(array, out, self.comm.rank, self.comm.size)
        if label is not None:
            operation.dtype = None
            operation.note_type(label.dtype)
        return 0

    cdef int compile(self, Operation operation, str collective, algorithm) except -1:
        cdef signature.Signature* call = &operation.call
        if not isinstance(algorithm, str):
            raise _errors.UsageError(f"algorithm must be a name such as 'auto', not {algorithm!r}")
        cdef const kernels.Kernels* element = kernels.kernels_for(call.type, True)
        cdef tuple key = (
            collective, call.count, element.itemsize, call.root, algorithm, operation.send_counts,
            operation.recv_counts, element.wide_itemsize if call.op == kernels.OP_AVG else 0)
        cdef Compiled compiled = self.programs.get(key)
        if compiled is None:
            compiled = Compiled(self.planner(*key))
            if (compiled.code.sizes[program.AREA_INPUT] > <uint64_t>operation.source.len
                    or compiled.code.sizes[program.AREA_OUTPUT] > <uint64_t>operation.target.len):
                raise ValueError("the plan is for larger arrays than these")
            if self.cached_steps > CACHED_STEPS_MAX:
                self.programs.clear()
                self.cached_steps = 0
            self.programs[key] = compiled
            self.cached_steps += compiled.code.step_count + 16
        operation.compiled = compiled
        memcpy(
            call.algorithm, <const char*>compiled.algorithm,
            min(len(compiled.algorithm), <Py_ssize_t>signature.ALGORITHM_BYTES))
        return 0

    cdef int place(self, Operation operation, uint32_t steps) except -1:
        cdef Fault fault
        operation.placed = place(
            self.endpoint, &operation.source, &operation.target, &operation.call, steps)
        if operation.job() != NULL and self.pump.engine == NULL and not self.closed:
            check(gpu_progress_start(&self.pump, self.endpoint.engine, &fault), &fault)
        return 0

    cdef int keep(self, Operation operation) except -1:
        if self.closed:
            raise _errors.ClosedError("the communicator is closed")
        self.operations.add(operation)
        operation.started = True
        return 0

    cdef int launched(self, Operation operation) except -1:
        # With the engine locked, which it unlocks.
        cdef Engine* engine = self.endpoint.engine
        cdef comms.Call* run = operation.run
        cdef bint unreaped = self.comm.ended.first != NULL
        operation.failed = run == NULL
        if run != NULL:
            run.owner = <void*>operation
            if run.done:
                list_append(&self.comm.ended, &run.link, run)
            if operation.job() != NULL:
                gpu_progress_add(&self.pump, operation.job(), run)
        with nogil:
            engine_transmit(engine)
            engine_unlock(engine)
        if run == NULL:
            self.release(operation)
        # Operations that nobody waits for must not pin their memory for ever.
        return self.reap() if unreaped else 0

    cdef int reap(self) except -1:
        # Settles the operations that have ended, while the engine is kept.
        cdef Operation operation
        cdef comms.Call* run
        cdef bint more = True
        while more:
            operation = None
            engine_lock(self.endpoint.engine)
            run = <comms.Call*>list_pop(&self.comm.ended)
            more = self.comm.ended.first != NULL
            if run != NULL:
                operation = <Operation>run.owner
                operation.settle()
            engine_unlock(self.endpoint.engine)
            if operation is not None:
                if operation.callbacks is not None:
                    self.due.extend(operation.callbacks)
                    operation.callbacks = None
                self.release(operation)
        return 0

    cdef int release(self, Operation operation) except -1:
        # Gives back a settled operation's memory, while the engine is kept.
        cdef Engine* engine = self.endpoint.engine
        if operation.failed and operation.placed is not None:
            # Its requests were dropped unfinished, so the NIC may still be at them.
            with nogil:
                engine_quiesce(engine, core_dma_ticket(engine_lock(engine)))
                engine_unlock(engine)
        operation.unpin()
        self.operations.discard(operation)
        return 0

    cdef bint finish(self, Operation operation, int64_t deadline_ns) except -1:
        # With a negative deadline it only looks. While another thread closes, it waits for that.
        if operation not in self.operations:
            return True
        if self.endpoint.engine == NULL or engine_inherited(self.endpoint.engine):
            self.endpoint.enter()   # in a forked child, where it raises
        self.endpoint.users += 1
        try:
            if deadline_ns >= 0:
                self.endpoint.wait(has_run, &operation.run, deadline_ns)
            self.reap()
            if operation.run == NULL and operation in self.operations:
                self.release(operation)     # Another thread settled it, and is still at this.
        finally:
            self.endpoint.leave()
        return operation not in self.operations

    cdef object outcome(self, Operation operation):
        if operation.failed:
            raise self.failure()
        if operation.compiled is not None:
            return operation.result
        if operation.deserted:
            error = _errors.PeerError(
                f"rank {operation.peer} closed its communicator or exited while rank "
                f"{self.comm.rank} needed it")
            error.rank = operation.peer
            raise error
        if operation.size > operation.capacity:
            raise _errors.TruncationError(
                f"a message of {operation.size} bytes between rank {self.comm.rank} and rank "
                f"{operation.peer} does not fit the {operation.capacity} bytes of the array that "
                "was to receive it, and was not delivered")
        return operation.size

    cdef object failure(self):
        # The fault never changes once it is set, so it can be read without the lock.
        error = exception_for(&self.comm.fault)
        if isinstance(error, _errors.PeerError):
            error.rank = self.comm.fault.detail
        return error
