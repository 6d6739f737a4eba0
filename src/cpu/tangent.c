/* The tangent passes. Each worker has a twin, whose problem is rapt_twin_problem: the twin stages
 * t_q, t_k and t_v as the worker stages q, k and v, and its scores are the tangents of q.k. The two
 * share their block and their sums. */
#include "cpu/passes.h"
#include "cpu/schedule.h"
#include "cpu/tile.h"
#include "rules/softmax.h"

#include <string.h>

static const rapt_matrix none = {NULL, 0};

void rapt_tangent_stage_keys(rapt_worker *w, const rapt_key_tile *keys) {
    const rapt_problem *p = w->twin->problem;
    rapt_key_tile own = *keys;
    const rapt_tensor *in_backward = p->d_q.type ? &p->k : NULL;
    rapt_stage_keys(w->twin, &own, p->d_out.type ? in_backward : &p->v);
}

static void stage_twin_queries(rapt_worker *w, int tile) {
    rapt_worker *twin = w->twin;
    rapt_stage_rows(twin, tile, &twin->problem->q, &w->plan->qk, twin->queries,
                    w->problem->d_k.type ? twin->query_rows : none);
}

/* ---- Backward ---- */

void rapt_tangent_stage_rows(rapt_worker *w, int tile) {
    rapt_block *block = w->block;
    rapt_lanes *lanes = &block->lanes;
    stage_twin_queries(w, tile);
    int first = tile * w->plan->tile_rows;
    for (int lane = first; lane < first + rapt_tile_width(w, tile); lane++) {
        lanes->t_lse[lane] = lanes->t_delta[lane] = 0.0f;
        if (lanes->reference[lane] == RAPT_INFINITY) continue; /* the row is empty, or padding */
        int token = rapt_block_token(block, lane), head = lanes->head[lane];
        lanes->t_lse[lane] =
            *(const float *)rapt_element(&w->problem->t_lse, block->batch, token, head, 0);
        lanes->t_delta[lane] = rapt_backward_delta(w->twin, block->batch, token, head);
    }
}

void rapt_tangent_gradient(rapt_worker *w, const rapt_key_tile *keys, const rapt_tile *tile) {
    const rapt_worker *twin = w->twin;
    rapt_tile_product_tangent(w, keys, tile);
    rapt_tile_product(w, keys, tile, twin->second_scores, twin->values, w->seconds, &w->plan->v);
    const rapt_tile_tangents arrays = {w->problem->scale,   twin->scores, w->second_scores,
                                       twin->second_scores, w->across,    twin->across};
    w->kernels->gradient_tangent(tile, &arrays);
}

/* ---- Forward. A task is a block of query rows, with all its keys. ---- */

/* Adds the staged values of `holder`, times `weights`, to the sums of t_out. */
static void add_to_t_out(const rapt_worker *holder, const rapt_key_tile *keys,
                         const rapt_tile *tile, float *weights, const rapt_width *stacked) {
    rapt_worker lower = *holder;
    lower.sums += holder->plan->v.columns * holder->pitch;
    rapt_tile_accumulate(&lower, keys, tile, weights, stacked);
}

static void attend_tile(rapt_worker *w, int index, const rapt_key_tile *keys, rapt_tile *tile) {
    const rapt_width stacked = rapt_stacked_width(w->plan);
    rapt_worker *twin = w->twin;
    if (rapt_first_visit(w->block, index)) {
        rapt_stage_rows(w, index, &w->problem->q, &w->plan->qk, w->queries, none);
        stage_twin_queries(w, index);
        rapt_clear_sums(w, &stacked, index);
    }
    rapt_matrix sums = rapt_by_tile(w, w->sums, stacked.columns, index);
    rapt_tile_compute(w, keys, tile, 1.0f);
    rapt_tile_product_tangent(w, keys, tile);
    w->kernels->softmax(tile, sums.at, stacked.dim);
    w->kernels->weigh(tile, twin->scores, w->problem->scale,
                      rapt_matrix_at(sums, stacked.dim - RAPT_TANGENT_TOTALS, 0).at);
    rapt_tile_accumulate(w, keys, tile, tile->scores, &stacked);
    add_to_t_out(w, keys, tile, twin->scores, &stacked);
    add_to_t_out(twin, keys, tile, tile->scores, &stacked);
}

