/* Backward. A unit is a KV head of a sequence, and its parts are sets of query blocks.
 *
 * A task owns its rows of dQ. It sums dK and dV for one stripe of keys at a time, in memory of its
 * own; the parts' sums are then added in a fixed order. So no two threads add to one place, and the
 * memory for it does not grow with the lengths. */
#include "cpu/functions.h"
#include "cpu/lists.h"
#include "cpu/passes.h"
#include "cpu/schedule.h"
#include "cpu/tile.h"
#include "rules/softmax.h"

#include <string.h>

/* What clearing and merging a part's dK and dV costs, in query rows. */
#define PART_ROWS 24.0

typedef struct job {
    rapt_schedule schedule;
    int stripe; /* the one that cut units are at; whole units do all of theirs during the first */
} job;

/* A sum of dK and dV over some queries, for the keys from `first` on. */
typedef struct stripe {
    uint64_t *written; /* a bit for each tile of keys; the others hold garbage */
    rapt_matrix d_k, d_v;
    rapt_interval columns;
    /* A sum that is the only one can go out a tile at a time, while products hide the misses. */
    int final_from;     /* no later block sees the columns from here on */
    uint64_t handed_in; /* a bit for each tile that has gone out */
} stripe;

int64_t rapt_backward_capacity(const rapt_problem *p, const rapt_cpu_plan *plan, int threads) {
    if (p->key_indices.type) return rapt_list_backward_floats(p, plan);
    if (threads < 2) return 0;
    int64_t blocks = rapt_count_blocks(p->len_q * rapt_group_size(p), plan->tile_rows);
    int64_t parts = (int64_t)RAPT_TASKS_PER_THREAD * threads;
    parts = blocks < 2 ? 0 : rapt_least(parts, p->batch * p->heads_kv * rapt_least(blocks, parts));
    return parts * rapt_stripe_floats(plan, (int)p->len_k);
}

static stripe stripe_in(const rapt_cpu_plan *plan, float *memory, int keys, int index) {
    int64_t pitch = plan->qk.columns + plan->v.columns;
    int first = index * plan->stripe_keys;
    stripe s = {(uint64_t *)(void *)memory,
                {memory + 16, pitch},
                {memory + 16 + plan->qk.columns, pitch},
                {first, rapt_min(first + plan->stripe_keys, keys)},
                INT32_MAX,
                0};
    return s;
}

/* The sum of one part of a cut unit. */
static stripe stripe_of_part(const job *j, rapt_assignment mine, int keys, int part) {
    const rapt_cpu_plan *plan = j->schedule.run->plan;
    int64_t at = (mine.unit * mine.share->parts + part) * rapt_stripe_floats(plan, keys);
    return stripe_in(plan, j->schedule.partials + mine.share->first_partial + at, keys, j->stripe);
}

static float *tile_sums(const rapt_cpu_plan *plan, const stripe *s, int tile) {
    return rapt_matrix_at(s->d_k, (int64_t)tile * plan->tile_keys, 0).at;
}

static void touch(const rapt_cpu_plan *plan, const stripe *s, int tile) {
    if (*s->written >> tile & 1) return;
    *s->written |= UINT64_C(1) << tile;
    int keys = s->columns.end - s->columns.begin - tile * plan->tile_keys;
    keys = rapt_min(rapt_round_up(keys, RAPT_CPU_GRANULE), plan->tile_keys);
    memset(tile_sums(plan, s, tile), 0, sizeof(float) * keys * s->d_k.pitch);
}

/* A long stripe does not stay in the cache from one block to the next. */
static void wish_sums(rapt_worker *w, const stripe *s, int column) {
    int tile = (column - s->columns.begin) / w->plan->tile_keys;
    if (!(*s->written >> tile & 1)) return;
    int keys = rapt_min(s->columns.end - column, w->plan->tile_keys - column % w->plan->tile_keys);
    rapt_wish_floats(w, rapt_matrix_at(s->d_k, column - s->columns.begin, 0).at,
                     keys * s->d_k.pitch);
}

float rapt_backward_delta(rapt_worker *w, int batch, int token, int head) {
    const rapt_problem *p = w->problem;
    const rapt_kernels *k = w->kernels;
    int dim = w->plan->v.dim;
    rapt_read_row(k, w->line[0], &p->d_out, batch, token, head, dim);
    if (k->pack > 1 && p->d_out.type == RAPT_F32) {
        /* dO.O must cancel against dO.v, whose dO is rounded. */
        k->narrow(w->line[1], RAPT_BF16, 1, w->line[0], dim, 1.0f);
        k->widen(w->line[0], w->line[1], RAPT_BF16, 1, dim);
    }
    rapt_read_row(k, w->line[1], &p->out, batch, token, head, dim);
    return rapt_row_delta(p, batch, token, head, k->dot(w->line[0], w->line[1], dim));
}

