# What ranks must agree on for one collective. The struct itself is sent as the collective's first
# message, so a change to its layout needs a new PROTOCOL_VERSION.

from libc.stdint cimport uint8_t, uint32_t, uint64_t

from cext.base.fault cimport Fault

cdef enum:
    # The order matters. Those before COLLECTIVE_REDUCE need one round of agreement.pxd. Those from
    # COLLECTIVE_BROADCAST on only move data, so their count is in bytes. In those from
    # COLLECTIVE_ALL_GATHER on, either every rank sends to all the others or none does.
    COLLECTIVE_REFUSED = 0      # the rank refused its own arguments, but the call still counts
    COLLECTIVE_BARRIER = 1
    COLLECTIVE_ALL_REDUCE = 2
    COLLECTIVE_REDUCE_SCATTER = 3
    COLLECTIVE_REDUCE = 4
    COLLECTIVE_BROADCAST = 5
    COLLECTIVE_GATHER = 6
    COLLECTIVE_SCATTER = 7
    COLLECTIVE_ALL_GATHER = 8
    COLLECTIVE_ALL_TO_ALL = 9   # its count is 0, and the two ends of each message compare sizes
    COLLECTIVES = 10

cdef enum:
    CALL_PRIORITY_NORMAL = 0
    CALL_PRIORITY_HIGH = 1
    CALL_PRIORITY_LOW = 2
    CALL_PRIORITIES = 3

cdef enum:
    ALGORITHM_BYTES = 16
    ELEMENT_NAME_BYTES = 52

cdef packed struct Element:
    # The type of the arrays' elements. All zeros is plain bytes, which match any type.
    uint64_t digest             # a hash of the type's whole name
    uint32_t rank               # the rank whose arrays have this type
    char name[ELEMENT_NAME_BYTES]

cdef packed struct Signature:
    # Fields that a collective does not use are 0.
    uint64_t number             # how many collectives came before
    uint64_t count
    uint32_t root
    uint8_t collective
    uint8_t type                # the argument of kernels_for
    uint8_t op
    uint8_t priority            # a CALL_PRIORITY
    char algorithm[ALGORITHM_BYTES]
    Element element


cdef inline size_t signature_bytes(const Signature* signature) noexcept nogil:
    # How much of it is sent: the element is left out for plain bytes.
    return sizeof(Signature) - (0 if signature.element.digest != 0 else sizeof(Element))


cdef inline bint collective_reduces(int collective) noexcept nogil:
    return COLLECTIVE_ALL_REDUCE <= collective <= COLLECTIVE_REDUCE


cdef inline bint collective_has_root(int collective) noexcept nogil:
    return COLLECTIVE_REDUCE <= collective <= COLLECTIVE_SCATTER


cdef extern const char* collective_name(int collective) noexcept nogil
cdef extern const char* call_priority_name(int priority) noexcept nogil
# The tag of the collective's data, always odd. It is a hash of all that must be equal, so the data
# of ranks that disagree is never matched.
cdef extern uint64_t signature_tag(const Signature* signature) noexcept nogil
# Returns OK if they match, or else E_MISMATCH with both described. `theirs` is untrusted.
cdef extern int signature_compare(
    const Signature* ours, int rank, const Signature* theirs, int peer, Fault* fault,
) noexcept nogil
