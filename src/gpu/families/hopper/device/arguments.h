/* What the host and all the Hopper kernels agree on: where blocks and tiles lie. */
#ifndef RAPT_HOPPER_ARGUMENTS_H
#define RAPT_HOPPER_ARGUMENTS_H

#include "gpu/persistent/device/arguments.h"
#include "gpu/side/device/tile_map.h"
#include "rules/band.h"

#define HOPPER_GROUP_ROWS 64 /* of one warpgroup's products */
#define HOPPER_WARP_ROWS 16

/* Where a sequence's first block lies in a workspace that pads each one to whole blocks. */
RAPT_INLINE int64_t hopper_first_block(const rapt_sequences *s, int tokens, int batch, int start,
                                       int block_tokens) {
    if (s->offsets) return start / block_tokens + batch;
    return (int64_t)batch * rapt_ceil_div(tokens, block_tokens);
}

RAPT_INLINE int64_t hopper_block_count(const rapt_sequences *s, int tokens, int batch,
                                       int block_tokens) {
    return hopper_first_block(s, tokens, batch, tokens, block_tokens);
}

/* The sequence that a block of that workspace would belong to. */
RAPT_INLINE int hopper_block_owner(const rapt_problem *p, const rapt_sequences *s, int tokens,
                                   int block, int block_tokens) {
    if (!s->offsets) return block / rapt_ceil_div(tokens, block_tokens);
    int low = 0;
    for (int high = (int)p->batch - 1; low < high;) {
        int middle = (low + high + 1) / 2;
        int start = rapt_slot(p, s, tokens, middle).start;
        if (hopper_first_block(s, tokens, middle, start, block_tokens) <= block) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    return low;
}

RAPT_INLINE int hopper_panels(int dim, int element_bytes) {
    return rapt_ceil_div(dim * element_bytes, MAP_PANEL_BYTES);
}

RAPT_INLINE int hopper_tile_bytes(int rows, int dim, int element_bytes) {
    return rows * hopper_panels(dim, element_bytes) * MAP_PANEL_BYTES;
}

/* Appends `bytes` to a map of shared memory, and returns where they start. */
RAPT_INLINE int hopper_place(int *total, int bytes) {
    *total += bytes;
    return *total - bytes;
}

#endif