void rapt_backward_wish(rapt_worker *w) {
    for (int tile = 1; tile < rapt_block_tiles(w); tile++) {
        rapt_wish_rows(w, tile, &w->problem->q, w->plan->qk.dim);
        rapt_wish_rows(w, tile, &w->problem->d_out, w->plan->v.dim);
        rapt_wish_rows(w, tile, &w->problem->out, w->plan->v.dim);
    }
}

void rapt_backward_stage(rapt_worker *w, int tile, bool by_row) {
    const rapt_problem *p = w->problem;
    const rapt_matrix none = {NULL, 0};
    rapt_block *block = w->block;
    rapt_lanes *lanes = &block->lanes;
    rapt_stage_rows(w, tile, &p->q, &w->plan->qk, w->queries,
                    by_row && p->d_k.type ? w->query_rows : none);
    rapt_stage_rows(w, tile, &p->d_out, &w->plan->v, w->seconds,
                    by_row && p->d_v.type ? w->d_out_rows : none);
    int first = tile * w->plan->tile_rows;
    int end = first + rapt_tile_rows(w, tile);
    /* If dO is staged in fp32, staging the output too reads it sooner than a row at a time. */
    rapt_matrix outs = none;
    if (by_row && p->d_v.type && w->kernels->pack == 1)
        outs = rapt_stage_spare(w, tile, &p->out, &w->plan->v);
    for (int lane = first; lane < end; lane++) {
        int token = rapt_block_token(block, lane);
        rapt_row_stats stats = rapt_saved_row(p, block->batch, token, lanes->head[lane]);
        lanes->reference[lane] = stats.reference;
        lanes->log_sum[lane] = stats.log_sum;
        /* An empty row adds nothing, whatever the gradient of its LSE. */
        bool empty = stats.reference == RAPT_INFINITY && !rapt_is_nan(stats.log_sum);
        if (empty) {
            lanes->delta[lane] = 0.0f;
        } else if (outs.at) {
            float dot = w->kernels->dot(rapt_matrix_at(w->d_out_rows, lane, 0).at,
                                        rapt_matrix_at(outs, lane - first, 0).at, w->plan->v.dim);
            lanes->delta[lane] = rapt_row_delta(p, block->batch, token, lanes->head[lane], dot);
        } else {
            lanes->delta[lane] = rapt_backward_delta(w, block->batch, token, lanes->head[lane]);
        }
    }
    for (int lane = end; lane < first + rapt_tile_width(w, tile); lane++) {
        lanes->reference[lane] = RAPT_INFINITY;
        lanes->log_sum[lane] = lanes->delta[lane] = 0.0f;
    }
}

/* sums[key] += weights[key][lane] rows[lane] */
static void add_by_key(rapt_worker *w, const rapt_tile *tile, rapt_matrix sums, int first_key,
                       rapt_matrix weights, rapt_matrix rows, const rapt_width *width) {
    int pack = w->kernels->pack;
    rapt_product product = {.c = rapt_matrix_at(sums, tile->column - first_key, 0),
                            .a = weights,
                            .b = rapt_matrix_at(rows, tile->lane / pack, 0),
                            .rows = tile->keys - tile->corner_keys,
                            .columns = width->columns,
                            .depth = tile->width / pack,
                            .add = true,
                            .wishes = rapt_most_urgent(w)};
    w->kernels->multiply(&product);
    if (!tile->corner_keys) return;
    product.c = rapt_matrix_at(product.c, product.rows, 0);
    product.a = rapt_matrix_at(product.a, product.rows, tile->corner_lanes);
    product.b = rapt_matrix_at(product.b, tile->corner_lanes, 0);
    product.rows = tile->corner_keys;
    product.depth -= tile->corner_lanes;
    w->kernels->multiply(&product);
}

/* Multiplies the scores' gradient that `holder` has by the queries and keys that `w` has. */
static void add_d_qk(rapt_worker *w, const rapt_key_tile *keys, const rapt_tile *tile,
                     const rapt_worker *holder, const stripe *s) {
    const rapt_width *qk = &w->plan->qk;
    rapt_matrix d_scores = {holder->second_scores, w->pitch};
    if (w->problem->d_k.type)
        add_by_key(w, tile, s->d_k, s->columns.begin, d_scores, w->query_rows, qk);
    if (w->problem->d_q.type)
        rapt_tile_accumulate(w, keys, tile, holder->across ? holder->across : d_scores.at, qk);
}

