# The control thread's side of RC QPs: every verbs call that creates, modifies or destroys one.
# direct_commands.pxd traces a command from the core to here and back.

from cext.wire.direct.direct_state cimport Direct, RcQp
from cext.wire.verbs.verbs cimport ibv_async_event

# Prepares the work item of a zeroed RcQp, so that submitting it carries out RcQp.command.
cdef extern void rc_qp_init(Direct* direct, RcQp* rc) noexcept nogil
# ControlThread.on_async_event, whose context is the Direct.
cdef extern void rc_qp_on_async_event(void* context, const ibv_async_event* event) noexcept nogil
# Destroys the verbs QP, if there is one, and returns whether it is gone. A failure ends the wire,
# since the QP can still reach memory. Other threads may call this once the control thread has
# stopped.
cdef extern bint rc_qp_destroy(Direct* direct, RcQp* rc) noexcept nogil
# Moves the QP to the error state, and returns whether it could. The same threads may call it.
cdef extern bint rc_qp_stop(Direct* direct, RcQp* rc) noexcept nogil
