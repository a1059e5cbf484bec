from libc.string cimport strlen
from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen, dlsym

from cext.base.fault cimport E_DEVICE, E_MEMORY, OK, Fault, fault_set

cdef extern from *:
    "static __thread int enter_depth, callers_capture_mode;"
    int enter_depth, callers_capture_mode

cdef Cuda driver
cdef bint loaded


cdef const char* names() noexcept nogil:
    return (
        "cuInit\0cuGetErrorString\0cuDeviceGet\0cuDevicePrimaryCtxRetain\0cuCtxPushCurrent_v2\0"
        "cuCtxPopCurrent_v2\0cuCtxGetDevice\0cuThreadExchangeStreamCaptureMode\0"
        "cuPointerGetAttribute\0cuCtxSynchronize\0cuStreamCreateWithPriority\0"
        "cuStreamDestroy_v2\0cuStreamIsCapturing\0"
        "cuStreamQuery\0cuStreamSynchronize\0cuStreamWaitEvent\0cuEventCreate\0cuEventRecord\0"
        "cuEventDestroy_v2\0cuMemAlloc_v2\0cuMemFree_v2\0cuMemHostAlloc\0cuMemFreeHost\0"
        "cuMemcpyAsync\0cuMemGetAddressRange_v2\0cuModuleLoadData\0cuModuleGetFunction\0"
        "cuLaunchKernel\0cuMemGetHandleForAddressRange\0")


cdef public int cuda_load(Fault* fault) noexcept nogil:
    global loaded
    if loaded:
        return OK
    cdef void* library = dlopen("libcuda.so.1", RTLD_NOW)
    if library == NULL:
        return fault_set(
            fault, E_DEVICE, "an array is on a GPU, but NVIDIA's driver cannot be loaded: %s; add "
            "the folder of libcuda.so.1 to LD_LIBRARY_PATH", dlerror())
    cdef void** slot = <void**>&driver
    cdef const char* name = names()
    while name[0] != 0:
        slot[0] = dlsym(library, name)
        if slot[0] == NULL and slot != <void**>&driver.export_range:
            return fault_set(fault, E_DEVICE, "libcuda.so.1 lacks %s; update NVIDIA's driver", name)
        name += strlen(name) + 1
        slot += 1
    loaded = True
    return OK


cdef public const Cuda* cuda() noexcept nogil:
    return &driver


cdef public int cuda_check(int result, const char* action, Fault* fault) noexcept nogil:
    cdef const char* text = NULL
    if result == 0:
        return OK
    if driver.error_string(result, &text) != 0 or text == NULL:
        text = "unknown error"
    return fault_set(
        fault, E_MEMORY if result == CUDA_OUT_OF_MEMORY else E_DEVICE,
        "CUDA cannot %s: %s (error %d)", action, text, result)


cdef public int cuda_enter(void* context) noexcept nogil:
    global enter_depth, callers_capture_mode
    cdef int result = driver.context_push(context)
    if result == 0:
        enter_depth += 1
        if enter_depth == 1:
            callers_capture_mode = CAPTURE_MODE_RELAXED
            driver.exchange_capture_mode(&callers_capture_mode)
    return result


cdef public void cuda_leave() noexcept nogil:
    global enter_depth
    cdef void* context
    enter_depth -= 1
    if enter_depth == 0:
        driver.exchange_capture_mode(&callers_capture_mode)
    driver.context_pop(&context)
