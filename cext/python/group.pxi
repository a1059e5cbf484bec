# A communicator's team, its programs and its operations in progress.

cdef enum:
    # The steps of cached programs, about 70 bytes each, beyond which the cache starts afresh.
    CACHED_STEPS_MAX = 1 << 18
    # After a failure, how long a rank stays so that others hear the cause before they miss it.
    FAILURE_LINGER_NS = 200_000_000

cdef struct Watch:
    const teams.Team* team
    uint64_t ended


cdef bint has_run(Core* core, void* context) noexcept nogil:
    cdef const teams.Run* run = (<teams.Run**>context)[0]
    return run == NULL or run.done


cdef bint has_moved(Core* core, void* context) noexcept nogil:
    return (<Watch*>context).team.ended != (<Watch*>context).ended


cdef bint has_drained(Core* core, void* context) noexcept nogil:
    cdef int lane
    for lane in range(signature.URGENCIES):
        if (<teams.Team*>context).lanes[lane].first != NULL:
            return False
    return True


cdef bint never(Core* core, void* context) noexcept nogil:
    return False


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Group(Child):
    cdef teams.Team team
    cdef Pump pump              # started by the first call on a GPU
    cdef readonly bytes handle
    cdef bytes handles
    cdef object planner
    cdef dict programs          # by the planner's arguments
    cdef size_t cached_steps
    cdef set operations         # not yet settled
    cdef Py_ssize_t reap_at
    cdef bint closed

    def __cinit__(self, Endpoint endpoint not None, int rank, int world_size):
        cdef packet.Handle handle
        cdef Fault fault
        self.programs = {}
        self.operations = set()
        if not teams.team_init(&self.team, rank, world_size):
            raise MemoryError()
        endpoint.enter()
        try:
            self.attach(endpoint)
            code = teams.team_listen(engine_lock(endpoint.engine), &self.team, &handle, &fault)
            engine_unlock(endpoint.engine, False)
            check(code, &fault)
        finally:
            endpoint.leave()
        self.handle = (<char*>&handle)[:sizeof(handle)]

    def __dealloc__(self):
        Group.shut(self)
        teams.team_free(&self.team)

    cdef int shut(self) except -1:
        # Whatever allocates may run a destructor that closes the endpoint, so it comes first.
        cdef list operations = list(self.operations or ())
        self.closed = True
        if not self.detach():
            return 0
        cdef Engine* engine = self.endpoint.engine
        cdef Core* core
        self.endpoint.users += 1
        with nogil:
            core = engine_lock(engine)
            # With up to three ranks, all are neighbours.
            if self.team.fault.code != OK and self.team.size > 3:
                engine_wait(
                    engine, never, NULL, self.team.failed_ns + FAILURE_LINGER_NS - core.now_ns)
            teams.team_close(core, &self.team)
            engine_unlock(engine, True)
        try:
            self.reap(operations)
        finally:
            with nogil:
                pump_stop(&self.pump)
            self.endpoint.leave()
        return 0

    def join(self, handles, planner, bint stagger):
        """Takes every rank's handle, and waits for the flows with this rank's neighbours."""
        load_kernels_early()
        self.handles = b"".join([handle_bytes(handle) for handle in handles])
        self.planner = planner
        cdef const char* raw = self.handles
        self.enter()
        try:
            core = engine_lock(self.endpoint.engine)
            self.team.equal_shares = not stagger
            teams.team_join(core, &self.team, <const packet.Handle*>raw)
            engine_unlock(self.endpoint.engine, True)
            self.endpoint.wait(teams.team_joined, &self.team, NEVER)
        finally:
            self.endpoint.leave()

    def start(
        self, str collective, array, out, op, root, algorithm, priority, send_counts=None,
        recv_counts=None,
    ):
        cdef Operation operation = Operation.__new__(Operation)
        cdef Engine* engine = self.enter()
        try:
            try:
                self.prepare(
                    operation, collective, array, out, op, root, priority, send_counts, recv_counts)
                self.compile(operation, collective, algorithm)
                self.place(operation, operation.compiled.code.step_count)
            except BaseException:
                executor.team_refuse(engine_lock(engine), &self.team)
                engine_unlock(engine, True)
                raise
            self.keep(operation)
            operation.run = executor.team_start(
                engine_lock(engine), &self.team, &operation.call, &operation.compiled.code,
                <char*>operation.source.buf, <char*>operation.target.buf, operation.placement())
            self.launched(operation)
        finally:
            self.endpoint.leave()
        return operation

    def message(self, array, peer, tag, bint sending):
        cdef Operation operation = Operation.__new__(Operation)
        cdef Py_buffer* view = &operation.source if sending else &operation.target
        cdef uint64_t number = index_of(tag, "tag", 2**62 - 2)
        operation.peer = index_of(peer, "peer", self.team.size)
        operation.pin(array, view, not sending, "the array")
        cdef Engine* engine = self.enter()
        try:
            self.place(operation, 1)
            self.keep(operation)
            operation.run = executor.team_message(
                engine_lock(engine), &self.team, operation.peer, sending, number, <char*>view.buf,
                view.len, operation.placement())
            self.launched(operation)
        finally:
            self.endpoint.leave()
        return operation

    def is_done(self, Operation operation not None, bint drive):
        """Whether it has ended, well or badly."""
        return self.finish(operation, 0 if drive else -1)

    def wait(self, Operation operation not None, timeout):
        if not self.finish(operation, deadline_after(timeout)):
            name = text_of(signature.call_name(operation.call.call))
            raise _errors.WaitTimeoutError(
                f"{name or f'the message between it and rank {operation.peer}'} did not finish on "
                f"rank {self.team.rank} within {timeout} s")
        return self.outcome(operation)

    def complete(self, Operation operation not None):
        """Waits for an operation that the caller has no handle of."""
        try:
            self.finish(operation, NEVER)
        except BaseException:
            # The caller is about to get its memory back, with the operation half done.
            self.abort("was interrupted in a collective")
            self.finish(operation, -1)
            raise
        return self.outcome(operation)

    def abort(self, str what):
        cdef bytes text = f"rank {self.team.rank} {what}".encode(errors="replace")
        cdef Fault fault
        fault_set(&fault, faults.E_ABORTED, "%s", <const char*>text)
        fault.detail = self.team.rank
        if not self.closed:
            engine = self.enter()
            teams.team_abort(engine_lock(engine), &self.team, &fault)
            engine_unlock(engine, True)
            self.endpoint.leave()

    def drain(self, timeout):
        """Waits until no collective is in progress, or the time is up."""
        cdef int64_t deadline_ns = deadline_after(timeout)
        if not (self.closed or self.endpoint.closed or engine_inherited(self.endpoint.engine)):
            self.enter()
            try:
                self.endpoint.wait(has_drained, &self.team, deadline_ns)
            finally:
                self.endpoint.leave()

    def wait_for_end(self, uint64_t ended):
        """Waits until the number of runs that have ended is not this, and returns it."""
        cdef Watch watch = Watch(&self.team, ended)
        if not (self.closed or self.endpoint.closed):
            engine = self.enter()
            try:
                self.endpoint.wait(has_moved, &watch, NEVER)
                engine_lock(engine)
                ended = self.team.ended
                engine_unlock(engine, False)
            finally:
                self.endpoint.leave()
        return ended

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
        urgency = URGENCIES.get(priority) if isinstance(priority, str) else None
        if urgency is None:
            raise _errors.UsageError(
                f"priority must be 'high', 'normal' or 'low', not {priority!r}")
        call.call, call.priority = CALLS[collective], urgency
        if signature.call_reduces(call.call):
            call.op = op_of(op)
        if signature.call_has_root(call.call):
            call.root = index_of(root, "root", self.team.size)
        if call.call == signature.CALL_ALL_TO_ALL:
            operation.take_blocks(array, out, send_counts, recv_counts, self.team.size)
        elif call.call != signature.CALL_BARRIER:
            operation.take_arrays(array, out, self.team.rank, self.team.size)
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
            check(pump_start(&self.pump, self.endpoint.engine, &fault), &fault)
        return 0

    cdef int keep(self, Operation operation) except -1:
        # Operations that nobody waits for must not pin their memory for ever.
        if len(self.operations) > self.reap_at:
            self.reap(list(self.operations))
            self.reap_at = 2 * len(self.operations)
        if self.closed:
            raise _errors.ClosedError("the communicator is closed")
        self.operations.add(operation)
        return 0

    cdef void launched(self, Operation operation) noexcept:
        # With the engine locked, which it unlocks.
        cdef Engine* engine = self.endpoint.engine
        operation.failed = operation.run == NULL
        if operation.run != NULL and operation.job() != NULL:
            pump_add(&self.pump, operation.job(), operation.run)
        with nogil:
            engine_unlock(engine, True)

    cdef int reap(self, list operations) except -1:
        # While the engine is kept.
        cdef Operation operation
        engine_lock(self.endpoint.engine)
        for operation in operations:
            operation.settle()
        engine_unlock(self.endpoint.engine, False)
        for operation in operations:
            if operation.run == NULL:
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
            self.reap([operation])
        finally:
            self.endpoint.leave()
        return operation.run == NULL

    cdef object outcome(self, Operation operation):
        if operation.failed:
            raise self.failure()
        if operation.compiled is not None:
            return operation.result
        if operation.deserted:
            error = _errors.PeerError(
                f"rank {operation.peer} closed its communicator or exited while rank "
                f"{self.team.rank} needed it")
            error.rank = operation.peer
            raise error
        if operation.size > operation.capacity:
            raise _errors.TruncationError(
                f"a message of {operation.size} bytes between rank {self.team.rank} and rank "
                f"{operation.peer} does not fit the {operation.capacity} bytes of the array that "
                "was to receive it, and was not delivered")
        return operation.size

    cdef object failure(self):
        # The fault never changes once it is set, so it can be read without the lock.
        error = exception_for(&self.team.fault)
        if isinstance(error, _errors.PeerError):
            error.rank = self.team.fault.detail
        return error
