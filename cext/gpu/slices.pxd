# A long message is staged in pinned host memory a slice at a time, so that the GPU's copies overlap
# the network's work. A send starts once its first slice has left the GPU. A receive's slices are
# forwarded to the GPU as soon as they and those before them are whole.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc
from libc.string cimport memcpy

from cext.base.threads cimport atomic_get, atomic_set
from cext.core.api cimport Buffer

cdef enum:
    # Long enough that a copy takes much longer than starting it, and a short delay for a message.
    SLICE_BYTES = 1 << 20
    # The most slices in one copy of a send: fewer, longer copies cost less.
    SLICES_PER_COPY_MAX = 8

cdef struct SliceTracker:
    # How much of a staged receive has arrived.
    uint32_t* filled        # bytes, by slice; the tracker's owner frees this
    int64_t whole           # bytes from the start, in whole slices; atomic
    int64_t forwarded       # bytes from the start that have been copied to the GPU; atomic


cdef inline uint64_t next_slice_bytes(uint64_t start, uint64_t size) noexcept nogil:
    # How much of a send to copy next. Copies grow, since only the first delays the message.
    cdef uint64_t slices = min(max(start // SLICE_BYTES, <uint64_t>1), SLICES_PER_COPY_MAX)
    return min(size - start, slices * SLICE_BYTES)


cdef inline void place_in_slices(
    const Buffer* buffer, uint64_t offset, const char* source, size_t length,
) noexcept nogil:
    cdef SliceTracker* tracker = <SliceTracker*>buffer.context
    cdef uint64_t part, whole = tracker.whole
    memcpy(buffer.data + offset, source, length)
    while length != 0:
        part = min(length, SLICE_BYTES - offset % SLICE_BYTES)
        tracker.filled[offset // SLICE_BYTES] += part
        offset += part
        length -= part
    while tracker.filled[whole // SLICE_BYTES] == SLICE_BYTES:
        whole += SLICE_BYTES
    atomic_set(&tracker.whole, whole)


cdef inline bint slices_track(SliceTracker* tracker, Buffer* buffer) noexcept nogil:
    # Has a receive report its arrivals to the tracker, or returns False if memory is short. Data
    # that the NIC places by itself is not reported, and is forwarded when the receive ends.
    tracker.filled = <uint32_t*>calloc(buffer.length // SLICE_BYTES + 1, sizeof(uint32_t))
    buffer.place = place_in_slices
    buffer.context = tracker
    return tracker.filled != NULL


cdef inline bint slices_pending(SliceTracker* tracker) noexcept nogil:
    return atomic_get(&tracker.whole) > atomic_get(&tracker.forwarded)
