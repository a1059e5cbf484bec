# Flows and listeners: opening, and ending from either side.
#
# A receiver that ends a flow first lists the buffers it will not fill. The sender then knows the
# fate of every message, even if it never sees their acknowledgements.

from libc.stdint cimport uint32_t, uint64_t

from cext.base.fault cimport Fault
from cext.core.packet cimport Close, Open
from cext.core.state cimport Core, Flow, Peer

# Ends the flow at this end only, and finishes its requests.
cdef extern void flow_end(Core* core, Flow* flow, const Fault* fault) noexcept nogil
# Ends it at both ends, as cancelled by this one. `why` continues "the flow to PEER was".
cdef extern void flow_cancel(Core* core, Flow* flow, const char* why) noexcept nogil
# Ends it at both ends with E_DEVICE. `why` continues "peer NAME (seen from NAME)".
cdef extern void flow_fail(Core* core, Flow* flow, const char* why) noexcept nogil
# Moves a connecting flow, which belongs to no peer, to a new session.
cdef extern void flow_reopen(Core* core, Flow* flow, Peer* peer) noexcept nogil
cdef extern void flow_free_indexes(Flow* flow) noexcept nogil
cdef extern void flow_free_if_unused(Core* core, Flow* flow) noexcept nogil

cdef extern void flow_on_open(
    Core* core, Peer* peer, uint64_t remote_id, const Open* opening) noexcept nogil
cdef extern void flow_on_accept(
    Core* core, Peer* peer, uint64_t flow_id, uint64_t remote_id) noexcept nogil
cdef extern void flow_on_close(
    Core* core, Flow* flow, const Close* close, uint32_t text_bytes) noexcept nogil
