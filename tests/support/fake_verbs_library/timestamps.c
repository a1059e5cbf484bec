// The NIC's clock, and the extended verbs that give its timestamps, as mlx5's provider has them.

#include "state.h"

#define CURRENT(cq) (((struct cq *)(cq))->current)

static uint64_t clock_mask(const struct nic *nic) { return (1ULL << nic->clock_bits) - 1; }

uint64_t ticks_at(const struct nic *nic, int64_t time_ns) {
    __int128 run = (__int128)(time_ns - nic->clock_set_ns) * nic->clock_khz;
    run = run * (1000000 + nic->clock_ppm) / 1000000 / 1000000;
    return (nic->clock_ticks + run) & clock_mask(nic);
}

static int query_rt_values(struct ibv_context *context, struct ibv_values_ex *values) {
    struct nic *nic = NIC(context);
    if (!nic->clock_khz || nic->clock_hidden) return EOPNOTSUPP;
    if (values->comp_mask != IBV_VALUES_MASK_RAW_CLOCK) return EINVAL;
    values->raw_clock = (struct timespec){.tv_nsec = ticks_at(nic, clock_ns())};
    if (nic->clock_read_microseconds) usleep(nic->clock_read_microseconds);
    return nic->clock_reads++, 0;
}

static int query_device_ex(
    struct ibv_context *context, const struct ibv_query_device_ex_input *input,
    struct ibv_device_attr_ex *found, size_t size) {
    found->hca_core_clock = NIC(context)->clock_khz;
    found->completion_timestamp_mask = clock_mask(NIC(context));
    return ibv_query_device(context, &found->orig_attr);
}

// The context stays locked from a start that succeeds until the end.
static int next_poll(struct ibv_cq_ex *cq) {
    struct cqe *cqe = pop(&((struct cq *)cq)->cqes);
    if (!cqe) return ENOENT;
    if (CURRENT(cq)) free_cqe((struct context *)cq->context, CURRENT(cq));
    CURRENT(cq) = cqe;
    cq->wr_id = cqe->wc.wr_id, cq->status = cqe->wc.status;
    return 0;
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr) {
    struct context *c = (struct context *)cq->context;
    if (attr->comp_mask) return EINVAL;
    wait_out_pause((struct cq *)cq);
    pthread_mutex_lock(&c->lock);
    int error = next_poll(cq);
    if (error) pthread_mutex_unlock(&c->lock);
    return error;
}

static void end_poll(struct ibv_cq_ex *cq) {
    struct context *c = (struct context *)cq->context;
    require(CURRENT(cq), "a poll that did not start was ended");
    free_cqe(c, CURRENT(cq));
    CURRENT(cq) = NULL;
    pthread_mutex_unlock(&c->lock);
}

#define READER(name) \
    static uint32_t read_##name(struct ibv_cq_ex *cq) { return CURRENT(cq)->wc.name; }
READER(vendor_err) READER(wc_flags) READER(byte_len) READER(imm_data) READER(qp_num) READER(slid)
static uint64_t read_completion_ts(struct ibv_cq_ex *cq) { return CURRENT(cq)->ticks; }

// A field that was not asked for has no reader.
static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *a) {
    struct cq *made = (struct cq *)ibv_create_cq(context, a->cqe, NULL, a->channel, 0);
    if (!made) return NULL;
    struct ibv_cq_ex *cq = &made->extended;
    cq->start_poll = start_poll, cq->next_poll = next_poll, cq->end_poll = end_poll;
    cq->read_vendor_err = read_vendor_err, cq->read_wc_flags = read_wc_flags;
    if (a->wc_flags & IBV_WC_EX_WITH_BYTE_LEN) cq->read_byte_len = read_byte_len;
    if (a->wc_flags & IBV_WC_EX_WITH_IMM) cq->read_imm_data = read_imm_data;
    if (a->wc_flags & IBV_WC_EX_WITH_QP_NUM) cq->read_qp_num = read_qp_num;
    if (a->wc_flags & IBV_WC_EX_WITH_SLID) cq->read_slid = read_slid;
    made->timed = a->wc_flags & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
    if (made->timed) cq->read_completion_ts = read_completion_ts;
    return cq;
}

void offer_extended_verbs(struct verbs_context *table) {
    table->context.abi_compat = __VERBS_ABI_IS_EXTENDED;
    table->sz = sizeof *table;
    table->query_rt_values = query_rt_values;
    table->query_device_ex = query_device_ex;
    table->create_cq_ex = create_cq_ex;
}
