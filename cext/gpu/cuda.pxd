# The CUDA driver, loaded at run time, so that the package needs neither CUDA's headers nor CuPy.
#
# Call it only with no engine locked: any call may block. The functions from
# context_synchronize onwards need a current context.

from libc.stdint cimport uint64_t

from cext.base.fault cimport Fault

cdef enum:
    CUDA_OUT_OF_MEMORY = 2
    CUDA_NOT_READY = 600
    CUDA_CAPTURE_IMPLICIT = 906
    STREAM_NON_BLOCKING = 1
    STREAM_LEGACY = 1           # the handle of the default stream
    STREAM_PRIORITY_HIGHEST = -100      # CUDA clamps it to the highest that it has
    CAPTURE_MODE_RELAXED = 2
    EVENT_DISABLE_TIMING = 2
    MEMORY_TYPE_DEVICE = 2
    HANDLE_DMA_BUF = 1

cdef enum:
    POINTER_MEMORY_TYPE = 2
    POINTER_BUFFER_ID = 7
    POINTER_IS_MANAGED = 8
    POINTER_DEVICE_ORDINAL = 9
    POINTER_IS_LEGACY_IPC_CAPABLE = 10
    POINTER_IS_GPU_DIRECT_RDMA_CAPABLE = 15
    POINTER_MEMORY_BLOCK_ID = 20

cdef struct Cuda:
    # In the order of the names in cuda.pyx. A CUdeviceptr is passed as a pointer.
    int (*init)(unsigned flags) noexcept nogil
    int (*error_string)(int error, const char** text) noexcept nogil
    int (*device_get)(int* device, int ordinal) noexcept nogil
    int (*context_retain)(void** context, int device) noexcept nogil
    int (*context_push)(void* context) noexcept nogil
    int (*context_pop)(void** context) noexcept nogil
    int (*context_device)(int* device) noexcept nogil
    int (*exchange_capture_mode)(int* mode) noexcept nogil
    int (*pointer_attribute)(void* value, int attribute, const char* address) noexcept nogil
    int (*context_synchronize)() noexcept nogil
    int (*stream_create)(void** stream, unsigned flags, int priority) noexcept nogil
    int (*stream_destroy)(void* stream) noexcept nogil
    int (*stream_is_capturing)(void* stream, int* status) noexcept nogil
    int (*stream_query)(void* stream) noexcept nogil
    int (*stream_synchronize)(void* stream) noexcept nogil
    int (*stream_wait)(void* stream, void* event, unsigned flags) noexcept nogil
    int (*event_create)(void** event, unsigned flags) noexcept nogil
    int (*event_record)(void* event, void* stream) noexcept nogil
    int (*event_destroy)(void* event) noexcept nogil
    int (*allocate)(char** address, size_t size) noexcept nogil
    int (*free)(char* address) noexcept nogil
    int (*allocate_pinned)(char** address, size_t size, unsigned flags) noexcept nogil
    int (*free_pinned)(char* address) noexcept nogil
    int (*copy)(char* target, const char* source, size_t size, void* stream) noexcept nogil
    int (*address_range)(char** base, size_t* size, const char* address) noexcept nogil
    int (*module_load)(void** module, const char* ptx) noexcept nogil
    int (*module_function)(void** function, void* module, const char* name) noexcept nogil
    int (*launch)(
        void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
        unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** parameters,
        void** extra,
    ) noexcept nogil
    # This one is NULL before CUDA 11.7.
    int (*export_range)(
        void* handle, const char* address, size_t size, int kind, uint64_t flags) noexcept nogil

# Loads the driver, once, without initialising it. Only one thread may call this at a time.
cdef extern int cuda_load(Fault* fault) noexcept nogil
cdef extern const Cuda* cuda() noexcept nogil
# Turns CUDA's result into OK or a fault, in whose text `action` follows "CUDA cannot".
cdef extern int cuda_check(int result, const char* action, Fault* fault) noexcept nogil

# Makes a context current until cuda_leave, and returns CUDA's result. Meanwhile this thread's calls
# neither fail nor spoil a graph that is being captured on another stream. Pairs may nest.
cdef extern int cuda_enter(void* context) noexcept nogil
cdef extern void cuda_leave() noexcept nogil
