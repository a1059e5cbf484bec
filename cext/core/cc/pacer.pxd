# Pacing chunks by the clock, on a link of known rate. tx_queue.pxd does the job on other links.
#
# Each chunk books the time that the link needs for it, and is handed to the wire a short lead
# before that time. So ACKs and small messages do not wait behind much data in the NIC, and delay is
# measured from when a chunk really left. A NIC would report that a PCIe round trip late, and for a
# pipe not at all.

from libc.stdint cimport int64_t, uint32_t

from cext.core.cc.window cimport Window
from cext.core.context cimport Core

cdef enum:
    EPOCH_BITS = 44         # five hours

cdef struct Pacer:
    const Core* core
    int64_t epoch_ns        # kept recent, since a double cannot hold months of nanoseconds
    double free_ns          # after the epoch, when the link will have carried all booked chunks
    int64_t lead_ns         # how long before then the next chunk may be handed over
    int64_t least_lead_ns
    bint limited            # a chunk has been waiting for the pacer

cdef extern void pacer_init(Pacer* pacer, const Core* core) noexcept nogil
# Lengthens the lead to suit a peer's idle round trip.
cdef extern void pacer_on_baseline(
    Pacer* pacer, int64_t base_rtt_ns, double link_gap_ns) noexcept nogil
# Whether a waiting chunk may go now.
cdef extern bint pacer_admits(Pacer* pacer) noexcept nogil
# Books the link for a chunk to the window's peer, and returns when the chunk will leave. `alone`
# says that no other peer has chunks waiting.
cdef extern int64_t pacer_book(
    Pacer* pacer, const Window* window, uint32_t length, bint alone) noexcept nogil


cdef inline int64_t pacer_now(const Pacer* pacer) noexcept nogil:
    return pacer.core.now_ns - pacer.epoch_ns


cdef inline bint pacer_is_full(const Pacer* pacer) noexcept nogil:
    return pacer.free_ns > pacer_now(pacer) + pacer.lead_ns


cdef inline bint pacer_is_low(const Pacer* pacer, double link_gap_ns) noexcept nogil:
    return pacer.free_ns < pacer_now(pacer) + pacer.core.tuning.pacer.low_chunks * link_gap_ns


cdef inline int64_t pacer_deadline(const Pacer* pacer) noexcept nogil:
    # When a full pacer admits the next chunk.
    return pacer.epoch_ns + <int64_t>pacer.free_ns + 1 - pacer.lead_ns


cdef inline void pacer_on_idle(Pacer* pacer) noexcept nogil:
    # No chunk is waiting, so if the link now goes idle, that is no reason for a longer lead.
    pacer.limited = False
