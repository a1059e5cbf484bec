/* The net tables that NCCL looks up. They must be filled in before any code runs, which Cython
   cannot say. The adapters here only add or drop the arguments in which versions differ. */

#include "tables.h"

static ncclResult_t init_v10(void* logFunction, void* profFunction) {
    return net_init_v8(logFunction);
}

static ncclResult_t listen_v8(int dev, void* handle, void** listenComm) {
    return net_listen(NULL, dev, handle, listenComm);
}

static ncclResult_t connect_v8(int dev, void* handle, void** sendComm, void** sendDevComm) {
    return net_connect(NULL, dev, NULL, handle, sendComm);
}

static ncclResult_t connect_v10(int dev, void* config, void* handle, void** sendComm,
                                void** sendDevComm) {
    return net_connect(NULL, dev, config, handle, sendComm);
}

static ncclResult_t connect_v11(void* ctx, int dev, void* handle, void** sendComm,
                                void** sendDevComm) {
    return net_connect(ctx, dev, NULL, handle, sendComm);
}

static ncclResult_t isend_v8(void* sendComm, void* data, int size, int tag, void* mhandle,
                             void** request) {
    return net_isend(sendComm, data, (size_t)size, tag, mhandle, NULL, request);
}

static ncclResult_t isend_v9(void* sendComm, void* data, size_t size, int tag, void* mhandle,
                             void** request) {
    return net_isend(sendComm, data, size, tag, mhandle, NULL, request);
}

static ncclResult_t irecv_v9(void* recvComm, int n, void** data, size_t* sizes, int* tags,
                             void** mhandles, void** request) {
    return net_irecv(recvComm, n, data, sizes, tags, mhandles, NULL, request);
}

/* Each version only appends entries, so one layout serves all, and NCCL reads as much of it as the
   version has. The entries that are left NULL are optional. */
typedef struct {
    const char* name;
    void *init, *devices, *getProperties, *listen, *connect, *accept, *regMr, *regMrDmaBuf;
    void *deregMr, *isend, *irecv, *iflush, *test, *closeSend, *closeRecv, *closeListen;
    void *getDeviceMr, *irecvConsumed;
    void *makeVDevice;           /* since v9 */
    void *finalize, *setNetAttr; /* since v11 */
} ncclNet_t;

_Static_assert(offsetof(ncclNet_t, isend) == 80 && sizeof(ncclNet_t) == 176, "NCCL's layout");

#define TABLE(version, ...)                                                                     \
    __attribute__((visibility("default"))) ncclNet_t ncclNetPlugin_##version = {                \
        .name = "UCCLpy", .devices = net_devices, .accept = net_accept, .regMr = net_regMr,     \
        .regMrDmaBuf = net_regMrDmaBuf, .deregMr = net_deregMr, .iflush = net_iflush,           \
        .test = net_test, .closeSend = net_close, .closeRecv = net_close,                       \
        .closeListen = net_close, .finalize = net_finalize, .setNetAttr = net_setNetAttr,       \
        __VA_ARGS__}

TABLE(v8, .init = net_init_v8, .getProperties = net_getProperties_v8, .listen = listen_v8,
      .connect = connect_v8, .isend = isend_v8, .irecv = net_irecv_v8);
TABLE(v9, .init = net_init_v8, .getProperties = net_getProperties_v9, .listen = listen_v8,
      .connect = connect_v8, .isend = isend_v9, .irecv = irecv_v9,
      .makeVDevice = net_makeVDevice_v9);
TABLE(v10, .init = init_v10, .getProperties = net_getProperties_v9, .listen = listen_v8,
      .connect = connect_v10, .isend = net_isend, .irecv = net_irecv,
      .makeVDevice = net_makeVDevice_v9);
TABLE(v11, .init = net_init, .getProperties = net_getProperties_v11, .listen = net_listen,
      .connect = connect_v11, .isend = net_isend, .irecv = net_irecv,
      .makeVDevice = net_makeVDevice_v11);
TABLE(v12, .init = net_init, .getProperties = net_getProperties, .listen = net_listen,
      .connect = connect_v11, .isend = net_isend, .irecv = net_irecv,
      .makeVDevice = net_makeVDevice);
