# libibverbs, loaded at run time so that the engine also loads where it is absent. The header's
# inline functions call the provider through its own table, and need no symbol.

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from posix.time cimport timespec

from cext.base.clock cimport clock_ns
from cext.base.fault cimport Fault

cdef extern from "<infiniband/verbs.h>" nogil:
    enum:
        IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE
        IBV_EVENT_CQ_ERR, IBV_EVENT_DEVICE_FATAL, IBV_EVENT_GID_CHANGE, IBV_EVENT_PORT_ACTIVE
        IBV_EVENT_PORT_ERR, IBV_EVENT_QP_ACCESS_ERR, IBV_EVENT_QP_FATAL
        IBV_EVENT_QP_LAST_WQE_REACHED, IBV_EVENT_QP_REQ_ERR, IBV_EVENT_SRQ_ERR
        IBV_LINK_LAYER_ETHERNET, IBV_LINK_LAYER_INFINIBAND, IBV_PORT_ACTIVE, IBV_QPF_GRH_REQUIRED
        IBV_QPT_RC, IBV_QPT_UD, IBV_SEND_INLINE, IBV_SEND_SIGNALED, IBV_TRANSPORT_IB
        IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS
        IBV_QP_ACCESS_FLAGS, IBV_QP_AV, IBV_QP_DEST_QPN, IBV_QP_MAX_DEST_RD_ATOMIC
        IBV_QP_MAX_QP_RD_ATOMIC, IBV_QP_MIN_RNR_TIMER, IBV_QP_PATH_MTU, IBV_QP_PKEY_INDEX
        IBV_QP_PORT, IBV_QP_QKEY, IBV_QP_RETRY_CNT, IBV_QP_RNR_RETRY, IBV_QP_RQ_PSN, IBV_QP_SQ_PSN
        IBV_QP_STATE, IBV_QP_TIMEOUT
        IBV_WC_GRH, IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_QP_OP_ERR
        IBV_WC_REM_ACCESS_ERR, IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_OP_ERR, IBV_WC_SUCCESS
        IBV_WC_WITH_IMM
        IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_SEND, IBV_WR_SEND_WITH_IMM

    struct ibv_device:
        char name[64]
        int transport_type
    struct ibv_context:
        int async_fd
    struct ibv_device_attr:
        uint64_t sys_image_guid
        int max_qp
        int max_qp_wr
        int max_cqe
        int max_srq
        int max_srq_wr
        int max_qp_rd_atom
        int max_qp_init_rd_atom
        uint8_t phys_port_cnt
    struct ibv_port_attr:
        int state
        int active_mtu
        int gid_tbl_len
        uint16_t pkey_tbl_len
        uint16_t lid
        uint8_t link_layer
        uint8_t flags
    union ibv_gid:
        uint8_t raw[16]
    struct ibv_qp:
        void* qp_context
        uint32_t qp_num
    union ibv_event_element:
        ibv_qp* qp
        int port_num
    struct ibv_async_event:
        ibv_event_element element
        int event_type

    struct ibv_pd
    struct ibv_cq
    struct ibv_ah
    struct ibv_srq
    struct ibv_srq_init_attr:
        uint32_t max_wr "attr.max_wr"
        uint32_t max_sge "attr.max_sge"
    struct ibv_mr:
        uint32_t lkey
        uint32_t rkey
    struct ibv_comp_channel:
        int fd
    struct ibv_qp_cap:
        uint32_t max_send_wr
        uint32_t max_recv_wr
        uint32_t max_send_sge
        uint32_t max_recv_sge
        uint32_t max_inline_data
    struct ibv_qp_init_attr:
        void* qp_context
        ibv_cq* send_cq
        ibv_cq* recv_cq
        ibv_srq* srq
        ibv_qp_cap cap
        int qp_type
    struct ibv_global_route:
        ibv_gid dgid
        uint32_t flow_label
        uint8_t sgid_index
        uint8_t hop_limit
        uint8_t traffic_class
    struct ibv_ah_attr:
        ibv_global_route grh
        uint16_t dlid
        uint8_t sl
        uint8_t is_global
        uint8_t port_num
    struct ibv_qp_attr:
        int qp_state
        int path_mtu
        uint32_t qkey
        uint32_t rq_psn
        uint32_t sq_psn
        uint32_t dest_qp_num
        unsigned int qp_access_flags
        ibv_ah_attr ah_attr
        uint16_t pkey_index
        uint8_t max_rd_atomic
        uint8_t max_dest_rd_atomic
        uint8_t min_rnr_timer
        uint8_t port_num
        uint8_t timeout
        uint8_t retry_cnt
        uint8_t rnr_retry

    struct ibv_sge:
        uint64_t addr
        uint32_t length
        uint32_t lkey
    struct ibv_send_wr:
        uint64_t wr_id
        ibv_send_wr* next
        ibv_sge* sg_list
        int num_sge
        int opcode
        unsigned int send_flags
        uint32_t imm_data
        uint64_t remote_addr "wr.rdma.remote_addr"
        uint32_t rkey "wr.rdma.rkey"
        ibv_ah* ah "wr.ud.ah"
        uint32_t remote_qpn "wr.ud.remote_qpn"
        uint32_t remote_qkey "wr.ud.remote_qkey"
    struct ibv_recv_wr:
        uint64_t wr_id
        ibv_recv_wr* next
        ibv_sge* sg_list
        int num_sge
    struct ibv_wc:
        uint64_t wr_id
        int status
        uint32_t vendor_err
        uint32_t byte_len
        uint32_t imm_data
        uint32_t qp_num
        unsigned int wc_flags
        uint16_t slid

    int ibv_post_send(ibv_qp*, ibv_send_wr*, ibv_send_wr**)
    int ibv_post_recv(ibv_qp*, ibv_recv_wr*, ibv_recv_wr**)
    int ibv_post_srq_recv(ibv_srq*, ibv_recv_wr*, ibv_recv_wr**)
    int ibv_poll_cq(ibv_cq*, int, ibv_wc*)
    int ibv_req_notify_cq(ibv_cq*, int)

    # The extended verbs that give timestamps. With an older library or provider, they fail.
    enum:
        IBV_VALUES_MASK_RAW_CLOCK
        IBV_WC_EX_WITH_BYTE_LEN, IBV_WC_EX_WITH_COMPLETION_TIMESTAMP, IBV_WC_EX_WITH_IMM
        IBV_WC_EX_WITH_QP_NUM, IBV_WC_EX_WITH_SLID
    struct ibv_device_attr_ex:
        uint64_t completion_timestamp_mask
        uint64_t hca_core_clock
    struct verbs_context:
        int (*query_device_ex)(
            ibv_context*, const void*, ibv_device_attr_ex*, size_t) noexcept nogil
    struct ibv_values_ex:
        uint32_t comp_mask
        timespec raw_clock
    struct ibv_cq_init_attr_ex:
        uint32_t cqe
        ibv_comp_channel* channel
        uint64_t wc_flags
    struct ibv_poll_cq_attr:
        uint32_t comp_mask
    struct ibv_cq_ex:
        int status
        uint64_t wr_id

    verbs_context* verbs_get_ctx(ibv_context*)
    int ibv_query_rt_values_ex(ibv_context*, ibv_values_ex*)
    ibv_cq_ex* ibv_create_cq_ex(ibv_context*, ibv_cq_init_attr_ex*)
    ibv_cq* ibv_cq_ex_to_cq(ibv_cq_ex*)
    int ibv_start_poll(ibv_cq_ex*, ibv_poll_cq_attr*)
    int ibv_next_poll(ibv_cq_ex*)
    void ibv_end_poll(ibv_cq_ex*)
    uint32_t ibv_wc_read_vendor_err(ibv_cq_ex*)
    uint32_t ibv_wc_read_byte_len(ibv_cq_ex*)
    uint32_t ibv_wc_read_imm_data(ibv_cq_ex*)
    uint32_t ibv_wc_read_qp_num(ibv_cq_ex*)
    unsigned int ibv_wc_read_wc_flags(ibv_cq_ex*)
    uint32_t ibv_wc_read_slid(ibv_cq_ex*)
    uint64_t ibv_wc_read_completion_ts(ibv_cq_ex*)

