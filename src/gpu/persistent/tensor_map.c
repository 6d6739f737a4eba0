#include "gpu/persistent/tensor_map.h"

#include "rules/number.h"

#include <string.h>

/* Times MAP_ROW_EXTENT, this is a multiple of 2^64. */
#define WRAPPING_STRIDE ((int64_t)1 << 39)

/* For an axis that is never stepped along. */
#define ANY_STRIDE 16

#define KEPT_MAPS 16

rapt_view rapt_query_view(const rapt_problem *p, const rapt_tensor *tensor, int64_t dim) {
    return (rapt_view){tensor, p->batch, p->len_q, p->heads_q, dim};
}

rapt_view rapt_key_view(const rapt_problem *p, const rapt_tensor *tensor, int64_t dim) {
    if (p->page_table) return (rapt_view){tensor, p->page_count, p->page_size, p->heads_kv, dim};
    return (rapt_view){tensor, p->cache_index ? p->cache_entries : p->batch, p->len_k, p->heads_kv,
                       dim};
}

/* 0 if the axis has one element, or broadcasts. */
static int64_t stride_bytes(rapt_view view, int axis) {
    const int64_t extents[] = {view.entries, view.tokens, view.heads};
    return extents[axis] > 1 ? view.tensor->stride[axis] * rapt_type_size(view.tensor->type) : 0;
}

int64_t rapt_common_divisor(int64_t a, int64_t b) {
    return b ? rapt_common_divisor(b, a % b) : a;
}

static int64_t token_bytes(rapt_view view) {
    if (view.tokens > 1) return stride_bytes(view, RAPT_TOKEN_AXIS);
    return view.entries > 1 && view.tensor->stride[RAPT_BATCH_AXIS]
               ? stride_bytes(view, RAPT_BATCH_AXIS)
               : ANY_STRIDE;
}

int64_t rapt_map_end_bytes(rapt_view view) {
    return rapt_common_divisor(stride_bytes(view, RAPT_BATCH_AXIS), token_bytes(view));
}

static double end_extent(rapt_view view) {
    double bytes = (double)(view.entries - 1) * (double)stride_bytes(view, RAPT_BATCH_AXIS) +
                   (double)view.tokens * (double)token_bytes(view);
    return bytes / (double)rapt_map_end_bytes(view) + 1.0;
}

bool rapt_map_reaches(rapt_view view) {
    if (!view.tensor->type) return true;
    if ((uintptr_t)view.tensor->data % 16 || view.tensor->stride[RAPT_LAST_AXIS] != 1) return false;
    for (int axis = 0; axis < RAPT_LAST_AXIS; axis++) {
        int64_t bytes = stride_bytes(view, axis);
        if (bytes < 0 || bytes % 16 || bytes >= WRAPPING_STRIDE) return false;
    }
    return token_bytes(view) && end_extent(view) < INT32_MAX;
}

map_axes rapt_map_axes(rapt_view view) {
    int64_t end = rapt_map_end_bytes(view);
    return (map_axes){stride_bytes(view, RAPT_HEAD_AXIS) != 0, (int)(token_bytes(view) / end),
                      (int)(stride_bytes(view, RAPT_BATCH_AXIS) / end)};
}

static rapt_status encode(rapt_view view, int heads, int tokens, tensor_map *map, map_axes *axes) {
    int element_bytes = rapt_type_size(view.tensor->type);
    int64_t head = stride_bytes(view, RAPT_HEAD_AXIS);
    int64_t token = token_bytes(view);
    int64_t end = rapt_map_end_bytes(view);
    *axes = rapt_map_axes(view);
    rapt_tensor_map_shape shape = {
        .base = view.tensor->data,
        .element_bytes = element_bytes,
        .rank = 5,
        .extent = {view.dim, head ? view.heads : 1, MAP_ROW_EXTENT, INT32_MAX, MAP_ROW_EXTENT + 1},
        .stride_bytes = {0, head ? head : ANY_STRIDE, token, end, WRAPPING_STRIDE - token},
        .box = {(uint32_t)(MAP_PANEL_BYTES / element_bytes), (uint32_t)heads, (uint32_t)tokens, 1,
                1},
        .swizzle_bytes = MAP_PANEL_BYTES,
        .promotion_bytes = 128,
    };
    return rapt_tensor_map_encode(&shape, map);
}

/* All that a map depends on. */
typedef struct map_key {
    int64_t address, stride[3], entries, tokens, heads, dim, type, box_heads, box_tokens;
} map_key;

/* Allocators hand the same addresses out again, so a thread keeps its last few maps. */
rapt_status rapt_map_make(rapt_view view, int heads, int tokens, tensor_map *map, map_axes *axes) {
    static _Thread_local struct {
        map_key key;
        map_axes axes;
        uint64_t encoded[sizeof *map / sizeof(uint64_t)];
    } kept[KEPT_MAPS];
    static _Thread_local unsigned made;
    const rapt_tensor *t = view.tensor;
    map_key key = {(intptr_t)t->data,
                   {t->stride[0], t->stride[1], t->stride[2]},
                   view.entries,
                   view.tokens,
                   view.heads,
                   view.dim,
                   t->type,
                   heads,
                   tokens};
    for (int i = 0; i < KEPT_MAPS; i++) {
        if (kept[i].key.address != key.address || memcmp(&kept[i].key, &key, sizeof key) != 0)
            continue;
        memcpy(map, kept[i].encoded, sizeof *map);
        *axes = kept[i].axes;
        return RAPT_OK;
    }
    RAPT_TRY(encode(view, heads, tokens, map, axes));
    unsigned oldest = made++ % KEPT_MAPS;
    kept[oldest].key = key;
    kept[oldest].axes = *axes;
    memcpy(kept[oldest].encoded, map, sizeof *map);
    return RAPT_OK;
}

rapt_status rapt_maps_make(const rapt_map_boxes *maps, size_t count) {
    for (const rapt_map_boxes *m = maps; m < maps + count; m++) {
        if (m->used) RAPT_TRY(rapt_map_make(m->view, 1, m->tokens, m->map, m->axes));
    }
    return RAPT_OK;
}
