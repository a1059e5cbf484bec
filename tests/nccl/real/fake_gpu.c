/* One fake Hopper GPU whose memory is the host's: enough CUDA and NVML for NCCL to create a
   communicator. It is C because NCCL calls it from its own threads, and finds NVML by soname. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define BUS_ID "0000:7f:00.0"
#define SAME_AS(name, original) int name() __attribute__((alias(#original)))
#define RETURNS(name, type, value) int name(type* out) { *out = (value); return 0; }

enum { MULTIPROCESSORS = 132, GENERATION = 9, CUDA_NOT_SUPPORTED = 801 };
enum { NVML_NOT_SUPPORTED = 3, NVML_NOT_FOUND = 6 };

int succeed(void) { return 0; }
static int cuda_not_supported(void) { return CUDA_NOT_SUPPORTED; }

/* ---- The device */

RETURNS(cudaGetDevice, int, 0)
SAME_AS(cudaDeviceGetByPCIBusId, cudaGetDevice);
SAME_AS(cudaDeviceCanAccessPeer, cudaGetDevice);
SAME_AS(cuDeviceGet, cudaGetDevice);
SAME_AS(cuCtxGetDevice, cudaGetDevice);
RETURNS(cudaGetDeviceCount, int, 1)
RETURNS(cuCtxGetCurrent, uintptr_t, 1)
RETURNS(cudaDriverGetVersion, int, 13000)
SAME_AS(cudaRuntimeGetVersion, cudaDriverGetVersion);

int cudaDeviceGetPCIBusId(char* text) { strcpy(text, BUS_ID); return 0; }
int cuDeviceGetUuid(char* uuid) { memset(uuid, 0x5a, 16); return 0; }

int cudaDeviceGetAttribute(int* value, int attribute) {
    enum { MULTIPROCESSOR_COUNT = 16, MAJOR = 75, SHARED_MEMORY_OPT_IN = 97, GPU_DIRECT = 116 };
    *value = attribute == MULTIPROCESSOR_COUNT ? MULTIPROCESSORS
        : attribute == MAJOR ? GENERATION
        : attribute == GPU_DIRECT ? getenv("FAKE_GPU_DIRECT") != NULL
        : attribute == SHARED_MEMORY_OPT_IN ? 232448 : 0;
    return 0;
}
SAME_AS(cuDeviceGetAttribute, cudaDeviceGetAttribute);

int cudaGetDeviceProperties_v2(char* properties) { /* CUDA 12 */
    memset(properties, 0, 1008);
    strcpy(properties, "No GPU");
    *(uint64_t*)(properties + 288) = 80ull << 30;
    *(int*)(properties + 360) = GENERATION;
    return 0;
}

int cudaGetDeviceProperties(char* properties) {
    cudaGetDeviceProperties_v2(properties);
    *(int*)(properties + 384) = MULTIPROCESSORS;
    return 0;
}

const char* cudaGetErrorString(void) { return "not supported without a GPU"; }
int cuGetErrorString(int error, const char** text) { *text = cudaGetErrorString(); return 0; }

/* ---- Memory */

int cudaMalloc(void** memory, size_t size) { return posix_memalign(memory, 4096, size) ? 2 : 0; }
SAME_AS(cudaMallocHost, cudaMalloc);
SAME_AS(cudaHostAlloc, cudaMalloc);
SAME_AS(cudaMallocFromPoolAsync, cudaMalloc);

int cudaFree(void* memory) { free(memory); return 0; }
SAME_AS(cudaFreeHost, cudaFree);
SAME_AS(cudaFreeAsync, cudaFree);

int cudaMemcpy(void* to, const void* from, size_t size) { memmove(to, from, size); return 0; }
SAME_AS(cudaMemcpyAsync, cudaMemcpy);
int cudaMemset(void* memory, int value, size_t size) { memset(memory, value, size); return 0; }
SAME_AS(cudaMemsetAsync, cudaMemset);

int cudaHostGetDevicePointer(void** out, void* pointer) { *out = pointer; return 0; }
SAME_AS(cudaGetFuncBySymbol, cudaHostGetDevicePointer);

