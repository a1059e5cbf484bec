# Acting on the frames of the control stream, each once and in order.

from cext.core.state cimport *

# Takes a segment that has not arrived before. False if it cannot, and must not be acknowledged.
cdef extern bint receive_segment(
    State* state, Route* route, uint32_t index, const char* segment, uint32_t length) noexcept nogil
