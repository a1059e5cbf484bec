from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf
from libc.string cimport memcmp

from cext.collective.kernels cimport OPS, TYPES, kernels_for, op_name
from cext.core.fault cimport E_MISMATCH, OK, Fault, fault_set

cdef enum:
    DESCRIPTION_BYTES = 96


cdef inline uint64_t scramble(uint64_t x) noexcept nogil:
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL
    return x ^ (x >> 31)


cdef public uint64_t signature_tag(const Signature* signature) noexcept nogil:
    cdef uint64_t kind = signature.call | signature.type << 8 | signature.op << 16
    return scramble(scramble(scramble(kind) + signature.count) + signature.number) | 1


cdef void describe(const Signature* signature, char* text) noexcept nogil:
    if signature.call == CALL_REFUSED:
        snprintf(text, DESCRIPTION_BYTES, "made a call that failed on its own arguments")
    elif signature.call == CALL_BARRIER:
        snprintf(text, DESCRIPTION_BYTES, "called barrier")
    elif signature.call == CALL_ALL_REDUCE and signature.type < TYPES and signature.op < OPS:
        snprintf(
            text, DESCRIPTION_BYTES, "called all_reduce with count %llu, dtype %s and op %s",
            <unsigned long long>signature.count, kernels_for(signature.type, True).name,
            op_name(signature.op))
    else:
        snprintf(text, DESCRIPTION_BYTES, "made a call that this version does not know")


cdef public int signature_compare(
    const Signature* ours, int rank, const Signature* theirs, int peer, Fault* fault,
) noexcept nogil:
    cdef char our_call[DESCRIPTION_BYTES]
    cdef char their_call[DESCRIPTION_BYTES]
    if memcmp(ours, theirs, sizeof(Signature)) == 0:
        return OK
    describe(ours, our_call)
    describe(theirs, their_call)
    return fault_set(
        fault, E_MISMATCH,
        "ranks disagree about collective %llu: rank %d %s, but rank %d %s; every rank must make "
        "the same calls in the same order",
        <unsigned long long>ours.number, peer, their_call, rank, our_call)
