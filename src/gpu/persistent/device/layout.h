/* Where blocks of tokens lie in a workspace, and tiles in shared memory. */
#ifndef RAPT_PERSISTENT_LAYOUT_H
#define RAPT_PERSISTENT_LAYOUT_H

#include "gpu/persistent/device/arguments.h"

/* Where a sequence's first block lies in a workspace that pads each one to whole blocks. */
RAPT_INLINE int64_t padded_first_block(const rapt_sequences *s, int tokens, int batch, int start,
                                       int block_tokens) {
    if (s->offsets) return start / block_tokens + batch;
    return (int64_t)batch * rapt_ceil_div(tokens, block_tokens);
}

RAPT_INLINE int64_t padded_block_count(const rapt_sequences *s, int tokens, int batch,
                                       int block_tokens) {
    return padded_first_block(s, tokens, batch, tokens, block_tokens);
}

/* The sequence that a block of that workspace would belong to. */
RAPT_INLINE int padded_block_owner(const rapt_problem *p, const rapt_sequences *s, int tokens,
                                   int block, int block_tokens) {
    if (!s->offsets) return block / rapt_ceil_div(tokens, block_tokens);
    int low = 0;
    for (int high = (int)p->batch - 1; low < high;) {
        int middle = (low + high + 1) / 2;
        int start = rapt_slot(p, s, tokens, middle).start;
        if (padded_first_block(s, tokens, middle, start, block_tokens) <= block) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    return low;
}

RAPT_INLINE int shared_panels(int dim, int element_bytes) {
    return rapt_ceil_div(dim * element_bytes, MAP_PANEL_BYTES);
}

RAPT_INLINE int shared_tile_bytes(int rows, int dim, int element_bytes) {
    return rows * shared_panels(dim, element_bytes) * MAP_PANEL_BYTES;
}

/* Appends `bytes` to a map of shared memory, and returns where they start. */
RAPT_INLINE int shared_place(int *total, int bytes) {
    *total += bytes;
    return *total - bytes;
}

#endif
