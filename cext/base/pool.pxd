# Pools of equal-sized records, which grow by slabs and never move or shrink.
#
# A free record's first 16 bytes are the pool's. One in use starts with its 64-bit id: a slot number
# in the low bits and a stamp above. The stamp changes with each use of the slot, so an id in a late
# packet finds nothing rather than the slot's next record.

from libc.stdint cimport uint32_t, uint64_t

cdef enum:
    SLOT_BITS = 22

cdef struct Pool:
    void** records          # by slot
    uint32_t record_bytes
    uint32_t slots          # made so far
    uint32_t used
    uint32_t free_slot      # head of the free list, plus one
    uint64_t stamp          # of the last record taken

cdef extern void pool_init(Pool* pool, size_t record_bytes, uint64_t stamp) noexcept nogil
cdef extern void pool_destroy(Pool* pool) noexcept nogil
# A zeroed record with a new id, or NULL when memory is short.
cdef extern void* pool_take(Pool* pool) noexcept nogil
# The same, but only its id is set.
cdef extern void* pool_take_unzeroed(Pool* pool) noexcept nogil
cdef extern void pool_give(Pool* pool, void* record) noexcept nogil
# The live record with this id, or NULL. Any value is safe.
cdef extern void* pool_find(const Pool* pool, uint64_t record_id) noexcept nogil
# The live record in a slot below `pool.slots`, or NULL.
cdef extern void* pool_at(const Pool* pool, uint32_t slot) noexcept nogil


cdef inline void* pool_take_stamped(Pool* pool, uint64_t stamp) noexcept nogil:
    # Takes a record whose id comes from `stamp`, so that a random one makes it hard to guess.
    pool.stamp = stamp
    return pool_take(pool)


cdef inline uint32_t pool_slot(uint64_t record_id) noexcept nogil:
    return record_id & ((1 << SLOT_BITS) - 1)
