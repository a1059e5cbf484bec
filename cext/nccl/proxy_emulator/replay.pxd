# A replay is one rank's part in one NCCL operation, repeated for some rounds. It is the state that
# the emulated proxy thread (proxy_thread.pyx) and GPU (gpu_thread.pyx) share. As in NCCL, the two
# signal each other only through a pair of counters for each connection.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from posix.time cimport nanosleep, timespec

from cext.base.clock cimport ns_timespec
from cext.base.threads cimport sched_yield
from cext.nccl.proxy_emulator.table_calls cimport Table

cdef enum:
    NCCL_STEPS = 8          # the most requests that NCCL keeps outstanding on a connection
    SOURCES_MAX = 3         # a node of a tree receives from two children and a parent

cdef struct Sub:
    # The operation's messages on one connection, like NCCL's ncclProxySubArgs. Message n, counted
    # over all rounds, has sizes[n % count] bytes, and lies in staging slot (first + n) % depth.
    bint sending
    void* comm
    void* mhandle
    int tag
    int protocol
    uint64_t seed           # names the connection in its payloads; the same at both ends
    char* memory
    size_t stride           # from one slot to the next
    size_t slot_bytes       # the size that irecv is given
    int64_t depth           # the number of slots, and so the most requests outstanding
    int64_t first
    int64_t count           # messages in a round; at least 1
    const uint32_t* sizes
    # Where each message of a round is copied from or to, or NULL for generated payloads. If
    # reduces[i] is set, a receive is added there as float32. The owner of the data checks it.
    char** user_data
    const char* reduces
    # A send's message i of a round waits until each source has consumed its message i - lag.
    Sub* sources[SOURCES_MAX]
    int source_count
    int64_t lag
    # Each irecv is shared by this many subs, from this one on. It is 0 in all but the first.
    int group_size
    int64_t requests_per_round      # the largest `count` in the group

    # Written by the proxy thread. The first four count the requests that have passed each stage.
    int64_t posted
    int64_t completed
    int64_t flushed
    int64_t retired         # their slots are free again
    void* requests[NCCL_STEPS]
    void* flushes[NCCL_STEPS]
    int64_t stray           # bytes written where no message belonged

    # Written by the GPU
    size_t verified         # bytes checked so far, of the LL or LL128 message that it is reading
    int64_t wrong           # payload bytes that differ

    # Atomic
    int64_t gpu_count       # messages that the GPU has filled (send) or consumed (receive)
    int64_t net_count       # messages that the proxy has sent, or has handed to the GPU

cdef struct Replay:
    Table table
    Sub* subs
    int sub_count
    int64_t rounds
    # Whether the GPU has a thread, which writes and checks each byte as it goes. If not, the proxy
    # thread advances the GPU's counters, and the slots are filled before and checked after the run.
    bint gpu_thread
    bint flush              # follow Simple receives with iflush, as for GPU memory
    int64_t idle_ns         # sleep after a pass that did nothing; 0 only yields, as NCCL does

    int64_t started_ns
    int64_t round           # the GPU's; a round starts when the one before has ended on every sub
    int64_t* round_end_ns

    # Why the proxy thread stopped early
    const char* failure     # the call that failed, or the rule that it broke
    int result              # the call's result; 0 for a broken rule
    int failed_sub

    # Atomic
    int64_t stopping
    int64_t completions


cdef inline void replay_idle(const Replay* replay) noexcept nogil:
    cdef timespec pause = ns_timespec(replay.idle_ns)
    if replay.idle_ns:
        nanosleep(&pause, NULL)
    else:
        sched_yield()


cdef inline char* sub_slot(const Sub* sub, int64_t message) noexcept nogil:
    return sub.memory + ((sub.first + message) % sub.depth) * sub.stride


cdef inline size_t sub_size(const Sub* sub, int64_t message) noexcept nogil:
    return sub.sizes[message % sub.count]
