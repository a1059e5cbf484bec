/* The plugin's entry points, each named for its entry in NCCL's ncclNet_v12_t. Both tables.c and
   the .pyx files that define them include this, so the compiler holds the two to each other. */

#include <stddef.h>
#include <stdint.h>

typedef int ncclResult_t;

/* net_context.pyx */
ncclResult_t net_init(void** ctx, uint64_t commId, void* config, void* logFunction,
                      void* profFunction);
ncclResult_t net_init_v8(void* logFunction);
ncclResult_t net_finalize(void* ctx);
ncclResult_t net_setNetAttr(void* ctx, void* netAttr);
ncclResult_t net_makeVDevice_v9(int* d, void* props), net_makeVDevice_v11(int* d, void* props);
ncclResult_t net_makeVDevice(int* d, void* props);

/* net_devices.pyx */
ncclResult_t net_devices(int* ndev);
ncclResult_t net_getProperties_v8(int dev, void* props), net_getProperties_v9(int dev, void* props);
ncclResult_t net_getProperties_v11(int dev, void* props), net_getProperties(int dev, void* props);

/* net_connect.pyx. Only v10 gives connect a config; later versions give it to init. */
ncclResult_t net_listen(void* ctx, int dev, void* handle, void** listenComm);
ncclResult_t net_connect(void* ctx, int dev, void* config, void* handle, void** sendComm);
ncclResult_t net_accept(void* listenComm, void** recvComm, void** recvDevComm);
ncclResult_t net_close(void* comm);

/* net_memory.pyx */
ncclResult_t net_regMr(void* comm, void* data, size_t size, int type, void** mhandle);
ncclResult_t net_regMrDmaBuf(void* comm, void* data, size_t size, int type, uint64_t offset, int fd,
                             void** mhandle);
ncclResult_t net_deregMr(void* comm, void* mhandle);

/* net_requests.pyx */
ncclResult_t net_isend(void* sendComm, void* data, size_t size, int tag, void* mhandle,
                       void* phandle, void** request);
ncclResult_t net_irecv(void* recvComm, int n, void** data, size_t* sizes, int* tags,
                       void** mhandles, void** phandles, void** request);
ncclResult_t net_irecv_v8(void* recvComm, int n, void** data, int* sizes, int* tags,
                          void** mhandles, void** request);
ncclResult_t net_iflush(void* recvComm, int n, void** data, int* sizes, void** mhandles,
                        void** request);
ncclResult_t net_test(void* request, int* done, int* sizes);
