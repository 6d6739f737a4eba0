/* Forward. A unit is a block of query rows, and its parts are ranges of keys. */
#include "core/backend.h"
#include "cpu/lists.h"
#include "cpu/passes.h"
#include "cpu/schedule.h"
#include "cpu/tile.h"
#include "rules/softmax.h"

#include <string.h>

/* Parts begin at multiples of this many keys. */
#define SPLIT_STEP RAPT_DECODE_KEYS

/* Splitting is for blocks of few rows; those of more are made smaller first. */
#define SPLIT_ROWS 128

/* What staging a row and merging its partial sums costs, in keys. */
#define PART_KEYS 48.0

/* A row's partial result: its sums, then a line that holds its reference and sum of weights. */
static int64_t record_floats(const rapt_cpu_plan *plan) {
    return plan->v.columns + 16;
}

static bool may_split(const rapt_problem *p) {
    return !(p->flags & RAPT_INVARIANT) && !p->probs.type && !p->dropout_mask.type &&
           p->splits != 1;
}

int64_t rapt_forward_capacity(const rapt_problem *p, const rapt_cpu_plan *plan, int threads) {
    if (!may_split(p) || (!p->splits && threads < 2)) return 0;
    int64_t rows = rapt_batch_entries(p, &p->queries) * p->len_q * p->heads_q;
    int64_t steps = rapt_count_blocks(p->len_k, SPLIT_STEP);
    if (p->splits) {
        return rapt_least(rows * rapt_least(p->splits, steps) * record_floats(plan),
                          RAPT_MAX_SPLIT_BYTES / sizeof(float));
    }
    int64_t parts = (int64_t)RAPT_TASKS_PER_THREAD * threads;
    return rapt_least(rows * rapt_least(steps, parts), parts * SPLIT_ROWS) * record_floats(plan);
}

/* How many KV heads share a block of the decode kernel; 0 for a sequence that goes by tiles. */
static int decoded_heads(const rapt_schedule *s, int queries) {
    const rapt_problem *p = s->run->problem;
    int64_t rows = (int64_t)(p->key_indices.type ? 1 : queries) * rapt_group_size(p);
    if (!rows || rows > rapt_decode_most_rows(p)) return 0;
    if (p->key_indices.type) return 1;
    int blocks = rapt_ceil_div((int)p->heads_kv, RAPT_DECODE_ROWS / (int)rows);
    /* Without splits, the heads are all that the threads can share. */
    if (p->splits || !may_split(p) || p->len_k < (int64_t)SPLIT_STEP * s->threads)
        blocks = rapt_max(blocks, rapt_ceil_div(s->threads, (int)p->batch));
    return rapt_ceil_div((int)p->heads_kv, blocks);
}

static void describe_sequence(const rapt_schedule *s, int b, rapt_share *share) {
    const rapt_problem *p = s->run->problem;
    int queries = rapt_query_span(p, b).length;
    int64_t rows = (int64_t)queries * p->heads_q;
    int heads = decoded_heads(s, queries);
    share->units = heads ? rapt_count_blocks(p->heads_kv, heads)
                         : p->heads_kv * rapt_count_blocks(rows / p->heads_kv, s->block_rows);
    if (p->key_indices.type) share->units = rapt_list_units(p, s->run->plan, queries);
    double units = share->units ? (double)share->units : 1.0;
    share->work = share->units ? share->work / units : 0.0;
    share->part_work = PART_KEYS * (double)rows / units * (double)(p->dim_qk + p->dim_v);
    share->partial_floats = rows * record_floats(s->run->plan);
    int keys = p->key_indices.type ? rapt_list_places(p) : rapt_key_span(p, b).length;
    share->most_parts = may_split(p) ? rapt_ceil_div(keys, SPLIT_STEP) : 1;
}

