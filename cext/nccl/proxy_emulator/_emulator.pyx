"""Raw calls into an NCCL net table, and the threads of a replay. Pointers are integers.

Each call releases the GIL, and gives the table's result first.
"""

from array import array

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memset

from cext.base.threads cimport (
    atomic_get, atomic_set, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock)
from cext.base.varargs cimport va_end, va_list, va_start, vsnprintf
from cext.nccl.proxy_emulator cimport replay, table_calls as calls

cdef enum:
    LOG_LINES = 256
    LOG_LINE_BYTES = 1024

UNWRITTEN = calls.UNWRITTEN
GROUP_LIMIT = calls.GROUP_LIMIT

cdef pthread_mutex_t log_lock
cdef char log_texts[LOG_LINES][LOG_LINE_BYTES]
cdef int log_levels[LOG_LINES]
cdef int64_t log_count


cdef void logger(
    int level, unsigned long flags, const char* file, int line, const char* form, ...
) noexcept nogil:
    global log_count
    cdef va_list arguments
    pthread_mutex_lock(&log_lock)
    va_start(arguments, form)
    vsnprintf(log_texts[log_count % LOG_LINES], LOG_LINE_BYTES, form, arguments)
    va_end(arguments)
    log_levels[log_count % LOG_LINES] = level
    log_count += 1
    pthread_mutex_unlock(&log_lock)


cdef int profiler(void** event, int kind, void* parent, int64_t plugin, void* data) noexcept nogil:
    return 0


def logged(int64_t since):
    """The number of lines logged so far, and the level and text of the latest from `since` on."""
    cdef char texts[LOG_LINES][LOG_LINE_BYTES]
    cdef int levels[LOG_LINES]
    cdef int64_t count
    with nogil:
        pthread_mutex_lock(&log_lock)
        count = log_count
        if since < count:
            texts = log_texts
            levels = log_levels
        pthread_mutex_unlock(&log_lock)
    return count, [
        (levels[i % LOG_LINES], texts[i % LOG_LINES].decode(errors="replace"))
        for i in range(max(since, count - LOG_LINES), count)]


cdef inline void* pointer(uintptr_t address) noexcept nogil:
    return <void*>address


cdef int fill_group(calls.Group* group, buffers) except -1:
    if not 1 <= len(buffers) <= calls.GROUP_LIMIT:
        raise ValueError(f"a receive takes 1 to {GROUP_LIMIT} buffers, not {len(buffers)}")
    group.count = len(buffers)
    for i, (address, size, tag, mhandle) in enumerate(buffers):
        group.data[i] = pointer(address)
        group.sizes[i] = size
        group.tags[i] = tag
        group.mhandles[i] = pointer(mhandle)
    return 0


