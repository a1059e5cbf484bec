// Making, changing and destroying queue pairs and shared receive queues.

#include <sys/prctl.h>

#include "state.h"

enum { ECE_VENDOR = 0x15b3, REQUEST_BYTES = 64 };

// These calls go to firmware, so they take their time. For RC, they belong on the control thread.
static void command(struct ibv_context *context, int type) {
    struct nic *nic = NIC(context);
    char name[16];
    prctl(PR_GET_NAME, name);
    nic->commands_by_callers +=
        type == IBV_QPT_RC && strcmp(name, "uccl-py-verbs") && strcmp(name, "uccl-py-resolve");
    if (nic->command_microseconds) usleep(nic->command_microseconds);
}

static void count_user(struct context *c, const struct ibv_qp *qp, int change) {
    c->users += change;
    c->nic->queues += change;
    ((struct cq *)qp->send_cq)->users += change;
    ((struct cq *)qp->recv_cq)->users += change;
    if (qp->srq) ((struct srq *)qp->srq)->users += change;
    if (qp->qp_type == IBV_QPT_RC
        && (c->nic->rc_qps += change) > c->nic->rc_qps_peak)
        c->nic->rc_qps_peak = c->nic->rc_qps;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
    command(pd->context, wanted->qp_type);
    LOCKED(pd->context);
    const struct ibv_qp_cap *cap = &wanted->cap;
    size_t pinned = REQUEST_BYTES * (2 * cap->max_send_wr + cap->max_recv_wr);
    uint32_t slot = 0;
    if (c->nic->removed) return fail_with(EIO);
    if (wanted->qp_type == IBV_QPT_RC && c->nic->create_error)
        return fail_with(c->nic->create_error);
    if (cap->max_inline_data > c->nic->max_inline || cap->max_send_sge > 2
        || cap->max_send_wr > c->nic->max_qp_wr || cap->max_recv_wr > c->nic->max_qp_wr)
        return fail_with(EINVAL);
    if (((struct cq *)wanted->send_cq)->timed && c->nic->real_time_only)
        return fail_with(EOPNOTSUPP);
    if (!c->running) start_nic(c);
    while (slot < SLOTS && c->qps[slot]) slot++;  // numbers are reused at once
    if (slot == SLOTS || !pin(pinned)) return fail_with(ENOMEM);
    if (slot >= c->qp_limit) c->qp_limit = slot + 1;
    struct qp *q = c->qps[slot] = NEW(qp);
    q->cap = *cap;
    q->pinned = pinned;
    q->ece = c->nic->ece_options;
    q->qp = (struct ibv_qp){
        .context = pd->context, .qp_context = wanted->qp_context, .send_cq = wanted->send_cq,
        .recv_cq = wanted->recv_cq, .srq = wanted->srq, .qp_num = c->id << SLOT_BITS | slot,
        .qp_type = wanted->qp_type};
    count_user(c, &q->qp, 1);
    return &q->qp;
}

static int required_mask(bool reliable, int state) {
    if (state == IBV_QPS_INIT)
        return IBV_QP_PKEY_INDEX | IBV_QP_PORT | (reliable ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY);
    if (state == IBV_QPS_RTR && reliable)
        return IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN
               | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    if (state == IBV_QPS_RTS)
        return IBV_QP_SQ_PSN | reliable * (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY
                                           | IBV_QP_MAX_QP_RD_ATOMIC);
    return 0;
}

static void apply(struct nic *nic, struct qp *q, const struct ibv_qp_attr *given, int attr_mask) {
    struct ibv_qp_attr *own = &q->attributes;
    if (attr_mask & IBV_QP_PKEY_INDEX) own->pkey_index = given->pkey_index;
    if (attr_mask & IBV_QP_QKEY) own->qkey = given->qkey;
    if (attr_mask & IBV_QP_ACCESS_FLAGS) own->qp_access_flags = given->qp_access_flags;
    if (attr_mask & IBV_QP_SQ_PSN) own->sq_psn = given->sq_psn;
    if (attr_mask & IBV_QP_TIMEOUT) {
        nic->timeout = own->timeout = given->timeout;
        nic->retry_count = own->retry_cnt = given->retry_cnt;
        own->rnr_retry = given->rnr_retry;
    }
    if (attr_mask & IBV_QP_AV) {
        own->dest_qp_num = given->dest_qp_num;
        own->rq_psn = given->rq_psn;
        own->min_rnr_timer = given->min_rnr_timer;
        nic->traffic_class = given->ah_attr.grh.traffic_class;
        nic->path_mtu = 128 << given->path_mtu;
        nic->ece = q->ece = q->ece_wanted & nic->ece_options;
    }
}

