# NCCL's constants and structs, for net tables v8 to v12. tables.c holds the tables themselves.

from libc.stdint cimport int16_t, uint32_t, uint64_t

cdef enum:
    NCCL_SUCCESS = 0
    NCCL_SYSTEM_ERROR = 2
    NCCL_INTERNAL_ERROR = 3
    NCCL_INVALID_ARGUMENT = 4
    NCCL_INVALID_USAGE = 5
    NCCL_REMOTE_ERROR = 6

cdef enum:
    NCCL_LOG_WARN = 2
    NCCL_LOG_INFO = 3
    NCCL_SUBSYSTEM_INIT = 0x1
    NCCL_SUBSYSTEM_NET = 0x10
    NCCL_SUBSYSTEM_TUNING = 0x40

cdef enum:
    NCCL_ALL_GATHER = 2         # collectives
    NCCL_REDUCE_SCATTER = 3
    NCCL_ALL_REDUCE = 4
    NCCL_TREE = 0               # algorithms
    NCCL_RING = 1
    NCCL_NVLS = 4
    NCCL_NVLS_TREE = 5
    NCCL_PAT = 6
    NCCL_LL = 0                 # protocols
    NCCL_LL128 = 1
    NCCL_SIMPLE = 2
    NCCL_CHANNELS_MAX = 64

cdef enum:
    NCCL_HANDLE_BYTES = 128
    NCCL_REQUESTS_MAX = 32      # receives on one comm; sends may be this times the largest group
    NCCL_POINTER_HOST = 1
    NCCL_POINTER_CUDA = 2
    NCCL_POINTER_DMABUF = 4
    NCCL_MESSAGE_BYTES_MAX = 1 << 30
    NCCL_UNDEFINED = -1

ctypedef void (*Logger)(
    int level, unsigned long flags, const char* file, int line, const char* form, ...
) noexcept nogil

cdef struct CommConfig:
    int traffic_class

cdef struct Attributes:         # 44 bytes
    int peers_and_flows[8]
    uint32_t operations         # these three are masks, with all bits set for unknown
    uint32_t algorithms
    uint32_t protocols

# Two runs of fields that every version of the properties has in the same order.
cdef struct Identity:
    const char* name
    const char* pci_path
    uint64_t guid
    int pointer_support
    int registration_is_global

cdef struct Abilities:
    int speed_mbps
    int port
    float latency_us
    int comms_max
    int group_max
    int device_type
    int device_version

cdef struct PropertiesV8:       # 64 bytes
    Identity identity
    Abilities abilities

cdef struct PropertiesV9:       # 104 bytes; also v10
    Identity identity
    int force_flush
    Abilities abilities
    int member_count
    int members[4]
    size_t p2p_bytes_max
    size_t collective_bytes_max

cdef struct PropertiesV11:      # 112 bytes
    PropertiesV9 v9
    int multi_request_max

cdef struct PropertiesV12:      # 128 bytes
    Identity identity
    int force_flush
    Abilities abilities
    int member_count
    int members[8]
    size_t p2p_bytes_max
    size_t collective_bytes_max
    int multi_request_max
    int16_t rail
    int16_t plane


cdef inline bint announces_ring_or_tree(const Attributes* attributes) noexcept nogil:
    # For a send or a receive, the algorithm is left over from the last collective.
    cdef uint32_t shapes = 1 << NCCL_RING | 1 << NCCL_TREE | 1 << NCCL_NVLS_TREE
    return (
        attributes.operations >> (NCCL_ALL_REDUCE + 1) == 0 and attributes.algorithms != 0
        and attributes.algorithms & ~shapes == 0)


cdef inline void call_logger(
    Logger logger, bint is_warning, unsigned long subsystem, const char* form, const char* text,
) noexcept nogil:
    if logger != NULL and is_warning:
        logger(NCCL_LOG_WARN, <unsigned long>-1, "uccl-py", 0, form, text)
    elif logger != NULL:
        logger(NCCL_LOG_INFO, NCCL_SUBSYSTEM_INIT | subsystem, "uccl-py", 0, form, text)
