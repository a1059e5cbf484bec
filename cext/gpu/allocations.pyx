from libc.stdint cimport uint64_t
from libc.string cimport memset
from posix.unistd cimport close

from cext.core.fault cimport E_DEVICE, OK, Fault, fault_set
from cext.gpu.cuda cimport (
    HANDLE_DMA_BUF, MEMORY_TYPE_DEVICE, POINTER_BUFFER_ID, POINTER_IS_LEGACY_IPC_CAPABLE,
    POINTER_IS_MANAGED, POINTER_MEMORY_BLOCK_ID, POINTER_MEMORY_TYPE, cuda, cuda_check)
from cext.runtime.engine cimport Engine
from cext.runtime.pins cimport Pin, pin_acquire, span_widen
from cext.wire.interface cimport Span


cdef uint64_t attribute(int name, const char* address) noexcept nogil:
    # 0 if CUDA does not say. The values are of various widths, and the machine is little-endian.
    cdef uint64_t value = 0
    return value if cuda().pointer_attribute(&value, name, address) == 0 else 0


cdef inline uint64_t fold(uint64_t identity, uint64_t part) noexcept nogil:
    identity = (identity ^ part) * 0x9e3779b97f4a7c15ULL
    return identity ^ identity >> 32


cdef public bint allocation_find(
    const char* address, uint64_t length, Allocation* allocation,
) noexcept nogil:
    cdef const char* end = address + length
    cdef char* base
    cdef size_t size
    cdef uint64_t buffer_id, block_id, identity = 0
    cdef bint known = True
    allocation.address = NULL
    while address < end:
        if (attribute(POINTER_MEMORY_TYPE, address) != MEMORY_TYPE_DEVICE
                or attribute(POINTER_IS_MANAGED, address)
                or cuda().address_range(&base, &size, address) != 0 or base + size <= address):
            return False
        buffer_id = block_id = attribute(POINTER_BUFFER_ID, address)
        # Unless cuMemAlloc made it, other pages can be mapped here without a new allocation.
        if not attribute(POINTER_IS_LEGACY_IPC_CAPABLE, address):
            block_id = attribute(POINTER_MEMORY_BLOCK_ID, address)
        known = known and buffer_id != 0 and block_id != 0
        identity = fold(fold(identity, buffer_id), block_id)
        if allocation.address == NULL:
            allocation.address = base
        address = base + size
    allocation.length = address - allocation.address
    allocation.identity = identity if known else 0
    return True


cdef public int allocation_pin(
    Engine* engine, const Allocation* allocation, Pin** pin, Fault* fault,
) noexcept nogil:
    cdef Span span
    cdef int code = fault_set(fault, E_DEVICE, "the nvidia-peermem module is not loaded")
    memset(&span, 0, sizeof(span))
    span.address = allocation.address
    span.length = allocation.length
    span.on_gpu = True
    span_widen(&span)
    if engine.device.gpu_by_dmabuf and cuda().export_range != NULL:
        code = cuda_check(
            cuda().export_range(&span.dmabuf, span.address, span.length, HANDLE_DMA_BUF, 0),
            "export the memory as a DMA-BUF", fault)
        if code == OK:
            code = pin_acquire(engine, &span, allocation.identity, pin, fault)
            close(span.dmabuf)
    if code != OK and engine.device.gpu_by_address:
        span.dmabuf = -1
        code = pin_acquire(engine, &span, allocation.identity, pin, fault)
    return code
