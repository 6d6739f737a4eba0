/* Forward for a few query rows, which could not fill a tile's lanes nor repay staging. A block
 * holds several KV heads and visits them a few keys at a time, so that it streams through a
 * token-major cache as well as a head-major one. */
#include "cpu/functions.h"
#include "cpu/passes.h"
#include "cpu/tile.h"

#include <string.h>

int rapt_decode_most_rows(const rapt_problem *p) {
    /* Its sums run in another order than the tiles', which prefill and backward use. */
    bool must_match = p->flags & RAPT_INVARIANT || p->stats.type || p->probs.type;
    return must_match || p->dropout != 0.0f || rapt_is_fp8_rows(p->k.type) ? 0 : 16;
}

/* A step's rows of k or v, for the block's first KV head. */
typedef struct cache_rows {
    const rapt_tensor *tensor;
    const rapt_width *width;
    const void **at;
    int count;
    bool in_place; /* the kernels can read them where they lie */
} cache_rows;

static cache_rows find_rows(rapt_worker *w, bool values, rapt_interval columns, int list) {
    const rapt_tensor *t = values ? &w->problem->v : &w->problem->k;
    cache_rows rows = {t, values ? &w->plan->v : &w->plan->qk, w->rows + list * RAPT_CPU_MAX_ROWS,
                       columns.end - columns.begin, false};
    rapt_key_tile keys = {columns.begin, RAPT_DECODE_KEYS, columns, false};
    rapt_find_keys(w, t, &keys, rows.at);
    rows.in_place = t->type != RAPT_E4M3_FNUZ && t->stride[RAPT_LAST_AXIS] == 1 &&
                    rows.width->dim == rows.width->columns;
    for (int i = 0; i < rows.count; i++) rows.in_place &= rows.at[i] != NULL;
    return rows;
}

static int64_t head_bytes(const cache_rows *rows) {
    return rows->tensor->stride[RAPT_HEAD_AXIS] * rapt_type_size(rows->tensor->type);
}

static void widen_chunk(rapt_worker *w, const cache_rows *rows, rapt_chunk *chunk,
                        const void *widened[RAPT_CPU_CHUNK]) {
    for (int i = 0; i < chunk->count; i++) {
        float *to = w->spare + i * rapt_pitch_for(rows->width->columns);
        const char *row = chunk->at[i];
        w->kernels->widen(to, row ? row + chunk->offset : NULL, chunk->type,
                          rows->tensor->stride[RAPT_LAST_AXIS], rows->width->dim);
        widened[i] = to;
    }
    chunk->at = widened;
    chunk->offset = 0;
    chunk->type = RAPT_F32;
}

/* A list's block has only one of its sequence's queries. */
static int rows_per_head(const rapt_worker *w) {
    return w->problem->key_indices.type ? w->block->count
                                        : w->block->queries.length * rapt_group_size(w->problem);
}

/* scores = by_query rows^T or, when `weighing`, by_query += scores rows. */
static void sweep(rapt_worker *w, const cache_rows *rows, const cache_rows *ahead,
                  rapt_matrix by_query, rapt_matrix scores, bool weighing) {
    int per_head = rows_per_head(w);
    /* The kernels would convert fp8 again for every four queries. */
    bool widen_once = rapt_is_fp8(rows->tensor->type) && per_head > 4;
    for (int first = 0; first < rows->count; first += RAPT_CPU_CHUNK) {
        for (int head = 0, lane = 0; lane < w->block->count; head++, lane += per_head) {
            const void *widened[RAPT_CPU_CHUNK];
            rapt_chunk chunk = {.at = rows->at + first,
                                .offset = head * head_bytes(rows),
                                .ahead = ahead->at + first,
                                .ahead_offset = head * head_bytes(ahead),
                                .ahead_bytes =
                                    ahead->width->dim * rapt_type_size(ahead->tensor->type),
                                .count = rapt_min(rows->count - first, RAPT_CPU_CHUNK),
                                .dim = rows->width->columns,
                                .queries = per_head,
                                .type = rows->tensor->type};
            if (!rows->in_place || widen_once) widen_chunk(w, rows, &chunk, widened);
            rapt_matrix own_scores = rapt_matrix_at(scores, lane, first);
            if (weighing) {
                w->kernels->chunk_values(rapt_matrix_at(by_query, lane, 0), own_scores, &chunk);
            } else {
                w->kernels->chunk_scores(own_scores, rapt_matrix_at(by_query, lane, 0), &chunk);
            }
        }
    }
}

/* Applies the options to a row of products. Returns what it has yet to be multiplied by. */
static float score_row(rapt_worker *w, int lane, rapt_interval columns, bool has_addend) {
    const rapt_problem *p = w->problem;
    const rapt_block *block = w->block;
    int kv_head = block->lanes.head[lane] / rapt_group_size(p);
    rapt_scoring scoring = rapt_scoring_of(w, kv_head);
    if (!has_addend && rapt_scale_can_wait(&scoring)) return scoring.scale;

    /* The tile's kernel serves, with the keys across its lanes. */
    float *scores = rapt_matrix_at(w->decode.scores, lane, 0).at;
    int count = columns.end - columns.begin;
    rapt_tile tile = {.lanes = &w->block->lanes,
                      .width = rapt_round_up(count, w->kernels->lanes),
                      .lane = lane,
                      .column = columns.begin,
                      .keys = 1,
                      .one_row = true,
                      .scores = scores,
                      .addend = has_addend ? w->line[0] : NULL};
    if (p->qv.type) tile.latent = rapt_matrix_at(w->decode.latent_scores, lane, 0).at;
    if (has_addend) rapt_addend_row(w, lane, columns, tile.addend);
    w->kernels->score(&tile, &scoring);
    return 1.0f;
}

