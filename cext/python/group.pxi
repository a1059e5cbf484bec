# A communicator's flows and programs.

cdef enum:
    # The steps of cached programs, about 50 bytes each, beyond which the cache starts afresh.
    CACHED_STEPS_MAX = 1 << 18


cdef bint has_run(Core* core, void* context) noexcept nogil:
    return (<executor.Run*>context).done


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Group(Child):
    cdef executor.Team team
    cdef object plan_all_reduce
    cdef Compiled barrier_program
    cdef dict programs          # by count and itemsize
    cdef size_t cached_steps
    cdef bint busy

    def __cinit__(
        self, Endpoint endpoint not None, int rank, int world_size, plan_all_reduce, barrier_plan,
    ):
        self.plan_all_reduce = plan_all_reduce
        self.barrier_program = Compiled(barrier_plan, world_size, 0, 1)
        self.programs = {}
        self.team.rank = rank
        self.team.size = world_size
        self.team.outgoing = <state.Flow**>calloc(2 * world_size, sizeof(state.Flow*))
        if self.team.outgoing == NULL:
            raise MemoryError()
        self.team.incoming = self.team.outgoing + world_size
        endpoint.enter()
        try:
            self.attach(endpoint)
        finally:
            endpoint.leave()

    def __dealloc__(self):
        Group.shut(self)
        free(self.team.outgoing)

    cdef int shut(self) except -1:
        if self.detach():
            executor.team_close(engine_lock(self.endpoint.engine), &self.team)
            engine_unlock(self.endpoint.engine, True)
        return 0

    def adopt(self, int peer, Flow flow not None):
        """Takes over an unused flow of the same endpoint, before the first collective."""
        flow.require_open()
        (self.team.outgoing if flow.sending else self.team.incoming)[peer] = flow.flow
        flow.flow = NULL
        flow.shut()

    def all_reduce(self, array, op, out):
        cdef Py_buffer source, target
        cdef signature.Signature call
        cdef Compiled compiled
        memset(&call, 0, sizeof(call))
        memset(&source, 0, sizeof(source))
        memset(&target, 0, sizeof(target))
        self.enter()
        try:
            try:
                call.call = signature.CALL_ALL_REDUCE
                call.op = op_of(op)
                call.type = borrow_pair(array, out, &source, &target)
                call.count = source.len // source.itemsize
                compiled = self.program_for(call.count, source.itemsize)
            except BaseException:
                executor.team_refuse(engine_lock(self.endpoint.engine), &self.team)
                engine_unlock(self.endpoint.engine, True)
                raise
            self.run(&call, compiled, <char*>source.buf, <char*>target.buf)
        finally:
            self.leave()
            PyBuffer_Release(&source)
            PyBuffer_Release(&target)

    def barrier(self):
        cdef signature.Signature call
        memset(&call, 0, sizeof(call))
        call.call = signature.CALL_BARRIER
        self.enter()
        try:
            self.run(&call, self.barrier_program, NULL, NULL)
        finally:
            self.leave()

    cdef int enter(self) except -1:
        if self.endpoint.closed:
            raise _errors.ClosedError("the communicator is closed")
        self.endpoint.enter()
        if self.busy:
            self.endpoint.leave()
            raise _errors.UsageError(
                "this communicator is already in a collective, and ranks could not agree on the "
                "order of two; give each thread a communicator of its own")
        self.busy = True
        return 0

    cdef void leave(self) noexcept:
        self.busy = False
        self.endpoint.leave()

    cdef Compiled program_for(self, uint64_t count, uint64_t itemsize):
        key = count << 4 | itemsize
        cdef Compiled compiled = self.programs.get(key)
        if compiled is None:
            compiled = Compiled(
                self.plan_all_reduce(count, itemsize), self.team.size, count, itemsize)
            if self.cached_steps > CACHED_STEPS_MAX:
                self.programs.clear()
                self.cached_steps = 0
            self.programs[key] = compiled
            self.cached_steps += compiled.code.step_count + 16
        return compiled

    cdef int run(
        self, const signature.Signature* call, Compiled compiled, const char* source, char* target,
    ) except -1:
        cdef Engine* engine = self.endpoint.engine
        cdef executor.Run* run
        cdef bint done
        with nogil:
            run = executor.team_start(
                engine_lock(engine), &self.team, call, &compiled.code, source, target)
            done = run == NULL or engine_wait(engine, has_run, run, WAIT_SLICE_NS)
            engine_unlock(engine, False)
        try:
            if not done:
                self.wait(run)
            if run == NULL or run.failed:
                raise self.failure()
        finally:
            free(run)
        return 0

    cdef int wait(self, executor.Run* run) except -1:
        cdef Fault fault
        try:
            PyErr_CheckSignals()
            self.endpoint.wait(has_run, run, NEVER)
        except BaseException:
            # The caller is about to get its memory back, with the collective half done.
            fault_set(
                &fault, faults.E_ABORTED, "rank %d was interrupted in a collective", self.team.rank)
            fault.detail = self.team.rank
            executor.team_abort(engine_lock(self.endpoint.engine), &self.team, &fault)
            engine_unlock(self.endpoint.engine, True)
            raise
        return 0

    cdef object failure(self):
        # The fault never changes once it is set, so it can be read without the lock.
        error = exception_for(&self.team.fault)
        if isinstance(error, _errors.PeerError):
            error.rank = self.team.fault.detail
        return error
