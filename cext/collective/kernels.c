/* Builds kernel_set.h once for each instruction set, and chooses among them at run time. This is C
 * because Cython cannot give a function a target. The choice is a plain branch rather than an
 * ifunc, whose resolver would run before a sanitizer is ready. */
#include "cext/collective/kernels.h"

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

/* The operations are written without branches, so that their loops vectorise. */
#define INTEGER_OPS(name, T, Wrapping)                                      \
    typedef T name##_item __attribute__((aligned(1), may_alias));           \
    INLINE T name##_sum(T a, T b) { return (Wrapping)a + (Wrapping)b; }     \
    INLINE T name##_prod(T a, T b) { return (Wrapping)a * (Wrapping)b; }    \
    INLINE T name##_min(T a, T b) { return a < b ? a : b; }                 \
    INLINE T name##_max(T a, T b) { return a > b ? a : b; }

/* Picking "the lesser, else the other" in both orders gives the two operands when they are equal,
 * and merging their bits then orders the zeros.
 *
 * An average scales large operands down, so that their sum cannot overflow, and leaves small ones,
 * so that they cannot underflow. Powers of two change no other bits. Earlier roundings may still
 * carry the mean of finite operands past `largest`, and it is then held there. */
#define FLOAT_OPS(name, T, Bits, absolute)                                              \
    typedef T name##_item __attribute__((aligned(1), may_alias));                       \
    INLINE Bits name##_bits(T x) { Bits b; memcpy(&b, &x, sizeof b); return b; }        \
    INLINE T name##_from(Bits b) { T x; memcpy(&x, &b, sizeof x); return x; }           \
    INLINE T name##_canonical(T x) { return x != x ? (T)NAN : x; }                      \
    INLINE T name##_sum(T a, T b) { return name##_canonical(a + b); }                   \
    INLINE T name##_prod(T a, T b) { return name##_canonical(a * b); }                  \
    INLINE T name##_min(T a, T b) {                                                     \
        T x = name##_from(name##_bits(a < b ? a : b) | name##_bits(b < a ? b : a));     \
        return isunordered(a, b) ? (T)NAN : x;                                          \
    }                                                                                   \
    INLINE T name##_max(T a, T b) {                                                     \
        T x = name##_from(name##_bits(a > b ? a : b) & name##_bits(b > a ? b : a));     \
        return isunordered(a, b) ? (T)NAN : x;                                          \
    }                                                                                   \
    INLINE T name##_average(T a, T b, Weights weights, T largest) {                     \
        T most = absolute(a) > absolute(b) ? absolute(a) : absolute(b);                 \
        T scale = most > 1 ? (T)0x1p-32 : 1;                                            \
        T sum = a * (scale * weights.a) + b * (scale * weights.b);                      \
        T x = sum / (scale * weights.divisor);                                          \
        T limit = most > largest ? most : largest;                                      \
        x = x > limit ? limit : x;                                                      \
        return name##_canonical(x < -limit ? -limit : x);                               \
    }

INTEGER_OPS(int8, int8_t, uint32_t)
INTEGER_OPS(uint8, uint8_t, uint32_t)
INTEGER_OPS(int16, int16_t, uint32_t)
INTEGER_OPS(uint16, uint16_t, uint32_t)
INTEGER_OPS(int32, int32_t, uint32_t)
INTEGER_OPS(uint32, uint32_t, uint32_t)
INTEGER_OPS(int64, int64_t, uint64_t)
INTEGER_OPS(uint64, uint64_t, uint64_t)
FLOAT_OPS(float32, float, uint32_t, fabsf)
FLOAT_OPS(float64, double, uint64_t, fabs)

/* The shorter floats are widened, combined as float32 and rounded to nearest even. float32 has more
 * than twice their precision, so that equals rounding once. Only the canonical NaN is narrowed. */
enum { BLOCK = 512 }; /* elements at a time, so that the widened operands stay in the L1 cache */

