// A stand-in for libibverbs, with just enough UD and RC for the wires; fake_verbs.py sets it up.
//
// Each open device has a thread, which plays the NIC and talks to the others, in any process, over
// a Unix socket. It is strict where hardware is: states, keys, bounds and queue depths are checked,
// payloads are read some time after they are posted, and destroying a queue pair discards its
// completions. The build defines FIELDS, the names of a NIC's controls and counters.

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <infiniband/verbs.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum { NICS_MAX = 64, SLOT_BITS = 12, SLOTS = 1 << SLOT_BITS, PAYLOAD_MAX = 1 << 17, GRH = 40 };
enum { DATAGRAM, REQUEST, ACK, INLINE_MAX = 64, SPINES = 4 };

struct nic { _Atomic int64_t FIELDS; };
struct world { _Atomic int64_t token, count, next_context; struct nic nics[NICS_MAX]; };

struct link { struct link *next; };
struct queue { struct link *first, *last; int length; };

struct message {
    struct link link;
    int kind, opcode, status;
    uint32_t to, from, sequence, label, key, immediate, length;
    uint64_t address;
    union ibv_gid source, target;
    char bytes[];
};
struct work {
    struct link link;
    struct ibv_send_wr request;
    struct ibv_sge pieces[2];
    struct ibv_ah_attr route;
    char copied[INLINE_MAX];
};
struct buffer { struct link link; uint64_t id; struct ibv_sge piece; };
struct entry { struct link link; struct ibv_wc wc; };
struct event { int type; uint32_t number; };

struct region { struct ibv_mr mr; uint64_t start; int access; char *view, *alias; size_t mapped; };
struct handle { struct ibv_ah ah; struct ibv_ah_attr route; };
struct channel { struct ibv_comp_channel channel; int writer; };
struct cq { struct ibv_cq cq; struct queue entries; bool armed; };
struct srq { struct ibv_srq srq; struct queue buffers; int depth; };
struct qp {
    struct ibv_qp qp;
    struct ibv_qp_cap cap;
    struct ibv_qp_attr attributes;
    struct queue unsent, unacknowledged, arrived, replies, buffers;
    int unsignalled;  // finished, and still taking room in the send queue
};
struct context {
    struct ibv_context context;
    struct nic *nic;
    pthread_mutex_t lock;
    pthread_t thread;
    int id, socket, doorbell, event_writer, memory;
    bool running, down, failed;
    int64_t gid_index;
    uint32_t next_key, qp_limit;
    struct qp *qps[SLOTS];
    struct region *regions[SLOTS];
};

static struct world *world;
static struct ibv_device devices[NICS_MAX];

static void unlock(struct context **c) { pthread_mutex_unlock(&(*c)->lock); }
#define LOCKED(pointer) \
    __attribute__((cleanup(unlock))) struct context *c = (struct context *)(pointer); \
    pthread_mutex_lock(&c->lock)
#define NEW(type) ((struct type *)calloc(1, sizeof(struct type)))

static void *refuse(int error) { return errno = error, NULL; }

static void push(struct queue *queue, void *item) {
    struct link *link = item;
    link->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = link;
    queue->last = link;
    queue->length++;
}

static void *pop(struct queue *queue) {
    struct link *link = queue->first;
    if (link) queue->first = link->next, queue->length--;
    return link;
}

static void empty(struct queue *queue) {
    while (queue->first) free(pop(queue));
}

// ---- /sys, and the memlock limit

// These NICs pin nothing, so no limit applies unless the test sets one, in bytes.
int getrlimit64(__rlimit_resource_t resource, struct rlimit64 *limit) {
    const char *bytes = getenv("FAKE_VERBS_MEMLOCK");
    if (resource != RLIMIT_MEMLOCK) return prlimit64(0, resource, NULL, limit);
    limit->rlim_cur = limit->rlim_max = bytes ? strtoull(bytes, NULL, 10) : RLIM64_INFINITY;
    return 0;
}
int getrlimit(__rlimit_resource_t resource, struct rlimit *limit) {
    return getrlimit64(resource, (struct rlimit64 *)limit);
}

