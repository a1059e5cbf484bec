# Flushes. A NIC's writes to a GPU and its completions to the host take different ways through PCIe,
# so a chunk can be reported before the GPU sees it. A read of the GPU by the same NIC cannot pass
# those writes. It goes through a queue pair that is connected to itself.

from libc.stdint cimport uint32_t, uint64_t

from cext.base.fault cimport Fault
from cext.core.api cimport Core
from cext.wire.direct.direct_state cimport Direct
from cext.wire.interface cimport Wire
from cext.wire.verbs.verbs cimport ibv_wc

# Wire.flush
cdef extern int flush_start(
    Wire* wire, const char* address, uint32_t remote_key, uint64_t* ticket, Fault* fault,
) noexcept nogil
cdef extern void flush_complete(Direct* direct, Core* core, const ibv_wc* completion) noexcept nogil
# Takes the queue pair back from the keeper, once the old one's completions have been handled.
cdef extern void flush_settle(Direct* direct) noexcept nogil
# For each pass in which reads wait, or GPU memory has been registered: that makes the queue pair
# ahead of its first use. Fails if reads wait that never can finish.
cdef extern int flush_advance(Direct* direct, Core* core, Fault* fault) noexcept nogil
cdef extern void flush_free(Direct* direct) noexcept nogil
