# The `ud` wire's own thread, for whatever can block; ud_state.pxd says what it may touch.

from cext.base.fault cimport Fault
from cext.wire.ud.ud_state cimport Chore, Ud

# `ud.keeper`'s descriptors start as -1. It must be stopped even after a failure.
cdef extern int keeper_start(Ud* ud, Fault* fault) noexcept nogil
# Waits for the chores in hand, and abandons the rest. It can be repeated.
cdef extern void keeper_stop(Ud* ud) noexcept nogil
cdef extern void keeper_ask(Ud* ud, Chore* chore, int rank) noexcept nogil
# The next finished chore, or NULL.
cdef extern Chore* keeper_collect(Ud* ud) noexcept nogil
# Makes `news_fd` unreadable until the next chore finishes. Collect afterwards.
cdef extern void keeper_rearm(Ud* ud) noexcept nogil
