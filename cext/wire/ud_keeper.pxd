# The `ud` wire's own thread, for whatever can block; ud_state.pxd says what it may touch.

from libc.stdint cimport uint32_t

from cext.core.fault cimport Fault
from cext.core.packet cimport Address
from cext.wire.ud_state cimport Chore, Route, Ud
from cext.wire.verbs cimport ibv_ah_attr

# `ud.keeper`'s descriptors start as -1. It must be stopped even after a failure.
cdef extern int keeper_start(Ud* ud, Fault* fault) noexcept nogil
# Waits for the chore in hand, and abandons the rest. It can be repeated.
cdef extern void keeper_stop(Ud* ud) noexcept nogil
cdef extern void keeper_ask(Ud* ud, Chore* chore, int rank) noexcept nogil
# The next finished chore, or NULL.
cdef extern Chore* keeper_collect(Ud* ud) noexcept nogil
# Makes `news_fd` unreadable until the next chore finishes. Collect afterwards.
cdef extern void keeper_rearm(Ud* ud) noexcept nogil

# For the keeper's own thread:

# Waits until the device has an event, at most this long, and handles all that it has.
cdef extern void keeper_await_event(Ud* ud, int milliseconds) noexcept nogil
cdef extern void keeper_address(
    const Ud* ud, const Address* address, int gid_index, int traffic_class, uint32_t label,
    ibv_ah_attr* attributes) noexcept nogil
cdef extern void route_destroy_handles(Ud* ud, Route* route) noexcept nogil
