/* The portable dBias kernel, for any family's backward. It takes every problem and layout, writes
 * all of d_bias, and gives the same bits on every run. In its place a problem may have the
 * kernel that adds up captured tensors' gradients: d_bias excludes score_mod, which those need. */
#ifndef RAPT_GPU_BIAS_GRADIENT_H
#define RAPT_GPU_BIAS_GRADIENT_H

#include "gpu/side/tile_map.h"

/* It takes this slot and the next. */
#define RAPT_BIAS_GRADIENT_SLOT (RAPT_TILE_MAP_SLOT - 2)

typedef struct rapt_bias_gradient_plan {
    size_t terms, parts; /* in the family's workspace */
    int part_floats;
    int tile_queries, tile_keys;
} rapt_bias_gradient_plan;

/* Null, or why neither kernel can serve the problem. */
const char *rapt_bias_gradient_refusal(const rapt_problem *problem);

/* Both do nothing unless the problem needs one of the kernels. `map` is what rapt_tile_map_run
 * made. */
rapt_status rapt_bias_gradient_choose(const rapt_problem *problem, rapt_choice *choice,
                                      rapt_bias_gradient_plan *plan);
rapt_status rapt_bias_gradient_run(const rapt_choice *choice, const rapt_bias_gradient_plan *plan,
                                   const rapt_problem *problem, const rapt_tile_map *map,
                                   void *workspace, void *stream);

#endif
