# The state of the `ud` wire. control_thread.pxd says how the data path shares it with that thread.

from libc.stdint cimport int64_t, uint32_t

from cext.base.fault cimport Fault
from cext.core.packet cimport PATHS_MAX
from cext.wire.interface cimport Wire
from cext.wire.verbs.ah_cache cimport AhCache, AhSet
from cext.wire.verbs.completion_queue cimport CompletionQueue
from cext.wire.verbs.control_thread cimport ControlThread, WorkItem
from cext.wire.verbs.nic_clock cimport NicClock
from cext.wire.verbs.verbs cimport (
    ibv_comp_channel, ibv_mr, ibv_qp, ibv_recv_wr, ibv_send_wr, ibv_sge)
from cext.wire.verbs.verbs_port cimport Port

cdef enum:
    GRH_BYTES = 40              # the NIC puts the network header (GRH) before each datagram
    SEND_SLOT_BYTES = 4096      # the largest verbs MTU
    RECV_SLOT_BYTES = 4160      # the largest verbs MTU and a GRH, in whole cache lines
    SEND_SLOTS_MAX = 256        # datagrams that the NIC can have queued: 1 MiB
    RECV_SLOTS_MAX = 2048       # datagrams that can wait to be received, which bounds credit
    RECV_BATCH = 32             # receive WRs posted in one call, to save doorbells
    SENDS_PER_PASS = 64         # packets, so that transmitting does not hold up receiving for long

cdef struct UdQp:
    WorkItem restart            # while this is pending the QP is broken, and nothing is posted
    ibv_qp* qp
    uint32_t generation         # is in every wr_id, so that WRs from before an error are ignored
    ibv_send_wr* first_staged   # the chain of WRs that have yet to be posted
    ibv_send_wr* last_staged

cdef struct SendSlot:
    # A send buffer's WR, and what must be released when it completes.
    ibv_send_wr wr
    ibv_sge sge
    UdQp* qp                    # NULL while the slot is free
    AhSet* ah_set
    bint is_data
    uint32_t ticket             # for core_departed, if it is data

cdef struct Ud:
    Wire wire
    ControlThread control

    # Fixed once the wire is open. qps[0] receives everything, and the others only send. Path p is
    # sent by qps[first_send_qp + p % send_qps].
    Port port
    int qp_count
    int first_send_qp           # 1 if there are send-only QPs, and otherwise 0
    int send_qps
    bint grh_is_ipv4            # the NIC puts an IPv4 header in the place of the GRH
    ibv_comp_channel* channel
    ibv_mr* mr
    char* memory                # the send slots' buffers, and then the receive slots'
    uint32_t send_slots
    uint32_t recv_slots
    uint32_t mtu                # the bytes in the largest datagram
    uint32_t inline_bytes

    # The data path's
    CompletionQueue cq
    NicClock clock
    AhCache ah_cache
    UdQp qps[PATHS_MAX + 1]
    UdQp* staged[PATHS_MAX + 1]             # the QPs that have WRs to post
    int staged_count
    SendSlot slots[SEND_SLOTS_MAX]
    uint32_t free_slots[SEND_SLOTS_MAX]     # a stack, so that the same few buffers stay in cache
    uint32_t free_count
    ibv_recv_wr recv_wrs[RECV_BATCH]        # a chain that is posted whenever it is full
    ibv_sge recv_sges[RECV_BATCH]
    int recv_wr_count
    int64_t reported_outage     # ControlThread.outage, as the core was last told it
    int64_t next_warning_ns
    int refusals                # recent errors that restarting a QP is unlikely to mend
    int64_t refused_ns          # when the latest of those came
    Fault fault                 # set once the wire cannot go on
