/* The tensors and numbers that users' functions read, as one run gives them. */
#ifndef RAPT_RULES_CAPTURED_H
#define RAPT_RULES_CAPTURED_H

#include "rules/band.h"
#include "rules/number.h"

/* Validation keeps every offset within 32 bits. Unused axes have one element. */
typedef struct rapt_bound_tensor {
    const void *data;
    double *sums; /* of its gradient, dense, in the workspace */
    int extent[4], stride[4];
} rapt_bound_tensor;

/* Its size is a multiple of any kernel argument's alignment. */
typedef struct rapt_bindings {
    rapt_bound_tensor tensors[RAPT_MAX_CAPTURED];
    uint32_t numbers[RAPT_MAX_NUMBERS];
} rapt_bindings;

/* Which score a function is asked about. `query` and `key` are positions. */
typedef struct rapt_point {
    int batch, head, query, key;
} rapt_point;

RAPT_INLINE rapt_point rapt_point_of(const rapt_band *band, int batch, int head, int row,
                                     int column) {
    rapt_point at = {batch, head, row + band->shift + band->origin, column + band->origin};
    return at;
}

/* For a point that was made from a transposed band. */
RAPT_INLINE rapt_point rapt_point_turned(rapt_point at, bool transposed) {
    rapt_point turned = {at.batch, at.head, at.key, at.query};
    return transposed ? turned : at;
}

/* Bits that say what a value varies with. */
enum {
    RAPT_ON_BATCH = 1,
    RAPT_ON_HEAD = 2,
    RAPT_ON_QUERY = 4,
    RAPT_ON_KEY = 8,
    RAPT_ON_DISTANCE = 16, /* with the query and the key, but only by their difference */
    RAPT_ON_SCORE = 32,
};

#define RAPT_MOST_TERMS 8

/* What mask_mod works out from the key alone, or from the query alone, at some cost. */
typedef struct rapt_terms {
    int count;
    uint32_t of[RAPT_MOST_TERMS];
} rapt_terms;

RAPT_INLINE bool rapt_is_float(int type) {
    return type < RAPT_BOOL;
}

/* An element as a word. An int64 is cut to 32 bits, which rapt_misfits reports. */
RAPT_INLINE uint32_t rapt_fetch(const void *data, int type, int offset) {
    if (type == RAPT_BOOL) return ((const uint8_t *)data)[offset] != 0;
    if (type == RAPT_I32) return ((const uint32_t *)data)[offset];
    if (type == RAPT_I64) return (uint32_t)((const int64_t *)data)[offset];
    return rapt_float_bits(rapt_load(data, type, offset));
}

/* Where the caller's gradient has an element, which is counted densely. */
RAPT_INLINE int64_t rapt_gradient_offset(const rapt_bound_tensor *t, const rapt_tensor *gradient,
                                         int element) {
    int64_t offset = 0;
    for (int axis = 3; axis >= 0; axis--) {
        offset += element % t->extent[axis] * gradient->stride[axis];
        element /= t->extent[axis];
    }
    return offset;
}

RAPT_INLINE uint32_t rapt_misfits(const void *data, int offset) {
    int64_t element = ((const int64_t *)data)[offset];
    return element != (int32_t)element;
}

/* An element's bytes. Only a captured tensor can hold int64. */
RAPT_INLINE int rapt_captured_size(int type) {
    return type == RAPT_I64 ? 8 : rapt_type_size(type);
}

#endif
