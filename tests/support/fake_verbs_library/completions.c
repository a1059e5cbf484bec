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

struct entry *complete(struct qp *q, struct ibv_cq *target, struct ibv_wc wc) {
    struct cq *cq = (struct cq *)target;
    if (cq->entries.length == target->cqe)
        raise_event((struct context *)target->context, IBV_EVENT_CQ_ERR, 0);
    struct entry *entry = NEW(entry);
    entry->wc = wc;
    entry->wc.qp_num = q->qp.qp_num;
    entry->wc.vendor_err = wc.status == IBV_WC_SUCCESS ? 0 : VENDOR_ERROR;
    push(&cq->entries, entry);
    if (cq->armed) (void)!write(((struct channel *)target->channel)->writer, &cq, sizeof cq);
    cq->armed = false;
    return entry;
}

static struct handle *handle_of(const struct qp *q, const struct work *work) {
    return q->qp.qp_type == IBV_QPT_UD ? HANDLE(work->request.wr.ud.ah) : NULL;
}

void finish(struct qp *q, struct work *work, int status) {
    struct handle *handle = handle_of(q, work);
    q->unsignalled++;
    if (status != IBV_WC_SUCCESS || work->request.send_flags & IBV_SEND_SIGNALED) {
        struct ibv_wc wc = {.wr_id = work->request.wr_id, .status = status};
        struct entry *entry = complete(q, q->qp.send_cq, wc);
        entry->room = q->unsignalled, entry->handle = handle;
        q->unsignalled = 0;
    } else if (handle) {
        handle->sends--;
    }
    free(work);
}

static void flush_receive(struct context *c, struct qp *q, struct buffer *buffer) {
    struct ibv_wc wc = {.wr_id = buffer->id, .status = IBV_WC_WR_FLUSH_ERR};
    if (!(q->qp.srq && c->nic->quiet_errors)) complete(q, q->qp.recv_cq, wc);
    free(buffer);
}

void enter_error(struct context *c, struct qp *q, int event) {
    bool is_news = q->qp.state != IBV_QPS_ERR;
    q->qp.state = IBV_QPS_ERR;
    while (q->unacknowledged.first) finish(q, pop(&q->unacknowledged), IBV_WC_WR_FLUSH_ERR);
    while (q->unsent.first) finish(q, pop(&q->unsent), IBV_WC_WR_FLUSH_ERR);
    while (q->buffers.first) flush_receive(c, q, pop(&q->buffers));
    if (q->filling) flush_receive(c, q, q->filling);
    q->filling = NULL;
    empty(&q->arrived);
    if (is_news && event) raise_event(c, event, q->qp.qp_num);
    if (is_news && q->qp.srq && !(event && c->nic->quiet_errors) && !c->nic->no_last_event)
        raise_event(c, IBV_EVENT_QP_LAST_WQE_REACHED, q->qp.qp_num);
}

static void retire(struct context *c, struct entry *entry) {
    if (entry->room) qp_of(c, entry->wc.qp_num)->occupied -= entry->room;
    if (entry->handle) entry->handle->sends--;
    free(entry);
}

void discard_work(struct context *c, struct qp *q) {
    for (struct work *work; (work = pop(&q->unsent)); free(work))
        if (handle_of(q, work)) handle_of(q, work)->sends--;
    empty(&q->unacknowledged), empty(&q->arrived), empty(&q->replies), empty(&q->buffers);
    free(q->filling);
    for (int side = 0; side < 2; side++) {
        struct queue *entries = &((struct cq *)(side ? q->qp.send_cq : q->qp.recv_cq))->entries;
        for (int left = entries->length; left > 0; left--) {
            struct entry *entry = pop(entries);
            entry->wc.qp_num == q->qp.qp_num ? retire(c, entry) : push(entries, entry);
        }
    }
    q->filling = NULL;
    q->occupied = q->unsignalled = 0;
}

int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *found) {
    LOCKED(cq->context);
    int count = 0;
    for (struct entry *e; count < most && (e = pop(&((struct cq *)cq)->entries)); retire(c, e))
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
    if (size > NIC(context)->max_cqe) return refuse(EINVAL);
    if (!pin(64 * size)) return refuse(ENOMEM);
    struct cq *made = NEW(cq);
    made->cq = (struct ibv_cq){.context = context, .channel = channel, .cqe = size};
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
