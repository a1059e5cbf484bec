# Everything the `direct` wire remembers, beyond what ud_state.pxd has. The driver and the keeper
# are as described there. While it runs, only the keeper makes, changes or destroys a queue pair.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.base.fault cimport Fault
from cext.base.list cimport List, ListNode
from cext.base.threads cimport pthread_mutex_t
from cext.core.packet cimport Address, QpInfo
from cext.wire.ud.ud_state cimport Chore, Ud
from cext.wire.verbs.verbs cimport ibv_cq, ibv_mr, ibv_qp, ibv_send_wr, ibv_sge, ibv_srq

cdef enum:
    HEADROOM = 128          # a slot's header ends here, so that its payload is aligned
    END_BUCKETS = 1024
    FLUSH_DEPTH = 128       # reads posted at once
    PROBES_MAX = 64         # empty writes posted at once
    SLOTS_MAX = 1024
    POLL_BATCH = 64

cdef enum:
    # The low bits of a work request's id. The rest is a Send's address, an End's for a probe, or
    # names a receive slot.
    WORK_SEND = 0
    WORK_RECEIVE = 1
    WORK_FLUSH = 2
    WORK_PROBE = 3
    WORK_BITS = 2
    WORK_MASK = 3

cdef enum Step:
    STEP_OPEN
    STEP_JOIN
    STEP_CONNECT
    STEP_STOP               # a receiving end's first step in closing
    STEP_DESTROY
    STEP_LOOP               # make the flusher afresh
    STEP_RENEW              # make the shared receive queue afresh

cdef struct End:
    # One end of a pipe.
    Chore chore             # between chores, its link is in direct.deferred, or in no list
    Step step
    uint64_t pipe
    bint outgoing
    int rank                # of the chores that make it

    # The keeper's while the chore is pending
    Address address
    QpInfo local
    QpInfo remote
    uint32_t label
    ibv_qp* queue_pair
    uint32_t inline_bytes
    int error               # errno of the last step, or 0
    const char* action      # that failed

    # The keeper's
    bint stopped            # it will take no more receive slots
    bint failed             # the NIC has stopped it, and some then never say the above

    # The driver's
    ListNode member             # in direct.ends
    End* same_bucket        # receiving ends, by queue pair number
    uint64_t closes_ahead   # in its direction, when it was ordered
    bint broken
    Send* oldest            # the chunks that the NIC has not finished with
    Send* newest
    ibv_send_wr* first      # staged, and not yet posted
    End* next_staged
    ListNode unprobed           # in direct.unprobed
    int64_t probe_ns        # when its newest chunk is overdue
    bint probing            # an empty write is posted

cdef struct Send:
    # A chunk on its way out.
    ibv_send_wr write
    ibv_sge write_piece
    ibv_send_wr send
    ibv_sge send_pieces[2]
    char* slot
    uint8_t memory          # the kinds at either end, for errors
    uint8_t remote_memory
    End* end
    Send* next              # of its end, or of the free ones

cdef struct Read:
    # A flush that has not finished.
    ListNode link
    uint64_t address
    uint32_t key

cdef struct Flusher:
    End end                 # connected to itself
    int64_t wanted          # atomic: GPU memory has been registered
    bint busy               # the keeper has it, or has only just finished
    bint ready
    int failures            # in a row, while the port was up
    Fault fault             # the latest of those
    int64_t stranded_ns     # since when reads have waited for the port; or 0
    List reads
    Read* unposted          # the first such
    uint32_t posted
    List spare
    uint64_t asked

cdef struct Receives:
    # The shared receive queue. The counts start again with each new one.
    ibv_srq* queue          # the keeper's while it has `renewal`
    End renewal             # only its chore and step are used
    bint may_leak
    bint renewing           # no receiving end may be made
    uint32_t users          # receiving ends that have been asked for, and not yet closed
    uint64_t posted
    uint64_t reached        # the furthest place in that order that has completed
    uint64_t completed
    uint64_t closes
    uint64_t latest_closes  # since the last completion

cdef struct Direct:
    Ud ud

    # Fixed once open
    ibv_cq* completions     # of all the ends
    ibv_mr* region
    char* memory            # send slots, then receive slots, then a line that flushes read into
    uint32_t chunk_bytes
    uint32_t slots          # of each kind
    int ack_timeout
    int retry_count
    bint use_ece
    int relaxed_access      # added to every registration

    # The keeper's
    bint stops_are_silent   # the driver has let a wait for IBV_EVENT_QP_LAST_WQE_REACHED time out
    int64_t next_warning_ns

    # Any thread's, under the lock
    pthread_mutex_t registry_lock
    List registrations

    # The driver's
    bint dead
    int64_t moves           # of the GID, as last seen
    List ends
    End* buckets[END_BUCKETS]
    uint64_t closes_ordered[2]      # incoming, outgoing
    uint64_t closes_done[2]
    List deferred[2]        # ends that may be made only once earlier ones have closed
    Send* sends
    Send* free_sends        # a stack, so that few slots are warm
    End* staged
    List unprobed           # sending ends with a chunk posted since they were last probed
    int64_t probe_ns        # none is due before this
    uint32_t probes
    Receives receives
    Flusher flusher


cdef inline size_t slot_bytes(const Direct* direct) noexcept nogil:
    return HEADROOM + direct.chunk_bytes


cdef inline char* flush_target(const Direct* direct) noexcept nogil:
    return direct.memory + 2 * direct.slots * slot_bytes(direct)


cdef inline size_t slot_memory_bytes(const Direct* direct) noexcept nogil:
    return 2 * direct.slots * slot_bytes(direct) + HEADROOM


cdef inline int completions_max(const Direct* direct) noexcept nogil:
    # When a pipe fails, each of a chunk's two work requests completes.
    return 3 * direct.slots + FLUSH_DEPTH + PROBES_MAX