static const char *redirect(const char *path, char *moved) {
    const char *folder = getenv("FAKE_VERBS");
    const char *roots[] = {
        "/sys/class/infiniband", "/sys/kernel/mm/memory_peers", "/sys/module/nvidia_peermem",
        "/sys/class/net/fake"};
    for (int i = 0; folder && i < 4; i++)
        if (strncmp(path, roots[i], strlen(roots[i])) == 0)
            return snprintf(moved, PATH_MAX, "%s%s", folder, path), moved;
    return path;
}

#define REDIRECTED(name, ...) \
    char moved[PATH_MAX]; \
    return ((__typeof__(&name))dlsym(RTLD_NEXT, #name))(redirect(path, moved), __VA_ARGS__)
#define OPEN(name) \
    int name(const char *path, int flags, ...) { \
        va_list rest; \
        va_start(rest, flags); \
        int mode = va_arg(rest, int); \
        va_end(rest); \
        REDIRECTED(name, flags, mode); \
    }
OPEN(open)
OPEN(open64)
ssize_t readlink(const char *path, char *to, size_t size) { REDIRECTED(readlink, to, size); }
int glob64(const char *path, int flags, int (*fail)(const char *, int), glob64_t *found) {
    REDIRECTED(glob64, flags, fail, found);
}
char *realpath(const char *path, char *to) { REDIRECTED(realpath, to); }
char *__realpath_chk(const char *path, char *to, size_t size) { return realpath(path, to); }

// ---- Memory

static struct region *region_of(struct context *c, uint32_t key, uint64_t at, size_t n, int access) {
    struct region *r = c->regions[key % SLOTS];
    bool fits = r && r->mr.lkey == key && at >= r->start && at + n <= r->start + r->mr.length;
    return fits && (r->access & access) == access ? r : NULL;
}

// What the NIC does instead of memcpy. `access` says which way, as the region must allow it.
static bool dma(struct context *c, uint32_t key, uint64_t at, char *bytes, size_t n, int access) {
    bool store = access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    struct region *r = region_of(c, key, at, n, access);
    if (!r) return n == 0;
    if (!r->view)
        return (store ? pwrite(c->memory, bytes, n, at) : pread(c->memory, bytes, n, at)) == n;
    char *place = r->view + (at - r->start);
    if (!store) return memcpy(bytes, place, n), true;
    // In address order, on which NCCL's LL128 readers depend.
    size_t done = 0;
    for (; done + 8 <= n; done += 8)
        __atomic_store_n((uint64_t *)(place + done), *(uint64_t *)(bytes + done), __ATOMIC_RELEASE);
    memcpy(place + done, bytes + done, n - done);
    return true;
}

static struct ibv_mr *enrol(struct ibv_pd *pd, struct region *r) {
    LOCKED(pd->context);
    while (c->regions[++c->next_key % SLOTS]) {}
    c->regions[c->next_key % SLOTS] = r;
    r->mr.context = pd->context;
    r->mr.lkey = r->mr.rkey = c->next_key;
    c->nic->registrations++;
    c->nic->regions++;
    c->nic->relaxed_registrations += (r->access & IBV_ACCESS_RELAXED_ORDERING) != 0;
    return &r->mr;
}

static struct region *describe(uint64_t start, size_t length, int access) {
    struct region *r = NEW(region);
    *r = (struct region){.mr.length = length, .start = start, .access = access};
    return r;
}

static void find_protection(uint64_t at, char *protection) {
    FILE *maps = fopen("/proc/self/maps", "re");
    uint64_t from, to;
    bool found = false;
    while (!found && fscanf(maps, "%lx-%lx %4s%*[^\n]", &from, &to, protection) == 3)
        found = from <= at && at < to;
    if (!found) protection[0] = 0;
    fclose(maps);
}

struct ibv_mr *ibv_reg_mr_iova2(
    struct ibv_pd *pd, void *start, size_t length, uint64_t at, unsigned access) {
    struct nic *nic = ((struct context *)pd->context)->nic;
    char protection[5];
    find_protection(at, protection);
    bool on_gpu = protection[0] == '-';
    if (nic->register_error) return refuse(nic->register_error);
    if (length == 0) return refuse(EINVAL);
    if (!protection[0] || (on_gpu && !nic->peermem)) return refuse(EFAULT);
    if (!on_gpu && access & IBV_ACCESS_LOCAL_WRITE && protection[1] != 'w') return refuse(EFAULT);
    struct region *r = describe(at, length, access);
    r->view = on_gpu ? NULL : start;
    if (on_gpu && protection[3] == 's') {
        size_t skip = at % getpagesize();
        r->mapped = skip + length;
        r->alias = mremap((char *)start - skip, 0, r->mapped, MREMAP_MAYMOVE);
        if (r->alias == MAP_FAILED) return free(r), refuse(EFAULT);
        mprotect(r->alias, r->mapped, PROT_READ | PROT_WRITE);
        r->view = r->alias + skip;
    }
    return enrol(pd, r);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t length, int access) {
    return ibv_reg_mr_iova2(pd, start, length, (uint64_t)start, access);
}

struct ibv_mr *ibv_reg_dmabuf_mr(
    struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t at, int fd, int access) {
    struct nic *nic = ((struct context *)pd->context)->nic;
    if (!nic->dmabuf) return refuse(EOPNOTSUPP);
    if (fd < 0) return refuse(EBADF);
    if (nic->register_error) return refuse(nic->register_error);
    if ((offset - at) % getpagesize()) return refuse(EINVAL);
    char *alias = mmap(NULL, offset + length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (alias == MAP_FAILED) return refuse(EINVAL);
    struct region *r = describe(at, length, access);
    r->alias = alias, r->mapped = offset + length, r->view = alias + offset;
    nic->dmabuf_registrations++;
    return enrol(pd, r);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    LOCKED(mr->context);
    struct region *r = (struct region *)mr;
    c->regions[mr->lkey % SLOTS] = NULL;
    c->nic->regions--;
    if (r->alias) munmap(r->alias, r->mapped);
    free(r);
    return 0;
}

// ---- Completions and events

static void raise_event(struct context *c, int type, uint32_t number) {
    (void)!write(c->event_writer, &(struct event){type, number}, sizeof(struct event));
}

static struct qp *qp_of(struct context *c, uint32_t number) {
    struct qp *q = c->qps[number % SLOTS];
    return q && q->qp.qp_num == number ? q : NULL;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *found) {
    struct event event;
    while (read(context->async_fd, &event, sizeof event) > 0) {
        LOCKED(context);
        *found = (struct ibv_async_event){.event_type = event.type, .element.port_num = 1};
        if (!event.number || (found->element.qp = (struct ibv_qp *)qp_of(c, event.number)))
            return 0;
    }
    return -1;
}

static void complete(struct qp *q, struct ibv_cq *target, struct ibv_wc wc) {
    struct cq *cq = (struct cq *)target;
    if (cq->entries.length == target->cqe)
        return raise_event((struct context *)target->context, IBV_EVENT_CQ_ERR, 0);
    struct entry *entry = NEW(entry);
    entry->wc = wc;
    entry->wc.qp_num = q->qp.qp_num;
    push(&cq->entries, entry);
    if (cq->armed) (void)!write(((struct channel *)target->channel)->writer, &cq, sizeof cq);
    cq->armed = false;
}

static void finish(struct qp *q, struct work *work, int status) {
    if (status != IBV_WC_SUCCESS || work->request.send_flags & IBV_SEND_SIGNALED) {
        complete(q, q->qp.send_cq, (struct ibv_wc){.wr_id = work->request.wr_id, .status = status});
        q->unsignalled = 0;
    } else {
        q->unsignalled++;
    }
    free(work);
}

static void enter_error(struct context *c, struct qp *q) {
    if (q->qp.state != IBV_QPS_ERR && q->qp.srq)
        raise_event(c, IBV_EVENT_QP_LAST_WQE_REACHED, q->qp.qp_num);
    q->qp.state = IBV_QPS_ERR;
    while (q->unacknowledged.first) finish(q, pop(&q->unacknowledged), IBV_WC_WR_FLUSH_ERR);
    while (q->unsent.first) finish(q, pop(&q->unsent), IBV_WC_WR_FLUSH_ERR);
    empty(&q->arrived);
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *found) {
    LOCKED(cq->context);
    int count = 0;
    for (struct entry *e; count < most && (e = pop(&((struct cq *)cq)->entries)); free(e))
        found[count++] = e->wc;
    return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited) {
    LOCKED(cq->context);
    ((struct cq *)cq)->armed = true;
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **context) {
    return read(channel->fd, cq, sizeof *cq) > 0 ? 0 : -1;
}

// ---- The NIC

static union ibv_gid gid_of(const struct nic *nic) {
    return (union ibv_gid){.raw = {[10] = 0xff, 0xff, 192, 0, 2, 1 + (nic - world->nics)}};
}

static struct sockaddr_un address_of(int id) {
    struct sockaddr_un address = {AF_UNIX};
    sprintf(address.sun_path + 1, "fake-verbs-%lx-%d", (long)world->token, id);
    return address;
}

// False if it must be tried again. What goes to a process that has gone is lost.
static bool emit(struct context *c, struct message *m) {
    struct sockaddr_un to = address_of(m->to >> SLOT_BITS);
    return sendto(c->socket, m, sizeof *m + m->length, 0, (void *)&to, sizeof to) >= 0
           || errno != EAGAIN;
}

static bool gather(struct context *c, const struct work *work, struct message *m) {
    for (int i = 0; i < work->request.num_sge && m->opcode != IBV_WR_RDMA_READ; i++) {
        const struct ibv_sge *piece = &work->pieces[i];
        char *to = m->bytes + m->length;
        if ((m->length += piece->length) > PAYLOAD_MAX) return false;
        if (work->request.send_flags & IBV_SEND_INLINE)
            memcpy(to, work->copied + (to - m->bytes), piece->length);
        else if (!dma(c, piece->lkey, piece->addr, to, piece->length, 0))
            return false;
    }
    return true;
}

static bool send_next(struct context *c, struct qp *q, struct message *m) {
    struct work *work = (struct work *)q->unsent.first;
    const struct ibv_send_wr *request = &work->request;
    bool reliable = q->qp.qp_type == IBV_QPT_RC;
    bool cut_off = c->down || work->route.grh.sgid_index != c->gid_index;
    if (reliable && cut_off) return false;
    *m = (struct message){
        .kind = reliable ? REQUEST : DATAGRAM, .opcode = request->opcode, .from = q->qp.qp_num,
        .to = reliable ? q->attributes.dest_qp_num : request->wr.ud.remote_qpn,
        .sequence = q->attributes.sq_psn, .label = work->route.grh.flow_label,
        .key = request->wr.rdma.rkey, .address = request->wr.rdma.remote_addr,
        .immediate = request->imm_data, .source = gid_of(c->nic), .target = work->route.grh.dgid};
    if (!gather(c, work, m)) {
        c->nic->access_errors++;
        finish(q, pop(q->unacknowledged.first ? &q->unacknowledged : &q->unsent),
               IBV_WC_LOC_PROT_ERR);
        return enter_error(c, q), false;
    }
    if (!cut_off && !emit(c, m)) return false;
    q->attributes.sq_psn++;
    pop(&q->unsent);
    reliable ? push(&q->unacknowledged, work) : finish(q, work, IBV_WC_SUCCESS);
    return true;
}

static int fill(struct context *c, struct qp *q, struct buffer *buffer, struct message *m) {
    struct ibv_wc wc = {.wr_id = buffer->id, .opcode = IBV_WC_RECV, .imm_data = m->immediate};
    struct ibv_sge piece = buffer->piece;
    char header[GRH] = {[20] = 0x45};
    size_t skip = m->kind == DATAGRAM ? GRH : 0;
    free(buffer);
    memcpy(header + 32, m->source.raw + 12, 4);
    wc.byte_len = skip + m->length;
    wc.wc_flags = (skip ? IBV_WC_GRH : 0) | (m->opcode == IBV_WR_SEND ? 0 : IBV_WC_WITH_IMM);
    if (wc.byte_len > piece.length)
        wc.status = IBV_WC_LOC_LEN_ERR;
    else if (!dma(c, piece.lkey, piece.addr, header, skip, IBV_ACCESS_LOCAL_WRITE)
             || !dma(c, piece.lkey, piece.addr + skip, m->bytes, m->length, IBV_ACCESS_LOCAL_WRITE))
        wc.status = IBV_WC_LOC_PROT_ERR;
    complete(q, q->qp.recv_cq, wc);
    return wc.status ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_SUCCESS;
}

// Carries out the oldest request that has arrived, unless it must wait.
static bool serve_next(struct context *c, struct qp *q) {
    struct message *m = (struct message *)q->arrived.first;
    struct queue *buffers = q->qp.srq ? &((struct srq *)q->qp.srq)->buffers : &q->buffers;
    int status = IBV_WC_SUCCESS;
    char byte;
    if (c->down || c->nic->held_spines >> (m->label % SPINES) & 1) return false;
    if (m->opcode == IBV_WR_RDMA_WRITE || m->opcode == IBV_WR_RDMA_READ) {
        bool reads = m->opcode == IBV_WR_RDMA_READ;
        int access = reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
        ++*(reads ? &c->nic->reads : &c->nic->writes);
        if (!(q->attributes.qp_access_flags & access)
            || !dma(c, m->key, m->address, reads ? &byte : m->bytes, reads ?: m->length, access))
            status = IBV_WC_REM_ACCESS_ERR, c->nic->access_errors++;
    } else if (buffers->first) {
        status = fill(c, q, pop(buffers), m);
        c->nic->shared_receives -= q->qp.srq != NULL;
    } else {
        return false;
    }
    pop(&q->arrived);
    *m = (struct message){
        .kind = ACK, .status = status, .to = m->from, .from = m->to, .target = m->source};
    push(&q->replies, m);
    if (status != IBV_WC_SUCCESS) enter_error(c, q);
    return true;
}

static void take(struct context *c, struct message *m) {
    struct qp *q = qp_of(c, m->to);
    union ibv_gid own = gid_of(c->nic);
    if (!q || (q->qp.state != IBV_QPS_RTR && q->qp.state != IBV_QPS_RTS)
        || memcmp(&m->target, &own, sizeof own)
        || (m->kind == DATAGRAM) != (q->qp.qp_type == IBV_QPT_UD))
        return;
    if (m->kind == DATAGRAM) {
        if (!c->down && c->gid_index >= 0 && q->buffers.first) fill(c, q, pop(&q->buffers), m);
    } else if (m->kind == REQUEST && m->sequence == q->attributes.rq_psn) {
        q->attributes.rq_psn++;
        push(&q->arrived, memcpy(malloc(sizeof *m + m->length), m, sizeof *m + m->length));
    } else if (m->kind == ACK && m->from == q->attributes.dest_qp_num && q->unacknowledged.first) {
        finish(q, pop(&q->unacknowledged), m->status);
        if (m->status != IBV_WC_SUCCESS) enter_error(c, q);
    }
}

static void obey_controls(struct context *c) {
    struct nic *nic = c->nic;
    if (c->down != (nic->down || c->failed) && !c->failed)
        raise_event(c, (c->down = !c->down) ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE, 0);
    if (c->gid_index != nic->gid_index)
        c->gid_index = nic->gid_index, raise_event(c, IBV_EVENT_GID_CHANGE, 0);
    if (nic->failed && !c->failed)
        c->failed = c->down = true, raise_event(c, IBV_EVENT_DEVICE_FATAL, 0);
}

static void *play_nic(void *argument) {
    struct message *m = malloc(sizeof *m + PAYLOAD_MAX);
    struct context *own = argument;
    struct pollfd watched[] = {{own->socket, POLLIN}, {own->doorbell, POLLIN}};
    for (bool backlog = false;; poll(watched, 2, backlog ? 1 : 20)) {
        LOCKED(own);
        eventfd_t rings;
        if (!c->running) return free(m), NULL;
        eventfd_read(c->doorbell, &rings);
        obey_controls(c);
        for (int i = 0; i < 64 && recv(c->socket, m, sizeof *m + PAYLOAD_MAX, 0) > 0; i++)
            take(c, m);
        backlog = false;
        for (uint32_t slot = 0; slot < c->qp_limit; slot++) {
            struct qp *q = c->qps[slot];
            if (!q) continue;
            while (q->arrived.first && serve_next(c, q)) {}
            while (q->replies.first && emit(c, (void *)q->replies.first)) free(pop(&q->replies));
            while (q->unsent.first && send_next(c, q, m)) {}
            backlog |= q->arrived.first || q->replies.first || q->unsent.first;
        }
    }
}

static void start_nic(struct context *c) {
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
    pthread_create(&c->thread, NULL, play_nic, c);
    pthread_sigmask(SIG_SETMASK, &former, NULL);
}

// ---- Queue pairs

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused) {
    LOCKED(qp->context);
    struct qp *q = (struct qp *)qp;
    bool reliable = qp->qp_type == IBV_QPT_RC;
    c->nic->doorbells += reliable;
    eventfd_write(c->doorbell, 1);
    for (; (*refused = request); request = request->next) {
        if (qp->state < IBV_QPS_RTS || request->num_sge > q->cap.max_send_sge) return EINVAL;
        if (q->unsent.length + q->unacknowledged.length + q->unsignalled >= q->cap.max_send_wr)
            return ENOMEM;
        struct work *work = NEW(work);
        work->request = *request;
        work->route = reliable ? q->attributes.ah_attr : ((struct handle *)request->wr.ud.ah)->route;
        for (int i = 0, used = 0; i < request->num_sge; used += work->pieces[i++].length) {
            work->pieces[i] = request->sg_list[i];
            if (!(request->send_flags & IBV_SEND_INLINE)) continue;
            if (used + work->pieces[i].length > q->cap.max_inline_data) return free(work), ENOMEM;
            memcpy(work->copied + used, (void *)work->pieces[i].addr, work->pieces[i].length);
        }
        c->nic->requests += reliable;
        if (!reliable) c->nic->datagram_classes |= 1ULL << (work->route.grh.traffic_class >> 2);
        qp->state == IBV_QPS_ERR ? finish(q, work, IBV_WC_WR_FLUSH_ERR) : push(&q->unsent, work);
    }
    return 0;
}

static int post_buffers(struct queue *buffers, int depth, struct ibv_recv_wr *request) {
    for (; request; request = request->next) {
        if (buffers->length == depth) return ENOMEM;
        struct buffer *buffer = NEW(buffer);
        buffer->id = request->wr_id;
        buffer->piece = request->sg_list[0];
        push(buffers, buffer);
    }
    return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused) {
    LOCKED(qp->context);
    return post_buffers(&((struct qp *)qp)->buffers, ((struct qp *)qp)->cap.max_recv_wr, request);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *request, struct ibv_recv_wr **_) {
    LOCKED(srq->context);
    struct srq *s = (struct srq *)srq;
    int before = s->buffers.length, error = post_buffers(&s->buffers, s->depth, request);
    c->nic->shared_receives += s->buffers.length - before;
    return error;
}

// These calls go to firmware, so they take their time and belong on the wire's own thread.
static void command(struct ibv_context *context, int type) {
    struct nic *nic = ((struct context *)context)->nic;
    char name[16];
    if (type != IBV_QPT_RC) return;
    prctl(PR_GET_NAME, name);
    nic->commands_by_callers += strcmp(name, "uccl-py-verbs") != 0;
    if (nic->command_microseconds) usleep(nic->command_microseconds);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
    command(pd->context, wanted->qp_type);
    LOCKED(pd->context);
    bool reliable = wanted->qp_type == IBV_QPT_RC;
    uint32_t slot = 0;
    if (reliable && c->nic->create_error) return refuse(c->nic->create_error);
    if (wanted->cap.max_inline_data > INLINE_MAX || wanted->cap.max_send_sge > 2)
        return refuse(EINVAL);
    if (!c->running) start_nic(c);
    while (slot < SLOTS && c->qps[slot]) slot++;  // numbers are reused at once
    if (slot == SLOTS) return refuse(ENOMEM);
    if (slot >= c->qp_limit) c->qp_limit = slot + 1;
    struct qp *q = c->qps[slot] = NEW(qp);
    q->cap = wanted->cap;
    q->qp = (struct ibv_qp){
        .context = pd->context, .qp_context = wanted->qp_context, .send_cq = wanted->send_cq,
        .recv_cq = wanted->recv_cq, .srq = wanted->srq, .qp_num = c->id << SLOT_BITS | slot,
        .qp_type = wanted->qp_type};
    if (reliable && ++c->nic->connected_pairs > c->nic->connected_pairs_peak)
        c->nic->connected_pairs_peak = c->nic->connected_pairs;
    return &q->qp;
}

static int required_fields(bool reliable, int state) {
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

static void discard_work(struct qp *q) {
    empty(&q->unsent), empty(&q->unacknowledged), empty(&q->arrived), empty(&q->replies);
    empty(&q->buffers);
    for (int side = 0; side < 2; side++) {
        struct queue *entries = &((struct cq *)(side ? q->qp.send_cq : q->qp.recv_cq))->entries;
        for (int left = entries->length; left > 0; left--) {
            struct entry *entry = pop(entries);
            entry->wc.qp_num == q->qp.qp_num ? free(entry) : push(entries, entry);
        }
    }
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *given, int fields) {
    command(qp->context, qp->qp_type);
    LOCKED(qp->context);
    struct qp *q = (struct qp *)qp;
    int state = given->qp_state;
    if (fields != (IBV_QP_STATE | required_fields(qp->qp_type == IBV_QPT_RC, state))
        || (state != IBV_QPS_RESET && state != IBV_QPS_ERR && state != qp->state + 1)
        || (fields & IBV_QP_AV && given->ah_attr.grh.sgid_index != c->nic->gid_index))
        return EINVAL;
    if (fields & IBV_QP_ACCESS_FLAGS) q->attributes.qp_access_flags = given->qp_access_flags;
    if (fields & IBV_QP_SQ_PSN) q->attributes.sq_psn = given->sq_psn;
    if (fields & IBV_QP_TIMEOUT)
        c->nic->timeout = given->timeout, c->nic->retry_count = given->retry_cnt;
    if (fields & IBV_QP_AV) {
        q->attributes.ah_attr = given->ah_attr;
        q->attributes.dest_qp_num = given->dest_qp_num;
        q->attributes.rq_psn = given->rq_psn;
        c->nic->traffic_class = given->ah_attr.grh.traffic_class;
        c->nic->path_mtu = 128 << given->path_mtu;
    }
    if (state == IBV_QPS_ERR) enter_error(c, q);
    if (state == IBV_QPS_RESET) discard_work(q);
    qp->state = state;
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    command(qp->context, qp->qp_type);
    LOCKED(qp->context);
    discard_work((struct qp *)qp);
    c->qps[qp->qp_num % SLOTS] = NULL;
    c->nic->connected_pairs -= qp->qp_type == IBV_QPT_RC;
    return free(qp), 0;
}

// ---- Devices and the other objects

struct ibv_device **ibv_get_device_list(int *count) {
    static pthread_mutex_t once = PTHREAD_MUTEX_INITIALIZER;
    struct ibv_device **list = calloc(NICS_MAX + 1, sizeof *list);
    char path[PATH_MAX];
    pthread_mutex_lock(&once);
    if (!world) {
        snprintf(path, sizeof path, "%s/state", getenv("FAKE_VERBS"));
        int fd = open(path, O_RDWR | O_CLOEXEC);
        world = mmap(NULL, sizeof *world, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        close(fd);
        for (int i = 0; i < world->count; i++) sprintf(devices[i].name, "fake%d", i);
    }
    pthread_mutex_unlock(&once);
    for (int i = 0; i < world->count; i++) list[i] = &devices[i];
    if (count) *count = world->count;
    return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return NULL;
    struct context *c = NEW(context);
    c->context = (struct ibv_context){.device = device, .async_fd = ends[0], .ops = {
        .poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_send = post_send,
        .post_recv = post_recv, .post_srq_recv = post_srq_recv}};
    c->event_writer = ends[1];
    c->nic = &world->nics[device - devices];
    c->gid_index = c->nic->gid_index;
    return &c->context;
}

int ibv_close_device(struct ibv_context *context) {
    struct context *own = (struct context *)context;
    if (own->running) {
        { LOCKED(own); c->running = false; }
        eventfd_write(own->doorbell, 1);
        pthread_join(own->thread, NULL);
        close(own->socket), close(own->doorbell), close(own->memory);
    }
    close(context->async_fd), close(own->event_writer);
    return free(own), 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
    *limits = (struct ibv_device_attr){
        .sys_image_guid = 0xfa4e00 + (context->device - devices), .max_qp = 1 << 17,
        .max_qp_wr = 1 << 15, .max_cqe = 1 << 22, .max_srq = 1 << 10, .max_srq_wr = 1 << 15,
        .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16, .phys_port_cnt = 1};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out) {
    struct ibv_port_attr *found = (struct ibv_port_attr *)out;
    found->state = ((struct context *)context)->nic->down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
    found->active_mtu = IBV_MTU_4096;
    found->gid_tbl_len = 4;
    found->link_layer = IBV_LINK_LAYER_ETHERNET;
    return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    struct nic *nic = ((struct context *)context)->nic;
    *gid = index == nic->gid_index ? gid_of(nic) : (union ibv_gid){};
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *pd = NEW(ibv_pd);
    return pd->context = context, pd;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return NULL;
    struct channel *made = NEW(channel);
    *made = (struct channel){{context, ends[0]}, ends[1]};
    return &made->channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    close(channel->fd), close(((struct channel *)channel)->writer);
    return free(channel), 0;
}

struct ibv_cq *ibv_create_cq(
    struct ibv_context *context, int size, void *own, struct ibv_comp_channel *channel, int vector) {
    struct cq *made = NEW(cq);
    made->cq = (struct ibv_cq){.context = context, .channel = channel, .cqe = size};
    return &made->cq;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *wanted) {
    struct srq *made = NEW(srq);
    *made = (struct srq){.srq.context = pd->context, .depth = wanted->attr.max_wr};
    return &made->srq;
}

int ibv_destroy_srq(struct ibv_srq *srq) {
    struct queue *buffers = &((struct srq *)srq)->buffers;
    ((struct context *)srq->context)->nic->shared_receives -= buffers->length;
    return empty(buffers), free(srq), 0;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *route) {
    if (route->grh.sgid_index != ((struct context *)pd->context)->nic->gid_index)
        return refuse(EINVAL);
    struct handle *made = NEW(handle);
    return made->route = *route, &made->ah;
}

int ibv_destroy_cq(struct ibv_cq *cq) { return empty(&((struct cq *)cq)->entries), free(cq), 0; }
int ibv_destroy_ah(struct ibv_ah *ah) { return free(ah), 0; }
int ibv_dealloc_pd(struct ibv_pd *pd) { return free(pd), 0; }
int ibv_fork_init(void) { return 0; }
void ibv_free_device_list(struct ibv_device **list) { free(list); }
void ibv_ack_async_event(struct ibv_async_event *event) {}
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}
const char *ibv_wc_status_str(enum ibv_wc_status status) {
    return status == IBV_WC_REM_ACCESS_ERR ? "remote access error" : "work request error";
}
