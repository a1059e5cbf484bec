# What any number means in each of NCCL's variables. NCCL checks none of them, and mostly passes
# them to fields of the verbs API and of the NIC, which keep only their low bits.

from libc.stdint cimport int64_t


cdef inline int nccl_gid_index(int64_t number) noexcept nogil:
    # An index that is too large fails later on RoCE. Other networks never use the index.
    return max(<int>number, -1)


cdef inline int nccl_roce_version(int64_t number) noexcept nogil:
    # To NCCL a number other than 1 and 2 asks for neither version, so the default applies.
    return 1 if number == 1 else 2


cdef inline int nccl_traffic_class(int64_t number) noexcept nogil:
    return -1 if number == -1 else number & 255


cdef inline int nccl_service_level(int64_t number) noexcept nogil:
    return -1 if number == -1 else number & 15


cdef inline int nccl_pkey_index(int64_t number) noexcept nogil:
    return number & 65535


cdef inline int nccl_timeout(int64_t number) noexcept nogil:
    # NCCL's manual says that 32 and more mean no timeout, which verbs writes as 0.
    return number if 0 <= number <= 31 else 0


cdef inline int nccl_retry_count(int64_t number) noexcept nogil:
    # Job scripts often ask for more than the three bits that a queue pair has for it.
    return number if 0 <= number <= 7 else 7


cdef inline int nccl_relaxed_ordering(int64_t number) noexcept nogil:
    # NCCL carries on if libibverbs lacks relaxed ordering, even with 1. Here that is what 2 means.
    return 2 if number == 1 or number == 2 else 0
