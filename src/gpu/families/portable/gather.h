/* The portable family's gathering kernels, which run lists of keys and DeepSeek's rows. */
#ifndef RAPT_GPU_PORTABLE_GATHER_H
#define RAPT_GPU_PORTABLE_GATHER_H

#include "gpu/base/family.h"
#include "gpu/families/portable/tiling.h"

typedef struct rapt_gather_plan {
    rapt_portable_grid by_query, by_key;
    bool v_in_k;
    bool sums_d_q;
    size_t sums; /* in the workspace */
} rapt_gather_plan;

static inline bool rapt_gathers(const rapt_problem *p) {
    return p->key_indices.type || rapt_is_fp8_rows(p->k.type);
}

/* How many parts to cut each list into, in forward. */
int rapt_gather_splits(const rapt_portable_request *request);

/* These use the choice's first three slots. The request says whether forward is split. */
rapt_status rapt_gather_choose(const rapt_portable_request *request, rapt_choice *choice,
                               rapt_gather_plan *plan);
const char *rapt_gather_misfit(const rapt_gather_plan *plan, const rapt_problem *problem);

/* `common` has forward's parts or backward's row terms. */
rapt_status rapt_gather_run(const rapt_choice *choice, const rapt_gather_plan *plan,
                            const rapt_portable_arguments *common, char *workspace, void *stream);

#endif
