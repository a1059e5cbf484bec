// The NIC's thread, and the fabric between NICs.

#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "state.h"

static struct sockaddr_un address_of(int id) {
    struct sockaddr_un address = {AF_UNIX};
    sprintf(address.sun_path + 1, "fake-verbs-%lx-%d", (long)world->token, id);
    return address;
}

// Whether a message gets between this NIC and the switch. One to the NIC itself need not.
static bool crosses_link(struct nic *nic, const struct message *m) {
    if (nic->cut) return false;
    if (m->kind == REQUEST && nic->cut_after > 0 && --nic->cut_after == 0) nic->cut = true;
    return true;
}

static bool is_addressed_here(const struct nic *nic, const struct message *m) {
    const struct ibv_ah_attr *given = &m->av.given;
    union ibv_gid own = gid_of(nic, 0);
    bool named = given->is_global && memcmp(&given->grh.dgid, &own, sizeof own) == 0;
    if (!nic->infiniband) return named && m->av.mac == nic->mac;
    return given->dlid == nic->lid && (named || !(nic->grh_required || given->is_global));
}

bool emit(struct context *c, struct qp *q, const struct av *av, struct message *m) {
    struct sockaddr_un to = address_of(m->to >> SLOT_BITS);
    m->from = q->qp.qp_num;
    m->av = *av;
    m->source = gid_of(c->nic, av->given.grh.sgid_index - c->gid_index);
    m->source_lid = c->nic->lid;
    m->pkey = pkey(c->nic, q->attributes.pkey_index);
    m->source_nic = c->nic - world->nics;
    if (!is_addressed_here(c->nic, m) && !crosses_link(c->nic, m)) return true;
    return sendto(c->socket, m, sizeof *m + m->length, 0, (void *)&to, sizeof to) >= 0
           || errno != EAGAIN;
}

// Keys match in their low bits, and one of the two must be a full member's.
static bool share_partition(uint16_t a, uint16_t b) {
    return (a & 0x7fff) == (b & 0x7fff) && (a | b) & 0x8000;
}

static void take(struct context *c, struct message *m) {
    struct qp *q = qp_of(c, m->to);
    const struct nic *source = &world->nics[m->source_nic];
    if (source != c->nic && (source->rail != c->nic->rail || !crosses_link(c->nic, m))) return;
    if (!q || (q->qp.state != IBV_QPS_RTR && q->qp.state != IBV_QPS_RTS)
        || !is_addressed_here(c->nic, m)
        || !share_partition(m->pkey, pkey(c->nic, q->attributes.pkey_index))
        || (m->kind == DATAGRAM) != (q->qp.qp_type == IBV_QPT_UD))
        return;
    if (m->kind == DATAGRAM)
        take_datagram(c, q, m);
    else if (m->from != q->attributes.dest_qp_num)
        return;
    else if (m->kind != REQUEST)
        take_reply(c, q, m);
    else if (m->opcode != IBV_WR_RDMA_WRITE && c->nic->lose_sends > 0)
        c->nic->lose_sends--;
    else
        push(&q->arrived, memcpy(malloc(sizeof *m + m->length), m, sizeof *m + m->length));
}

static void apply_controls(struct context *c) {
    struct nic *nic = c->nic;
    if (c->down != (nic->down || c->failed) && !c->failed)
        raise_event(c, (c->down = !c->down) ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE, 0);
    if (c->gid_index != nic->gid_index)
        c->gid_index = nic->gid_index, raise_event(c, IBV_EVENT_GID_CHANGE, 0);
    if (nic->cq_error) nic->cq_error = false, raise_event(c, IBV_EVENT_CQ_ERR, 0);
    if (nic->failed && !c->failed)
        c->failed = c->down = true, raise_event(c, IBV_EVENT_DEVICE_FATAL, 0);
}

static void *nic_main(void *argument) {
    struct message *m = malloc(sizeof *m + PAYLOAD_MAX);
    struct context *own = argument;
    struct pollfd fds[] = {{own->socket, POLLIN}, {own->doorbell, POLLIN}};
    for (bool backlog = false;; poll(fds, 2, backlog ? 1 : 20)) {
        LOCKED(own);
        eventfd_t count;
        if (!c->running) return free(m), NULL;
        eventfd_read(c->doorbell, &count);
        apply_controls(c);
        for (int i = 0; i < 64 && recv(c->socket, m, sizeof *m + PAYLOAD_MAX, 0) > 0; i++)
            take(c, m);
        backlog = false;
        for (uint32_t slot = 0; slot < c->qp_limit; slot++) {
            struct qp *q = c->qps[slot];
            if (!q) continue;
            serve_all(c, q);
            send_all(c, q, m);
            backlog |= q->arrived.first || q->replies.first || q->unsent.first;
        }
    }
}

void start_nic(struct context *c) {
    struct sockaddr_un address;
    sigset_t all, former;
    c->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    setsockopt(c->socket, SOL_SOCKET, SO_SNDBUF, &(int){1 << 22}, sizeof(int));
    do address = address_of(c->id = 1 + world->next_context++ % ((1 << (24 - SLOT_BITS)) - 1));
    while (bind(c->socket, (void *)&address, sizeof address) && errno == EADDRINUSE);
    c->doorbell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    c->memory = open("/proc/self/mem", O_RDWR | O_CLOEXEC);
    c->running = true;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &former);
    pthread_create(&c->thread, NULL, nic_main, c);
    pthread_sigmask(SIG_SETMASK, &former, NULL);
}
