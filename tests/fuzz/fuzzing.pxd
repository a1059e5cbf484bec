# What every target needs: taking its input apart, and failing.

from libc.stdint cimport uint8_t, uint64_t
from libc.stdio cimport fprintf, stderr
from libc.stdlib cimport abort, malloc
from libc.string cimport memchr, memcpy, memset

cdef extern from "<sanitizer/asan_interface.h>" nogil:
    void poison "__asan_poison_memory_region"(const void*, size_t)
    void unpoison "__asan_unpoison_memory_region"(const void*, size_t)

cdef struct Input:
    const uint8_t* rest
    size_t left


cdef inline void take_bytes(Input* source, void* target, size_t length) noexcept nogil:
    # An input that has run out goes on with zeros.
    cdef size_t present = min(length, source.left)
    memset(target, 0, length)
    memcpy(target, source.rest, present)
    source.rest += present
    source.left -= present


cdef inline uint64_t take(Input* source, size_t length) noexcept nogil:
    cdef uint64_t value = 0
    take_bytes(source, &value, length)
    return value


cdef inline char* exact_copy(const void* original, size_t length) noexcept nogil:
    # With no slack, so that the sanitizer sees a read of one byte too many.
    return <char*>memcpy(malloc(length), original, length)


cdef inline void require(bint condition, const char* rule) noexcept nogil:
    if not condition:
        fprintf(stderr, "broken rule: %s\n", rule)
        abort()


cdef inline void require_text(const char* text, size_t room) noexcept nogil:
    require(text[0] != 0 and memchr(text, 0, room) != NULL, "an error has a message")
