# A tuner policy: rules from collective, size, ranks and nodes to algorithm, protocol and channels.
# docs/tuner.md describes the file.

from libc.stdint cimport uint64_t

from cext.base.fault cimport Fault

cdef enum:
    POLICY_VERSION = 1
    POLICY_BYTES_MAX = 1 << 20
    RULES_MAX = 4096
    ANY = -1

cdef struct Span:
    uint64_t least
    uint64_t most           # inclusive

cdef struct Rule:
    Span bytes
    Span ranks
    Span nodes
    int collective          # this and the next two are NCCL's numbers, or ANY
    int algorithm
    int protocol
    int channels            # 0 leaves it to NCCL
    int line

cdef struct Policy:
    uint64_t digest         # of the rules, whatever their spelling; never 0
    int count
    Rule rules[RULES_MAX]

# Any bytes are safe, and need no final NUL. Gives E_SETTING, naming `name` and the line.
cdef extern int policy_parse(
    const char* text, size_t length, const char* name, Policy* policy, Fault* fault) noexcept nogil
cdef extern int policy_read(const char* path, Policy* policy, Fault* fault) noexcept nogil


cdef inline bint span_holds(const Span* span, uint64_t value) noexcept nogil:
    return span.least <= value <= span.most
