// A queue pair's sending side. RC goes back and resends after a NAK or a timeout.

#include <sys/prctl.h>

#include "state.h"

static void count_datagram(struct context *c, const struct qp *q, const struct wqe *wqe) {
    const struct ibv_global_route *grh = &AH(wqe->wr.wr.ud.ah)->av.given.grh;
    struct nic *nic = c->nic;
    uint32_t port = nic->port_by_label ? grh->flow_label : nic->port_by_qp ? q->qp.qp_num : 0;
    char thread[16];
    prctl(PR_GET_NAME, thread);
    nic->datagrams++;
    nic->inline_datagrams += (wqe->wr.send_flags & IBV_SEND_INLINE) != 0;
    nic->ecn_datagrams += (grh->traffic_class & 3) != 0;
    nic->background_datagrams += strcmp(thread, "uccl-py") == 0;
    nic->datagram_classes |= 1ULL << (grh->traffic_class >> 2);
    nic->datagram_paths |= 1ULL << (nic->port_by_label ? port : port + grh->sgid_index) % 64;
}

static bool copy_inline(struct context *c, const struct qp *q, struct wqe *wqe) {
    for (int i = 0, used = 0; i < wqe->wr.num_sge; used += wqe->sges[i++].length) {
        if (c->nic->refuse_inline || used + wqe->sges[i].length > q->cap.max_inline_data)
            return false;
        memcpy(wqe->copied + used, (void *)wqe->sges[i].addr, wqe->sges[i].length);
    }
    return true;
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr) {
    LOCKED(qp->context);
    struct qp *q = (struct qp *)qp;
    bool reliable = qp->qp_type == IBV_QPT_RC, chained = wr->next;
    c->nic->doorbells += reliable && wr->num_sge != 0;
    eventfd_write(c->doorbell, 1);
    for (; (*bad_wr = wr); wr = wr->next) {
        if (qp->state < IBV_QPS_RTS || wr->num_sge > q->cap.max_send_sge) return EINVAL;
        if (q->occupied == q->cap.max_send_wr) return ENOMEM;
        struct wqe *wqe = NEW(wqe);
        wqe->wr = *wr;
        wqe->chained = chained;
        for (int i = 0; i < wr->num_sge; i++) wqe->sges[i] = wr->sg_list[i];
        if (wr->send_flags & IBV_SEND_INLINE && !copy_inline(c, q, wqe))
            return free(wqe), EINVAL;
        if (reliable) {
            c->nic->requests += wr->num_sge != 0;
        } else {
            require(!AH(wr->wr.ud.ah)->destroyed, "a send uses a destroyed address handle");
            AH(wr->wr.ud.ah)->sends++;
            count_datagram(c, q, wqe);
        }
        wqe->psn = q->attributes.sq_psn++;
        q->occupied++;
        if (qp->state == IBV_QPS_ERR) complete_send(q, wqe, IBV_WC_WR_FLUSH_ERR);
        else push(&q->unsent, wqe);
    }
    return 0;
}

// Copies a work request's payload into the message, and returns the request's status so far.
static int gather(struct context *c, const struct wqe *wqe, struct message *m) {
    if (m->kind == REQUEST && wqe->chained && c->nic->refuse_chains) return IBV_WC_LOC_QP_OP_ERR;
    for (int i = 0; i < wqe->wr.num_sge && m->opcode != IBV_WR_RDMA_READ; i++) {
        const struct ibv_sge *sge = &wqe->sges[i];
        char *to = m->bytes + m->length;
        if ((m->length += sge->length) > (m->kind == DATAGRAM ? MTU : PAYLOAD_MAX))
            return IBV_WC_LOC_LEN_ERR;
        if (wqe->wr.send_flags & IBV_SEND_INLINE)
            memcpy(to, wqe->copied + (to - m->bytes), sge->length);
        else if (!dma(c, sge->lkey, sge->addr, to, sge->length, 0))
            return c->nic->access_errors++, IBV_WC_LOC_PROT_ERR;
    }
    return IBV_WC_SUCCESS;
}

