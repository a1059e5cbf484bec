# Walking the core's pools by slot, without keeping callers out of the engine for long.

from libc.stdint cimport uint32_t
from libc.stdlib cimport realloc
from libc.string cimport memset

from cext.engine.engine cimport Engine, engine_lock, engine_unlock

cdef enum:
    # This many records are read in each hold of the engine's lock, in a few microseconds.
    PEERS_AT_ONCE = 8
    FLOWS_AT_ONCE = 128
    REQUESTS_AT_ONCE = 128


cdef inline void* grow_array(
    void* items, uint32_t* slots, uint32_t wanted, size_t size,
) noexcept nogil:
    # Returns the array, with zeros in any new slots. Without memory it stays as it was.
    cdef char* larger = <char*>realloc(items, wanted * size) if wanted > slots[0] else NULL
    if larger == NULL:
        return items
    memset(larger + slots[0] * size, 0, (wanted - slots[0]) * size)
    slots[0] = wanted
    return larger


cdef inline void yield_lock(Engine* engine, uint32_t done, uint32_t batch) noexcept nogil:
    if done % batch == 0:
        engine_unlock(engine)
        engine_lock(engine)
