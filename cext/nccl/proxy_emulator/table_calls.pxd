# Calls into an NCCL net table of version 8 to 12, as NCCL's own adapters make them.
#
# The emulator checks plugins, ours included, so it shares no declaration with abi.pxd or net/: a
# mistake in one cannot hide the same mistake in the other.

from libc.stdint cimport uint64_t

cdef enum:              # an entry has the same index in every version that has it
    ENTRY_name = 0
    ENTRY_init = 1
    ENTRY_devices = 2
    ENTRY_getProperties = 3
    ENTRY_listen = 4
    ENTRY_connect = 5
    ENTRY_accept = 6
    ENTRY_regMr = 7
    ENTRY_regMrDmaBuf = 8
    ENTRY_deregMr = 9
    ENTRY_isend = 10
    ENTRY_irecv = 11
    ENTRY_iflush = 12
    ENTRY_test = 13
    ENTRY_closeSend = 14
    ENTRY_closeRecv = 15
    ENTRY_closeListen = 16
    ENTRY_irecvConsumed = 18
    ENTRY_finalize = 20
    ENTRY_setNetAttr = 21

cdef enum:
    NCCL_PTR_HOST = 1
    NCCL_NET_TRAFFIC_CLASS_UNDEF = -1       # a config holds only a traffic class
    NCCL_NET_OPTIONAL_RECV_COMPLETION = 1   # NCCL presets it in *request
    NCCL_PROXY_MAX_SUBS = 64                # the length of the `sizes` that test gets for a receive
    MAX_RECVS = 8                           # the most buffers that the emulator gives one irecv
    UNWRITTEN = 0x5A5A5A5A                  # what each output holds before the call

cdef struct Table:
    void** entries
    int version

cdef struct RecvArgs:   # the arrays of one irecv or iflush
    int count
    void* data[MAX_RECVS]
    size_t sizes[MAX_RECVS]
    int tags[MAX_RECVS]
    void* mhandles[MAX_RECVS]

# Each function type is named for its arguments: P is a pointer, I an int, S a size_t, U a uint64_t.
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
ctypedef int (*PPSIUIP)(void*, void*, size_t, int, uint64_t, int, void*) noexcept nogil
ctypedef int (*PPSIPP)(void*, void*, size_t, int, void*, void*) noexcept nogil
ctypedef int (*PPSIPPP)(void*, void*, size_t, int, void*, void*, void*) noexcept nogil


cdef inline int call_init(
    const Table* table, void** context, uint64_t comm_id, void* logger, void* profiler,
) noexcept nogil:
    cdef void* function = table.entries[ENTRY_init]
    cdef int config = NCCL_NET_TRAFFIC_CLASS_UNDEF
    if table.version >= 11:
        return (<PUPPP>function)(context, comm_id, &config, logger, profiler)
    if table.version == 10:
        return (<PP>function)(logger, profiler)
    return (<P>function)(logger)


cdef inline int call_listen(
    const Table* table, void* context, int device, void* handle, void** comm,
) noexcept nogil:
    if table.version >= 11:
        return (<PIPP>table.entries[ENTRY_listen])(context, device, handle, comm)
    return (<IPP>table.entries[ENTRY_listen])(device, handle, comm)


cdef inline int call_connect(
    const Table* table, void* context, int device, void* handle, void** comm,
) noexcept nogil:
    cdef void* function = table.entries[ENTRY_connect]
    cdef int config = NCCL_NET_TRAFFIC_CLASS_UNDEF
    cdef void* device_comm = NULL
    if table.version >= 11:
        return (<PIPPP>function)(context, device, handle, comm, &device_comm)
    if table.version == 10:
        return (<IPPPP>function)(device, &config, handle, comm, &device_comm)
    return (<IPPP>function)(device, handle, comm, &device_comm)


cdef inline int call_isend(
    const Table* table, void* comm, void* data, size_t size, int tag, void* mhandle, void** request,
) noexcept nogil:
    cdef void* function = table.entries[ENTRY_isend]
    if table.version >= 10:
        return (<PPSIPPP>function)(comm, data, size, tag, mhandle, NULL, request)
    if table.version == 9:
        return (<PPSIPP>function)(comm, data, size, tag, mhandle, request)
    return (<PPIIPP>function)(comm, data, <int>size, tag, mhandle, request)


cdef inline void narrow_sizes(const RecvArgs* args, int* sizes) noexcept nogil:
    cdef int i
    for i in range(args.count):
        sizes[i] = <int>args.sizes[i]


cdef inline int call_irecv(
    const Table* table, void* comm, RecvArgs* args, bint bootstrap, void** request,
) noexcept nogil:
    # NCCL's bootstrap passes no array of profiler handles; its proxy passes an array of NULLs.
    cdef void* function = table.entries[ENTRY_irecv]
    cdef void* profiler_handles[MAX_RECVS]
    cdef int sizes[MAX_RECVS]
    cdef int i
    if table.version >= 10:
        for i in range(args.count):
            profiler_handles[i] = NULL
        return (<PIPPPPPP>function)(
            comm, args.count, args.data, args.sizes, args.tags, args.mhandles,
            NULL if bootstrap else <void*>profiler_handles, request)
    if table.version == 9:
        return (<PIPPPPP>function)(
            comm, args.count, args.data, args.sizes, args.tags, args.mhandles, request)
    narrow_sizes(args, sizes)
    if request[0] == <void*>NCCL_NET_OPTIONAL_RECV_COMPLETION:
        request[0] = NULL
    return (<PIPPPPP>function)(
        comm, args.count, args.data, sizes, args.tags, args.mhandles, request)


cdef inline int call_iflush(
    const Table* table, void* comm, RecvArgs* args, void** request,
) noexcept nogil:
    cdef int sizes[MAX_RECVS]
    narrow_sizes(args, sizes)
    return (<PIPPPP>table.entries[ENTRY_iflush])(
        comm, args.count, args.data, sizes, args.mhandles, request)


cdef inline int call_test(const Table* table, void* request, int* done, int* sizes) noexcept nogil:
    return (<PPP>table.entries[ENTRY_test])(request, done, sizes)
