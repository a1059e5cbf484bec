/* Every kernel for one instruction set, with names from SET() and the attribute TARGET. */

#define COMBINE(type, op)                                                                      \
    TARGET static void SET(type##_##op)(char *target, const char *a, const char *b, size_t n) { \
        INDEPENDENT for (size_t i = 0; i < n; i++)                                             \
            ((type##_item *)target)[i] =                                                       \
                type##_##op(((const type##_item *)a)[i], ((const type##_item *)b)[i]);         \
    }

#define KERNELS(type) COMBINE(type, sum) COMBINE(type, prod) COMBINE(type, min) COMBINE(type, max)

/* ---- Integers */

/* The sums stay below 2**53, so a double divides them exactly and, unlike an integer, quickly. */
#define INTEGER_KERNELS(type, wide)                                                            \
    KERNELS(type)                                                                              \
    TARGET static void SET(type##_widen)(char *target, const char *source, size_t n) {         \
        INDEPENDENT for (size_t i = 0; i < n; i++)                                             \
            ((wide##_item *)target)[i] = ((const type##_item *)source)[i];                     \
    }                                                                                          \
    TARGET static void SET(type##_narrow)(char *target, const char *source, size_t n, int ranks) { \
        INDEPENDENT for (size_t i = 0; i < n; i++)                                             \
            ((type##_item *)target)[i] = ((const wide##_item *)source)[i] / (double)ranks;     \
    }

/* The low and the high 32 bits are summed apart, so that no carry passes between two int64. */
#define INTEGER64_KERNELS(type)                                                                \
    KERNELS(type)                                                                              \
    TARGET static void SET(type##_widen)(char *target, const char *source, size_t n) {         \
        INDEPENDENT for (size_t i = 0; i < n; i++) {                                           \
            ((int64_item *)target)[2 * i] = (uint32_t)((const type##_item *)source)[i];        \
            ((int64_item *)target)[2 * i + 1] = ((const type##_item *)source)[i] >> 32;        \
        }                                                                                      \
    }                                                                                          \
    TARGET static void SET(type##_narrow)(char *target, const char *source, size_t n, int ranks) { \
        const int64_item *sums = (const int64_item *)source;                                   \
        for (size_t i = 0; i < n; i++)                                                         \
            ((type##_item *)target)[i] =                                                       \
                (sums[2 * i] + sums[2 * i + 1] * ((__int128)1 << 32)) / ranks;                 \
    }

INTEGER_KERNELS(int8, int32)
INTEGER_KERNELS(uint8, int32)
INTEGER_KERNELS(int16, int64)
INTEGER_KERNELS(uint16, int64)
INTEGER_KERNELS(int32, int64)
INTEGER_KERNELS(uint32, int64)
INTEGER64_KERNELS(int64)
INTEGER64_KERNELS(uint64)

/* ---- Floats that the CPU computes in */

#define EACH_BLOCK(at, length, n)                                                              \
    for (size_t at = 0, length; (length = n - at < BLOCK ? n - at : BLOCK); at += length)

/* A block whose operands are all far from overflow, as most are, gets the same bits with less work.
 * Magnitudes are ordered as their bits are, so subtracting those finds the others, NaN included.
 * Dividing is slow too, and only the last step of an average may have to. */
#define FLOAT_KERNELS(type, T, Bits, largest, absolute)                                        \
    KERNELS(type)                                                                              \
    TARGET INLINE void SET(type##_average_within)(                                             \
        char *target, const char *a, const char *b, size_t n, Weights weights, T limit) {      \
        T safe = limit / 4 < largest / (1 << 26) ? limit / 4 : largest / (1 << 26);            \
        T share = 1 / weights.divisor;                                                         \
        int divides = weights.divisor != power_of_two_from(weights.divisor);                   \
        EACH_BLOCK(at, length, n) {                                                            \
            const type##_item *x = (const type##_item *)a + at, *y = (const type##_item *)b + at; \
            type##_item *mean = (type##_item *)target + at;                                    \
            Bits large = 0;                                                                    \
            for (size_t i = 0; i < length; i++)                                                \
                large |= (type##_bits(safe) - type##_bits(absolute(x[i])))                     \
                         | (type##_bits(safe) - type##_bits(absolute(y[i])));                  \
            if (signbit(type##_from(large))) {                                                 \
                INDEPENDENT for (size_t i = 0; i < length; i++)                                \
                    mean[i] = type##_average(x[i], y[i], weights, limit);                      \
            } else if (divides) {                                                              \
                INDEPENDENT for (size_t i = 0; i < length; i++)                                \
                    mean[i] = (x[i] * weights.a + y[i] * weights.b) / weights.divisor;         \
            } else {                                                                           \
                INDEPENDENT for (size_t i = 0; i < length; i++)                                \
                    mean[i] = (x[i] * weights.a + y[i] * weights.b) * share;                   \
            }                                                                                  \
        }                                                                                      \
    }                                                                                          \
    TARGET static void SET(type##_average)(                                                    \
        char *target, const char *a, const char *b, size_t n, Weights weights) {               \
        SET(type##_average_within)(target, a, b, n, weights, largest);                         \
    }

FLOAT_KERNELS(float32, float, uint32_t, FLT_MAX, fabsf)
FLOAT_KERNELS(float64, double, uint64_t, DBL_MAX, fabs)

/* ---- Shorter floats, which go through float32 a block at a time */

#define LOAD_AND_STORE(type, Bits)                                                             \
    TARGET INLINE void SET(type##_load)(float32_item *wide, const Bits *items, size_t n) {     \
        INDEPENDENT for (size_t i = 0; i < n; i++)                                             \
            wide[i] = type##_widen(items[i]);                                                  \
    }                                                                                          \
    TARGET INLINE void SET(type##_store)(Bits *items, const float *wide, size_t n) {           \
        INDEPENDENT for (size_t i = 0; i < n; i++)                                             \
            items[i] = type##_narrow(wide[i]);                                                 \
    }

LOAD_AND_STORE(bfloat16, uint16_item)
LOAD_AND_STORE(float8_e4m3fn, uint8_item)
LOAD_AND_STORE(float8_e5m2, uint8_item)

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

#define AS_FLOAT32(type, Bits, kernel, ...)                                                    \
    float x[BLOCK], y[BLOCK];                                                                  \
    EACH_BLOCK(at, length, n) {                                                                \
        SET(type##_load)(x, (const Bits *)a + at, length);                                     \
        SET(type##_load)(y, (const Bits *)b + at, length);                                     \
        SET(float32_##kernel)((char *)x, (char *)x, (char *)y, length, ##__VA_ARGS__);         \
        SET(type##_store)((Bits *)target + at, x, length);                                     \
    }

#define SHORT_COMBINE(type, Bits, op)                                                          \
    TARGET static void SET(type##_##op)(char *target, const char *a, const char *b, size_t n) { \
        AS_FLOAT32(type, Bits, op)                                                             \
    }

#define SHORT_KERNELS(type, Bits)                                                              \
    SHORT_COMBINE(type, Bits, sum) SHORT_COMBINE(type, Bits, prod)                             \
    SHORT_COMBINE(type, Bits, min) SHORT_COMBINE(type, Bits, max)

#define HALF_KERNELS(type, largest)                                                            \
    SHORT_KERNELS(type, uint16_item)                                                           \
    TARGET static void SET(type##_average)(                                                    \
        char *target, const char *a, const char *b, size_t n, Weights weights) {               \
        AS_FLOAT32(type, uint16_item, average_within, weights, largest)                        \
    }

#define FLOAT8_KERNELS(type)                                                                   \
    SHORT_KERNELS(type, uint8_item)                                                            \
    TARGET static void SET(type##_widen)(char *target, const char *source, size_t n) {         \
        SET(type##_load)((float32_item *)target, (const uint8_item *)source, n);               \
    }                                                                                          \
    TARGET static void SET(type##_narrow)(char *target, const char *source, size_t n, int ranks) { \
        INDEPENDENT for (size_t i = 0; i < n; i++)                                             \
            target[i] = type##_narrow(((const float32_item *)source)[i] / ranks);              \
    }

HALF_KERNELS(float16, 0x1.ffcp15f)
HALF_KERNELS(bfloat16, 0x1.fep127f)
FLOAT8_KERNELS(float8_e4m3fn)
FLOAT8_KERNELS(float8_e5m2)

/* ---- The table, in the order of the types' numbers */

#define ROW(type, bytes, ...)                                                                  \
    {.name = #type, .itemsize = bytes,                                                         \
     .combine = {SET(type##_sum), SET(type##_prod), SET(type##_min), SET(type##_max)}, __VA_ARGS__}
#define SCALED(type, bytes) ROW(type, bytes, .average = SET(type##_average))
#define WIDENED(type, bytes, wide, wide_bytes)                                                 \
    ROW(type, bytes, .widen = SET(type##_widen), .narrow = SET(type##_narrow),                 \
        .wide_type = TYPE_##wide, .wide_itemsize = wide_bytes)

static const Kernels SET(table)[TYPES] = {
    WIDENED(int8, 1, INT32, 4),            WIDENED(uint8, 1, INT32, 4),
    WIDENED(int16, 2, INT64, 8),           WIDENED(uint16, 2, INT64, 8),
    WIDENED(int32, 4, INT64, 8),           WIDENED(uint32, 4, INT64, 8),
    WIDENED(int64, 8, INT64, 16),          WIDENED(uint64, 8, INT64, 16),
    SCALED(float16, 2),                    SCALED(bfloat16, 2),
    SCALED(float32, 4),                    SCALED(float64, 8),
    WIDENED(float8_e4m3fn, 1, FLOAT32, 4), WIDENED(float8_e5m2, 1, FLOAT32, 4),
};
