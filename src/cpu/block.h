/* Blocks of query rows and tiles of keys: finding them, and staging them as operands. */
#ifndef RAPT_CPU_BLOCK_H
#define RAPT_CPU_BLOCK_H

#include "cpu/team.h"

/* Opens `count` rows from `first` on. Rows run through `group` heads from `head`, then through the
 * sequence's tokens, then on to the next group. */
void rapt_block_open(rapt_worker *w, int batch, int head, int group, int64_t first, int count);

RAPT_INLINE int rapt_block_token(const rapt_block *block, int lane) {
    return block->queries.start + block->lanes.row[lane];
}

/* The sequence's key that a column stands for. */
RAPT_INLINE int rapt_block_key(const rapt_block *block, int column) {
    return block->gathered ? block->listed[column] : column;
}

RAPT_INLINE int rapt_block_tiles(const rapt_worker *w) {
    return rapt_ceil_div(w->block->count, w->plan->tile_rows);
}

/* A tile's matrix in an array that is kept by tile, with `rows` rows for each. */
RAPT_INLINE rapt_matrix rapt_by_tile(const rapt_worker *w, float *array, int rows, int tile) {
    rapt_matrix m = {array + (int64_t)tile * rows * w->pitch, w->pitch};
    return m;
}

/* The rows in a tile, and the lanes that hold them. */
RAPT_INLINE int rapt_tile_rows(const rapt_worker *w, int tile) {
    return rapt_min(w->block->count - tile * w->plan->tile_rows, w->plan->tile_rows);
}

RAPT_INLINE int rapt_tile_width(const rapt_worker *w, int tile) {
    /* Backward also sums over the lanes. */
    int step = w->problem->d_out.type ? w->kernels->depth_step : 1;
    return rapt_round_up(rapt_tile_rows(w, tile), rapt_max(w->kernels->lanes, step));
}

/* One row of the block as fp32, rotated if the problem asks. */
void rapt_block_query(rapt_worker *w, int lane, float *to);

/* Whether a tile's queries have yet to be staged; the caller then does so. */
RAPT_INLINE bool rapt_first_visit(rapt_block *block, int tile) {
    bool first = !(block->staged >> tile & 1);
    block->staged |= 1U << tile;
    return first;
}

/* Stages a tile's rows of q, or of a tensor shaped as the output, by tile in `turned`; and by row
 * in `across`, unless its address is null. */
void rapt_stage_rows(rapt_worker *w, int tile, const rapt_tensor *t, const rapt_width *width,
                     float *turned, rapt_matrix across);

/* Stages a tile's rows, packed along each, in the spare memory. */
rapt_matrix rapt_stage_spare(rapt_worker *w, int tile, const rapt_tensor *t,
                             const rapt_width *width);

void rapt_clear_sums(rapt_worker *w, const rapt_width *width, int tile);

/* Turns a tile of `sums` into rows: zeros, if it was never visited. They last until the spare
 * memory is next used. */
rapt_matrix rapt_block_sums(rapt_worker *w, const rapt_width *width, int tile);

/* Keys staged from column `first` on. Those outside `columns` are zeros. */
typedef struct rapt_key_tile {
    int first, count;
    rapt_interval columns;
    bool staged;
} rapt_key_tile;

/* The part of `columns` in the tile that holds `column`. Tiles lie at fixed columns. */
rapt_key_tile rapt_key_tile_at(const rapt_worker *w, rapt_interval columns, int column);

/* Points `rows` at these keys' rows of k or v, for the block's first KV head. A key outside the
 * tile's columns or on a bad page gets null. */
void rapt_find_keys(const rapt_worker *w, const rapt_tensor *t, const rapt_key_tile *keys,
                    const void **rows);

/* The factors that k_token_descale or v_token_descale has for these keys of a KV head. */
void rapt_find_descales(const rapt_worker *w, const rapt_tensor *t, int kv_head,
                        rapt_interval columns, float *to);

/* Fills `keys`, and `values` if the pass has it, and `turned` from that tensor unless it is null.
 * A second call does nothing. */
void rapt_stage_keys(rapt_worker *w, rapt_key_tile *keys, const rapt_tensor *turned);

/* These add to the rows to prefetch. */
void rapt_wish_rows(rapt_worker *w, int tile, const rapt_tensor *t, int dim);
void rapt_wish_keys(rapt_worker *w, const rapt_key_tile *keys, const rapt_tensor *t, int dim);
void rapt_wish_floats(rapt_worker *w, const float *first, int64_t count);
/* The tile of k and v at `column`, unless that is the end of the columns. */
void rapt_wish_ahead(rapt_worker *w, rapt_interval columns, int column);
/* `result` for the tiles of rows that reach `keys` but not the `next` of the columns. */
void rapt_wish_results(rapt_worker *w, rapt_interval columns, const rapt_key_tile *keys, int next,
                       const rapt_tensor *result, int dim);

void rapt_wish_addend(rapt_worker *w, int tile, rapt_interval columns);

/* What the next product should prefetch. */
RAPT_INLINE rapt_wishes *rapt_most_urgent(rapt_worker *w) {
    return w->addend_wishes.next < w->addend_wishes.end ? &w->addend_wishes : &w->wishes;
}

RAPT_INLINE void rapt_forget_wishes(rapt_worker *w) {
    w->wishes.next = w->wishes.end = w->wish_list;
}

RAPT_INLINE rapt_interval rapt_overlap(rapt_interval a, rapt_interval b) {
    rapt_interval both = {rapt_max(a.begin, b.begin), rapt_min(a.end, b.end)};
    return both;
}

#endif
