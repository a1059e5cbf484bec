# Ending flows and dropping peers, which every mechanism has a part in.
#
# A receiver that ends a flow first lists the buffers that it will not fill. The sender then knows
# the fate of every message, even if it never sees their ACKs.

from cext.core.state cimport *

# Ends the flow at this end only, and finishes its requests.
cdef extern void flow_end_locally(State* state, Flow* flow, const Fault* fault) noexcept nogil
# Ends the flow at both ends, unless it has ended already.
cdef extern void flow_end(State* state, Flow* flow, const Fault* fault) noexcept nogil
# Ends the flow at both ends, with E_CANCELLED here. `why` continues "the flow to PEER was".
cdef extern void flow_cancel(State* state, Flow* flow, const char* why) noexcept nogil
# Makes the flow's chunks in flight lose their payload. They keep their sequence numbers.
cdef extern void flow_drop_payloads(State* state, SendFlow* flow) noexcept nogil

# Ends all the peer's flows with the fault, and frees it.
cdef extern void peer_drop(State* state, Peer* peer, const Fault* fault) noexcept nogil
# Drops a peer as failed, and tells it so. `why` continues a sentence that starts with its name.
cdef extern void peer_fail(State* state, Peer* peer, int code, const char* why) noexcept nogil
