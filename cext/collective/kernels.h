/* kernels.pxd describes this interface. */
#pragma once

#include <stddef.h>

enum {
    TYPE_INT8, TYPE_UINT8, TYPE_INT16, TYPE_UINT16, TYPE_INT32, TYPE_UINT32, TYPE_INT64,
    TYPE_UINT64, TYPE_FLOAT16, TYPE_BFLOAT16, TYPE_FLOAT32, TYPE_FLOAT64, TYPES
};
enum { OP_SUM, OP_PROD, OP_MIN, OP_MAX, OP_AVG, OPS };

typedef void (*Combine)(char *target, const char *a, const char *b, size_t count);
typedef void (*Divide)(char *target, size_t count, int divisor);

typedef struct {
    const char *name;
    size_t itemsize;
    Combine combine[OPS];
    Divide divide;
} Kernels;

const Kernels *kernels_for(int type, int portable);
const char *op_name(int op);
