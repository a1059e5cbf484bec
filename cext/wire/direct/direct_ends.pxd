# The keeper's side of pipes: every call that makes, changes or destroys their queue pairs.

from cext.wire.direct.direct_state cimport Direct, End
from cext.wire.ud.ud_state cimport Chore, Ud
from cext.wire.verbs.verbs cimport ibv_async_event

# For Ud.do_pipe_chore and Ud.hear.
cdef extern void end_do_step(Ud* ud, Chore* chore) noexcept nogil
cdef extern void end_hear(Ud* ud, const ibv_async_event* event) noexcept nogil
# Destroys its queue pair, if it has one. A failure is the keeper's last, since the queue pair can
# still reach memory. Others may call this once the keeper has stopped.
cdef extern bint end_destroy(Direct* direct, End* end) noexcept nogil
