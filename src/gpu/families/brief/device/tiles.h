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

/* One head of one batch entry of a tensor, from the row `first` on. */
typedef struct region {
    const rapt_brief_rows *of;
    int batch, head, first;
} region;

RAPT_INLINE region region_of(const rapt_brief_rows *of, int batch, int head, int first) {
    region made = {of, batch, head, first};
    return made;
}

/* A thread's first piece of a region, and how many of the rows from there on exist. */
typedef struct mover {
    int row, column, rows;
    char *at;
} mover;

RAPT_INLINE mover mover_at(region in, int row, int column) {
    const rapt_brief_rows *t = in.of;
    mover m = {row, column, column < t->dim ? t->length - in.first - row : 0, t->data + 2 * column};
    m.at += (uint64_t)t->head * (uint32_t)in.head;
    m.at += (uint64_t)t->batch * (uint32_t)in.batch;
    m.at += (uint64_t)t->token * (uint32_t)(in.first + row);
    return m;
}

RAPT_INLINE mover mover_of(region in, uint32_t thread) {
    return mover_at(in, (int)(thread / ROW_LANES), (int)(thread % ROW_LANES * 8));
}

/* The piece `down` rows and `along` columns past the first, and whether it exists. */
RAPT_INLINE char *piece_at(region in, mover m, int down, int along) {
    return m.at + (uint64_t)in.of->token * (uint32_t)down + 2 * along;
}

RAPT_INLINE bool has_piece(region in, mover m, int down, int along) {
    return down < m.rows && (!along || m.column < in.of->dim - along);
}

/* The whole block starts to copy a tile, with zeros beyond the region. */
RAPT_INLINE void load_tile(rapt_tile to, int rows, region from) {
    mover m = mover_of(from, (uint32_t)rapt_thread());
    int at_once = THREADS / ROW_LANES;
    RAPT_EACH (pass, rapt_ceil_div(rows, at_once)) {
        int down = pass * at_once;
        if (down + at_once > rows && down + m.row >= rows) continue;
        RAPT_EACH (line, rapt_ceil_div(DIM, 64)) {
            int along = 64 * line;
            if (along + 8 * ROW_LANES > DIM && along + m.column >= DIM) continue;
            rapt_copy_async(rapt_tile_near(to, down & ~7, along, m.row + (down & 7), m.column),
                            piece_at(from, m, down, along), has_piece(from, m, down, along));
        }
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