struct attributes { int type, device; void *on_device, *on_host; };
int cudaPointerGetAttributes(struct attributes* out, void* pointer) {
    *out = (struct attributes){.type = 2, .on_device = pointer};
    return 0;
}

/* ---- Streams, on which everything happens at once */

static uintptr_t handles;
RETURNS(cudaEventCreate, uintptr_t, __atomic_add_fetch(&handles, 64, __ATOMIC_RELAXED))
SAME_AS(cudaEventCreateWithFlags, cudaEventCreate);
SAME_AS(cudaStreamCreateWithFlags, cudaEventCreate);
SAME_AS(cudaStreamCreateWithPriority, cudaEventCreate);
SAME_AS(cudaMemPoolCreate, cudaEventCreate);

int cudaStreamIsCapturing(void* stream, int* status) { *status = 0; return 0; }
SAME_AS(cudaStreamGetCaptureInfo, cudaStreamIsCapturing);
SAME_AS(cudaStreamGetCaptureInfo_v2, cudaStreamIsCapturing);
SAME_AS(cudaStreamGetCaptureInfo_v3, cudaStreamIsCapturing);

int cudaLaunchHostFunc(void* stream, void (*function)(void*), void* data) {
    function(data);
    return 0;
}

void (*on_launch)(void* arguments);
int cuLaunchKernelEx(void* config, void* kernel, void** parameters, void** extra) {
    on_launch(extra[1]);
    return 0;
}

int cudaGetDriverEntryPoint(const char* name, void** function, uint64_t flags, int* status) {
    void* self = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = dlsym(self, name) ?: (void*)cuda_not_supported;
    if (status) *status = 0;
    return dlclose(self);
}

int cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned version, uint64_t flags, int* status) {
    return cudaGetDriverEntryPoint(name, function, flags, status);
}

/* ---- NVML */

SAME_AS(nvmlInit, succeed);
SAME_AS(nvmlInit_v2, succeed);
SAME_AS(nvmlShutdown, succeed);
SAME_AS(nvmlDeviceGetCount, cudaGetDeviceCount);
SAME_AS(nvmlDeviceGetCount_v2, cudaGetDeviceCount);
const char* nvmlErrorString(void) { return cudaGetErrorString(); }

int nvmlDeviceGetHandleByIndex(int index, void** device) { *device = &handles; return 0; }
int nvmlDeviceGetHandleByPciBusId(const char* id, void** device) {
    return strcasestr(id, BUS_ID) ? nvmlDeviceGetHandleByIndex(0, device) : NVML_NOT_FOUND;
}
int nvmlDeviceGetIndex(void* device, int* index) { *index = 0; return 0; }
int nvmlDeviceGetCurrPcieLinkGeneration(void* device, int* out) { *out = 5; return 0; }
int nvmlDeviceGetCurrPcieLinkWidth(void* device, int* out) { *out = 16; return 0; }
int nvmlDeviceGetP2PStatus(void* from, void* to, int kind, int* status) { *status = 0; return 0; }
int nvmlDeviceGetCudaComputeCapability(void* device, int* major, int* minor) {
    *major = GENERATION;
    *minor = 0;
    return 0;
}

int nvmlDeviceGetNvLinkState(void) { return NVML_NOT_SUPPORTED; }
SAME_AS(nvmlDeviceGetNvLinkRemotePciInfo, nvmlDeviceGetNvLinkState);
SAME_AS(nvmlDeviceGetNvLinkCapability, nvmlDeviceGetNvLinkState);
SAME_AS(nvmlDeviceGetFieldValues, nvmlDeviceGetNvLinkState);
SAME_AS(nvmlDeviceGetPciInfo_v3, nvmlDeviceGetNvLinkState);
SAME_AS(nvmlDeviceGetPciInfoExt, nvmlDeviceGetNvLinkState);
SAME_AS(nvmlDeviceGetPcieLinkMaxSpeed, nvmlDeviceGetNvLinkState);
SAME_AS(nvmlDeviceGetGpuFabricInfoV, nvmlDeviceGetNvLinkState);
SAME_AS(nvmlDeviceGetPlatformInfo, nvmlDeviceGetNvLinkState);
