# The memory regions (MRs) of the caller's memory. Any thread may call these functions, and all of
# them may block.

from libc.stdint cimport uint32_t, uint64_t

from cext.base.fault cimport Fault
from cext.wire.direct.direct_state cimport Direct
from cext.wire.interface cimport Device, MemoryRange, Registration, Wire
from cext.wire.verbs.verbs_port cimport Port

# Finds out how the NIC can register GPU memory, and sets the device's gpu_ fields.
cdef extern void direct_detect_gpudirect(const Port* port, Device* device) noexcept nogil
# Wire.register_memory and Wire.deregister_memory
cdef extern int direct_register(
    Wire* wire, const MemoryRange* memory, Registration* registration, Fault* fault) noexcept nogil
cdef extern void direct_deregister(Wire* wire, Registration* registration) noexcept nogil
# Deregisters what the caller has left, as the wire closes.
cdef extern void direct_deregister_all(Direct* direct) noexcept nogil
# Makes every lkey and rkey invalid, which is the only way left to stop a QP that cannot be
# destroyed. The Registrations remain, and their owners still deregister them.
cdef extern void direct_revoke_mrs(Direct* direct) noexcept nogil
cdef extern bint direct_is_registered(
    Direct* direct, uint64_t address, uint32_t rkey) noexcept nogil
