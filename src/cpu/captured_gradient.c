/* The gradients of captured tensors. Any score may feed any element, so each part of the work has
 * sums of its own, which are then added in order. A sum may have billions of terms, so it is fp64.
 */
#include "core/backend.h"
#include "cpu/functions.h"
#include "cpu/passes.h"
#include "cpu/strips.h"
#include "cpu/tile.h"

#include <string.h>

/* A deterministic run's parts must not depend on its threads. */
#define FIXED_PARTS 32

size_t rapt_captured_gradient_bytes(const rapt_problem *p, rapt_cpu_plan *plan) {
    size_t each = sizeof(double) * (size_t)rapt_gradient_doubles(p);
    int most = p->flags & RAPT_DETERMINISTIC ? FIXED_PARTS : plan->workers;
    plan->captured_parts = rapt_clamp((int)(RAPT_MAX_SPLIT_BYTES / (each + 1)), 1, most);
    return each * (size_t)plan->captured_parts;
}

static double *sums_of(const rapt_cpu_run *run, int64_t part, int tensor) {
    double *sums = rapt_workspace_at(run, run->plan->captured_at);
    for (int i = 0; i < tensor; i++) sums += run->problem->functions->gradient_elements[i];
    return sums + part * rapt_gradient_doubles(run->problem);
}

static void scatter_tile(const rapt_worker *w, const rapt_tile *tile, int rows,
                         const rapt_cpu_run *run, int64_t part) {
    rapt_strips s;
    rapt_strips_open(&s, w, tile, rows, tile->given, 1U << RAPT_SCATTERS);
    while (rapt_strips_next(&s)) {
        for (int n = 0; n < s.program->scatter_count; n++) {
            const rapt_scatter *read = &s.program->scatters[n];
            const uint32_t *offsets = rapt_strip_of(&s, read->offset);
            const uint32_t *partials = rapt_strip_of(&s, read->partial);
            double *sums = sums_of(run, part, read->tensor);
            for (int key = 0; key < s.keys;
                 key++, offsets += tile->width, partials += tile->width) {
                const float *probs = tile->scores + (s.key + key) * tile->pitch;
                const float *d_scores = w->second_scores + (s.key + key) * tile->pitch;
                /* A hidden score's partial derivative may be NaN. */
                for (int i = 0; i < rows; i++) {
                    if (probs[i] != 0.0f)
                        sums[offsets[i]] += d_scores[i] * rapt_bits_float(partials[i]);
                }
            }
        }
    }
}

static void scatter_block(rapt_worker *w, const rapt_cpu_run *run, int64_t part) {
    rapt_interval columns = w->block->columns;
    for (int column = columns.begin;
         (column = rapt_next_shown(w, column, columns.end)) < columns.end;) {
        rapt_key_tile keys = rapt_key_tile_at(w, columns, column);
        column = keys.columns.end;
        for (int index = 0; index < rapt_block_tiles(w); index++) {
            rapt_tile tile;
            if (!rapt_tile_open(w, index, &keys, &tile)) continue;
            tile.given = w->given;
            rapt_score_gradients(w, index, &keys, &tile);
            scatter_tile(w, &tile, rapt_tile_rows(w, index), run, part);
        }
    }
}

static void sum_part(rapt_worker *w, const void *job, int64_t part) {
    const rapt_cpu_run *run = job;
    const rapt_problem *p = w->problem;
    memset(sums_of(run, part, 0), 0, sizeof(double) * (size_t)rapt_gradient_doubles(p));
    int64_t unit = 0;
    for (int b = 0; p->functions->program->scatter_count && b < p->batch; b++) {
        int rows = rapt_query_span(p, b).length;
        for (int row = 0; row < rows; row += w->plan->block_rows) {
            for (int head = 0; head < p->heads_q; head++) {
                if (unit++ % w->plan->captured_parts != part) continue;
                rapt_block_open(w, b, head, 1, row, rapt_min(rows - row, w->plan->block_rows));
                scatter_block(w, run, part);
            }
        }
    }
}

static void write_tensor(rapt_worker *w, const void *job, int64_t tensor) {
    const rapt_cpu_run *run = job;
    const rapt_functions *own = w->problem->functions;
    const rapt_tensor *to = &w->problem->d_captured[tensor];
    const double *sums = sums_of(run, 0, (int)tensor);
    int64_t part_stride = rapt_gradient_doubles(w->problem);
    for (int element = 0; element < own->gradient_elements[tensor]; element++) {
        double total = 0.0;
        for (int part = 0; part < w->plan->captured_parts; part++)
            total += sums[part * part_stride + element];
        int64_t offset = rapt_gradient_offset(&own->bindings.tensors[tensor], to, element);
        rapt_put(to->data, to->type, offset, (float)total);
    }
}

void rapt_cpu_captured_gradient(const rapt_cpu_run *run, double work) {
    rapt_team_run(run, run->plan->captured_parts, work, sum_part, run);
    double elements = (double)rapt_gradient_doubles(run->problem);
    rapt_team_run(run, run->problem->captured_count, elements * RAPT_WORK_PER_ELEMENT, write_tensor,
                  run);
}
