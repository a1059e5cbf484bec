from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memcpy

from cext.core.api cimport Buffer
from cext.core.packet cimport CHUNK_ALIGN

cdef extern from * nogil:
    """
    /* x86 shows stores in program order, and a processor with AVX makes an aligned 16-byte store
       indivisible. No wider store has that promise. ThreadSanitizer knows only the atomics. */
    #if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
    #include <emmintrin.h>
    #define pairs_are_ordered() __builtin_cpu_supports("avx")
    #define store_pair(target, source) \\
        (*(volatile __m128i*)(target) = _mm_loadu_si128((const __m128i*)(source)))
    #else
    #define pairs_are_ordered() 0
    #define store_pair(target, source) __builtin_unreachable()
    #endif
    #define store_word(target, word) \\
        __atomic_store_n((volatile uint64_t*)(target), word, __ATOMIC_RELAXED)
    #define store_word_last(target, word) \\
        __atomic_store_n((volatile uint64_t*)(target), word, __ATOMIC_RELEASE)
    """
    void prefetch "__builtin_prefetch"(const char* address, int for_writing)
    bint pairs_are_ordered()
    void store_pair(char* target, const char* source)
    void store_word(char* target, uint64_t word)
    void store_word_last(char* target, uint64_t word)

cdef enum:
    # How far ahead to prefetch. The buffer is rarely in cache, and narrow stores fetch it slowly.
    PREFETCH_BYTES = 2048
    CACHE_LINE_BYTES = 64


cdef public void place_in_order(
    const Buffer* buffer, uint64_t offset, const char* source, size_t length,
) noexcept nogil:
    cdef char* target = buffer.data + offset
    cdef size_t at = 0
    cdef size_t pair
    cdef uint64_t word
    # A buffer that holds flags is aligned to at least 8 bytes. Any other gets the memcpy below.
    if <uintptr_t>target % 16 == 0 and pairs_are_ordered():
        while at + CHUNK_ALIGN <= length:
            if at + PREFETCH_BYTES < length:
                prefetch(target + at + PREFETCH_BYTES, 1)
                prefetch(target + at + PREFETCH_BYTES + CACHE_LINE_BYTES, 1)
            for pair in range(CHUNK_ALIGN // 16):
                store_pair(target + at + 16 * pair, source + at + 16 * pair)
            at += CHUNK_ALIGN
    if <uintptr_t>target % 8 == 0:
        while at + 8 <= length:
            memcpy(&word, source + at, 8)
            if (at + 8) % CHUNK_ALIGN == 0:
                store_word_last(target + at, word)
            else:
                store_word(target + at, word)
            at += 8
    if at < length:
        memcpy(target + at, source + at, length - at)
