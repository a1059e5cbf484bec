from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free

from cext.base.fault cimport E_MEMORY, OK, Fault, fault_set
from cext.base.list cimport list_append, list_first, list_next, list_remove
from cext.core.api cimport Core
from cext.engine.engine cimport Engine, engine_inherited, engine_lock, engine_unlock, engine_wait
from cext.wire.interface cimport Span

cdef extern from "<unistd.h>" nogil:
    int getpagesize()

cdef enum:
    FLUSH_PATIENCE_MS = 5000


cdef public void span_widen(Span* span) noexcept nogil:
    cdef uint64_t mask = getpagesize() - 1
    cdef uint64_t before = <uint64_t>span.address & mask
    span.address -= before
    span.length = (before + span.length + mask) & ~mask
    span.dmabuf_offset &= ~mask


cdef MrEntry* find(Engine* engine, const Span* span, uint64_t identity) noexcept nogil:
    engine_lock(engine)
    cdef MrEntry* pin = <MrEntry*>list_first(&engine.pins)
    while pin != NULL and not (
            pin.span.address == span.address and pin.span.length == span.length
            and pin.identity == identity and pin.span.on_gpu == span.on_gpu
            and pin.span.read_only <= span.read_only):
        pin = <MrEntry*>list_next(&pin.link)
    if pin != NULL:
        pin.references += 1
    engine_unlock(engine)
    return pin


cdef public int mr_acquire(
    Engine* engine, const Span* span, uint64_t identity, MrEntry** out, Fault* fault,
) noexcept nogil:
    cdef Span pages = span[0]
    span_widen(&pages)
    out[0] = find(engine, &pages, identity) if identity != MR_UNSHARED else NULL
    if out[0] != NULL:
        return OK
    # Two threads may both get here, and then each has a pin of its own.
    cdef MrEntry* pin = <MrEntry*>calloc(1, sizeof(MrEntry))
    if pin == NULL:
        return fault_set(fault, E_MEMORY, "out of memory; raise this process's memory limit")
    if engine.wire.register_memory(engine.wire, &pages, &pin.registration, fault) != OK:
        free(pin)
        return fault.code
    pin.engine = engine
    pin.span = pages
    pin.identity = identity
    pin.references = 1
    engine_lock(engine)
    list_append(&engine.pins, &pin.link, pin)
    engine_unlock(engine)
    out[0] = pin
    return OK


cdef public void mr_share(MrEntry* pin) noexcept nogil:
    engine_lock(pin.engine)
    pin.references += 1
    engine_unlock(pin.engine)


cdef bint is_flushed(Core* core, void* context) noexcept nogil:
    cdef const MrEntry* pin = <const MrEntry*>context
    return pin.engine.wire.flushed >= pin.flush_ticket or pin.engine.fault.code != OK


cdef public void mr_release(MrEntry* pin) noexcept nogil:
    if pin == NULL or engine_inherited(pin.engine):
        return
    cdef Engine* engine = pin.engine
    cdef Core* core = engine_lock(engine)
    cdef int waited_ms = 0
    pin.references -= 1
    cdef bint last = pin.references == 0
    if last:
        list_remove(&engine.pins, &pin.link)
    # A flush that found its key gone would fail, and with it those of other memory.
    while last and not is_flushed(core, pin) and waited_ms < FLUSH_PATIENCE_MS:
        engine_wait(engine, is_flushed, pin, 1000000)
        waited_ms += 1
    engine_unlock(engine)
    if last:
        engine.wire.deregister_memory(engine.wire, &pin.registration)
        free(pin)


cdef public int mr_flush(
    MrEntry* pin, const char* address, uint64_t* ticket, Fault* fault,
) noexcept nogil:
    cdef Engine* engine = pin.engine
    if engine.fault.code != OK:
        fault[0] = engine.fault
        return fault.code
    if mr_room(pin, address) == 0:
        address = pin.span.address
    if engine.wire.flush(engine.wire, address, pin.registration.rkey, ticket, fault) != OK:
        return fault.code
    pin.flush_ticket = ticket[0]
    return OK
