/* dBias and dSinks, which are summed over the axes on which their stride is 0. A task owns some
 * elements and visits all that feeds them, so the sums are deterministic and need no workspace. */
#include "cpu/passes.h"
#include "cpu/schedule.h"
#include "cpu/tile.h"
#include "rules/softmax.h"

#include <string.h>

/* How tasks share an axis: `step` indices each, or, on an axis that is summed, all of them. */
typedef struct axis {
    int extent, step, tasks;
    bool summed;
} axis;

static axis axis_of(const rapt_tensor *t, int which, int64_t extent, int step) {
    axis a = {(int)extent, step, rapt_ceil_div((int)extent, step), !t->stride[which]};
    if (a.summed) a.tasks = 1;
    return a;
}

/* Takes the axis's digit off a task's index, and returns the indices that the task visits. */
static rapt_interval take_digit(axis a, int64_t *index) {
    int first = (int)(*index % a.tasks) * a.step;
    *index /= a.tasks;
    rapt_interval mine = {first, a.summed ? a.extent : rapt_min(first + a.step, a.extent)};
    return mine;
}

static int64_t count_tasks(const axis *axes, int count) {
    int64_t tasks = 1;
    for (int i = 0; i < count; i++) tasks *= axes[i].tasks;
    return tasks;
}

static rapt_interval tokens_of(rapt_span span) {
    return (rapt_interval){span.start, span.start + span.length};
}

/* A task's sums of dS, as [key][row]. */
static rapt_matrix bias_sums(const rapt_worker *w) {
    return (rapt_matrix){w->bias_sums, rapt_pitch_for(w->plan->block_rows)};
}

void rapt_score_gradients(rapt_worker *w, int index, rapt_key_tile *keys, rapt_tile *tile) {
    if (rapt_first_visit(w->block, index)) rapt_backward_stage(w, index, false);
    rapt_stage_keys(w, keys, NULL);
    rapt_tile_compute(w, keys, tile, rapt_dropout_gain(w->problem));
    rapt_tile_product(w, keys, tile, w->second_scores, w->values, w->seconds, &w->plan->v);
    w->kernels->probabilities(tile);
    const float *delta = tile->lanes->delta + tile->lane;
    int count = rapt_tile_rows(w, index);
    for (int key = 0; key < tile->keys; key++) {
        const float *probs = tile->scores + key * tile->pitch;
        float *d_probs = w->second_scores + key * tile->pitch;
        for (int i = 0; tile->kept && i < count; i++)
            d_probs[i] *= tile->kept[key * tile->pitch + i];
        for (int i = 0; i < count; i++)
            d_probs[i] = rapt_score_gradient(probs[i], d_probs[i], delta[i]);
    }
}

static void add_tile(const rapt_worker *w, const rapt_key_tile *keys, const rapt_tile *tile,
                     int count, rapt_matrix sums) {
    int first = rapt_max(0, keys->columns.begin - tile->column);
    for (int key = first; key < rapt_min(tile->keys, keys->columns.end - tile->column); key++) {
        const float *d_scores = w->second_scores + key * tile->pitch;
        float *line = rapt_matrix_at(sums, tile->column + key - keys->columns.begin, tile->lane).at;
        for (int i = 0; i < count; i++) line[i] += d_scores[i];
    }
}

/* Adds one head's dS for these tokens to the sums, whose corner is at their beginnings. */
static void add_score_gradients(rapt_worker *w, int batch, int head, rapt_interval query_tokens,
                                rapt_interval key_tokens) {
    rapt_block *block = w->block;
    rapt_span queries = rapt_query_span(w->problem, batch);
    rapt_interval rows = rapt_overlap(query_tokens, tokens_of(queries));
    if (rows.end <= rows.begin) return;
    rapt_block_open(w, batch, head, 1, rows.begin - queries.start, rows.end - rows.begin);
    int corner = key_tokens.begin - block->keys.start;
    rapt_interval columns = {corner, key_tokens.end - block->keys.start};
    columns = rapt_overlap(columns, block->columns);
    if (columns.begin < columns.end) rapt_backward_wish(w);
    for (int column = columns.begin; column < columns.end; rapt_forget_wishes(w)) {
        rapt_key_tile keys = rapt_key_tile_at(w, columns, column);
        rapt_matrix sums =
            rapt_matrix_at(bias_sums(w), column - corner, rows.begin - query_tokens.begin);
        column = keys.columns.end;
        rapt_wish_ahead(w, columns, column);
        for (int index = 0; index < rapt_block_tiles(w); index++) {
            rapt_tile tile;
            if (!rapt_tile_open(w, index, &keys, &tile)) continue;
            rapt_score_gradients(w, index, &keys, &tile);
            add_tile(w, &keys, &tile, rapt_tile_rows(w, index), sums);
        }
    }
}

static int held_keys(const rapt_interval mine[4]) {
    return rapt_min(mine[RAPT_LAST_AXIS].end - mine[RAPT_LAST_AXIS].begin, RAPT_BIAS_KEYS);
}