cdef enum:
    # Older headers lack these two IBV_ constants.
    ACCESS_RELAXED_ORDERING = 1 << 20   # a driver that does not know this flag ignores it
    FORK_UNNEEDED = 2

cdef enum:
    STATUS_TEXT_BYTES = 80
    WARNING_INTERVAL_S = 10             # between lines about a fault that may repeat quickly

cdef struct Ece:
    # struct ibv_ece, which older headers lack
    uint32_t vendor_id
    uint32_t options
    uint32_t comp_mask

cdef struct Verbs:
    # The library's functions, without their prefix.
    int (*fork_init)() noexcept nogil
    ibv_device** (*get_device_list)(int*) noexcept nogil
    void (*free_device_list)(ibv_device**) noexcept nogil
    ibv_context* (*open_device)(ibv_device*) noexcept nogil
    int (*close_device)(ibv_context*) noexcept nogil
    int (*query_device)(ibv_context*, ibv_device_attr*) noexcept nogil
    # Fills only the fields up to `flags`.
    int (*query_port)(ibv_context*, uint8_t, ibv_port_attr*) noexcept nogil
    int (*query_gid)(ibv_context*, uint8_t, int, ibv_gid*) noexcept nogil
    int (*query_pkey)(ibv_context*, uint8_t, int, uint16_t*) noexcept nogil
    int (*get_async_event)(ibv_context*, ibv_async_event*) noexcept nogil
    void (*ack_async_event)(ibv_async_event*) noexcept nogil
    ibv_pd* (*alloc_pd)(ibv_context*) noexcept nogil
    int (*dealloc_pd)(ibv_pd*) noexcept nogil
    ibv_mr* (*reg_mr)(ibv_pd*, void*, size_t, int) noexcept nogil
    int (*dereg_mr)(ibv_mr*) noexcept nogil
    ibv_comp_channel* (*create_comp_channel)(ibv_context*) noexcept nogil
    int (*destroy_comp_channel)(ibv_comp_channel*) noexcept nogil
    ibv_cq* (*create_cq)(ibv_context*, int, void*, ibv_comp_channel*, int) noexcept nogil
    int (*destroy_cq)(ibv_cq*) noexcept nogil
    int (*get_cq_event)(ibv_comp_channel*, ibv_cq**, void**) noexcept nogil
    void (*ack_cq_events)(ibv_cq*, unsigned int) noexcept nogil
    ibv_qp* (*create_qp)(ibv_pd*, ibv_qp_init_attr*) noexcept nogil
    int (*modify_qp)(ibv_qp*, ibv_qp_attr*, int) noexcept nogil
    int (*destroy_qp)(ibv_qp*) noexcept nogil
    ibv_ah* (*create_ah)(ibv_pd*, ibv_ah_attr*) noexcept nogil
    int (*destroy_ah)(ibv_ah*) noexcept nogil
    ibv_srq* (*create_srq)(ibv_pd*, ibv_srq_init_attr*) noexcept nogil
    int (*destroy_srq)(ibv_srq*) noexcept nogil
    const char* (*wc_status_str)(int) noexcept nogil
    # Older libraries lack the rest, which are then NULL.
    int (*is_fork_initialized)() noexcept nogil
    int (*query_ece)(ibv_qp*, Ece*) noexcept nogil
    int (*set_ece)(ibv_qp*, Ece*) noexcept nogil
    ibv_mr* (*reg_mr_iova2)(ibv_pd*, void*, size_t, uint64_t, unsigned int) noexcept nogil
    ibv_mr* (*reg_dmabuf_mr)(ibv_pd*, uint64_t, size_t, uint64_t, int, int) noexcept nogil

# Loads the library for the life of the process. Returns NULL, with `fault` set, if it is missing.
cdef extern const Verbs* verbs_load(Fault* fault) noexcept nogil
# Describes a failed attempt to `action` on a device, blaming the memlock limit where it may be the
# cause. Returns the fault's code.
cdef extern int verbs_fault(
    Fault* fault, const char* device, const char* action, int error) noexcept nogil
# Describes a failed completion, in STATUS_TEXT_BYTES.
cdef extern void verbs_describe_wc(const Verbs* verbs, const ibv_wc* wc, char* text) noexcept nogil
# Advice for the user whose NIC cannot reach registered memory.
cdef extern const char* verbs_access_remedy(bint on_gpu) noexcept nogil
# Advice for the user whose NIC refuses work requests (WRs).
cdef extern const char* verbs_wr_remedy() noexcept nogil


cdef inline bint may_warn(int64_t* next_warning_ns) noexcept nogil:
    # Whether a fault that may repeat quickly is due a line in the log.
    cdef int64_t now_ns = clock_ns()
    if now_ns < next_warning_ns[0]:
        return False
    next_warning_ns[0] = now_ns + WARNING_INTERVAL_S * <int64_t>1000000000
    return True
