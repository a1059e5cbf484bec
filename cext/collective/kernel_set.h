/* Every kernel for one instruction set, with names from SET() and the attribute TARGET. */

#define COMBINE(type, op)                                                                      \
    TARGET static void SET(type##_##op)(char *target, const char *a, const char *b, size_t n) { \
        INDEPENDENT for (size_t i = 0; i < n; i++)                                             \
            ((type##_item *)target)[i] =                                                       \
                type##_##op(((const type##_item *)a)[i], ((const type##_item *)b)[i]);         \
    }

/* A double divides integers of up to 32 bits exactly and, unlike an integer, in vectors. */
#define KERNELS(type, Quotient)                                                                \
    COMBINE(type, sum) COMBINE(type, prod) COMBINE(type, min) COMBINE(type, max)               \
    TARGET static void SET(type##_divide)(char *target, size_t n, int divisor) {               \
        for (size_t i = 0; i < n; i++)                                                         \
            ((type##_item *)target)[i] = ((type##_item *)target)[i] / (Quotient)divisor;       \
    }

KERNELS(int8, double)
KERNELS(uint8, double)
KERNELS(int16, double)
KERNELS(uint16, double)
KERNELS(int32, double)
KERNELS(uint32, double)
KERNELS(int64, int64_t)
KERNELS(uint64, uint64_t)
KERNELS(float32, float)
KERNELS(float64, double)

TARGET INLINE void SET(bfloat16_load)(float *wide, const uint16_item *halves, size_t n) {
    for (size_t i = 0; i < n; i++)
        wide[i] = bfloat16_widen(halves[i]);
}

TARGET INLINE void SET(bfloat16_store)(uint16_item *halves, const float *wide, size_t n) {
    for (size_t i = 0; i < n; i++)
        halves[i] = bfloat16_narrow(wide[i]);
}

TARGET INLINE void SET(float16_load)(float *wide, const uint16_item *halves, size_t n) {
    size_t i = 0;
#ifdef WITH_F16C
    for (; i + 8 <= n; i += 8)
        _mm256_storeu_ps(wide + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(halves + i))));
#endif
    for (; i < n; i++)
        wide[i] = float16_widen(halves[i]);
}

TARGET INLINE void SET(float16_store)(uint16_item *halves, const float *wide, size_t n) {
    size_t i = 0;
#ifdef WITH_F16C
    for (; i + 8 <= n; i += 8)
        _mm_storeu_si128((void *)(halves + i),
                         _mm256_cvtps_ph(_mm256_loadu_ps(wide + i), _MM_FROUND_TO_NEAREST_INT));
#endif
    for (; i < n; i++)
        halves[i] = float16_narrow(wide[i]);
}

#define EACH_BLOCK(at, length, n)                                                              \
    for (size_t at = 0, length; (length = n - at < HALF_BLOCK ? n - at : HALF_BLOCK); at += length)

#define HALF_COMBINE(type, op)                                                                 \
    TARGET static void SET(type##_##op)(char *target, const char *a, const char *b, size_t n) { \
        float x[HALF_BLOCK], y[HALF_BLOCK];                                                    \
        EACH_BLOCK(at, length, n) {                                                            \
            SET(type##_load)(x, (const uint16_item *)a + at, length);                          \
            SET(type##_load)(y, (const uint16_item *)b + at, length);                          \
            SET(float32_##op)((char *)x, (char *)x, (char *)y, length);                        \
            SET(type##_store)((uint16_item *)target + at, x, length);                          \
        }                                                                                      \
    }

#define HALF_KERNELS(type)                                                                     \
    HALF_COMBINE(type, sum) HALF_COMBINE(type, prod)                                           \
    HALF_COMBINE(type, min) HALF_COMBINE(type, max)                                            \
    TARGET static void SET(type##_divide)(char *target, size_t n, int divisor) {               \
        float x[HALF_BLOCK];                                                                   \
        EACH_BLOCK(at, length, n) {                                                            \
            SET(type##_load)(x, (uint16_item *)target + at, length);                           \
            SET(float32_divide)((char *)x, length, divisor);                                   \
            SET(type##_store)((uint16_item *)target + at, x, length);                          \
        }                                                                                      \
    }

HALF_KERNELS(float16)
HALF_KERNELS(bfloat16)

#define ROW(type, itemsize)                                                                    \
    {#type, itemsize,                                                                          \
     {SET(type##_sum), SET(type##_prod), SET(type##_min), SET(type##_max), SET(type##_sum)},   \
     SET(type##_divide)}

static const Kernels SET(table)[TYPES] = {
    ROW(int8, 1),  ROW(uint8, 1),  ROW(int16, 2),   ROW(uint16, 2),   ROW(int32, 4),   ROW(uint32, 4),
    ROW(int64, 8), ROW(uint64, 8), ROW(float16, 2), ROW(bfloat16, 2), ROW(float32, 4), ROW(float64, 8),
};
