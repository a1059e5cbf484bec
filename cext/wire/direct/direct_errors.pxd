# Failed work requests. Most only cost their pipe. Those that would fail on any pipe are reported to
# the core as refusals, with a text that names the likely cause.

from cext.core.api cimport Core
from cext.wire.direct.direct_state cimport Direct, End, Send
from cext.wire.verbs.verbs cimport ibv_wc

cdef extern void errors_break_end(
    Direct* direct, Core* core, End* end, const char* cause) noexcept nogil
# `send` is NULL unless the work request was part of a chunk that this end sent.
cdef extern void errors_on_completion(
    Direct* direct, Core* core, End* end, const Send* send, const ibv_wc* completion) noexcept nogil
cdef extern void errors_on_post(
    Direct* direct, Core* core, const Send* send, int error) noexcept nogil
