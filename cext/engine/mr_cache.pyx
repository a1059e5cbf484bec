from libc.stdlib cimport calloc, free

from cext.base.check cimport check
from cext.base.fault cimport E_MEMORY, OK, Fault, fault_set
from cext.base.list cimport list_append, list_first, list_next, list_remove
from cext.core.api cimport Core
from cext.engine.engine cimport Engine, engine_lock, engine_unlock, engine_wait, engine_wake
from cext.engine.registry cimport engine_inherited

cdef extern from "<unistd.h>" nogil:
    int getpagesize()

cdef enum:
    FLUSH_TIMEOUT_MS = 5000     # a flush takes microseconds, so by then the NIC is stuck
    MILLISECOND_NS = 1000000


cdef public void widen_to_pages(MemoryRange* memory) noexcept nogil:
    cdef uint64_t mask = getpagesize() - 1
    cdef uint64_t before = <uint64_t>memory.address & mask
    memory.address -= before
    memory.length = (before + memory.length + mask) & ~mask
    memory.dmabuf_offset &= ~mask


cdef MrEntry* find(Engine* engine, const MemoryRange* memory, uint64_t identity) noexcept nogil:
    engine_lock(engine)
    cdef MrEntry* mr = <MrEntry*>list_first(&engine.mrs)
    while mr != NULL and not (
            mr.memory.address == memory.address and mr.memory.length == memory.length
            and mr.identity == identity and mr.memory.on_gpu == memory.on_gpu
            and mr.memory.read_only <= memory.read_only):
        mr = <MrEntry*>list_next(&mr.node)
    if mr != NULL:
        mr.references += 1
    engine_unlock(engine)
    return mr


cdef public int mr_acquire(
    Engine* engine, const MemoryRange* memory, uint64_t identity, MrEntry** out, Fault* fault,
) noexcept nogil:
    cdef MemoryRange pages = memory[0]
    widen_to_pages(&pages)
    out[0] = find(engine, &pages, identity) if identity != MR_UNSHARED else NULL
    if out[0] != NULL:
        return OK
    # Two threads may both get here, and then each has an MR of its own.
    cdef MrEntry* mr = <MrEntry*>calloc(1, sizeof(MrEntry))
    if mr == NULL:
        return fault_set(fault, E_MEMORY, "out of memory; raise this process's memory limit")
    if engine.wire.register_memory(engine.wire, &pages, &mr.registration, fault) != OK:
        free(mr)
        return fault.code
    mr.engine = engine
    mr.memory = pages
    mr.identity = identity
    mr.references = 1
    engine_lock(engine)
    list_append(&engine.mrs, &mr.node, mr)
    if pages.on_gpu:
        engine_wake(engine)     # so that the wire makes its QP for flushes before the first one
    engine_unlock(engine)
    out[0] = mr
    return OK


cdef public void mr_share(MrEntry* mr) noexcept nogil:
    engine_lock(mr.engine)
    mr.references += 1
    engine_unlock(mr.engine)


cdef bint is_flushed(Core* core, void* context) noexcept nogil:
    cdef const MrEntry* mr = <const MrEntry*>context
    return mr.engine.wire.flushed >= mr.flush_ticket or mr.engine.fault.code != OK


cdef public void mr_release(MrEntry* mr) noexcept nogil:
    if mr == NULL or engine_inherited(mr.engine):
        return
    cdef Engine* engine = mr.engine
    cdef Core* core = engine_lock(engine)
    cdef int waited_ms = 0
    check(mr.references > 0, "an MR is released once for each reference")
    mr.references -= 1
    cdef bint last = mr.references == 0
    if last:
        list_remove(&engine.mrs, &mr.node)
    # A flush that found its rkey gone would fail, and so would the flushes of other memory.
    while last and not is_flushed(core, mr) and waited_ms < FLUSH_TIMEOUT_MS:
        engine_wait(engine, is_flushed, mr, MILLISECOND_NS)
        waited_ms += 1
    engine_unlock(engine)
    if last:
        engine.wire.deregister_memory(engine.wire, &mr.registration)
        free(mr)


cdef public int mr_flush(
    MrEntry* mr, const char* address, uint64_t* ticket, Fault* fault,
) noexcept nogil:
    cdef Engine* engine = mr.engine
    if engine.fault.code != OK:
        fault[0] = engine.fault
        return fault.code
    if mr_room(mr, address) == 0:
        address = mr.memory.address
    if engine.wire.flush(engine.wire, address, &mr.registration, ticket, fault) != OK:
        return fault.code
    mr.flush_ticket = ticket[0]
    return OK
