# The data path's calls into an NCCL net table of version 8 to 12, as NCCL's own adapters make
# them. The calls that set up and close connections are made from Python, in net.py.
#
# The emulator checks plugins, ours included, so it shares no declaration with abi.pxd or net/: a
# mistake in one cannot hide the same mistake in the other.

cdef enum:              # an entry has the same index in every version that has it
    ENTRY_isend = 10
    ENTRY_irecv = 11
    ENTRY_iflush = 12
    ENTRY_test = 13
    ENTRY_irecvConsumed = 18

cdef enum:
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

# Each function type is named for its arguments: P is a pointer, I an int and S a size_t.
ctypedef int (*PPP)(void*, void*, void*) noexcept nogil
ctypedef int (*PIP)(void*, int, void*) noexcept nogil
ctypedef int (*PIPPPP)(void*, int, void*, void*, void*, void*) noexcept nogil
ctypedef int (*PIPPPPP)(void*, int, void*, void*, void*, void*, void*) noexcept nogil
ctypedef int (*PIPPPPPP)(void*, int, void*, void*, void*, void*, void*, void*) noexcept nogil
ctypedef int (*PPIIPP)(void*, void*, int, int, void*, void*) noexcept nogil
ctypedef int (*PPSIPP)(void*, void*, size_t, int, void*, void*) noexcept nogil
ctypedef int (*PPSIPPP)(void*, void*, size_t, int, void*, void*, void*) noexcept nogil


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
