# What ranks must agree on for one collective. It travels as is, as the collective's first message;
# the protocol's version covers its layout.

from libc.stdint cimport uint8_t, uint32_t, uint64_t

from cext.base.fault cimport Fault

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
    ELEMENT_NAME_BYTES = 52

cdef packed struct Element:
    # The type of the arrays' elements. All zeros is plain bytes, which match any type.
    uint64_t digest             # of its whole name
    uint32_t rank               # that has it
    char name[ELEMENT_NAME_BYTES]

cdef packed struct Signature:   # what a call does not use is 0
    uint64_t number             # how many collectives came before
    uint64_t count
    uint32_t root
    uint8_t call
    uint8_t type                # of the kernels
    uint8_t op
    uint8_t priority            # an URGENCY
    char algorithm[ALGORITHM_BYTES]
    Element element


cdef inline size_t signature_bytes(const Signature* signature) noexcept nogil:
    # How much of it travels.
    return sizeof(Signature) - (0 if signature.element.digest != 0 else sizeof(Element))


cdef inline uint64_t scramble(uint64_t x) noexcept nogil:
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL
    return x ^ (x >> 31)


cdef inline bint call_reduces(int call) noexcept nogil:
    return CALL_ALL_REDUCE <= call <= CALL_REDUCE


cdef inline bint call_has_root(int call) noexcept nogil:
    return CALL_REDUCE <= call <= CALL_SCATTER


cdef extern const char* call_name(int call) noexcept nogil
cdef extern const char* urgency_name(int urgency) noexcept nogil
# The tag of the collective's data, always odd. It is a hash of all that must be equal, so the data
# of ranks that disagree about that never meets.
cdef extern uint64_t signature_tag(const Signature* signature) noexcept nogil
# OK if they match, or E_MISMATCH with both described. `theirs` is untrusted.
cdef extern int signature_compare(
    const Signature* ours, int rank, const Signature* theirs, int peer, Fault* fault,
) noexcept nogil
