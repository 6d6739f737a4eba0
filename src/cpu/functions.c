/* What the passes ask of a problem's functions: new scores, bounds, and whether reads are bad. */
#include "cpu/functions.h"

#include "cpu/passes.h"
#include "cpu/strips.h"
#include "cpu/tile.h"
#include "rules/visible.h"

#include <stdatomic.h>
#include <string.h>

rapt_bounds rapt_lanes_over(const rapt_worker *w, rapt_output output, int lane, int count,
                            rapt_interval columns) {
    const rapt_block *block = w->block;
    const int32_t *heads = block->lanes.head + lane, *rows = block->lanes.row + lane;
    rapt_interval own_heads = {*heads, *heads}, own_rows = {*rows, *rows};
    for (int i = 1; i < count; i++) {
        own_heads =
            (rapt_interval){rapt_min(own_heads.begin, heads[i]), rapt_max(own_heads.end, heads[i])};
        own_rows =
            (rapt_interval){rapt_min(own_rows.begin, rows[i]), rapt_max(own_rows.end, rows[i])};
    }
    own_rows.end++;
    rapt_box box =
        rapt_box_of(&block->band, block->batch, own_heads.begin, own_heads.end, own_rows, columns);
    const rapt_functions *own = w->problem->functions;
    return rapt_program_over(own->program, &own->bindings, output, &box);
}

void rapt_apply_functions(const rapt_worker *w, const rapt_tile *tile, int rows) {
    const rapt_problem *p = w->problem;
    const rapt_value *outputs = p->functions->program->outputs;
    const rapt_loops *loops = w->kernels->loops;
    bool derives = tile->derivative && !rapt_only_adds(p->functions->program);
    unsigned wanted = (p->score_mod ? 1U << RAPT_NEW_SCORE : 0) |
                      (derives ? 1U << RAPT_DERIVATIVE : 0) |
                      (tile->partial ? 1U << RAPT_KEEPS : 0);
    if (!wanted) return;
    if (tile->given) memcpy(tile->given, tile->scores, sizeof(float) * tile->keys * tile->pitch);
    rapt_strips s;
    rapt_strips_open(&s, w, tile, rows, tile->scores, wanted);
    while (rapt_strips_next(&s)) {
        int runs = tile->pitch == tile->width ? 1 : s.keys, count = s.keys / runs * tile->width;
        for (int run = 0, at = 0; run < runs; run++, at += count) {
            int64_t line = (s.key + run) * tile->pitch;
            loops->replace(tile->scores + line,
                           p->score_mod ? rapt_strip_of(&s, outputs[RAPT_NEW_SCORE]) + at : NULL,
                           tile->partial ? rapt_strip_of(&s, outputs[RAPT_KEEPS]) + at : NULL,
                           count);
            for (int lane = rows; lane < tile->width; lane++)
                tile->scores[line + lane] = -RAPT_INFINITY;
            if (!derives) continue;
            const uint32_t *factors = rapt_strip_of(&s, outputs[RAPT_DERIVATIVE]) + at;
            float *derivative = tile->derivative + line;
            if (p->softcap == 0.0f) memcpy(derivative, factors, sizeof(float) * count);
            for (int n = 0; p->softcap != 0.0f && n < count; n++)
                derivative[n] *= rapt_bits_float(factors[n]);
        }
    }
}

/* ---- Bad reads ---- */

typedef struct search {
    _Atomic bool found;
    rapt_point at;
} search;

/* Halves the columns until the bounds clear them, or they are few enough to try. */
static void search_columns(const rapt_worker *w, rapt_interval columns, search *result) {
    rapt_block *block = w->block;
    int count = columns.end - columns.begin;
    if (count <= 0 || result->found ||
        !rapt_may_be_true(rapt_lanes_over(w, RAPT_FAULTS, 0, block->count, columns)))
        return;
    if (count > w->plan->tile_keys) {
        search_columns(w, (rapt_interval){columns.begin, columns.begin + count / 2}, result);
        search_columns(w, (rapt_interval){columns.begin + count / 2, columns.end}, result);
        return;
    }
    rapt_tile tile = {&block->lanes, 0, block->count, columns.begin, .keys = count};
    rapt_strips s;
    rapt_strips_open(&s, w, &tile, block->count, NULL, 1U << RAPT_FAULTS);
    while (rapt_strips_next(&s)) {
        const uint32_t *faults = rapt_strip_of(&s, s.program->outputs[RAPT_FAULTS]);
        uint32_t any = 0;
        for (int n = 0; n < s.keys * tile.width; n++) any |= faults[n];
        for (int n = 0; any && n < s.keys * tile.width; n++) {
            if (!faults[n]) continue;
            int lane = n % tile.width, column = columns.begin + s.key + n / tile.width;
            rapt_point at = rapt_point_of(&block->band, block->batch, block->lanes.head[lane],
                                          block->lanes.row[lane], column);
            if (!rapt_is_visible(w->problem, &block->band, block->queries, block->keys, at))
                continue;
            if (atomic_exchange(&result->found, true)) return;
            result->at = at;
        }
    }
}

/* Reads that ignore the head are the same for all, unless a mask hides them from some. */
static int distinct_heads(const rapt_problem *p) {
    bool varies = rapt_output_of(p->functions->program, RAPT_FAULTS)->depends & RAPT_ON_HEAD;
    return varies || p->mask.type || p->block_mask.type || p->key_indices.type ? (int)p->heads_q
                                                                               : 1;
}

static void search_head(rapt_worker *w, const void *job, int64_t index) {
    const rapt_problem *p = w->problem;
    search *result = (search *)job;
    int batch = (int)(index / distinct_heads(p)), head = (int)(index % distinct_heads(p));
    rapt_band band = rapt_band_of(p, rapt_query_span(p, batch), rapt_key_span(p, batch));
    rapt_interval rows = {0, band.rows}, columns = rapt_band_any(&band, 0, band.rows);
    if (columns.end <= columns.begin) return;
    rapt_box all = rapt_box_of(&band, batch, head, head, rows, columns);
    const rapt_functions *own = p->functions;
    if (!rapt_may_be_true(rapt_program_over(own->program, &own->bindings, RAPT_FAULTS, &all)))
        return;
    for (int row = 0; row < band.rows; row += w->plan->tile_rows) {
        int count = rapt_min(band.rows - row, w->plan->tile_rows);
        rapt_block_open(w, batch, head, 1, row, count);
        search_columns(w, rapt_band_any(&band, row, count), result);
    }
}

rapt_status rapt_cpu_check_reads(const rapt_cpu_run *run) {
    const rapt_problem *p = run->problem;
    bool refuses = p->flags & RAPT_CHECK_INDICES;
    if (!p->functions || !rapt_may_fault(p->functions->program) || !(refuses || p->faults))
        return RAPT_OK;
    search result = {0};
    int64_t tasks = p->batch * distinct_heads(p);
    double work = (double)tasks * (double)(p->len_q + p->len_k) * RAPT_WORK_PER_ELEMENT;
    rapt_team_run(run, tasks, work, search_head, &result);
    if (result.found && refuses) return rapt_bad_read(p, result.at);
    if (result.found) rapt_report(p, RAPT_FAULT_READ);
    return RAPT_OK;
}