/* The sums hold the task's elements, but for the additions along their own two axes. */
static void write_bias_gradient(rapt_worker *w, const axis axes[4], const rapt_interval mine[4]) {
    const rapt_tensor *t = &w->problem->d_bias;
    const rapt_cpu_plan *plan = w->plan;
    rapt_matrix sums = bias_sums(w);
    int rows = rapt_min(mine[RAPT_TOKEN_AXIS].end - mine[RAPT_TOKEN_AXIS].begin, plan->block_rows);
    int keys = held_keys(mine);
    if (axes[RAPT_LAST_AXIS].summed) {
        for (int key = 1; key < keys; key++)
            w->kernels->add(sums.at, rapt_matrix_at(sums, key, 0).at, rows, 1.0f);
        keys = 1;
    }
    if (axes[RAPT_TOKEN_AXIS].summed) {
        for (int key = 0; key < keys; key++) {
            float *line = rapt_matrix_at(sums, key, 0).at;
            double total = 0.0;
            for (int i = 0; i < rows; i++) total += line[i];
            line[0] = (float)total;
        }
        rows = 1;
    }
    rapt_matrix turned = {w->spare, rapt_pitch_for(plan->tile_keys)};
    for (int row = 0; row < rows; row += RAPT_CPU_GRANULE) {
        for (int key = 0; key < keys; key += plan->tile_keys) {
            int height = rapt_min(rows - row, RAPT_CPU_GRANULE);
            int width = rapt_min(keys - key, plan->tile_keys);
            w->kernels->transpose(turned, rapt_matrix_at(sums, key, row), width, height);
            for (int i = 0; i < height; i++) {
                void *to = rapt_element(
                    t, mine[RAPT_BATCH_AXIS].begin, mine[RAPT_TOKEN_AXIS].begin + row + i,
                    mine[RAPT_HEAD_AXIS].begin, mine[RAPT_LAST_AXIS].begin + key);
                w->kernels->narrow(to, t->type, t->stride[RAPT_LAST_AXIS],
                                   rapt_matrix_at(turned, i, 0).at, width, 1.0f);
            }
        }
    }
}

static void bias_task(rapt_worker *w, const void *job, int64_t index) {
    const axis *axes = job;
    rapt_interval mine[4];
    for (int a = 3; a >= 0; a--) mine[a] = take_digit(axes[a], &index);
    int height = w->plan->block_rows;
    int width = RAPT_BIAS_KEYS;
    memset(w->bias_sums, 0, sizeof(float) * rapt_max(held_keys(mine), 1) * bias_sums(w).pitch);
    rapt_interval queries = mine[RAPT_TOKEN_AXIS];
    rapt_interval keys = mine[RAPT_LAST_AXIS];
    for (int b = mine[RAPT_BATCH_AXIS].begin; b < mine[RAPT_BATCH_AXIS].end; b++) {
        /* On a summed axis it does not matter where a token lands, so start at the sequence. */
        if (axes[RAPT_TOKEN_AXIS].summed) queries = tokens_of(rapt_query_span(w->problem, b));
        if (axes[RAPT_LAST_AXIS].summed) keys = tokens_of(rapt_key_span(w->problem, b));
        for (int head = mine[RAPT_HEAD_AXIS].begin; head < mine[RAPT_HEAD_AXIS].end; head++) {
            for (int q = queries.begin; q < queries.end; q += height) {
                for (int k = keys.begin; k < keys.end; k += width) {
                    add_score_gradients(w, b, head,
                                        (rapt_interval){q, rapt_min(q + height, queries.end)},
                                        (rapt_interval){k, rapt_min(k + width, keys.end)});
                }
            }
        }
    }
    write_bias_gradient(w, axes, mine);
}

void rapt_cpu_bias_gradient(const rapt_cpu_run *run, double work) {
    const rapt_problem *p = run->problem;
    const rapt_tensor *t = &p->d_bias;
    const axis axes[4] = {axis_of(t, RAPT_BATCH_AXIS, p->batch, 1),
                          axis_of(t, RAPT_TOKEN_AXIS, p->len_q, run->plan->block_rows),
                          axis_of(t, RAPT_HEAD_AXIS, p->heads_q, 1),
                          axis_of(t, RAPT_LAST_AXIS, p->len_k, RAPT_BIAS_KEYS)};
    /* A sum over an empty axis is 0, unless the tensor itself has no elements. */
    if (t->data) rapt_team_run(run, count_tasks(axes, 4), work, bias_task, axes);
}

static void sink_task(rapt_worker *w, const void *job, int64_t index) {
    const rapt_problem *p = w->problem;
    const axis *axes = job;
    rapt_interval sequences = take_digit(axes[0], &index);
    rapt_interval heads = take_digit(axes[1], &index);
    double total = 0.0;
    for (int b = sequences.begin; b < sequences.end; b++) {
        rapt_interval tokens = tokens_of(rapt_query_span(p, b));
        for (int head = heads.begin; head < heads.end; head++) {
            float sink = rapt_head_value(&p->sinks, b, head, 0.0f);
            for (int token = tokens.begin; token < tokens.end; token++) {
                rapt_row_stats stats = rapt_saved_row(p, b, token, head);
                if (stats.reference == RAPT_INFINITY && !rapt_is_nan(stats.log_sum)) continue;
                total += rapt_sink_gradient(sink, stats, rapt_backward_delta(w, b, token, head));
            }
        }
    }
    rapt_put(p->d_sinks.data, p->d_sinks.type,
             rapt_row_offset(&p->d_sinks, sequences.begin, 0, heads.begin), (float)total);
}

void rapt_cpu_sink_gradient(const rapt_cpu_run *run) {
    const rapt_problem *p = run->problem;
    const axis axes[2] = {axis_of(&p->d_sinks, RAPT_BATCH_AXIS, p->batch, 1),
                          axis_of(&p->d_sinks, RAPT_HEAD_AXIS, p->heads_q, 1)};
    double elements =
        (double)(rapt_batch_entries(p, &p->queries) * p->len_q * p->heads_q * p->dim_v);
    if (p->d_sinks.data)
        rapt_team_run(run, count_tasks(axes, 2), elements * RAPT_WORK_PER_ELEMENT, sink_task, axes);
}
