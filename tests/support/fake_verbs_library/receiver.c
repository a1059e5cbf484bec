// A queue pair's receiving side.

#include "state.h"

static int post_recv_wqes(struct queue *recv_wqes, int depth, struct ibv_recv_wr *wr) {
    for (; wr; wr = wr->next) {
        if (recv_wqes->length == depth) return ENOMEM;
        struct recv_wqe *recv_wqe = NEW(recv_wqe);
        recv_wqe->id = wr->wr_id;
        recv_wqe->sge = wr->sg_list[0];
        push(recv_wqes, recv_wqe);
    }
    return 0;
}

int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr) {
    LOCKED(qp->context);
    struct qp *q = (struct qp *)qp;
    if (qp->state == IBV_QPS_RESET || qp->srq) return EINVAL;
    int error = post_recv_wqes(&q->recv_wqes, q->cap.max_recv_wr, wr);
    if (qp->state == IBV_QPS_ERR) enter_error(c, q, 0);
    return error;
}

int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr) {
    LOCKED(srq->context);
    struct srq *s = (struct srq *)srq;
    int before = s->recv_wqes.length, error = post_recv_wqes(&s->recv_wqes, s->depth, wr);
    c->nic->srq_wrs += s->recv_wqes.length - before;
    return error;
}

static void write_grh(const struct nic *nic, const struct message *m, char *header) {
    if (nic->infiniband || nic->ipv6) {
        header[0] = 0x60;
        memcpy(header + 8, m->source.raw, 16);
    } else {
        header[20] = 0x45;
        memcpy(header + 32, m->source.raw + 12, 4);
    }
}

// Returns whether the message fitted, and could be stored.
static bool scatter(struct context *c, struct qp *q, struct recv_wqe *recv_wqe, struct message *m) {
    struct ibv_wc wc = {.wr_id = recv_wqe->id, .opcode = IBV_WC_RECV, .imm_data = m->immediate};
    struct ibv_sge sge = recv_wqe->sge;
    char header[GRH] = {};
    size_t skip = m->kind == DATAGRAM ? GRH : 0;
    free(recv_wqe);
    wc.byte_len = skip + m->length;
    wc.slid = m->source_lid;
    wc.wc_flags = m->opcode == IBV_WR_SEND ? 0 : IBV_WC_WITH_IMM;
    if (skip && m->av.given.is_global)
        wc.wc_flags |= IBV_WC_GRH, write_grh(c->nic, m, header);
    if (wc.byte_len > sge.length)
        wc.status = IBV_WC_LOC_LEN_ERR;
    else if (!dma(c, sge.lkey, sge.addr, header, skip, IBV_ACCESS_LOCAL_WRITE)
             || !dma(c, sge.lkey, sge.addr + skip, m->bytes, m->length, IBV_ACCESS_LOCAL_WRITE))
        wc.status = IBV_WC_LOC_PROT_ERR;
    complete(q, q->qp.recv_cq, wc);
    return wc.status == IBV_WC_SUCCESS;
}

void take_datagram(struct context *c, struct qp *q, struct message *m) {
    if (!c->down && c->gid_index >= 0 && m->qkey == q->attributes.qkey && q->recv_wqes.first
        && !scatter(c, q, pop(&q->recv_wqes), m))
        enter_error(c, q, 0);
}

static void reply(struct qp *q, int kind, uint32_t psn, int status) {
    struct message *m = NEW(message);
    *m = (struct message){
        .kind = kind, .status = status, .to = q->attributes.dest_qp_num, .psn = psn};
    // Each two steps of this timer double it, and 12 is 0.64 ms.
    m->immediate = 10000 << q->attributes.min_rnr_timer / 2;
    push(&q->replies, m);
    q->nak_sent = kind != ACK;
}

static bool access_memory(struct context *c, struct qp *q, struct message *m, size_t length) {
    bool reads = m->opcode == IBV_WR_RDMA_READ;
    int access = reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    char byte;
    return q->attributes.qp_access_flags & access
           && dma(c, m->key, m->address, reads ? &byte : m->bytes, reads ?: length, access);
}

// Carries out the request that comes next in sequence. Returns false if only its first packet is
// taken.
static bool execute(struct context *c, struct qp *q, struct message *m) {
    struct queue *recv_wqes = q->qp.srq ? &((struct srq *)q->qp.srq)->recv_wqes : &q->recv_wqes;
    bool stops = m->length > MTU && c->nic->held_tails;
    int status = IBV_WC_SUCCESS;
    if (m->opcode == IBV_WR_RDMA_WRITE || m->opcode == IBV_WR_RDMA_READ) {
        if (!access_memory(c, q, m, stops ? MTU : m->length))
            status = IBV_WC_REM_ACCESS_ERR, c->nic->access_errors++;
        else if (stops)
            return false;
        c->nic->reads += m->opcode == IBV_WR_RDMA_READ;
        c->nic->writes += m->length != 0;
    } else {
        if (!q->filling && (q->filling = pop(recv_wqes)))
            c->nic->srq_wrs -= q->qp.srq != NULL;
        if (!q->filling) return c->nic->rnr_naks++, reply(q, NAK_RNR, m->psn, 0), true;
        if (stops) return false;
        if (!scatter(c, q, q->filling, m)) status = IBV_WC_REM_OP_ERR;
        q->filling = NULL;
    }
    reply(q, ACK, q->attributes.rq_psn++, status);
    // A queue pair that is connected to itself fails when it gets that reply.
    if (status != IBV_WC_SUCCESS && m->from != m->to)
        enter_error(
            c, q, status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_FATAL);
    return true;
}

static bool serve_next(struct context *c, struct qp *q) {
    struct message *m = (struct message *)q->arrived.first;
    int32_t ahead = m->psn - q->attributes.rq_psn;
    if (c->down || c->nic->held_spines >> (m->av.given.grh.flow_label % SPINES) & 1)
        return false;
    if (q->qp.state == IBV_QPS_RTR && !q->established)
        q->established = true, raise_event(c, IBV_EVENT_COMM_EST, q->qp.qp_num);
    if (ahead == 0 && !execute(c, q, m)) return false;
    if (ahead < 0) reply(q, ACK, q->attributes.rq_psn - 1, IBV_WC_SUCCESS);
    if (ahead > 0 && !q->nak_sent) reply(q, NAK_SEQUENCE, q->attributes.rq_psn, IBV_WC_SUCCESS);
    free(pop(&q->arrived));
    return true;
}

void serve_all(struct context *c, struct qp *q) {
    while (q->arrived.first && serve_next(c, q)) {}
    while (q->replies.first && emit(c, q, &q->av, (void *)q->replies.first))
        free(pop(&q->replies));
}
