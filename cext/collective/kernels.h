/* kernels.pxd describes this interface. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    TYPE_INT8, TYPE_UINT8, TYPE_INT16, TYPE_UINT16, TYPE_INT32, TYPE_UINT32, TYPE_INT64,
    TYPE_UINT64, TYPE_FLOAT16, TYPE_BFLOAT16, TYPE_FLOAT32, TYPE_FLOAT64, TYPE_FLOAT8_E4M3FN,
    TYPE_FLOAT8_E5M2, TYPES
};
enum { OP_SUM, OP_PROD, OP_MIN, OP_MAX, OP_AVG, OPS };

typedef struct {
    float a, b, divisor;
} Weights;

typedef void (*Combine)(char *target, const char *a, const char *b, size_t count);
typedef void (*Average)(char *target, const char *a, const char *b, size_t count, Weights weights);
typedef void (*Widen)(char *target, const char *source, size_t count);
typedef void (*Narrow)(char *target, const char *source, size_t count, int ranks);

typedef struct {
    const char *name;
    size_t itemsize;
    Combine combine[OP_AVG];
    Average average;
    Widen widen;
    Narrow narrow;
    int wide_type;
    size_t wide_itemsize;
} Kernels;

const Kernels *kernels_for(int type, int portable);
const char *op_name(int op);

static inline float power_of_two_from(uint32_t ranks) {
    return ranks > 1 ? 2ull << (31 - __builtin_clz(ranks - 1)) : 1;
}

static inline Weights weights_for(uint32_t a_ranks, uint32_t b_ranks, int last) {
    uint32_t ranks = a_ranks + b_ranks;
    return (Weights){power_of_two_from(a_ranks), power_of_two_from(b_ranks),
                     last ? ranks : power_of_two_from(ranks)};
}
