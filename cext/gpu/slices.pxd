# A long message passes through its pinned block in slices, so that the GPU's copies overlap the
# network's work. A send starts once its first slice has left the GPU. A receive's slices go on to
# the GPU as soon as they and those before them are whole.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc
from libc.string cimport memcpy

from cext.base.threads cimport atomic_get, atomic_set
from cext.core.api cimport Buffer

cdef enum:
    SLICE_BYTES = 1 << 20
    SLICES_AT_ONCE = 8

cdef struct Arrivals:
    uint32_t* filled        # bytes, by slice; its owner frees it
    int64_t whole           # bytes from the start, in whole slices; atomic
    int64_t forwarded       # of those, to the GPU; atomic


cdef inline uint64_t next_slice(uint64_t start, uint64_t size) noexcept nogil:
    # How much of a send to copy next. It grows, since only the first delays the message.
    cdef uint64_t slices = min(max(start // SLICE_BYTES, <uint64_t>1), <uint64_t>SLICES_AT_ONCE)
    return min(size - start, slices * SLICE_BYTES)


cdef inline void place_in_slices(
    const Buffer* buffer, uint64_t offset, const char* source, size_t length,
) noexcept nogil:
    cdef Arrivals* arrivals = <Arrivals*>buffer.context
    cdef uint64_t part, whole = arrivals.whole
    memcpy(buffer.data + offset, source, length)
    while length != 0:
        part = min(length, SLICE_BYTES - offset % SLICE_BYTES)
        arrivals.filled[offset // SLICE_BYTES] += part
        offset += part
        length -= part
    while arrivals.filled[whole // SLICE_BYTES] == SLICE_BYTES:
        whole += SLICE_BYTES
    atomic_set(&arrivals.whole, whole)


cdef inline bint arrivals_watch(Arrivals* arrivals, Buffer* buffer) noexcept nogil:
    # False if memory is short. What a NIC writes by itself is not seen, and goes on at the end.
    arrivals.filled = <uint32_t*>calloc(buffer.length // SLICE_BYTES + 1, sizeof(uint32_t))
    buffer.place = place_in_slices
    buffer.context = arrivals
    return arrivals.filled != NULL


cdef inline bint arrivals_waiting(Arrivals* arrivals) noexcept nogil:
    return atomic_get(&arrivals.whole) > atomic_get(&arrivals.forwarded)
