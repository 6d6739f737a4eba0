#include "gpu/side/tile_map.h"

#include "core/function/functions.h"

#include <string.h>

#define SOURCE "gpu/side/device/tile_map.cu"

/* Enough to even out the work, and few enough to pass quickly over a full memo. */
#define BLOCKS_PER_PROCESSOR 16

static bool varies(const rapt_tensor *mask, int axis) {
    return mask->type && mask->stride[axis];
}

/* Positions count from a sequence's start. A square of packed queries answers for all the sequences
 * that it meets. */
static bool function_varies(const rapt_problem *p, int axis) {
    if (!p->mask_mod) return false;
    int depends = rapt_output_of(p->functions->program, RAPT_KEEPS)->depends;
    if (axis == RAPT_HEAD_AXIS) return depends & RAPT_ON_HEAD;
    if (axis != RAPT_BATCH_AXIS) return true;
    return !p->queries.offsets &&
           (depends & RAPT_ON_BATCH || rapt_is_ragged(&p->queries) || rapt_is_ragged(&p->keys) ||
            p->queries.positions || p->keys.positions);
}

/* Returns the number of entries. */
static int64_t lay_out(const rapt_problem *p, rapt_tile_map *map) {
    static const int innermost_first[] = {RAPT_LAST_AXIS, RAPT_TOKEN_AXIS, RAPT_HEAD_AXIS,
                                          RAPT_BATCH_AXIS};
    const int extents[] = {(int)p->batch, rapt_ceil_div((int)p->len_q, RAPT_MAP_SQUARE),
                           (int)p->heads_q, rapt_ceil_div((int)p->len_k, RAPT_MAP_SQUARE)};
    int64_t entries = 1;
    for (int i = 0; i < 4; i++) {
        int axis = innermost_first[i];
        bool distinct =
            varies(&p->mask, axis) || varies(&p->block_mask, axis) || function_varies(p, axis);
        map->stride[axis] = distinct ? entries : 0;
        map->extent[axis] = distinct ? extents[axis] : 1;
        if (__builtin_mul_overflow(entries, map->extent[axis], &entries)) return INT64_MAX;
    }
    return entries;
}

rapt_tile_map_plan rapt_tile_map_choose(const rapt_problem *problem, rapt_choice *choice) {
    rapt_tile_map map;
    int64_t entries = lay_out(problem, &map);
    if (!rapt_is_masked(problem) || entries > INT32_MAX) {
        return (rapt_tile_map_plan){0};
    }
    rapt_variant_start(&choice->variants[RAPT_TILE_MAP_SLOT], SOURCE, "tile-map", RAPT_MAP_THREADS);
    if (problem->mask_mod)
        rapt_define_functions(&choice->variants[RAPT_TILE_MAP_SLOT], problem,
                              offsetof(rapt_tile_map_arguments, problem));
    return (rapt_tile_map_plan){rapt_reserve(&choice->workspace, (size_t)entries), (size_t)entries};
}

size_t rapt_tile_map_memo(const rapt_choice *choice, const rapt_problem *problem) {
    const char *source = choice->variants[RAPT_TILE_MAP_SLOT].source;
    if (!source || strcmp(source, SOURCE) != 0) return 0;
    rapt_tile_map map;
    return (size_t)lay_out(problem, &map);
}

rapt_status rapt_tile_map_run(const rapt_choice *choice, rapt_tile_map_plan plan,
                              const rapt_problem *problem, void *workspace, void *stream,
                              rapt_tile_map *map) {
    *map = (rapt_tile_map){0};
    if (!plan.bytes) return RAPT_OK;
    int64_t entries = lay_out(problem, map);
    if (!entries || (size_t)entries > plan.bytes) return RAPT_OK;
    map->kinds = problem->mask_memo ? problem->mask_memo : (uint8_t *)workspace + plan.offset;

    rapt_tile_map_arguments arguments = {.problem = *problem, .map = *map, .entries = (int)entries};
    for (int axis = 0; axis < 4; axis++)
        arguments.extent[axis] = rapt_divisor_of(map->extent[axis]);
    int per_block = RAPT_MAP_THREADS / (problem->mask.type ? choice->target.lanes : 1);
    int blocks = rapt_min((int)((entries + per_block - 1) / per_block),
                          BLOCKS_PER_PROCESSOR * choice->target.processors);
    arguments.step = blocks * per_block;
    rapt_launch launch = {
        .blocks = blocks, .argument = &arguments, .argument_size = sizeof arguments};
    return rapt_gpu_launch(choice->kernels[RAPT_TILE_MAP_SLOT], &launch, stream);
}