static void differentiate_tile(rapt_worker *w, const rapt_key_tile *keys, rapt_tile *tile,
                               const stripe *s) {
    const rapt_problem *p = w->problem;
    const rapt_cpu_plan *plan = w->plan;
    rapt_matrix probs = {w->scores, w->pitch};
    rapt_tile_compute(w, keys, tile, rapt_dropout_gain(p));
    rapt_tile_product(w, keys, tile, w->second_scores, w->values, w->seconds, &plan->v);
    if (w->twin) {
        rapt_tangent_gradient(w, keys, tile);
    } else {
        w->kernels->gradient(tile, w->second_scores, w->across);
    }
    if (p->d_v.type) add_by_key(w, tile, s->d_v, s->columns.begin, probs, w->d_out_rows, &plan->v);
    /* The product rule: dS's tangent times q and k, and dS times their tangents. */
    add_d_qk(w, keys, tile, w->twin ? w->twin : w, s);
    if (w->twin) add_d_qk(w->twin, keys, tile, w, s);
}

void rapt_backward_hand_in(rapt_worker *w, const rapt_cpu_run *run, bool first, bool last) {
    const rapt_problem *p = w->problem;
    const rapt_block *block = w->block;
    const rapt_width *qk = &w->plan->qk;
    float *waiting = rapt_workspace_at(run, w->plan->d_q_at);
    int64_t entry = p->queries.offsets ? 0 : block->batch;
    for (int tile = 0; tile < rapt_block_tiles(w); tile++) {
        rapt_matrix sums = rapt_block_sums(w, qk, tile);
        for (int i = 0; i < rapt_tile_rows(w, tile); i++, sums.at += sums.pitch) {
            int lane = tile * w->plan->tile_rows + i;
            int token = rapt_block_token(block, lane);
            int head = block->lanes.head[lane];
            int64_t at = ((entry * p->heads_q + head) * p->len_q + token) * qk->columns;
            if (!first) w->kernels->add(sums.at, waiting + at, qk->columns, 1.0f);
            if (last) {
                rapt_write_row(w->kernels, &p->d_q, block->batch, token, head, sums.at, qk->dim,
                               p->scale);
            } else {
                memcpy(waiting + at, sums.at, sizeof(float) * qk->columns);
            }
        }
    }
}

void rapt_backward_write_key(const rapt_worker *w, int batch, int token, int kv_head,
                             const float *d_k, const float *d_v) {
    const rapt_problem *p = w->problem;
    if (p->d_k.type)
        rapt_write_row(w->kernels, &p->d_k, batch, token, kv_head, d_k, w->plan->qk.dim, p->scale);
    if (p->d_v.type)
        rapt_write_row(w->kernels, &p->d_v, batch, token, kv_head, d_v, w->plan->v.dim, 1.0f);
}

/* Writes a tile of keys' gradients from `sums`, or zeros if that is null. */
static void write_keys(rapt_worker *w, int batch, int kv_head, const stripe *s, int tile,
                       const float *sums) {
    const rapt_problem *p = w->problem;
    const rapt_cpu_plan *plan = w->plan;
    int start = rapt_key_span(p, batch).start;
    int first = s->columns.begin + tile * plan->tile_keys;
    if (!sums) memset(w->line[0], 0, sizeof(float) * rapt_max(plan->qk.columns, plan->v.columns));
    for (int i = 0; i < rapt_min(plan->tile_keys, s->columns.end - first); i++) {
        const float *d_k = sums ? sums + i * s->d_k.pitch : w->line[0];
        rapt_backward_write_key(w, batch, start + first + i, kv_head, d_k,
                                sums ? d_k + plan->qk.columns : d_k);
    }
}

