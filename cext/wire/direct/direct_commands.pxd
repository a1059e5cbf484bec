# The data path's side of the core's QP commands (pipe_api.pxd). One command travels like this:
#
#  1. At the end of direct_transmit, direct_take_commands gets it from core_next_qp_command.
#  2. A QP_CREATE or QP_ACCEPT gets a new RcQp, which waits in Direct.deferred until the QPs that
#     were to be destroyed before it are gone.
#  3. The RcQp's work item goes to control_thread_submit (verbs/control_thread.pyx).
#  4. The control thread runs the item: run_command, in direct_rc_qp.pyx, makes the verbs calls. The
#     thread then wakes the data path through its eventfd. On RoCE a resolver thread runs QP_ACCEPT
#     and QP_CONNECT, which can wait a second for a dead link, so that no fence waits behind them.
#  5. The next direct_receive calls ud_poll, whose control_thread_poll completes the item. That
#     only moves it to Direct.finished (defer_until_cq_drained, in direct_state.pxd).
#  6. direct_receive drains the CQ, and then calls direct_on_command_done, which reports the result
#     with core_qp_command_done.
#
# A pipe takes three commands: QP_CREATE at the sender, QP_ACCEPT at the receiver, and QP_CONNECT at
# the sender. Between them, the two cores exchange the QPs' numbers in control frames. Destroying a
# receiving QP makes the trip from step 3 twice, first as QP_DRAIN.

from libc.stdint cimport uint32_t

from cext.core.api cimport Core
from cext.wire.direct.direct_state cimport QP_BUCKETS, Direct, RcQp

# Starts every command that the core has, and returns how many there were.
cdef extern int direct_take_commands(Direct* direct, Core* core) noexcept nogil
# Takes the result of a command. This may free the QP, so every completion from before the command
# ended must have been handled.
cdef extern void direct_on_command_done(Direct* direct, Core* core, RcQp* rc) noexcept nogil
# Submits the deferred QPs of one direction that need wait no longer.
cdef extern void direct_submit_deferred(Direct* direct, bint is_sender) noexcept nogil
# Stops the control thread, and then has the NIC acknowledge no more chunks. It blocks.
cdef extern void direct_stop_all_qps(Direct* direct) noexcept nogil
# Stops the control thread and destroys every RC QP. It blocks, and afterwards the NIC cannot reach
# the caller's memory.
cdef extern void direct_destroy_all_qps(Direct* direct) noexcept nogil


cdef inline RcQp* find_receiving_qp(const Direct* direct, uint32_t qp_num) noexcept nogil:
    cdef RcQp* rc = <RcQp*>direct.buckets[qp_num % QP_BUCKETS]
    while rc != NULL and rc.local.number != qp_num:
        rc = rc.next_in_bucket
    return rc