/* Returns whether it is a block of the decode kernel. */
static bool open_unit(rapt_worker *w, const rapt_schedule *s, rapt_assignment mine) {
    const rapt_problem *p = w->problem;
    int group = rapt_group_size(p);
    int queries = rapt_query_span(p, mine.batch).length;
    int64_t rows = (int64_t)queries * group;
    int heads = decoded_heads(s, queries);
    if (p->key_indices.type) {
        rapt_list_open(w, mine.batch, mine.unit);
        return heads;
    }
    if (heads) {
        int kv_head = (int)mine.unit * heads;
        rapt_block_open(w, mine.batch, kv_head * group, group, 0,
                        rapt_min(heads, (int)p->heads_kv - kv_head) * (int)rows);
        return true;
    }
    /* Last rows first: under a causal mask they see the most. */
    int64_t first = (mine.share->units - 1 - mine.unit) / p->heads_kv * s->block_rows;
    rapt_block_open(w, mine.batch, (int)(mine.unit % p->heads_kv) * group, group, first,
                    (int)rapt_least(rows - first, s->block_rows));
    return false;
}

static rapt_interval part_of(rapt_interval columns, int part, int parts) {
    rapt_interval steps = rapt_tiles_touching(columns, SPLIT_STEP);
    int64_t count = steps.end - steps.begin;
    rapt_interval mine = {(steps.begin + (int)(count * part / parts)) * SPLIT_STEP,
                          (steps.begin + (int)(count * (part + 1) / parts)) * SPLIT_STEP};
    return rapt_overlap(mine, columns);
}

static void stage_queries(rapt_worker *w, int tile) {
    const rapt_problem *p = w->problem;
    const rapt_matrix none = {NULL, 0};
    rapt_stage_rows(w, tile, &p->q, &w->plan->qk, w->queries, none);
    if (p->qv.type) rapt_stage_rows(w, tile, &p->qv, &w->plan->v, w->seconds, none);
    rapt_clear_sums(w, &w->plan->v, tile);
}

static void attend_by_tiles(rapt_worker *w, rapt_interval columns) {
    const rapt_problem *p = w->problem;
    const rapt_width *v = &w->plan->v;
    int tiles = rapt_block_tiles(w);
    for (int index = 1; index < tiles; index++) rapt_wish_rows(w, index, &p->q, w->plan->qk.dim);
    for (int column = rapt_next_shown(w, columns.begin, columns.end); column < columns.end;
         rapt_forget_wishes(w)) {
        rapt_key_tile keys = rapt_key_tile_at(w, columns, column);
        column = rapt_next_shown(w, keys.columns.end, columns.end);
        for (int index = 0; index < tiles; index++) {
            rapt_tile tile;
            if (!rapt_tile_open(w, index, &keys, &tile)) continue;
            if (!keys.staged) {
                rapt_wish_ahead(w, columns, column);
                rapt_wish_results(w, columns, &keys, column, &p->out, v->dim);
            }
            if (rapt_first_visit(w->block, index)) stage_queries(w, index);
            rapt_stage_keys(w, &keys, &p->v);
            rapt_tile_cut_corner(w, &tile);
            rapt_tile_compute(w, &keys, &tile, 1.0f);
            rapt_tile_attend(w, &keys, &tile);
        }
    }
}

/* Once it is NaN it stays so. */
static void raise_max_logit(float *largest, float logit) {
    float seen;
    __atomic_load(largest, &seen, __ATOMIC_RELAXED);
    while (!rapt_is_nan(seen) && !(logit <= seen)) {
        if (__atomic_compare_exchange(largest, &seen, &logit, true, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED))
            break;
    }
}

