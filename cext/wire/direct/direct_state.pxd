# The state of the `direct` wire. control_thread.pxd says how the data path shares it with that
# thread. While the control thread runs, only it and its resolvers make verbs calls on an RC QP.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.base.check cimport check
from cext.base.fault cimport OK, Fault
from cext.base.list cimport List, ListNode, list_append
from cext.base.threads cimport pthread_mutex_t
from cext.core.api cimport Core
from cext.core.packet cimport Address, QpInfo
from cext.wire.profiles cimport DIRECT_PIPES_TOTAL
from cext.wire.ud.ud_state cimport Ud
from cext.wire.verbs.completion_queue cimport CompletionQueue
from cext.wire.verbs.control_thread cimport WorkItem
from cext.wire.verbs.verbs cimport ibv_mr, ibv_qp, ibv_send_wr, ibv_sge, ibv_srq

cdef enum:
    HEADROOM = 128              # bytes; a slot's header ends here, so that its payload is aligned
    QP_BUCKETS = DIRECT_PIPES_TOTAL     # of the hash table; one for each pipe, by default
    FLUSH_DEPTH = 128           # RDMA reads posted at once; further flushes wait in a list
    EMPTY_WRITES_MAX = 64       # posted at once, which bounds their room in the CQ
    POLL_BATCH = 64             # completions taken in one call, as many as a pass can send

cdef enum:
    # The low bits of a wr_id say what kind of WR it is, and what the other bits hold.
    WR_CHUNK = 0                # the address of a ChunkSlot
    WR_RECV = 1                 # what direct_srq.pyx describes
    WR_FLUSH = 2                # nothing
    WR_EMPTY_WRITE = 3          # the address of an RcQp
    WR_KIND_BITS = 2
    WR_KIND_MASK = 3

cdef enum:
    # The wire's own commands, beside the core's QP_CREATE, QP_ACCEPT, QP_CONNECT and QP_DESTROY.
    QP_DRAIN = -1               # move a receiving QP to the error state, ahead of its QP_DESTROY
    QP_LOOPBACK = -2            # create the flusher's QP afresh, connected to itself
    QP_DISCARD = -3             # destroy a QP that the core does not know of

cdef struct RcQp:
    # One end of a pipe, or the flusher's QP.
    WorkItem work               # carries out `command`; Direct.deferred also uses its node
    int command
    uint64_t pipe
    bint is_sender
    bint is_first               # of its route's pipes, so that traffic waits for it

    # The control thread's while `work` is pending
    Address address             # the peer's
    QpInfo local
    QpInfo remote
    uint32_t flow_label
    int gid_index               # of this port's address, when the command started
    ibv_qp* qp
    uint32_t inline_bytes
    int error                   # the errno of the last command, or 0
    const char* failed_action   # completes "cannot ...", if there is an error

    # The control thread's
    bint last_wqe_reached       # it will take no more slots from the SRQ
    bint failed                 # the NIC put it in the error state, and may never report a last WQE

    # The data path's
    ListNode node               # in Direct.qps
    RcQp* next_in_bucket
    uint64_t destroys_ahead     # Direct.destroys_started for its direction, when it was asked for
    bint broken                 # nothing more is posted to it, and its errors are not reported
    ChunkSlot* oldest           # the list of chunks that the NIC has not finished with
    ChunkSlot* newest
    uint32_t landed             # chunks that have left that list, unknown to the core as yet
    ListNode landed_node        # in Direct.landed
    ibv_send_wr* first_staged   # the chain of WRs that have yet to be posted
    RcQp* next_staged
    ListNode unprompted         # in Direct.unprompted
    int64_t prompt_ns           # when its newest chunk is overdue
    bint prompting              # an empty write is posted

cdef struct ChunkSlot:
    # A send buffer, and the WRs of the chunk that is using it.
    ibv_send_wr write_wr
    ibv_sge write_sge
    ibv_send_wr send_wr
    ibv_sge send_sges[2]
    char* buffer
    uint8_t memory              # the MEMORY_ kinds at the two ends, for the text of an error
    uint8_t remote_memory
    RcQp* rc
    ChunkSlot* next             # in its QP's list, or in Direct.free_slots

cdef struct Flush:
    ListNode node
    uint64_t address
    uint32_t rkey

