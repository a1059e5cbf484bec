# The memory that two engines share: a header for each, and a FIFO each way.
#
# It is a memfd, so it has no name, uses no room in /dev/shm, and goes when both have unmapped it.
# Its pages are allocated and its size is sealed, so nothing that the peer does can make it fault.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.base.affinity cimport CpuSet
from cext.core.mailbox_api cimport MailboxEnds, Receipt

cdef enum:
    SPACING_BYTES = 128     # CPUs fetch cache lines in pairs

cdef struct Side:
    # What one engine writes. The first two fields change all the time, so each has its own lines.
    Receipt receipt         # for the FIFO that this engine reads
    char after_receipt[SPACING_BYTES - 24]
    int64_t asleep          # atomic: it wants to be woken; the peer clears this as it does so
    char after_asleep[SPACING_BYTES - 8]
    int64_t can_pull        # atomic: it has read the peer's memory, and never failed to
    uint64_t token          # a random number that is also in its own memory, at `token_address`
    uint64_t token_address
    char after_token[SPACING_BYTES - 24]
    CpuSet cpus             # that it may run on

cdef struct Region:
    Side* own               # NULL while there is no memory
    Side* peer
    void* memory
    size_t size
    uint64_t token
    int peer_pid            # 0 if it is in another PID namespace

# Makes the memory, and returns its descriptor. Both of these return -1 and set errno on failure.
cdef extern int region_create(Region* region, uint32_t fifo_bytes) noexcept nogil
cdef extern int region_join(Region* region, int fd) noexcept nogil
# Makes both FIFOs one, for an engine that is its own peer.
cdef extern void region_loop_back(Region* region) noexcept nogil
# Fills in the FIFOs, and tries whether the peer's own memory can be read. False if it cannot.
cdef extern bint region_open(Region* region, MailboxEnds* ends) noexcept nogil
cdef extern bint region_pull(
    Region* region, char* target, uint64_t address, size_t length) noexcept nogil
cdef extern void region_close(Region* region) noexcept nogil