/* Writes a row's outputs, and leaves its statistics in the lanes as backward would read them. */
static void finish_row(rapt_worker *w, int lane, const float *sums) {
    const rapt_problem *p = w->problem;
    rapt_lanes *lanes = &w->block->lanes;
    int batch = w->block->batch;
    int token = rapt_block_token(w->block, lane);
    int head = lanes->head[lane];
    float reference = lanes->reference[lane];
    if (p->max_logit.type) {
        bool nan = rapt_is_nan(lanes->sum[lane]) && reference != RAPT_INFINITY;
        raise_max_logit(rapt_element(&p->max_logit, batch, 0, head, 0),
                        nan ? lanes->sum[lane] : reference);
    }
    rapt_row_result row = rapt_finish_row(reference, lanes->sum[lane],
                                          rapt_head_value(&p->sinks, batch, head, -RAPT_INFINITY));
    rapt_save_row(p, batch, token, head, row.stats);
    if (p->dropout != 0.0f) row.gain *= rapt_dropout_gain(p);
    if (p->v_descale.type)
        row.gain *= rapt_head_value(&p->v_descale, batch, head / rapt_group_size(p), 1.0f);
    bool empty = lanes->sum[lane] == 0.0f;
    if (empty) {
        /* Its sums may hold 0 times a NaN that only its neighbours see. */
        sums = memset(w->line[1], 0, sizeof(float) * w->plan->v.columns);
    }
    rapt_write_row(w->kernels, &p->out, batch, token, head, sums, w->plan->v.dim, row.gain);
    lanes->reference[lane] = empty ? RAPT_INFINITY : row.stats.reference;
    lanes->log_sum[lane] = row.stats.log_sum;
}

static float *records_of(const rapt_worker *w, const rapt_schedule *s, rapt_assignment mine,
                         int lane) {
    const rapt_lanes *lanes = &w->block->lanes;
    int64_t row = lanes->row[lane] * w->problem->heads_q + lanes->head[lane];
    return s->partials + mine.share->first_partial +
           row * mine.share->parts * record_floats(w->plan);
}

static void hand_in(rapt_worker *w, const rapt_schedule *s, rapt_assignment mine, int first_lane,
                    int count, rapt_matrix sums) {
    int columns = w->plan->v.columns;
    for (int lane = first_lane; lane < first_lane + count; lane++, sums.at += sums.pitch) {
        if (mine.share->parts == 1) {
            finish_row(w, lane, sums.at);
            continue;
        }
        float *record = records_of(w, s, mine, lane) + mine.part * record_floats(w->plan);
        memcpy(record, sums.at, sizeof(float) * columns);
        record[columns] = w->block->lanes.reference[lane];
        record[columns + 1] = w->block->lanes.sum[lane];
    }
}

static void write_probs(rapt_worker *w) {
    const rapt_tensor *probs = &w->problem->probs;
    const rapt_block *block = w->block;
    for (int column = block->columns.begin; column < block->columns.end;) {
        rapt_key_tile keys = rapt_key_tile_at(w, block->columns, column);
        for (int index = 0; index < rapt_block_tiles(w); index++) {
            rapt_tile tile;
            if (!rapt_tile_open(w, index, &keys, &tile)) continue;
            tile.kept = NULL;
            rapt_stage_keys(w, &keys, NULL);
            rapt_tile_compute(w, &keys, &tile, 1.0f);
            w->kernels->probabilities(&tile);
            rapt_matrix rows = {w->spare, rapt_pitch_for(w->plan->tile_keys)};
            w->kernels->transpose(rows, (rapt_matrix){tile.scores, tile.pitch}, tile.keys,
                                  tile.width);
            for (int i = 0; i < rapt_tile_rows(w, index); i++) {
                void *to =
                    rapt_element(probs, block->batch, rapt_block_token(block, tile.lane + i),
                                 block->lanes.head[tile.lane + i], block->keys.start + tile.column);
                w->kernels->narrow(to, probs->type, probs->stride[RAPT_LAST_AXIS],
                                   rapt_matrix_at(rows, i, 0).at,
                                   rapt_min(tile.keys, block->keys.length - tile.column), 1.0f);
            }
        }
        column = keys.columns.end;
    }
}

