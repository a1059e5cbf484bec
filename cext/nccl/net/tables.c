/* NCCL's net tables. They must be filled in before any code runs, which Cython cannot say.
   Each adapter only drops or reorders arguments; the net_ functions are in the .pyx files. */

#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define NO_CLASS (-1)

typedef void (*Function)(void);

int net_init_v8(void* logger);
int net_init(void** context, const void* config, void* logger);
int net_finalize(void* context);
int net_set_attributes(void* context, const void* attributes);
int net_devices(int* count);
int net_properties_v8(int device, void* properties);
int net_properties_v9(int device, void* properties);
int net_properties_v11(int device, void* properties);
int net_properties_v12(int device, void* properties);
int net_listen(void* context, int device, int traffic_class, void* handle, void** comm);
int net_connect(void* context, int device, int traffic_class, void* handle, void** comm);
int net_accept(void* listener, void** comm);
int net_close(void* comm);
int net_register(void* comm, void* data, size_t size, int kind, void** region);
int net_register_dmabuf(void* comm, void* data, size_t size, int kind, uint64_t offset, int fd,
                        void** region);
int net_deregister(void* comm, void* region);
int net_send(void* comm, void* data, size_t size, int tag, void* region, void** request);
int net_receive(void* comm, int count, void** data, size_t* sizes, int* tags, void** regions,
                void** request);
int net_receive_v8(void* comm, int count, void** data, int* sizes, int* tags, void** regions,
                   void** request);
int net_flush(void* comm, int count, void** data, int* sizes, void** regions, void** request);
int net_test(void* request, int* done, int* sizes);

static int init_v10(void* logger, Function profiler) {
    return net_init_v8(logger);
}

static int init_v11(void** context, uint64_t id, void* config, void* logger, Function profiler) {
    return net_init(context, config, logger);
}

static int listen_v8(int device, void* handle, void** comm) {
    return net_listen(NULL, device, NO_CLASS, handle, comm);
}

static int listen_v11(void* context, int device, void* handle, void** comm) {
    return net_listen(context, device, NO_CLASS, handle, comm);
}

static int connect_v8(int device, void* handle, void** comm, void** offload) {
    return net_connect(NULL, device, NO_CLASS, handle, comm);
}

static int connect_v10(int device, int* traffic_class, void* handle, void** comm, void** offload) {
    return net_connect(NULL, device, traffic_class ? *traffic_class : NO_CLASS, handle, comm);
}

static int connect_v11(void* context, int device, void* handle, void** comm, void** offload) {
    return net_connect(context, device, NO_CLASS, handle, comm);
}

static int accept_v8(void* listener, void** comm, void** offload) {
    return net_accept(listener, comm);
}

static int send_v8(void* comm, void* data, int size, int tag, void* region, void** request) {
    return net_send(comm, data, (size_t)size, tag, region, request);
}

static int send_v10(void* comm, void* data, size_t size, int tag, void* region, void* event,
                    void** request) {
    return net_send(comm, data, size, tag, region, request);
}

static int receive_v10(void* comm, int count, void** data, size_t* sizes, int* tags,
                       void** regions, void** events, void** request) {
    return net_receive(comm, count, data, sizes, tags, regions, request);
}

/* Versions only append slots, so NCCL reads a prefix of this. Those left NULL are optional. */
typedef struct {
    const char* name;
    Function init, devices, properties, listen, connect, accept;
    Function register_memory, register_dma_buf, deregister_memory;
    Function send, receive, flush, test, close_send, close_receive, close_listen;
    Function device_memory, receive_consumed;
    Function make_virtual_device; /* since v9 */
    Function finalize, set_attributes; /* since v11 */
} Table;

_Static_assert(offsetof(Table, send) == 80 && sizeof(Table) == 176, "NCCL's table has this layout");

#define TABLE(init_, properties_, listen_, connect_, send_, receive_, finalize_) {           \
    .name = "UCCLpy", .init = (Function)init_, .devices = (Function)net_devices,             \
    .properties = (Function)properties_, .listen = (Function)listen_,                        \
    .connect = (Function)connect_, .accept = (Function)accept_v8,                            \
    .register_memory = (Function)net_register, .deregister_memory = (Function)net_deregister, \
    .register_dma_buf = (Function)net_register_dmabuf,                                       \
    .send = (Function)send_, .receive = (Function)receive_, .flush = (Function)net_flush,    \
    .test = (Function)net_test, .close_send = (Function)net_close,                           \
    .close_receive = (Function)net_close, .close_listen = (Function)net_close,               \
    .finalize = (Function)finalize_, .set_attributes = (Function)net_set_attributes,         \
}

EXPORT Table ncclNetPlugin_v8 =
    TABLE(net_init_v8, net_properties_v8, listen_v8, connect_v8, send_v8, net_receive_v8, NULL);
EXPORT Table ncclNetPlugin_v9 =
    TABLE(net_init_v8, net_properties_v9, listen_v8, connect_v8, net_send, net_receive, NULL);
EXPORT Table ncclNetPlugin_v10 =
    TABLE(init_v10, net_properties_v9, listen_v8, connect_v10, send_v10, receive_v10, NULL);
EXPORT Table ncclNetPlugin_v11 = TABLE(
    init_v11, net_properties_v11, listen_v11, connect_v11, send_v10, receive_v10, net_finalize);
EXPORT Table ncclNetPlugin_v12 = TABLE(
    init_v11, net_properties_v12, listen_v11, connect_v11, send_v10, receive_v10, net_finalize);
