# What ranks must agree on for one collective. It travels as is, as the collective's first message;
# the protocol's version covers its layout.

from libc.stdint cimport uint8_t, uint64_t

from cext.core.fault cimport Fault

cdef enum:
    CALL_REFUSED = 0        # the rank refused its own arguments, and only keeps count
    CALL_BARRIER = 1
    CALL_ALL_REDUCE = 2

cdef enum:
    SIGNATURE_TAG = 0

cdef packed struct Signature:   # 24 bytes; what a call does not use is 0
    uint64_t number             # how many collectives came before
    uint64_t count
    uint8_t call
    uint8_t type
    uint8_t op
    uint8_t reserved[5]

# The tag of the collective's data, never SIGNATURE_TAG. It is a hash of the whole signature, so the
# data of ranks that disagree never meets.
cdef extern uint64_t signature_tag(const Signature* signature) noexcept nogil
# OK if they are equal, or E_MISMATCH with both described. `theirs` is untrusted.
cdef extern int signature_compare(
    const Signature* ours, int rank, const Signature* theirs, int peer, Fault* fault,
) noexcept nogil