static void fail_oldest(struct context *c, struct qp *q, int status) {
    complete_send(q, pop(q->unacknowledged.first ? &q->unacknowledged : &q->unsent), status);
    enter_error(c, q, 0);
}

static bool send_next(struct context *c, struct qp *q, struct message *m) {
    struct wqe *wqe = (struct wqe *)q->unsent.first;
    const struct ibv_send_wr *wr = &wqe->wr;
    bool reliable = q->qp.qp_type == IBV_QPT_RC;
    const struct av *av = reliable ? &q->av : &AH(wr->wr.ud.ah)->av;
    uint64_t source = av->given.grh.sgid_index - c->gid_index;
    bool cut_off = c->down || c->gid_index < 0 || source >= c->nic->gid_count;
    if (reliable ? cut_off : c->nic->held_datagrams) return false;
    *m = (struct message){
        .kind = reliable ? REQUEST : DATAGRAM, .opcode = wr->opcode,
        .to = reliable ? q->attributes.dest_qp_num : wr->wr.ud.remote_qpn,
        .psn = wqe->psn, .qkey = wr->wr.ud.remote_qkey,
        .key = wr->wr.rdma.rkey, .address = wr->wr.rdma.remote_addr,
        .immediate = wr->imm_data};
    int status = gather(c, wqe, m);
    // Completions keep their order, so the error waits for the requests before it.
    if (status != IBV_WC_SUCCESS && !q->unacknowledged.first) fail_oldest(c, q, status);
    if (status != IBV_WC_SUCCESS || (!cut_off && !emit(c, q, av, m))) return false;
    pop(&q->unsent);
    reliable ? push(&q->unacknowledged, wqe) : complete_send(q, wqe, IBV_WC_SUCCESS);
    return true;
}

static void go_back(struct qp *q) {
    while (q->unsent.first) push(&q->unacknowledged, pop(&q->unsent));
    q->unsent = q->unacknowledged;
    q->unacknowledged = (struct queue){};
    q->timeout_at = 0;
}

void send_all(struct context *c, struct qp *q, struct message *m) {
    if (!q->unsent.first && !q->unacknowledged.first) return;
    int64_t now = clock_ns();
    if (q->timeout_at && now >= q->timeout_at) {
        if (q->retries++ == q->attributes.retry_cnt) return fail_oldest(c, q, IBV_WC_RETRY_EXC_ERR);
        c->nic->timeouts++;
        go_back(q);
    }
    if (!q->timeout_at && q->attributes.timeout)
        q->timeout_at = now + (4096LL << q->attributes.timeout);
    while (now >= q->resume_at && q->unsent.first && send_next(c, q, m)) {}
}

// An ACK or NAK names a request, and acknowledges all before it.
void take_reply(struct context *c, struct qp *q, const struct message *m) {
    uint32_t next = m->psn + (m->kind == ACK && m->status == IBV_WC_SUCCESS);
    struct queue *oldest;
    while ((oldest = q->unacknowledged.first ? &q->unacknowledged : &q->unsent)->first
           && (int32_t)(((struct wqe *)oldest->first)->psn - next) < 0) {
        complete_send(q, pop(oldest), IBV_WC_SUCCESS);
        q->timeout_at = q->retries = q->rnr_retries = 0;
    }
    if (!oldest->first) return;
    if (m->status != IBV_WC_SUCCESS) return fail_oldest(c, q, m->status);
    if (m->kind == NAK_RNR) {
        if (q->attributes.rnr_retry != 7 && q->rnr_retries++ == q->attributes.rnr_retry)
            return fail_oldest(c, q, IBV_WC_RNR_RETRY_EXC_ERR);
        q->resume_at = clock_ns() + m->immediate;
    }
    if (m->kind != ACK) go_back(q);
}
