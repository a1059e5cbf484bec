// A layer over libibverbs, real or not, under which a pipe's receiving end is never really stopped
// or destroyed. So the fence does nothing, and tests can show what it prevents.

#include <dlfcn.h>
#include <infiniband/verbs.h>

#define BELOW(name) ((__typeof__(&name))dlsym(dlopen("libibverbs.so.1", RTLD_NOW), #name))

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *given, int fields) {
    return qp->srq && given->qp_state == IBV_QPS_ERR ? 0 : BELOW(ibv_modify_qp)(qp, given, fields);
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    if (!qp->srq) return BELOW(ibv_destroy_qp)(qp);
    qp->qp_context = NULL;  // its owner is about to be freed
    return 0;
}
