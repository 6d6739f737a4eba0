/* What follows from a variant's -D values, and how tiles enter and leave shared memory. */
#ifndef RAPT_BRIEF_TILES_H
#define RAPT_BRIEF_TILES_H

#include "gpu/families/brief/device/shape.h"
#include "gpu/prim/fragment.h"

#define THREADS (WARPS * RAPT_LANES)
#define TILE_QUERIES (16 * WARPS)
#define TILE_KEYS (16 * KEY_BLOCKS)
#define DIM_BLOCKS (DIM / 16)

/* The lanes that move a row together, eight numbers each. */
#define ROW_LANES (DIM <= 32 ? DIM / 8 : 8)

#define BRIEF_VALUE(field, macro) macro,
RAPT_INLINE rapt_brief_map shared_map(void) {
    rapt_brief_shape shape = {RAPT_BRIEF_FIELDS(BRIEF_VALUE) BIAS_TYPE};
    return rapt_brief_map_of(shape);
}

RAPT_INLINE int own_warp(void) {
    return WARPS == 1 ? 0 : rapt_warp();
}

RAPT_INLINE rapt_tile tile_of_rows(int base) {
    rapt_tile tile = {base, DIM, DIM == 32};
    return tile;
}

/* `which` is 0 for Q, 1 for dO and 2 for O. */
RAPT_INLINE rapt_tile query_tile(int stage, int which) {
    return tile_of_rows(stage * shared_map().query_stage + which * shared_map().query_tile);
}

/* `which` is 0 for K and 1 for V. */
RAPT_INLINE rapt_tile key_tile(int stage, int which) {
    rapt_brief_map map = shared_map();
    return tile_of_rows(map.keys + stage * map.key_stage + which * map.key_tile);
}

/* The block's place in the grid, and the run that it walks. */
typedef struct walk {
    int head, fixed, share, begin, end;
} walk;

RAPT_INLINE walk find_walk(const rapt_brief_arguments *a) {
    int rest = rapt_quotient(rapt_block(), a->heads);
    int share = rapt_quotient(rest, a->fixed);
    walk w = {rapt_remainder(rapt_block(), a->heads), rapt_remainder(rest, a->fixed), share,
              share * a->walk, rapt_min(share * a->walk + a->walk, a->walk_end)};
    return w;
}

/* A tensor's rows from `first` on, of which it has `count`, each with `dim` numbers. */
typedef struct region {
    const rapt_tensor *tensor;
    int batch, head, first, count, dim;
} region;

RAPT_INLINE region region_of(const rapt_tensor *t, int batch, int head, int first, int64_t length,
                             int64_t dim) {
    region made = {t, batch, head, first, (int)length - first, (int)dim};
    return made;
}

/* A thread's first piece of a region. */
typedef struct mover {
    int row, column;
    char *at;
} mover;

/* In bytes. The host has seen to it that they fit 32 bits, so a multiple takes one instruction. */
RAPT_INLINE uint64_t along(const rapt_tensor *t, int axis, int count) {
    return (uint64_t)(2 * (uint32_t)t->stride[axis]) * (uint32_t)count;
}

RAPT_INLINE mover mover_of(region of, uint32_t thread) {
    mover m = {(int)(thread / ROW_LANES), (int)(thread % ROW_LANES * 8), (char *)of.tensor->data};
    m.at += 2 * m.column + along(of.tensor, RAPT_HEAD_AXIS, of.head);
    m.at += along(of.tensor, RAPT_BATCH_AXIS, of.batch);
    m.at += along(of.tensor, RAPT_TOKEN_AXIS, of.first + m.row);
    return m;
}

/* The whole block starts to copy a tile, with zeros beyond the region. */
RAPT_INLINE void load_tile(rapt_tile to, int rows, region from) {
    mover m = mover_of(from, (uint32_t)rapt_thread());
    int at_once = THREADS / ROW_LANES;
    RAPT_EACH (pass, rapt_ceil_div(rows, at_once)) {
        int row = pass * at_once;
        if (row + at_once > rows && row + m.row >= rows) continue;
        RAPT_EACH (line, rapt_ceil_div(DIM, 64)) {
            int column = 64 * line;
            if (column + 8 * ROW_LANES > DIM && column + m.column >= DIM) continue;
            rapt_copy_async(rapt_tile_near(to, row & ~7, column, m.row + (row & 7), m.column),
                            m.at + 2 * column,
                            m.row < from.count - row && m.column < from.dim - column);
        }
        m.at += along(from.tensor, RAPT_TOKEN_AXIS, at_once);
    }
}

RAPT_INLINE void clear_sums(rapt_sum *sums, int count) {
    RAPT_EACH (i, count) sums[i] = rapt_zero_sum();
}

RAPT_INLINE void scale_row(rapt_sum *sums, int r, float factor) {
    RAPT_EACH (j, DIM_BLOCKS) {
        RAPT_EACH (c, RAPT_LANE_COLUMNS) sums[j].at[r][c] *= factor;
    }
}

RAPT_INLINE void hold_rows(rapt_operand *held, rapt_tile from) {
    RAPT_EACH (j, DIM_BLOCKS) held[j] = rapt_load_a(from, 16 * own_warp(), 16 * j);
}

/* The products of the held rows with 16 rows of a tile. */
RAPT_INLINE rapt_sum dots(const rapt_operand *held, rapt_tile with, int row) {
    rapt_sum sum = rapt_zero_sum();
    RAPT_EACH (j, DIM_BLOCKS) {
        rapt_operand b = rapt_load_b(with, row, 16 * j);
        rapt_multiply(TYPE, &sum, &held[j], &b);
    }
    return sum;
}

#endif
