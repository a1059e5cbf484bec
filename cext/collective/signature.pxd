# What ranks must agree on for one collective. It travels as is, as the collective's first message;
# the protocol's version covers its layout.

from libc.stdint cimport uint8_t, uint32_t, uint64_t

from cext.core.fault cimport Fault

cdef enum:
    CALL_REFUSED = 0        # the rank refused its own arguments, and only keeps count
    CALL_BARRIER = 1
    CALL_ALL_REDUCE = 2
    CALL_REDUCE_SCATTER = 3
    CALL_REDUCE = 4
    CALL_BROADCAST = 5      # this and what follows only move bytes, and count those
    CALL_GATHER = 6
    CALL_SCATTER = 7
    CALL_ALL_GATHER = 8
    CALL_ALL_TO_ALL = 9     # its count is 0: the ends of each message compare its size
    CALLS = 10

cdef enum:
    URGENCY_NORMAL = 0
    URGENCY_HIGH = 1
    URGENCY_LOW = 2
    URGENCIES = 3

cdef enum:
    ALGORITHM_BYTES = 16

cdef packed struct Signature:   # 40 bytes; what a call does not use is 0
    uint64_t number             # how many collectives came before
    uint64_t count
    uint32_t root
    uint8_t call
    uint8_t type
    uint8_t op
    uint8_t priority            # an URGENCY
    char algorithm[ALGORITHM_BYTES]


cdef inline bint call_reduces(int call) noexcept nogil:
    return CALL_ALL_REDUCE <= call <= CALL_REDUCE


cdef inline bint call_has_root(int call) noexcept nogil:
    return CALL_REDUCE <= call <= CALL_SCATTER


cdef extern const char* call_name(int call) noexcept nogil
cdef extern const char* urgency_name(int urgency) noexcept nogil
# The tag of the collective's data, always odd. It is a hash of the whole signature, so the data of
# ranks that disagree never meets.
cdef extern uint64_t signature_tag(const Signature* signature) noexcept nogil
# OK if they are equal, or E_MISMATCH with both described. `theirs` is untrusted.
cdef extern int signature_compare(
    const Signature* ours, int rank, const Signature* theirs, int peer, Fault* fault,
) noexcept nogil
