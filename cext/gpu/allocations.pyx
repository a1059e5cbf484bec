from posix.unistd cimport close

from cext.base.fault cimport E_DEVICE, OK, Fault, fault_set
from cext.engine.mr_cache cimport MrEntry, mr_acquire, widen_to_pages
from cext.gpu.cuda cimport (
    HANDLE_DMA_BUF, MEMORY_TYPE_DEVICE, POINTER_BUFFER_ID, POINTER_IS_GPU_DIRECT_RDMA_CAPABLE,
    POINTER_IS_LEGACY_IPC_CAPABLE, POINTER_IS_MANAGED, POINTER_MEMORY_BLOCK_ID, POINTER_MEMORY_TYPE,
    cuda, cuda_check)
from cext.wire.interface cimport MemoryRange


cdef uint64_t attribute(int name, const char* address) noexcept nogil:
    # Returns 0 if CUDA does not say. Narrower values fit too, since the machine is little-endian.
    cdef uint64_t value = 0
    return value if cuda().pointer_attribute(&value, name, address) == 0 else 0


cdef inline uint64_t hash_combine(uint64_t identity, uint64_t part) noexcept nogil:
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
    allocation.mappings = 0
    allocation.rdma_capable = attribute(POINTER_IS_GPU_DIRECT_RDMA_CAPABLE, address) != 0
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
        identity = hash_combine(hash_combine(identity, buffer_id), block_id)
        if allocation.address == NULL:
            allocation.address = base
        allocation.mappings += 1
        address = base + size
    allocation.length = address - allocation.address
    allocation.identity = identity if known else 0
    return True


cdef MemoryRange pages_of(const Allocation* allocation) noexcept nogil:
    cdef MemoryRange memory = MemoryRange(
        address=allocation.address, length=allocation.length, on_gpu=True, read_only=False,
        dmabuf=0, dmabuf_offset=0)
    widen_to_pages(&memory)
    return memory


cdef public int allocation_export(
    const Allocation* allocation, int* dmabuf, Fault* fault,
) noexcept nogil:
    cdef MemoryRange memory = pages_of(allocation)
    if cuda().export_range == NULL:
        return fault_set(fault, E_DEVICE, "DMA-BUFs need the driver of CUDA 11.7 or later")
    return cuda_check(
        cuda().export_range(dmabuf, memory.address, memory.length, HANDLE_DMA_BUF, 0),
        "export the memory as a DMA-BUF", fault)


cdef public int allocation_register(
    Engine* engine, const Allocation* allocation, MrEntry** mr, Fault* fault,
) noexcept nogil:
    cdef MemoryRange memory = pages_of(allocation)
    cdef Fault as_dmabuf, by_address
    if not engine.device.gpu_by_dmabuf:
        fault_set(&as_dmabuf, E_DEVICE, "the NIC takes no DMA-BUFs")
    elif allocation_export(allocation, &memory.dmabuf, &as_dmabuf) == OK:
        as_dmabuf.code = mr_acquire(engine, &memory, allocation.identity, mr, &as_dmabuf)
        close(memory.dmabuf)
        if as_dmabuf.code == OK:
            return OK

    memory.dmabuf = -1
    if allocation.mappings > 1:
        fault_set(
            &by_address, E_DEVICE, "nvidia-peermem cannot register an array that spans several "
            "mappings; set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False")
    elif not engine.device.gpu_by_address:
        fault_set(&by_address, E_DEVICE, "the nvidia-peermem module is not loaded")
    elif mr_acquire(engine, &memory, allocation.identity, mr, &by_address) == OK:
        return OK
    if not allocation.rdma_capable:
        fault_set(
            &by_address, E_DEVICE, "CUDA does not offer this memory to NICs; if PyTorch made it, "
            "use its native allocator, and either release 2.8 up or expandable_segments:False")
    return fault_set(fault, E_DEVICE, "%s; and %s", as_dmabuf.text, by_address.text)
