# A bounce buffer is the memory that a cancelled request goes on with, once its caller has taken the
# original buffer back. All-zero memory is an empty one, and its owner frees `data`.

from libc.stdint cimport uint64_t
from libc.stdlib cimport realloc
from libc.string cimport memcpy

from cext.base.check cimport check
from cext.core.api cimport Buffer

cdef struct BounceBuffer:
    char* data
    uint64_t size
    bint failed     # memory ran out, so a part of the message is lost


cdef inline void bounce_write(
    BounceBuffer* bounce, uint64_t capacity, uint64_t offset, const char* source, size_t length,
) noexcept nogil:
    # The buffer grows with what arrives, so a receive that never gets a message costs no memory.
    cdef uint64_t size = min(max(offset + length, 2 * bounce.size), capacity)
    cdef char* data
    check(offset + length <= capacity, "a message stays within the buffer that was posted for it")
    if offset + length > bounce.size and not bounce.failed:
        data = <char*>realloc(bounce.data, size)
        bounce.failed = data == NULL
        if data != NULL:
            bounce.data, bounce.size = data, size
    if length != 0 and not bounce.failed:
        memcpy(bounce.data + offset, source, length)


cdef inline void place_in_bounce(
    const Buffer* buffer, uint64_t offset, const char* source, size_t length,
) noexcept nogil:
    # The `place` function of a receive whose context is a bounce buffer.
    bounce_write(<BounceBuffer*>buffer.context, buffer.length, offset, source, length)
