# Calls into an NCCL net table of version 8 to 12, as NCCL's own adapters make them.
#
# The driver checks plugins, ours included, so it shares no declaration with cext/nccl: a mistake in
# one cannot hide the same mistake in the other.

from libc.stdint cimport uint64_t

cdef enum:              # a slot has the same index in every version that has it
    SLOT_NAME = 0
    SLOT_INIT = 1
    SLOT_DEVICES = 2
    SLOT_PROPERTIES = 3
    SLOT_LISTEN = 4
    SLOT_CONNECT = 5
    SLOT_ACCEPT = 6
    SLOT_REGISTER = 7
    SLOT_REGISTER_DMABUF = 8
    SLOT_DEREGISTER = 9
    SLOT_ISEND = 10
    SLOT_IRECV = 11
    SLOT_IFLUSH = 12
    SLOT_TEST = 13
    SLOT_CLOSE_SEND = 14
    SLOT_CLOSE_RECV = 15
    SLOT_CLOSE_LISTEN = 16
    SLOT_CONSUMED = 18
    SLOT_FINALIZE = 20
    SLOT_SET_ATTR = 21

cdef enum:
    HOST_MEMORY = 1
    OPTIONAL_COMPLETION = 1     # preset in *request
    GROUP_LIMIT = 8             # buffers in one irecv
    SIZES_LENGTH = 64           # ints that test gets for a receive
    UNWRITTEN = 0x5A5A5A5A      # what each output holds before the call

cdef struct Table:
    void** slots
    int version

cdef struct Group:              # the arrays of one irecv or iflush
    int count
    void* data[GROUP_LIMIT]
    size_t sizes[GROUP_LIMIT]
    int tags[GROUP_LIMIT]
    void* mhandles[GROUP_LIMIT]

# Named by their arguments: pointer, int, size_t, uint64_t.
ctypedef int (*P)(void*) noexcept nogil
ctypedef int (*PP)(void*, void*) noexcept nogil
ctypedef int (*PPP)(void*, void*, void*) noexcept nogil
ctypedef int (*PUPPP)(void*, uint64_t, void*, void*, void*) noexcept nogil
ctypedef int (*IP)(int, void*) noexcept nogil
ctypedef int (*IPP)(int, void*, void*) noexcept nogil
ctypedef int (*IPPP)(int, void*, void*, void*) noexcept nogil
ctypedef int (*IPPPP)(int, void*, void*, void*, void*) noexcept nogil
ctypedef int (*PIP)(void*, int, void*) noexcept nogil
ctypedef int (*PIPP)(void*, int, void*, void*) noexcept nogil
ctypedef int (*PIPPP)(void*, int, void*, void*, void*) noexcept nogil
ctypedef int (*PIPPPP)(void*, int, void*, void*, void*, void*) noexcept nogil
ctypedef int (*PIPPPPP)(void*, int, void*, void*, void*, void*, void*) noexcept nogil
ctypedef int (*PIPPPPPP)(void*, int, void*, void*, void*, void*, void*, void*) noexcept nogil
ctypedef int (*PPSIP)(void*, void*, size_t, int, void*) noexcept nogil
ctypedef int (*PPIIPP)(void*, void*, int, int, void*, void*) noexcept nogil
ctypedef int (*PPSILIP)(void*, void*, size_t, int, uint64_t, int, void*) noexcept nogil
ctypedef int (*PPSIPP)(void*, void*, size_t, int, void*, void*) noexcept nogil
ctypedef int (*PPSIPPP)(void*, void*, size_t, int, void*, void*, void*) noexcept nogil


cdef inline int call_init(
    const Table* table, void** context, uint64_t comm_id, int traffic_class, void* logger,
    void* profiler,
) noexcept nogil:
    cdef void* function = table.slots[SLOT_INIT]
    if table.version >= 11:
        return (<PUPPP>function)(context, comm_id, &traffic_class, logger, profiler)
    if table.version == 10:
        return (<PP>function)(logger, profiler)
    return (<P>function)(logger)


cdef inline int call_listen(
    const Table* table, void* context, int device, void* handle, void** comm,
) noexcept nogil:
    if table.version >= 11:
        return (<PIPP>table.slots[SLOT_LISTEN])(context, device, handle, comm)
    return (<IPP>table.slots[SLOT_LISTEN])(device, handle, comm)


cdef inline int call_connect(
    const Table* table, void* context, int device, int traffic_class, void* handle, void** comm,
) noexcept nogil:
    cdef void* function = table.slots[SLOT_CONNECT]
    cdef void* device_comm = NULL
    if table.version >= 11:
        return (<PIPPP>function)(context, device, handle, comm, &device_comm)
    if table.version == 10:
        return (<IPPPP>function)(device, &traffic_class, handle, comm, &device_comm)
    return (<IPPP>function)(device, handle, comm, &device_comm)


cdef inline int call_isend(
    const Table* table, void* comm, void* data, size_t size, int tag, void* mhandle, void** request,
) noexcept nogil:
    cdef void* function = table.slots[SLOT_ISEND]
    if table.version >= 10:
        return (<PPSIPPP>function)(comm, data, size, tag, mhandle, NULL, request)
    if table.version == 9:
        return (<PPSIPP>function)(comm, data, size, tag, mhandle, request)
    return (<PPIIPP>function)(comm, data, <int>size, tag, mhandle, request)


cdef inline void narrow_sizes(const Group* group, int* sizes) noexcept nogil:
    cdef int i
    for i in range(group.count):
        sizes[i] = <int>group.sizes[i]


cdef inline int call_irecv(
    const Table* table, void* comm, Group* group, bint bootstrap, void** request,
) noexcept nogil:
    # NCCL's bootstrap passes no array of profiler handles; its proxy passes one of NULLs.
    cdef void* function = table.slots[SLOT_IRECV]
    cdef void* profiler_handles[GROUP_LIMIT]
    cdef int sizes[GROUP_LIMIT]
    cdef int i
    if table.version >= 10:
        for i in range(group.count):
            profiler_handles[i] = NULL
        return (<PIPPPPPP>function)(
            comm, group.count, group.data, group.sizes, group.tags, group.mhandles,
            NULL if bootstrap else <void*>profiler_handles, request)
    if table.version == 9:
        return (<PIPPPPP>function)(
            comm, group.count, group.data, group.sizes, group.tags, group.mhandles, request)
    narrow_sizes(group, sizes)
    if request[0] == <void*>OPTIONAL_COMPLETION:
        request[0] = NULL
    return (<PIPPPPP>function)(
        comm, group.count, group.data, sizes, group.tags, group.mhandles, request)


cdef inline int call_iflush(
    const Table* table, void* comm, Group* group, void** request,
) noexcept nogil:
    cdef int sizes[GROUP_LIMIT]
    narrow_sizes(group, sizes)
    return (<PIPPPP>table.slots[SLOT_IFLUSH])(
        comm, group.count, group.data, sizes, group.mhandles, request)


cdef inline int call_test(const Table* table, void* request, int* done, int* sizes) noexcept nogil:
    return (<PPP>table.slots[SLOT_TEST])(request, done, sizes)
