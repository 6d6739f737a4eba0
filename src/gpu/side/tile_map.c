#include "gpu/side/tile_map.h"

static bool varies(const rapt_tensor *mask, int axis) {
    return mask->type && mask->stride[axis];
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
        bool distinct = varies(&p->mask, axis) || varies(&p->block_mask, axis);
        map->stride[axis] = distinct ? entries : 0;
        map->extent[axis] = distinct ? extents[axis] : 1;
        if (__builtin_mul_overflow(entries, map->extent[axis], &entries)) return INT64_MAX;
    }
    return entries;
}

rapt_tile_map_plan rapt_tile_map_choose(const rapt_problem *problem, rapt_choice *choice) {
    rapt_tile_map map;
    int64_t entries = lay_out(problem, &map);
    if ((!problem->mask.type && !problem->block_mask.type) || entries > INT32_MAX) {
        return (rapt_tile_map_plan){0};
    }
    rapt_variant_start(&choice->variants[RAPT_TILE_MAP_SLOT], "gpu/side/device/tile_map.cu",
                       "tile-map", RAPT_MAP_THREADS);
    return (rapt_tile_map_plan){rapt_reserve(&choice->workspace, (size_t)entries), (size_t)entries};
}

rapt_status rapt_tile_map_run(const rapt_choice *choice, rapt_tile_map_plan plan,
                              const rapt_problem *problem, void *workspace, void *stream,
                              rapt_tile_map *map) {
    *map = (rapt_tile_map){0};
    if (!plan.bytes) return RAPT_OK;
    int64_t entries = lay_out(problem, map);
    if ((size_t)entries > plan.bytes) return RAPT_OK;
    map->kinds = (uint8_t *)workspace + plan.offset;

    rapt_tile_map_arguments arguments = {*problem, *map, entries};
    int per_block = RAPT_MAP_THREADS / (problem->mask.type ? choice->target.lanes : 1);
    rapt_launch launch = {.blocks = (entries + per_block - 1) / per_block,
                          .argument = &arguments,
                          .argument_size = sizeof arguments};
    return rapt_gpu_launch(choice->kernels[RAPT_TILE_MAP_SLOT], &launch, stream);
}