static void time_drain(struct context *c) {
    int64_t now = clock_ns();
    if (c->drained_at) c->nic->microseconds_between_drains = (now - c->drained_at) / 1000 + 1;
    c->drained_at = now;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *given, int attr_mask) {
    struct qp *q = (struct qp *)qp;
    struct av av;
    int state = given->qp_state;
    command(qp->context, qp->qp_type);
    int error = attr_mask & IBV_QP_AV ? resolve(NIC(qp->context), &given->ah_attr, &av) : 0;
    LOCKED(qp->context);
    if (error || c->nic->removed) return error ?: EIO;
    if (state == IBV_QPS_ERR && c->nic->destroy_error) return c->nic->destroy_error;
    if (attr_mask != (IBV_QP_STATE | required_mask(qp->qp_type == IBV_QPT_RC, state))
        || (state != IBV_QPS_RESET && state != IBV_QPS_ERR && state != qp->state + 1)
        || (attr_mask & IBV_QP_PKEY_INDEX && !pkey(c->nic, given->pkey_index)))
        return EINVAL;
    if (attr_mask & IBV_QP_AV) q->av = av;
    apply(c->nic, q, given, attr_mask);
    if (state == IBV_QPS_ERR) enter_error(c, q, 0), time_drain(c);
    if (state == IBV_QPS_RESET) discard_wqes(c, q);
    qp->state = state;
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    command(qp->context, qp->qp_type);
    LOCKED(qp->context);
    struct qp *q = (struct qp *)qp;
    if (c->nic->removed) return EIO;
    if (qp->qp_type == IBV_QPT_RC && c->nic->destroy_error) return c->nic->destroy_error;
    require(!q->events, "destroying a queue pair waits for its events to be acknowledged");
    discard_wqes(c, q);
    c->qps[qp->qp_num % SLOTS] = NULL;
    count_user(c, qp, -1);
    pin(-q->pinned);
    return free(qp), 0;
}

// As on mlx5, this gives what the NIC offers until the queue pair is connected, and then what it
// accepted of the options that were set.
int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece) {
    if (!NIC(qp->context)->ece_options) return errno = EOPNOTSUPP;
    *ece = (struct ibv_ece){.vendor_id = ECE_VENDOR, .options = ((struct qp *)qp)->ece};
    return 0;
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece) {
    if (!NIC(qp->context)->ece_options || !ece->vendor_id) return errno = EOPNOTSUPP;
    if (ece->vendor_id != ECE_VENDOR || ece->comp_mask) return errno = EINVAL;
    ((struct qp *)qp)->ece_wanted = ece->options;
    return 0;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *wanted) {
    LOCKED(pd->context);
    if (!c->nic->max_srq) return fail_with(EOPNOTSUPP);
    if (!pin(REQUEST_BYTES * wanted->attr.max_wr)) return fail_with(ENOMEM);
    struct srq *made = NEW(srq);
    *made = (struct srq){.srq.context = pd->context, .depth = wanted->attr.max_wr};
    c->users++, c->nic->queues++;
    return &made->srq;
}

int ibv_destroy_srq(struct ibv_srq *srq) {
    LOCKED(srq->context);
    struct srq *s = (struct srq *)srq;
    if (s->users) return EBUSY;
    pin(-REQUEST_BYTES * s->depth);
    c->users--, c->nic->queues--;
    c->nic->srq_wrs -= s->recv_wqes.length;
    return empty(&s->recv_wqes), free(srq), 0;
}
