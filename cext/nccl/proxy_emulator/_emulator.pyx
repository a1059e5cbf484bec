"""NCCL's logger, a net table's data path, and the threads of a replay. Pointers are integers.

Each call releases the GIL, and returns its ncclResult_t, followed by any outputs.
"""

from array import array

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int64_t, uint32_t, uintptr_t
from libc.string cimport memset

from cext.base.threads cimport (
    atomic_get, atomic_set, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock)
from cext.base.varargs cimport va_end, va_list, va_start, vsnprintf
from cext.nccl.proxy_emulator cimport gpu_thread as gpu, proxy_thread, replay, table_calls as calls

cdef enum:
    LOG_LINES = 256     # only the latest are kept
    LOG_LINE_BYTES = 1024

UNWRITTEN = calls.UNWRITTEN
MAX_RECVS = calls.MAX_RECVS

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


# The addresses of the callbacks that init takes.
LOGGER = <uintptr_t><void*>logger
PROFILER = <uintptr_t><void*>profiler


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


cdef int fill_recv_args(calls.RecvArgs* args, buffers) except -1:
    if not 1 <= len(buffers) <= calls.MAX_RECVS:
        raise ValueError(f"a receive takes 1 to {MAX_RECVS} buffers, not {len(buffers)}")
    args.count = len(buffers)
    for i, (address, size, tag, mhandle) in enumerate(buffers):
        args.data[i] = pointer(address)
        args.sizes[i] = size
        args.tags[i] = tag
        args.mhandles[i] = pointer(mhandle)
    return 0


cdef class Table:
    cdef calls.Table table

    def __cinit__(self, uintptr_t address, int version):
        self.table.entries = <void**>address
        self.table.version = version

    def isend(self, uintptr_t comm, uintptr_t address, size_t size, int tag, uintptr_t mhandle):
        cdef void* request = pointer(calls.UNWRITTEN)
        with nogil:
            result = calls.call_isend(
                &self.table, pointer(comm), pointer(address), size, tag, pointer(mhandle), &request)
        return result, <uintptr_t>request

    def irecv(self, uintptr_t comm, buffers, uintptr_t preset, bint bootstrap):
        cdef calls.RecvArgs args
        cdef void* request = pointer(preset)
        fill_recv_args(&args, buffers)
        with nogil:
            result = calls.call_irecv(&self.table, pointer(comm), &args, bootstrap, &request)
        return result, <uintptr_t>request

    def iflush(self, uintptr_t comm, buffers):
        cdef calls.RecvArgs args
        cdef void* request = NULL
        fill_recv_args(&args, buffers)
        with nogil:
            result = calls.call_iflush(&self.table, pointer(comm), &args, &request)
        return result, <uintptr_t>request

    def test(self, uintptr_t request, int count):
        cdef int sizes[calls.NCCL_PROXY_MAX_SUBS]
        cdef int done = calls.UNWRITTEN
        memset(sizes, 0, sizeof(sizes))
        with nogil:
            result = calls.call_test(
                &self.table, pointer(request), &done, &sizes[0] if count else NULL)
        return result, done, list(sizes)[:count]


cdef class Replay:
    cdef replay.Replay state
    cdef list arrays    # keeps the subs' arrays alive

    def __cinit__(
        self, Table table, subs, int64_t rounds, bint gpu_thread, bint flush, int64_t idle_ns,
    ):
        self.arrays = []
        self.state.table = table.table
        self.state.rounds = rounds
        self.state.gpu_thread = gpu_thread
        self.state.flush = flush
        self.state.idle_ns = idle_ns
        self.state.sub_count = len(subs)
        self.state.subs = <replay.Sub*>PyMem_Calloc(len(subs), sizeof(replay.Sub))
        self.state.round_end_ns = <int64_t*>PyMem_Calloc(rounds, sizeof(int64_t))
        if not self.state.subs or not self.state.round_end_ns:
            raise MemoryError
        for i, sub in enumerate(subs):
            self.load(&self.state.subs[<int>i], sub)
            self.state.subs[<int>i].requests_per_round = max(
                [len(member.transfer.sizes) for member in subs[i:i + sub.group_size]], default=0)
        with nogil:
            gpu.gpu_prepare(&self.state)

    def __dealloc__(self):
        PyMem_Free(self.state.subs)
        PyMem_Free(self.state.round_end_ns)

    cdef char* keep(self, str kind, values) except NULL:
        # Packs the values into a C array that lives as long as the replay.
        self.arrays.append(array(kind, values).tobytes())
        return <bytes>self.arrays[len(self.arrays) - 1]

    cdef int load(self, replay.Sub* sub, given) except -1:
        transfer = given.transfer
        if not (transfer.sizes and max(transfer.sizes) <= transfer.slot_bytes
                and given.group_size <= MAX_RECVS and 1 <= given.depth <= replay.NCCL_STEPS
                and len(transfer.after) <= replay.SOURCES_MAX
                and all([0 <= i < self.state.sub_count for i in transfer.after])
                and len(transfer.addresses) == len(transfer.reduces) in (0, len(transfer.sizes))):
            raise ValueError(f"NCCL would not make this transfer: {transfer}")
        sub.count = len(transfer.sizes)
        sub.sizes = <const uint32_t*>self.keep("I", transfer.sizes)
        if transfer.addresses:
            sub.user_data = <char**>self.keep("L", transfer.addresses)
            sub.reduces = self.keep("B", transfer.reduces)
        sub.sending = transfer.sending
        sub.comm = pointer(given.comm)
        sub.mhandle = pointer(given.mhandle)
        sub.tag = given.tag
        sub.protocol = transfer.protocol
        sub.seed = given.seed
        sub.memory = <char*>pointer(given.address)
        sub.stride = given.stride
        sub.slot_bytes = transfer.slot_bytes
        sub.depth = given.depth
        sub.first = given.first
        sub.lag = transfer.lag
        sub.group_size = given.group_size
        for source in transfer.after:
            sub.sources[sub.source_count] = &self.state.subs[<int>source]
            sub.source_count += 1
        return 0

    def run_proxy(self):
        with nogil:
            proxy_thread.proxy_run(&self.state)

    def run_gpu(self):
        with nogil:
            gpu.gpu_run(&self.state)

    def stop(self):
        atomic_set(&self.state.stopping, 1)

    def completions(self):
        return atomic_get(&self.state.completions)

    def failure(self):
        if self.state.failure == NULL:
            return None
        return self.state.failure.decode(), self.state.result, self.state.failed_sub

    def messages_done(self):
        return [atomic_get(&sub.net_count) for sub in self.state.subs[:self.state.sub_count]]

    def final_check(self):
        with nogil:
            gpu.gpu_final_check(&self.state)

    def round_edges_ns(self):
        return [self.state.started_ns] + [ns for ns in self.state.round_end_ns[:self.state.round]]

    def wrong_and_stray(self):
        return [(sub.wrong, sub.stray) for sub in self.state.subs[:self.state.sub_count]]
