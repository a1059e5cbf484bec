# The driver's side of the core's orders: it hands them to the keeper, and reports them done.

from libc.stdint cimport uint32_t

from cext.core.api cimport Core
from cext.wire.direct.direct_state cimport END_BUCKETS, Direct, End

# Returns how many.
cdef extern int orders_take(Direct* direct, Core* core) noexcept nogil
# Takes an end back from the keeper. Every completion from before its step ended must have been
# handled, since the end may be freed.
cdef extern void orders_settle(Direct* direct, Core* core, End* end) noexcept nogil
# Starts making the ends that were held back, as far as they may be now.
cdef extern void orders_release_deferred(Direct* direct, bint outgoing) noexcept nogil
# After the keeper has stopped. Nothing can reach the callers' memory afterwards.
cdef extern void orders_destroy_ends(Direct* direct) noexcept nogil


cdef inline End* receiving_end(const Direct* direct, uint32_t number) noexcept nogil:
    # The one with this queue pair, or NULL.
    cdef End* end = <End*>direct.buckets[number % END_BUCKETS]
    while end != NULL and end.local.number != number:
        end = end.same_bucket
    return end
