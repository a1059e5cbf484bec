// A layer over libibverbs, real or not, under which a pipe's receiving QP lasts as long as
// its engine. So the fence does nothing, and tests can show what it prevents.

#include <dlfcn.h>
#include <infiniband/verbs.h>

#define BELOW(name) ((__typeof__(&name))dlsym(dlopen("libibverbs.so.1", RTLD_NOW), #name))

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *given, int fields) {
    return qp->srq && given->qp_state == IBV_QPS_ERR ? 0 : BELOW(ibv_modify_qp)(qp, given, fields);
}

static struct ibv_qp *kept[1024];
static int kept_count;

int ibv_destroy_qp(struct ibv_qp *qp) {
    if (!qp->srq || kept_count == sizeof kept / sizeof *kept) return BELOW(ibv_destroy_qp)(qp);
    qp->qp_context = NULL;  // its owner is about to be freed
    kept[kept_count++] = qp;
    return 0;
}

// The engine is closing, and what is left would keep its device from being removed.
int ibv_destroy_srq(struct ibv_srq *srq) {
    for (int i = kept_count - 1; i >= 0; i--)
        if (kept[i]->srq == srq) BELOW(ibv_destroy_qp)(kept[i]), kept[i] = kept[--kept_count];
    return BELOW(ibv_destroy_srq)(srq);
}
