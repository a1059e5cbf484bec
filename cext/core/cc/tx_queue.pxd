# The limit on chunks that the wire has taken and the link has not yet carried. It covers
# datagrams, whose departures a wire reports, and needs no estimate of the link's rate.
#
# As with Linux's byte queue limits, the queue is kept just long enough to cover the wire's reaction
# time. So ACKs and small messages do not wait behind data. The wire reports each departure, by
# ticket, so that delay is measured from when a chunk really left.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.base.check cimport check
from cext.core.context cimport NEVER, Core
from cext.core.tuning cimport TxQueueTuning

cdef enum:
    TX_QUEUE_MAX = 1024

cdef struct Queued:
    uint64_t sent           # id of the chunk's Sent record
    uint64_t number         # of the packet
    bint departed
    int64_t queued_ns

cdef struct TxQueue:
    const Core* core
    uint32_t first          # the oldest ticket that has not departed
    uint32_t next           # the next ticket
    uint32_t waiting        # chunks that have not departed
    double limit
    bint limited            # a chunk has been waiting for room
    Queued ring[TX_QUEUE_MAX]


cdef inline void tx_queue_init(TxQueue* queue, const Core* core, double bits_per_ns) noexcept nogil:
    queue.core = core
    queue.first = queue.next = core.config.origin
    queue.limit = min(core.tuning.tx_queue.max_chunks, max(
        core.tuning.tx_queue.min_chunks,
        core.config.refill_ns * bits_per_ns / 8 / core.config.packet_bytes))


cdef inline bint tx_queue_is_full(const TxQueue* queue) noexcept nogil:
    return queue.waiting >= <uint32_t>queue.limit


cdef inline bint tx_queue_is_low(const TxQueue* queue) noexcept nogil:
    return queue.waiting < queue.core.tuning.tx_queue.low_chunks


cdef inline bint tx_queue_admits(TxQueue* queue) noexcept nogil:
    queue.limited = tx_queue_is_full(queue)
    return not queue.limited


cdef inline Queued* tx_queue_oldest(TxQueue* queue) noexcept nogil:
    return &queue.ring[queue.first % TX_QUEUE_MAX]


cdef inline uint32_t tx_queue_add(TxQueue* queue, uint64_t sent, uint64_t number) noexcept nogil:
    # Returns the chunk's ticket.
    check(queue.next - queue.first < TX_QUEUE_MAX, "the ring of tickets has room")
    queue.ring[queue.next % TX_QUEUE_MAX] = Queued(sent, number, False, queue.core.now_ns)
    queue.waiting += 1
    queue.next += 1
    return queue.next - 1


cdef inline Queued* tx_queue_find(TxQueue* queue, uint32_t ticket) noexcept nogil:
    # NULL unless the ticket is still waiting. Any value is safe.
    cdef Queued* queued = &queue.ring[ticket % TX_QUEUE_MAX]
    cdef bint issued = <uint32_t>(ticket - queue.first) < <uint32_t>(queue.next - queue.first)
    return queued if issued and not queued.departed else NULL


cdef inline void tx_queue_adapt(TxQueue* queue, int64_t waited_ns, int64_t late_ns) noexcept nogil:
    # Shortens the queue if a chunk waited longer than the wire and a late host need to react.
    # Otherwise it lengthens a queue that has been the limit.
    cdef const TxQueueTuning* tuning = &queue.core.tuning.tx_queue
    if waited_ns > queue.core.config.refill_ns + tuning.latenesses * late_ns:
        queue.limit = max(queue.limit - tuning.step_chunks, tuning.min_chunks)
    elif queue.limited:
        queue.limit = min(queue.limit + tuning.step_chunks, tuning.max_chunks)


cdef inline void tx_queue_remove(TxQueue* queue, Queued* queued) noexcept nogil:
    check(queue.waiting != 0 and not queued.departed, "a chunk departs only once")
    queued.departed = True
    queue.waiting -= 1
    while queue.first != queue.next and tx_queue_oldest(queue).departed:
        queue.first += 1


cdef inline int64_t tx_queue_deadline(const TxQueue* queue) noexcept nogil:
    # When the oldest ticket is to be written off, or NEVER.
    if queue.waiting == 0:
        return NEVER
    return (
        queue.ring[queue.first % TX_QUEUE_MAX].queued_ns + queue.core.tuning.tx_queue.write_off_ns)
