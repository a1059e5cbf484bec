# Communicators and their calls. A call is one collective, send or receive.
#
# Starting a collective checks its arguments, borrows its arrays, finds or compiles its program, and
# hands that to the executor. Once the call is done it is collected: its result is copied out, and
# its arrays are released.
#
# This part uses borrow and the element types of arrays.pxi, Endpoint of endpoint.pxi, CallBuffers
# of memory.pxi, and Program of plan.pxi.

from libc.stdint cimport INT64_MAX
from libc.string cimport memcmp

from cext.collective cimport call_names, comm as comms, executor
from cext.core.pipe_api cimport core_dma_ticket
from cext.gpu.gpu_progress cimport (
    GpuProgress, gpu_progress_add, gpu_progress_start, gpu_progress_stop)
from cext.monitor.group cimport CALL_TEXT_BYTES, GROUP_NAME_BYTES, CallName, call_name_format
from cext.python.departure cimport Departure, depart, depart_at_exit, departure_cancel

import math

cdef enum:
    # Once the cached programs have this many steps, of about 90 bytes each, the cache is emptied.
    CACHED_STEPS_MAX = 1 << 18
    # Each program counts as this many steps more, for the memory of its objects and its key.
    PROGRAM_OVERHEAD_STEPS = 16
    # As the deadline of a wait, this makes no progress, and only collects what is done already.
    NO_PROGRESS = -1
    # A blocking call waits this long before it first runs the handlers of signals.
    SHORT_CALL_NS = 1_000_000

cdef struct ProgramKey:
    uint64_t collective, count, itemsize, root, wide_itemsize

cdef dict COLLECTIVE_CODES = {
    text_of(signature.collective_name(i)): i for i in range(1, signature.COLLECTIVES)}
cdef dict PRIORITY_CODES = {
    text_of(signature.call_priority_name(i)): i for i in range(signature.CALL_PRIORITIES)}


cdef int64_t integer_below(value, str role, int64_t limit) except -1:
    try:
        if 0 <= operator.index(value) < limit:
            return value
    except TypeError:
        pass
    raise errors.UsageError(f"{role} must be an integer from 0 to {limit - 1}, not {value!r}")