static void differentiate_columns(rapt_worker *w, rapt_interval columns, stripe *s) {
    const rapt_problem *p = w->problem;
    const rapt_cpu_plan *plan = w->plan;
    int tiles = rapt_block_tiles(w);
    rapt_backward_wish(w);
    for (int column = rapt_next_shown(w, columns.begin, columns.end); column < columns.end;
         rapt_forget_wishes(w)) {
        rapt_key_tile keys = rapt_key_tile_at(w, columns, column);
        column = rapt_next_shown(w, keys.columns.end, columns.end);
        int held = (keys.first - s->columns.begin) / plan->tile_keys;
        bool final = s->columns.begin + held * plan->tile_keys >= s->final_from;
        for (int index = 0; index < tiles; index++) {
            rapt_tile tile;
            if (!rapt_tile_open(w, index, &keys, &tile)) continue;
            if (!keys.staged) {
                rapt_wish_ahead(w, columns, column);
                rapt_wish_results(w, columns, &keys, column, &p->d_q, plan->qk.dim);
                if (final) {
                    rapt_wish_keys(w, &keys, &p->d_k, plan->qk.dim);
                    rapt_wish_keys(w, &keys, &p->d_v, plan->v.dim);
                }
                if (column < columns.end) wish_sums(w, s, column);
                touch(plan, s, held);
                if (w->twin) rapt_tangent_stage_keys(w, &keys);
                rapt_stage_keys(w, &keys, p->d_q.type ? &p->k : NULL);
            }
            if (rapt_first_visit(w->block, index)) {
                rapt_backward_stage(w, index, true);
                if (w->twin) rapt_tangent_stage_rows(w, index);
                rapt_clear_sums(w, &plan->qk, index);
            }
            rapt_tile_cut_corner(w, &tile);
            differentiate_tile(w, &keys, &tile, s);
        }
        if (final && keys.staged) {
            write_keys(w, w->block->batch, w->block->kv_head, s, held, tile_sums(plan, s, held));
            s->handed_in |= UINT64_C(1) << held;
        }
    }
}

static void differentiate_block(rapt_worker *w, const rapt_cpu_run *run, stripe *s) {
    rapt_interval seen = w->block->columns;
    rapt_interval columns = rapt_overlap(seen, s->columns);
    differentiate_columns(w, columns, s);
    bool blind = seen.end <= seen.begin;
    if (w->problem->d_q.type)
        rapt_backward_hand_in(w, run, blind || columns.begin == seen.begin,
                              blind || columns.end == seen.end);
}

void rapt_backward_columns(rapt_worker *w, float *to) {
    const rapt_cpu_plan *plan = w->plan;
    rapt_interval columns = w->block->columns;
    stripe s = stripe_in(plan, w->stripe, columns.end, columns.begin / plan->stripe_keys);
    *s.written = 0;
    differentiate_columns(w, columns, &s);
    if (!to) return;
    rapt_interval held = {columns.begin - s.columns.begin, columns.end - s.columns.begin};
    rapt_interval tiles = rapt_tiles_touching(held, plan->tile_keys);
    for (int tile = tiles.begin; tile < tiles.end; tile++) touch(plan, &s, tile);
    memcpy(to, rapt_matrix_at(s.d_k, held.begin, 0).at,
           sizeof(float) * (held.end - held.begin) * s.d_k.pitch);
}

/* The first stripe also writes the zeros of blocks that see nothing. */
static bool has_work(rapt_interval seen, const stripe *s) {
    rapt_interval here = rapt_overlap(seen, s->columns);
    return here.begin < here.end || (seen.end <= seen.begin && !s->columns.begin);
}

/* Parts take blocks in a zigzag, which balances a causal mask. */
static void differentiate_stripe(rapt_worker *w, const job *j, rapt_assignment mine, stripe *s) {
    const rapt_problem *p = w->problem;
    int group = rapt_group_size(p);
    int parts = mine.share->parts;
    int block_rows = j->schedule.block_rows;
    rapt_band band = rapt_band_of(p, rapt_query_span(p, mine.batch), rapt_key_span(p, mine.batch));
    int64_t rows = (int64_t)band.rows * group;
    int64_t blocks = rapt_count_blocks(rows, block_rows);
    *s->written = 0;
    for (int64_t lap = 0; lap * parts < blocks; lap++) {
        int64_t from_end = lap * parts + (lap % 2 ? parts - 1 - mine.part : mine.part);
        if (from_end >= blocks) continue;
        int64_t first = (blocks - 1 - from_end) * block_rows;
        int count = (int)rapt_least(rows - first, block_rows);
        int first_row = (int)(first / group);
        rapt_interval seen =
            rapt_band_any(&band, first_row, (int)((first + count - 1) / group) - first_row + 1);
        if (!has_work(seen, s)) continue;
        rapt_block_open(w, mine.batch, (int)mine.unit * group, group, first, count);
        rapt_trim_columns(w);
        if (!has_work(w->block->columns, s)) continue;
        if (parts == 1)
            s->final_from = first ? rapt_band_any(&band, 0, (int)((first - 1) / group) + 1).end : 0;
        differentiate_block(w, j->schedule.run, s);
    }
}

static int count_stripes(const rapt_cpu_plan *plan, int keys) {
    return rapt_max(1, rapt_ceil_div(keys, plan->stripe_keys));
}