cdef class Table:
    cdef calls.Table table

    def __cinit__(self, uintptr_t address, int version):
        self.table.slots = <void**>address
        self.table.version = version

    cdef int call_on(self, int slot, uintptr_t argument) noexcept:
        with nogil:
            return (<calls.P>self.table.slots[slot])(pointer(argument))

    cdef int call_on_two(self, int slot, uintptr_t first, uintptr_t second) noexcept:
        with nogil:
            return (<calls.PP>self.table.slots[slot])(pointer(first), pointer(second))

    def name(self):
        return (<char*>self.table.slots[calls.SLOT_NAME]).decode(errors="replace")

    def init(self, uint64_t comm_id, int traffic_class):
        cdef void* context = NULL
        with nogil:
            result = calls.call_init(
                &self.table, &context, comm_id, traffic_class, <void*>logger, <void*>profiler)
        return result, <uintptr_t>context

    def devices(self):
        cdef int count = calls.UNWRITTEN
        result = self.call_on(calls.SLOT_DEVICES, <uintptr_t>&count)
        return result, count

    def properties(self, int device, uintptr_t into):
        with nogil:
            result = (<calls.IP>self.table.slots[calls.SLOT_PROPERTIES])(device, pointer(into))
        return result

    def listen(self, uintptr_t context, int device, uintptr_t handle):
        cdef void* comm = pointer(calls.UNWRITTEN)
        with nogil:
            result = calls.call_listen(
                &self.table, pointer(context), device, pointer(handle), &comm)
        return result, <uintptr_t>comm

    def connect(self, uintptr_t context, int device, int traffic_class, uintptr_t handle):
        cdef void* comm = NULL
        with nogil:
            result = calls.call_connect(
                &self.table, pointer(context), device, traffic_class, pointer(handle), &comm)
        return result, <uintptr_t>comm

    def accept(self, uintptr_t listener):
        cdef void* comm = NULL
        cdef void* device_comm = NULL
        with nogil:
            result = (<calls.PPP>self.table.slots[calls.SLOT_ACCEPT])(
                pointer(listener), &comm, &device_comm)
        return result, <uintptr_t>comm

    def register(
        self, uintptr_t comm, uintptr_t address, size_t size, int kind=calls.HOST_MEMORY,
        int dmabuf=-1,
    ):
        cdef void* mhandle = pointer(calls.UNWRITTEN)
        with nogil:
            if dmabuf < 0:
                result = (<calls.PPSIP>self.table.slots[calls.SLOT_REGISTER])(
                    pointer(comm), pointer(address), size, kind, &mhandle)
            else:
                result = (<calls.PPSILIP>self.table.slots[calls.SLOT_REGISTER_DMABUF])(
                    pointer(comm), pointer(address), size, kind, 0, dmabuf, &mhandle)
        return result, <uintptr_t>mhandle

    def deregister(self, uintptr_t comm, uintptr_t mhandle):
        return self.call_on_two(calls.SLOT_DEREGISTER, comm, mhandle)

    def isend(self, uintptr_t comm, uintptr_t address, size_t size, int tag, uintptr_t mhandle):
        cdef void* request = pointer(calls.UNWRITTEN)
        with nogil:
            result = calls.call_isend(
                &self.table, pointer(comm), pointer(address), size, tag, pointer(mhandle), &request)
        return result, <uintptr_t>request

    def irecv(self, uintptr_t comm, buffers, uintptr_t preset, bint bootstrap):
        cdef calls.Group group
        cdef void* request = pointer(preset)
        fill_group(&group, buffers)
        with nogil:
            result = calls.call_irecv(&self.table, pointer(comm), &group, bootstrap, &request)
        return result, <uintptr_t>request

    def iflush(self, uintptr_t comm, buffers):
        cdef calls.Group group
        cdef void* request = NULL
        fill_group(&group, buffers)
        with nogil:
            result = calls.call_iflush(&self.table, pointer(comm), &group, &request)
        return result, <uintptr_t>request

    def test(self, uintptr_t request, int count):
        cdef int sizes[calls.SIZES_LENGTH]
        cdef int done = calls.UNWRITTEN
        memset(sizes, 0, sizeof(sizes))
        with nogil:
            result = calls.call_test(
                &self.table, pointer(request), &done, &sizes[0] if count else NULL)
        return result, done, [size for size in sizes[:min(count, <int>calls.SIZES_LENGTH)]]

    def close_send(self, uintptr_t comm):
        return self.call_on(calls.SLOT_CLOSE_SEND, comm)

    def close_recv(self, uintptr_t comm):
        return self.call_on(calls.SLOT_CLOSE_RECV, comm)

    def close_listen(self, uintptr_t comm):
        return self.call_on(calls.SLOT_CLOSE_LISTEN, comm)

    def finalize(self, uintptr_t context):
        return self.call_on(calls.SLOT_FINALIZE, context) if self.table.version >= 11 else 0

    def advise(self, uintptr_t context, bytes attributes):
        if self.table.version >= 11 and self.table.slots[calls.SLOT_SET_ATTR]:
            self.call_on_two(calls.SLOT_SET_ATTR, context, <uintptr_t><char*>attributes)


