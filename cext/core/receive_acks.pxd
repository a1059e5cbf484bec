# Acting on an ACK: sampling delay, freeing what arrived, and finding what was lost or has stalled.

from cext.core.state cimport *

# True if anything new was acknowledged.
cdef extern bint receive_ack(
    State* state, Route* route, const Control* control, int64_t arrived_ns) noexcept nogil
