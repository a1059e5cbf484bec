# The cache of memory regions (MRs): memory that an engine's NICs can reach, shared by all who ask.
#
# An MR ends with its last reference, and serves only requests for exactly its pages. Every holder
# thus keeps all of those pages alive, so none can be freed and mapped again while the MR is cached.
# (If an MR served a part, the holder of that part would keep the rest cached after it was freed.)
# Whoever keeps an MR beyond the life of its memory gives it an identity that later memory lacks.

from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from cext.base.fault cimport Fault
from cext.base.list cimport ListNode
from cext.core.api cimport Buffer
from cext.core.packet cimport MEMORY_DEVICE, MEMORY_REGISTERED
from cext.engine.engine cimport Engine
from cext.wire.interface cimport MemoryRange, Registration

cdef extern from *:
    # The identity of an MR that is never shared through the cache.
    const uint64_t MR_UNSHARED "UINT64_MAX"

cdef struct MrEntry:
    Engine* engine
    MemoryRange memory                   # whole pages
    uint64_t identity
    Registration registration

    # Under the engine's lock
    int references
    uint64_t flush_ticket       # of the latest mr_flush; 0 if there was none
    ListNode node

# Extends a memory to whole pages.
cdef extern void widen_to_pages(MemoryRange* memory) noexcept nogil

# Call these three with the engine unlocked, and release every MR before the engine.

# Finds or registers an MR for the memory, which may block. engine_reaches_memory must be true.
cdef extern int mr_acquire(
    Engine* engine, const MemoryRange* memory, uint64_t identity, MrEntry** mr, Fault* fault,
) noexcept nogil
# Adds a reference.
cdef extern void mr_share(MrEntry* mr) noexcept nogil
# Drops a reference, once none of the caller's requests uses the memory. It may block, and it
# ignores NULL.
cdef extern void mr_release(MrEntry* mr) noexcept nogil

# Starts making what was received into the MR visible to its GPU. That is over once
# engine.wire.flushed reaches `ticket`, or never if engine.fault is set. The engine must be locked.
cdef extern int mr_flush(
    MrEntry* mr, const char* address, uint64_t* ticket, Fault* fault) noexcept nogil


cdef inline bint engine_reaches_memory(const Engine* engine) noexcept nogil:
    return engine.wire.register_memory != NULL


cdef inline uint64_t mr_room(const MrEntry* mr, const char* address) noexcept nogil:
    # The bytes from `address` to the MR's end; 0 if it lies outside.
    cdef uint64_t offset = <uint64_t>address - <uint64_t>mr.memory.address
    return mr.memory.length - offset if offset < mr.memory.length else 0


cdef inline void mr_describe(const MrEntry* mr, Buffer* buffer) noexcept nogil:
    # Gives a buffer the MR's keys. With NULL, the buffer stays plain memory.
    if mr != NULL:
        buffer.memory = MEMORY_DEVICE if mr.memory.on_gpu else MEMORY_REGISTERED
        memcpy(buffer.lkeys, mr.registration.lkeys, sizeof(buffer.lkeys))
        memcpy(buffer.rkeys, mr.registration.rkeys, sizeof(buffer.rkeys))
