# The registration cache: memory that an engine's NIC can reach, shared by all who ask for it.
#
# A pin ends with its last reference, and serves only requests for exactly its pages. Every holder
# thus vouches for all of them, and none can be freed and mapped again under a pin still on offer.
# (If it served a part, the holder of that part would keep the rest on offer after it was freed.)
# Whoever keeps a pin beyond the life of its memory gives it an identity that later memory lacks.

from libc.stdint cimport uint64_t

from cext.base.fault cimport Fault
from cext.base.list cimport ListNode
from cext.core.api cimport Buffer
from cext.core.packet cimport MEMORY_DEVICE, MEMORY_REGISTERED
from cext.engine.engine cimport Engine
from cext.wire.interface cimport Registration, Span

cdef extern from *:
    # The identity of a pin that serves only its maker.
    const uint64_t MR_UNSHARED "UINT64_MAX"

cdef struct MrEntry:
    Engine* engine
    Span span                   # whole pages
    uint64_t identity
    Registration registration

    # Under the engine's lock
    int references
    uint64_t flush_ticket       # the latest; 0 if there was none
    ListNode link

# Extends a span to whole pages.
cdef extern void span_widen(Span* span) noexcept nogil

# Call these three with the engine unlocked, and release every pin before the engine.

# For an engine with engine_reaches_memory. It may block.
cdef extern int mr_acquire(
    Engine* engine, const Span* span, uint64_t identity, MrEntry** pin, Fault* fault) noexcept nogil
cdef extern void mr_share(MrEntry* pin) noexcept nogil
# Once none of the caller's requests uses the memory. It may block, and ignores NULL.
cdef extern void mr_release(MrEntry* pin) noexcept nogil

# With the engine locked: starts making what was received into the pin visible to its GPU. That is
# over once engine.wire.flushed reaches `ticket`, or never if engine.fault is set.
cdef extern int mr_flush(
    MrEntry* pin, const char* address, uint64_t* ticket, Fault* fault) noexcept nogil


cdef inline bint engine_reaches_memory(const Engine* engine) noexcept nogil:
    return engine.wire.register_memory != NULL


cdef inline uint64_t mr_room(const MrEntry* pin, const char* address) noexcept nogil:
    # The bytes from `address` to the pin's end; 0 if it lies outside.
    cdef uint64_t offset = <uint64_t>address - <uint64_t>pin.span.address
    return pin.span.length - offset if offset < pin.span.length else 0


cdef inline void mr_describe(const MrEntry* pin, Buffer* buffer) noexcept nogil:
    # Does nothing with NULL, which leaves the buffer plain.
    if pin != NULL:
        buffer.memory = MEMORY_DEVICE if pin.span.on_gpu else MEMORY_REGISTERED
        buffer.lkey = pin.registration.lkey
        buffer.rkey = pin.registration.rkey
