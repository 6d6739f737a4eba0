/* One tile of scores, with every option applied. Forward and backward share it, bit for bit. */
#ifndef RAPT_CPU_TILE_H
#define RAPT_CPU_TILE_H

#include "cpu/block.h"

/* Sets `tile` to the block's tile `index` against `keys`, trimmed to the band. Returns false if it
 * has no visible score. */
bool rapt_tile_open(rapt_worker *w, int index, const rapt_key_tile *keys, rapt_tile *tile);

/* Finds a corner of an open tile that the band hides, as on a causal mask's diagonal. Its scores
 * are still -inf, but the tile's other arrays hold garbage there. */
void rapt_tile_cut_corner(const rapt_worker *w, rapt_tile *tile);

/* Computes an open tile from staged queries and keys. Dropout's survivors get `kept`. */
void rapt_tile_compute(rapt_worker *w, const rapt_key_tile *keys, rapt_tile *tile, float kept);

/* c = a b, where a is staged by key and b by tile. */
void rapt_tile_product(rapt_worker *w, const rapt_key_tile *keys, const rapt_tile *tile, float *c,
                       rapt_matrix a, float *b, const rapt_width *width);

/* Leaves the tangents of q.k in the twin's scores. */
void rapt_tile_product_tangent(rapt_worker *w, const rapt_key_tile *keys, const rapt_tile *tile);

/* Adds the turned tensor times `weights`, which are packed along the keys, to the tile's sums. */
void rapt_tile_accumulate(rapt_worker *w, const rapt_key_tile *keys, const rapt_tile *tile,
                          float *weights, const rapt_width *width);

/* Takes a computed tile through the online softmax, and adds its values to the tile's sums. */
void rapt_tile_attend(rapt_worker *w, const rapt_key_tile *keys, const rapt_tile *tile);

/* How much of these rows and columns the boolean and block masks keep. SOME is always safe. */
typedef enum rapt_coverage { RAPT_NONE = 1, RAPT_ALL = 2, RAPT_SOME = 3 } rapt_coverage;
rapt_coverage rapt_masks_cover(const rapt_worker *w, int lane, int count, rapt_interval columns);

/* The same for mask_mod. */
rapt_coverage rapt_function_covers(const rapt_worker *w, int lane, int count,
                                   rapt_interval columns);

/* Passes over whole tiles of keys that block_mask or mask_mod hides from all the open block's rows,
 * in a time that grows with their logarithm. Returns the next column to visit, or `end`. */
int rapt_next_shown(const rapt_worker *w, int column, int end);
/* Leaves such tiles out of both ends of the open block's columns. */
void rapt_trim_columns(const rapt_worker *w);

/* A row's bias on these columns, or -inf where a mask hides the score. It pads to whole vectors. */
void rapt_addend_row(const rapt_worker *w, int lane, rapt_interval columns, float *to);

/* Without descales the scale is not multiplied by 1, which would flush a subnormal one. */
RAPT_INLINE rapt_scoring rapt_scoring_of(const rapt_worker *w, int kv_head) {
    const rapt_problem *p = w->problem;
    int batch = w->block->batch;
    rapt_scoring how = {p,     w->plan->features,    p->scale, p->scale,
                        batch, w->block->band.shift, false,    w->block->band.origin};
    if (rapt_is_fp8(p->k.type)) {
        how.scale = rapt_score_scale(p, batch, kv_head);
        how.latent_scale = rapt_latent_scale(p, batch, kv_head);
    }
    return how;
}

/* Whether the scale is the only step, and can wait until the row's largest product is found. */
RAPT_INLINE bool rapt_scale_can_wait(const rapt_scoring *how) {
    return !(how->features & RAPT_STEP_FEATURES) && how->scale > 0.0f && how->scale < RAPT_INFINITY;
}

#endif
