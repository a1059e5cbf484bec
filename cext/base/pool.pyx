from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memset

from cext.base.check cimport check
from cext.base.rare cimport RareTest

cdef enum:
    SLAB_RECORDS = 16
    SLOT_MASK = (1 << SLOT_BITS) - 1

cdef struct Record:
    uint64_t id             # 0 while free
    uint32_t next_free      # plus one


cdef RareTest add_slab(Pool* pool) noexcept nogil:
    cdef uint32_t i
    cdef void** records
    if pool.slots & (pool.slots - 1) == 0:
        records = <void**>realloc(pool.records, max(2 * pool.slots, SLAB_RECORDS) * sizeof(void*))
        if records == NULL:
            return False
        pool.records = records
    cdef char* slab = <char*>calloc(SLAB_RECORDS, pool.record_bytes)
    if slab == NULL:
        return False
    for i in range(SLAB_RECORDS):
        pool.records[pool.slots + i] = slab + i * pool.record_bytes
    return True


cdef inline Record* record_at(const Pool* pool, uint32_t slot) noexcept nogil:
    return <Record*>pool.records[slot]


cdef public void pool_init(Pool* pool, size_t record_bytes, uint64_t stamp) noexcept nogil:
    memset(pool, 0, sizeof(Pool))
    pool.record_bytes = record_bytes
    pool.stamp = stamp


cdef public void pool_destroy(Pool* pool) noexcept nogil:
    cdef uint32_t slab
    for slab in range((pool.slots + SLAB_RECORDS - 1) // SLAB_RECORDS):
        free(pool.records[slab * SLAB_RECORDS])
    free(pool.records)


cdef public void* pool_take_unzeroed(Pool* pool) noexcept nogil:
    cdef uint32_t slot
    if pool.free_slot != 0:
        slot = pool.free_slot - 1
        pool.free_slot = record_at(pool, slot).next_free
    else:
        if pool.slots > SLOT_MASK or (pool.slots % SLAB_RECORDS == 0 and not add_slab(pool)):
            return NULL
        slot = pool.slots
        pool.slots += 1
    cdef Record* record = record_at(pool, slot)
    pool.stamp += 1
    if pool.stamp << SLOT_BITS == 0:
        pool.stamp += 1
    record.id = pool.stamp << SLOT_BITS | slot
    pool.used += 1
    return record


cdef public void* pool_take(Pool* pool) noexcept nogil:
    cdef uint64_t* record = <uint64_t*>pool_take_unzeroed(pool)
    if record != NULL:
        memset(record + 1, 0, pool.record_bytes - sizeof(uint64_t))
    return record


cdef public void pool_give(Pool* pool, void* record) noexcept nogil:
    cdef Record* freed = <Record*>record
    check(freed.id != 0 and pool.used != 0, "a record is freed only once")
    freed.next_free = pool.free_slot
    pool.free_slot = (freed.id & SLOT_MASK) + 1
    freed.id = 0
    pool.used -= 1


cdef public void* pool_at(const Pool* pool, uint32_t slot) noexcept nogil:
    cdef Record* record = record_at(pool, slot)
    return record if record.id != 0 else NULL


cdef public void* pool_find(const Pool* pool, uint64_t record_id) noexcept nogil:
    cdef uint32_t slot = record_id & SLOT_MASK
    if record_id == 0 or slot >= pool.slots or record_at(pool, slot).id != record_id:
        return NULL
    return record_at(pool, slot)