static void finish_row(rapt_worker *w, int lane, float *sums) {
    const rapt_problem *p = w->problem;
    const rapt_lanes *lanes = &w->block->lanes;
    const rapt_width *v = &w->plan->v;
    int batch = w->block->batch, token = rapt_block_token(w->block, lane), head = lanes->head[lane];
    rapt_row_result row = rapt_finish_row(lanes->reference[lane], lanes->sum[lane],
                                          rapt_head_value(&p->sinks, batch, head, -RAPT_INFINITY));
    rapt_save_row(p, batch, token, head, row.stats);
    float *t_sums = sums + v->columns;
    /* An empty row's sums may hold 0 times a NaN that only its neighbours see. */
    if (lanes->sum[lane] == 0.0f) memset(sums, 0, sizeof(float) * rapt_stacked_width(w->plan).dim);
    const float *totals = t_sums + v->columns;
    /* These totals were made with P as stored, so they are divided by its sum. */
    float gain = row.gain / (1.0f + row.gain * (totals[RAPT_WEIGHTS] - lanes->sum[lane]));
    rapt_save_t_lse(p, batch, token, head, totals[RAPT_WEIGHED] * gain);
    w->kernels->add(t_sums, sums, v->columns, -totals[RAPT_WEIGHED_AS_STORED] * gain);
    rapt_write_row(w->kernels, &p->out, batch, token, head, sums, v->dim, row.gain);
    rapt_write_row(w->kernels, &p->t_out, batch, token, head, t_sums, v->dim, row.gain);
}

static void attend_block(rapt_worker *w) {
    rapt_interval columns = w->block->columns;
    for (int column = rapt_next_shown(w, columns.begin, columns.end); column < columns.end;) {
        rapt_key_tile keys = rapt_key_tile_at(w, columns, column);
        column = rapt_next_shown(w, keys.columns.end, columns.end);
        for (int index = 0; index < rapt_block_tiles(w); index++) {
            rapt_tile tile;
            if (!rapt_tile_open(w, index, &keys, &tile)) continue;
            if (!keys.staged) rapt_tangent_stage_keys(w, &keys);
            rapt_stage_keys(w, &keys, &w->problem->v);
            attend_tile(w, index, &keys, &tile);
        }
    }
    const rapt_width stacked = rapt_stacked_width(w->plan);
    for (int tile = 0; tile < rapt_block_tiles(w); tile++) {
        rapt_matrix sums = rapt_block_sums(w, &stacked, tile);
        for (int i = 0; i < rapt_tile_rows(w, tile); i++)
            finish_row(w, tile * w->plan->tile_rows + i, rapt_matrix_at(sums, i, 0).at);
    }
}

static int64_t rows_of_kv_head(const rapt_problem *p, int batch) {
    return (int64_t)rapt_query_span(p, batch).length * rapt_group_size(p);
}

/* Last rows first: under a causal mask they see the most. */
static void attend(rapt_worker *w, const void *job, int64_t index) {
    const rapt_problem *p = w->problem;
    const rapt_schedule *s = job;
    rapt_assignment mine = rapt_schedule_task(s, index);
    int group = rapt_group_size(p);
    int64_t first = (mine.share->units - 1 - mine.unit) / p->heads_kv * s->block_rows;
    rapt_block_open(w, mine.batch, (int)(mine.unit % p->heads_kv) * group, group, first,
                    (int)rapt_least(rows_of_kv_head(p, mine.batch) - first, s->block_rows));
    attend_block(w);
}

void rapt_cpu_forward_tangent(const rapt_cpu_run *run) {
    const rapt_problem *p = run->problem;
    rapt_cpu_fill(run);
    rapt_schedule s = rapt_schedule_begin(run);
    for (int b = 0; b < p->batch; b++) {
        int64_t units = p->heads_kv * rapt_count_blocks(rows_of_kv_head(p, b), s.block_rows);
        double work = units ? s.shares[b].work / (double)units : 0.0;
        s.shares[b] = (rapt_share){.units = units, .work = work, .most_parts = 1};
    }
    rapt_schedule_cut(&s, 1, 0);
    rapt_team_run(run, s.tasks, s.work, attend, &s);
}
