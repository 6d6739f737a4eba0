#include "cpu/tile.h"

#include "cpu/functions.h"

#include <string.h>

static unsigned bytes_cover(const uint8_t *at, int64_t step, int count) {
    uint8_t any = 0;
    uint8_t least = UINT8_MAX;
    if (step == 1) {
        for (int i = 0; i < count; i++) {
            any |= at[i];
            least = at[i] < least ? at[i] : least;
        }
    } else {
        for (int i = 0; i < (step ? count : 1); i++) {
            any |= at[i * step];
            least = at[i * step] ? least : 0;
        }
    }
    return (any ? RAPT_ALL : 0) | (least ? 0 : RAPT_NONE);
}

/* Each element of `mask` serves `height` queries and `width` keys. */
static rapt_coverage mask_covers(const rapt_block *block, const rapt_tensor *mask, int height,
                                 int width, int lane, int count, rapt_interval columns) {
    if (!mask->type) return RAPT_ALL;
    int first = (block->keys.start + columns.begin) / width;
    int last = (block->keys.start + columns.end - 1) / width;
    unsigned found = 0;
    const uint8_t *previous = NULL;
    /* A block's rows of one head share their elements. */
    int step =
        block->lanes.group == 1 && block->lanes.head[lane] == block->lanes.head[lane + count - 1]
            ? height
            : 1;
    for (int i = lane; i < lane + count && found != RAPT_SOME;
         i += step == 1 ? 1 : step - rapt_block_token(block, i) % step) {
        const uint8_t *row = rapt_element(mask, block->batch, rapt_block_token(block, i) / height,
                                          block->lanes.head[i], first);
        if (row != previous)
            found |= bytes_cover(row, mask->stride[RAPT_LAST_AXIS], last - first + 1);
        previous = row;
    }
    return (rapt_coverage)found;
}

/* Empty without a draft_mask. */
static rapt_interval drafts_of(const rapt_worker *w) {
    return rapt_draft_columns(w->problem, w->block->queries.length, w->block->keys.length);
}

rapt_coverage rapt_masks_cover(const rapt_worker *w, int lane, int count, rapt_interval columns) {
    const rapt_problem *p = w->problem;
    if (w->block->gathered) return rapt_is_masked(p) || p->draft_mask.type ? RAPT_SOME : RAPT_ALL;
    rapt_coverage blocks = mask_covers(w->block, &p->block_mask, (int)p->block_q, (int)p->block_k,
                                       lane, count, columns);
    if (blocks == RAPT_NONE) return RAPT_NONE;
    rapt_coverage scores = mask_covers(w->block, &p->mask, 1, 1, lane, count, columns);
    if (scores != RAPT_ALL) return scores;
    rapt_interval drafts = rapt_overlap(drafts_of(w), columns);
    return drafts.begin < drafts.end ? RAPT_SOME : blocks;
}

rapt_coverage rapt_function_covers(const rapt_worker *w, int lane, int count,
                                   rapt_interval columns) {
    if (!w->problem->mask_mod) return RAPT_ALL;
    rapt_bounds keeps = rapt_lanes_over(w, RAPT_KEEPS, lane, count, columns);
    return !rapt_may_be_true(keeps) ? RAPT_NONE : rapt_may_be_false(keeps) ? RAPT_SOME : RAPT_ALL;
}

static bool is_hidden(const rapt_worker *w, rapt_interval columns) {
    const rapt_problem *p = w->problem;
    int count = w->block->count;
    return mask_covers(w->block, &p->block_mask, (int)p->block_q, (int)p->block_k, 0, count,
                       columns) == RAPT_NONE ||
           rapt_function_covers(w, 0, count, columns) == RAPT_NONE;
}

/* Moves the beginning or the end inwards by a number of tiles that doubles while they are hidden.
 */
static rapt_interval without_hidden(const rapt_worker *w, rapt_interval columns, bool from_end) {
    if (w->block->gathered || (!w->problem->block_mask.type && !w->problem->mask_mod))
        return columns;
    int width = w->plan->tile_keys;
    for (int tiles = 1, growing = true; tiles && columns.begin < columns.end;) {
        rapt_interval run = rapt_tiles_touching(columns, width);
        if (from_end) run.begin = run.end - tiles;
        run =
            rapt_overlap(columns, (rapt_interval){run.begin * width, (run.begin + tiles) * width});
        bool hidden = is_hidden(w, run);
        if (hidden && from_end) columns.end = run.begin;
        if (hidden && !from_end) columns.begin = run.end;
        growing &= hidden;
        tiles = growing ? 2 * tiles : hidden ? tiles : tiles / 2;
    }
    return columns;
}