cdef class Replay:
    cdef replay.Replay state
    cdef list arrays    # keeps the lanes' arrays alive

    def __cinit__(self, Table table, lanes, int64_t rounds, bint live, bint flush, int64_t nap_ns):
        self.arrays = []
        self.state.table = table.table
        self.state.rounds = rounds
        self.state.live = live
        self.state.flush = flush
        self.state.nap_ns = nap_ns
        self.state.lane_count = len(lanes)
        self.state.lanes = <replay.Lane*>PyMem_Calloc(len(lanes), sizeof(replay.Lane))
        self.state.round_end_ns = <int64_t*>PyMem_Calloc(rounds, sizeof(int64_t))
        if not self.state.lanes or not self.state.round_end_ns:
            raise MemoryError
        for i, lane in enumerate(lanes):
            self.load(&self.state.lanes[<int>i], lane)
            self.state.lanes[<int>i].span = max(
                [len(member.transfer.sizes) for member in lanes[i:i + lane.members]], default=0)
        with nogil:
            replay.gpu_prepare(&self.state)

    def __dealloc__(self):
        PyMem_Free(self.state.lanes)
        PyMem_Free(self.state.round_end_ns)

    cdef char* keep(self, str kind, values) except NULL:
        self.arrays.append(array(kind, values).tobytes())
        return <bytes>self.arrays[len(self.arrays) - 1]

    cdef int load(self, replay.Lane* lane, given) except -1:
        transfer = given.transfer
        if not (transfer.sizes and max(transfer.sizes) <= transfer.slot_bytes
                and given.members <= GROUP_LIMIT and 1 <= given.depth <= replay.DEPTH_LIMIT
                and len(transfer.after) <= replay.SOURCES_LIMIT
                and all([0 <= i < self.state.lane_count for i in transfer.after])
                and len(transfer.places) == len(transfer.sums) in (0, len(transfer.sizes))):
            raise ValueError(f"NCCL would not make this transfer: {transfer}")
        lane.count = len(transfer.sizes)
        lane.sizes = <const uint32_t*>self.keep("I", transfer.sizes)
        if transfer.places:
            lane.places = <char**>self.keep("L", transfer.places)
            lane.sums = self.keep("B", transfer.sums)
        lane.sending = transfer.sending
        lane.comm = pointer(given.comm)
        lane.mhandle = pointer(given.mhandle)
        lane.tag = given.tag
        lane.protocol = transfer.protocol
        lane.seed = given.seed
        lane.memory = <char*>pointer(given.address)
        lane.stride = given.stride
        lane.slot_bytes = transfer.slot_bytes
        lane.depth = given.depth
        lane.first = given.first
        lane.lag = transfer.lag
        lane.members = given.members
        for source in transfer.after:
            lane.sources[lane.source_count] = &self.state.lanes[<int>source]
            lane.source_count += 1
        return 0

    def run_proxy(self):
        with nogil:
            replay.proxy_run(&self.state)

    def run_gpu(self):
        with nogil:
            replay.gpu_run(&self.state)

    def stop(self):
        atomic_set(&self.state.stopping, 1)

    def completions(self):
        return atomic_get(&self.state.completions)

    def failure(self):
        if self.state.failure == NULL:
            return None
        return self.state.failure.decode(), self.state.result, self.state.failed_lane

    def messages_done(self):
        return [atomic_get(&lane.by_network) for lane in self.state.lanes[:self.state.lane_count]]

    def audit(self):
        with nogil:
            replay.gpu_audit(&self.state)

    def report(self):
        return (
            self.state.started_ns,
            [end_ns for end_ns in self.state.round_end_ns[:self.state.round]],
            [(lane.last_ns, lane.stall_ns, lane.wrong, lane.stray)
             for lane in self.state.lanes[:self.state.lane_count]])