cdef tuple counts_in_bytes(counts, str role, int size, const Py_buffer* view):
    # Returns the bytes of each rank's block in an all_to_all. `counts` is in elements, or is None.
    cdef Py_ssize_t elements = view.len // view.itemsize
    if counts is None:
        if elements % size:
            raise errors.UsageError(
                f"{elements} elements cannot be shared equally among {size} ranks; pad the array, "
                f"or pass {role}")
        return (view.len // size,) * size
    cdef list checked = [integer_below(count, f"each of {role}", INT64_MAX) for count in counts]
    if len(checked) != size or sum(checked) != elements:
        raise errors.UsageError(
            f"{role} must be {size} numbers that add up to its array's {elements} elements, but "
            f"is {len(checked)} that add up to {sum(checked)}")
    return tuple([count * view.itemsize for count in checked])


@cython.no_gc
@cython.final
cdef class Call:
    # The caller makes it before it starts, so that Ctrl-C cannot leave a call that nobody holds.
    # Its communicator keeps it until it is collected.
    cdef comms.Call* raw        # NULL until it starts, and once its result is taken
    cdef bint started
    cdef bint reported          # the caller has been told that it failed
    cdef bint failed            # with the communicator's fault
    cdef list callbacks
    cdef Py_buffer source, target
    cdef CallBuffers buffers    # None for plain memory

    # Only for a collective.
    cdef Program program
    cdef signature.Signature signature
    cdef object dtype
    cdef tuple send_counts, recv_counts     # in bytes
    cdef object result          # the array to return

    # Only for a send or a receive.
    cdef int peer
    cdef bint peer_closed
    cdef uint64_t size, capacity    # of the message, and of the buffer that it met

    def __dealloc__(self):
        self.release_buffers()

    cdef const CallMemory* memory(self) noexcept:
        return &self.buffers.raw if self.buffers is not None else NULL

    cdef GpuCall* gpu_call(self) noexcept:
        return self.buffers.gpu_call if self.buffers is not None else NULL

    cdef void release_buffers(self) noexcept:
        if self.buffers is not None:
            self.buffers.close()
        PyBuffer_Release(&self.source)
        PyBuffer_Release(&self.target)

    cdef void take_result(self, bint on_gpu) noexcept nogil:
        # Copies the result of the executor's call, and frees that unless its GpuCall will. The
        # engine must be locked.
        check(self.raw.done, "only a call that is done is collected")
        self.failed, self.peer_closed = self.raw.failed, self.raw.peer_closed
        self.size, self.capacity = self.raw.size, self.raw.capacity
        if not on_gpu:
            free(self.raw)
        self.raw = NULL

    cdef int set_dtype(self, dtype) except -1:
        # Puts the type of the elements in the signature. Both arrays must have the same type.
        if dtype is None:
            return 0
        cdef ElementType kind = element_type(dtype)
        cdef const signature.Element* element = &kind.element
        if self.dtype is not None and element.digest != self.signature.element.digest:
            raise errors.UsageError(
                f"out must match the array, with elements of {self.dtype}, but has {dtype}")
        self.dtype, self.signature.element = dtype, element[0]
        return 0

    cdef int borrow_array(self, array, Py_buffer* view, bint writable, str role) except -1:
        array = wrap_array(array, role)
        if signature.collective_reduces(self.signature.collective):
            self.signature.type = kernel_type_of(array, role)
        borrow(array, view, writable, role)
        return self.set_dtype(dtype_of(array))

    cdef int borrow_out(self, array, out, Py_ssize_t length, Py_ssize_t allowed_offset) except -1:
        # `out` must have `length` bytes, unless that is negative. It may overlap the array only by
        # starting `allowed_offset` bytes into it, which INT64_MAX rules out.
        self.result = out
        out = wrap_array(out, "out")
        self.borrow_array(out, &self.target, True, "out")
        if 0 <= length != self.target.len:
            raise errors.UsageError(
                f"out must match the array, with {length // self.source.itemsize} elements of "
                f"{dtype_of(array) or 'bytes'}, but has {self.target.len // self.target.itemsize} "
                f"of {dtype_of(out) or 'bytes'}")
        cdef ArrayView input = gpu_array(&self.source), output = gpu_array(&self.target)
        if self.source.len and self.target.len and input is not output and (
                input is None or output is None or input.gpu is not output.gpu):
            raise errors.UsageError(
                "the array and out are on different devices; pass both on the host, or on one GPU")
        cdef Py_ssize_t offset = <char*>self.target.buf - <char*>self.source.buf
        if (-self.target.len < offset < self.source.len and offset != allowed_offset
                and self.source.len and self.target.len):
            raise errors.UsageError(
                "out overlaps part of the array; pass separate memory, or leave out `out`")
        return 0

    cdef int borrow_arrays(self, given, out, int rank, int size) except -1:
        # Borrows the input and the output that the collective uses on this rank, and sets the
        # signature's count and type. It makes an output if one is needed and `out` is None.
        cdef int kind = self.signature.collective
        cdef bint is_root = rank == <int>self.signature.root
        if kind == signature.COLLECTIVE_SCATTER and not is_root:
            self.result = out
            self.borrow_array(out, &self.target, True, "out")
            self.signature.count = self.target.len
            return 0
        array = wrap_array(given, "the array")
        cdef bint reduces_here = kind == signature.COLLECTIVE_ALL_REDUCE or (
            kind == signature.COLLECTIVE_REDUCE and is_root)
        cdef bint in_place = (
            not is_root if kind == signature.COLLECTIVE_BROADCAST
            else reduces_here and (out is None or out is given))
        self.borrow_array(array, &self.source, in_place, "the array")
        cdef Py_ssize_t length = self.source.len, itemsize = self.source.itemsize
        if in_place:
            self.target.buf, self.target.len, self.result = self.source.buf, length, given
        elif kind == signature.COLLECTIVE_BROADCAST:
            self.result = given
        elif reduces_here:
            self.borrow_out(array, out, length, 0)
        elif kind == signature.COLLECTIVE_ALL_GATHER or (
                kind == signature.COLLECTIVE_GATHER and is_root):
            if out is None:
                out = empty_like(array, (size, *getattr(array, "shape", ())))
            self.borrow_out(array, out, length * size, -rank * length)
        elif kind == signature.COLLECTIVE_REDUCE_SCATTER or kind == signature.COLLECTIVE_SCATTER:
            if length // itemsize % size:
                raise errors.UsageError(
                    f"{length // itemsize} elements cannot be shared equally among {size} ranks; "
                    "pad the array")
            length //= size
            self.borrow_out(
                array, self.new_out(array, length) if out is None else out, length, rank * length)
        self.signature.count = length // itemsize if signature.collective_reduces(kind) else length
        return 0

    cdef int borrow_all_to_all(self, given, out, send_counts, recv_counts, int size) except -1:
        array = wrap_array(given, "the array")
        self.borrow_array(array, &self.source, False, "the array")
        self.send_counts = counts_in_bytes(send_counts, "send_counts", size, &self.source)
        if out is None and recv_counts is None:
            out = self.new_out(array, self.source.len)
        elif out is None:
            recv_counts = [
                integer_below(count, "each of recv_counts", INT64_MAX) for count in recv_counts]
            out = self.new_out(array, sum(recv_counts) * self.source.itemsize)
        self.borrow_out(array, out, -1, INT64_MAX)
        self.recv_counts = counts_in_bytes(recv_counts, "recv_counts", size, &self.target)
        return 0

    cdef object new_out(self, array, Py_ssize_t length):
        # Makes an array of `length` bytes. It keeps the later axes of `array` if they divide that.
        cdef tuple later = tuple(getattr(array, "shape", ()))[1:]
        cdef Py_ssize_t elements = length // self.source.itemsize, row = math.prod(later)
        return empty_like(
            array, (elements // row, *later) if row and elements % row == 0 else (elements,))


cdef bint call_is_done(Core* core, void* context) noexcept nogil:
    # `context` is the address of Call.raw, which another thread may clear during a wait.
    cdef const comms.Call* call = (<comms.Call**>context)[0]
    return call == NULL or call.done


cdef bint take_callback_due(Core* core, void* context) noexcept nogil:
    cdef comms.Comm* comm = <comms.Comm*>context
    cdef bint due = comm.callback_due
    comm.callback_due = False
    return due


cdef bint has_drained(Core* core, void* context) noexcept nogil:
    cdef comms.Comm* comm = <comms.Comm*>context
    cdef int i
    for i in range(signature.CALL_PRIORITIES):
        if comm.call_queues[i].calls.first != NULL:
            return False
    return True


@cython.no_gc
@cython.final
cdef class Comm(Resource):
    cdef comms.Comm raw
    cdef GpuProgress gpu_progress   # a thread, which the first call on a GPU starts
    cdef readonly bytes handle
    cdef bytes handles              # of all ranks; `raw` points into it
    cdef object planner
    cdef dict programs              # by the planner's arguments
    cdef size_t cached_steps
    cdef Program latest_program     # with what it was found by, which is quicker to compare
    cdef ProgramKey latest_key
    cdef object latest_algorithm
    cdef tuple latest_sends, latest_receives
    cdef set calls                  # those that have started and are not yet collected
    cdef list due_callbacks         # of the calls that have been collected
    cdef readonly Py_ssize_t pending_callbacks  # added, and not yet returned by wait_for_callbacks
    cdef Departure departure
    cdef bint closed

    def __cinit__(self, Endpoint endpoint not None, int rank, int world_size):
        cdef packet.Handle handle
        cdef Fault fault
        self.programs = {}
        self.calls = set()
        self.due_callbacks = []
        if not comms.comm_init(&self.raw, rank, world_size):
            raise MemoryError()
        with endpoint:
            self.attach(endpoint)
            code = comms.comm_listen(engine_lock(endpoint.engine), &self.raw, &handle, &fault)
            list_append(&endpoint.engine.groups, &self.raw.group.node, &self.raw.group)
            engine_unlock(endpoint.engine)
            raise_if_failed(code, &fault)
        self.handle = handle_to_bytes(&handle, 0)
        if not self.closed:
            depart_at_exit(&self.departure, endpoint.engine, &self.raw)

    def __dealloc__(self):
        Comm.tear_down(self)
        comms.comm_free(&self.raw)

    cdef int tear_down(self) except -1:
        self.closed = True
        departure_cancel(&self.departure)
        if not self.detach():
            return 0
        cdef Engine* engine = self.endpoint.engine
        self.endpoint.retained += 1
        with nogil:
            depart(engine, &self.raw)
            engine_lock(engine)
            list_remove(&engine.groups, &self.raw.group.node)
            engine_unlock(engine)
        try:
            self.collect()
            # Another thread may have taken a call's result, and not yet be done with the GPU.
            for call in list(self.calls):
                self.release_call(call)
        finally:
            with nogil:
                gpu_progress_stop(&self.gpu_progress)
            self.endpoint.release()
        return 0

    cdef Engine* retain_engine(self) except NULL:
        # The caller must release the endpoint afterwards.
        if self.closed or self.endpoint.closed:
            raise errors.ClosedError("the communicator is closed")
        self.endpoint.retain()
        return self.endpoint.engine

    def join(self, handles, planner, bint stagger, bint gpus):
        """Takes every rank's handle, and waits for the flows on which ranks compare their calls.

        `gpus` is whether any rank may use a GPU.
        """
        preload_kernels()
        self.handles = b"".join([whole_handle(handle) for handle in handles])
        self.planner = planner
        cdef const char* data = self.handles
        cdef Engine* engine = self.retain_engine()
        try:
            core = engine_lock(engine)
            self.raw.ignores_priorities = not stagger
            self.raw.on_hosts = not gpus
            comms.comm_join(core, &self.raw, <const packet.Handle*>data)
            transmit_and_unlock(engine)
            self.endpoint.wait(comms.comm_joined, &self.raw, NEVER)
        finally:
            self.endpoint.release()

    def set_name(self, str name):
        """Sets what reports and errors call the communicator. A long name is cut short."""
        cdef bytes text = name.encode(errors="replace")[:GROUP_NAME_BYTES - 1]
        text = text.decode(errors="ignore").encode()
        if not self.closed:
            engine = self.retain_engine()
            engine_lock(engine)
            faults.copy_printable(self.raw.group.name, GROUP_NAME_BYTES, text, len(text))
            engine_unlock(engine)
            self.endpoint.release()

    def describe(self, Call call not None):
        """Names a call in progress, with its number and the group. None if it has ended."""
        cdef char text[CALL_TEXT_BYTES]
        # What this reads does not change, and a call is freed only with the GIL held.
        if call.raw == NULL:
            return None
        cdef CallName name = call_names.call_name(call.raw)
        call_name_format(&name, self.raw.group.name, text)
        return text_of(text)

    def abort(self, str what, bint names_call=False):
        """Fails the communicator on every rank, with the reason "rank N `what`"."""
        cdef bytes text = f"rank {self.raw.rank} {what}".encode(errors="replace")
        cdef Fault fault
        fault_set(&fault, faults.E_ABORTED, "%s", <const char*>text)
        fault.detail = self.raw.rank
        if not self.closed:
            engine = self.retain_engine()
            core = engine_lock(engine)
            if names_call:
                call_names.comm_add_call_to_fault(&self.raw, &fault)
            comms.comm_abort(core, &self.raw, &fault)
            transmit_and_unlock(engine)
            self.endpoint.release()

    # ---- Starting

    def check(self, str collective, array, out, op, root):
        """Raises what `start` would for these arguments, but neither starts nor counts a call."""
        self.read_arguments(Call(), collective, array, out, op, root, "normal", None, None)

    def start(
        self, Call call not None, str collective, array, out, op, root, algorithm, priority,
        send_counts=None, recv_counts=None,
    ):
        self.start_collective(
            call, collective, array, out, op, root, algorithm, priority, send_counts, recv_counts,
            False)

    def run(
        self, Call call not None, str collective, array, out, op, root, algorithm, priority,
        send_counts, recv_counts,
    ):
        """`start`, and then `wait_or_abort`."""
        try:
            self.start_collective(
                call, collective, array, out, op, root, algorithm, priority, send_counts,
                recv_counts, True)
        except BaseException:
            self.abandon(call)
            raise
        return self.wait_or_abort(call)

    cdef int start_collective(
        self, Call call, str collective, array, out, op, root, algorithm, priority, send_counts,
        recv_counts, bint blocking,
    ) except -1:
        cdef Engine* engine = self.retain_engine()
        try:
            try:
                self.read_arguments(
                    call, collective, array, out, op, root, priority, send_counts, recv_counts)
                self.find_program(call, collective, algorithm)
                self.prepare_buffers(call, call.program.raw.step_count)
            except Exception:
                executor.comm_refuse(engine_lock(engine), &self.raw)
                transmit_and_unlock(engine)
                raise
            except BaseException:
                self.abort("was interrupted in a collective")
                raise
            self.add_call(call)
            call.raw = executor.comm_start(
                engine_lock(engine), &self.raw, &call.signature, &call.program.raw,
                <char*>call.source.buf, <char*>call.target.buf, call.memory())
            return self.launch_and_unlock(call, blocking)
        finally:
            self.endpoint.release()

    def start_message(self, Call call not None, array, peer, tag, bint sending):
        cdef Py_buffer* view = &call.source if sending else &call.target
        # The executor sends with the tag TAG_MESSAGES + 2 * tag, which must stay below 2**63.
        cdef uint64_t checked_tag = integer_below(tag, "tag", 2**62 - 2)
        call.peer = integer_below(peer, "peer", self.raw.size)
        borrow(array, view, not sending, "the array")
        cdef Engine* engine = self.retain_engine()
        try:
            self.prepare_buffers(call, steps=1)
            self.add_call(call)
            call.raw = executor.comm_message(
                engine_lock(engine), &self.raw, call.peer, sending, checked_tag, <char*>view.buf,
                view.len, call.memory())
            self.launch_and_unlock(call, False)
        finally:
            self.endpoint.release()

    cdef int read_arguments(
        self, Call call, str collective, array, out, op, root, priority, send_counts, recv_counts,
    ) except -1:
        # Checks a collective's arguments, borrows its arrays, and fills in its signature.
        cdef signature.Signature* ours = &call.signature
        cdef TypedView typed = array if type(array) is TypedView else None
        if typed is not None:
            array = typed.array
        priority_code = PRIORITY_CODES.get(priority) if isinstance(priority, str) else None
        if priority_code is None:
            raise errors.UsageError(f"priority must be 'high', 'normal' or 'low', not {priority!r}")
        ours.collective, ours.priority = COLLECTIVE_CODES[collective], priority_code
        if signature.collective_reduces(ours.collective):
            ours.op = op_of(op)
        if signature.collective_has_root(ours.collective):
            ours.root = integer_below(root, "root", self.raw.size)
        if ours.collective == signature.COLLECTIVE_ALL_TO_ALL:
            call.borrow_all_to_all(array, out, send_counts, recv_counts, self.raw.size)
        elif ours.collective != signature.COLLECTIVE_BARRIER:
            call.borrow_arrays(array, out, self.raw.rank, self.raw.size)
        if typed is not None:
            call.dtype = None
            call.set_dtype(typed.dtype)
        return 0

    cdef int find_program(self, Call call, str collective, algorithm) except -1:
        # Takes the call's program from the cache, or else plans and compiles it.
        cdef signature.Signature* ours = &call.signature
        if not isinstance(algorithm, str):
            raise errors.UsageError(f"algorithm must be a name such as 'auto', not {algorithm!r}")
        cdef const kernels.Kernels* of_type = kernels.kernels_for(ours.type, True)
        cdef ProgramKey numbers = ProgramKey(
            ours.collective, ours.count, of_type.itemsize, ours.root,
            of_type.wide_itemsize if ours.op == kernels.OP_AVG else 0)
        cdef Program found = self.latest_program
        if (algorithm is not self.latest_algorithm
                or memcmp(&numbers, &self.latest_key, sizeof(numbers)) != 0
                or call.send_counts is not None and (
                    call.send_counts != self.latest_sends
                    or call.recv_counts != self.latest_receives)):
            found = self.cached_program(call, (
                collective, numbers.count, numbers.itemsize, numbers.root, algorithm,
                call.send_counts, call.recv_counts, numbers.wide_itemsize))
            self.latest_key, self.latest_algorithm, self.latest_program = numbers, algorithm, found
            self.latest_sends, self.latest_receives = call.send_counts, call.recv_counts
        call.program = found
        memcpy(
            ours.algorithm, <const char*>found.algorithm,
            min(len(found.algorithm), <Py_ssize_t>signature.ALGORITHM_BYTES))
        return 0

    cdef Program cached_program(self, Call call, tuple key):
        cdef Program found = self.programs.get(key)
        if found is None:
            found = Program(self.planner(*key))
            if (found.raw.sizes[program.AREA_INPUT] > <uint64_t>call.source.len
                    or found.raw.sizes[program.AREA_OUTPUT] > <uint64_t>call.target.len):
                raise ValueError("the plan is for larger arrays than these")
            if self.cached_steps > CACHED_STEPS_MAX:
                self.programs.clear()
                self.cached_steps = 0
            self.programs[key] = found
            self.cached_steps += found.raw.step_count + PROGRAM_OVERHEAD_STEPS
        return found

    cdef int prepare_buffers(self, Call call, uint32_t steps) except -1:
        cdef Fault fault
        call.buffers = call_buffers(
            self.endpoint, &call.source, &call.target, &call.signature, steps)
        cdef GpuCall* gpu_call = call.gpu_call()
        if gpu_call != NULL and self.raw.on_hosts:
            # This process hid its GPUs after it started CUDA, so its peers count on host memory.
            gpu_call.mrs[program.AREA_INPUT] = gpu_call.mrs[program.AREA_OUTPUT] = NULL
            gpu_call.gpu_direct = False
        if gpu_call != NULL and self.gpu_progress.engine == NULL and not self.closed:
            code = gpu_progress_start(&self.gpu_progress, self.endpoint.engine, &fault)
            raise_if_failed(code, &fault)
        return 0

    cdef int add_call(self, Call call) except -1:
        # Another thread may have closed the communicator while the call was being prepared.
        if self.closed:
            raise errors.ClosedError("the communicator is closed")
        self.calls.add(call)
        call.started = True
        return 0

    cdef int launch_and_unlock(self, Call call, bint blocking) except -1:
        # Takes ownership of what the executor has just started, and sends its first packets. The
        # executor started nothing if the communicator has failed. A blocking call that is short
        # also ends here, without a second turn at the lock.
        cdef Engine* engine = self.endpoint.engine
        cdef comms.Call* raw = call.raw
        cdef bint others_ended = self.raw.ended.first != NULL
        cdef bint ended = raw == NULL
        call.failed = raw == NULL
        if raw != NULL:
            raw.owner = <void*>call
            if raw.done:
                list_append(&self.raw.ended, &raw.node, raw)
            if call.gpu_call() != NULL:
                gpu_progress_add(&self.gpu_progress, call.gpu_call(), raw)
        blocking = blocking and raw != NULL and call.buffers is None
        with nogil:
            if not blocking:
                engine_transmit(engine)
            elif engine_wait(engine, call_is_done, &call.raw, SHORT_CALL_NS) and call.raw != NULL:
                list_remove(&self.raw.ended, &raw.node)
                call.take_result(False)
                ended = True
            engine_unlock(engine)
        if ended:
            self.release_call(call)
        # Without this, calls that nobody waits for would keep their arrays for ever.
        return self.collect() if others_ended else 0

    # ---- Waiting

    def is_done(self, Call call not None, bint make_progress):
        """Whether the call has succeeded or failed."""
        return self.wait_until(call, 0 if make_progress else NO_PROGRESS)

    def wait(self, Call call not None, timeout):
        if not self.wait_until(call, deadline_after(timeout)):
            name = text_of(signature.collective_name(call.signature.collective))
            raise errors.WaitTimeoutError(
                f"{name or f'the message between it and rank {call.peer}'} did not finish on "
                f"rank {self.raw.rank} within {timeout} s; it is still in {self.describe(call)}")
        return self.result_of(call)

    cpdef wait_or_abort(self, Call call):
        """Waits for a blocking call. The caller cannot wait again, so an interruption aborts."""
        try:
            self.wait_until(call, NEVER)
        except BaseException:
            # The caller abandons it too, but in Python a second interruption could prevent that.
            self.abandon(call)
            raise
        try:
            return self.result_of(call)
        except Exception:
            call.reported = True
            raise

    def abandon(self, Call call not None):
        """Cleans up after a call that raises, and so gives its arrays back without a result.

        If it has started, the caller cannot know how far it got, so every rank must fail.
        """
        if not call.started:
            call.release_buffers()
        elif not call.reported:
            call.reported = True
            self.abort(
                "was interrupted in a collective" if call.program is not None
                else "was interrupted in a send or receive")
            self.wait_until(call, NEVER)

    def drain(self, timeout):
        """Waits until no collective is in progress, or the time is up."""
        cdef int64_t deadline_ns = deadline_after(timeout)
        if not (self.closed or self.endpoint.closed or engine_inherited(self.endpoint.engine)):
            self.retain_engine()
            try:
                self.endpoint.wait(has_drained, &self.raw, deadline_ns)
            finally:
                self.endpoint.release()

    def add_callback(self, Call call not None, callback):
        """Stores a callback, which `wait_for_callbacks` returns once the call is done."""
        # Allocating may run a destructor that collects the call, so the list is made first.
        cdef list callbacks = [callback]
        if call.raw == NULL:
            self.due_callbacks.append(callback)
        elif call.callbacks is None:
            call.callbacks = callbacks
        else:
            call.callbacks.append(callback)
        self.pending_callbacks += 1
        if self.endpoint.engine != NULL:
            core = engine_lock(self.endpoint.engine)
            if call.raw == NULL or call.raw.done:
                self.raw.callback_due = True
                core_note_event(core)
            else:
                call.raw.has_callback = True
            engine_unlock(self.endpoint.engine)

    def wait_for_callbacks(self):
        """Waits until a call with a callback is done, and returns the due callbacks in order."""
        cdef list due = []
        while self.pending_callbacks and not self.due_callbacks:
            self.endpoint.retained += 1
            try:
                self.endpoint.wait(take_callback_due, &self.raw, NEVER)
                self.collect()
            finally:
                self.endpoint.release()
        due, self.due_callbacks = self.due_callbacks, due
        self.pending_callbacks -= len(due)
        return due

    cdef bint wait_until(self, Call call, int64_t deadline_ns) except -1:
        # Returns whether the call was collected by the deadline. This works while another thread
        # closes the communicator too, since that ends the call.
        if call not in self.calls:
            return True
        if self.endpoint.engine == NULL or engine_inherited(self.endpoint.engine):
            self.endpoint.retain()  # This is a forked child, so it raises.
        self.endpoint.retained += 1
        try:
            if deadline_ns != NO_PROGRESS:
                self.endpoint.wait(call_is_done, &call.raw, deadline_ns)
            self.collect()
            if call.raw == NULL and call in self.calls:
                self.release_call(call)     # Another thread took its result, and is still busy.
        finally:
            self.endpoint.release()
        return call not in self.calls

    # ---- Collecting

    cdef int collect(self) except -1:
        # Collects every call that has ended. The endpoint must be retained.
        cdef Call call
        cdef comms.Call* raw
        cdef bint more = True
        while more:
            call = None
            engine_lock(self.endpoint.engine)
            raw = <comms.Call*>list_pop(&self.raw.ended)
            more = self.raw.ended.first != NULL
            if raw != NULL:
                call = <Call>raw.owner
                call.take_result(call.gpu_call() != NULL)
            engine_unlock(self.endpoint.engine)
            if call is not None:
                if call.callbacks is not None:
                    self.due_callbacks.extend(call.callbacks)
                    call.callbacks = None
                self.release_call(call)
        return 0

    cdef int release_call(self, Call call) except -1:
        # Gives back the arrays of a call that has ended. The endpoint must be retained.
        cdef Engine* engine = self.endpoint.engine
        if call.failed and call.buffers is not None:
            # Its requests were dropped unfinished, so the NIC may still be using the arrays.
            with nogil:
                engine_quiesce(engine, core_dma_ticket(engine_lock(engine)))
                engine_unlock(engine)
        call.release_buffers()
        self.calls.discard(call)
        return 0

    cdef object result_of(self, Call call):
        # Returns a collected call's array, or its message's size. Raises if the call failed.
        if call.failed:
            # The fault never changes once it is set, so it can be read without the lock.
            error = exception_for(&self.raw.fault)
            if isinstance(error, errors.PeerError):
                error.rank = self.raw.fault.detail
            raise error
        if call.program is not None:
            return call.result
        if call.peer_closed:
            error = errors.PeerError(
                f"rank {call.peer} closed its communicator or exited while rank {self.raw.rank} "
                "needed it")
            error.rank = call.peer
            raise error
        if call.size > call.capacity:
            raise errors.TruncationError(
                f"a message of {call.size} bytes between rank {self.raw.rank} and rank "
                f"{call.peer} does not fit the {call.capacity} bytes of the array that was to "
                "receive it, and was not delivered")
        return call.size
