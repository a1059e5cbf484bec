from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

cdef extern from * nogil:
    """
    /* Odd, with irregular bits (2^64 over the golden ratio), so nearby words differ widely. */
    #define WORD_STRIDE 0x9E3779B97F4A7C15ull

    /* Reading a line while the transport writes it is the point of LL, not a race to report. */
    #ifdef __SANITIZE_THREAD__
    __attribute__((no_sanitize("thread"), noinline))
    #endif
    static uint64_t load_racy(const uint64_t* word) {
        uint64_t value = *(const volatile uint64_t*)word;
    #ifndef __SANITIZE_THREAD__
        __atomic_thread_fence(__ATOMIC_ACQUIRE);
    #endif
        return value;
    }
    """
    const uint64_t WORD_STRIDE
    uint64_t load_racy(const uint64_t* word)

cdef enum:
    LL128_WORDS = 16    # in a line; the last is the flag


cdef inline uint64_t scramble(uint64_t value) noexcept nogil:
    value = (value ^ (value >> 31)) * WORD_STRIDE
    return value ^ (value >> 29)


cdef inline uint64_t word_at(uint64_t seed, size_t index) noexcept nogil:
    return seed + index * WORD_STRIDE


cdef inline uint64_t ll_word(uint64_t seed, size_t index, int64_t step) noexcept nogil:
    return (word_at(seed, index) >> 32) | (<uint64_t><uint32_t>(step + 1) << 32)


cdef inline int nonzero_bytes(uint64_t difference) noexcept nogil:
    cdef int count = 0
    while difference:
        count += (difference & 0xFF) != 0
        difference >>= 8
    return count


cdef public uint64_t payload_seed(uint64_t connection, int64_t step) noexcept nogil:
    return scramble(scramble(connection + WORD_STRIDE) + <uint64_t>step)


cdef public void payload_fill(char* data, size_t size, uint64_t seed) noexcept nogil:
    cdef size_t i
    cdef uint64_t word
    for i in range(size // 8):
        word = word_at(seed, i)
        memcpy(data + 8 * i, &word, 8)
    word = word_at(seed, size // 8)
    memcpy(data + size - size % 8, &word, size % 8)


cdef public int64_t payload_check(const char* data, size_t size, uint64_t seed) noexcept nogil:
    cdef size_t i
    cdef uint64_t word
    cdef int64_t wrong = 0
    for i in range(size // 8):
        memcpy(&word, data + 8 * i, 8)
        wrong += nonzero_bytes(word ^ word_at(seed, i))
    word = word_at(seed, size // 8)
    memcpy(&word, data + size - size % 8, size % 8)
    return wrong + nonzero_bytes(word ^ word_at(seed, size // 8))


cdef public int64_t canary_check(const char* data, size_t size) noexcept nogil:
    cdef size_t i
    cdef int64_t stray = 0
    if size == 0 or (<unsigned char>data[0] == CANARY and memcmp(data, data + 1, size - 1) == 0):
        return 0
    for i in range(size):
        stray += <unsigned char>data[i] != CANARY
    return stray


cdef public void ll_fill(
    char* data, size_t size, int protocol, uint64_t seed, int64_t step,
) noexcept nogil:
    cdef uint64_t* words = <uint64_t*>data
    cdef size_t i
    for i in range(size // 8):
        if protocol == NCCL_PROTO_LL:
            words[i] = ll_word(seed, i, step)
        elif i % LL128_WORDS == LL128_WORDS - 1:
            words[i] = step + 1
        else:
            words[i] = word_at(seed, i)


cdef public size_t ll_poll(
    const char* data, size_t offset, size_t size, int protocol, uint64_t seed, int64_t step,
    int64_t* wrong,
) noexcept nogil:
    cdef const uint64_t* words = <const uint64_t*>data
    cdef size_t at = offset // 8
    cdef size_t i
    cdef uint64_t word
    while at < size // 8:
        if protocol == NCCL_PROTO_LL:
            word = load_racy(words + at) ^ ll_word(seed, at, step)
            if word >> 32:
                break
            wrong[0] += nonzero_bytes(word)
            at += 1
        else:
            if load_racy(words + at + LL128_WORDS - 1) != <uint64_t>(step + 1):
                break
            for i in range(at, at + LL128_WORDS - 1):
                wrong[0] += nonzero_bytes(load_racy(words + i) ^ word_at(seed, i))
            at += LL128_WORDS
    return 8 * at
