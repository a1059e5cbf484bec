// A stand-in for libibverbs, with just enough UD and RC for the wires; fake_verbs.py sets it up.
//
// Each open device has a thread, which plays the NIC and talks to the others, in any process, over
// a Unix socket. It is strict where hardware is: states, keys, addresses, bounds and queue depths
// are checked, payloads are read some time after they are posted, and destroying a queue pair
// discards its completions. What would hang or corrupt a real driver aborts the process.
// The build defines FIELDS, the names of a NIC's traits, controls and counters.

#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum { NICS_MAX = 64, SLOT_BITS = 12, SLOTS = 1 << SLOT_BITS, PAYLOAD_MAX = 1 << 17, GRH = 40 };
enum { MTU = 4096, INLINE_MAX = 512, SPINES = 4, VENDOR_ERROR = 0x51 };
enum { DATAGRAM, REQUEST, ACK, NAK_SEQUENCE, NAK_NOT_READY };

struct nic { _Atomic int64_t FIELDS; };
struct world { _Atomic int64_t token, count, next_context; struct nic nics[NICS_MAX]; };

struct link { struct link *next; };
struct queue { struct link *first, *last; int length; };

// An address as the driver resolved it, with the MAC address that its NIC had then.
struct route { struct ibv_ah_attr given; int64_t mac; };

// A whole request, or its answer. The NIC that receives it takes it a packet at a time.
struct message {
    struct link link;
    int kind, opcode, status;
    uint32_t to, from, sequence, key, immediate, length, queue_key;
    uint16_t source_lid, partition_key;
    uint64_t address;
    union ibv_gid source;
    struct route route;
    char bytes[];
};
struct work {
    struct link link;
    struct ibv_send_wr request;
    struct ibv_sge pieces[2];
    uint32_t sequence;
    bool chained;
    char copied[INLINE_MAX];
};
struct buffer { struct link link; uint64_t id; struct ibv_sge piece; };
// Polling an entry gives `room` back to its queue pair's send queue, and lets go of `handle`.
struct entry { struct link link; struct ibv_wc wc; int room; struct handle *handle; };

struct region {
    struct ibv_mr mr;
    uint64_t start;
    int access;
    bool on_gpu;
    char *view, *alias;
    size_t mapped;
};
struct handle { struct link link; struct ibv_ah ah; struct route route; int sends; bool gone; };
struct channel { struct ibv_comp_channel channel; int writer; };
struct cq { struct ibv_cq cq; struct queue entries; bool armed; int users; _Atomic int events; };
struct srq { struct ibv_srq srq; struct queue buffers; int depth, users; };
struct qp {
    struct ibv_qp qp;
    struct ibv_qp_cap cap;
    struct ibv_qp_attr attributes;
    struct route route;
    size_t pinned;
    uint32_t ece_wanted, ece;
    int events;  // read, and not yet acknowledged

    // As a sender
    struct queue unsent, unacknowledged;
    int occupied, unsignalled, retries, not_ready_retries;
    int64_t timeout_at, resume_at;

    // As a receiver
    struct queue arrived, replies, buffers;
    struct buffer *filling;  // taken by the first packet of a send
    bool established, complained;
};
struct context {
    struct ibv_context context;
    struct nic *nic;
    pthread_mutex_t lock;
    pthread_t thread;
    int id, socket, doorbell, event_writer, memory;
    int users;  // of its one protection domain
    bool running, down, failed;
    int64_t gid_index, stopped_at;
    uint32_t next_key, qp_limit;
    struct queue handles;  // all that were ever made, so that a late use can be told
    struct qp *qps[SLOTS];
    struct region *regions[SLOTS];
};

static inline void unlock(struct context **c) { pthread_mutex_unlock(&(*c)->lock); }
#define LOCKED(pointer) \
    __attribute__((cleanup(unlock))) struct context *c = (struct context *)(pointer); \
    pthread_mutex_lock(&c->lock)
#define NEW(type) ((struct type *)calloc(1, sizeof(struct type)))
#define NIC(pointer) (((struct context *)(pointer))->nic)
#define HANDLE(pointer) ((struct handle *)((char *)(pointer) - offsetof(struct handle, ah)))

static inline void *refuse(int error) { return errno = error, NULL; }

static inline int64_t clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static inline void require(bool holds, const char *otherwise) {
    if (!holds) fprintf(stderr, "the stand-in for verbs: %s\n", otherwise), abort();
}

static inline void push(struct queue *queue, void *item) {
    struct link *link = item;
    link->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = link;
    queue->last = link;
    queue->length++;
}

static inline void *pop(struct queue *queue) {
    struct link *link = queue->first;
    if (link) queue->first = link->next, queue->length--;
    return link;
}

static inline void empty(struct queue *queue) {
    while (queue->first) free(pop(queue));
}

static inline struct qp *qp_of(struct context *c, uint32_t number) {
    struct qp *q = c->qps[number % SLOTS];
    return q && q->qp.qp_num == number ? q : NULL;
}

#pragma GCC visibility push(hidden)

// devices.c
extern struct world *world;
union ibv_gid gid_of(const struct nic *nic, int which);
uint16_t partition_key(const struct nic *nic, int index);
// Returns 0 or an errno, and may take a second. The context must not be locked.
int resolve(struct nic *nic, const struct ibv_ah_attr *given, struct route *route);

// system.c. Counts against the memlock limit; negative bytes are given back.
bool pin(int64_t bytes);

// memory.c. What the NIC does instead of memcpy. `access` says which way, as the region must allow.
bool dma(struct context *c, uint32_t key, uint64_t at, char *bytes, size_t n, int access);

// completions.c
void raise_event(struct context *c, int type, uint32_t number);
struct entry *complete(struct qp *q, struct ibv_cq *target, struct ibv_wc wc);
void finish(struct qp *q, struct work *work, int status);
// `event` says why, or is 0 if nothing went wrong at the receiving side.
void enter_error(struct context *c, struct qp *q, int event);
void discard_work(struct context *c, struct qp *q);
int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *found);
int req_notify_cq(struct ibv_cq *cq, int solicited);

// nic.c
void start_nic(struct context *c);
// False if it must be tried again. What goes to a process that has gone is lost.
bool emit(struct context *c, struct qp *q, const struct route *route, struct message *m);

// sender.c. `m` is room for a message.
int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused);
void send_all(struct context *c, struct qp *q, struct message *m);
void take_answer(struct context *c, struct qp *q, const struct message *m);

// receiver.c
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused);
int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *request, struct ibv_recv_wr **refused);
void take_datagram(struct context *c, struct qp *q, struct message *m);
void serve_all(struct context *c, struct qp *q);

#pragma GCC visibility pop
