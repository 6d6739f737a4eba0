/* Makes the summary of the boolean and block masks that gpu/side/device/tile_map.h describes. Any
 * family can use it. */
#ifndef RAPT_GPU_TILE_MAP_H
#define RAPT_GPU_TILE_MAP_H

#include "gpu/base/family.h"
#include "gpu/side/device/tile_map.h"

#define RAPT_TILE_MAP_SLOT (RAPT_MAX_KERNELS - 1)

typedef struct rapt_tile_map_plan {
    size_t offset, bytes; /* in the family's workspace */
} rapt_tile_map_plan;

/* With a mask, takes RAPT_TILE_MAP_SLOT and some of the choice's workspace. */
rapt_tile_map_plan rapt_tile_map_choose(const rapt_problem *problem, rapt_choice *choice);

/* The bytes of mask_memo that the choice uses for this problem. */
size_t rapt_tile_map_memo(const rapt_choice *choice, const rapt_problem *problem);

/* Launches the kernel, if there is a mask, and describes its result in *map. That lies in the
 * problem's mask_memo, if it has one. A run whose masks broadcast less than the plan's may not fit;
 * it gets a map that calls every tile partial. */
rapt_status rapt_tile_map_run(const rapt_choice *choice, rapt_tile_map_plan plan,
                              const rapt_problem *problem, void *workspace, void *stream,
                              rapt_tile_map *map);

#endif
