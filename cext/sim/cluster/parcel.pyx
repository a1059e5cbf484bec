from libc.stdlib cimport free
from posix.stdlib cimport posix_memalign

cdef enum:
    SLAB_PARCELS = 256


cdef public bint depot_restock(Depot* depot, uint32_t units) noexcept nogil:
    # A slab's first unit points to the slab before.
    cdef void* slab = NULL
    cdef Parcel* parcel
    cdef uint32_t i
    if posix_memalign(&slab, PARCEL_UNIT_BYTES, (1 + SLAB_PARCELS * units) * PARCEL_UNIT_BYTES):
        return False
    (<void**>slab)[0] = depot.slabs
    depot.slabs = slab
    for i in range(SLAB_PARCELS):
        parcel = <Parcel*>(<char*>slab + (1 + i * units) * PARCEL_UNIT_BYTES)
        parcel.units = units
        depot_give(depot, parcel)
    return True


cdef public void depot_destroy(Depot* depot) noexcept nogil:
    cdef void* slab
    while depot.slabs != NULL:
        slab = depot.slabs
        depot.slabs = (<void**>slab)[0]
        free(slab)
