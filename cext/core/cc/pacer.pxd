# Pacing chunks at the port's rate, once there is an estimate of that.
#
# Each packet books the time that the link needs for it, and a chunk is handed to the wire a short
# lead before that time. So ACKs and small messages do not wait behind much data in the NIC, and
# delay is measured from when a chunk really left, which for a pipe no NIC reports.
#
# The estimate may be wrong. A chunk that takes less than its booked time shows that it is too low,
# and the pace quickens. If it is too high, the TX queue and the window become the limits.

from libc.stdint cimport int64_t, uint32_t

from cext.core.cc.window cimport Window
from cext.core.context cimport Core

cdef enum:
    EPOCH_BITS = 44         # five hours

cdef struct Pacer:
    const Core* core
    int64_t epoch_ns        # kept recent, since a double cannot hold months of nanoseconds
    double free_ns          # after the epoch, when the link will have carried all booked packets
    double port_byte_ns     # by the first estimate; 0 if there is none, and then nothing waits
    double byte_ns          # by the present estimate
    int64_t lead_ns         # how long before free_ns the next chunk may be handed over
    uint32_t control_bytes  # booked since the last chunk
    bint limited            # a chunk has been waiting for the pacer

cdef extern void pacer_init(Pacer* pacer, const Core* core, double bits_per_ns) noexcept nogil
# Whether a waiting chunk may go now.
cdef extern bint pacer_admits(Pacer* pacer) noexcept nogil
# Books the link for a chunk to the window's peer, and returns when its last byte will leave.
# `alone` says that no other peer has chunks waiting.
cdef extern int64_t pacer_book_chunk(
    Pacer* pacer, const Window* window, uint32_t length, uint32_t credits, bint alone,
) noexcept nogil


cdef inline int64_t pacer_now(const Pacer* pacer) noexcept nogil:
    return pacer.core.now_ns - pacer.epoch_ns


cdef inline void pacer_book_control(Pacer* pacer, uint32_t length) noexcept nogil:
    # A control packet never waits, but the next chunk does, for up to one chunk's time. Without
    # that bound, control packets that outran too low an estimate would keep every chunk back.
    if pacer.control_bytes >= pacer.core.config.packet_bytes:
        return
    length += pacer.core.tuning.pacer.packet_overhead_bytes
    pacer.control_bytes += length
    if not pacer.limited:   # otherwise pacer_admits has yet to see how late this pass has come
        pacer.free_ns = max(pacer.free_ns, <double>pacer_now(pacer))
    pacer.free_ns += pacer.byte_ns * length


cdef inline void pacer_on_transit(Pacer* pacer, uint32_t length, int64_t took_ns) noexcept nogil:
    # The link carried so many bytes in at most `took_ns` from when the wire was given them.
    cdef double booked_ns = length * pacer.byte_ns
    if pacer.byte_ns < pacer.port_byte_ns * (1 - 2 * pacer.core.tuning.pacer.quicken_gain):
        booked_ns *= pacer.core.tuning.pacer.refuted_factor     # only a queue will stop it now
    if took_ns < booked_ns:
        pacer.byte_ns = max(
            pacer.byte_ns * (1 - pacer.core.tuning.pacer.quicken_gain),
            pacer.port_byte_ns * pacer.core.tuning.pacer.quickest_share)
    else:
        pacer.byte_ns = min(
            pacer.byte_ns * (1 + pacer.core.tuning.pacer.relax_gain), pacer.port_byte_ns)


cdef inline bint pacer_is_full(const Pacer* pacer) noexcept nogil:
    return pacer.free_ns > pacer_now(pacer) + pacer.lead_ns


cdef inline bint pacer_holds_back(Pacer* pacer) noexcept nogil:
    # Whether a waiting chunk must wait on.
    if not pacer_is_full(pacer):
        return False
    pacer.limited = True
    return True


cdef inline bint pacer_is_low(const Pacer* pacer, uint32_t chunk_bytes) noexcept nogil:
    return pacer.free_ns <= pacer_now(pacer) + (
        pacer.core.tuning.pacer.low_chunks * chunk_bytes * pacer.byte_ns)


cdef inline int64_t pacer_deadline(const Pacer* pacer) noexcept nogil:
    # When a full pacer admits the next chunk.
    return pacer.epoch_ns + <int64_t>pacer.free_ns + 1 - pacer.lead_ns


cdef inline void pacer_on_idle(Pacer* pacer) noexcept nogil:
    # No chunk is waiting, so if the link now goes idle, that is no reason for a longer lead.
    pacer.limited = False
