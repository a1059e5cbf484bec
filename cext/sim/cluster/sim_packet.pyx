from libc.stdlib cimport free
from posix.stdlib cimport posix_memalign

cdef enum:
    SLAB_PACKETS = 256


cdef public bint packet_pool_grow(PacketPool* pool, uint32_t units) noexcept nogil:
    # A slab's first unit points to the slab before.
    cdef void* slab = NULL
    cdef SimPacket* packet
    cdef uint32_t i
    if posix_memalign(&slab, PACKET_UNIT_BYTES, (1 + SLAB_PACKETS * units) * PACKET_UNIT_BYTES):
        return False
    (<void**>slab)[0] = pool.slabs
    pool.slabs = slab
    for i in range(SLAB_PACKETS):
        packet = <SimPacket*>(<char*>slab + (1 + i * units) * PACKET_UNIT_BYTES)
        packet.units = units
        packet_pool_give(pool, packet)
    return True


cdef public void packet_pool_destroy(PacketPool* pool) noexcept nogil:
    cdef void* slab
    while pool.slabs != NULL:
        slab = pool.slabs
        pool.slabs = (<void**>slab)[0]
        free(slab)
