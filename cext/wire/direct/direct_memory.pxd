# Registering the caller's memory, and finding out which kinds a NIC can take. All may block.

from libc.stdint cimport uint32_t, uint64_t

from cext.base.fault cimport Fault
from cext.wire.direct.direct_state cimport Direct
from cext.wire.interface cimport Device, Registration, Span, Wire
from cext.wire.verbs.verbs_port cimport Port

# Sets the device's gpu_ fields.
cdef extern void memory_probe(const Port* port, Device* device) noexcept nogil
# The functions of a Wire.
cdef extern int memory_register(
    Wire* wire, const Span* span, Registration* registration, Fault* fault) noexcept nogil
cdef extern void memory_deregister(Wire* wire, Registration* registration) noexcept nogil
cdef extern void memory_deregister_all(Direct* direct) noexcept nogil
# Makes every key useless, for when a queue pair cannot be destroyed. Owners still deregister.
cdef extern void memory_revoke(Direct* direct) noexcept nogil
cdef extern bint memory_is_registered(
    Direct* direct, uint64_t address, uint32_t remote_key) noexcept nogil