static void write_dropout_mask(const rapt_worker *w) {
    const rapt_block *block = w->block;
    for (int lane = 0; lane < block->count; lane++) {
        int head = block->lanes.head[lane];
        int row = block->queries.position + block->lanes.row[lane];
        rapt_dropout dropout = rapt_dropout_of(w->problem, block->batch, head);
        for (int column = 0; column < block->keys.length; column++) {
            uint8_t *keeps =
                rapt_element(&w->problem->dropout_mask, block->batch, rapt_block_token(block, lane),
                             head, block->keys.start + column);
            *keeps = rapt_dropout_keeps(&dropout, row, block->keys.position + column);
        }
    }
}

static void attend(rapt_worker *w, const void *job, int64_t index) {
    const rapt_schedule *s = job;
    rapt_assignment mine = rapt_schedule_task(s, index);
    bool decoding = open_unit(w, s, mine);
    void (*visit)(rapt_worker *, rapt_interval) = decoding ? rapt_decode_block : attend_by_tiles;
    if (w->problem->key_indices.type) {
        rapt_interval places = {0, rapt_list_places(w->problem)};
        rapt_list_walk walk = rapt_list_start(w, part_of(places, mine.part, mine.share->parts));
        while (rapt_list_next(w, &walk)) visit(w, w->block->columns);
    } else {
        visit(w, part_of(w->block->columns, mine.part, mine.share->parts));
    }
    if (decoding) {
        hand_in(w, s, mine, 0, w->block->count, w->decode.out);
        return;
    }
    for (int tile = 0; tile < rapt_block_tiles(w); tile++) {
        hand_in(w, s, mine, tile * w->plan->tile_rows, rapt_tile_rows(w, tile),
                rapt_block_sums(w, &w->plan->v, tile));
    }
    if (w->problem->probs.type) write_probs(w);
    if (w->problem->dropout_mask.type) write_dropout_mask(w);
}

/* Each part's task merges its share of the block's rows. */
static void merge_parts(rapt_worker *w, const void *job, int64_t index) {
    const rapt_schedule *s = job;
    rapt_assignment mine = rapt_schedule_task(s, index);
    int parts = mine.share->parts;
    if (parts == 1 || mine.part >= w->plan->block_rows + RAPT_DECODE_ROWS) return;
    open_unit(w, s, mine);
    rapt_lanes *lanes = &w->block->lanes;
    int columns = w->plan->v.columns;
    int64_t pitch = record_floats(w->plan);
    for (int lane = mine.part; lane < w->block->count; lane += parts) {
        const float *first = records_of(w, s, mine, lane);
        const float *end = first + parts * pitch;
        for (const float *record = first; record < end; record += pitch) {
            if (record[columns] > lanes->reference[lane]) lanes->reference[lane] = record[columns];
        }
        memset(w->line[0], 0, sizeof(float) * columns);
        for (const float *record = first; record < end; record += pitch) {
            if (record[columns + 1] == 0.0f) continue;
            float weight = rapt_exp(record[columns] - lanes->reference[lane]);
            lanes->sum[lane] += weight * record[columns + 1];
            w->kernels->add(w->line[0], record, columns, weight);
        }
        finish_row(w, lane, w->line[0]);
    }
}

void rapt_cpu_forward(const rapt_cpu_run *run) {
    const rapt_problem *p = run->problem;
    rapt_cpu_fill(run);
    if (p->k_new.type) rapt_cpu_append(run);
    rapt_schedule s = rapt_schedule_begin(run);
    for (int b = 0; b < p->batch; b++) describe_sequence(&s, b, &s.shares[b]);
    rapt_schedule_cut(&s, p->splits, rapt_forward_capacity(p, run->plan, s.threads));
    rapt_team_run(run, s.tasks, s.work, attend, &s);
    if (s.partial_floats)
        rapt_team_run(run, s.tasks, 4 * RAPT_WORK_PER_ELEMENT * s.partial_floats, merge_parts, &s);
    if (p->dropout_state) {
        /* The state may be where the seed and offset are read from. */
        uint64_t state[2] = {rapt_dropout_seed(p), rapt_dropout_offset(p)};
        memcpy(p->dropout_state, state, sizeof state);
    }
}