int rapt_next_shown(const rapt_worker *w, int column, int end) {
    return without_hidden(w, (rapt_interval){column, end}, false).begin;
}

void rapt_trim_columns(const rapt_worker *w) {
    w->block->columns = without_hidden(w, without_hidden(w, w->block->columns, false), true);
}

static void gather_addends(const rapt_worker *w, int lane, rapt_interval columns, float *to) {
    const rapt_problem *p = w->problem;
    const rapt_block *block = w->block;
    int token = rapt_block_token(block, lane), head = block->lanes.head[lane];
    int count = columns.end - columns.begin;
    memset(to, 0, sizeof *to * (size_t)rapt_round_up(count, w->kernels->lanes));
    for (int i = 0; i < count; i++) {
        int column = block->listed[columns.begin + i], key = block->keys.start + column;
        if (!rapt_masks_keep(p, block->batch, head, token, key) ||
            !rapt_draft_keeps(p, drafts_of(w), block->batch, token, column)) {
            to[i] = -RAPT_INFINITY;
        } else if (p->bias.type) {
            to[i] = rapt_load(p->bias.data, p->bias.type,
                              rapt_offset(&p->bias, block->batch, token, head, key));
        }
    }
}

void rapt_addend_row(const rapt_worker *w, int lane, rapt_interval columns, float *to) {
    if (w->block->gathered) {
        gather_addends(w, lane, columns, to);
        return;
    }
    const rapt_problem *p = w->problem;
    const rapt_block *block = w->block;
    int token = rapt_block_token(block, lane);
    int head = block->lanes.head[lane];
    int first = block->keys.start + columns.begin;
    int count = columns.end - columns.begin;
    if (p->bias.type) {
        w->kernels->widen(to, rapt_element(&p->bias, block->batch, token, head, first),
                          p->bias.type, p->bias.stride[RAPT_LAST_AXIS], count);
    } else {
        memset(to, 0, sizeof *to * (size_t)rapt_round_up(count, w->kernels->lanes));
    }
    if (p->mask.type) {
        w->kernels->hide(to, rapt_element(&p->mask, block->batch, token, head, first),
                         p->mask.stride[RAPT_LAST_AXIS], count);
    }
    rapt_interval drafts = drafts_of(w), met = rapt_overlap(drafts, columns);
    for (int column = met.begin; column < met.end; column++) {
        if (!rapt_draft_keeps(p, drafts, block->batch, token, column))
            to[column - columns.begin] = -RAPT_INFINITY;
    }
    for (int i = 0; p->block_mask.type && i < count;) {
        int column = (first + i) / (int)p->block_k;
        int end = rapt_min(count, (column + 1) * (int)p->block_k - first);
        const uint8_t *keeps =
            rapt_element(&p->block_mask, block->batch, token / (int)p->block_q, head, column);
        for (; !*keeps && i < end; i++) to[i] = -RAPT_INFINITY;
        i = end;
    }
}

bool rapt_tile_open(rapt_worker *w, int index, const rapt_key_tile *keys, rapt_tile *tile) {
    rapt_lanes *lanes = &w->block->lanes;
    int lane = index * w->plan->tile_rows;
    int count = rapt_tile_rows(w, index);
    rapt_interval any = {lanes->begin[lane], lanes->end[lane + count - 1]};
    any = rapt_overlap(any, keys->columns);
    if (any.end <= any.begin) return false;
    rapt_coverage by_function = rapt_function_covers(w, lane, count, any);
    if (by_function == RAPT_NONE) return false;
    rapt_coverage coverage = rapt_masks_cover(w, lane, count, any);
    if (coverage == RAPT_NONE) return false;

    int step = rapt_max(w->kernels->row_step, w->kernels->depth_step);
    int column = any.begin - (any.begin - keys->first) % step;
    *tile = (rapt_tile){.lanes = lanes,
                        .lane = lane,
                        .width = rapt_tile_width(w, index),
                        .column = column,
                        .keys = rapt_round_up(any.end - column, step),
                        .pitch = w->pitch,
                        .scores = w->scores,
                        .latent = w->problem->qv.type ? w->second_scores : NULL,
                        .addend = coverage == RAPT_SOME || w->problem->bias.type ? w->addend : NULL,
                        .derivative = w->derivative,
                        .bend = w->bend,
                        .kept = w->kept,
                        .partial = by_function == RAPT_SOME};
    return true;
}

