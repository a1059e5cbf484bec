# Acting on an ACK: sampling delay, freeing what arrived, and finding what was lost or has stalled.

from libc.stdint cimport int64_t

from cext.core.packet cimport Control
from cext.core.state cimport Peer, State

# True if anything new was acknowledged.
cdef extern bint receive_ack(
    State* state, Peer* peer, const Control* control, int64_t arrived_ns) noexcept nogil
