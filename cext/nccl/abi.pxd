# The part of NCCL's plugin interface that the net plugin and the tuner use, under the names that
# it has in NCCL's src/include/plugin. The function tables are in net/tables.c and tuner/tables.c.

from libc.stdint cimport int16_t, int32_t, uint32_t, uint64_t

ctypedef public int ncclResult_t

cdef enum:
    ncclSuccess = 0
    ncclSystemError = 2
    ncclInternalError = 3
    ncclInvalidArgument = 4
    ncclInvalidUsage = 5
    ncclRemoteError = 6

cdef enum:
    NCCL_LOG_WARN = 2
    NCCL_LOG_INFO = 3
    # The subsystems of NCCL_DEBUG_SUBSYS
    NCCL_INIT = 0x1
    NCCL_NET = 0x10
    NCCL_TUNING = 0x40
    NCCL_ALL = -1

cdef enum:
    ncclFuncAllGather = 2
    ncclFuncReduceScatter = 3
    ncclFuncAllReduce = 4       # the last of the collectives that a tuner is asked about
    NCCL_ALGO_TREE = 0
    NCCL_ALGO_RING = 1
    NCCL_ALGO_NVLS = 4
    NCCL_ALGO_NVLS_TREE = 5
    NCCL_ALGO_PAT = 6
    NCCL_PROTO_LL = 0
    NCCL_PROTO_LL128 = 1
    NCCL_PROTO_SIMPLE = 2
    MAXCHANNELS = 64

cdef enum:
    NCCL_NET_HANDLE_MAXSIZE = 128
    NCCL_NET_MAX_REQUESTS = 32  # on a recvComm; a sendComm takes maxRecvs times as many
    NCCL_NET_TRAFFIC_CLASS_UNDEF = -1
    NCCL_NET_ID_UNDEF = -1
    NCCL_NET_MAX_DEVS_PER_NIC_V11 = 4
    NCCL_NET_MAX_DEVS_PER_NIC = 8
    NCCL_PTR_HOST = 1
    NCCL_PTR_CUDA = 2
    NCCL_PTR_DMABUF = 4
    MAX_NET_SIZE = 1 << 30
    MAX_COLLNET_SIZE = 1 << 29

ctypedef void (*ncclDebugLogger_t)(
    int level, unsigned long flags, const char* file, int line, const char* fmt, ...
) noexcept nogil

cdef struct ncclNetCommConfig_t:
    int trafficClass

cdef struct ncclNetAttr_t:
    int32_t sendCommAttr[4]     # counts of peers and flows, which the plugin does not use
    int32_t recvCommAttr[4]
    uint32_t op, algo, proto    # bit masks, with every bit set if NCCL does not know

cdef struct ncclNetVDeviceProps_v9_t:   # v10 and v11 are the same
    int ndevs
    int devs[NCCL_NET_MAX_DEVS_PER_NIC_V11]

cdef struct ncclNetVDeviceProps_v12_t:
    int ndevs
    int devs[NCCL_NET_MAX_DEVS_PER_NIC]

cdef struct ncclNetProperties_v8_t:
    const char* name
    const char* pciPath
    uint64_t guid
    int ptrSupport, regIsGlobal, speed, port
    float latency
    int maxComms, maxRecvs, netDeviceType, netDeviceVersion

cdef struct ncclNetProperties_v9_t:     # v10 is the same
    const char* name
    const char* pciPath
    uint64_t guid
    int ptrSupport, regIsGlobal, forceFlush, speed, port
    float latency
    int maxComms, maxRecvs, netDeviceType, netDeviceVersion
    ncclNetVDeviceProps_v9_t vProps
    size_t maxP2pBytes, maxCollBytes

cdef struct ncclNetProperties_v11_t:
    ncclNetProperties_v9_t v9           # v11 only appends a field
    int maxMultiRequestSize

cdef struct ncclNetProperties_v12_t:
    const char* name
    const char* pciPath
    uint64_t guid
    int ptrSupport, regIsGlobal, forceFlush, speed, port
    float latency
    int maxComms, maxRecvs, netDeviceType, netDeviceVersion
    ncclNetVDeviceProps_v12_t vProps
    size_t maxP2pBytes, maxCollBytes
    int maxMultiRequestSize
    int16_t railId, planeId


cdef inline void call_logger(
    ncclDebugLogger_t logger, bint is_warning, unsigned long subsystem, const char* form,
    const char* text,
) noexcept nogil:
    # Writes one line to NCCL's log. A warning is shown whichever subsystems the user has chosen.
    if logger != NULL and is_warning:
        logger(NCCL_LOG_WARN, <unsigned long>NCCL_ALL, "uccl-py", 0, form, text)
    elif logger != NULL:
        logger(NCCL_LOG_INFO, NCCL_INIT | subsystem, "uccl-py", 0, form, text)
