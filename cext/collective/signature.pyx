from libc.stdio cimport snprintf
from libc.string cimport memcmp, memcpy, strlen

from cext.base.fault cimport E_MISMATCH, OK, Fault, copy_printable, fault_set
from cext.base.rng cimport scramble
from cext.collective.kernels cimport OPS, op_name

cdef enum:
    DESCRIPTION_BYTES = 224     # more than the longest description of a call


cdef public const char* collective_name(int collective) noexcept nogil:
    cdef const char* names[COLLECTIVES]
    names[:] = [
        b"", b"barrier", b"all_reduce", b"reduce_scatter", b"reduce", b"broadcast", b"gather",
        b"scatter", b"all_gather", b"all_to_all"]
    return names[collective]


cdef public const char* call_priority_name(int priority) noexcept nogil:
    cdef const char* names[CALL_PRIORITIES]
    names[:] = [b"normal", b"high", b"low"]
    return names[priority]


cdef public uint64_t signature_tag(const Signature* signature) noexcept nogil:
    cdef uint64_t word
    cdef uint64_t tag = signature.element.digest if collective_reduces(signature.collective) else 0
    cdef size_t offset
    for offset in range(0, sizeof(Signature) - sizeof(Element), 8):
        memcpy(&word, <const char*>signature + offset, 8)
        tag = scramble(tag + word)
    return tag | 1


cdef inline char* end(char* text) noexcept nogil:
    return text + strlen(text)


cdef inline size_t room(const char* text) noexcept nogil:
    return DESCRIPTION_BYTES - strlen(text)


cdef void describe(
    const Signature* signature, uint32_t rank, const Signature* other, char* text,
) noexcept nogil:
    # Says what a rank called. Its priority and algorithm appear only if they differ from `other`'s.
    cdef char dtype[ELEMENT_NAME_BYTES + 1]
    cdef char algorithm[ALGORITHM_BYTES + 1]
    cdef unsigned long long count = signature.count
    cdef int collective = signature.collective
    if collective == COLLECTIVE_REFUSED:
        snprintf(text, DESCRIPTION_BYTES, "made a call that failed on its own arguments")
        return
    if collective >= COLLECTIVES or signature.op >= OPS or signature.priority >= CALL_PRIORITIES:
        snprintf(text, DESCRIPTION_BYTES, "made a call that this version does not know")
        return
    copy_printable(dtype, sizeof(dtype), signature.element.name, ELEMENT_NAME_BYTES)
    snprintf(text, DESCRIPTION_BYTES, "called %s", collective_name(collective))
    if collective_reduces(collective):
        snprintf(
            end(text), room(text), " with count %llu, dtype %s and op %s", count, dtype,
            op_name(signature.op))
    elif collective != COLLECTIVE_BARRIER and collective != COLLECTIVE_ALL_TO_ALL:
        snprintf(end(text), room(text), " with %llu bytes", count)
    if collective >= COLLECTIVE_BROADCAST and dtype[0] != 0 and signature.element.rank == rank:
        snprintf(
            end(text), room(text), " %s dtype %s",
            <const char*>"with" if collective == COLLECTIVE_ALL_TO_ALL else <const char*>"of",
            dtype)
    if collective_has_root(collective):
        snprintf(end(text), room(text), ", root %u", signature.root)
    if signature.priority != other.priority:
        snprintf(end(text), room(text), ", priority %s", call_priority_name(signature.priority))
    if (collective == other.collective and signature.count == other.count
            and memcmp(signature.algorithm, other.algorithm, ALGORITHM_BYTES) != 0):
        copy_printable(algorithm, sizeof(algorithm), signature.algorithm, ALGORITHM_BYTES)
        snprintf(end(text), room(text), ", algorithm %s", algorithm)


cdef public int signature_compare(
    const Signature* ours, int rank, const Signature* theirs, int peer, Fault* fault,
) noexcept nogil:
    cdef char our_call[DESCRIPTION_BYTES]
    cdef char their_call[DESCRIPTION_BYTES]
    cdef uint64_t our_type = ours.element.digest, their_type = theirs.element.digest
    if memcmp(ours, theirs, sizeof(Signature) - sizeof(Element)) == 0:
        if our_type == their_type or our_type == 0 or their_type == 0:
            return OK
        rank, peer = ours.element.rank, theirs.element.rank
    describe(ours, rank, theirs, our_call)
    describe(theirs, peer, ours, their_call)
    return fault_set(
        fault, E_MISMATCH,
        "ranks disagree about collective %llu: rank %d %s, but rank %d %s; every rank must make "
        "the same calls in the same order",
        <unsigned long long>ours.number, peer, their_call, rank, our_call)
