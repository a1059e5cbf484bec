// A queue pair's sending side. RC goes back and resends after a NAK or a timeout.

#include <sys/prctl.h>

#include "state.h"

static void count_datagram(struct context *c, const struct qp *q, const struct work *work) {
    const struct ibv_global_route *grh = &HANDLE(work->request.wr.ud.ah)->route.given.grh;
    struct nic *nic = c->nic;
    uint32_t port = nic->port_by_label ? grh->flow_label : nic->port_by_qp ? q->qp.qp_num : 0;
    char thread[16];
    prctl(PR_GET_NAME, thread);
    nic->datagrams++;
    nic->inline_datagrams += (work->request.send_flags & IBV_SEND_INLINE) != 0;
    nic->ecn_datagrams += (grh->traffic_class & 3) != 0;
    nic->background_datagrams += strcmp(thread, "uccl-py") == 0;
    nic->datagram_classes |= 1ULL << (grh->traffic_class >> 2);
    nic->datagram_paths |= 1ULL << (nic->port_by_label ? port : port + grh->sgid_index) % 64;
}

static bool copy_inline(struct context *c, const struct qp *q, struct work *work) {
    for (int i = 0, used = 0; i < work->request.num_sge; used += work->pieces[i++].length) {
        if (c->nic->refuse_inline || used + work->pieces[i].length > q->cap.max_inline_data)
            return false;
        memcpy(work->copied + used, (void *)work->pieces[i].addr, work->pieces[i].length);
    }
    return true;
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused) {
    LOCKED(qp->context);
    struct qp *q = (struct qp *)qp;
    bool reliable = qp->qp_type == IBV_QPT_RC, chained = request->next;
    c->nic->doorbells += reliable && request->num_sge != 0;
    eventfd_write(c->doorbell, 1);
    for (; (*refused = request); request = request->next) {
        if (qp->state < IBV_QPS_RTS || request->num_sge > q->cap.max_send_sge) return EINVAL;
        if (q->occupied == q->cap.max_send_wr) return ENOMEM;
        struct work *work = NEW(work);
        work->request = *request;
        work->chained = chained;
        for (int i = 0; i < request->num_sge; i++) work->pieces[i] = request->sg_list[i];
        if (request->send_flags & IBV_SEND_INLINE && !copy_inline(c, q, work))
            return free(work), EINVAL;
        if (reliable) {
            c->nic->requests += request->num_sge != 0;
            c->nic->empty_writes += request->num_sge == 0;
        } else {
            require(!HANDLE(request->wr.ud.ah)->gone, "a send uses a destroyed address handle");
            HANDLE(request->wr.ud.ah)->sends++;
            count_datagram(c, q, work);
        }
        work->sequence = q->attributes.sq_psn++;
        q->occupied++;
        qp->state == IBV_QPS_ERR ? finish(q, work, IBV_WC_WR_FLUSH_ERR) : push(&q->unsent, work);
    }
    return 0;
}

// Returns the work request's status so far.
static int gather(struct context *c, const struct work *work, struct message *m) {
    if (m->kind == REQUEST && work->chained && c->nic->refuse_chains) return IBV_WC_LOC_QP_OP_ERR;
    for (int i = 0; i < work->request.num_sge && m->opcode != IBV_WR_RDMA_READ; i++) {
        const struct ibv_sge *piece = &work->pieces[i];
        char *to = m->bytes + m->length;
        if ((m->length += piece->length) > (m->kind == DATAGRAM ? MTU : PAYLOAD_MAX))
            return IBV_WC_LOC_LEN_ERR;
        if (work->request.send_flags & IBV_SEND_INLINE)
            memcpy(to, work->copied + (to - m->bytes), piece->length);
        else if (!dma(c, piece->lkey, piece->addr, to, piece->length, 0))
            return c->nic->access_errors++, IBV_WC_LOC_PROT_ERR;
    }
    return IBV_WC_SUCCESS;
}

static void fail_oldest(struct context *c, struct qp *q, int status) {
    finish(q, pop(q->unacknowledged.first ? &q->unacknowledged : &q->unsent), status);
    enter_error(c, q, 0);
}

static bool send_next(struct context *c, struct qp *q, struct message *m) {
    struct work *work = (struct work *)q->unsent.first;
    const struct ibv_send_wr *request = &work->request;
    bool reliable = q->qp.qp_type == IBV_QPT_RC;
    const struct route *route = reliable ? &q->route : &HANDLE(request->wr.ud.ah)->route;
    uint64_t source = route->given.grh.sgid_index - c->gid_index;
    bool cut_off = c->down || c->gid_index < 0 || source >= c->nic->gid_count;
    if (reliable ? cut_off : c->nic->held_datagrams) return false;
    *m = (struct message){
        .kind = reliable ? REQUEST : DATAGRAM, .opcode = request->opcode,
        .to = reliable ? q->attributes.dest_qp_num : request->wr.ud.remote_qpn,
        .sequence = work->sequence, .queue_key = request->wr.ud.remote_qkey,
        .key = request->wr.rdma.rkey, .address = request->wr.rdma.remote_addr,
        .immediate = request->imm_data};
    int status = gather(c, work, m);
    // Completions keep their order, so the error waits for the requests before it.
    if (status != IBV_WC_SUCCESS && !q->unacknowledged.first) fail_oldest(c, q, status);
    if (status != IBV_WC_SUCCESS || (!cut_off && !emit(c, q, route, m))) return false;
    pop(&q->unsent);
    reliable ? push(&q->unacknowledged, work) : finish(q, work, IBV_WC_SUCCESS);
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

// An answer names a request, and acknowledges all before it.
void take_answer(struct context *c, struct qp *q, const struct message *m) {
    uint32_t next = m->sequence + (m->kind == ACK && m->status == IBV_WC_SUCCESS);
    struct queue *oldest;
    while ((oldest = q->unacknowledged.first ? &q->unacknowledged : &q->unsent)->first
           && (int32_t)(((struct work *)oldest->first)->sequence - next) < 0) {
        finish(q, pop(oldest), IBV_WC_SUCCESS);
        q->timeout_at = q->retries = q->not_ready_retries = 0;
    }
    if (!oldest->first) return;
    if (m->status != IBV_WC_SUCCESS) return fail_oldest(c, q, m->status);
    if (m->kind == NAK_NOT_READY) {
        if (q->attributes.rnr_retry != 7 && q->not_ready_retries++ == q->attributes.rnr_retry)
            return fail_oldest(c, q, IBV_WC_RNR_RETRY_EXC_ERR);
        q->resume_at = clock_ns() + m->immediate;
    }
    if (m->kind != ACK) go_back(q);
}
