# The receiver's message queues: posting buffers, and placing what arrives in them.
#
# Callers pass each chunk on once only, so counting bytes tells when a buffer is whole. A chunk
# finds its buffer by id, and the id dies with the request: nothing can land after completion.

from libc.stdint cimport uint8_t, uint32_t, uint64_t

from cext.core.packet cimport Data, Eager, Oversize
from cext.core.state cimport Core, Flow, Peer

# `payload` is NULL if the wire has placed it.
cdef extern void receiving_on_chunk(
    Core* core, Peer* peer, const Data* data, uint8_t flags, const char* payload, uint32_t length,
) noexcept nogil
cdef extern void receiving_on_eager(
    Core* core, Flow* flow, const Eager* eager, uint32_t length) noexcept nogil
cdef extern void receiving_on_oversize(
    Core* core, Flow* flow, const Oversize* oversize) noexcept nogil
cdef extern void receiving_on_withdrawn(Core* core, Flow* flow, uint64_t buffer) noexcept nogil
cdef extern void receiving_end(Core* core, Flow* flow) noexcept nogil
