# What the simulated GPU writes and expects. Each word depends on its connection, step and offset,
# so data that is misplaced, stale or another connection's never passes.

from libc.stdint cimport int64_t, uint64_t

cdef enum:
    CANARY = 0xC5       # receive memory that no message owns
    SPENT = 0x3C        # send memory whose message has completed

cdef extern uint64_t payload_key(uint64_t seed, int64_t step) noexcept nogil
cdef extern void payload_fill(char* data, size_t size, uint64_t key) noexcept nogil
# These two count the bytes that differ.
cdef extern int64_t payload_check(const char* data, size_t size, uint64_t key) noexcept nogil
cdef extern int64_t canary_check(const char* data, size_t size) noexcept nogil

# LL and LL128 carry step + 1 as a flag in each line. `size` is whole lines, and `data` is aligned.
cdef extern void flagged_fill(
    char* data, size_t size, int protocol, uint64_t key, int64_t step) noexcept nogil
# Checks lines from `offset` on, for as long as their flags are there, and returns where it stopped.
cdef extern size_t flagged_poll(
    const char* data, size_t offset, size_t size, int protocol, uint64_t key, int64_t step,
    int64_t* wrong) noexcept nogil
