/* The shape, types and role of each tensor of a problem. */
#ifndef RAPT_CORE_TENSORS_H
#define RAPT_CORE_TENSORS_H

#include "core/validate.h"

/* Sets of types, as bits. */
#define RAPT_TYPE_BIT(type) (1U << (type))
#define RAPT_FLOAT_TYPES                                                                           \
    (RAPT_TYPE_BIT(RAPT_F32) | RAPT_TYPE_BIT(RAPT_F16) | RAPT_TYPE_BIT(RAPT_BF16))
#define RAPT_FP8_TYPES (RAPT_TYPE_BIT(RAPT_E4M3) | RAPT_TYPE_BIT(RAPT_E4M3_FNUZ))
#define RAPT_ROW_TYPES (RAPT_TYPE_BIT(RAPT_ROWS_656) | RAPT_TYPE_BIT(RAPT_ROWS_584))

/* Keeps every byte offset, and every workspace that follows from the shapes, far inside 63 bits. */
#define RAPT_MAX_ELEMENTS ((int64_t)1 << 56)

typedef struct rapt_tensor_rule {
    const char *name;
    int64_t extent[4];
    unsigned types;
    unsigned distinct_axes; /* bits of the axes that are written, and so cannot have stride 0 */
} rapt_tensor_rule;

const char *rapt_type_name(rapt_type type);

/* The extent of k's and v's batch axis: pages, cache entries or sequences. */
int64_t rapt_key_entries(const rapt_problem *p);

/* Whether each row of v starts where that of k does, as in a latent cache. */
bool rapt_v_is_in_k(const rapt_problem *p);

/* Checks a tensor that has to be given. */
rapt_status rapt_tensor_check(const rapt_tensor *tensor, const rapt_tensor_rule *rule,
                              rapt_stage stage);

/* What a cache of DeepSeek's rows asks beyond that. `extent` is as in the tensor's rule. */
rapt_status rapt_fp8_rows_check(const char *name, const rapt_tensor *t, const int64_t extent[4]);

/* Checks every tensor of a problem whose sizes and options are valid. */
rapt_status rapt_tensors_check(const rapt_problem *problem, rapt_pass pass, rapt_stage stage);

#endif
