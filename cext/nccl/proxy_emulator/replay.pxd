# One rank's part in an operation that is repeated back to back, as NCCL's progress thread and a GPU
# would play it. The two sides meet only in each lane's `by_gpu` and `by_network` counters.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.nccl.proxy_emulator.table_calls cimport Table

cdef enum:
    PROTOCOL_LL = 0
    PROTOCOL_LL128 = 1
    PROTOCOL_SIMPLE = 2

cdef enum:
    DEPTH_LIMIT = 8         # requests that NCCL keeps outstanding on a connection
    SOURCES_LIMIT = 3

cdef struct Lane:
    # One logical connection. Message n, counted over all rounds, has sizes[n % count] bytes and
    # lies in slot (first + n) % depth.
    bint sending
    void* comm
    void* mhandle
    int tag
    int protocol
    uint64_t seed           # names the connection in its payloads; the same at both ends
    char* memory
    size_t stride           # from one slot to the next
    size_t slot_bytes       # what a receive posts
    int64_t depth           # slots, and so the most requests outstanding
    int64_t first
    int64_t count           # messages in a round; at least 1
    const uint32_t* sizes
    # A caller's own data, or NULL: where each message of a round is copied from or to, and whether
    # it is added there as float32 instead. The caller checks it.
    char** places
    const char* sums
    # Send: message i of a round waits until each source has consumed its message i - lag.
    Lane* sources[SOURCES_LIMIT]
    int source_count
    int64_t lag
    # Receive: this many lanes, from this one on, share each irecv; 0 in all but the first of them.
    int members
    int64_t span            # requests in a round: the largest `count` among the members

    # The progress thread's. They count requests, which in a group are fewer than messages.
    int64_t posted
    int64_t completed
    int64_t flushed
    int64_t retired
    void* requests[DEPTH_LIMIT]
    void* flushes[DEPTH_LIMIT]
    int64_t last_ns         # when the latest message completed
    int64_t stall_ns        # the longest time between two completions
    int64_t stray           # bytes written where no message belonged

    # The GPU's
    size_t verified         # bytes of the LL or LL128 message being read
    int64_t wrong           # payload bytes that differ

    # Atomic; they count messages.
    int64_t by_gpu          # filled, or consumed
    int64_t by_network      # sent, or published

cdef struct Replay:
    Table table
    Lane* lanes
    int lane_count
    int64_t rounds
    # With `live`, a GPU thread writes and checks each byte as it goes. Without, the progress thread
    # only counts for it: slots are filled before the start and checked after the end.
    bint live
    bint flush              # follow Simple receives with iflush, as for GPU memory
    int64_t nap_ns          # sleep after a pass that did nothing; 0 only yields, as NCCL does

    int64_t started_ns
    int64_t round           # the GPU's; a round starts when the one before has ended on every lane
    int64_t* round_end_ns

    # Why the progress thread stopped early
    const char* failure     # the call that failed, or the rule that it broke
    int result              # the call's result; 0 for a broken rule
    int failed_lane

    # Atomic
    int64_t stopping
    int64_t completions

# Returns when every round is over, a call has failed, or `stopping` is set.
cdef extern void proxy_run(Replay* replay) noexcept nogil
cdef extern void gpu_run(Replay* replay) noexcept nogil
# Whether it did anything.
cdef extern bint gpu_pass(Replay* replay) noexcept nogil
cdef extern void gpu_prepare(Replay* replay) noexcept nogil
# The checks that remain once every round is over.
cdef extern void gpu_audit(Replay* replay) noexcept nogil
cdef extern void replay_idle(const Replay* replay) noexcept nogil


cdef inline char* lane_slot(const Lane* lane, int64_t message) noexcept nogil:
    return lane.memory + ((lane.first + message) % lane.depth) * lane.stride


cdef inline size_t lane_size(const Lane* lane, int64_t message) noexcept nogil:
    return lane.sizes[message % lane.count]
