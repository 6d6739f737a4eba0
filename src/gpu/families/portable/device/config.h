/* What follows from a variant's -D values, which shape.h lists.
 *
 * They appear only in ordinary expressions and in the sizes of local arrays, never in #if, an enum
 * or a struct. So the emulator compiles each kernel once and gives it the values at run time. */
#ifndef RAPT_PORTABLE_CONFIG_H
#define RAPT_PORTABLE_CONFIG_H

#include "gpu/families/portable/device/work.h"

#define WARPS (ROW_WARPS * COLUMN_WARPS)
#define THREADS (WARPS * RAPT_LANES)
#define TILE_ROWS (16 * ROW_WARPS * ROW_BLOCKS)
#define TILE_COLUMNS (16 * COLUMN_WARPS * COLUMN_BLOCKS)
#define TILE_QUERIES (KEY_ROWS ? TILE_COLUMNS : TILE_ROWS)
#define TILE_KEYS (KEY_ROWS ? TILE_ROWS : TILE_COLUMNS)

/* What the matrix instructions multiply. fp16 gives fp8 inputs the finer probabilities. */
#define MATRIX_TYPE (Q_TYPE == RAPT_BF16 || Q_TYPE == RAPT_F32 ? RAPT_BF16 : RAPT_F16)
#define PARTS RAPT_PARTS(Q_TYPE)

/* A warp's scores, and the rows and columns of them that one lane holds. */
#define SCORE_BLOCKS (ROW_BLOCKS * COLUMN_BLOCKS)
#define OWN_ROWS (ROW_BLOCKS * RAPT_LANE_ROWS)
#define OWN_COLUMNS (COLUMN_BLOCKS * RAPT_LANE_COLUMNS)

#define PORTABLE_VALUE(field, macro) macro,
RAPT_INLINE rapt_portable_map shared_map(void) {
    rapt_portable_shape shape = {RAPT_PORTABLE_FIELDS(PORTABLE_VALUE) BIAS_TYPE};
    return rapt_portable_map_of(shape);
}

/* Where the warp's scores start within the tile. */
RAPT_INLINE int warp_row(void) {
    return rapt_warp() / COLUMN_WARPS * 16 * ROW_BLOCKS;
}

RAPT_INLINE int warp_column(void) {
    return rapt_warp() % COLUMN_WARPS * 16 * COLUMN_BLOCKS;
}

/* The lane's element (y, x) of a row-major array of sums, `blocks` wide. It lies row_step(y) below
 * and column_step(x) to the right of the lane's first. */
RAPT_INLINE float *own(rapt_sum *sums, int blocks, int y, int x) {
    return &sums[y / RAPT_LANE_ROWS * blocks + x / RAPT_LANE_COLUMNS]
                .at[y % RAPT_LANE_ROWS][x % RAPT_LANE_COLUMNS];
}

RAPT_INLINE float *score(rapt_sum *scores, int y, int x) {
    return own(scores, COLUMN_BLOCKS, y, x);
}

RAPT_INLINE int row_step(int y) {
    return 16 * (y / RAPT_LANE_ROWS) + rapt_row_step(y % RAPT_LANE_ROWS);
}

RAPT_INLINE int column_step(int x) {
    return 16 * (x / RAPT_LANE_COLUMNS) + rapt_column_step(x % RAPT_LANE_COLUMNS);
}

/* Within the tile. */
RAPT_INLINE int own_row(int y) {
    return warp_row() + rapt_lane_row() + row_step(y);
}

RAPT_INLINE int own_column(int x) {
    return warp_column() + rapt_lane_column() + column_step(x);
}

RAPT_INLINE int own_query(int y, int x) {
    return KEY_ROWS ? own_column(x) : own_row(y);
}

RAPT_INLINE int own_key(int y, int x) {
    return KEY_ROWS ? own_row(y) : own_column(x);
}

RAPT_INLINE void clear_sums(rapt_sum *sums, int count) {
    RAPT_EACH (i, count) sums[i] = rapt_zero_sum();
}

RAPT_INLINE void scale_row(rapt_sum *sums, int blocks, int y, float factor) {
    RAPT_EACH (x, blocks * RAPT_LANE_COLUMNS) *own(sums, blocks, y, x) *= factor;
}

/* Makes all that the block has loaded visible to all its threads. */
RAPT_INLINE void await_loads(void) {
    rapt_copy_commit();
    rapt_copy_wait(0);
    rapt_barrier();
}

#endif
