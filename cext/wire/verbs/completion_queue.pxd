# A completion queue (CQ) that says when each completion came.
#
# Where the NIC has timestamps, that is the true time. Elsewhere it is the time of reading, and the
# doubt says for how long nobody had been watching. A timestamp is believed only if it lies between
# the time when the CQ was last seen empty and now, so a wrong one cannot be far wrong.

from libc.stdint cimport int64_t

from cext.base.fault cimport Fault
from cext.core.api cimport Core
from cext.wire.interface cimport Wire
from cext.wire.verbs.nic_clock cimport NicClock
from cext.wire.verbs.verbs cimport ibv_comp_channel, ibv_cq, ibv_cq_ex, ibv_wc
from cext.wire.verbs.verbs_port cimport Port

cdef enum:
    COMPLETIONS_MAX = 128       # taken in one call: the sends of one pass, and as many receives

cdef struct CompletionQueue:
    const Port* port
    ibv_cq* cq
    ibv_cq_ex* timed            # the same CQ if it has timestamps, and otherwise NULL
    NicClock* clock
    int depth

    int64_t empty_ns            # every completion from before this has been taken
    # A CQ that stays busy is never seen empty. But once `depth` completions have been taken since
    # lap_ns, none is left from before then.
    int64_t lap_ns
    int lap_taken

    int64_t disbelieved         # timestamps, since the last that was believed
    int64_t disbelieved_ns      # when the first of those was read
    bint warned

cdef struct Completions:
    int count
    ibv_wc wcs[COMPLETIONS_MAX]
    int64_t times_ns[COMPLETIONS_MAX]       # as Arrival.arrived_ns
    int64_t doubts_ns[COMPLETIONS_MAX]      # as Arrival.doubt_ns

# Creates a zeroed `queue`, with timestamps if the clock is in use and the driver allows. May block.
cdef extern int cq_create(
    CompletionQueue* queue, const Port* port, NicClock* clock, ibv_comp_channel* channel, int depth,
    Fault* fault) noexcept nogil
# Leaves `queue` zeroed, and does nothing to one that is.
cdef extern void cq_destroy(CompletionQueue* queue) noexcept nogil
# Takes up to `count_max` completions, and advances the core's time if there are any. Returns how
# many, or -1 with `fault` set. Fewer than `count_max` means that the CQ was left empty.
cdef extern int cq_poll(
    CompletionQueue* queue, const Wire* wire, Core* core, int count_max, Completions* found,
    Fault* fault) noexcept nogil


cdef inline const char* cq_describe(const CompletionQueue* queue) noexcept nogil:
    # For the wire's description in the log.
    if queue.timed != NULL:
        return "NIC timestamps"
    return "no NIC timestamps"