/* Multiplies each row of a matrix of scores or weights by its keys' factors. */
static void descale_rows(const rapt_worker *w, const rapt_tensor *t, rapt_interval columns,
                         rapt_matrix rows) {
    int per_head = rows_per_head(w);
    float factors[RAPT_DECODE_KEYS];
    for (int lane = 0; t->type && lane < w->block->count; lane++) {
        if (lane % per_head == 0)
            rapt_find_descales(w, t, w->block->kv_head + lane / per_head, columns, factors);
        float *row = rapt_matrix_at(rows, lane, 0).at;
        for (int i = 0; i < columns.end - columns.begin; i++) row[i] *= factors[i];
    }
}

/* What the masks do to a step. */
typedef struct coverage {
    rapt_coverage by_tensors, by_function;
} coverage;

static void soften_rows(rapt_worker *w, rapt_interval columns, coverage shown) {
    bool has_addend = shown.by_tensors == RAPT_SOME || w->problem->bias.type;
    rapt_lanes *lanes = &w->block->lanes;
    int count = columns.end - columns.begin;
    int padded = rapt_round_up(count, w->kernels->lanes);
    for (int lane = 0; lane < w->block->count; lane++) {
        float scale = score_row(w, lane, columns, has_addend);
        float *scores = rapt_matrix_at(w->decode.scores, lane, 0).at;
        if (w->problem->functions) {
            rapt_tile row = {lanes,
                             lane,
                             1,
                             columns.begin,
                             count,
                             .pitch = 1,
                             .scores = scores,
                             .partial = shown.by_function == RAPT_SOME};
            rapt_apply_functions(w, &row, 1);
        }
        int begin = rapt_clamp(lanes->begin[lane] - columns.begin, 0, count);
        int end = rapt_clamp(lanes->end[lane] - columns.begin, 0, count);
        for (int i = 0; i < begin; i++) scores[i] = -RAPT_INFINITY;
        for (int i = end; i < padded; i++) scores[i] = -RAPT_INFINITY;
        w->kernels->row_softmax(scores, padded, scale, &lanes->reference[lane], &lanes->sum[lane],
                                rapt_matrix_at(w->decode.out, lane, 0).at, w->plan->v.columns);
    }
}

/* The next step from `column` on that the masks do not hide; empty at the end. */
static rapt_interval next_step(const rapt_worker *w, int column, int end, coverage *shown) {
    rapt_interval step = {column, column};
    while ((step.end = rapt_next_shown(w, step.end, end)) < end) {
        step = (rapt_interval){step.end, rapt_min(step.end + RAPT_DECODE_KEYS, end)};
        shown->by_tensors = rapt_masks_cover(w, 0, w->block->count, step);
        shown->by_function = rapt_function_covers(w, 0, w->block->count, step);
        if (shown->by_tensors != RAPT_NONE && shown->by_function != RAPT_NONE) return step;
    }
    return (rapt_interval){end, end};
}

static void stage_queries(rapt_worker *w) {
    const rapt_problem *p = w->problem;
    const rapt_block *block = w->block;
    for (int lane = 0; lane < block->count; lane++) {
        rapt_block_query(w, lane, rapt_matrix_at(w->decode.queries, lane, 0).at);
        if (!p->qv.type) continue;
        rapt_read_row(w->kernels, rapt_matrix_at(w->decode.latents, lane, 0).at, &p->qv,
                      block->batch, rapt_block_token(block, lane), block->lanes.head[lane],
                      w->plan->v.dim);
    }
    memset(w->decode.out.at, 0, sizeof(float) * block->count * w->decode.out.pitch);
}

void rapt_decode_block(rapt_worker *w, rapt_interval columns) {
    const rapt_problem *p = w->problem;
    if (rapt_first_visit(w->block, 0)) stage_queries(w);
    coverage shown = {RAPT_ALL, RAPT_ALL};
    rapt_interval step = next_step(w, columns.begin, columns.end, &shown);
    cache_rows keys = find_rows(w, false, step, 0);
    while (step.begin < step.end) {
        cache_rows values = find_rows(w, true, step, 1);
        sweep(w, &keys, &values, w->decode.queries, w->decode.scores, false);
        descale_rows(w, &p->k_token_descale, step, w->decode.scores);
        if (p->qv.type) {
            sweep(w, &values, &values, w->decode.latents, w->decode.latent_scores, false);
            descale_rows(w, &p->v_token_descale, step, w->decode.latent_scores);
        }
        soften_rows(w, step, shown);
        descale_rows(w, &p->v_token_descale, step, w->decode.scores);
        step = next_step(w, step.end, columns.end, &shown);
        keys = find_rows(w, false, step, 0);
        sweep(w, &values, &keys, w->decode.out, w->decode.scores, true);
    }
}
