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
enum { DATAGRAM, REQUEST, ACK, NAK_SEQUENCE, NAK_RNR };

struct nic { _Atomic int64_t FIELDS; };
struct world { _Atomic int64_t token, count, next_context; struct nic nics[NICS_MAX]; };

struct node { struct node *next; };
struct queue { struct node *first, *last; int length; };

// An address vector as the driver resolved it, with the MAC address that its NIC had then.
struct av { struct ibv_ah_attr given; int64_t mac; };

// A whole datagram or RC request, or an ACK or NAK. The NIC that receives it takes it a packet at a
// time.
struct message {
    struct node node;
    int kind, opcode, status, source_nic;
    uint32_t to, from, psn, key, immediate, length, qkey;
    uint16_t source_lid, pkey;
    uint64_t address;
    union ibv_gid source;
    struct av av;
    char bytes[];
};
struct wqe {
    struct node node;
    struct ibv_send_wr wr;
    struct ibv_sge sges[2];
    uint32_t psn;
    bool chained;
    char copied[INLINE_MAX];
};
struct recv_wqe { struct node node; uint64_t id; struct ibv_sge sge; };
// Polling a CQE gives `room` back to its QP's send queue, and ends the send's use of `ah`.
struct cqe { struct node node; struct ibv_wc wc; uint64_t ticks; int room; struct ah *ah; };

struct mr {
    struct ibv_mr mr;
    uint64_t start;
    int access;
    bool on_gpu;
    char *view, *alias;
    size_t mapped;
};
struct ah { struct node node; struct ibv_ah ah; struct av av; int sends; bool destroyed; };
struct channel { struct ibv_comp_channel channel; int writer; };
struct cq {
    union { struct ibv_cq cq; struct ibv_cq_ex extended; };
    struct queue cqes;
    struct cqe *current;  // between the start and the end of an extended poll
    bool armed, timed, is_first;
    int users;
    _Atomic int events;
};
struct srq { struct ibv_srq srq; struct queue recv_wqes; int depth, users; };
struct qp {
    struct ibv_qp qp;
    struct ibv_qp_cap cap;
    struct ibv_qp_attr attributes;
    struct av av;
    size_t pinned;
    uint32_t ece_wanted, ece;
    int events;  // asynchronous events that were read, and not yet acknowledged

    // As a sender
    struct queue unsent, unacknowledged;
    int occupied, unsignalled, retries, rnr_retries;
    int64_t timeout_at, resume_at;

    // As a receiver
    struct queue arrived, replies, recv_wqes;
    struct recv_wqe *filling;  // taken by the first packet of a send
    bool established, nak_sent;
};
// The extended verbs' table lies just before this, and ends with `context`.
struct context {
    struct ibv_context context;
    struct nic *nic;
    pthread_mutex_t lock;
    pthread_t thread;
    int id, socket, doorbell, event_writer, memory;
    int users;  // objects in its one protection domain
    bool running, down, failed, has_cq;
    int64_t gid_index, drained_at;
    uint32_t next_key, qp_limit;
    struct queue ahs;  // all that were ever made, so that a use after destruction is caught
    struct qp *qps[SLOTS];
    struct mr *regions[SLOTS];
};

static inline void unlock(struct context **c) { pthread_mutex_unlock(&(*c)->lock); }
#define LOCKED(pointer) \
    __attribute__((cleanup(unlock))) struct context *c = (struct context *)(pointer); \
    pthread_mutex_lock(&c->lock)
#define NEW(type) ((struct type *)calloc(1, sizeof(struct type)))
#define NIC(pointer) (((struct context *)(pointer))->nic)
#define AH(pointer) ((struct ah *)((char *)(pointer) - offsetof(struct ah, ah)))

static inline void *fail_with(int error) { return errno = error, NULL; }

static inline int64_t clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static inline void require(bool holds, const char *otherwise) {
    if (!holds) fprintf(stderr, "the stand-in for verbs: %s\n", otherwise), abort();
}

static inline void push(struct queue *queue, void *item) {
    struct node *node = item;
    node->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = node;
    queue->last = node;
    queue->length++;
}

static inline void *pop(struct queue *queue) {
    struct node *node = queue->first;
    if (node) queue->first = node->next, queue->length--;
    return node;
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
uint16_t pkey(const struct nic *nic, int index);
// Resolves an address. Returns 0 or an errno, and may take a second. The context must not be
// locked.
int resolve(struct nic *nic, const struct ibv_ah_attr *given, struct av *av);

// system.c. Counts against the memlock limit; negative bytes are given back.
bool pin(int64_t bytes);

// memory.c. What the NIC does instead of memcpy. `access` says which way, as the region must allow.
bool dma(struct context *c, uint32_t key, uint64_t at, char *bytes, size_t n, int access);

// completions.c
void raise_event(struct context *c, int type, uint32_t number);
struct cqe *complete(struct qp *q, struct ibv_cq *target, struct ibv_wc wc);
void complete_send(struct qp *q, struct wqe *wqe, int status);
// Moves a QP to the error state and flushes it. `event` is the asynchronous event to raise, or 0.
void enter_error(struct context *c, struct qp *q, int event);
void discard_wqes(struct context *c, struct qp *q);
int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *found);
int req_notify_cq(struct ibv_cq *cq, int solicited);
void free_cqe(struct context *c, struct cqe *cqe);
// Holds a poll up for as long as the NIC is `paused`. The context must not be locked.
void wait_out_pause(const struct cq *cq);

// timestamps.c
uint64_t ticks_at(const struct nic *nic, int64_t time_ns);
void offer_extended_verbs(struct verbs_context *table);

// nic.c
void start_nic(struct context *c);
// Sends a message, or returns false if it must be tried again. One to a dead process is lost.
bool emit(struct context *c, struct qp *q, const struct av *av, struct message *m);

// sender.c. `m` is room for a message.
int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr);
void send_all(struct context *c, struct qp *q, struct message *m);
void take_reply(struct context *c, struct qp *q, const struct message *m);

// receiver.c
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr);
int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr);
void take_datagram(struct context *c, struct qp *q, struct message *m);
void serve_all(struct context *c, struct qp *q);

#pragma GCC visibility pop
