# A queue of records in memory that two processes share. One writes, and the other reads.
#
# A record starts on a cache line, and its first word is written last. The writer clears that word
# of the next record beforehand, so a reader that waits looks at one line. The reader says how far
# it has got in a receipt, which serves as the ACK. All-zero memory is an empty FIFO.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.base.atomic cimport atomic_get, atomic_set

cdef enum:
    LINE_BYTES = 64
    FIFO_BYTES_MIN = 4096

cdef enum:
    RECORD_PADDING = 1      # fills the rest of the memory, so that no record wraps
    RECORD_SEGMENT = 2      # Record, and a control segment
    RECORD_COPIED = 3       # Part, and from the next line its payload
    RECORD_PULLED = 4       # Part, whose payload the reader takes from the writer's own memory
    RECORD_KIND_BITS = 8

cdef struct Record:
    int64_t head            # atomic: its bytes above RECORD_KIND_BITS, and its kind; 0 until whole

cdef struct Part:
    # Some or all of a chunk.
    Record record
    uint64_t buffer         # from the CTS that the message matched
    uint64_t offset
    uint32_t length
    uint8_t flags           # FLAG_LAST if it ends the message, and FLAG_MORE if the chunk goes on
    # These two are atomic, and only in a pulled part.
    int64_t address         # the writer changes it if the payload moves, and clears it to withdraw
    int64_t refused         # the reader did not pull it, so it must be copied

cdef struct Receipt:
    # All atomic. The reader writes `read` last.
    int64_t read            # bytes
    int64_t segments_applied, close_barrier     # as in a Control

cdef struct Fifo:
    # One process's view of it.
    Receipt* receipt
    char* memory
    uint32_t size           # a power of two, at least FIFO_BYTES_MIN
    uint64_t position       # bytes that this end has written, or read
    uint64_t read           # the writer's last sight of Receipt.read


cdef inline Fifo fifo_at(Receipt* receipt, char* memory, uint32_t size) noexcept nogil:
    return Fifo(receipt, memory, size, 0, 0)


cdef inline uint64_t whole_lines(uint64_t length) noexcept nogil:
    return (length + LINE_BYTES - 1) & ~<uint64_t>(LINE_BYTES - 1)


cdef inline Record* fifo_next(const Fifo* fifo) noexcept nogil:
    return <Record*>(fifo.memory + (fifo.position & (fifo.size - 1)))


cdef inline uint32_t fifo_bytes_to_end(const Fifo* fifo) noexcept nogil:
    return fifo.size - (fifo.position & (fifo.size - 1))


# ---- Writing

cdef inline void fifo_publish(Fifo* fifo, int kind, uint32_t length) noexcept nogil:
    cdef Record* record = fifo_next(fifo)
    fifo.position += whole_lines(length)
    atomic_set(&fifo_next(fifo).head, 0)
    atomic_set(&record.head, <int64_t>length << RECORD_KIND_BITS | kind)


cdef inline Record* fifo_reserve(Fifo* fifo, uint32_t length) noexcept nogil:
    # Where to write a record of up to a third of the size, or NULL if there is no room yet.
    cdef uint32_t padding = fifo_bytes_to_end(fifo) if fifo_bytes_to_end(fifo) < length else 0
    if fifo.position + padding + whole_lines(length) + LINE_BYTES > fifo.read + fifo.size:
        return NULL
    if padding != 0:
        fifo_publish(fifo, RECORD_PADDING, padding)
    return fifo_next(fifo)


cdef inline bint fifo_has_receipt(const Fifo* fifo) noexcept nogil:
    return fifo.read != fifo.position and <uint64_t>atomic_get(&fifo.receipt.read) != fifo.read


cdef inline bint fifo_take_receipt(Fifo* fifo) noexcept nogil:
    # False if it tells of bytes that were never written.
    cdef uint64_t read = atomic_get(&fifo.receipt.read)
    if not fifo.read <= read <= fifo.position:
        return False
    fifo.read = read
    return True


# ---- Reading

cdef inline int64_t fifo_peek(const Fifo* fifo) noexcept nogil:
    # The next record's head, or 0.
    return atomic_get(&fifo_next(fifo).head)


cdef inline void fifo_skip(Fifo* fifo, uint32_t length) noexcept nogil:
    fifo.position += whole_lines(length)


cdef inline void fifo_write_receipt(
    Fifo* fifo, uint32_t segments_applied, uint32_t close_barrier,
) noexcept nogil:
    atomic_set(&fifo.receipt.close_barrier, close_barrier)
    atomic_set(&fifo.receipt.segments_applied, segments_applied)
    atomic_set(&fifo.receipt.read, fifo.position)