void rapt_tile_cut_corner(const rapt_worker *w, rapt_tile *tile) {
    /* Narrower products, and those in bf16, lose more than they save. */
    int lanes = tile->width / 2 / RAPT_CPU_GRANULE * RAPT_CPU_GRANULE;
    if (!lanes || w->kernels->pack > 1 || w->problem->functions || w->twin) return;
    int seen = tile->lanes->end[tile->lane + lanes - 1] - tile->column;
    int hidden = tile->keys - rapt_round_up(rapt_max(seen, 1), w->kernels->row_step);
    if (hidden < RAPT_CPU_GRANULE) return;
    tile->corner_keys = hidden;
    tile->corner_lanes = lanes;
}

static void multiply_tile(rapt_worker *w, const rapt_key_tile *keys, const rapt_tile *tile,
                          float *c, rapt_matrix a, float *b, const rapt_width *width, bool add) {
    rapt_product product = {.a = rapt_matrix_at(a, tile->column - keys->first, 0),
                            .b = rapt_by_tile(w, b, width->words, tile->lane / w->plan->tile_rows),
                            .rows = tile->keys - tile->corner_keys,
                            .columns = tile->width,
                            .depth = width->depth,
                            .add = add,
                            .wishes = rapt_most_urgent(w)};
    product.c.at = c;
    product.c.pitch = w->pitch;
    w->kernels->multiply(&product);
    if (!tile->corner_keys) return;
    product.c = rapt_matrix_at(product.c, product.rows, tile->corner_lanes);
    product.a = rapt_matrix_at(product.a, product.rows, 0);
    product.b.at += tile->corner_lanes;
    product.rows = tile->corner_keys;
    product.columns -= tile->corner_lanes;
    w->kernels->multiply(&product);
}

void rapt_tile_product(rapt_worker *w, const rapt_key_tile *keys, const rapt_tile *tile, float *c,
                       rapt_matrix a, float *b, const rapt_width *width) {
    multiply_tile(w, keys, tile, c, a, b, width, false);
}

void rapt_tile_product_tangent(rapt_worker *w, const rapt_key_tile *keys, const rapt_tile *tile) {
    const rapt_worker *twin = w->twin;
    multiply_tile(w, keys, tile, twin->scores, w->keys, twin->queries, &w->plan->qk, false);
    multiply_tile(w, keys, tile, twin->scores, twin->keys, w->queries, &w->plan->qk, true);
}

static void accumulate(rapt_worker *w, const rapt_key_tile *keys, const rapt_tile *tile,
                       float *weights, const rapt_width *width, const float *decay) {
    int pack = w->kernels->pack;
    int key = tile->column - keys->first;
    rapt_product product = {
        .c = rapt_by_tile(w, w->sums, width->columns, tile->lane / w->plan->tile_rows),
        .a = pack == 1 ? rapt_matrix_at(w->turned, key, 0)
                       : rapt_matrix_at(w->turned, 0, key / pack),
        .a_turned = pack == 1,
        .rows = width->rows,
        .columns = tile->width,
        .depth = tile->keys / pack,
        .add = true,
        .decay = decay,
        .wishes = rapt_most_urgent(w)};
    product.b.at = weights;
    product.b.pitch = w->pitch;
    if (tile->corner_keys) {
        /* Cut between lanes, each sum keeps its order. */
        rapt_product first = product;
        first.columns = tile->corner_lanes;
        first.depth -= tile->corner_keys;
        w->kernels->multiply(&first);
        product.c.at += first.columns;
        product.b.at += first.columns;
        product.columns -= first.columns;
        if (decay) product.decay += first.columns;
    }
    w->kernels->multiply(&product);
}

void rapt_tile_accumulate(rapt_worker *w, const rapt_key_tile *keys, const rapt_tile *tile,
                          float *weights, const rapt_width *width) {
    accumulate(w, keys, tile, weights, width, NULL);
}

void rapt_tile_attend(rapt_worker *w, const rapt_key_tile *keys, const rapt_tile *tile) {
    const rapt_width *v = &w->plan->v;
    /* An fp32 product rescales the sums as it adds to them, which saves a pass. */
    bool fused = w->kernels->pack == 1;
    float *sums = rapt_by_tile(w, w->sums, v->columns, tile->lane / w->plan->tile_rows).at;
    w->kernels->softmax(tile, sums, fused ? 0 : v->dim);
    accumulate(w, keys, tile, tile->scores, v, fused ? tile->lanes->decay + tile->lane : NULL);
}

