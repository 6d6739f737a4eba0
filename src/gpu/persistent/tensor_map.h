/* Tensor maps, by which the tensor memory accelerator (TMA) moves boxes of a sequence's tokens. */
#ifndef RAPT_GPU_PERSISTENT_TENSOR_MAP_H
#define RAPT_GPU_PERSISTENT_TENSOR_MAP_H

#include "gpu/base/runtime.h"
#include "gpu/persistent/device/arguments.h"

/* A (batch, token, head, dim) tensor with its extents. */
typedef struct rapt_view {
    const rapt_tensor *tensor;
    int64_t entries, tokens, heads, dim;
} rapt_view;

rapt_view rapt_query_view(const rapt_problem *p, const rapt_tensor *tensor, int64_t dim);
rapt_view rapt_key_view(const rapt_problem *p, const rapt_tensor *tensor, int64_t dim);

/* Whether TMA and 16-byte accesses can reach it. An absent tensor can be. */
bool rapt_map_reaches(rapt_view view);

/* The stride of a map's `end` axis, which reaches every token of every batch entry, and the steps
 * along its axes. */
int64_t rapt_map_end_bytes(rapt_view view);
map_axes rapt_map_axes(rapt_view view);

/* A map whose boxes are one panel of `tokens` tokens of `heads` heads; see MAP_ROW_EXTENT. */
rapt_status rapt_map_make(rapt_view view, int heads, int tokens, tensor_map *map, map_axes *axes);

/* The arguments of rapt_map_make, for boxes of one head. */
typedef struct rapt_map_boxes {
    rapt_view view;
    int tokens;
    bool used;
    tensor_map *map;
    map_axes *axes;
} rapt_map_boxes;

rapt_status rapt_maps_make(const rapt_map_boxes *maps, size_t count);

int64_t rapt_common_divisor(int64_t a, int64_t b);

#endif