static int count_tiles(const rapt_cpu_plan *plan, const stripe *s) {
    return rapt_ceil_div(s->columns.end - s->columns.begin, plan->tile_keys);
}

static void differentiate(rapt_worker *w, const void *data, int64_t index) {
    const job *j = data;
    rapt_assignment mine = rapt_schedule_task(&j->schedule, index);
    int keys = rapt_key_span(w->problem, mine.batch).length;
    int stripes = count_stripes(w->plan, keys);
    if (mine.share->parts > 1) {
        stripe s = stripe_of_part(j, mine, keys, mine.part);
        if (j->stripe < stripes) differentiate_stripe(w, j, mine, &s);
        return;
    }
    for (int n = 0; j->stripe == 0 && n < stripes; n++) {
        stripe s = stripe_in(w->plan, w->stripe, keys, n);
        differentiate_stripe(w, j, mine, &s);
        for (int tile = 0; tile < count_tiles(w->plan, &s); tile++) {
            if (s.handed_in >> tile & 1) continue;
            write_keys(w, mine.batch, (int)mine.unit, &s, tile,
                       *s.written >> tile & 1 ? tile_sums(w->plan, &s, tile) : NULL);
        }
    }
}

/* Each part's task adds up its share of the stripe's tiles, into the first sum that has them. */
static void merge_parts(rapt_worker *w, const void *data, int64_t index) {
    const job *j = data;
    rapt_assignment mine = rapt_schedule_task(&j->schedule, index);
    int parts = mine.share->parts;
    int keys = rapt_key_span(w->problem, mine.batch).length;
    if (parts == 1 || j->stripe >= count_stripes(w->plan, keys)) return;
    const stripe own = stripe_of_part(j, mine, keys, mine.part);
    for (int tile = mine.part; tile < count_tiles(w->plan, &own); tile += parts) {
        int count = own.columns.end - own.columns.begin - tile * w->plan->tile_keys;
        int64_t floats = rapt_min(count, w->plan->tile_keys) * own.d_k.pitch;
        float *total = NULL;
        for (int part = 0; part < parts; part++) {
            stripe s = stripe_of_part(j, mine, keys, part);
            if (!(*s.written >> tile & 1)) continue;
            if (total) {
                w->kernels->add(total, tile_sums(w->plan, &s, tile), floats, 1.0f);
            } else {
                total = tile_sums(w->plan, &s, tile);
            }
        }
        write_keys(w, mine.batch, (int)mine.unit, &own, tile, total);
    }
}

static void describe_sequence(const rapt_schedule *s, int b, rapt_share *share) {
    const rapt_problem *p = s->run->problem;
    int keys = rapt_key_span(p, b).length;
    int64_t rows = (int64_t)rapt_query_span(p, b).length * rapt_group_size(p);
    share->units = p->heads_kv;
    share->work /= (double)p->heads_kv;
    share->part_work = PART_ROWS * keys * (double)(p->dim_qk + p->dim_v);
    share->partial_floats = p->heads_kv * rapt_stripe_floats(s->run->plan, keys);
    share->most_parts = (int)rapt_least(rapt_count_blocks(rows, s->block_rows), INT32_MAX);
}

void rapt_cpu_backward(const rapt_cpu_run *run) {
    const rapt_problem *p = run->problem;
    rapt_cpu_fill(run);
    job j = {rapt_schedule_begin(run), 0};
    rapt_schedule *s = &j.schedule;
    if (p->d_sinks.type) rapt_cpu_sink_gradient(run);
    if (p->d_bias.type) rapt_cpu_bias_gradient(run, s->work);
    if (p->d_captured) rapt_cpu_captured_gradient(run, s->work);
    if (!p->d_q.type && !p->d_k.type && !p->d_v.type) return;
    if (p->key_indices.type) {
        rapt_list_backward(run);
        return;
    }

    for (int b = 0; b < p->batch; b++) describe_sequence(s, b, &s->shares[b]);
    rapt_schedule_cut(s, 0, rapt_backward_capacity(p, run->plan, s->threads));
    int stripes = 1;
    for (int b = 0; b < p->batch; b++) {
        if (s->shares[b].parts == 1) continue;
        stripes = rapt_max(stripes, count_stripes(run->plan, rapt_key_span(p, b).length));
    }
    double merging = RAPT_WORK_PER_ELEMENT * s->partial_floats;
    for (; j.stripe < stripes; j.stripe++) {
        rapt_team_run(run, s->tasks, s->work, differentiate, &j);
        if (s->partial_floats) rapt_team_run(run, s->tasks, merging, merge_parts, &j);
    }
}
