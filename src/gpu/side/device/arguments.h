/* What the host passes to the side passes and to the public merge and store. */
#ifndef RAPT_KERNELS_COMMON_SIDE_ARGUMENTS_H
#define RAPT_KERNELS_COMMON_SIDE_ARGUMENTS_H

#include "rules/captured.h"
#include "rules/number.h"

#define RAPT_SIDE_THREADS 256
#define RAPT_SIDE_SHARED_BYTES (RAPT_SIDE_THREADS * 4)

/* A thread moves a row in pieces of this many elements. */
#define RAPT_PIECE 8

/* The threads of the store that share a row. */
#define RAPT_STORE_ROW_THREADS 16

/* The tokens that one block of the fill kernel looks at. */
#define RAPT_FILL_TOKENS 32

/* Blocks come in the order queries, keys, bias. All share the work on max_logit. */
typedef struct rapt_fill_arguments {
    rapt_problem problem;
    int backward;
    int everywhere; /* no family runs, so tokens inside sequences are filled too */
    int query_blocks, key_blocks, bias_blocks;
} rapt_fill_arguments;

/* Blocks come in the order keys, values, queries. */
typedef struct rapt_append_arguments {
    rapt_problem problem;
    rapt_tensor rotated_q;
    int key_blocks, value_blocks;
} rapt_append_arguments;

/* The first launch leaves sums[head][sequence][part], and the second adds those up. */
typedef struct rapt_sink_arguments {
    rapt_problem problem;
    float *sums;
    int parts;
    int finishing;
} rapt_sink_arguments;

typedef struct rapt_captured_arguments {
    rapt_bound_tensor tensor;
    rapt_tensor gradient;
    int64_t elements;
} rapt_captured_arguments;

typedef struct rapt_merge_arguments {
    rapt_merge_problem problem;
    int row_threads; /* a power of two */
} rapt_merge_arguments;

/* Whether each 8 elements of a row can move as one piece, or two for fp32. */
RAPT_INLINE bool rapt_is_wide(const rapt_tensor *t, int dim) {
    int size = rapt_type_size(t->type);
    uint64_t strides = (uint64_t)(t->stride[0] | t->stride[1] | t->stride[2]) * size;
    return t->stride[RAPT_LAST_AXIS] == 1 && dim % 8 == 0 &&
           ((uint64_t)t->data | strides) % (size == 1 ? 8 : 16) == 0;
}

/* The length of a tensor's batch axis. */
RAPT_INLINE int rapt_entries(const rapt_problem *p, const rapt_sequences *s) {
    return s->offsets ? 1 : (int)p->batch;
}

/* How many different elements an axis has: one if it is summed over. */
RAPT_INLINE int rapt_distinct(const rapt_tensor *t, int axis, int64_t extent) {
    return t->stride[axis] ? (int)extent : 1;
}

#endif
