# Flows between ranks open on demand, in pairs. A rank that needs a peer connects to it, and the
# peer's engine connects back by itself, so neither waits for the other's program to reach any call.
#
# The core notices a dead peer only while it has a request with that peer. So the rank that connects
# first sends a ping: an empty message, which the peer receives only after it has connected back.

from cext.collective.comm_state cimport Comm
from cext.core.api cimport Core, Flow

cdef enum:
    # A flow's label is its sender's rank, perhaps with one of these bits.
    LABEL_PING = 1 << 30        # a ping follows
    LABEL_GOODBYE = 1 << 29     # the flow only says that its sender is leaving

# Starts to open the flow to a peer, unless there is one.
cdef extern bint comm_connect(Core* core, Comm* comm, int peer) noexcept nogil
# Posts the send or the receive of a ping, according to the direction of the flow.
cdef extern bint comm_post_ping(Core* core, Comm* comm, int peer, Flow* flow) noexcept nogil
