// Completion queues, and the device's events.

#include "state.h"

struct event { int type; uint32_t number; };

void raise_event(struct context *c, int type, uint32_t number) {
    (void)!write(c->event_writer, &(struct event){type, number}, sizeof(struct event));
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *found) {
    struct event event;
    while (read(context->async_fd, &event, sizeof event) > 0) {
        LOCKED(context);
        struct qp *q = qp_of(c, event.number);
        *found = (struct ibv_async_event){.event_type = event.type, .element.port_num = 1};
        if (!event.number) return 0;
        if (q) return q->events++, found->element.qp = &q->qp, 0;
    }
    return -1;
}

void ibv_ack_async_event(struct ibv_async_event *event) {
    if ((uintptr_t)event->element.qp == 1) return;  // the port's number
    LOCKED(event->element.qp->context);
    ((struct qp *)event->element.qp)->events--;
}

struct cqe *complete(struct qp *q, struct ibv_cq *target, struct ibv_wc wc) {
    struct cq *cq = (struct cq *)target;
    if (cq->cqes.length == target->cqe)
        raise_event((struct context *)target->context, IBV_EVENT_CQ_ERR, 0);
    struct cqe *cqe = NEW(cqe);
    cqe->wc = wc;
    cqe->wc.qp_num = q->qp.qp_num;
    cqe->wc.vendor_err = wc.status == IBV_WC_SUCCESS ? 0 : VENDOR_ERROR;
    struct nic *nic = NIC(target->context);
    int64_t now = clock_ns();
    cqe->ticks = ticks_at(nic, now) + nic->timestamp_error;
    nic->completed_ns = now, nic->completions++;
    push(&cq->cqes, cqe);
    if (cq->armed) (void)!write(((struct channel *)target->channel)->writer, &cq, sizeof cq);
    cq->armed = false;
    return cqe;
}

static struct ah *ah_of(const struct qp *q, const struct wqe *wqe) {
    return q->qp.qp_type == IBV_QPT_UD ? AH(wqe->wr.wr.ud.ah) : NULL;
}

void complete_send(struct qp *q, struct wqe *wqe, int status) {
    struct ah *ah = ah_of(q, wqe);
    q->unsignalled++;
    if (status != IBV_WC_SUCCESS || wqe->wr.send_flags & IBV_SEND_SIGNALED) {
        struct ibv_wc wc = {.wr_id = wqe->wr.wr_id, .status = status};
        struct cqe *cqe = complete(q, q->qp.send_cq, wc);
        cqe->room = q->unsignalled, cqe->ah = ah;
        q->unsignalled = 0;
    } else if (ah) {
        ah->sends--;
    }
    free(wqe);
}

static void flush_receive(struct context *c, struct qp *q, struct recv_wqe *recv_wqe) {
    struct ibv_wc wc = {.wr_id = recv_wqe->id, .status = IBV_WC_WR_FLUSH_ERR};
    if (!(q->qp.srq && c->nic->quiet_errors)) complete(q, q->qp.recv_cq, wc);
    free(recv_wqe);
}

void enter_error(struct context *c, struct qp *q, int event) {
    bool is_new = q->qp.state != IBV_QPS_ERR;
    q->qp.state = IBV_QPS_ERR;
    while (q->unacknowledged.first) complete_send(q, pop(&q->unacknowledged), IBV_WC_WR_FLUSH_ERR);
    while (q->unsent.first) complete_send(q, pop(&q->unsent), IBV_WC_WR_FLUSH_ERR);
    while (q->recv_wqes.first) flush_receive(c, q, pop(&q->recv_wqes));
    if (q->filling) flush_receive(c, q, q->filling);
    q->filling = NULL;
    empty(&q->arrived);
    if (is_new && event) raise_event(c, event, q->qp.qp_num);
    if (is_new && q->qp.srq && !(event && c->nic->quiet_errors) && !c->nic->no_last_wqe_event)
        raise_event(c, IBV_EVENT_QP_LAST_WQE_REACHED, q->qp.qp_num);
}

void free_cqe(struct context *c, struct cqe *cqe) {
    if (cqe->room) qp_of(c, cqe->wc.qp_num)->occupied -= cqe->room;
    if (cqe->ah) cqe->ah->sends--;
    free(cqe);
}

void discard_wqes(struct context *c, struct qp *q) {
    for (struct wqe *wqe; (wqe = pop(&q->unsent)); free(wqe))
        if (ah_of(q, wqe)) ah_of(q, wqe)->sends--;
    empty(&q->unacknowledged), empty(&q->arrived), empty(&q->replies), empty(&q->recv_wqes);
    free(q->filling);
    for (int side = 0; side < 2; side++) {
        struct queue *cqes = &((struct cq *)(side ? q->qp.send_cq : q->qp.recv_cq))->cqes;
        for (int left = cqes->length; left > 0; left--) {
            struct cqe *cqe = pop(cqes);
            cqe->wc.qp_num == q->qp.qp_num ? free_cqe(c, cqe) : push(cqes, cqe);
        }
    }
    q->filling = NULL;
    q->occupied = q->unsignalled = 0;
}

void wait_out_pause(const struct cq *cq) {
    struct nic *nic = NIC(cq->cq.context);
    if (!cq->is_first || !nic->paused) return;
    for (nic->pausing++; nic->paused;) usleep(1000);
    nic->pausing--;
}

int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *found) {
    wait_out_pause((struct cq *)cq);
    LOCKED(cq->context);
    int count = 0;
    for (struct cqe *e; count < most && (e = pop(&((struct cq *)cq)->cqes)); free_cqe(c, e))
        found[count++] = e->wc;
    return count;
}

int req_notify_cq(struct ibv_cq *cq, int solicited) {
    LOCKED(cq->context);
    ((struct cq *)cq)->armed = true;
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **context) {
    if (read(channel->fd, cq, sizeof *cq) <= 0) return -1;
    return ((struct cq *)*cq)->events++, 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) { ((struct cq *)cq)->events -= count; }

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return NULL;
    struct channel *made = NEW(channel);
    *made = (struct channel){{context, ends[0]}, ends[1]};
    return &made->channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    if (channel->refcnt) return EBUSY;
    close(channel->fd), close(((struct channel *)channel)->writer);
    return free(channel), 0;
}

struct ibv_cq *ibv_create_cq(
    struct ibv_context *context, int size, void *own, struct ibv_comp_channel *channel, int _) {
    if (size > NIC(context)->max_cqe) return fail_with(EINVAL);
    if (!pin(64 * size)) return fail_with(ENOMEM);
    struct cq *made = NEW(cq);
    made->cq = (struct ibv_cq){.context = context, .channel = channel, .cqe = size};
    made->is_first = !((struct context *)context)->has_cq;
    ((struct context *)context)->has_cq = true;
    channel->refcnt++;
    NIC(context)->queues++;
    return &made->cq;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    if (((struct cq *)cq)->users) return EBUSY;
    require(!((struct cq *)cq)->events, "destroying a CQ waits for its events to be acknowledged");
    pin(-64 * cq->cqe);
    cq->channel->refcnt--;
    NIC(cq->context)->queues--;
    return free(cq), 0;
}

const char *ibv_wc_status_str(enum ibv_wc_status status) {
    switch (status) {
    case IBV_WC_LOC_PROT_ERR: return "local protection error";
    case IBV_WC_LOC_QP_OP_ERR: return "local QP operation error";
    case IBV_WC_REM_ACCESS_ERR: return "remote access error";
    case IBV_WC_RETRY_EXC_ERR: return "transport retry counter exceeded";
    default: return "work request error";
    }
}
