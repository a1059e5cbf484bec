# The bytes that the emulated GPU writes and expects. Each word depends on its connection, step and
# offset, so data that is misplaced, stale or another connection's never passes.

from libc.stdint cimport int64_t, uint64_t

cdef enum:
    NCCL_PROTO_LL = 0
    NCCL_PROTO_SIMPLE = 2   # LL128 is 1

cdef enum:
    CANARY = 0xC5       # fills receive memory that no message owns
    POISON = 0x3C       # fills memory that the plugin must no longer read

cdef extern uint64_t payload_seed(uint64_t connection, int64_t step) noexcept nogil
cdef extern void payload_fill(char* data, size_t size, uint64_t seed) noexcept nogil
# Counts the bytes that differ from what payload_fill writes.
cdef extern int64_t payload_check(const char* data, size_t size, uint64_t seed) noexcept nogil
# Counts the bytes that are not CANARY.
cdef extern int64_t canary_check(const char* data, size_t size) noexcept nogil

# Fills aligned, whole lines for LL or LL128, in which each line carries step + 1 as a flag.
cdef extern void ll_fill(
    char* data, size_t size, int protocol, uint64_t seed, int64_t step) noexcept nogil
# Checks lines from `offset` on, for as long as their flags are there, and returns where it stopped.
# Adds the bytes that differ to `wrong`.
cdef extern size_t ll_poll(
    const char* data, size_t offset, size_t size, int protocol, uint64_t seed, int64_t step,
    int64_t* wrong) noexcept nogil