INLINE float bfloat16_widen(uint16_t half) { return float32_from((uint32_t)half << 16); }

INLINE uint16_t bfloat16_narrow(float x) {
    uint32_t bits = float32_bits(x);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE float float16_widen(uint16_t half) {
    int32_t magnitude = half & 0x7fff;
    uint32_t bits = (magnitude << 13) + ((magnitude >= 0x7c00 ? 255 - 31 : 127 - 15) << 23);
    uint32_t subnormal = float32_bits(magnitude * 0x1p-24f);
    return float32_from((magnitude < 0x400 ? subnormal : bits) | (uint32_t)(half & 0x8000) << 16);
}

INLINE uint16_t float16_narrow(float x) {
    int32_t magnitude = float32_bits(x) & 0x7fffffff;
    int32_t half = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* Adding 0.5 rounds to a subnormal float16, because the last bits of both have one value. */
    int32_t subnormal = float32_bits(float32_from(magnitude) + 0.5f) - float32_bits(0.5f);
    half = magnitude < (127 - 14) << 23 ? subnormal : half;
    half = half > 0x7c00 ? 0x7c00 : half;
    half = magnitude > 0x7f800000 ? 0x7e00 : half;
    return half | (float32_bits(x) >> 16 & 0x8000);
}

/* The code of a magnitude in a float8 with this many bits of mantissa. As in NCCL, one beyond the
 * range gets the largest. */
INLINE int32_t float8_code(float magnitude, int mantissa, int bias, int32_t largest) {
    int32_t bits = float32_bits(magnitude), dropped = 23 - mantissa;
    int32_t code = bits - ((127 - bias) << 23) + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1);
    /* Adding this rounds to a subnormal float8, because the last bits of both have one value. */
    float anchor = 1 << (24 - bias - mantissa);
    int32_t subnormal = float32_bits(magnitude + anchor) - float32_bits(anchor);
    code = bits < (128 - bias) << 23 ? subnormal : code >> dropped;
    return code > largest ? largest : code;
}

INLINE float float8_e4m3fn_widen(uint8_t byte) {
    float x = 256 * float16_widen((byte & 0x80) << 8 | (byte & 0x7f) << 7);
    return (byte & 0x7f) == 0x7f ? NAN : x;
}

INLINE uint8_t float8_e4m3fn_narrow(float x) {
    int32_t code = float8_code(fabsf(x), 3, 7, 0x7e) | (float32_bits(x) >> 24 & 0x80);
    return x != x ? 0x7f : code;
}

INLINE float float8_e5m2_widen(uint8_t byte) { return float16_widen(byte << 8); }

INLINE uint8_t float8_e5m2_narrow(float x) {
    int32_t code = fabsf(x) == INFINITY ? 0x7c : float8_code(fabsf(x), 2, 15, 0x7b);
    return x != x ? 0x7e : code | (float32_bits(x) >> 24 & 0x80);
}

#define SET(name) portable_##name
#define TARGET
#include "cext/collective/kernel_set.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#undef SET
#undef TARGET
#define SET(name) avx2_##name
#define TARGET __attribute__((target("avx2,f16c")))
#define WITH_F16C
#include "cext/collective/kernel_set.h"

static int has_avx2(void) {
    /* The result is cached, because CPUID traps in a virtual machine. */
    static int cached = -1;
    int known = __atomic_load_n(&cached, __ATOMIC_RELAXED);
    if (known < 0) {
        unsigned a, b, c, d;
        known = __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
        __atomic_store_n(&cached, known, __ATOMIC_RELAXED);
    }
    return known;
}
#endif

const Kernels *kernels_for(int type, int portable) {
#ifdef __x86_64__
    if (!portable && has_avx2())
        return &avx2_table[type];
#endif
    return &portable_table[type];
}

const char *op_name(int op) {
    static const char *const names[OPS] = {"sum", "prod", "min", "max", "avg"};
    return names[op];
}
