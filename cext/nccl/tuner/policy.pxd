# A tuner policy: rules from collective, size, ranks and nodes to algorithm, protocol and channels.
# docs/nccl.md describes the file.

from libc.stdint cimport uint64_t

from cext.base.fault cimport Fault

cdef enum:
    POLICY_VERSION = 1
    POLICY_BYTES_MAX = 1 << 20
    RULES_MAX = 4096
    ANY = -1

cdef struct Range:
    uint64_t least
    uint64_t most           # inclusive

cdef struct Rule:
    Range bytes
    Range ranks
    Range nodes
    int collective          # an ncclFunc_t, or ANY
    int algorithm           # an NCCL_ALGO_ number, or ANY
    int protocol            # an NCCL_PROTO_ number, or ANY
    int channels            # 0 leaves it to NCCL
    int line                # in the file; it comes last, because the digest stops before it

cdef struct Policy:
    uint64_t digest         # of the rules, whatever their spelling; never 0
    int count
    Rule rules[RULES_MAX]

# Any bytes are safe, and need no final NUL. A bad policy gives E_SETTING, with a text that names
# the file as `name`, and the line.
cdef extern int policy_parse(
    const char* text, size_t length, const char* name, Policy* policy, Fault* fault) noexcept nogil
cdef extern int policy_read(const char* path, Policy* policy, Fault* fault) noexcept nogil


cdef inline bint range_holds(const Range* values, uint64_t value) noexcept nogil:
    return values.least <= value <= values.most