cdef struct Flusher:
    RcQp rc
    int64_t wanted              # atomic: GPU memory has been registered, so flushes will come
    bint busy                   # a command has been submitted, and its result not yet taken
    bint has_qp                 # as of the last result
    bint ready                  # the QP works, as far as is known
    int failures                # in a row, not counting those during an outage
    Fault fault                 # the latest failure
    int64_t outage_since_ns     # since when an outage has held flushes up, or 0
    List flushes                # those that have not finished, oldest first
    Flush* first_unposted
    uint32_t inflight           # reads that are posted
    List spare                  # records to use again
    uint64_t last_ticket

cdef struct Srq:
    WorkItem renewal            # replaces `srq`, which is the control thread's meanwhile
    ibv_srq* srq
    bint may_leak               # the driver may lose the slot that a destroyed QP was filling
    bint renewing               # no receiving QP may be created
    uint32_t users              # receiving QPs that have been submitted, and not yet destroyed

    # These counts start again with each new SRQ. WRs are numbered from 1 as they are posted.
    uint64_t posted
    uint64_t completed
    uint64_t highest_completed  # the highest number of any WR that has completed
    uint64_t destroys           # of receiving QPs
    uint64_t recent_destroys    # those since the last completion

cdef struct Direct:
    Ud ud

    # Fixed once the wire is open
    ibv_mr* mr
    char* memory                # send buffers, receive buffers, and a line that flushes read into
    uint32_t chunk_bytes        # the largest payload
    uint32_t copy_bytes         # the largest that a slot holds
    uint32_t send_slots
    uint32_t recv_slots
    int ack_timeout
    int retry_count
    bint use_ece
    int relaxed_access          # an access flag for the caller's MRs, or 0

    # The control thread's
    bint last_wqe_is_missing    # a wait for IBV_EVENT_QP_LAST_WQE_REACHED has timed out
    int64_t next_warning_ns

    # Any thread's, under the lock
    pthread_mutex_t mrs_lock
    List mrs                    # the caller's registered memory

    # The data path's
    CompletionQueue cq          # for all the RC QPs
    bint dead
    int64_t address_moves       # ControlThread.address_moves, as last seen
    List finished               # work items that wait for the CQ to be drained
    List qps
    RcQp* buckets[QP_BUCKETS]   # the receiving QPs, by their numbers
    # These three are indexed by RcQp.is_sender.
    uint64_t destroys_started[2]
    uint64_t destroys_done[2]
    List deferred[2]            # QPs that may be created only once earlier ones are destroyed
    ChunkSlot* slots            # for sending
    ChunkSlot* free_slots       # a stack, so that the same few buffers stay in cache
    RcQp* staged                # the list of QPs that have WRs to post
    List landed                 # sending QPs whose RcQp.landed is not 0
    List unprompted             # sending QPs that have posted a chunk since their last empty write
    int64_t prompt_ns           # no empty write is due before this
    uint32_t empty_writes       # those that are posted
    Srq srq
    Flusher flusher


cdef inline size_t slot_bytes(const Direct* direct) noexcept nogil:
    return HEADROOM + direct.copy_bytes


cdef inline size_t all_slots_bytes(const Direct* direct) noexcept nogil:
    return (direct.send_slots + direct.recv_slots) * slot_bytes(direct)


cdef inline int cq_depth(const Direct* direct) noexcept nogil:
    # A receive slot gives one completion. When a pipe fails, each of a chunk's two WRs gives one.
    # Every WR needs a slot or a bounded count, so the number of QPs does not matter.
    return direct.recv_slots + 2 * direct.send_slots + FLUSH_DEPTH + EMPTY_WRITES_MAX


cdef inline int defer_until_cq_drained(WorkItem* item, Core* core, Fault* fault) noexcept nogil:
    # This is WorkItem.complete for all of this wire's items. Taking an item's result can free or
    # reuse what earlier completions refer to, so direct_receive does that after it drains the CQ.
    list_append(&(<Direct*>item.context).finished, &item.node, item)
    return OK


cdef inline uint32_t chunks_before(const ChunkSlot* slot) noexcept nogil:
    # How many chunks on the same QP are older than this one, and still hold their slots.
    cdef const ChunkSlot* earlier = slot.rc.oldest
    cdef uint32_t count = 0
    while earlier != slot:
        check(earlier != NULL, "a posted chunk is in its QP's list")
        earlier = earlier.next
        count += 1
    return count