/* What it leaves past the sequence's last key is hidden by the band. */
static void load_addend(rapt_worker *w, const rapt_tile *tile, int count) {
    int end = w->block->gathered ? w->block->columns.end : w->block->keys.length;
    rapt_interval columns = {tile->column, rapt_min(tile->column + tile->keys, end)};
    rapt_matrix rows = {w->spare, rapt_pitch_for(w->plan->tile_keys)};
    for (int i = 0; i < count; i++)
        rapt_addend_row(w, tile->lane + i, columns, rapt_matrix_at(rows, i, 0).at);
    memset(rapt_matrix_at(rows, count, 0).at, 0,
           sizeof(float) * (tile->width - count) * rows.pitch);
    w->kernels->transpose((rapt_matrix){tile->addend, w->pitch}, rows, tile->width, tile->keys);
}

static void wish_next_addend(rapt_worker *w, const rapt_key_tile *keys, const rapt_tile *tile) {
    int next = tile->lane / w->plan->tile_rows + 1;
    rapt_interval later = {keys->columns.end, keys->columns.end + w->plan->tile_keys};
    if (next < rapt_block_tiles(w)) {
        rapt_wish_addend(w, next, keys->columns);
    } else {
        rapt_wish_addend(w, 0, rapt_overlap(later, w->block->columns));
    }
}

/* Multiplies each key's line of `values`, which is shaped as the tile, by the key's factor. */
static void descale_keys(const rapt_worker *w, const rapt_key_tile *keys, const rapt_tile *tile,
                         const rapt_tensor *t, float *values) {
    float factors[RAPT_CPU_MAX_ROWS];
    rapt_interval columns =
        rapt_overlap(keys->columns, (rapt_interval){tile->column, tile->column + tile->keys});
    rapt_find_descales(w, t, w->block->kv_head, columns, factors);
    for (int key = 0; key < columns.end - columns.begin; key++) {
        float *line = values + (columns.begin - tile->column + key) * tile->pitch;
        for (int lane = 0; lane < tile->width; lane++) line[lane] *= factors[key];
    }
}

static void find_kept(const rapt_worker *w, const rapt_key_tile *keys, const rapt_tile *tile,
                      float gain) {
    const rapt_problem *p = w->problem;
    const rapt_block *block = w->block;
    if (p->dropout != 0.0f) {
        w->kernels->draw(tile, block->dropout_threshold, block->queries.position,
                         block->keys.position, gain);
    } else {
        for (int64_t i = 0; i < tile->keys * tile->pitch; i++) tile->kept[i] = 1.0f;
    }
    if (p->v_token_descale.type) descale_keys(w, keys, tile, &p->v_token_descale, tile->kept);
}

void rapt_tile_compute(rapt_worker *w, const rapt_key_tile *keys, rapt_tile *tile, float kept) {
    const rapt_problem *p = w->problem;
    const rapt_kernels *k = w->kernels;
    const rapt_block *block = w->block;
    int count = rapt_tile_rows(w, tile->lane / w->plan->tile_rows);
    rapt_tile_product(w, keys, tile, tile->scores, w->keys, w->queries, &w->plan->qk);
    if (tile->latent)
        rapt_tile_product(w, keys, tile, tile->latent, w->values, w->seconds, &w->plan->v);
    if (p->k_token_descale.type) {
        descale_keys(w, keys, tile, &p->k_token_descale, tile->scores);
        if (tile->latent) descale_keys(w, keys, tile, &p->v_token_descale, tile->latent);
    }
    if (tile->addend) load_addend(w, tile, count);
    if ((p->bias.type || p->mask.type) && !block->gathered) wish_next_addend(w, keys, tile);

    rapt_scoring scoring = rapt_scoring_of(w, block->kv_head);
    tile->scale = scoring.scale;
    if (tile->addend || !rapt_scale_can_wait(&scoring)) k->score(tile, &scoring);
    if (p->functions) rapt_apply_functions(w, tile, count);

    /* Keys that every row sees need no clipping. */
    int before =
        rapt_clamp(block->lanes.begin[tile->lane + count - 1] - tile->column, 0, tile->keys);
    int after = rapt_clamp(block->lanes.end[tile->lane] - tile->column, before, tile->keys);
    if (before > 0) k->clip(tile, 0, before);
    if (after < tile->keys) k->clip(tile, after, tile->keys);
    if (tile->kept) find_kept(w, keys, tile, kept);
}
