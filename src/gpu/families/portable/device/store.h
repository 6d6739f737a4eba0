/* Writing a warp's sums to a tensor. */
#ifndef RAPT_PORTABLE_STORE_H
#define RAPT_PORTABLE_STORE_H

#include "gpu/families/portable/device/config.h"

/* Where the warp's first sum goes, and how much of the sequence and the head dim is left there. */
typedef struct destination {
    const rapt_tensor *tensor;
    int64_t offset;
    int rows, columns;
} destination;

RAPT_INLINE destination destination_of(const rapt_tensor *t, const work *w, int head, int64_t dim,
                                       int column) {
    rapt_span span = KEY_ROWS ? w->keys : w->queries;
    int row = w->row + warp_row();
    destination made = {t, rapt_offset(t, w->batch, span.start + row, head, column),
                        span.length - row, (int)dim - column};
    return made;
}

/* Sixteen rows at a time go through the warp's own shared memory, to leave in whole lines. */
RAPT_INLINE void store_wide(destination to, rapt_sum *sums, int blocks) {
    int area = 16 * (2 * rapt_max(SLICE_QK, SLICE_V) / COLUMN_WARPS + 16);
    rapt_tile tile = rapt_tile_of(rapt_warp() * area, 16 * blocks);
    uint32_t lane = rapt_thread_anew() % RAPT_LANES;
    int near_row = (int)(lane / 8);
    int near_column = (int)(lane % 8 * 8);
    int64_t stride = to.tensor->stride[RAPT_TOKEN_AXIS];
    uint16_t *at = (uint16_t *)to.tensor->data + (to.offset + near_row * stride + near_column);
    int columns_left = rapt_min(to.columns, tile.width) - near_column;
    RAPT_EACH (i, ROW_BLOCKS) {
        rapt_warp_barrier();
        RAPT_EACH (j, blocks) rapt_store_sum(NARROW_TYPE, tile, 0, 16 * j, &sums[i * blocks + j]);
        rapt_warp_barrier();
        RAPT_EACH (pass, 128 / RAPT_LANES) {
            int row = pass * (RAPT_LANES / 8) + near_row;
            RAPT_EACH (line, rapt_ceil_div(blocks, 4)) {
                if (16 * i + row >= to.rows || 64 * line >= columns_left) continue;
                int from = rapt_tile_near(tile, 0, 64 * line, row, near_column);
                *(rapt_bytes16 *)(at + 64 * line) = *(const rapt_bytes16 *)rapt_shared(from);
            }
            at += RAPT_LANES / 8 * stride;
        }
    }
}

RAPT_INLINE void store_any(destination to, int type, rapt_sum *sums, int blocks) {
    const int64_t *stride = to.tensor->stride;
    RAPT_EACH (y, OWN_ROWS) {
        int row = rapt_lane_row() + row_step(y);
        int64_t at =
            to.offset + row * stride[RAPT_TOKEN_AXIS] + rapt_lane_column() * stride[RAPT_LAST_AXIS];
        int columns_left = row < to.rows ? to.columns - rapt_lane_column() : 0;
        RAPT_EACH (x, blocks * RAPT_LANE_COLUMNS) {
            if (column_step(x) >= columns_left) continue;
            rapt_write(to.tensor->data, type, at + column_step(x) * stride[RAPT_LAST_AXIS],
                       *own(sums, blocks, y, x));
        }
    }
}

/* No warp may still be using shared memory, and no load may be in flight. */
RAPT_INLINE void store_sums(destination to, rapt_sum *sums, int blocks) {
    if (WIDE_OUT) {
        store_wide(to, sums, blocks);
    } else if (NARROW_TYPE == RAPT_F32 || to.tensor->type == RAPT_F32) {
        store_any(to, RAPT_F32, sums, blocks);
    } else {
        store_any(to, NARROW_TYPE, sums, blocks);
    }
}

#endif
