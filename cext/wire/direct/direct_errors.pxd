# Failed WRs. Most only cost their pipe. Those that would fail on any pipe are also reported to the
# core as refusals, with a text that names the likely cause.

from cext.core.api cimport Core
from cext.wire.direct.direct_state cimport ChunkSlot, Direct, RcQp
from cext.wire.verbs.verbs cimport ibv_wc

# Tells the core that the QP's pipe is broken, unless it knows already.
cdef extern void direct_break_pipe(
    Direct* direct, Core* core, RcQp* rc, const char* cause) noexcept nogil
# Handles a failed completion. `slot` is the chunk that was being sent, or NULL for any other WR.
cdef extern void direct_on_wc_error(
    Direct* direct, Core* core, RcQp* rc, const ChunkSlot* slot, const ibv_wc* wc) noexcept nogil
# Handles the errno with which ibv_post_send rejected a chunk.
cdef extern void direct_on_post_error(
    Direct* direct, Core* core, const ChunkSlot* slot, int error) noexcept nogil
